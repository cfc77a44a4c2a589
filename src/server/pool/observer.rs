//! What a pool is to those above it, and what they hear of its server.

use crate::contract::{BoxFuture, Driver, Progress};

/// What a pool's server is for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Duty {
    /// All the work.
    Everything,
    /// The writes, and reads that could also run on another.
    Writes,
    /// Only such reads. So a lease does not wait for this server to come back.
    Reads,
    /// Questions that no user has asked. The pool publishes no figures.
    Probes,
}

impl Duty {
    /// Whether other servers have a part in its users' work.
    pub(crate) fn is_shared(self) -> bool {
        matches!(self, Self::Writes | Self::Reads)
    }
}

/// Follows a pool's server. It is called with no lock held.
pub(crate) trait Observer<D: Driver>: Send + Sync {
    /// Finds out which server a new connection leads to, before anyone can use it.
    fn connected<'a>(
        &'a self,
        driver: &'a D,
        connection: &'a mut D::Connection,
    ) -> BoxFuture<'a, Result<Option<Progress>, D::Error>>;

    /// A connection has lost its server.
    fn lost(&self) {}

    /// A connect has failed, and the pool has no other connection.
    fn refused(&self) {}
}
