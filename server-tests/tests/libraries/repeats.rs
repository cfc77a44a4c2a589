//! `idempotent`, with each library's own error.

use crate::one;
use crate::support::{pool, raise, shop};
use diesel_async::SimpleAsyncConnection;
use scopepool::diesel::Diesel;
use sqlx::{AssertSqlSafe, Executor, query_scalar};

/// Loses its connection, then meets a conflict, and from then on returns the number of its call.
const FLAKY: &str =
    "create sequence calls; create function flaky() returns bigint language plpgsql stable as $$
    declare n bigint := nextval('calls');
    begin
        if n = 1 then perform pg_terminate_backend(pg_backend_pid()); end if;
        if n = 2 then raise serialization_failure; end if;
        return n;
    end $$";

#[tokio::test]
async fn sqlx_runs_again_after_a_loss_and_a_conflict() {
    let db = shop();
    db.psql(FLAKY);
    let pool = one(&db);
    let task = tokio::spawn(async move {
        let call = || query_scalar::<_, i64>("select flaky()").fetch_one(&pool);
        let result: sqlx::Result<i64> = pool.idempotent(call).await;
        (result.unwrap(), pool.status().retries)
    });
    assert_eq!(task.await.unwrap(), (3, 2));
}

#[tokio::test]
async fn diesel_does_too() {
    let db = shop();
    db.psql(FLAKY);
    let pool = pool(Diesel::from_url(&db.url()).unwrap(), 1);
    let call = || async { pool.handle().batch_execute("select flaky()").await };
    let result: diesel::QueryResult<()> = pool.idempotent(call).await;
    assert_eq!((result, pool.status().retries), (Ok(()), 2));
}

#[tokio::test]
async fn other_failures_come_back_at_once_as_they_are() {
    let db = shop();
    let (pool, other) = (one(&db), one(&db));
    let wrong = pool.idempotent(|| pool.execute("select 1 / 0")).await.unwrap_err();
    assert_eq!(wrong.as_database_error().unwrap().code().unwrap(), "22012");
    let own = pool.idempotent(|| async { Err::<(), _>("mine") });
    assert_eq!(own.await, Err("mine"));
    let conflict = |on| Executor::execute(on, AssertSqlSafe(raise("40001")));
    pool.idempotent(|| conflict(&other)).await.unwrap_err();
    pool.transaction_with().run_once(pool.idempotent(|| conflict(&pool))).await.unwrap_err();
    assert_eq!(pool.status().retries, 0);
}
