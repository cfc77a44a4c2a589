//! PostgreSQL, through sqlx 0.9.
//!
//! `&Pool<Sqlx>` and `&Conn<Sqlx>` are executors, so `sqlx::query(..).fetch_all(&pool)` runs on the
//! scope's connection and joins the ambient transaction. [`sqlx_core::Error`], which is
//! `sqlx::Error`, converts from the pool's error, so a transaction's body can return it.

mod backend;
mod connection;
mod error;
mod executor;
mod statement;

pub use connection::SqlxConnection;
pub use error::{SqlxError, pool_error};
pub use {sqlx_core, sqlx_postgres};

use super::postgres_rules;
use crate::driver::{Fault, Remote, SqlDriver, Step, Transactional, Usage};
use crate::{Driver, Error, ErrorKind};
use sqlx_core::Url;
use sqlx_core::connection::{ConnectOptions, Connection};
use sqlx_core::executor::Executor;
use sqlx_core::query_scalar::query_scalar;
use sqlx_core::sql_str::AssertSqlSafe;
use sqlx_postgres::PgConnectOptions;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

/// The sqlx driver for PostgreSQL.
#[derive(Clone)]
pub struct Sqlx {
    options: Arc<PgConnectOptions>,
    transaction_pooling: bool,
    /// Whether any connection has been writable. A pool for a replica must not retire itself.
    is_writer: Arc<AtomicBool>,
}

impl Sqlx {
    /// Reads a `postgres://` or `postgresql://` URL as sqlx does. TLS needs one of sqlx's own
    /// `tls-` features.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`], with the cause and without the password.
    pub fn from_url(url: &str) -> Result<Self, Error> {
        let invalid = |cause: &dyn fmt::Display| {
            Error::new(ErrorKind::Config, format!("the PostgreSQL URL is not valid: {cause}"))
        };
        let url = Url::parse(url).map_err(|cause| invalid(&cause))?;
        if !matches!(url.scheme(), "postgres" | "postgresql") {
            return Err(invalid(&"it must begin with postgres:// or postgresql://"));
        }
        PgConnectOptions::from_url(&url).map(Self::from_config).map_err(|cause| invalid(&cause))
    }

    /// Takes settings that were built in code.
    pub fn from_config(options: PgConnectOptions) -> Self {
        Self { options: Arc::new(options), transaction_pooling: false, is_writer: Arc::default() }
    }

    /// Works through a proxy that gives each transaction any backend, as PgBouncer can.
    ///
    /// Behind one, this must be on: a backend may be serving another client, so the pool then
    /// signals none, and waits for an abandoned statement to end. There is no session to reset, so
    /// do not leave state in one. Statements with parameters need a proxy that tracks prepared
    /// statements.
    #[must_use]
    pub fn transaction_pooling(self, enabled: bool) -> Self {
        Self { transaction_pooling: enabled, ..self }
    }
}

/// Not derived, because sqlx's options show their password.
impl fmt::Debug for Sqlx {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sqlx")
            .field("host", &self.options.get_host())
            .field("port", &self.options.get_port())
            .field("user", &self.options.get_username())
            .field("dbname", &self.options.get_database())
            .finish_non_exhaustive()
    }
}

impl Driver for Sqlx {
    type Connection = SqlxConnection;
    type Error = SqlxError;

    async fn connect(&self) -> Result<SqlxConnection, SqlxError> {
        let raw = self.options.connect().await.map_err(SqlxError::at_login)?;
        let mut connection = SqlxConnection::open(raw, self).await?;
        self.is_writer.fetch_or(connection.is_writable().await?, Ordering::Relaxed);
        Ok(connection)
    }

    async fn ping(&self, connection: &mut SqlxConnection) -> Result<(), SqlxError> {
        Ok(connection.settle().await?)
    }

    async fn reset(&self, connection: &mut SqlxConnection, usage: Usage) -> Result<(), SqlxError> {
        if !usage.is_plain() {
            connection.end_any_transaction().await?;
        }
        if !self.transaction_pooling {
            connection.reset(usage).await?;
        }
        Ok(())
    }

    fn needs_reset(&self, usage: Usage) -> bool {
        !(self.transaction_pooling && usage.is_plain())
    }

    async fn close(&self, connection: SqlxConnection) {
        // If the goodbye fails, the socket is closed all the same.
        drop(connection.into_inner().close().await);
    }

    fn remote(&self, connection: &SqlxConnection) -> Option<Arc<dyn Remote>> {
        Some(connection.backend.as_ref()?.remote(self.options.clone()))
    }

    fn classify(&self, error: &SqlxError) -> Fault {
        error.0.fault(self.is_writer.load(Ordering::Relaxed))
    }

    fn sqlstate(&self, error: &SqlxError) -> Option<String> {
        error.0.sqlstate.clone()
    }
}

impl Transactional for Sqlx {
    async fn step(&self, connection: &mut SqlxConnection, step: Step) -> Result<(), SqlxError> {
        let result = connection.step(step).await;
        result.map_err(|error| connection.explain(error))
    }
}

impl SqlDriver for Sqlx {
    const UNIX_TIME: &'static str = postgres_rules::UNIX_TIME;

    async fn run_sql(connection: &mut SqlxConnection, sql: &str) -> Result<(), SqlxError> {
        connection.execute(AssertSqlSafe(sql)).await?;
        Ok(())
    }

    async fn query_integer(
        connection: &mut SqlxConnection,
        sql: &str,
    ) -> Result<Option<i64>, SqlxError> {
        let query = query_scalar(AssertSqlSafe(sql)).persistent(false);
        Ok(query.fetch_optional(&mut **connection).await?)
    }
}
