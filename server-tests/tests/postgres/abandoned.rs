//! Statements that nobody waits for are stopped on the server.

use crate::{SLEEPERS, backend, fresh, text, until};
use scopepool::scope;
use server_tests::postgres::Database;

/// Far longer than any deadline in these tests, so that it cannot end by itself.
const SLEEP: &str = "SELECT pg_sleep(300)";

async fn abandon(database: &Database, statement: impl Future) {
    let is_running = format!("{SLEEPERS} = 1");
    tokio::select! {
        _ = statement => panic!("it ended by itself"),
        () = until(database, &is_running) => {}
    }
}

#[tokio::test]
async fn however_it_was_run_it_stops_and_the_connection_is_kept() {
    let (pool, database) = fresh();
    let pid = backend(&pool).await;
    abandon(&database, scope(pool.execute(SLEEP, &[]))).await;
    assert_eq!(backend(&pool).await, pid);
    abandon(&database, pool.execute(SLEEP, &[])).await;
    assert_eq!(backend(&pool).await, pid);
    abandon(&database, pool.transaction(|| pool.batch_execute(SLEEP))).await;
    assert_eq!(backend(&pool).await, pid);
    abandon(&database, pool.run(async |raw| Ok(raw.batch_execute(SLEEP).await?))).await;
    assert_eq!(backend(&pool).await, pid);
    abandon(
        &database,
        scope(async {
            pool.conn().await.unwrap().lock().await.unwrap().batch_execute(SLEEP).await
        }),
    )
    .await;
    assert_eq!(text(&pool, SLEEPERS).await, "0");
}

#[tokio::test]
async fn the_scope_goes_on_with_its_session() {
    let (pool, database) = fresh();
    scope(async {
        pool.batch_execute("SET work_mem = '77kB'").await.unwrap();
        abandon(&database, pool.execute(SLEEP, &[])).await;
        assert_eq!(text(&pool, "current_setting('work_mem')").await, "77kB");
    })
    .await;
}

#[tokio::test]
async fn a_cancel_never_hits_the_next_statement() {
    let (pool, _database) = fresh();
    scope(async {
        // Each ends about when its cancel arrives.
        for micros in (4000..10_000).step_by(60) {
            let racing = format!("SELECT pg_sleep({micros} / 1e6)");
            assert!(futures::poll!(Box::pin(pool.batch_execute(&racing))).is_pending());
            pool.batch_execute("SELECT pg_sleep(0.004)").await.unwrap();
        }
    })
    .await;
}
