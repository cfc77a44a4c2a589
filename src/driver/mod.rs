//! What a driver implements, and what it builds its statement methods on.

pub(crate) mod optional;
mod progress;
mod server;
mod transactional;

pub use crate::operation::Operation;
pub use crate::pool::Companion;
pub use futures::future::BoxFuture;
pub use progress::{Position, Progress, Writes};
pub use server::Server;
pub use transactional::{Isolation, SqlDriver, Step, Transactional};

use crate::Session;
use crate::error::BoxError;
use optional::Nothing;
use std::sync::Arc;
use std::time::Duration;

/// Opens and looks after one kind of connection.
///
/// The two types and [`connect`](Self::connect) make a working driver. The pool runs each async
/// method in a task of its own, under a deadline, and drops the future when that passes. A
/// connection whose method failed, timed out or panicked is closed.
#[expect(unused_variables, reason = "the defaults name their parameters for the docs")]
pub trait Driver: Send + Sync + 'static {
    /// What a borrower gets.
    type Connection: Send + 'static;
    /// What the driver's calls fail with.
    type Error: std::error::Error + Send + Sync + 'static;

    /// Opens a connection.
    fn connect(&self) -> impl Future<Output = Result<Self::Connection, Self::Error>> + Send;

    /// Checks that a connection answers.
    ///
    /// The pool also pings after an operation was dropped halfway, so a ping must not succeed
    /// until earlier requests have finished, and must work inside a failed transaction. Without a
    /// ping, such a connection is closed.
    fn ping(
        &self,
        connection: &mut Self::Connection,
    ) -> impl Future<Output = Result<(), Self::Error>> + Send {
        Nothing::new()
    }

    /// Whether [`ping`](Self::ping) asks the server anything. By default, whether it is implemented.
    ///
    /// A driver that wraps another should forward this with `ping`, which spares the pool pings
    /// that do nothing.
    fn has_ping(&self) -> bool {
        !optional::is_left_out(Self::ping)
    }

    /// Makes the session like a newly opened one. The pool runs its `on_connect` hook afterwards.
    fn reset(
        &self,
        connection: &mut Self::Connection,
        usage: Usage,
    ) -> impl Future<Output = Result<(), Self::Error>> + Send {
        Nothing::new()
    }

    /// Whether a connection that was used this way needs [`reset`](Self::reset) at all.
    fn needs_reset(&self, usage: Usage) -> bool {
        true
    }

    /// Says that the next statement or COMMIT is the owner's last and that `reset` follows, so
    /// that the driver may send both in one flight. `reset` must still report whether it worked.
    fn expect_reset(&self, connection: &mut Self::Connection, usage: Usage) {}

    /// Offers to leave out [`reset`](Self::reset), for a session that has no state that the pool
    /// knows of. It must do no I/O.
    ///
    /// After `true` the connection is lent at once. The driver must send the reset with the next
    /// call, which must not run unless the reset has worked. If no call comes, it sends the reset
    /// within 100 ms, and gives it `timeout`. A failure is a [`Fault::NotReset`], from that call or
    /// from [`close_reason`](Self::close_reason). Once a pool has had a transaction, it offers
    /// [`Step::Flush`] before that call.
    fn defer_reset(
        &self,
        connection: &mut Self::Connection,
        usage: Usage,
        timeout: Duration,
    ) -> bool {
        false
    }

    /// Gives the connection the settings of a [declared session](crate::Pool::with_session), and
    /// puts back what earlier ones replaced and this one does not name. Its error must name the
    /// setting, and not show its value. By default the pool refuses any session, and names the driver.
    ///
    /// The pool calls it before each use of a connection that is in a session, or has been in one
    /// since its [`reset`](Self::reset). `next` is what that use may do. A rollback may have undone
    /// the last call, and so may a use that was not plain.
    fn apply_session(
        &self,
        connection: &mut Self::Connection,
        session: &Session,
        next: Effect,
    ) -> impl Future<Output = Result<(), Self::Error>> + Send {
        Nothing::new()
    }

    /// Offers to leave out [`apply_session`](Self::apply_session). It must do no I/O.
    ///
    /// `true` says that the connection surely has this session, or that the driver will send it in
    /// front of the next call, which cannot run without it.
    fn defer_session(
        &self,
        connection: &mut Self::Connection,
        session: &Session,
        next: Effect,
    ) -> bool {
        false
    }

    /// Readies a connection for [`lock`](crate::Conn::lock) or [`run`](crate::Conn::run), once it has
    /// its transaction and its session. A library with caches or a count of transactions of its own
    /// is brought up to date here.
    fn prepare_for_lock(
        &self,
        connection: &mut Self::Connection,
    ) -> impl Future<Output = Result<(), Self::Error>> + Send {
        Nothing::new()
    }

    /// Whether code under `lock()` or `run` may have left something in the session that outlasts its
    /// transaction. It is asked before COMMIT and as the owner ends, and must do no I/O.
    ///
    /// After `true` the owner gets no other connection in place of this one, and the reset is not
    /// deferred.
    fn may_have_state(&self, connection: &Self::Connection) -> bool {
        true
    }

    /// Fails if the lost connection that this new one replaces may have had state which no
    /// [`Effect`] showed, such as a variable that a trigger set. Its owner then gets
    /// [`SessionLost`](crate::ErrorKind::SessionLost).
    ///
    /// `earlier` is the owner's use of the lost one, without a transaction that is to run again.
    fn check_replacement(
        &self,
        connection: &mut Self::Connection,
        earlier: Usage,
    ) -> impl Future<Output = Result<(), Self::Error>> + Send {
        Nothing::new()
    }

    /// Called as an owner gives the connection back, so it must do no I/O.
    ///
    /// `Some` has the pool retire the connection within that time, as when only closing it would
    /// free a large buffer.
    fn on_return(&self, connection: &mut Self::Connection) -> Option<Duration> {
        None
    }

    /// Waits until a writer may ask for a connection, for a server that takes one at a time.
    ///
    /// The pool calls it before it checks out for a transaction that is not read-only, or for an
    /// operation that [writes](Operation::writing). It runs in the caller's task, under no deadline,
    /// and may be dropped.
    fn wait_to_write(&self) -> impl Future<Output = Result<(), Self::Error>> + Send {
        async { Ok(()) }
    }

    /// Closes a connection in good order.
    fn close(&self, connection: Self::Connection) -> impl Future<Output = ()> + Send {
        async move { drop(connection) }
    }

    /// Whether the connection is known to be dead. Called on each checkout, so it must do no I/O.
    fn is_closed(&self, connection: &Self::Connection) -> bool {
        false
    }

    /// What the server said as it closed the connection. The pool reports that in place of a bare
    /// "connection closed". It also asks when it gives a connection up, and a
    /// [`Fault::OutcomeUnknown`] then says that the open transaction may have been committed.
    fn close_reason(&self, connection: &Self::Connection) -> Option<Self::Error> {
        None
    }

    /// Looks at a call that has just ended, with `error` if it failed. It must do no I/O.
    ///
    /// An error that it returns takes the place of the call's result. `was_cancelled` says that the
    /// pool sent a cancel meanwhile, which some servers answer with a success that is only partial.
    fn review(
        &self,
        connection: &mut Self::Connection,
        error: Option<&Self::Error>,
        was_cancelled: bool,
    ) -> Option<Self::Error> {
        None
    }

    /// A way to reach a new connection while a borrower has it.
    fn remote(&self, connection: &Self::Connection) -> Option<Arc<dyn Remote>> {
        None
    }

    /// How long the server lets this connection lie idle. The pool closes it before then.
    fn idle_limit(&self, connection: &Self::Connection) -> Option<Duration> {
        None
    }

    /// Whether it has [`progress`](Self::progress). If not, the pool refuses
    /// [`replica`](crate::Builder::replica), and names the driver.
    fn has_progress(&self) -> bool {
        false
    }

    /// Asks the server how far it has come in the primary's log, in one round trip. `None` if its
    /// answer says nothing.
    fn progress(
        &self,
        connection: &mut Self::Connection,
    ) -> impl Future<Output = Result<Option<Progress>, Self::Error>> + Send {
        async { Ok(None) }
    }

    /// Says, before its first connect, that this driver's server is one of a pool's replicas. Its
    /// connections should refuse writes even after a promotion.
    fn make_replica(&mut self) {}

    /// Has the server say whether the calls from now on write. It must do no I/O. The pool calls it
    /// on a primary that has replicas, for statements whose writes are [`Writes::Unlikely`].
    fn watch_for_writes(&self, connection: &mut Self::Connection) {}

    /// Ends that watch, without I/O. `false` only if the server has said that no call wrote.
    fn has_written(&self, connection: &mut Self::Connection) -> bool {
        true
    }

    /// The declared session in which a primary refuses a lone write, for when it serves inside
    /// [`on_replica`](crate::Pool::on_replica). Without one, only [`Writes::Yes`] is refused there.
    fn read_only_session(&self) -> Option<Session> {
        None
    }

    /// What it connects to, for [traces](crate::Builder::trace_statements). It is asked once.
    fn server(&self) -> Server {
        Server::new("other_sql")
    }

    /// What an error means for the connection and its transaction.
    fn classify(&self, error: &Self::Error) -> Fault {
        Fault::Other
    }

    /// The error's SQLSTATE, for [`Error::sqlstate`](crate::Error::sqlstate).
    fn sqlstate(&self, error: &Self::Error) -> Option<String> {
        None
    }
}

/// Reaches a connection from outside. The pool runs both calls under a deadline.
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
}

/// What a driver's error means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// A statement failed, which fails its transaction or savepoint. From `connect`: try again.
    Other,
    /// The server saw nothing wrong, as when a row was expected and none came.
    Harmless,
    /// The transaction lost to another, and should run again.
    Conflict,
    /// The connection is gone, or its server is going away.
    Disconnected,
    /// A server that took writes no longer does.
    ReadOnly,
    /// The work may have been committed, in whole or in part.
    OutcomeUnknown,
    /// From `connect`: trying again will not help, as with a wrong password.
    Rejected,
    /// The connection was closed over a limit of time or size, which the caller would break again.
    OverLimit,
    /// Like [`OverLimit`](Self::OverLimit), for a transaction that lay idle, so the call did not run.
    IdleTooLong,
    /// A write was refused, and none of the driver's connections has been writable. The pool opens
    /// one more, and classifies the error again.
    Standby,
    /// A [deferred reset](Driver::defer_reset) failed, so none of this owner's calls has run. The
    /// operation's next step gets another connection, inside the same transactions.
    NotReset,
    /// The driver has turned the call down, and nothing of it has run. Its words name the fix. It
    /// fails its transaction or savepoint.
    Misuse,
}

/// What an operation may do to the session, from least to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Effect {
    /// An ordinary read or write.
    Plain,
    /// Something else that leaves nothing in the session once its transaction ends.
    Local,
    /// It leaves state in the session: a setting, a temporary table, an advisory lock.
    Session,
    /// The driver cannot see what it does. In a transaction, the pool checks afterwards that the
    /// transaction is still good.
    Unknown,
    /// It begins or ends a transaction. The pool refuses it inside one of its own.
    TransactionControl,
}

/// How the last owner used a connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub(crate) changed: bool,
    pub(crate) has_written: bool,
}

impl Usage {
    /// Whether every operation was [`Effect::Plain`], inside transactions too.
    pub fn is_plain(self) -> bool {
        !self.changed
    }

    /// Whether every operation was plain, and [showed no write](Operation::mark_writes).
    pub fn only_reads(self) -> bool {
        !self.changed && !self.has_written
    }
}
