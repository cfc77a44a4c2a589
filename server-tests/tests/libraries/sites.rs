//! Whom timeouts and snapshots name, when a library hides the caller.

use crate::events::Events;
use crate::support::{shop, until, until_sleepers_are};
use crate::{builder, one};
use diesel_async::{AsyncConnection, SimpleAsyncConnection};
use scopepool::diesel::Diesel;
use scopepool::sqlx::Sqlx;
use scopepool::{Driver, Pool, Scope, elastic, scope};
use server_tests::postgres::Database;
use sqlx::Executor;
use std::time::Duration;
use tracing::{Instrument, info_span};

const ENDLESS: &str = "select pg_sleep(300)";

/// The snapshot's table while `work` sleeps on the server. No line of a library may be in it.
async fn while_it_runs<D: Driver>(pool: &Pool<D>, db: &Database, work: impl Future) -> String {
    let table = tokio::select! {
        _ = work => panic!("it ended"),
        table = async { until_sleepers_are(1, db).await; pool.snapshot().to_string() } => table,
    };
    until_sleepers_are(0, db).await;
    assert!(!table.contains("src/") && !table.contains("executor.rs"), "{table}");
    table
}

#[track_caller]
fn assert_has(text: &str, words: &str) {
    assert!(text.contains(words), "{words:?} is not in {text}");
}

const REPORT: u32 = line!() + 1;
#[scopepool::scoped]
async fn report(pool: &Pool<Sqlx>) -> sqlx::Result<()> {
    sqlx::query(ENDLESS).fetch_all(pool).await.map(drop)
}

#[tokio::test]
async fn a_holder_has_its_innermost_scopes_line_and_its_span() {
    let (db, _events) = (shop(), Events::capture());
    let pool = one(&db);
    let nested = elastic(report(&pool)).instrument(info_span!("nightly"));
    let table = while_it_runs(&pool, &db, nested).await;
    assert_has(&table, &format!("sites.rs:{REPORT} in span `nightly` at {}:", file!()));

    let (later, line) = (scope(async { pool.execute(ENDLESS).await }), line!());
    let table = while_it_runs(&pool, &db, later).await;
    assert_has(&table, &format!("sites.rs:{line}, running"));
}

#[tokio::test]
async fn outside_a_scope_the_span_stands_for_the_line() {
    let (db, _events) = (shop(), Events::capture());
    let pool = builder(&db, 1).checkout_timeout(Duration::from_secs(3)).build().unwrap();
    let holder = tokio::spawn(pool.execute(ENDLESS).instrument(info_span!("export")));
    until_sleepers_are(1, &db).await;
    let waiter = tokio::spawn(pool.execute("select 1").instrument(info_span!("health")));
    until(|| pool.status().waiting == 1).await;
    let snapshot = pool.snapshot();
    assert_has(snapshot.waiters[0].label.as_ref().unwrap(), "span `health`");
    assert!(!snapshot.to_string().contains("executor.rs"), "{snapshot}");
    assert_has(&waiter.await.unwrap().unwrap_err().to_string(), "held by span `export` at ");
    holder.abort();
}

#[tokio::test]
async fn diesels_queries_and_transactions_are_named_too() {
    let db = shop();
    let pool = crate::support::pool(Diesel::from_url(&db.url()).unwrap(), 1);
    let mut handle = pool.handle();
    let (job, line) = (Scope::new().named("job 7").run(handle.batch_execute(ENDLESS)), line!());
    assert_has(&while_it_runs(&pool, &db, job).await, &format!("sites.rs:{line} in job 7"));

    let line = line!() + 1;
    let transaction = handle.transaction(async |conn| conn.batch_execute(ENDLESS).await);
    assert_has(&while_it_runs(&pool, &db, transaction).await, &format!("sites.rs:{line}, running"));
}
