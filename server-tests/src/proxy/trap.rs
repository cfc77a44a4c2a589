//! One-shot faults that wait for the client to send certain bytes.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

const LONGEST_NEEDLE: usize = 256;

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// Both ends see the connection close.
    Cut,
    /// Neither end hears anything again, not even a close.
    Silence,
}

#[derive(Clone, Copy, Debug)]
pub enum Moment {
    /// The server never gets the request.
    BeforeRequest,
    /// The server gets the request, and the fault takes the place of its next reply.
    BeforeReply,
    /// The server gets only this many bytes of the write that has the needle.
    InRequest(usize),
    /// The client gets only this many bytes of the next reply.
    InReply(usize),
}

pub struct Trap {
    needle: Vec<u8>,
    pub(super) moment: Moment,
    pub(super) fault: Fault,
    sprung: AtomicBool,
    cut_from: OnceLock<usize>,
}

impl Trap {
    pub(super) fn new(needle: &[u8], moment: Moment, fault: Fault) -> Self {
        let fits = (1..=LONGEST_NEEDLE).contains(&needle.len());
        assert!(fits, "a needle has 1 to {LONGEST_NEEDLE} bytes");
        Self {
            needle: needle.to_vec(),
            moment,
            fault,
            sprung: AtomicBool::new(false),
            cut_from: OnceLock::new(),
        }
    }

    pub fn has_sprung(&self) -> bool {
        self.sprung.load(Ordering::SeqCst)
    }

    /// How long the request or the reply was that the trap has cut short.
    pub fn whole_length(&self) -> Option<usize> {
        self.cut_from.get().copied()
    }

    /// The part of a request or a reply that gets through before the fault.
    pub(super) fn spare<'a>(&self, bytes: &'a [u8]) -> &'a [u8] {
        self.cut_from.get_or_init(|| bytes.len());
        match self.moment {
            Moment::InRequest(length) | Moment::InReply(length) => {
                &bytes[..length.min(bytes.len())]
            }
            Moment::BeforeRequest | Moment::BeforeReply => &[],
        }
    }
}

/// Searches one client's stream, in which a needle may straddle two reads.
#[derive(Default)]
pub(super) struct Scanner {
    recent: Vec<u8>,
}

impl Scanner {
    /// Springs and removes the first trap whose needle ends within `bytes`.
    pub(super) fn scan(&mut self, bytes: &[u8], traps: &mut Vec<Arc<Trap>>) -> Option<Arc<Trap>> {
        (self.recent).drain(..self.recent.len().saturating_sub(LONGEST_NEEDLE));
        let already_seen = self.recent.len();
        self.recent.extend_from_slice(bytes);
        let found = traps.iter().position(|trap| {
            let length = trap.needle.len();
            let fresh = &self.recent[already_seen.saturating_sub(length - 1)..];
            fresh.windows(length).any(|window| window == trap.needle)
        })?;
        let trap = traps.remove(found);
        trap.sprung.store(true, Ordering::SeqCst);
        Some(trap)
    }
}
