//! The driver's error, and what each means to the pool.

use super::dial::DialError;
use crate::BoxError;
use crate::driver::Fault;
use crate::drivers::postgres_rules;
use crate::drivers::rows::RowCount;
use std::error::Error;
use std::fmt;
use tokio_postgres::error::{Severity, SqlState};

/// What the PostgreSQL driver's calls and hooks fail with. `?` makes one of a
/// [`tokio_postgres::Error`], which [`Error::driver_error`](crate::Error::driver_error) finds again.
#[derive(Debug)]
pub struct PostgresError(Cause);

#[derive(Debug)]
pub(super) enum Cause {
    Client(tokio_postgres::Error),
    /// A cached statement no longer fits the schema. The cache has been cleared.
    StaleStatement(tokio_postgres::Error),
    /// It happened after the session asked to be read-only.
    WhileReadOnly(tokio_postgres::Error),
    RawTransactionOpen,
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
    pub(in crate::drivers) fn code(&self) -> Option<&SqlState> {
        match &self.0 {
            Cause::Client(error) | Cause::StaleStatement(error) | Cause::WhileReadOnly(error) => {
                error.code()
            }
            Cause::Dial(error) => error.code(),
            _ => None,
        }
    }

    pub(super) fn is_stale_statement(&self) -> bool {
        matches!(self.0, Cause::StaleStatement(_))
    }

    pub(super) fn fault(&self, is_writer: bool) -> Fault {
        let (error, expects_writes) = match &self.0 {
            Cause::Client(error) => (error, is_writer),
            Cause::WhileReadOnly(error) => (error, false),
            Cause::StaleStatement(_) => return Fault::Conflict,
            Cause::Dial(error) if error.is_permanent() => return Fault::Rejected,
            Cause::Dial(_) | Cause::Credentials(_) | Cause::RawTransactionOpen => {
                return Fault::Other;
            }
            Cause::Parameter { .. } | Cause::ParameterCount { .. } | Cause::RowCount(_) => {
                return Fault::Harmless;
            }
        };
        match error.as_db_error() {
            Some(error) => {
                let is_fatal =
                    matches!(error.parsed_severity(), Some(Severity::Fatal | Severity::Panic));
                postgres_rules::fault(error.code().code(), is_fatal, expects_writes)
            }
            None if error.is_closed() => Fault::Disconnected,
            None => Fault::Harmless,
        }
    }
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
            Cause::Client(error) | Cause::StaleStatement(error) | Cause::WhileReadOnly(error) => {
                match error.as_db_error() {
                    Some(words) => write!(f, "{error}: {words}"),
                    None => error.fmt(f),
                }
            }
            Cause::RawTransactionOpen => f.write_str("a transaction cannot begin while a raw one is open on the connection. End that one first"),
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
            Cause::Client(error) | Cause::StaleStatement(error) | Cause::WhileReadOnly(error) => {
                Some(error)
            }
            Cause::Dial(error) => Some(error),
            Cause::Credentials(source) | Cause::Parameter { source, .. } => Some(&**source),
            Cause::ParameterCount { .. } | Cause::RowCount(_) | Cause::RawTransactionOpen => None,
        }
    }
}
