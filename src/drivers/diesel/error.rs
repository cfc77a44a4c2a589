//! Errors on their way from Diesel to the pool, and back.

use crate::Error;
use crate::driver::Fault;
use crate::drivers::orm::{Failure, Verdict};
use crate::drivers::postgres::PostgresError;
use crate::drivers::postgres_rules::{ServerError, refusal};
use diesel::result::{DatabaseErrorKind, Error as QueryError};
use std::fmt;

/// What the Diesel driver's calls and hooks fail with. `?` makes one of a
/// [`diesel::result::Error`], and converting the pool's [`Error`] gives that back.
#[derive(Debug)]
pub struct DieselError(pub(super) Cause);

#[derive(Debug)]
pub(super) enum Cause {
    /// It did not come through Diesel.
    Postgres(PostgresError),
    Query(Failure<QueryError>),
}

pub(super) fn failure(error: QueryError) -> Failure<QueryError> {
    let server = match &error {
        QueryError::DatabaseError(_, details) => details.sqlstate().map(|code| ServerError {
            sqlstate: code.to_string(),
            message: details.message().to_owned(),
            // Diesel drops the rest, which the connection has heard.
            ..ServerError::default()
        }),
        _ => None,
    };
    let fault = match &error {
        // Of tokio-postgres's own errors, Diesel keeps only the words.
        QueryError::DatabaseError(DatabaseErrorKind::UnableToSendCommand, details)
            if details.message() == "connection closed" =>
        {
            Fault::Disconnected
        }
        QueryError::NotFound
        | QueryError::QueryBuilderError(_)
        | QueryError::SerializationError(_)
        | QueryError::DeserializationError(_) => Fault::Harmless,
        _ => Fault::Other,
    };
    Failure::new(error, server, fault)
}

impl DieselError {
    pub(super) fn sqlstate(&self) -> Option<&str> {
        match &self.0 {
            Cause::Postgres(error) => error.sqlstate(),
            Cause::Query(failure) => failure.sqlstate(),
        }
    }

    /// Takes Diesel's error out of one that lacks what only the connection has heard, as from `run`.
    pub(super) fn take_unexplained(&self) -> Option<QueryError> {
        let Cause::Query(failure) = &self.0 else { return None };
        failure.server.as_ref().filter(|server| server.routine.is_none())?;
        failure.take_original()
    }

    pub(super) fn asks_to_send_again(&self) -> bool {
        matches!(&self.0, Cause::Query(it) if it.server.as_deref().is_some_and(refusal::asks_to_send_again))
    }

    pub(super) fn is_not_reset(&self) -> bool {
        matches!(&self.0, Cause::Postgres(error) if error.is_not_reset())
    }

    pub(super) fn is_stale_statement(&self) -> bool {
        matches!(&self.0, Cause::Query(failure) if failure.verdict == Verdict::Stale)
    }
}

impl From<QueryError> for DieselError {
    fn from(error: QueryError) -> Self {
        Self(Cause::Query(failure(error)))
    }
}

pub(super) fn from_postgres(error: PostgresError) -> DieselError {
    DieselError(Cause::Postgres(error))
}

impl fmt::Display for DieselError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Cause::Postgres(error) => error.fmt(f),
            Cause::Query(failure) => failure.fmt(f),
        }
    }
}

impl std::error::Error for DieselError {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match &self.0 {
            Cause::Postgres(error) => error.source(),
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
