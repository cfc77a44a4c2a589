//! Errors on their way from sqlx to the pool, and back.

use crate::Error;
use crate::driver::Fault;
use crate::drivers::orm::{Failure, Verdict};
use crate::drivers::postgres_rules;
use sqlx_postgres::{PgDatabaseError, PgSeverity};
use std::{fmt, io};

/// What the sqlx driver's calls and hooks fail with. `?` makes one of a [`sqlx_core::Error`], and
/// converting the pool's [`Error`] gives that back.
#[derive(Debug)]
pub struct SqlxError(pub(super) Failure<sqlx_core::Error>);

impl SqlxError {
    pub(super) fn at_login(error: sqlx_core::Error) -> Self {
        let is_rejection = match from_server(&error) {
            Some(error) => postgres_rules::rejects_login(error.code()),
            None => matches!(error, sqlx_core::Error::Configuration(_) | sqlx_core::Error::Tls(_)),
        };
        let mut error = Self::from(error);
        error.0.verdict = Verdict::Known(if is_rejection { Fault::Rejected } else { Fault::Other });
        error
    }
}

fn from_server(error: &sqlx_core::Error) -> Option<&PgDatabaseError> {
    error.as_database_error()?.try_downcast_ref()
}

/// Whether the server refused a statement and stays connected.
pub(super) fn is_refusal(error: &sqlx_core::Error) -> bool {
    from_server(error).is_some_and(|error| !is_fatal(error))
}

fn is_fatal(error: &PgDatabaseError) -> bool {
    matches!(error.severity(), PgSeverity::Fatal | PgSeverity::Panic)
}

impl From<sqlx_core::Error> for SqlxError {
    fn from(error: sqlx_core::Error) -> Self {
        use sqlx_core::Error::{BeginFailed, InvalidSavePointStatement, Io, Protocol, Tls};
        let server = from_server(&error);
        let verdict = match (server, &error) {
            // sqlx has forgotten the statement, so another attempt prepares it afresh.
            (Some(error), _) if postgres_rules::is_stale_plan(error.code(), error.routine()) => {
                Verdict::Known(Fault::Conflict)
            }
            (Some(error), _) => {
                Verdict::Server { is_fatal: is_fatal(error), asked_read_only: false }
            }
            (None, Io(_) | Tls(_)) => Verdict::Known(Fault::Disconnected),
            (None, Protocol(_) | BeginFailed | InvalidSavePointStatement) => {
                Verdict::Known(Fault::Other)
            }
            (None, _) => Verdict::Known(Fault::Harmless),
        };
        let sqlstate = server.map(|error| error.code().to_owned());
        Self(Failure::new(error, sqlstate, verdict))
    }
}

impl fmt::Display for SqlxError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl std::error::Error for SqlxError {}

/// A failed statement or COMMIT becomes the error that sqlx raised, for the first clone that is
/// converted. Any other becomes `Io`, in which [`pool_error`] finds it.
impl From<Error> for sqlx_core::Error {
    fn from(error: Error) -> Self {
        let original = error.driver_error().and_then(|SqlxError(failure)| failure.take(&error));
        original.unwrap_or_else(|| Self::Io(io::Error::other(error)))
    }
}

/// The pool's own error inside one of sqlx's, such as a checkout timeout or "outcome unknown".
pub fn pool_error(error: &sqlx_core::Error) -> Option<&Error> {
    match error {
        sqlx_core::Error::Io(error) => error.get_ref()?.downcast_ref(),
        _ => None,
    }
}
