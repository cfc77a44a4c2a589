//! The driver's error, and what each means to the pool.

use crate::BoxError;
use crate::driver::Fault;
use crate::drivers::rows::RowCount;
use mysql_async::{DriverError, IoError, ServerError};
use mysql_common::proto::codec::error::PacketCodecError;
use std::error::Error;
use std::time::Duration;
use std::{fmt, io};

/// A lock wait timeout, a deadlock or a lost Galera certification, a row changed since the
/// snapshot, and a lost Group Replication certification.
const CONFLICTS: [u16; 4] = [LOCK_WAIT_TIMEOUT, DEADLOCK, 1020, 3101];
const LOCK_WAIT_TIMEOUT: u16 = 1205;
const DEADLOCK: u16 = 1213;
/// Galera is not ready, the server is shutting down, a rollback failed, and the session was killed.
const GOING_AWAY: [u16; 4] = [1047, 1053, 1181, 1927];
const ERROR_DURING_COMMIT: u16 = 1180;
/// Also stands for options other than `--read-only`.
const OPTION_PREVENTS_STATEMENT: u16 = 1290;
const READ_ONLY_MODE: u16 = 1836;
const PACKET_TOO_LARGE: u16 = 1153;
const IDLE_FOR_TOO_LONG: u16 = 4031;
/// What a healthy server stops saying without a change to the client.
const PASSING: [u16; 16] = [
    // Too many connections, of all users or of this one, and too many prepared statements.
    1040, 1203, 1226, 1461, // No memory, thread or disk space.
    1037, 1041, 1135, 1021, 1114, // The statement or the session was stopped.
    1317, 1969, 3024, 3169,
    // The server is in offline mode, or it or ProxySQL's backend is not available.
    3032, 3168, 9001,
];

/// What the MySQL driver's calls and hooks fail with. `?` makes one of a [`mysql_async::Error`],
/// which [`Error::driver_error`](crate::Error::driver_error) finds again, as it does the
/// [`ServerError`] with the server's own code.
#[derive(Debug)]
pub struct MySqlError(Cause);

#[derive(Debug)]
pub(super) enum Cause {
    Client(mysql_async::Error),
    Connect(mysql_async::Error),
    Commit(mysql_async::Error),
    /// A lock was taken, and the statement had asked not to wait for it.
    NoWait(mysql_async::Error),
    Credentials(BoxError),
    RowCount(RowCount),
    NotAnInteger,
    OutOfStep,
    CannotReset(&'static str),
    RawTransactionOpen,
    ModeSetByHand,
    /// A declared session is refused, in these words and with the server's SQLSTATE.
    Session(String, Option<String>),
    TransactionEnded,
    CommittedEarly,
    /// A rollback has left writes in a table that has no transactions.
    NotUndone,
    /// The connection is gone with writes that may be in such a table.
    PerhapsNotUndone,
    WriteInReadOnly,
    /// Why a lost session may have had state.
    HiddenState(String),
    /// A statement has changed the declared setting of this name.
    ChangedDeclared(String),
    /// It reported success after a KILL, and changed nothing.
    Interrupted,
    /// It reported success after a KILL, and may have changed something.
    CutShort,
    /// The connection was found closed after its transaction had lain idle for the server's limit.
    IdleTransaction(Duration, mysql_async::Error),
    Certificate(String),
    NodeNotReached,
}

impl MySqlError {
    pub(super) fn while_connecting(self) -> Self {
        if let Cause::Client(error) = self.0 { Self(Cause::Connect(error)) } else { self }
    }

    pub(super) fn while_committing(self) -> Self {
        if let Cause::Client(error) = self.0 { Self(Cause::Commit(error)) } else { self }
    }

    /// MariaDB closes such a connection without a word.
    pub(super) fn after_idling(self, limit: Duration) -> Self {
        match self.0 {
            Cause::Client(error @ mysql_async::Error::Io(_)) => {
                Self(Cause::IdleTransaction(limit, error))
            }
            _ => self,
        }
    }

    /// Whether the server has rolled the transaction back to end a deadlock.
    pub(super) fn is_deadlock(&self) -> bool {
        self.server_error().is_some_and(|error| error.code == DEADLOCK)
    }

    /// MariaDB answers `NOWAIT` as it does a lock wait timeout, so only the time tells them apart.
    pub(super) fn as_declined_wait(&self, took: Duration) -> Option<Self> {
        // No timeout but zero is shorter than a second.
        let is_at_once = took < Duration::from_millis(900);
        match &self.0 {
            Cause::Client(mysql_async::Error::Server(error))
                if error.code == LOCK_WAIT_TIMEOUT && is_at_once =>
            {
                Some(Self(Cause::NoWait(mysql_async::Error::Server(error.clone()))))
            }
            _ => None,
        }
    }

    pub(super) fn server_error(&self) -> Option<&ServerError> {
        match self.client_error()? {
            mysql_async::Error::Server(error) => Some(error),
            _ => None,
        }
    }

    pub(super) fn sqlstate(&self) -> Option<&str> {
        match &self.0 {
            Cause::Session(_, sqlstate) => sqlstate.as_deref(),
            Cause::WriteInReadOnly => Some("25006"),
            _ => self.server_error().map(|error| error.state.as_str()),
        }
    }

    /// Whether a healthy server turned the statement down.
    pub(super) fn is_refusal(&self) -> bool {
        self.server_error().is_some_and(is_refusal)
    }

    fn client_error(&self) -> Option<&mysql_async::Error> {
        match &self.0 {
            Cause::Client(error)
            | Cause::Connect(error)
            | Cause::Commit(error)
            | Cause::NoWait(error)
            | Cause::IdleTransaction(_, error) => Some(error),
            _ => None,
        }
    }

    pub(super) fn fault(&self, is_writer: bool) -> Fault {
        use mysql_async::Error::{Io, Server};
        match &self.0 {
            Cause::Client(Server(error)) => server_fault(error, is_writer),
            Cause::Client(Io(error)) if is_too_large(error) => Fault::OverLimit,
            Cause::IdleTransaction(..) => Fault::OverLimit,
            Cause::Certificate(_) => Fault::Rejected,
            Cause::Client(Io(_)) | Cause::OutOfStep => Fault::Disconnected,
            // mysql_async closes the connection after any that is not, and the pool sees that.
            Cause::Client(_) | Cause::RowCount(_) | Cause::NotAnInteger => Fault::Harmless,
            Cause::Connect(error) if is_permanent(error) => Fault::Rejected,
            // Only these prove that the server rolled back.
            Cause::Commit(Server(error)) if CONFLICTS.contains(&error.code) => Fault::Conflict,
            Cause::Commit(Server(error))
                if is_read_only(error) || error.code == IDLE_FOR_TOO_LONG =>
            {
                server_fault(error, is_writer)
            }
            Cause::Commit(_)
            | Cause::CommittedEarly
            | Cause::NotUndone
            | Cause::PerhapsNotUndone
            | Cause::CutShort => Fault::OutcomeUnknown,
            Cause::ChangedDeclared(_) | Cause::ModeSetByHand => Fault::Misuse,
            Cause::Connect(_)
            | Cause::Credentials(_)
            | Cause::CannotReset(_)
            | Cause::RawTransactionOpen
            | Cause::Session(..)
            | Cause::TransactionEnded
            | Cause::NoWait(_)
            | Cause::WriteInReadOnly
            | Cause::HiddenState(_)
            | Cause::Interrupted
            | Cause::NodeNotReached => Fault::Other,
        }
    }
}

fn server_fault(error: &ServerError, is_writer: bool) -> Fault {
    match error.code {
        ERROR_DURING_COMMIT => Fault::OutcomeUnknown,
        PACKET_TOO_LARGE => Fault::OverLimit,
        IDLE_FOR_TOO_LONG => Fault::IdleTooLong,
        code if CONFLICTS.contains(&code) => Fault::Conflict,
        code if GOING_AWAY.contains(&code) || error.state.starts_with("08") => Fault::Disconnected,
        _ if is_read_only(error) && is_writer => Fault::ReadOnly,
        _ if is_read_only(error) => Fault::Standby,
        _ => Fault::Other,
    }
}

fn is_read_only(error: &ServerError) -> bool {
    error.code == READ_ONLY_MODE
        || (error.code == OPTION_PREVENTS_STATEMENT && error.message.contains("read-only"))
}

fn is_refusal(error: &ServerError) -> bool {
    server_fault(error, true) == Fault::Other && !PASSING.contains(&error.code)
}

fn is_permanent(error: &mysql_async::Error) -> bool {
    match error {
        mysql_async::Error::Server(error) => is_refusal(error),
        mysql_async::Error::Driver(error) => matches!(
            error,
            DriverError::NoClientSslFlagFromServer
                | DriverError::UnknownAuthPlugin { .. }
                | DriverError::CleartextPluginDisabled
                | DriverError::MysqlOldPasswordDisabled
                | DriverError::NamedPipesDisabled
                | DriverError::NoKeyFound
        ),
        mysql_async::Error::Io(error) => is_tls_failure(error),
        mysql_async::Error::Other(_) | mysql_async::Error::Url(_) => false,
    }
}

fn io_cause(error: &IoError) -> Option<&io::Error> {
    error.source()?.downcast_ref()
}

fn is_too_large(error: &IoError) -> bool {
    let cause = io_cause(error).and_then(|cause| cause.get_ref()?.downcast_ref());
    matches!(cause, Some(PacketCodecError::PacketTooLarge))
}

fn is_tls_failure(error: &IoError) -> bool {
    // Which variants there are depends on mysql_async's features. The other one is TLS's own.
    io_cause(error).is_none_or(|cause| cause.get_ref().is_some_and(|inner| is_from_rustls(inner)))
}

#[cfg(feature = "rustls")]
fn is_from_rustls(error: &(dyn Error + 'static)) -> bool {
    error.is::<rustls::Error>()
}

#[cfg(not(feature = "rustls"))]
fn is_from_rustls(_: &(dyn Error + 'static)) -> bool {
    false
}

impl From<mysql_async::Error> for MySqlError {
    fn from(error: mysql_async::Error) -> Self {
        Self(Cause::Client(error))
    }
}

impl From<Cause> for MySqlError {
    fn from(cause: Cause) -> Self {
        Self(cause)
    }
}

impl fmt::Display for MySqlError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Cause::Client(error) | Cause::Connect(error) | Cause::Commit(error) | Cause::NoWait(error) => error.fmt(f),
            Cause::Credentials(error) => write!(f, "the credentials hook failed: {error}"),
            Cause::RowCount(count) => count.fmt(f),
            Cause::NotAnInteger => f.write_str("the query did not return an integer"),
            Cause::OutOfStep => f.write_str("an earlier request on it was never answered"),
            Cause::CannotReset(why) => write!(f, "the session cannot be reset: {why}"),
            Cause::RawTransactionOpen => {
                f.write_str("a raw transaction was left open on the connection, and is rolled back")
            }
            Cause::ModeSetByHand => f.write_str("a SET TRANSACTION before it would hold for its first attempt only. Use the options of transaction_with()"),
            Cause::TransactionEnded => f.write_str("the server has ended the transaction"),
            Cause::CommittedEarly => f.write_str(
                "a procedure, DDL or raw code may have committed or replaced the transaction",
            ),
            Cause::NotUndone => f.write_str("the rollback could not undo a write to a table that has no transactions, such as one of MyISAM's"),
            Cause::PerhapsNotUndone => f.write_str("the transaction was lost, and may have written to a table that has no transactions, such as one of MyISAM's"),
            Cause::WriteInReadOnly => f.write_str("a read-only transaction cannot write"),
            Cause::ChangedDeclared(name) => write!(f, "nothing was run, since an earlier statement changed the declared setting {name:?}. Nest with_session() instead"),
            Cause::Interrupted => f.write_str("it was interrupted"),
            Cause::CutShort => f.write_str("the server reported success after it was told to stop, so a part may have been skipped"),
            Cause::IdleTransaction(limit, error) => {
                write!(f, "its transaction lay idle for longer than the server's limit of {limit:?}: {error}")
            }
            Cause::Certificate(why) | Cause::HiddenState(why) | Cause::Session(why, _) => f.write_str(why),
            Cause::NodeNotReached => f.write_str("no new connection reached the session's server"),
        }
    }
}

impl Error for MySqlError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        match &self.0 {
            Cause::Credentials(source) => Some(&**source),
            _ => self.client_error().map(|error| error as _),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn server(code: u16, message: &str) -> MySqlError {
        let (message, state) = (message.to_owned(), "HY000".to_owned());
        mysql_async::Error::Server(ServerError { code, message, state }).into()
    }

    #[test]
    fn only_a_proven_rollback_settles_a_failed_commit() {
        let fault = |code, message| server(code, message).while_committing().fault(true);
        assert_eq!(fault(1213, "Deadlock found"), Fault::Conflict);
        assert_eq!(fault(1290, "running with the --read-only option"), Fault::ReadOnly);
        for code in [1047, 1053, 1105, 1180, 1290, 1317, 1927] {
            assert_eq!(fault(code, ""), Fault::OutcomeUnknown, "{code}");
        }
    }

    #[test]
    fn a_connect_is_tried_again_unless_the_server_refused_the_login() {
        let fault = |code| server(code, "").while_connecting().fault(true);
        assert_eq!([1044, 1045, 1049].map(fault), [Fault::Rejected; 3]);
        assert_eq!([1040, 1047, 1053, 1226].map(fault), [Fault::Other; 4]);
    }

    #[test]
    fn only_the_read_only_option_retires_a_writer() {
        let read_only = server(1290, "running with the --super-read-only option");
        assert_eq!(read_only.fault(true), Fault::ReadOnly);
        assert_eq!(read_only.fault(false), Fault::Standby);
        assert_eq!(server(1290, "the --secure-file-priv option").fault(true), Fault::Other);
    }
}
