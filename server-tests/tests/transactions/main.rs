//! Transactions and the sandbox. Each case runs on PostgreSQL and on SQLite.

mod atomicity;
mod attribute;
mod hooks;
mod owned;
mod retry;
mod sandbox;
#[path = "../common/sql.rs"]
mod sql;
mod undo;

use scopepool::driver::SqlDriver;
use scopepool::postgres::Postgres;
use scopepool::sqlite::Sqlite;
use scopepool::{Error, ErrorKind, Pool};
use std::any::Any;

/// A database with a table `items`, and the statements that differ between servers.
trait Backend: SqlDriver + Clone + Clone {
    /// Runs until it is stopped.
    const ENDLESS: &str;

    fn fresh() -> (Self, Box<dyn Any + Send>);
    /// The error that the server gives for a conflict.
    fn conflict(pool: &Pool<Self>) -> impl Future<Output = Result<(), Error>> + Send;
    /// Through the driver's own statement method, which reads the text.
    fn batch(pool: &Pool<Self>, sql: &str) -> impl Future<Output = Result<(), Error>> + Send;
}

impl Backend for Postgres {
    const ENDLESS: &str = "SELECT pg_sleep(300)";

    fn fresh() -> (Self, Box<dyn Any + Send>) {
        let database = server_tests::postgres::database();
        (Self::from_url(&database.url()).unwrap(), Box::new(database))
    }

    async fn conflict(pool: &Pool<Self>) -> Result<(), Error> {
        sql::run(pool, "DO $$ BEGIN RAISE serialization_failure; END $$").await
    }

    async fn batch(pool: &Pool<Self>, sql: &str) -> Result<(), Error> {
        pool.batch_execute(sql).await
    }
}

impl Backend for Sqlite {
    const ENDLESS: &str = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) INSERT INTO items SELECT max(i) FROM n";

    fn fresh() -> (Self, Box<dyn Any + Send>) {
        let folder = tempfile::tempdir().unwrap();
        (Self::file(folder.path().join("test.db")), Box::new(folder))
    }

    async fn conflict(pool: &Pool<Self>) -> Result<(), Error> {
        use scopepool::sqlite::rusqlite::{Error, ffi};
        pool.call(|_| Err(Error::SqliteFailure(ffi::Error::new(ffi::SQLITE_BUSY), None))).await
    }

    async fn batch(pool: &Pool<Self>, sql: &str) -> Result<(), Error> {
        pool.batch_execute(sql).await
    }
}

async fn with_pool<D: Backend>(case: impl AsyncFnOnce(&Pool<D>)) {
    let (driver, _database) = D::fresh();
    let pool = Pool::builder(driver)
        .max_size(3)
        .checkout_timeout(std::time::Duration::from_secs(60))
        .build()
        .unwrap();
    sql::run(&pool, "CREATE TABLE items (id BIGINT PRIMARY KEY)").await.unwrap();
    case(&pool).await;
    pool.close().await;
}

/// Makes a test for each database out of each generic case.
/// A sandboxed pool on the same database.
fn sandboxed<D: Backend>(pool: &Pool<D>) -> Pool<D> {
    Pool::builder(pool.driver().clone()).sandboxed().build().unwrap()
}

macro_rules! on_both {
    ($($case:ident),* $(,)?) => {$(
        mod $case {
            #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            async fn postgres() {
                crate::with_pool::<crate::Postgres>(super::$case).await;
            }

            #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            async fn sqlite() {
                crate::with_pool::<crate::Sqlite>(super::$case).await;
            }
        }
    )*};
}
use on_both;

async fn add<D: Backend>(pool: &Pool<D>, id: i64) -> Result<(), Error> {
    sql::run(pool, format!("INSERT INTO items VALUES ({id})")).await
}

const NONE: [i64; 0] = [];

async fn items<D: Backend>(pool: &Pool<D>) -> Vec<i64> {
    let mut ids = vec![];
    loop {
        let after = ids.last().unwrap_or(&0);
        match sql::integer(
            pool,
            format!("SELECT id FROM items WHERE id > {after} ORDER BY id LIMIT 1"),
        )
        .await
        .unwrap()
        {
            0 => return ids,
            id => ids.push(id),
        }
    }
}

/// An error of the body's own.
fn give_up<T>() -> Result<T, Error> {
    Err(Error::new(ErrorKind::Config, "the body gave up"))
}

#[track_caller]
fn kind<T>(result: Result<T, Error>) -> ErrorKind {
    result.err().expect("it should have failed").kind()
}
