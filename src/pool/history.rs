//! What has ever been declared for a pool, its replicas or its group.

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
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct History(AtomicU8);

impl History {
    #[inline(always)]
    pub(crate) fn has(&self, seen: Seen) -> bool {
        self.0.load(Ordering::Relaxed) >= seen as u8
    }

    pub(crate) fn note(&self, seen: Seen) {
        if !self.has(seen) {
            self.0.fetch_max(seen as u8, Ordering::Relaxed);
        }
    }
}
