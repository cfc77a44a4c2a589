//! The one trait that every driver implements.

use super::{Fault, Occasion, Opened, Return, Server, Usage};
use crate::base::Config;
use std::future::Ready;

/// Opens and looks after one kind of connection.
///
/// The two types and [`connect`](Self::connect) make a working driver. The pool runs each future in
/// a task of its own, under a deadline, and drops it when that passes. A connection whose future
/// failed, timed out or panicked is closed.
///
/// A method that returns an `Option` of a future says with `None` that there is nothing to do. The
/// pool may call it only to find that out, so all its work belongs inside the future.
#[expect(unused_variables, reason = "the defaults name their parameters for the docs")]
pub trait Driver: Send + Sync + 'static {
    /// What a borrower gets.
    type Connection: Send + 'static;
    /// What the driver's calls fail with.
    type Error: std::error::Error + Send + Sync + 'static;

    /// Opens a connection.
    fn connect(&self) -> impl Future<Output = Result<Self::Connection, Self::Error>> + Send;

    /// Changes the settings that the driver's URL has named, as by `connection_limit=5`. The builder's
    /// methods then overrule these.
    fn configure(&self, config: &mut Config) {}

    /// Checks that a connection answers.
    ///
    /// The pool also pings after an operation was dropped halfway, so a ping must not succeed
    /// until earlier requests have finished, and must work inside a failed transaction. Without a
    /// ping, such a connection is closed. A driver has a ping for all its connections, or for none.
    fn ping(
        &self,
        connection: &mut Self::Connection,
    ) -> Option<impl Future<Output = Result<(), Self::Error>> + Send> {
        None::<Ready<_>>
    }

    /// Makes the session like a newly opened one, if this usage calls for that. The pool runs its
    /// `on_connect` hook afterwards. It first asks before [`on_return`](Self::on_return).
    fn reset(
        &self,
        connection: &mut Self::Connection,
        usage: Usage,
    ) -> Option<impl Future<Output = Result<(), Self::Error>> + Send> {
        None::<Ready<_>>
    }

    /// Readies a lent connection for a special use, which does not happen if this fails. It runs in
    /// the borrower's task, under `statement_timeout`.
    fn prepare(
        &self,
        connection: &mut Self::Connection,
        occasion: Occasion,
    ) -> Option<impl Future<Output = Result<(), Self::Error>> + Send> {
        None::<Ready<_>>
    }

    /// What the pool should know of a new connection. It is asked once, after `on_connect`.
    fn opened(&self, connection: &Self::Connection) -> Opened {
        Opened::default()
    }

    /// Called as an owner gives the connection back, so it must do no I/O.
    fn on_return(&self, connection: &mut Self::Connection, returned: &mut Return) {}

    /// Waits until a writer may ask for a connection, for a server that takes one at a time.
    ///
    /// The pool calls it before it checks out for a transaction that is not read-only, or for an
    /// operation that [writes](crate::driver::Operation::writing). It runs in the caller's task, under no deadline,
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

    /// Whether code under `lock()` or `run` may have left something in the session that outlasts any open
    /// transaction. It must do no I/O.
    ///
    /// After `true` the owner keeps to this connection: it gets no other in its place or beside it, and
    /// an elastic scope is pinned.
    fn may_have_state(&self, connection: &Self::Connection) -> bool {
        true
    }

    /// A count that goes up when such code has surely left something, so that the pool can keep it from
    /// the scope's other handles. It must do no I/O.
    fn state_changes(&self, connection: &Self::Connection) -> Option<u64> {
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

    /// The server's code for the error, as `db.response.status_code` in spans and metrics.
    fn status_code(&self, error: &Self::Error) -> Option<String> {
        self.sqlstate(error)
    }
}
