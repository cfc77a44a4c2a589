//! What has ever been declared for the servers of a `Pool`, or for its group.

use crate::contract::{Driver, Sessions};
use crate::server::SessionCalls;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU8, Ordering};

/// Each calls for the care that those before it do, and more.
#[derive(Clone, Copy)]
pub(crate) enum Seen {
    /// A connection may have settings that its next user has not asked for.
    Declaration = 1,
    /// All work is meant to be in a session.
    SessionLayer,
    /// All work must say whose it is.
    Identity,
}

/// Every statement reads it, so it shares its cache line with nothing that is written.
///
/// It needs no ordering of its own. Work that comes from a session is handed over after that was
/// made, and a connection that has had one passes through a lock.
#[repr(align(128))]
pub(crate) struct History<D: Driver> {
    seen: AtomicU8,
    /// Set by the first declaration.
    calls: OnceLock<SessionCalls<D>>,
}

impl<D: Driver> History<D> {
    pub(crate) fn new() -> Self {
        Self { seen: AtomicU8::new(0), calls: OnceLock::new() }
    }

    pub(crate) fn has(&self, seen: Seen) -> bool {
        self.seen.load(Ordering::Relaxed) >= seen as u8
    }

    pub(crate) fn calls(&self) -> Option<&SessionCalls<D>> {
        self.calls.get()
    }
}

impl<D: Sessions> History<D> {
    pub(crate) fn note(&self, seen: Seen) {
        self.calls.get_or_init(SessionCalls::new);
        if !self.has(seen) {
            self.seen.fetch_max(seen as u8, Ordering::Relaxed);
        }
    }
}
