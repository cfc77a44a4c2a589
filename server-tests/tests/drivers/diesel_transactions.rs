use std::future::pending;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use diesel::prelude::*;
use diesel::result::Error;
use scopepool::Pool;
use scopepool::diesel::Diesel;
use scopepool::diesel::diesel_async::{
    AsyncConnection, AsyncConnectionCore, RunQueryDsl, SimpleAsyncConnection,
};
use tokio::sync::{Barrier, Notify};

use crate::diesel_queries::{items, one};
use crate::support::{drop_at, ids, pool, raise, shop};

pub async fn insert(
    conn: &mut impl AsyncConnectionCore<Backend = diesel::pg::Pg>,
    id: i64,
) -> QueryResult<()> {
    diesel::insert_into(items::table).values(items::id.eq(id)).execute(conn).await.map(drop)
}

#[tokio::test]
async fn a_conflict_and_a_lost_connection_are_retried_under_spawn() {
    let db = shop();
    let pool = one(&db);
    let task = tokio::spawn(async move {
        let attempts = AtomicU32::new(0);
        let body = || async {
            let mut conn = pool.conn().await?;
            insert(&mut conn, 1).await?;
            match attempts.fetch_add(1, Relaxed) {
                0 => conn.batch_execute(&raise("40001")).await,
                1 => conn.batch_execute("select pg_terminate_backend(pg_backend_pid())").await,
                _ => Ok(()),
            }
        };
        pool.transaction(body).await.map(|()| attempts.into_inner())
    });
    assert_eq!(task.await.unwrap(), Ok(3));
    assert_eq!(ids(&db), "1");
}

#[tokio::test]
async fn a_real_deadlock_is_retried() {
    let db = shop();
    db.psql("insert into items values (1), (2)");
    let pool = pool(Diesel::from_url(&db.url()).unwrap(), 2);
    let (both_hold_one, attempts) = (Barrier::new(2), AtomicU32::new(0));
    let touch = async |id: i64| {
        let update =
            diesel::update(items::table.find(id)).set(items::name.eq(items::name.concat("x")));
        update.execute(&mut pool.handle()).await
    };
    let cross = async |first, second| {
        touch(first).await?;
        if attempts.fetch_add(1, Relaxed) < 2 {
            both_hold_one.wait().await;
        }
        touch(second).await
    };
    tokio::try_join!(pool.transaction(|| cross(1, 2)), pool.transaction(|| cross(2, 1))).unwrap();
    assert!(pool.status().retries >= 1);
    assert_eq!(db.psql("select string_agg(name, ',') from items"), "xx,xx");
}

#[tokio::test]
async fn diesel_s_transaction_nests_both_ways_under_spawn() {
    let db = shop();
    let pool = one(&db);
    let task = tokio::spawn(async move {
        let mut handle = pool.handle();
        let outer = handle.transaction(async |conn| {
            insert(conn, 1).await?;
            let inner = conn.transaction(async |conn| {
                insert(conn, 2).await?;
                insert(conn, 1).await
            });
            assert!(matches!(inner.await, Err(Error::DatabaseError(..))));
            pool.transaction(|| async { insert(&mut pool.conn().await?, 3).await }).await
        });
        outer.await.unwrap();
        let undone = pool.transaction(|| async {
            pool.handle().transaction(async |conn| insert(conn, 4).await).await?;
            Err::<(), _>(Error::RollbackTransaction)
        });
        assert_eq!(undone.await, Err(Error::RollbackTransaction));
    });
    task.await.unwrap();
    assert_eq!(ids(&db), "1,3");
}

#[tokio::test]
async fn a_test_transaction_rolls_back() {
    let db = shop();
    let mut handle = one(&db).handle();
    handle.test_transaction(async |conn| insert(conn, 1).await).await;
    assert_eq!(ids(&db), "");
}

async fn cancel_after_an_insert(conn: &mut impl AsyncConnection<Backend = diesel::pg::Pg>) {
    let inserted = Notify::new();
    let transaction = conn.transaction(async |conn| {
        insert(conn, 1).await?;
        inserted.notify_one();
        pending::<QueryResult<()>>().await
    });
    drop_at(inserted.notified(), transaction).await;
}

async fn cancel_on_the_raw_connection(pool: &Pool<Diesel>) -> QueryResult<()> {
    cancel_after_an_insert(&mut **pool.conn().await?.lock().await?).await;
    Ok(())
}

#[tokio::test]
async fn a_cancelled_transaction_of_diesel_s_is_never_committed() {
    let db = shop();
    let pool = one(&db);
    cancel_after_an_insert(&mut pool.handle()).await;
    insert(&mut pool.handle(), 2).await.unwrap();
    cancel_on_the_raw_connection(&pool).await.unwrap();
    insert(&mut pool.handle(), 3).await.unwrap();
    assert!(pool.transaction(|| cancel_on_the_raw_connection(&pool)).await.is_err());
    let last = || async { insert(&mut pool.handle(), 4).await };
    pool.transaction_with().exactly_once().run(last).await.unwrap();
    assert_eq!(ids(&db), "2,3,4");
}

#[tokio::test]
async fn a_transaction_on_the_raw_connection_cannot_commit_the_pool_s() {
    let db = shop();
    let pool = one(&db);
    let body = || async {
        let conn = pool.conn().await?;
        conn.lock().await?.transaction(async |raw| insert(raw, 1).await).await?;
        Err::<(), _>(Error::RollbackTransaction)
    };
    assert_eq!(pool.transaction(body).await, Err(Error::RollbackTransaction));
    assert_eq!(ids(&db), "");
}
