//! The SQLite driver.

use futures::{StreamExt, stream};
use scopepool::sqlite::{Sqlite, rusqlite};
use scopepool::{Error, ErrorKind, Pool, isolated, scope};
use std::time::Duration;
use tempfile::TempDir;

const ENDLESS: &str =
    "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT max(i) FROM n";

async fn open(driver: Sqlite, size: usize) -> Pool<Sqlite> {
    let pool = Pool::builder(driver)
        .max_size(size)
        .checkout_timeout(Duration::from_secs(60))
        .build()
        .unwrap();
    pool.batch_execute("CREATE TABLE IF NOT EXISTS items (id INTEGER PRIMARY KEY, name TEXT)")
        .await
        .unwrap();
    pool
}

fn file() -> (Sqlite, TempDir) {
    let folder = tempfile::tempdir().unwrap();
    (Sqlite::file(folder.path().join("test.db")), folder)
}

async fn text(pool: &Pool<Sqlite>, query: &str) -> String {
    pool.query_one(&format!("SELECT CAST(({query}) AS TEXT)"), &[]).await.unwrap().get(0).unwrap()
}

#[tokio::test]
async fn statements_bind_and_read_values() {
    let pool = open(Sqlite::memory(), 2).await;
    let awkward = "'); DROP TABLE items; --";
    let insert = "INSERT INTO items VALUES (?, ?), (?, ?)";
    assert_eq!(pool.execute(insert, &[&1, &awkward, &2, &None::<String>]).await.unwrap(), 2);
    assert_eq!(pool.execute("SELECT 1", &[]).await.unwrap(), 0);

    let rows = pool.query("SELECT * FROM items ORDER BY id", &[]).await.unwrap();
    assert_eq!(rows[0].get::<String>("name").unwrap(), awkward);
    assert_eq!(rows[1].get::<Option<String>>(1).unwrap(), None);
    assert!(rows[0].get::<i64>("nope").unwrap_err().to_string().contains(r#"["id", "name"]"#));
    assert!(rows[0].get::<i64>("name").is_err() && rows[0].get::<i64>(9).is_err());
    assert!(pool.query_one("SELECT * FROM items", &[]).await.is_err());
    assert_eq!(pool.query_opt("SELECT * FROM items WHERE id = 3", &[]).await.unwrap(), None);

    let error = pool.execute("INSERT INTO items (id) VALUES (1)", &[]).await.unwrap_err();
    assert!(
        error.to_string().contains("UNIQUE") && error.driver_error::<rusqlite::Error>().is_some()
    );
}

#[tokio::test]
async fn a_database_in_memory_is_shared_by_one_pool_and_outlives_its_connections() {
    for driver in
        [Sqlite::memory(), Sqlite::file(":memory:"), Sqlite::from_url("sqlite::memory:\n").unwrap()]
    {
        let pool = open(driver, 2).await;
        scope(async {
            pool.execute("INSERT INTO items (id) VALUES (1)", &[]).await.unwrap();
            assert_eq!(isolated(text(&pool, "SELECT count(*) FROM items")).await, "1");
        })
        .await;
        pool.pause().await;
        pool.resume();
        assert_eq!(text(&pool, "SELECT count(*) FROM items").await, "1");
    }
}

#[tokio::test]
async fn a_bad_path_or_url_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let pool = Pool::builder(Sqlite::file(folder.path().join("absent/test.db"))).build().unwrap();
    let error = pool.ready().await.unwrap_err();
    assert!(
        error.kind() == ErrorKind::Rejected && error.to_string().contains("absent"),
        "{error:?}"
    );
    for url in ["postgres://me:secret@host/db", "sqlite:data.db?mode=ro", "sqlite://"] {
        let error = Sqlite::from_url(url).unwrap_err();
        assert!(error.kind() == ErrorKind::Config && !error.to_string().contains("secret"));
    }
}

#[tokio::test]
async fn nothing_that_an_owner_did_reaches_the_next() {
    let (driver, _folder) = file();
    let pool = open(driver, 1).await;
    let fingerprint = "SELECT concat_ws(' ', journal_mode, timeout, foreign_keys, query_only, locking_mode, \
        (SELECT count(*) FROM sqlite_temp_schema), (SELECT count(*) FROM pragma_database_list WHERE seq > 1), \
        (SELECT count(*) FROM items)) FROM pragma_journal_mode, pragma_busy_timeout, pragma_foreign_keys, \
        pragma_query_only, pragma_locking_mode";
    let clean = text(&pool, fingerprint).await;
    assert_eq!(clean, "wal 5000 1 0 normal 0 0 0");
    for change in [
        "PRAGMA foreign_keys = OFF",
        "PRAGMA query_only = ON",
        "PRAGMA busy_timeout = 1",
        "PRAGMA locking_mode = EXCLUSIVE; DELETE FROM items",
        "CREATE TEMP TABLE scratch (id)",
        "ATTACH ':memory:' AS other",
        "BEGIN; INSERT INTO items (id) VALUES (1)",
        "SAVEPOINT mine; INSERT INTO items (id) VALUES (1)",
    ] {
        scope(async {
            pool.batch_execute(change).await.unwrap();
            assert_ne!(text(&pool, fingerprint).await, clean, "{change} shows no trace");
        })
        .await;
        assert_eq!(text(&pool, fingerprint).await, clean, "after {change}");
        pool.call(|raw| raw.execute_batch(change)).await.unwrap();
        assert_eq!(text(&pool, fingerprint).await, clean, "after {change} in call()");
    }
}

#[tokio::test]
async fn on_connect_holds_for_every_owner() {
    let attach = |raw: &mut rusqlite::Connection| raw.execute_batch("ATTACH ':memory:' AS other");
    let pool = Pool::builder(Sqlite::memory())
        .max_size(1)
        .on_connect(move |c| Box::pin(c.call(attach)))
        .build()
        .unwrap();
    for _ in 0..3 {
        assert_eq!(text(&pool, "SELECT count(*) FROM other.sqlite_schema").await, "0");
        pool.batch_execute("CREATE TABLE other.scratch (id)").await.unwrap();
    }
}

/// On one thread: were the statement running on it, the timeout could not fire.
#[tokio::test]
async fn an_abandoned_statement_is_interrupted_and_the_session_is_kept() {
    let pool = open(Sqlite::memory(), 1).await;
    scope(async {
        pool.batch_execute("CREATE TEMP TABLE scratch (id)").await.unwrap();
        tokio::time::timeout(Duration::from_millis(20), pool.query(ENDLESS, &[]))
            .await
            .unwrap_err();
        assert_eq!(text(&pool, "SELECT count(*) FROM scratch").await, "0");
    })
    .await;
}

#[tokio::test]
async fn a_rollback_by_sqlite_fails_the_whole_transaction() {
    let pool = open(Sqlite::memory(), 1).await;
    let outer = pool.transaction(|| async {
        pool.execute("INSERT INTO items (id) VALUES (1)", &[]).await?;
        pool.transaction(|| pool.execute("INSERT OR ROLLBACK INTO items (id) VALUES (1)", &[]))
            .await
            .unwrap_err();
        pool.execute("INSERT INTO items (id) VALUES (2)", &[]).await
    });
    assert_eq!(outer.await.unwrap_err().kind(), ErrorKind::RolledBack);
    assert_eq!(text(&pool, "SELECT count(*) FROM items").await, "0");
}

#[tokio::test]
async fn a_busy_database_is_retried() {
    let (driver, _folder) = file();
    let pool = open(driver.busy_timeout(Duration::ZERO), 2).await;
    let blocker = pool.conn().await.unwrap();
    blocker.batch_execute("BEGIN IMMEDIATE").await.unwrap();
    let unblock = async {
        while pool.status().retries == 0 {
            tokio::task::yield_now().await;
        }
        blocker.batch_execute("COMMIT").await
    };
    let write = pool.transaction(|| pool.execute("INSERT INTO items (id) VALUES (1)", &[]));
    assert_eq!(tokio::try_join!(write, unblock).unwrap().0, 1);
}

#[tokio::test]
async fn a_forgotten_guards_write_lock_is_freed() {
    let (driver, _folder) = file();
    let pool = open(driver, 1).await;
    scope(async {
        let conn = pool.conn().await.unwrap();
        conn.batch_execute("BEGIN IMMEDIATE; INSERT INTO items (id) VALUES (1)").await.unwrap();
        std::mem::forget(conn.lock().await.unwrap());
    })
    .await;
    assert_eq!(pool.execute("INSERT INTO items (id) VALUES (1)", &[]).await.unwrap(), 1);
}

#[tokio::test]
async fn buffered_queries_and_another_in_the_loop_all_finish() -> Result<(), Error> {
    let pool = open(Sqlite::memory(), 1).await;
    scope(async {
        let mut rows = stream::iter(0..20).map(|n| pool.query_one("SELECT ?", &[&n])).buffered(2);
        while let Some(row) = rows.next().await {
            pool.execute("INSERT INTO items (id) VALUES (?)", &[&row?.get::<i64>(0)?]).await?;
        }
        assert_eq!(text(&pool, "SELECT sum(id) FROM items").await, "190");
        Ok(())
    })
    .await
}
