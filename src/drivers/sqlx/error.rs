//! Errors on their way from sqlx to the pool, and back.

use crate::Error;
use crate::driver::Fault;
use crate::drivers::orm::{Failure, Verdict};
use crate::drivers::postgres_rules::{Cached, ServerError};
use sqlx_postgres::{PgConnectOptions, PgDatabaseError, PgSeverity};
use std::{fmt, io};

/// What the sqlx driver's calls and hooks fail with. `?` makes one of a [`sqlx_core::Error`], and
/// converting the pool's [`Error`] gives that back.
#[derive(Debug)]
pub struct SqlxError(pub(super) Failure<sqlx_core::Error>);

impl SqlxError {
    /// Without a Unix socket, the only files that a login opens are certificates and keys.
    pub(super) fn at_login(error: sqlx_core::Error, options: &PgConnectOptions) -> Self {
        use io::ErrorKind::{IsADirectory, NotFound};
        use sqlx_core::Error::{Configuration, Io, Tls};
        let uses_socket = options.get_socket().is_some() || options.get_host().starts_with('/');
        let error = match error {
            Io(cause) if !uses_socket && matches!(cause.kind(), NotFound | IsADirectory) => {
                Configuration(
                    format!("cannot read `sslrootcert`, `sslcert` or `sslkey`: {cause}").into(),
                )
            }
            error => error,
        };
        let is_rejection = match (from_server(&error), &error) {
            (Some(error), _) => error.rejects_login(),
            // rustls reports a certificate that it refuses this way.
            (None, Io(cause)) => cause.kind() == io::ErrorKind::InvalidData,
            (None, error) => matches!(error, Configuration(_) | Tls(_)),
        };
        let mut error = Self::from(error);
        error.0.verdict = Verdict::Known(if is_rejection { Fault::Rejected } else { Fault::Other });
        error
    }

    pub(super) fn is_stale_statement(&self) -> bool {
        self.0.verdict == Verdict::Stale
    }
}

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

impl From<sqlx_core::Error> for SqlxError {
    fn from(error: sqlx_core::Error) -> Self {
        use sqlx_core::Error::{BeginFailed, InvalidSavePointStatement, Io, Protocol, Tls};
        let fault = match &error {
            Io(_) | Tls(_) => Fault::Disconnected,
            Protocol(_) | BeginFailed | InvalidSavePointStatement => Fault::Other,
            _ => Fault::Harmless,
        };
        let server = from_server(&error);
        let mut failure = Failure::new(error, server, fault);
        if failure.is_explained_by(Cached::UNSEEN) {
            failure.verdict = Verdict::Stale;
        }
        Self(failure)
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
