//! SQLite, through a bundled [`rusqlite`]. Every call runs on tokio's blocking threads.
//!
//! `Pool<Sqlite>` and `Conn<Sqlite>` have `query`, `query_one`, `query_opt`, `execute`,
//! `batch_execute` and `call`.
//!
//! # URLs
//!
//! | `from_url` takes | Meaning |
//! |---|---|
//! | `shop.db`, `sqlite:shop.db`, `sqlite://shop.db`, `jdbc:sqlite:shop.db` | A file. As in sqlx, `sqlite:///shop.db` is an absolute path |
//! | `sqlite::memory:`, `sqlite:///:memory:`, `file::memory:` | `Sqlite::memory()` |
//! | `file:shop.db?mode=ro` | One of SQLite's own URIs, the only form with parameters |
//!
//! A file that exists under the name as it is written comes first. Anything that looks like another scheme or like
//! `key=value` pairs is refused, so that it creates no file.
//!
//! # Writers
//!
//! Transactions are always serializable. `checkout_timeout` does not apply to a writer's wait for the others, except in a pool of one.
//! The wait counts in `status().waiting` and toward `max_waiters`. Writes inside `call`, by
//! a session with temporary or attached tables, and from other processes poll for SQLite's lock instead. An abandoned
//! statement is interrupted, though not while it polls.
//!
//! The driver sets SQLite's commit and rollback hooks. If you replace them, a transaction that `call` ends is reported as
//! `OutcomeUnknown`.
//!
//! # The reset
//!
//! Reopening a connection clears
//! transactions, temporary tables, attached databases, per-connection pragmas, functions, hooks, the statement cache,
//! `last_insert_rowid()` and the counts of changes. `Reset::UnlessPlain` keeps the connection after ordinary writes, with
//! its cache, its last rowid and its counts.

mod connection;
mod database;
mod ends;
mod methods;
mod param;
mod row;
mod sandbox;
#[cfg(feature = "testing")]
mod testing;
mod url;
mod writers;

pub use connection::SqliteConnection;
pub use param::Param;
pub use row::{Column, Row};
pub use rusqlite;

use super::sql::{Dialect, inspect};
use crate::driver::{Fault, Opened, Return, Server, SqlDriver, Step, Transactional, Usage};
use crate::{Driver, Error, ErrorKind};
use database::Database;
use rusqlite::{ErrorCode, OptionalExtension};
use std::path::Path;
use std::time::Duration;

/// The SQLite driver. Clones open the same database.
#[derive(Clone, Debug)]
pub struct Sqlite(Database);

impl Sqlite {
    /// A database file, created if it is missing, or one of SQLite's `file:` URIs. `:memory:` and
    /// `file::memory:` mean [`memory`](Self::memory).
    pub fn file(path: impl AsRef<Path>) -> Self {
        Self(Database::named(path.as_ref()))
    }

    /// A new database in memory that all connections share. It lives as long as the driver, and
    /// holds up to 1 GiB. Readers wait while a transaction writes.
    pub fn memory() -> Self {
        Self(Database::memory())
    }

    /// Reads `sqlite:path`, `sqlite://path`, `jdbc:sqlite:path`, `sqlite::memory:`, a `file:` URI or
    /// a bare path. A file that exists under the name as it is written comes first.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`] for another scheme, for parameters outside a `file:` URI, or for no
    /// path at all.
    pub fn from_url(url: &str) -> Result<Self, Error> {
        url::parse(url).map(Self::file).map_err(|complaint| {
            Error::new(ErrorKind::Config, format!("cannot use the SQLite URL: {complaint}"))
        })
    }

    /// How long a statement waits for another connection's lock. The default is 5 s. In the queue
    /// of this driver's own writers, it starts again each time one of them finishes.
    #[must_use]
    pub fn busy_timeout(mut self, timeout: Duration) -> Self {
        // SQLite counts milliseconds in an `int`.
        self.0.busy_timeout = timeout.min(Duration::from_millis(i32::MAX as u64));
        self
    }

    /// Whether a file is put in write-ahead mode, in which readers and a writer do not block each
    /// other. It is by default. With `false`, the file's mode is left as it is.
    #[must_use]
    pub fn wal(mut self, enabled: bool) -> Self {
        self.0.wal = enabled;
        self
    }
}

impl Driver for Sqlite {
    type Connection = SqliteConnection;
    type Error = rusqlite::Error;

    async fn connect(&self) -> rusqlite::Result<SqliteConnection> {
        SqliteConnection::open(self.0.clone()).await
    }

    fn ping(
        &self,
        connection: &mut SqliteConnection,
    ) -> Option<impl Future<Output = rusqlite::Result<()>> + Send> {
        Some(async { connection.call(|_| Ok(())).await })
    }

    /// SQLite has no reset, and opening is cheap. A query leaves nothing. A write leaves its rowid and
    /// its counts, which no call clears.
    fn reset(
        &self,
        connection: &mut SqliteConnection,
        usage: Usage,
    ) -> Option<impl Future<Output = rusqlite::Result<()>> + Send> {
        (!usage.only_reads()).then_some(async { connection.reopen().await })
    }

    async fn wait_to_write(&self) -> rusqlite::Result<()> {
        self.0.writers.wait(self.0.busy_timeout).await
    }

    async fn close(&self, connection: SqliteConnection) {
        connection.remote().cut().await;
    }

    fn is_closed(&self, connection: &SqliteConnection) -> bool {
        connection.is_closed()
    }

    fn opened(&self, connection: &SqliteConnection) -> Opened {
        Opened { remote: Some(connection.remote()), idle_limit: None }
    }

    fn on_return(&self, connection: &mut SqliteConnection, _: &mut Return) {
        connection.note_statement("");
    }

    fn server(&self) -> Server {
        Server::new("sqlite")
    }

    fn classify(&self, error: &rusqlite::Error) -> Fault {
        match error.sqlite_error_code() {
            _ if connection::is_committed_unseen(error) => Fault::OutcomeUnknown,
            Some(ErrorCode::DatabaseBusy) => Fault::Conflict,
            Some(
                ErrorCode::CannotOpen
                | ErrorCode::NotADatabase
                | ErrorCode::PermissionDenied
                | ErrorCode::ReadOnly,
            ) => Fault::Rejected,
            None if !matches!(error, rusqlite::Error::SqlInputError { .. }) => Fault::Harmless,
            _ => Fault::Other,
        }
    }

    fn status_code(&self, error: &rusqlite::Error) -> Option<String> {
        match error {
            rusqlite::Error::SqliteFailure(error, _)
            | rusqlite::Error::SqlInputError { error, .. } => Some(error.extended_code.to_string()),
            _ => None,
        }
    }
}

impl Transactional for Sqlite {
    async fn step(&self, connection: &mut SqliteConnection, step: Step) -> rusqlite::Result<()> {
        connection.step(step).await
    }

    fn in_transaction(&self, connection: &SqliteConnection) -> Option<bool> {
        connection.in_transaction()
    }

    /// A hook's `ATTACH` or `PRAGMA synchronous` could not run again in a transaction.
    fn resets_to_begin(&self) -> bool {
        true
    }
}

impl SqlDriver for Sqlite {
    const UNIX_TIME: &'static str = "unixepoch()";

    async fn run_sql(connection: &mut SqliteConnection, sql: &str) -> rusqlite::Result<()> {
        let reading = inspect(sql, Dialect::Sqlite);
        connection.statement(sql.to_owned(), reading, |raw, sql| raw.execute_batch(sql)).await
    }

    async fn query_integer(
        connection: &mut SqliteConnection,
        sql: &str,
    ) -> rusqlite::Result<Option<i64>> {
        let sql = sql.to_owned();
        connection.call(move |raw| raw.query_row(&sql, (), |row| row.get(0)).optional()).await
    }
}
