//! Probes for SQLite, which has no server to ask.

use std::path::PathBuf;
use std::sync::Arc;

use scopepool::conformance::{Probes, TransactionProbes};
use scopepool::sqlite::{Sqlite, rusqlite};
use scopepool::{BoxError, Conn};

pub struct SqliteProbes {
    path: PathBuf,
    /// Shared by the slow statement for as long as it runs.
    running: Arc<()>,
}

impl SqliteProbes {
    pub fn new(path: PathBuf) -> Self {
        let setup = rusqlite::Connection::open(&path).unwrap();
        setup.execute_batch("create table items (id integer primary key)").unwrap();
        Self { path, running: Default::default() }
    }
}

impl Probes for SqliteProbes {
    type Driver = Sqlite;

    fn driver(&self) -> Sqlite {
        Sqlite::file(&self.path)
    }

    async fn session(&self, conn: &Conn<Sqlite>) -> Result<String, BoxError> {
        Ok(conn.call(|raw| Ok(format!("{raw:p}"))).await?)
    }

    async fn leave_state(&self, conn: &Conn<Sqlite>) -> Result<(), BoxError> {
        Ok(conn.batch_execute("create temp table scratch (n)").await?)
    }

    async fn has_state(&self, conn: &Conn<Sqlite>) -> Result<bool, BoxError> {
        Ok(conn.query_opt("select 1 from sqlite_temp_master", &[]).await?.is_some())
    }

    async fn run_slowly(&self, conn: &Conn<Sqlite>) -> Result<(), BoxError> {
        let count = "with recursive n(i) as (select 1 union all select i + 1 from n where i < 1e9) \
                     select count(*) from n";
        let running = Arc::downgrade(&self.running);
        let counted = conn.call(move |raw| {
            let _running = running.upgrade();
            raw.query_row(count, [], |_| Ok(()))
        });
        Ok(counted.await?)
    }

    async fn is_running(&self, _: &Conn<Sqlite>, _: &str) -> Result<bool, BoxError> {
        Ok(Arc::strong_count(&self.running) > 1)
    }
}

impl TransactionProbes for SqliteProbes {
    async fn insert(&self, conn: &Conn<Sqlite>, key: i64) -> Result<(), BoxError> {
        Ok(conn.execute("insert into items values (?1)", &[&key]).await.map(drop)?)
    }

    async fn contains(&self, conn: &Conn<Sqlite>, key: i64) -> Result<bool, BoxError> {
        Ok(conn.query_opt("select 1 from items where id = ?1", &[&key]).await?.is_some())
    }
}
