//! What one call or owner leaves on a SQLite connection, and who may see it.

use crate::support::pool;
use scopepool::sqlite::Sqlite;
use scopepool::{Error, ErrorKind, Pool, elastic, scope};

const ADD: &str = "INSERT INTO items (n) VALUES (1)";

async fn shop() -> Pool<Sqlite> {
    let pool = pool(Sqlite::memory(), 1);
    pool.batch_execute("CREATE TABLE items (n)").await.unwrap();
    pool
}

async fn number(pool: &Pool<Sqlite>, expression: &str) -> Result<i64, Error> {
    Ok(pool.query_one(&format!("SELECT {expression}"), &[]).await?.get(0).unwrap())
}

#[tokio::test]
async fn a_call_that_needs_another_is_refused() {
    let pool = shop().await;
    for sql in [
        "PRAGMA foreign_keys = ON",
        "PRAGMA main.synchronous(0)",
        "CREATE TABLE other (n); PRAGMA query_only = 1",
        "ATTACH ':memory:' AS other",
        "DETACH other",
        "CREATE TEMP TABLE items (n)",
        "CREATE TABLE temp.items (n)",
        "BEGIN IMMEDIATE; INSERT INTO items VALUES (1)",
        "SAVEPOINT a; INSERT INTO items VALUES (1)",
        "SAVEPOINT a; SAVEPOINT b; INSERT INTO items VALUES (1); RELEASE b",
        "ROLLBACK",
        "SELECT last_insert_rowid()",
        "SELECT changes()",
        "SELECT 1; SELECT total_changes()",
    ] {
        assert_eq!(
            pool.batch_execute(sql).await.expect_err(sql).kind(),
            ErrorKind::Misuse,
            "{sql}"
        );
    }
}

#[tokio::test]
async fn a_call_that_is_whole_or_lasts_runs() {
    let pool = shop().await;
    for sql in [
        "PRAGMA journal_mode = WAL",
        "PRAGMA main.user_version = 7",
        "PRAGMA table_info(items)",
        "PRAGMA foreign_keys",
        "PRAGMA foreign_keys = OFF; BEGIN; INSERT INTO items VALUES (1); COMMIT; PRAGMA foreign_keys = ON",
        "SAVEPOINT a; INSERT INTO items VALUES (2); RELEASE SAVEPOINT A",
        "INSERT INTO items VALUES (3); INSERT INTO items VALUES (last_insert_rowid())",
        "CREATE TRIGGER counts AFTER DELETE ON items BEGIN SELECT changes(); END",
    ] {
        pool.batch_execute(sql).await.expect(sql);
    }
    assert_eq!(
        number(&pool, "sum(n) + user_version FROM items, pragma_user_version").await.unwrap(),
        16
    );
}

#[tokio::test]
async fn the_next_owner_has_no_count_or_rowid_of_the_last() {
    let pool = shop().await;
    for read in ["last_insert_rowid()", "changes()", "total_changes()"] {
        pool.execute(ADD, &[]).await.unwrap();
        assert_eq!(scope(number(&pool, read)).await.unwrap(), 0, "{read}");
    }
    pool.transaction(|| pool.execute(ADD, &[])).await.unwrap();
    assert_eq!(pool.call(|raw| Ok(raw.last_insert_rowid())).await.unwrap(), 0);
}

#[tokio::test]
async fn an_elastic_scope_reads_no_state_of_another_connection() {
    let pool = shop().await;
    elastic(async {
        for (read, own) in [("last_insert_rowid()", 2), ("changes()", 1)] {
            pool.execute(ADD, &[]).await.unwrap();
            let late = || async { number(&pool, "1").await.and(number(&pool, read).await) };
            assert_eq!(pool.transaction(late).await.unwrap_err().kind(), ErrorKind::Misuse);
            let both = || async { pool.execute(ADD, &[]).await.and(number(&pool, read).await) };
            assert_eq!(pool.transaction(both).await.unwrap(), own);
        }
    })
    .await;
}

#[tokio::test]
async fn a_write_in_a_nested_read_only_transaction_is_refused() {
    let pool = shop().await;
    let outer = pool.transaction(|| async {
        let write = || pool.call(|raw| raw.execute(ADD, []));
        pool.transaction_with().read_only().run(write).await.unwrap_err();
        pool.execute(ADD, &[]).await
    });
    outer.await.unwrap();
    assert_eq!(number(&pool, "count(*) FROM items").await.unwrap(), 1);
}

#[tokio::test]
async fn a_cached_statement_follows_the_schema_and_the_pragmas() {
    let pool = shop().await;
    scope(async {
        for (change, read, expected) in [
            ("CREATE TEMP TABLE items AS SELECT 5 AS n", "ifnull(sum(n), 0) FROM items", 5),
            ("PRAGMA case_sensitive_like = ON", "'a' LIKE 'A'", 0),
        ] {
            assert_ne!(number(&pool, read).await.unwrap(), expected);
            pool.batch_execute(change).await.unwrap();
            assert_eq!(number(&pool, read).await.unwrap(), expected, "{change}");
        }
    })
    .await;
}
