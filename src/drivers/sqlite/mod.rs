//! SQLite, through a bundled [`rusqlite`]. Every call runs on tokio's blocking threads.
//!
//! `Pool<Sqlite>` and `Conn<Sqlite>` have `query`, `query_one`, `query_opt`, `execute`,
//! `batch_execute` and `call`.

mod connection;
mod database;
mod methods;
mod param;
mod row;

pub use connection::SqliteConnection;
pub use param::Param;
pub use row::{Column, Row};
pub use rusqlite;

use crate::driver::{Fault, Remote, SqlDriver, Step, Transactional, Usage};
use crate::{Driver, Error, ErrorKind};
use database::Database;
use rusqlite::{ErrorCode, OptionalExtension};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

/// The SQLite driver. Clones open the same database.
#[derive(Clone, Debug)]
pub struct Sqlite(Database);

impl Sqlite {
    /// A database file, created if it is missing. `:memory:` means [`memory`](Self::memory).
    pub fn file(path: impl AsRef<Path>) -> Self {
        match path.as_ref() {
            // SQLite would give each connection a database of its own for these.
            path if path == Path::new(":memory:") || path == Path::new("") => Self::memory(),
            path => Self(Database::file(path)),
        }
    }

    /// A new database in memory that all connections share. It lives as long as the driver, and
    /// holds up to 1 GiB. Readers wait while a transaction writes.
    pub fn memory() -> Self {
        Self(Database::memory())
    }

    /// Reads `sqlite:path`, `sqlite://path`, `sqlite::memory:` or a bare path.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`] for another scheme, for parameters, or for no path at all.
    pub fn from_url(url: &str) -> Result<Self, Error> {
        let url = url.trim();
        let path =
            url.strip_prefix("sqlite://").or_else(|| url.strip_prefix("sqlite:")).unwrap_or(url);
        let complaint = if path.contains("://") {
            "its scheme is not sqlite"
        } else if path.contains('?') {
            "it has parameters. Set pragmas in on_connect, or give a file: URI to Sqlite::file"
        } else if path.is_empty() {
            "it names no file"
        } else {
            return Ok(Self::file(path));
        };
        Err(Error::new(ErrorKind::Config, format!("cannot use the SQLite URL: {complaint}")))
    }

    /// How long a statement waits for another connection's lock. The default is 5 s.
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

    async fn ping(&self, connection: &mut SqliteConnection) -> rusqlite::Result<()> {
        connection.call(|_| Ok(())).await
    }

    /// SQLite has no reset, and opening is cheap.
    async fn reset(&self, connection: &mut SqliteConnection, _: Usage) -> rusqlite::Result<()> {
        connection.reopen(self.0.clone()).await
    }

    /// A SQLite function or trigger cannot change the session, so plain statements leave nothing.
    fn needs_reset(&self, usage: Usage) -> bool {
        !usage.is_plain()
    }

    async fn close(&self, connection: SqliteConnection) {
        connection.remote().cut().await;
    }

    fn is_closed(&self, connection: &SqliteConnection) -> bool {
        connection.is_closed()
    }

    fn remote(&self, connection: &SqliteConnection) -> Option<Arc<dyn Remote>> {
        Some(connection.remote())
    }

    fn classify(&self, error: &rusqlite::Error) -> Fault {
        match error.sqlite_error_code() {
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
}

impl Transactional for Sqlite {
    async fn step(&self, connection: &mut SqliteConnection, step: Step) -> rusqlite::Result<()> {
        connection.step(step).await
    }

    fn in_transaction(&self, connection: &SqliteConnection) -> Option<bool> {
        connection.in_transaction()
    }
}

impl SqlDriver for Sqlite {
    const UNIX_TIME: &'static str = "unixepoch()";

    async fn run_sql(connection: &mut SqliteConnection, sql: &str) -> rusqlite::Result<()> {
        let sql = sql.to_owned();
        connection.call(move |raw| raw.execute_batch(&sql)).await
    }

    async fn query_integer(
        connection: &mut SqliteConnection,
        sql: &str,
    ) -> rusqlite::Result<Option<i64>> {
        let sql = sql.to_owned();
        connection.call(move |raw| raw.query_row(&sql, (), |row| row.get(0)).optional()).await
    }
}
