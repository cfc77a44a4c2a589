//! PostgreSQL, through [`diesel_async`] 0.10.
//!
//! Diesel's queries run on a `Conn<Diesel>`, as in `users.load(&mut conn)`, and on a [`Handle`],
//! which also has Diesel's own `transaction`. Diesel's error converts from the pool's, so a
//! transaction's body can return it.

mod captured;
mod connection;
mod dedicated;
mod environment;
mod error;
mod handle;
mod levels;
mod statement;
mod transactions;

pub use super::credentials::Credentials;
pub use super::postgres::Canceller;
pub use connection::DieselConnection;
pub use error::{DieselError, pool_error};
pub use handle::Handle;
pub use {::diesel, diesel_async};

use super::postgres::{Postgres, declare};
use super::postgres_rules::{self, CallsFunctions, Schema};
use crate::driver::{
    Effect, Fault, Progress, Remote, Server, SqlDriver, Step, Transactional, Usage,
};
use crate::{BoxError, Driver, Error, ErrorKind, Session};
use ::diesel::sql_types::{BigInt, Text};
use diesel_async::SimpleAsyncConnection;
use error::{Cause, from_postgres};
use std::sync::Arc;
use std::time::Duration;
use tokio_postgres::error::DbError;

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
    /// [`ErrorKind::Config`], with the cause and without the password.
    pub fn from_url(url: &str) -> Result<Self, Error> {
        Ok(Self { postgres: Postgres::from_url(url)? })
    }

    /// Calls `hook` for each notice and warning, as [`Postgres::on_notice`] does.
    #[must_use]
    pub fn on_notice(self, hook: impl Fn(&DbError) + Send + Sync + 'static) -> Self {
        Self { postgres: self.postgres.on_notice(hook) }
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
        let (client, io) = self.postgres.dial().await.map_err(from_postgres)?;
        let mut connection = DieselConnection::open(client, io).await?;
        if connection.io.is_behind_pooler() {
            postgres_rules::refresh(self, &mut connection).await?;
            connection.io.end_reset();
        }
        Ok(connection)
    }

    async fn ping(&self, connection: &mut DieselConnection) -> Result<(), DieselError> {
        // An empty query is answered even in a failed transaction.
        Ok(connection.raw.batch_execute("").await.inspect(|()| connection.io.forget_warning())?)
    }

    async fn reset(
        &self,
        connection: &mut DieselConnection,
        usage: Usage,
    ) -> Result<(), DieselError> {
        connection.reset(usage).await?;
        if connection.io.wants_catalog() {
            postgres_rules::refresh(self, connection).await?;
        }
        connection.io.end_reset();
        Ok(())
    }

    fn defer_reset(
        &self,
        connection: &mut DieselConnection,
        usage: Usage,
        timeout: Duration,
    ) -> bool {
        connection.defer_reset(usage, timeout)
    }

    async fn apply_session(
        &self,
        connection: &mut DieselConnection,
        session: &Session,
        _: Effect,
    ) -> Result<(), DieselError> {
        connection.settle().await?;
        if connection.io.must_begin_first(session) {
            connection.raw.batch_execute(declare::NOTHING).await?;
        }
        connection.io.declare(session).map_err(from_postgres)
    }

    fn defer_session(
        &self,
        connection: &mut DieselConnection,
        session: &Session,
        _: Effect,
    ) -> bool {
        connection.io.defer_session(session)
    }

    fn on_return(&self, connection: &mut DieselConnection) -> Option<Duration> {
        connection.on_return()
    }

    async fn close(&self, connection: DieselConnection) {
        drop(connection.raw);
        connection.io.close().await;
    }

    fn is_closed(&self, connection: &DieselConnection) -> bool {
        connection.io.heard.is_ended()
    }

    fn close_reason(&self, connection: &DieselConnection) -> Option<DieselError> {
        connection.io.close_reason().map(from_postgres)
    }

    fn review(
        &self,
        connection: &mut DieselConnection,
        error: Option<&DieselError>,
        was_cancelled: bool,
    ) -> Option<DieselError> {
        self.postgres.schema.note_error(error.and_then(DieselError::sqlstate));
        let doubt = connection.io.doubt(&mut connection.seen, was_cancelled).map(from_postgres);
        let has_succeeded = || error.is_none_or(|error| self.classify(error) == Fault::Harmless);
        (connection.io.ended_unseen().map(from_postgres))
            .or(doubt.filter(|_| has_succeeded()))
            .or_else(|| Some(connection.explain(error?.take_unexplained()?, None)))
    }

    fn remote(&self, connection: &DieselConnection) -> Option<Arc<dyn Remote>> {
        Some(connection.io.remote())
    }

    fn has_progress(&self) -> bool {
        true
    }

    async fn progress(
        &self,
        connection: &mut DieselConnection,
    ) -> Result<Option<Progress>, DieselError> {
        let query = captured::Captured::text(postgres_rules::PROGRESS, true);
        let text = connection.first_column::<Text, String>(&query).await?.pop();
        Ok(text.as_deref().and_then(postgres_rules::read_progress))
    }

    fn make_replica(&mut self) {
        self.postgres.make_replica();
    }

    fn watch_for_writes(&self, connection: &mut DieselConnection) {
        connection.io.watch_for_writes();
    }

    fn has_written(&self, connection: &mut DieselConnection) -> bool {
        connection.io.has_written()
    }

    fn read_only_session(&self) -> Option<Session> {
        Some(postgres_rules::read_only_session(false))
    }

    fn server(&self) -> Server {
        self.postgres.server()
    }

    fn classify(&self, error: &DieselError) -> Fault {
        match &error.0 {
            Cause::Postgres(error) => self.postgres.classify(error),
            Cause::Query(failure) => failure.fault(self.postgres.is_writer()),
        }
    }

    fn sqlstate(&self, error: &DieselError) -> Option<String> {
        error.sqlstate().map(str::to_owned)
    }
}

impl CallsFunctions for Diesel {
    fn schema(&self) -> Option<&Arc<Schema>> {
        self.postgres.schema()
    }

    fn has_sessions(&self) -> bool {
        self.postgres.has_sessions()
    }

    async fn query_text(
        connection: &mut DieselConnection,
        sql: &str,
    ) -> Result<String, DieselError> {
        connection.seen.note_opening();
        let query = captured::Captured::text(sql, false);
        let text = connection.first_column::<Text, String>(&query).await;
        Ok(text.map_err(|error| connection.explain(error, None))?.pop().unwrap_or_default())
    }

    async fn run_own(connection: &mut DieselConnection, sql: &str) -> Result<(), DieselError> {
        let result = connection.raw.batch_execute(sql).await;
        result.map_err(|error| connection.explain(error, None))
    }

    fn was_not_run(error: &Error) -> bool {
        error.driver_error().is_some_and(|cause: &DieselError| {
            cause.asks_to_send_again()
                || (cause.is_not_reset() && error.kind() == ErrorKind::Disconnected)
        })
    }
}

impl Transactional for Diesel {
    async fn step(&self, connection: &mut DieselConnection, step: Step) -> Result<(), DieselError> {
        connection.step(step).await
    }

    fn defer_step(&self, connection: &mut DieselConnection, step: Step) -> bool {
        connection.defer_step(step)
    }

    fn may_have_state(&self, connection: &DieselConnection) -> bool {
        connection.io.may_have_state()
    }

    fn in_transaction(&self, connection: &DieselConnection) -> Option<bool> {
        connection.io.in_transaction()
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
        Ok(connection.first_column::<BigInt, i64>(&query).await?.pop())
    }
}
