//! PostgreSQL, through [`tokio_postgres`].
//!
//! `Pool<Postgres>` and `Conn<Postgres>` have `query`, `query_one`, `query_opt`, `execute`,
//! `batch_execute`, `query_stream`, `copy_in`, `copy_out`, `copy_in_binary` and `copy_out_binary`.
//! The pool also makes [listeners](crate::listen) and [advisory locks](crate::leader).

mod binary_copy;
mod cache;
mod canceller;
mod connection;
pub(super) mod declare;
mod dedicated;
pub(super) mod dial;
mod error;
pub(super) mod io;
mod methods;
mod params;
mod read_ahead;
mod readings;
mod replica;
mod statement;
mod stream;
mod task;
mod wire;

pub use super::credentials::Credentials;
pub use binary_copy::{BinaryCopyIn, BinaryCopyOut};
pub use canceller::Canceller;
pub use connection::{Notifications, PostgresConnection};
pub use error::PostgresError;
pub use stream::{CopyIn, CopyOut, RowStream};
pub use tokio_postgres;

use super::credentials::{self, CredentialsHook};
use super::libpq;
use super::postgres_rules::{self, CallsFunctions, Schema};
use crate::driver::{
    Effect, Fault, Progress, Remote, Server, SqlDriver, Step, Transactional, Usage,
};
use crate::{BoxError, Driver, Error, ErrorKind, Session};
use dial::{Dialled, Login, Target};
use error::Cause;
use io::Io;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use task::NoticeHook;
use tokio_postgres::Client;
use tokio_postgres::error::DbError;
use wire::Pooler;

/// The PostgreSQL driver.
#[derive(Clone)]
pub struct Postgres {
    target: Target,
    credentials: Option<CredentialsHook>,
    on_notice: Option<NoticeHook>,
    statement_cache: usize,
    /// `None` until the user has said, and each login then looks for a proxy.
    transaction_pooling: Option<bool>,
    /// Whether any connection has been writable. A pool for a replica must not retire itself.
    is_writer: Arc<AtomicBool>,
    is_replica: bool,
    pub(super) schema: Arc<Schema>,
}

impl Postgres {
    /// Reads a `postgres://` or `postgresql://` URL, or a `key=value` string, as libpq does.
    ///
    /// It may name several hosts or a Unix socket. TLS needs the `rustls` feature. `pgbouncer`
    /// sets [`transaction_pooling`](Self::transaction_pooling), and `schema` sets the search path.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`], with the cause and without the password.
    pub fn from_url(url: &str) -> Result<Self, Error> {
        Self::new(Target::parse(url))
    }

    /// Reads `DATABASE_URL` as [`from_url`](Self::from_url) does. What that leaves out, or everything
    /// if it is not set, comes from libpq's `PG*` variables. With no password in either, each login
    /// reads the password file: `PGPASSFILE`, or else `~/.pgpass`.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`], naming the variable and without the password: if no variable names a
    /// server, or one is malformed or cannot be obeyed, as `PGSERVICE` cannot.
    pub fn from_env() -> Result<Self, Error> {
        Self::new(Ok(Target::from_env().map_err(libpq::error)?))
    }

    /// Takes settings that were built in code. They cannot name a CA, so TLS does not verify.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`] if they ask for TLS without the `rustls` feature, or are inconsistent.
    pub fn from_config(config: tokio_postgres::Config) -> Result<Self, Error> {
        Self::new(Target::from_config(config))
    }

    fn new(target: Result<Target, String>) -> Result<Self, Error> {
        let target = target.map_err(|cause| Error::new(ErrorKind::Config, cause))?;
        Ok(Self {
            transaction_pooling: target.is_behind_pooler,
            target,
            credentials: None,
            on_notice: None,
            statement_cache: 256,
            is_writer: Arc::default(),
            is_replica: false,
            schema: Arc::default(),
        })
    }

    /// How many prepared statements each connection keeps. The default is 256.
    #[must_use]
    pub fn statement_cache(self, capacity: usize) -> Self {
        Self { statement_cache: capacity, ..self }
    }

    /// Says whether a proxy in between gives each transaction any backend, as PgBouncer can.
    ///
    /// A proxy is noticed without this. The pool then does only what is right behind either kind: it
    /// refuses a listener, and statements that would leave state in the session. `false` allows those
    /// again. `true` is for a pooler that cannot be told from a server.
    #[must_use]
    pub fn transaction_pooling(self, enabled: bool) -> Self {
        Self { transaction_pooling: Some(enabled), ..self }
    }

    /// Asks `fetch` for the login of each new connection. Its error counts as a passing failure.
    #[must_use]
    pub fn credentials<F, Fut>(self, fetch: F) -> Self
    where
        F: Fn() -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<Credentials, BoxError>> + Send + 'static,
    {
        Self { credentials: Some(credentials::hook(fetch)), ..self }
    }

    /// Calls `hook` for each notice and warning, such as those of `RAISE`. They go to `tracing` as
    /// well. It runs in the connection's own task, and must not block.
    #[must_use]
    pub fn on_notice(self, hook: impl Fn(&DbError) + Send + Sync + 'static) -> Self {
        Self { on_notice: Some(Arc::new(hook)), ..self }
    }
}

impl Postgres {
    pub(super) async fn dial(&self) -> Result<(Client, Io), PostgresError> {
        let (client, mut io) = Io::start(self.log_in().await?, self.on_notice.clone());
        if self.is_replica {
            io.set_up_replica(&client).await?;
        }
        Ok((client, io))
    }

    async fn log_in(&self) -> Result<Dialled, PostgresError> {
        let login = match &self.credentials {
            Some(fetch) => Some(fetch().await.map_err(Cause::Credentials)?),
            None => None,
        };
        let login = login.map(|Credentials { user, password }| Login { user, password });
        let dialled = self.target.dial(login).await.map_err(Cause::Dial)?;
        self.is_writer.fetch_or(dialled.writable, Ordering::Relaxed);
        let mut wire = dialled.wire.lock();
        (wire.schema, wire.is_replica) = (self.schema.clone(), self.is_replica);
        wire.pooler = match self.transaction_pooling {
            Some(is_pooling) => is_pooling.then_some(Pooler::Transaction),
            None => dialled.is_proxied.then_some(Pooler::Unknown),
        };
        drop(wire);
        Ok(dialled)
    }

    pub(super) fn is_writer(&self) -> bool {
        self.is_writer.load(Ordering::Relaxed)
    }
}

impl fmt::Debug for Postgres {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Postgres").field("target", &self.target).finish_non_exhaustive()
    }
}

impl Driver for Postgres {
    type Connection = PostgresConnection;
    type Error = PostgresError;

    async fn connect(&self) -> Result<PostgresConnection, PostgresError> {
        let (client, io) = self.dial().await?;
        let mut connection = PostgresConnection::open(client, io, self.statement_cache).await?;
        // There the wire must know, from the first `run` on, which functions to refuse.
        if connection.io.is_behind_pooler() {
            postgres_rules::refresh(self, &mut connection).await?;
            connection.io.end_reset();
        }
        Ok(connection)
    }

    async fn ping(&self, connection: &mut PostgresConnection) -> Result<(), PostgresError> {
        Ok(connection
            .client
            .check_connection()
            .await
            .inspect(|()| connection.io.forget_warning())?)
    }

    async fn reset(
        &self,
        connection: &mut PostgresConnection,
        usage: Usage,
    ) -> Result<(), PostgresError> {
        connection.reset(usage).await?;
        if connection.io.wants_catalog() {
            postgres_rules::refresh(self, connection).await?;
        }
        connection.io.end_reset();
        Ok(())
    }

    fn needs_reset(&self, usage: Usage) -> bool {
        self.has_sessions() || !usage.is_plain()
    }

    fn defer_reset(
        &self,
        connection: &mut PostgresConnection,
        usage: Usage,
        timeout: Duration,
    ) -> bool {
        connection.defer_reset(usage, timeout)
    }

    async fn apply_session(
        &self,
        connection: &mut PostgresConnection,
        session: &Session,
        _: Effect,
    ) -> Result<(), PostgresError> {
        connection.settle().await?;
        if connection.io.must_begin_first(session) {
            connection.client.batch_execute(declare::NOTHING).await?;
        }
        connection.io.declare(session)
    }

    fn defer_session(
        &self,
        connection: &mut PostgresConnection,
        session: &Session,
        _: Effect,
    ) -> bool {
        connection.io.defer_session(session)
    }

    fn on_return(&self, connection: &mut PostgresConnection) -> Option<Duration> {
        connection.io.on_return()
    }

    async fn close(&self, connection: PostgresConnection) {
        drop(connection.client);
        connection.io.close().await;
    }

    fn is_closed(&self, connection: &PostgresConnection) -> bool {
        connection.client.is_closed() || connection.io.heard.is_ended()
    }

    fn close_reason(&self, connection: &PostgresConnection) -> Option<PostgresError> {
        connection.io.close_reason()
    }

    fn review(
        &self,
        connection: &mut PostgresConnection,
        error: Option<&PostgresError>,
        was_cancelled: bool,
    ) -> Option<PostgresError> {
        self.schema.note_error(error.and_then(PostgresError::sqlstate));
        let doubt = connection.io.doubt(&mut connection.seen, was_cancelled);
        let has_succeeded = || error.is_none_or(|error| self.classify(error) == Fault::Harmless);
        connection.io.ended_unseen().or(doubt.filter(|_| has_succeeded()))
    }

    fn remote(&self, connection: &PostgresConnection) -> Option<Arc<dyn Remote>> {
        Some(connection.io.remote())
    }

    fn has_progress(&self) -> bool {
        true
    }

    async fn progress(
        &self,
        connection: &mut PostgresConnection,
    ) -> Result<Option<Progress>, PostgresError> {
        connection.seen.note_opening();
        let row = connection.client.query_typed_one(postgres_rules::PROGRESS, &[]).await?;
        Ok(postgres_rules::read_progress(row.try_get(0)?))
    }

    fn make_replica(&mut self) {
        self.is_replica = true;
    }

    fn watch_for_writes(&self, connection: &mut PostgresConnection) {
        connection.io.watch_for_writes();
    }

    fn has_written(&self, connection: &mut PostgresConnection) -> bool {
        connection.io.has_written()
    }

    fn read_only_session(&self) -> Option<Session> {
        Some(postgres_rules::read_only_session(false))
    }

    fn server(&self) -> Server {
        self.target.server()
    }

    fn classify(&self, error: &PostgresError) -> Fault {
        error.fault(self.is_writer())
    }

    fn sqlstate(&self, error: &PostgresError) -> Option<String> {
        error.sqlstate().map(str::to_owned)
    }
}

impl CallsFunctions for Postgres {
    fn schema(&self) -> Option<&Arc<Schema>> {
        Some(&self.schema)
    }

    fn has_sessions(&self) -> bool {
        self.transaction_pooling != Some(true)
    }

    async fn query_text(
        connection: &mut PostgresConnection,
        sql: &str,
    ) -> Result<String, PostgresError> {
        connection.seen.note_opening();
        Ok(connection.client.query_typed_one(sql, &[]).await?.try_get(0)?)
    }

    async fn run_own(connection: &mut PostgresConnection, sql: &str) -> Result<(), PostgresError> {
        Ok(connection.client.batch_execute(sql).await?)
    }

    fn was_not_run(error: &Error) -> bool {
        error.driver_error().is_some_and(|cause: &PostgresError| {
            cause.asks_to_send_again()
                || (cause.is_not_reset() && error.kind() == ErrorKind::Disconnected)
        })
    }
}

impl Transactional for Postgres {
    async fn step(
        &self,
        connection: &mut PostgresConnection,
        step: Step,
    ) -> Result<(), PostgresError> {
        connection.step(step).await
    }

    fn defer_step(&self, connection: &mut PostgresConnection, step: Step) -> bool {
        connection.io.defer_step(step)
    }

    fn may_have_state(&self, connection: &PostgresConnection) -> bool {
        connection.io.may_have_state()
    }

    fn in_transaction(&self, connection: &PostgresConnection) -> Option<bool> {
        connection.io.in_transaction()
    }
}

impl SqlDriver for Postgres {
    const UNIX_TIME: &'static str = postgres_rules::UNIX_TIME;

    async fn run_sql(connection: &mut PostgresConnection, sql: &str) -> Result<(), PostgresError> {
        Ok(connection.batch_execute(sql).await?)
    }

    async fn query_integer(
        connection: &mut PostgresConnection,
        sql: &str,
    ) -> Result<Option<i64>, PostgresError> {
        let row = connection.query_typed_opt(sql, &[]).await?;
        Ok(row.map(|row| row.try_get(0)).transpose()?)
    }
}
