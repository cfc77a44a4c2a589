//! Leaving one of sqlx's streams early.

use crate::support::{drop_at, ids, shop, until_sleepers_are};
use crate::{builder, insert, one};
use futures::{StreamExt, TryStreamExt};
use scopepool::sqlx::{Sqlx, pool_error};
use scopepool::{ErrorKind, Pool};
use sqlx::{query, query_scalar};
use std::time::Duration;

/// Sends enough to fill the server's buffer, and then never ends.
const STALLS: &str = "select n, pg_sleep((n / 100000) * 300) from generate_series(1, 100000) n";

async fn first_row(pool: &Pool<Sqlx>, sql: &'static str) -> sqlx::Result<()> {
    query(sql).fetch(pool).next().await.unwrap().map(drop)
}

#[tokio::test]
async fn the_transaction_goes_on_whatever_the_size() {
    let db = shop();
    let pool = one(&db);
    for size in [1, 100, 256, 257, 1000, 100_000] {
        let body = || async {
            let numbers = query_scalar("select generate_series(1, $1)").bind(size);
            assert_eq!(numbers.fetch(&pool).try_next().await?, Some(1_i64));
            insert(&pool, size).await
        };
        pool.transaction(body).await.unwrap();
    }
    assert_eq!((ids(&db).as_str(), pool.status().leaks), ("1,100,256,257,1000,100000", 0));
}

#[tokio::test]
async fn a_write_whose_rows_are_left_unread_commits_whole() {
    let db = shop();
    let pool = one(&db);
    let write = "insert into items select generate_series(1, 20000) returning id";
    pool.transaction(|| first_row(&pool, write)).await.unwrap();
    assert_eq!(db.psql("select count(*) from items"), "20000");
}

#[tokio::test]
async fn it_goes_on_when_no_row_had_come_yet() {
    let db = shop();
    let (pool, other) = (one(&db), one(&db));
    let mut blocker = Some(other.transaction_with().begin().await.unwrap());
    query("select pg_advisory_xact_lock(1)")
        .execute(blocker.as_ref().unwrap().conn())
        .await
        .unwrap();
    let blocked = "select count(*) from pg_stat_activity where datname = current_database() and wait_event = 'advisory'";
    let body = async {
        let waits = first_row(&pool, "select pg_advisory_xact_lock(1)");
        drop_at(crate::support::until(|| db.psql(blocked) == "1"), waits).await;
        blocker.take().unwrap().rollback().await?;
        insert(&pool, 1).await
    };
    pool.transaction_with().run_once(body).await.unwrap();
    assert_eq!(ids(&db), "1");
}

#[tokio::test]
async fn an_error_among_the_unread_rows_fails_the_transaction() {
    let db = shop();
    let pool = one(&db);
    let body = || async {
        insert(&pool, 1).await?;
        first_row(&pool, "select 1 / (50000 - n) from generate_series(1, 50000) n").await
    };
    let error = pool.transaction(body).await.unwrap_err();
    assert!(error.to_string().contains("division by zero"), "{error}");
    assert_eq!(ids(&db), "");
}

#[tokio::test]
async fn a_rollback_stops_what_is_left_of_it() {
    let db = shop();
    let pool = one(&db);
    let leave = || async {
        insert(&pool, 1).await?;
        first_row(&pool, STALLS).await?;
        until_sleepers_are(1, &db).await;
        Err::<(), _>(sqlx::Error::RowNotFound)
    };
    pool.transaction(leave).await.unwrap_err();
    until_sleepers_are(0, &db).await;
    let outer = || async {
        pool.transaction(leave).await.unwrap_err();
        insert(&pool, 2).await
    };
    tokio::time::timeout(crate::support::PATIENCE, pool.transaction(outer)).await.unwrap().unwrap();
    assert_eq!((ids(&db).as_str(), pool.status().leaks), ("2", 0));
}

#[tokio::test]
async fn statement_timeout_still_bounds_it() {
    let db = shop();
    let pool = builder(&db, 1).statement_timeout(Duration::from_secs(3)).build().unwrap();
    let error = pool.transaction(|| first_row(&pool, STALLS)).await.unwrap_err();
    assert!(error.to_string().contains("statement_timeout"), "{error}");
    assert_ne!(pool_error(&error).unwrap().kind(), ErrorKind::OutcomeUnknown);
}

#[tokio::test]
async fn outside_a_transaction_it_is_stopped() {
    let db = shop();
    let pool = one(&db);
    first_row(&pool, STALLS).await.unwrap();
    insert(&pool, 1).await.unwrap();
    until_sleepers_are(0, &db).await;
}

#[tokio::test]
async fn one_that_was_never_sent_fails_the_transaction_only_if_it_writes() {
    let db = shop();
    let pool = one(&db);
    let attempt = async |id, sql| {
        let body = async {
            insert(&pool, id).await?;
            let _guard = pool.lock_owned().await?;
            assert!(futures::poll!(query(sql).fetch(&pool).next()).is_pending());
            Ok::<_, sqlx::Error>(())
        };
        pool.transaction_with().run_once(body).await
    };
    attempt(1, "select * from items").await.unwrap();
    attempt(2, "insert into items values (3) returning id").await.unwrap_err();
    assert_eq!(ids(&db), "1");
}
