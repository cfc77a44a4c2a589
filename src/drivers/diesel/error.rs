//! Errors on their way from Diesel to the pool, and back.

use crate::Error;
use crate::driver::Fault;
use crate::drivers::orm::{Failure, Seen, Verdict};
use crate::drivers::postgres::PostgresError;
use diesel::result::{DatabaseErrorKind, Error as QueryError};
use std::fmt;

/// What the Diesel driver's calls and hooks fail with. `?` makes one of a
/// [`diesel::result::Error`], and converting the pool's [`Error`] gives that back.
#[derive(Debug)]
pub struct DieselError(pub(super) Cause);

#[derive(Debug)]
pub(super) enum Cause {
    Dial(PostgresError),
    Query(Failure<QueryError>),
}

impl DieselError {
    pub(super) fn new(error: QueryError, seen: Seen) -> Self {
        let sqlstate = match &error {
            QueryError::DatabaseError(_, details) => {
                details.sqlstate().map(|code| code.to_string())
            }
            _ => None,
        };
        let verdict = match &error {
            // Diesel drops the severity. A fatal error also closes the socket, which the pool sees.
            _ if sqlstate.is_some() => Verdict::Server { is_fatal: false, asked_read_only: false },
            // Of tokio-postgres's own errors, Diesel keeps only the words.
            QueryError::DatabaseError(DatabaseErrorKind::UnableToSendCommand, details)
                if details.message() == "connection closed" =>
            {
                Verdict::Known(Fault::Disconnected)
            }
            QueryError::NotFound
            | QueryError::QueryBuilderError(_)
            | QueryError::SerializationError(_)
            | QueryError::DeserializationError(_) => Verdict::Known(Fault::Harmless),
            _ => Verdict::Known(Fault::Other),
        };
        Self(Cause::Query(seen.explain(Failure::new(error, sqlstate, verdict))))
    }

    pub(super) fn sqlstate(&self) -> Option<&str> {
        match &self.0 {
            Cause::Dial(error) => error.code().map(|code| code.code()),
            Cause::Query(failure) => failure.sqlstate.as_deref(),
        }
    }
}

impl From<QueryError> for DieselError {
    fn from(error: QueryError) -> Self {
        Self::new(error, Seen::default())
    }
}

impl fmt::Display for DieselError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Cause::Dial(error) => error.fmt(f),
            Cause::Query(failure) => failure.fmt(f),
        }
    }
}

impl std::error::Error for DieselError {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match &self.0 {
            Cause::Dial(error) => error.source(),
            Cause::Query(_) => None,
        }
    }
}

/// A failed statement or COMMIT becomes the error that Diesel raised, for the first clone that is
/// converted. Any other becomes `QueryBuilderError`, in which [`pool_error`] finds it.
impl From<Error> for QueryError {
    fn from(error: Error) -> Self {
        let original = match error.driver_error() {
            Some(DieselError(Cause::Query(failure))) => failure.take(&error),
            _ => None,
        };
        original.unwrap_or_else(|| Self::QueryBuilderError(error.into()))
    }
}

/// The pool's own error inside one of Diesel's, such as a checkout timeout or "outcome unknown".
pub fn pool_error(error: &QueryError) -> Option<&Error> {
    match error {
        QueryError::QueryBuilderError(error) => error.downcast_ref(),
        _ => None,
    }
}
