//! Guards that own their handle.

use crate::support::{pool, shop, until};
use crate::{builder, one};
use scopepool::postgres::Postgres;
use scopepool::{Driver, Error, ErrorKind, OwnedGuard, Pool, scope};
use sqlx::postgres::PgAdvisoryLock;
use sqlx::{Acquire, Executor};
use std::time::Duration;

const LOCKS: &str = "select count(*) from pg_locks join pg_database d on d.oid = database where locktype = 'advisory' and datname = current_database()";

async fn take<D: Driver>(db: &Pool<D>) -> Result<OwnedGuard<D>, Error> {
    db.conn().await?.lock_owned().await
}

#[tokio::test]
async fn it_keeps_an_unscoped_checkout_in_another_task() {
    let db = shop();
    let pool = pool(Postgres::from_url(&db.url()).unwrap(), 1);
    let guard = take(&pool).await.unwrap();
    assert_eq!(pool.status().in_use, 1);
    let task = async move { guard.batch_execute("insert into items values (1)").await };
    tokio::spawn(task).await.unwrap().unwrap();
    assert_eq!(pool.query("select from items", &[]).await.unwrap().len(), 1);
    assert_eq!(pool.status().leaks, 0);
}

#[tokio::test]
async fn it_shuts_out_its_scope_until_it_is_dropped() {
    let db = shop();
    let pool = builder(&db, 1).lock_timeout(Duration::from_millis(50)).build().unwrap();
    scope(async {
        let (guard, line) = (pool.lock_owned().await.unwrap(), line!());
        let error = take(&pool).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::LockTimeout);
        assert!(error.to_string().ends_with(&format!("guards.rs:{line}")), "{error}");
        drop(guard);
        pool.execute("select 1").await.unwrap();
    })
    .await;
    assert_eq!(pool.status().leaks, 0);
    drop(scope(take(&pool)).await.unwrap());
    assert_eq!(pool.status().leaks, 1);
}

#[tokio::test]
async fn it_holds_one_of_sqlxs_advisory_locks() {
    let db = shop();
    let (pool, lock) = (one(&db), PgAdvisoryLock::new("nightly"));
    let held = lock.acquire(take(&pool).await.unwrap()).await.unwrap();
    assert_eq!(db.psql(LOCKS), "1");
    drop(held.release_now().await.unwrap());
    assert_eq!(db.psql(LOCKS), "0");

    let held = lock.acquire(pool.acquire().await.unwrap()).await.unwrap();
    assert_eq!(db.psql(LOCKS), "1");
    drop(held);
    until(|| db.psql(LOCKS) == "0").await;
}
