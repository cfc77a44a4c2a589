//! The driver's error, and what each means to the pool.

use super::dial::DialError;
use super::failure::{Failure, Verdict};
use crate::BoxError;
use crate::driver::Fault;
use crate::drivers::pg::rules::{ServerError, refusal};
use crate::drivers::rows::RowCount;
use std::error::Error;
use std::fmt;
use std::sync::Arc;
use tokio_postgres::error::{Severity, SqlState};

/// What the PostgreSQL driver's calls and hooks fail with. `?` makes one of a
/// [`tokio_postgres::Error`], which [`Error::driver_error`](crate::Error::driver_error) finds again.
#[derive(Debug)]
pub struct PostgresError(pub(super) Cause);

#[derive(Debug)]
pub(super) enum Cause {
    Client(tokio_postgres::Error),
    /// A cached statement no longer fits the schema. The cache has been cleared.
    StaleStatement(tokio_postgres::Error),
    /// It happened after the session asked to be read-only.
    WhileReadOnly(tokio_postgres::Error),
    /// What the server said outside any call, and the client's error for it if there is one.
    Server(Box<ServerError>, Option<Arc<tokio_postgres::Error>>),
    /// It came through Diesel or sqlx.
    #[cfg_attr(not(any(feature = "diesel", feature = "sqlx")), allow(dead_code))]
    Library(Failure),
    InDoubt(&'static str),
    RawTransactionOpen,
    /// An owner has dropped every prepared statement.
    Deallocated,
    /// The library counts other transactions than the pool's.
    Unbalanced,
    /// sqlx would take one request's answer for another's. The call may have run something before.
    OutOfStep {
        has_run: bool,
    },
    /// Diesel has looked a type up whose name means another now.
    #[cfg_attr(not(feature = "diesel"), allow(dead_code))]
    ShadowedType {
        is_unused: bool,
    },
    /// The connection ended, and the client gave no reason.
    Ended,
    /// A declared session is refused, in these words.
    Session(String),
    /// A deferred reset failed with this error, or was not answered in time.
    NotReset(Option<Box<ServerError>>),
    Dial(DialError),
    Credentials(BoxError),
    Parameter {
        number: usize,
        source: BoxError,
    },
    ParameterCount {
        expected: usize,
        given: usize,
    },
    RowCount(RowCount),
}

impl PostgresError {
    /// The server's error, if it came through the library.
    fn reported(&self) -> Option<ServerError> {
        match &self.0 {
            Cause::Client(error) | Cause::WhileReadOnly(error) => server_error(error),
            Cause::Library(failure) => failure.server.as_deref().cloned(),
            _ => None,
        }
    }

    /// Its words, if the wire turned the request down.
    fn refusal(&self) -> Option<String> {
        refusal::found_in(&self.reported()?).map(str::to_owned)
    }

    pub(super) fn sqlstate(&self) -> Option<&str> {
        match &self.0 {
            _ if self.refusal().is_some() => None,
            Cause::Client(error) | Cause::StaleStatement(error) | Cause::WhileReadOnly(error) => {
                error.code().map(SqlState::code)
            }
            Cause::Server(error, _) | Cause::NotReset(Some(error)) => Some(&error.sqlstate),
            Cause::Library(failure) => Some(&failure.server.as_ref()?.sqlstate),
            Cause::Dial(error) => error.code().map(SqlState::code),
            _ => None,
        }
    }

    pub(super) fn is_stale_statement(&self) -> bool {
        matches!(
            self.0,
            Cause::StaleStatement(_) | Cause::Library(Failure { verdict: Verdict::Stale, .. })
        )
    }

    pub(super) fn asks_to_send_again(&self) -> bool {
        self.reported().is_some_and(|error| refusal::asks_to_send_again(&error))
    }

    pub(super) fn is_not_reset(&self) -> bool {
        matches!(self.0, Cause::NotReset(_))
    }

    pub(super) fn fault(&self, is_writer: bool) -> Fault {
        let (error, asked_read_only) = match &self.0 {
            Cause::Client(error) => (error, false),
            Cause::WhileReadOnly(error) => (error, true),
            Cause::Server(error, _) => return error.fault(is_writer, false),
            Cause::Library(failure) => return failure.fault(is_writer),
            Cause::OutOfStep { has_run: true } => return Fault::OverLimit,
            Cause::OutOfStep { has_run: false } => return Fault::IdleTooLong,
            Cause::ShadowedType { is_unused: true } => return Fault::NotReset,
            Cause::InDoubt(_) => return Fault::OutcomeUnknown,
            Cause::NotReset(_) => return Fault::NotReset,
            Cause::Ended => return Fault::Disconnected,
            Cause::StaleStatement(_) => return Fault::Conflict,
            Cause::Dial(error) if error.is_permanent() => return Fault::Rejected,
            Cause::Session(_) | Cause::ShadowedType { .. } => return Fault::Misuse,
            Cause::Dial(_)
            | Cause::Credentials(_)
            | Cause::RawTransactionOpen
            | Cause::Unbalanced
            | Cause::Deallocated => {
                return Fault::Other;
            }
            Cause::Parameter { .. } | Cause::ParameterCount { .. } | Cause::RowCount(_) => {
                return Fault::Harmless;
            }
        };
        match server_error(error) {
            Some(error) => error.fault(is_writer, asked_read_only),
            None if error.is_closed() => Fault::Disconnected,
            None => Fault::Harmless,
        }
    }
}

pub(super) fn server_error(error: &tokio_postgres::Error) -> Option<ServerError> {
    let error = error.as_db_error()?;
    Some(ServerError {
        sqlstate: error.code().code().to_owned(),
        message: error.message().to_owned(),
        // PgBouncer sends only the severity that a server may translate.
        is_fatal: error.parsed_severity().map_or(error.severity() == "FATAL", |severity| {
            matches!(severity, Severity::Fatal | Severity::Panic)
        }),
        routine: error.routine().map(str::to_owned),
        context: error.where_().map(str::to_owned),
    })
}

impl From<tokio_postgres::Error> for PostgresError {
    fn from(error: tokio_postgres::Error) -> Self {
        Self(Cause::Client(error))
    }
}

impl From<Cause> for PostgresError {
    fn from(cause: Cause) -> Self {
        Self(cause)
    }
}

impl fmt::Display for PostgresError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            _ if let Some(words) = self.refusal() => f.write_str(&words),
            Cause::Client(error) | Cause::StaleStatement(error) | Cause::WhileReadOnly(error) => {
                match error.as_db_error() {
                    Some(words) => write!(f, "{error}: {words}"),
                    None => error.fmt(f),
                }
            }
            Cause::Server(error, _) | Cause::NotReset(Some(error)) => error.fmt(f),
            Cause::NotReset(None) => f.write_str("no answer within cleanup_timeout"),
            Cause::Deallocated => f.write_str("the owner has deallocated the driver's statements"),
            Cause::Ended => f.write_str("connection closed"),
            Cause::InDoubt(why) => f.write_str(why),
            Cause::Session(why) => f.write_str(why),
            Cause::RawTransactionOpen => f.write_str("a transaction cannot begin while a raw one is open on the connection. End that one first"),
            Cause::Library(failure) => failure.fmt(f),
            Cause::Unbalanced => f.write_str("a transaction of the library's own, under lock() or run(), was leaked or has ended the pool's"),
            Cause::OutOfStep { .. } => f.write_str("sqlx has not read a COPY to its end, and would take its answer for the next statement's. Read its stream until it ends, or call finish() or abort()"),
            Cause::ShadowedType { .. } => f.write_str("under lock() or run(), Diesel remembers a type whose name now means another. Run the query on handle(), or name the type's schema"),
            Cause::Dial(error) => error.fmt(f),
            Cause::Credentials(error) => write!(f, "the credentials hook failed: {error}"),
            Cause::Parameter { number, source } => {
                write!(f, "cannot send parameter ${number}: {source}")
            }
            Cause::ParameterCount { expected, given } => {
                write!(f, "the statement takes {expected} parameters, and {given} were given")
            }
            Cause::RowCount(count) => count.fmt(f),
        }
    }
}

impl Error for PostgresError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        match &self.0 {
            _ if self.refusal().is_some() => None,
            Cause::Client(error) | Cause::StaleStatement(error) | Cause::WhileReadOnly(error) => {
                Some(error)
            }
            Cause::Server(_, error) => error.as_deref().map(|error| error as _),
            Cause::Dial(error) => Some(error),
            Cause::Credentials(source) | Cause::Parameter { source, .. } => Some(&**source),
            _ => None,
        }
    }
}
