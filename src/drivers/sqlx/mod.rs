//! PostgreSQL, through sqlx 0.9.
//!
//! `&Pool<Sqlx>` and `&Conn<Sqlx>` are executors, so `sqlx::query(..).fetch_all(&pool)` runs on the
//! scope's connection and joins the ambient transaction. [`sqlx_core::Error`], which is
//! `sqlx::Error`, converts from the pool's error, so a transaction's body can return it.

mod acquire;
mod backend;
mod connection;
mod declare;
mod dedicated;
mod environment;
mod error;
mod executor;
mod lendable;
mod loan;
mod login;
mod parked;
mod reset;
mod statement;
mod url;

pub use super::credentials::Credentials;
pub use acquire::Acquired;
pub use connection::SqlxConnection;
pub use error::{SqlxError, pool_error};
pub use {sqlx_core, sqlx_postgres};

use super::buffers;
use super::credentials::CredentialsHook;
use super::orm::Failure;
use super::postgres_rules::{self, CallsFunctions, Schema, UNCONFIRMED};
use super::side_connection::SideConnection;
use crate::driver::{
    Effect, Fault, Progress, Remote, Server, SqlDriver, Step, Transactional, Usage,
};
use crate::{Driver, Error, ErrorKind, Session};
use lendable::Lendable;
use sqlx_core::connection::Connection;
use sqlx_core::executor::Executor;
use sqlx_core::row::Row;
use sqlx_core::sql_str::AssertSqlSafe;
use sqlx_postgres::{PgConnectOptions, PgConnection};
use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

/// The sqlx driver for PostgreSQL.
#[derive(Clone)]
pub struct Sqlx {
    options: Arc<PgConnectOptions>,
    /// Wrapped so that the driver stays `UnwindSafe`. A panic in the hook only fails that connect.
    credentials: Option<Arc<AssertUnwindSafe<CredentialsHook>>>,
    side: Arc<SideConnection<PgConnection>>,
    transaction_pooling: bool,
    /// Whether any connection has been writable. A pool for a replica must not retire itself.
    is_writer: Arc<AtomicBool>,
    schema: Arc<Schema>,
}

impl Sqlx {
    /// Reads a `postgres://` or `postgresql://` URL as sqlx does. TLS needs one of sqlx's own
    /// `tls-` features. `pgbouncer=true` turns [`transaction_pooling`](Self::transaction_pooling) on.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`], with the cause and without the password.
    pub fn from_url(url: &str) -> Result<Self, Error> {
        let (options, is_behind_pooler) = url::parse(url).map_err(|cause| {
            Error::new(ErrorKind::Config, format!("the PostgreSQL URL is not valid: {cause}"))
        })?;
        Ok(Self::from_config(options).transaction_pooling(is_behind_pooler))
    }

    /// Takes settings that were built in code.
    pub fn from_config(options: PgConnectOptions) -> Self {
        let (credentials, side, is_writer, schema) = Default::default();
        Self {
            options: Arc::new(options),
            credentials,
            side,
            transaction_pooling: false,
            is_writer,
            schema,
        }
    }

    /// Works through a proxy that gives each transaction any backend, as PgBouncer can.
    ///
    /// Behind one, this must be on: a backend may be serving another client, so the pool then
    /// signals none, and waits for an abandoned statement to end. There is no session to reset, so
    /// do not leave state in one: declare it. Statements with parameters need a proxy that tracks
    /// prepared statements.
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
        let opening = async {
            let raw = Lendable::connect(self.login().await?).await?;
            let mut connection = SqlxConnection::open(raw, self).await?;
            self.is_writer.fetch_or(connection.is_writable().await?, Ordering::Relaxed);
            Ok(connection)
        };
        opening.await.map_err(|error| SqlxError::at_login(error, &self.options))
    }

    async fn ping(&self, connection: &mut SqlxConnection) -> Result<(), SqlxError> {
        connection.catch_up(false).await?;
        Ok(connection::settle(&mut connection.raw).await?)
    }

    async fn reset(&self, connection: &mut SqlxConnection, usage: Usage) -> Result<(), SqlxError> {
        connection.catch_up(false).await?;
        Ok(connection.reset(usage).await?)
    }

    fn defer_reset(
        &self,
        connection: &mut SqlxConnection,
        usage: Usage,
        timeout: Duration,
    ) -> bool {
        connection.defer_reset(usage, timeout)
    }

    fn needs_reset(&self, usage: Usage) -> bool {
        !(self.transaction_pooling && usage.is_plain())
    }

    async fn apply_session(
        &self,
        connection: &mut SqlxConnection,
        session: &Session,
        next: Effect,
    ) -> Result<(), SqlxError> {
        if connection.declare(session, next)? {
            connection.send_session(next).await?;
        }
        connection.expect(next);
        Ok(())
    }

    fn defer_session(
        &self,
        connection: &mut SqlxConnection,
        session: &Session,
        next: Effect,
    ) -> bool {
        let is_ready = matches!(connection.declare(session, next), Ok(false));
        if is_ready {
            connection.expect(next);
        }
        is_ready
    }

    fn on_return(&self, connection: &mut SqlxConnection) -> Option<Duration> {
        if connection.raw.is_lost() {
            return Some(Duration::ZERO);
        }
        // That frees what was sent. What was received stays, behind the small part that is left of it.
        connection.raw.connection.iter_mut().for_each(|raw| raw.shrink_buffers());
        buffers::life_left(connection.rows.largest)
    }

    fn review(
        &self,
        connection: &mut SqlxConnection,
        error: Option<&SqlxError>,
        was_cancelled: bool,
    ) -> Option<SqlxError> {
        self.schema.note_error(error.and_then(|error| error.0.sqlstate()));
        if error.is_some_and(SqlxError::is_stale_statement) {
            connection.seen.note_stale();
        }
        let may_have_committed = connection.seen.take_may_commit() && connection.depth() == 0;
        let has_succeeded = error.is_none_or(|error| self.classify(error) == Fault::Harmless);
        let is_in_doubt = was_cancelled && may_have_committed && has_succeeded;
        is_in_doubt.then(|| SqlxError(Failure::in_doubt(UNCONFIRMED)))
    }

    async fn close(&self, mut connection: SqlxConnection) {
        drop(connection.raw.recall().await);
        if let Some(raw) = connection.raw.connection {
            // If the goodbye fails, the socket is closed all the same.
            drop(PgConnection::from(raw).close().await);
        }
    }

    fn is_closed(&self, connection: &SqlxConnection) -> bool {
        connection.raw.is_lost()
    }

    fn has_progress(&self) -> bool {
        true
    }

    async fn progress(
        &self,
        connection: &mut SqlxConnection,
    ) -> Result<Option<Progress>, SqlxError> {
        let row = connection.raw.fetch_one(postgres_rules::PROGRESS).await?;
        Ok(postgres_rules::read_progress(row.try_get(0)?))
    }

    fn read_only_session(&self) -> Option<Session> {
        Some(postgres_rules::read_only_session(self.transaction_pooling))
    }

    fn server(&self) -> Server {
        let socket = self.options.get_socket().map(|path| path.display().to_string());
        let mut server = Server::new("postgresql");
        server.namespace = self.options.get_database().map(str::to_owned);
        server.address = socket.or_else(|| Some(self.options.get_host().to_owned()));
        server.port = Some(self.options.get_port());
        server
    }

    fn remote(&self, connection: &SqlxConnection) -> Option<Arc<dyn Remote>> {
        Some(connection.backend.as_ref()?.remote.clone())
    }

    fn classify(&self, error: &SqlxError) -> Fault {
        error.0.fault(self.is_writer.load(Ordering::Relaxed))
    }

    fn sqlstate(&self, error: &SqlxError) -> Option<String> {
        error.0.sqlstate().map(str::to_owned)
    }
}

impl CallsFunctions for Sqlx {
    fn schema(&self) -> Option<&Arc<Schema>> {
        (!self.transaction_pooling).then_some(&self.schema)
    }

    async fn query_text(connection: &mut SqlxConnection, sql: &str) -> Result<String, SqlxError> {
        Ok(connection.raw.fetch_one(AssertSqlSafe(sql)).await?.try_get(0)?)
    }
}

impl Transactional for Sqlx {
    async fn step(&self, connection: &mut SqlxConnection, step: Step) -> Result<(), SqlxError> {
        connection.step(step).await
    }

    /// sqlx waits for each answer before it sends more, so steps can only be merged with each other.
    fn defer_step(&self, connection: &mut SqlxConnection, step: Step) -> bool {
        !connection.unsent.is_due(step) && connection.unsent.absorb(step)
    }
}

impl SqlDriver for Sqlx {
    const UNIX_TIME: &'static str = postgres_rules::UNIX_TIME;

    async fn run_sql(connection: &mut SqlxConnection, sql: &str) -> Result<(), SqlxError> {
        connection.raw.execute(AssertSqlSafe(sql)).await?;
        Ok(())
    }

    async fn query_integer(
        connection: &mut SqlxConnection,
        sql: &str,
    ) -> Result<Option<i64>, SqlxError> {
        // As text, which is one flight and so reaches one backend behind a pooler.
        let row = connection.raw.fetch_optional(AssertSqlSafe(sql)).await?;
        Ok(row.map(|row| row.try_get(0)).transpose()?)
    }
}
