//! What a driver and the pool tell each other as a connection opens, is readied and comes back.

use super::{Activity, BoxFuture, Side, Usage};
use crate::base::BoxError;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

/// What the pool keeps of a new connection, from [`Driver::opened`](super::Driver::opened).
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Opened {
    /// A way to reach the connection while a borrower has it.
    pub remote: Option<Arc<dyn Remote>>,
    /// How long the server lets it lie idle. The pool closes it before then.
    pub idle_limit: Option<Duration>,
}

impl fmt::Debug for Opened {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Opened").field("idle_limit", &self.idle_limit).finish_non_exhaustive()
    }
}

/// Reaches a connection from outside. The pool runs each future under a deadline.
pub trait Remote: Send + Sync + 'static {
    /// Asks the server to stop whatever the connection is running, if anything.
    ///
    /// It must not return `Ok` while the request could still hit a later statement. After an
    /// error the pool cuts the connection instead.
    fn cancel(&self) -> BoxFuture<'_, Result<(), BoxError>> {
        Box::pin(async { Err("this driver cannot cancel a statement".into()) })
    }

    /// Ends the session, so that the server frees its locks.
    fn cut(&self) -> BoxFuture<'_, ()>;

    /// What the connection is doing. It is asked several times a second, and must do no I/O.
    fn activity(&self) -> Activity {
        Activity::default()
    }

    /// The owner's latest statement, without its values, for a [`Snapshot`](crate::Snapshot).
    fn statement(&self) -> Option<String> {
        None
    }

    /// Opens another connection to the same server, from which the watchdog looks into a silent
    /// statement. It fails if the address now leads to a server that could not tell of this session.
    fn open_side(&self) -> BoxFuture<'_, Result<Box<dyn Side>, BoxError>> {
        Box::pin(async { Err("this driver has no side connections".into()) })
    }
}

/// What a connection is [prepared](super::Driver::prepare) for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Occasion {
    /// [`lock`](crate::Conn::lock) or [`run`](crate::Conn::run), once it has its transaction and its
    /// session. A library with caches or a count of transactions of its own is brought up to date.
    Lock,
    /// Taking the place of a lost connection, which its owner has used in this way. A transaction
    /// that is to run again does not count.
    ///
    /// Fail if the lost one may have had state which no [`Effect`](super::Effect) showed, such as a
    /// variable that a trigger set. The owner then gets [`SessionLost`](crate::ErrorKind::SessionLost).
    Replacement(Usage),
}

/// A connection on its way back to the pool, for [`Driver::on_return`](super::Driver::on_return).
#[derive(Debug)]
pub struct Return {
    offer: Option<Deferral>,
    pub(crate) is_reset_deferred: bool,
    pub(crate) life_left: Option<Duration>,
}

/// The pool's offer to put a reset off.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Deferral {
    pub(crate) usage: Usage,
    pub(crate) timeout: Duration,
    /// It holds only if raw code has left no state.
    pub(crate) is_conditional: bool,
}

impl Return {
    #[inline]
    pub(crate) fn new(offer: Option<Deferral>) -> Self {
        Self { offer, is_reset_deferred: false, life_left: None }
    }

    /// Has the pool retire the connection within this time, as when only closing it would free a
    /// large buffer. `None` asks for nothing.
    pub fn retire_within(&mut self, time: impl Into<Option<Duration>>) {
        self.life_left = self.life_left.into_iter().chain(time.into()).min();
    }

    /// Asks to leave [`reset`](super::Driver::reset) out. The pool calls `defer`, with the owner's
    /// usage and a timeout, if a reset is due and it knows of no state in the session.
    /// `may_have_state` says whether code under `lock()` or `run` may have left some.
    ///
    /// If `defer` returns `true`, the connection is lent at once. The driver must send the reset with
    /// the next call, which must not run unless the reset has worked. If no call comes, it sends the
    /// reset within 100 ms, and gives it that timeout. A failure is a
    /// [`Fault::NotReset`](super::Fault::NotReset), from that call or from
    /// [`close_reason`](super::Driver::close_reason). Once a pool has had a transaction, it offers
    /// [`Step::Flush`](super::Step::Flush) before that call.
    pub fn defer_reset(
        &mut self,
        may_have_state: bool,
        defer: impl FnOnce(Usage, Duration) -> bool,
    ) {
        if let Some(offer) = self.offer.take().filter(|it| !(it.is_conditional && may_have_state)) {
            self.is_reset_deferred = defer(offer.usage, offer.timeout);
        }
    }
}
