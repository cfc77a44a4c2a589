//! PostgreSQL, through [`diesel_async`] 0.10.
//!
//! Diesel's queries run on a `Conn<Diesel>`, as in `users.load(&mut conn)`, and on a [`Handle`],
//! which also has Diesel's own `transaction`. Diesel's error converts from the pool's, so a
//! transaction's body can return it.

mod captured;
mod connection;
mod error;
mod handle;
mod statement;

pub use super::credentials::Credentials;
pub use connection::DieselConnection;
pub use error::{DieselError, pool_error};
pub use handle::Handle;
pub use {::diesel, diesel_async};

use super::postgres::Postgres;
use super::postgres_rules;
use crate::driver::{Fault, Remote, SqlDriver, Step, Transactional, Usage};
use crate::{BoxError, Driver, Error};
use ::diesel::sql_types::BigInt;
use diesel_async::SimpleAsyncConnection;
use error::Cause;
use std::sync::Arc;

/// The Diesel driver for PostgreSQL.
#[derive(Clone, Debug)]
pub struct Diesel {
    postgres: Postgres,
}

impl Diesel {
    /// Reads a URL or a `key=value` string as [`Postgres::from_url`] does, with several hosts and TLS.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`](crate::ErrorKind::Config), with the cause and without the password.
    pub fn from_url(url: &str) -> Result<Self, Error> {
        Postgres::from_url(url).map(|postgres| Self { postgres })
    }

    /// Asks `fetch` for the login of each new connection. Its error counts as a passing failure.
    #[must_use]
    pub fn credentials<F, Fut>(self, fetch: F) -> Self
    where
        F: Fn() -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<Credentials, BoxError>> + Send + 'static,
    {
        Self { postgres: self.postgres.credentials(fetch) }
    }
}

impl Driver for Diesel {
    type Connection = DieselConnection;
    type Error = DieselError;

    async fn connect(&self) -> Result<DieselConnection, DieselError> {
        let dialled =
            self.postgres.dial().await.map_err(|error| DieselError(Cause::Dial(error)))?;
        Ok(DieselConnection::open(dialled).await?)
    }

    async fn ping(&self, connection: &mut DieselConnection) -> Result<(), DieselError> {
        // An empty query is answered even in a failed transaction.
        Ok(connection.batch_execute("").await?)
    }

    async fn reset(
        &self,
        connection: &mut DieselConnection,
        usage: Usage,
    ) -> Result<(), DieselError> {
        Ok(connection.reset(usage).await?)
    }

    async fn close(&self, connection: DieselConnection) {
        connection.close().await;
    }

    fn is_closed(&self, connection: &DieselConnection) -> bool {
        connection.is_closed()
    }

    fn remote(&self, connection: &DieselConnection) -> Option<Arc<dyn Remote>> {
        Some(connection.remote())
    }

    fn classify(&self, error: &DieselError) -> Fault {
        match &error.0 {
            Cause::Dial(error) => self.postgres.classify(error),
            Cause::Query(failure) => failure.fault(self.postgres.is_writer()),
        }
    }

    fn sqlstate(&self, error: &DieselError) -> Option<String> {
        error.sqlstate().map(str::to_owned)
    }
}

impl Transactional for Diesel {
    async fn step(&self, connection: &mut DieselConnection, step: Step) -> Result<(), DieselError> {
        let result = connection.step(step).await;
        result.map_err(|error| connection.explain(error))
    }
}

impl SqlDriver for Diesel {
    const UNIX_TIME: &'static str = postgres_rules::UNIX_TIME;

    async fn run_sql(connection: &mut DieselConnection, sql: &str) -> Result<(), DieselError> {
        Ok(connection.batch_execute(sql).await?)
    }

    async fn query_integer(
        connection: &mut DieselConnection,
        sql: &str,
    ) -> Result<Option<i64>, DieselError> {
        let query = captured::Captured::text(sql, false);
        Ok(connection.first_column::<BigInt, i64>(query).await?.pop())
    }
}
