//! Running again after a conflict.

use crate::hooks::Log;
use crate::sql::{integer, run};
use crate::{Backend, add, items, kind, on_both};
use scopepool::{Error, ErrorKind, Isolation, Pool, Retry};
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

on_both!(
    the_outermost_block_runs_again_however_the_error_was_wrapped,
    the_policy_bounds_the_attempts,
    other_errors_are_not_retried,
    concurrent_serializable_increments_all_count,
    exactly_once_keeps_a_versioned_ledger,
);

async fn the_outermost_block_runs_again_however_the_error_was_wrapped<D: Backend>(pool: &Pool<D>) {
    let (log, attempts) = (Log::new(), AtomicI64::new(0));
    let outer = pool.transaction(|| async {
        let attempt = attempts.fetch_add(1, Relaxed) + 1;
        log.hook(pool, &attempt.to_string())?;
        add(pool, attempt).await?;
        let nested = pool
            .transaction(|| async { if attempt < 3 { D::conflict(pool).await } else { Ok(()) } });
        match (attempt, nested.await) {
            (1, result) => result.map_err(|_| anyhow::anyhow!("nothing of the cause is left")),
            (_, _swallowed) => Ok(()),
        }
    });
    outer.await.unwrap();
    assert_eq!((items(pool).await, pool.status().retries), (vec![3], 2));
    assert_eq!(log.lines().await, ["1 undone", "2 undone", "3 committed"]);
}

async fn the_policy_bounds_the_attempts<D: Backend>(pool: &Pool<D>) {
    let bounded = pool.transaction_with().retry(Retry::attempts(4)).run(|| D::conflict(pool));
    assert_eq!((kind(bounded.await), pool.status().retries), (ErrorKind::Conflict, 3));
    let once = pool.transaction_with().run_once(D::conflict(pool));
    assert_eq!((kind(once.await), pool.status().retries), (ErrorKind::Conflict, 3));
}

async fn other_errors_are_not_retried<D: Backend>(pool: &Pool<D>) {
    assert_eq!(kind(pool.transaction(|| run(pool, "SELECT nothing")).await), ErrorKind::Statement);
    let limit = std::time::Duration::from_millis(500);
    let hasty = Pool::builder(pool.driver().clone()).statement_timeout(limit).build().unwrap();
    assert_eq!(
        kind(hasty.transaction(|| run(&hasty, D::ENDLESS)).await),
        ErrorKind::StatementTimeout
    );
    assert_eq!((pool.status().retries, hasty.status().retries), (0, 0));
}

async fn concurrent_serializable_increments_all_count<D: Backend>(pool: &Pool<D>) {
    add(pool, 1).await.unwrap();
    let mut tasks = tokio::task::JoinSet::new();
    for pool in vec![pool.clone(); 30] {
        tasks.spawn(async move {
            let increment = || async {
                let next = integer(&pool, "SELECT id FROM items").await? + 1;
                run(&pool, format!("UPDATE items SET id = {next}")).await
            };
            pool.transaction_with().isolation(Isolation::Serializable).run(increment).await
        });
    }
    tasks.join_all().await.into_iter().collect::<Result<(), Error>>().unwrap();
    assert_eq!(items(pool).await, [31]);
}

async fn exactly_once_keeps_a_versioned_ledger<D: Backend>(pool: &Pool<D>) {
    // The table as version 1 defines it, with one token long past and one not.
    let columns = "token CHAR(32) NOT NULL PRIMARY KEY, committed BIGINT NOT NULL, written_at BIGINT NOT NULL";
    run(pool, format!("CREATE TABLE scopepool_ledger_v1 ({columns})")).await.unwrap();
    run(
        pool,
        format!(
            "INSERT INTO scopepool_ledger_v1 VALUES ('old', 1, 0), ('recent', 1, {} - 600)",
            D::UNIX_TIME
        ),
    )
    .await
    .unwrap();

    pool.transaction_with().exactly_once().run(|| add(pool, 1)).await.unwrap();
    pool.transaction_with().exactly_once().run(|| add(pool, 1)).await.unwrap_err();
    let pruned = async {
        while integer(pool, "SELECT count(*) FROM scopepool_ledger_v1 WHERE token = 'old'")
            .await
            .unwrap()
            > 0
        {}
    };
    tokio::time::timeout(std::time::Duration::from_secs(60), pruned).await.unwrap();
    assert_eq!(integer(pool, "SELECT count(*) FROM scopepool_ledger_v1").await.unwrap(), 2);
}

#[tokio::test]
async fn a_retry_does_not_read_the_id_of_the_attempt_before() {
    async fn check<D: Backend>(pool: &Pool<D>, key: &str, id: &str) {
        let table = format!("CREATE TABLE things (id {key} PRIMARY KEY, parent int)");
        D::batch(pool, &table).await.unwrap();
        let parent = "INSERT INTO things DEFAULT VALUES";
        let child = format!("INSERT INTO things (parent) VALUES ({id})");
        let lost = Some(ErrorKind::SessionLost);
        for (first, expected) in [("SELECT 1", lost), ("DELETE FROM items", lost), (parent, None)] {
            let has_failed = std::cell::Cell::new(false);
            let body = || async {
                D::batch(pool, first).await.and(D::batch(pool, &child).await)?;
                if has_failed.replace(true) { Ok(()) } else { D::conflict(pool).await }
            };
            let both = async { D::batch(pool, parent).await.and(pool.transaction(body).await) };
            assert_eq!(scopepool::scope(both).await.err().map(|it| it.kind()), expected, "{first}");
        }
    }
    crate::with_pool::<crate::Postgres>(async |pool| check(pool, "serial", "lastval()").await)
        .await;
    let id = "last_insert_rowid()";
    crate::with_pool::<crate::Sqlite>(async |pool| check(pool, "INTEGER", id).await).await;
}
