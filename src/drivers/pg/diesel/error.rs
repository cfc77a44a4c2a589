//! Errors on their way from Diesel to the pool, and back.

use super::DieselConnection;
use crate::Error;
use crate::driver::Fault;
use crate::drivers::pg::error::PostgresError;
use crate::drivers::pg::failure::{self, Failure};
use crate::drivers::pg::rules::ServerError;
use diesel::result::{DatabaseErrorKind, Error as QueryError};
use std::fmt;

/// What the Diesel driver's calls and hooks fail with. `?` makes one of a
/// [`diesel::result::Error`], and converting the pool's [`Error`] gives that back.
#[derive(Debug)]
pub struct DieselError(pub(super) PostgresError);

pub(super) fn failure(error: QueryError) -> Failure {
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

impl From<QueryError> for DieselError {
    fn from(error: QueryError) -> Self {
        Self(failure(error).into())
    }
}

impl fmt::Display for DieselError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl std::error::Error for DieselError {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.source()
    }
}

/// A failed statement or COMMIT becomes the error that Diesel raised, for the first clone that is
/// converted. Any other becomes `QueryBuilderError`, in which [`pool_error`] finds it.
impl From<Error> for QueryError {
    fn from(error: Error) -> Self {
        let original = failure::original::<DieselConnection, _>(&error);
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
