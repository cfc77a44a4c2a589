//! What a driver implements, and what it builds its statement methods on.

mod transactional;

pub use crate::operation::Operation;
pub use futures::future::BoxFuture;
pub use transactional::{Isolation, SqlDriver, Step, Transactional};

use crate::error::BoxError;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

/// Opens and looks after one kind of connection.
///
/// The two types and [`connect`](Self::connect) make a working driver. The pool runs each async
/// method in a task of its own, under a deadline, and drops the future when that passes. A
/// connection whose method failed, timed out or panicked is closed.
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
        let _ = connection;
        Nothing(PhantomData)
    }

    /// Makes the session like a newly opened one. The pool runs its `on_connect` hook afterwards.
    fn reset(
        &self,
        connection: &mut Self::Connection,
        usage: Usage,
    ) -> impl Future<Output = Result<(), Self::Error>> + Send {
        let _ = (connection, usage);
        Nothing(PhantomData)
    }

    /// Whether a connection that was used this way needs [`reset`](Self::reset) at all.
    fn needs_reset(&self, usage: Usage) -> bool {
        let _ = usage;
        true
    }

    /// Says that the next statement or COMMIT is the owner's last and that `reset` follows, so
    /// that the driver may send both in one flight. `reset` must still report whether it worked.
    fn expect_reset(&self, connection: &mut Self::Connection, usage: Usage) {
        let _ = (connection, usage);
    }

    /// Closes a connection in good order.
    fn close(&self, connection: Self::Connection) -> impl Future<Output = ()> + Send {
        async move { drop(connection) }
    }

    /// Whether the connection is known to be dead. Called on each checkout, so it must do no I/O.
    fn is_closed(&self, connection: &Self::Connection) -> bool {
        let _ = connection;
        false
    }

    /// A way to reach a new connection while a borrower has it.
    fn remote(&self, connection: &Self::Connection) -> Option<Arc<dyn Remote>> {
        let _ = connection;
        None
    }

    /// How long the server lets this connection lie idle. The pool closes it before then.
    fn idle_limit(&self, connection: &Self::Connection) -> Option<Duration> {
        let _ = connection;
        None
    }

    /// What an error means for the connection and its transaction.
    fn classify(&self, error: &Self::Error) -> Fault {
        let _ = error;
        Fault::Other
    }

    /// The error's SQLSTATE, for [`Error::sqlstate`](crate::Error::sqlstate).
    fn sqlstate(&self, error: &Self::Error) -> Option<String> {
        let _ = error;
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
    /// The server itself cannot say whether it committed.
    OutcomeUnknown,
    /// From `connect`: trying again will not help, as with a wrong password.
    Rejected,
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
}

impl Usage {
    /// Whether every operation was [`Effect::Plain`], inside transactions too.
    pub fn is_plain(self) -> bool {
        !self.changed
    }
}

/// The future of a method that a driver left out. Its odd alignment lets the pool recognise it
/// through `impl Future`, and skip the job at compile time.
#[repr(align(64))]
struct Nothing<E>(PhantomData<fn() -> E>);

impl<E> Future for Nothing<E> {
    type Output = Result<(), E>;

    fn poll(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Self::Output> {
        Poll::Ready(Ok(()))
    }
}

fn does_nothing<'a, D: Driver, F>(_method: impl FnOnce(&'a D, &'a mut D::Connection) -> F) -> bool {
    size_of::<F>() == 0 && align_of::<F>() == align_of::<Nothing<()>>()
}

pub(crate) fn has_ping<D: Driver>() -> bool {
    !does_nothing(D::ping)
}

pub(crate) fn has_reset<D: Driver>() -> bool {
    !does_nothing(|driver: &D, connection| driver.reset(connection, Usage::default()))
}
