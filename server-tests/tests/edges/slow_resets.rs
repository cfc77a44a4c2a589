//! After `run` the pool cancels what its owner left running, and none of its own work.

use crate::client::Client;
use crate::{builder, on_each, pool, until};
use scopepool::postgres::Postgres;
use scopepool::{Pool, scope};
use server_tests::postgres::database;

on_each!(a_slow_hook_is_not_cancelled, a_slow_look_at_the_catalog_is_not_cancelled,);

const BACKEND: &str = "SELECT pg_backend_pid()::bigint AS it";

async fn backend<D: Client>(pool: &Pool<D>) -> Option<i64> {
    let raw_code = async |raw: &mut D::Connection| {
        D::run_sql(raw, "SELECT 1").await.and(D::query_integer(raw, BACKEND).await)
    };
    pool.run(raw_code).await.unwrap()
}

async fn a_slow_hook_is_not_cancelled<D: Client>() {
    let database = database();
    let builder = builder::<D>(&database.url());
    let pool = builder.on_connect(|raw| Box::pin(D::run_sql(raw, "SELECT pg_sleep(0.5)")));
    let pool = pool.build().unwrap();
    assert_eq!(backend(&pool).await, backend(&pool).await);
}

async fn a_slow_look_at_the_catalog_is_not_cancelled<D: Client>() {
    // The pool's cancel would have come by then.
    const HAS_WAITED: &str = "EXISTS (SELECT FROM pg_stat_activity WHERE datname = current_database() \
        AND wait_event_type = 'Lock' AND clock_timestamp() - query_start > '0.6 s')";
    let database = database();
    let (rival, pool) = (pool::<Postgres>(&database.url()), pool::<D>(&database.url()));
    scope(async {
        rival.batch_execute("BEGIN; LOCK TABLE pg_catalog.pg_policy").await.unwrap();
        let first = scopepool::isolated(backend(&pool)).await;
        until(&database.url(), HAS_WAITED).await;
        rival.batch_execute("ROLLBACK").await.unwrap();
        assert_eq!(backend(&pool).await, first);
    })
    .await;
}
