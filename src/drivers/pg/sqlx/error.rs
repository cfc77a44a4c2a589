//! Errors on their way from sqlx to the pool, and back.

use super::SqlxConnection;
use crate::Error;
use crate::driver::Fault;
use crate::drivers::pg::error::PostgresError;
use crate::drivers::pg::failure::{self, Failure, Verdict};
use crate::drivers::pg::rules::{Cached, ServerError};
use sqlx_postgres::{PgDatabaseError, PgSeverity};
use std::{fmt, io};

/// What the sqlx driver's calls and hooks fail with. `?` makes one of a [`sqlx_core::Error`], and
/// converting the pool's [`Error`] gives that back.
#[derive(Debug)]
pub struct SqlxError(pub(super) PostgresError);

fn from_server(error: &sqlx_core::Error) -> Option<ServerError> {
    let error: &PgDatabaseError = error.as_database_error()?.try_downcast_ref()?;
    Some(ServerError {
        sqlstate: error.code().to_owned(),
        message: error.message().to_owned(),
        is_fatal: matches!(error.severity(), PgSeverity::Fatal | PgSeverity::Panic),
        routine: error.routine().map(str::to_owned),
        context: error.r#where().map(str::to_owned),
    })
}

/// Whether the server refused a statement and stays connected.
pub(super) fn is_refusal(error: &sqlx_core::Error) -> bool {
    from_server(error).is_some_and(|error| !error.is_fatal)
}

pub(super) fn failure(error: sqlx_core::Error) -> Failure {
    use sqlx_core::Error::{BeginFailed, InvalidSavePointStatement, Io, Protocol};
    let fault = match &error {
        Io(_) => Fault::Disconnected,
        Protocol(_) | BeginFailed | InvalidSavePointStatement => Fault::Other,
        _ => Fault::Harmless,
    };
    let server = from_server(&error);
    let mut failure = Failure::new(error, server, fault);
    if failure.is_explained_by(Cached::UNSEEN) {
        failure.verdict = Verdict::Stale;
    }
    failure
}

impl From<sqlx_core::Error> for SqlxError {
    fn from(error: sqlx_core::Error) -> Self {
        Self(failure(error).into())
    }
}

impl fmt::Display for SqlxError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl std::error::Error for SqlxError {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.source()
    }
}

/// A failed statement or COMMIT becomes the error that sqlx raised, for the first clone that is
/// converted. Any other becomes `Io`, in which [`pool_error`] finds it.
impl From<Error> for sqlx_core::Error {
    fn from(error: Error) -> Self {
        let original = failure::original::<SqlxConnection, _>(&error);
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
