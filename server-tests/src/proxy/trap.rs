//! One-shot faults that wait for the client to send certain bytes.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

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
}

pub struct Trap {
    needle: Vec<u8>,
    pub(super) moment: Moment,
    pub(super) fault: Fault,
    sprung: AtomicBool,
}

impl Trap {
    pub(super) fn new(needle: &[u8], moment: Moment, fault: Fault) -> Self {
        let fits = (1..=LONGEST_NEEDLE).contains(&needle.len());
        assert!(fits, "a needle has 1 to {LONGEST_NEEDLE} bytes");
        Self { needle: needle.to_vec(), moment, fault, sprung: AtomicBool::new(false) }
    }

    pub fn has_sprung(&self) -> bool {
        self.sprung.load(Ordering::SeqCst)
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
