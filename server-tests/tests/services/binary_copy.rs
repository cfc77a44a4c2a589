//! Typed rows through COPY.

use crate::{pool, soon};
use futures::{StreamExt, TryStreamExt};
use scopepool::postgres::Postgres;
use scopepool::postgres::tokio_postgres::types::Type;
use scopepool::{Error, ErrorKind, Pool, scope};
use server_tests::postgres::{Database, PostgresServer, database};
use server_tests::proxy::Proxy;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

const IN: &str = "COPY items FROM STDIN (FORMAT binary)";
const OUT: &str = "COPY (SELECT * FROM items ORDER BY id) TO STDOUT (FORMAT binary)";
const TYPES: &[Type] = &[Type::INT4, Type::TEXT];

fn items() -> (Database, Pool<Postgres>) {
    let db = database();
    db.psql("CREATE TABLE items (id int PRIMARY KEY, name text)");
    let pool = pool(&db.url());
    (db, pool)
}

async fn load(pool: &Pool<Postgres>, ids: impl IntoIterator<Item = i32>) -> Result<u64, Error> {
    let mut copy = pool.copy_in_binary(IN, TYPES).await?;
    for id in ids {
        copy.write(&[&id, &"item"]).await?;
    }
    copy.finish().await
}

async fn read(pool: &Pool<Postgres>, sql: &str, types: &[Type]) -> Result<usize, Error> {
    Ok(pool.copy_out_binary(sql, types).await?.try_collect::<Vec<_>>().await?.len())
}

#[tokio::test]
async fn rows_go_in_and_come_out_on_a_pool_and_on_a_handle() {
    let (_db, pool) = items();
    assert_eq!((load(&pool, []).await.unwrap(), read(&pool, OUT, TYPES).await.unwrap()), (0, 0));
    let name = |id: i32| match id {
        0 => Some("x".repeat(1 << 20)),
        1 => Some(String::new()),
        _ => (id % 3 != 0).then(|| format!("ü\t\n\\{id}")),
    };
    let conn = pool.conn().await.unwrap();
    // In a task, since its futures must be `Send`.
    let rows = tokio::spawn(async move {
        let mut copy = conn.copy_in_binary(IN, TYPES).await?;
        for id in 0..20_000 {
            copy.write(&[&id, &name(id)]).await?;
        }
        assert_eq!(copy.finish().await?, 20_000);
        conn.copy_out_binary(OUT, TYPES).await?.try_collect::<Vec<_>>().await
    });
    let rows = rows.await.unwrap().unwrap();
    let found = rows.iter().map(|row| (row.get::<i32>(0), row.get::<Option<String>>(1)));
    assert!(found.eq((0..20_000).map(|id| (id, name(id)))));
}

#[tokio::test]
async fn a_row_that_does_not_fit_is_refused_whole() {
    let (db, pool) = items();
    let mut copy = pool.copy_in_binary(IN, TYPES).await.unwrap();
    copy.write(&[&1, &"one"]).await.unwrap();
    let errors = [
        (copy.write(&[&2, &2]).await, "column 2"),
        (copy.write(&[&3i64, &"three"]).await, "column 1"),
        (copy.write(&[&4]).await, "1 values"),
        (copy.write(&[&5, &"five", &5]).await, "3 values"),
    ];
    for (result, words) in errors {
        let error = result.unwrap_err();
        assert!(
            error.kind() == ErrorKind::Statement && error.to_string().contains(words),
            "{error}"
        );
    }
    copy.write(&[&6, &"six"]).await.unwrap();
    assert_eq!(copy.finish().await.unwrap(), 2);
    assert_eq!(db.psql("SELECT * FROM items ORDER BY id"), "1|one\n6|six");
}

#[tokio::test]
async fn a_copy_that_is_dropped_or_refused_stores_nothing() {
    let (db, pool) = items();
    let mut copy = pool.copy_in_binary(IN, TYPES).await.unwrap();
    for id in 0..5000 {
        copy.write(&[&id, &"item"]).await.unwrap();
    }
    drop(copy);
    assert_eq!(load(&pool, [1, 2, 1]).await.unwrap_err().sqlstate(), Some("23505"));
    let mut copy = pool.copy_in_binary("COPY items FROM STDIN", TYPES).await.unwrap();
    copy.write(&[&1, &"text"]).await.unwrap();
    assert_eq!(copy.finish().await.unwrap_err().kind(), ErrorKind::Statement);
    assert_eq!(db.psql("SELECT count(*) FROM items"), "0");
}

#[tokio::test]
async fn it_joins_the_scope_and_the_transaction() {
    let (db, pool) = items();
    scope(async {
        pool.batch_execute("CREATE TEMP TABLE items (id int, name text)").await.unwrap();
        load(&pool, 0..3).await.unwrap();
        assert_eq!(read(&pool, OUT, TYPES).await.unwrap(), 3);
    })
    .await;
    let swallowed = pool.transaction(|| async {
        load(&pool, 0..2).await?;
        assert_eq!(read(&pool, OUT, TYPES).await?, 2);
        assert!(load(&pool, [1]).await.is_err());
        Ok::<_, Error>(())
    });
    assert_eq!(swallowed.await.unwrap_err().kind(), ErrorKind::RolledBack);
    assert_eq!(db.psql("SELECT count(*) FROM items"), "0");
}

#[tokio::test]
async fn a_conflict_in_either_direction_retries_the_transaction() {
    let (db, pool) = items();
    db.psql(
        "CREATE SEQUENCE calls;
         CREATE FUNCTION passes(id int) RETURNS bool LANGUAGE plpgsql AS $$ BEGIN
             IF id = 7 AND nextval('calls') IN (1, 3) THEN RAISE serialization_failure; END IF;
             RETURN true;
         END $$;
         ALTER TABLE items ADD CHECK (CASE WHEN id = 7 THEN passes(id) END)",
    );
    let out = "COPY (SELECT * FROM items WHERE CASE WHEN id = 7 THEN passes(id) ELSE true END) \
               TO STDOUT (FORMAT binary)";
    let attempts = AtomicUsize::new(0);
    let copied = pool.transaction(|| async {
        attempts.fetch_add(1, SeqCst);
        load(&pool, 0..10).await?;
        read(&pool, out, TYPES).await
    });
    assert_eq!((copied.await.unwrap(), attempts.load(SeqCst)), (10, 3));
    assert_eq!(db.psql("SELECT count(*) FROM items"), "10");
}

#[tokio::test]
async fn data_that_cannot_be_read_is_an_error_and_the_connection_goes_on() {
    let (_db, pool) = items();
    let backend =
        async || pool.query_one("SELECT pg_backend_pid()", &[]).await.unwrap().get::<_, i32>(0);
    let before = backend().await;
    let cases = [
        "COPY (SELECT generate_series(1, 1000000000)) TO STDOUT (FORMAT binary)",
        "COPY (SELECT 1, 'in the text format, and longer than a header') TO STDOUT",
        "COPY items TO STDOUT",
    ];
    for sql in cases {
        let mut rows = pool.copy_out_binary(sql, TYPES).await.unwrap();
        let error = rows.next().await.unwrap().err().unwrap();
        assert!(error.to_string().contains("one type for each column"), "{error}");
        assert!(rows.next().await.is_none());
        assert_eq!(soon(backend()).await, before);
    }
}

#[tokio::test]
async fn a_lost_connection_is_not_taken_for_the_end_of_the_data() {
    let server = PostgresServer::start();
    let proxy = Proxy::start(server.port());
    let pool = pool::<Postgres>(&server.url_via(proxy.port()));
    let endless = "COPY (SELECT generate_series(1, 1000000000)) TO STDOUT (FORMAT binary)";
    let rows = pool.copy_out_binary(endless, &[Type::INT4]).await.unwrap();
    proxy.cut_all();
    let error = soon(rows.try_for_each(async |_| Ok(()))).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutcomeUnknown, "{error}");
}
