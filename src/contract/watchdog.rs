//! What a driver adds for the watchdog, which looks into statements that the server does not answer.

use super::BoxFuture;
use crate::base::BoxError;

/// What a lent connection is doing, from [`Remote::activity`](super::Remote::activity).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Activity {
    /// Whether a request is under way.
    pub traffic: Traffic,
    /// Changes whenever bytes move, if the driver sees them.
    pub progress: Option<u64>,
    /// How many bytes of the request may still be on their way, for which a slow network gets time.
    pub in_flight: u64,
    /// Whether the server has a transaction open on it, if that is known.
    pub in_transaction: Option<bool>,
    /// The server's id for the session. Without one, the server is never asked about it.
    pub backend: Option<u64>,
    /// Tells that server from others, and from itself before a restart.
    pub server: u64,
}

/// Whether a connection has a request under way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Traffic {
    /// The driver cannot see that. A call that [owns its data](crate::driver::Operation::send) is
    /// then taken to wait for the server.
    #[default]
    Unknown,
    /// It has none.
    Quiet,
    /// It has one, and the server may be waiting for the client to read or to send more.
    Busy,
    /// It has one, and only the server can move it on.
    Awaiting,
}

/// A connection beside the pool, from [`Remote::open_side`](super::Remote::open_side). The pool runs
/// each call under a deadline, and may drop it.
pub trait Side: Send {
    /// Asks the server what a backend is doing. That may be another client's.
    fn find(&mut self, backend: u64) -> BoxFuture<'_, Result<Finding, BoxError>>;

    /// Closes this connection, after it has ended the `lost` backends, which would keep their locks.
    /// It need not end those that [`Remote::cut`](super::Remote::cut) reaches.
    fn close(self: Box<Self>, lost: Vec<u64>) -> BoxFuture<'static, ()>;
}

/// What a server says of one of its backends.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finding {
    /// It waits for its client, or is gone.
    Idle,
    /// It waits for a lock, behind these backends as far as the server tells.
    Blocked(Vec<u64>),
    /// Anything else.
    Working,
}
