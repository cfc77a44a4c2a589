//! One connection, and preparing statements on it.

use super::cache::{Cache, Prepared};
use super::{Canceller, Postgres};
use crate::drivers::pg;
use crate::drivers::pg::error::{Cause, PostgresError};
use crate::drivers::pg::io::Io;
use crate::drivers::sql::Reading;
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use tokio_postgres::Client;

/// One PostgreSQL connection. It dereferences to a [`tokio_postgres::Client`].
pub struct PostgresConnection {
    /// The statements of a flight share it.
    pub(super) client: Arc<Client>,
    pub(super) io: Io,
    pub(super) cache: Cache,
    /// Tells it from the others, since an operation may move to another between its steps.
    pub(super) number: u64,
}

#[expect(private_interfaces, reason = "no other crate can name the trait")]
impl pg::Client for PostgresConnection {
    const NAME: &str = "Postgres";
    /// How many statements it caches.
    type Options = usize;
    type Error = PostgresError;

    fn wrap(error: PostgresError) -> PostgresError {
        error
    }

    fn cause(error: &PostgresError) -> &PostgresError {
        error
    }

    async fn open(engine: &Postgres) -> Result<Self, PostgresError> {
        static OPENED: AtomicU64 = AtomicU64::new(0);
        let (client, io) = engine.dial(&[]).await?;
        io.setting_up(client.batch_execute("")).await?;
        let number = OPENED.fetch_add(1, Ordering::Relaxed);
        Ok(Self { client: Arc::new(client), io, cache: Cache::new(engine.options), number })
    }

    fn io(&self) -> &Io {
        &self.io
    }

    fn io_mut(&mut self) -> &mut Io {
        &mut self.io
    }

    fn into_io(self) -> Io {
        self.io
    }

    async fn batch(&mut self, sql: &str) -> Result<(), PostgresError> {
        self.client.batch_execute(sql).await.map_err(|error| self.explain(error))
    }

    async fn texts(&mut self, sql: &str) -> Result<Vec<String>, PostgresError> {
        let rows = self.client.query_typed(sql, &[]).await?;
        rows.iter().map(|row| Ok(row.try_get(0)?)).collect()
    }

    async fn integer(&mut self, sql: &str) -> Result<Option<i64>, PostgresError> {
        let row = self.client.query_typed_opt(sql, &[]).await?;
        Ok(row.map(|row| row.try_get(0)).transpose()?)
    }

    fn forget_owner(&mut self) {
        self.update_caches();
        self.cache.session_was_reset();
    }
}

impl PostgresConnection {
    /// A way to stop this connection's statements from elsewhere, while its owner has it.
    pub fn canceller(&self) -> Canceller {
        self.io.canceller()
    }

    /// Prepares a statement and puts it in the cache.
    pub(super) async fn learn(&mut self, sql: String) -> Result<(), PostgresError> {
        self.io.seen.note_opening();
        let statement = self.client.prepare(&sql).await?;
        // The columns of an unnamed statement are described each time that it runs.
        let prepared = match self.io.is_behind_pooler() {
            true => {
                Prepared::Unnamed { sql: sql.as_str().into(), types: statement.params().into() }
            }
            false => Prepared::Named(statement),
        };
        self.cache.insert(self.io.cache_key(&sql).unwrap_or(sql), prepared);
        Ok(())
    }

    /// Takes note of a statement that is about to be sent.
    pub(super) fn note(&mut self, reading: Reading) {
        self.io.expect_statement(reading);
        self.set_cache_aside_if_outdated();
    }

    /// Forgets what was cached before the schema or the meaning of names last changed, or too long ago.
    pub(super) fn update_caches(&mut self) {
        if self.cache.expire(self.io.generation()) {
            self.client.clear_type_cache();
        }
        self.set_cache_aside_if_outdated();
    }

    pub(super) fn set_cache_aside_if_outdated(&mut self) {
        if self.io.take_outdated() {
            self.cache.names_changed();
            self.client.clear_type_cache();
        }
    }

    pub(super) fn explain(&self, error: tokio_postgres::Error) -> PostgresError {
        if self.io.seen.asked_read_only { Cause::WhileReadOnly(error).into() } else { error.into() }
    }
}

impl Deref for PostgresConnection {
    type Target = Client;

    fn deref(&self) -> &Client {
        if !self.cache.is_of(self.io.generation()) {
            self.client.clear_type_cache();
        }
        self.io.expose();
        &self.client
    }
}

impl DerefMut for PostgresConnection {
    fn deref_mut(&mut self) -> &mut Client {
        self.update_caches();
        self.io.expose();
        pg::pipeline::exclusive(&mut self.client)
    }
}

impl fmt::Debug for PostgresConnection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PostgresConnection").finish_non_exhaustive()
    }
}
