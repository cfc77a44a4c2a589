//! One leader among many processes, by a PostgreSQL advisory lock.
//!
//! `advisory_lock(key)` on a pool of the `postgres`, `diesel` or `sqlx` driver gives a
//! [`LockBuilder`]. It needs PostgreSQL 14 or later.
//!
//! The candidates of one election share a key and a `timeout`. The key is that of `pg_advisory_lock(bigint)`, and belongs to
//! one database. Candidates ask up to four times a second by
//! default, and are served in no order. They do not block in a statement, whose snapshot would hold VACUUM back.
//!
//! # When the holder learns of a loss
//!
//! The lock has one `timeout`, of 10 s by default, which it sets as its session's `idle_session_timeout` and TCP
//! timeouts. The holder sends a heartbeat each tenth of it.
//!
//! | What happens | The holder learns | The server frees the lock |
//! |---|---|---|
//! | The network goes silent | Half a timeout after it sent the last heartbeat that was answered | A whole timeout after it last heard from the holder |
//! | The process is frozen, its runtime is blocked, or its machine is suspended | By the same deadline, at its next look | The same |
//! | The pool is closed or dropped | At once | When the holder drops the lock, or after half a timeout |
//! | The server restarts, or the session is killed, as by a proxy | As soon as the connection's end reaches it, and at the latest as on a silent network | At once |
//!
//! A candidate cannot tell how the last term ended, so it keeps a new lock for one timeout before it leads. By then any
//! earlier holder has had half a timeout to stop. `risk_two_leaders()` leaves that wait out.
//!
//! A server that grants the lock and does not list it in `pg_locks` is refused with `Misuse`, since it would grant it to all.
//!
//! As with any advisory lock, the server does not tie the leader's statements to it, so one that is on its way still runs.
//! And two servers that both act as the primary each have their own locks.

mod task;
mod tenure;

use super::{Client, Engine, dedicated};
use crate::driver::Companion;
use crate::{Error, ErrorKind};
use futures::channel::oneshot;
use std::fmt;
use std::ops::RangeInclusive;
use std::time::Duration;
use task::{Order, Terms};
use tenure::Tenure;

/// The server counts milliseconds, in 31 bits.
const TIMEOUTS: RangeInclusive<Duration> =
    Duration::from_millis(100)..=Duration::from_secs(24 * 24 * 60 * 60);

/// Asks for an [`AdvisoryLock`].
#[must_use = "call acquire() or try_acquire() to get the lock"]
pub struct LockBuilder {
    terms: Terms,
    start: Box<dyn FnOnce(Order) -> Result<(), Error> + Send + Sync>,
}

impl LockBuilder {
    pub(super) fn new<C: Client>(pool: Companion<Engine<C>>, key: i64) -> Self {
        let terms = Terms { key, timeout: Duration::from_secs(10), waits_out: true };
        Self { terms, start: Box::new(move |order| task::start(&pool, order)) }
    }

    /// How long the server keeps the lock for a holder that it no longer hears from.
    ///
    /// The holder counts it as lost after half of this, and has the other half to stop its work.
    /// A new holder waits this long before it leads, so it is part of what the candidates agree on,
    /// as the key is. It may be from 100 ms to 24 days. The default is 10 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.terms.timeout = timeout;
        self
    }

    /// Hands the lock over as soon as the server grants it, and not one
    /// [`timeout`](Self::timeout) later.
    ///
    /// A server frees a lock at once when it restarts or the holder's session is killed. A holder
    /// that does not hear of that then leads beside this one, for up to half its timeout.
    pub fn risk_two_leaders(mut self) -> Self {
        self.terms.waits_out = false;
        self
    }

    /// Waits for the lock, also while the server is away, and then for one
    /// [`timeout`](Self::timeout), by when any earlier holder has stopped. Candidates are served in
    /// no order.
    ///
    /// Cancelling closes the connection, so it leaves no lock behind.
    ///
    /// # Errors
    ///
    /// - [`ErrorKind::Config`] for a timeout that is out of range.
    /// - [`ErrorKind::Misuse`] behind a transaction pooler, on a standby, and on a server that grants
    ///   locks without keeping them.
    /// - [`ErrorKind::Rejected`] or [`ErrorKind::Closed`], as for a checkout.
    /// - [`ErrorKind::Statement`] if the server refuses a statement, as one before version 14 does.
    pub async fn acquire(self) -> Result<AdvisoryLock, Error> {
        self.ask(true).await?.ok_or_else(dedicated::ended)
    }

    /// Takes the lock if it is free, and then waits as [`acquire`](Self::acquire) does. Cancelling leaves no lock behind.
    ///
    /// # Errors
    ///
    /// Those of [`acquire`](Self::acquire), and [`ErrorKind::Unreachable`] or
    /// [`ErrorKind::Disconnected`] if the server stays away for `checkout_timeout`.
    pub async fn try_acquire(self) -> Result<Option<AdvisoryLock>, Error> {
        self.ask(false).await
    }

    async fn ask(self, waits: bool) -> Result<Option<AdvisoryLock>, Error> {
        let Self { terms, start } = self;
        if !TIMEOUTS.contains(&terms.timeout) {
            let words = "an advisory lock's timeout must be from 100 ms to 24 days";
            return Err(Error::new(ErrorKind::Config, words));
        }
        let ((answer, answered), (alive, dropped)) = (oneshot::channel(), oneshot::channel());
        start(Order { terms, waits, answer, dropped })?;
        let tenure = answered.await.map_err(|_| dedicated::ended())??;
        Ok(tenure.map(|tenure| AdvisoryLock { key: terms.key, tenure, alive }))
    }
}

impl fmt::Debug for LockBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LockBuilder").field("terms", &self.terms).finish_non_exhaustive()
    }
}

/// A session-level advisory lock, which is released when this is dropped.
///
/// It has a connection of its own, which does not count toward `max_size`. Once lost, it stays lost.
#[must_use = "dropping the lock releases it"]
pub struct AdvisoryLock {
    key: i64,
    tenure: Tenure,
    /// Dropping it has the task release the lock.
    alive: oneshot::Sender<()>,
}

impl AdvisoryLock {
    /// Resolves, with the reason, once the lock can no longer be counted on: the connection has
    /// ended, heartbeats have gone unanswered, or the pool is closed.
    ///
    /// It reads the clock at each poll. As the first branch of a `biased` `select!`, it therefore
    /// stops the other even after the process was frozen. Cancelling it changes nothing.
    pub async fn lost(&self) -> Error {
        self.tenure.ended().await
    }

    /// Whether the lock is still held. It does no I/O, so blocking code can ask between its steps.
    pub fn is_held(&self) -> bool {
        self.tenure.deadline().is_ok()
    }

    /// Releases the lock, and waits until the server has confirmed that or `ping_timeout` has passed.
    ///
    /// Cancelling only stops the wait.
    pub async fn release(self) {
        drop(self.alive);
        self.tenure.abandoned().await;
    }
}

impl fmt::Debug for AdvisoryLock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AdvisoryLock")
            .field("key", &self.key)
            .field("is_held", &self.is_held())
            .finish_non_exhaustive()
    }
}
