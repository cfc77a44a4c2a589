//! What ownership and the reaper mean on the server.

use crate::{ADVISORY_LOCKS, SLEEPERS, backend, builder, fresh, text, until};
use futures::{StreamExt, stream};
use scopepool::{ErrorKind, lend, scope};
use std::time::Duration;

#[tokio::test]
async fn a_reclaimed_connections_locks_are_freed() {
    let (pool, database) = fresh();
    database.psql("CREATE TABLE items (id int)");
    let lock = "SELECT pg_advisory_lock(1); BEGIN; LOCK items";
    let leaked = scope(async {
        let conn = pool.conn().await.unwrap();
        conn.batch_execute(lock).await.unwrap();
        conn
    })
    .await;
    until(&database, &format!("{ADVISORY_LOCKS} = 0")).await;
    assert_eq!(leaked.batch_execute(lock).await.unwrap_err().kind(), ErrorKind::Revoked);

    scope(async {
        let conn = pool.conn().await.unwrap();
        let guard = conn.lock().await.unwrap();
        guard.batch_execute(lock).await.unwrap();
        drop(guard.simple_query_raw("SELECT pg_sleep(300)").await.unwrap());
        until(&database, &format!("{ADVISORY_LOCKS} = 1 AND {SLEEPERS} = 1")).await;
        std::mem::forget(guard);
    })
    .await;
    until(&database, &format!("{ADVISORY_LOCKS} = 0")).await;
    assert_eq!(text(&pool, "SELECT count(*) FROM items").await, "0");
    assert_eq!((pool.status().leaks, pool.status().written_off), (2, 0));
}

#[tokio::test]
async fn buffered_queries_and_another_in_the_loop_all_finish() {
    let (pool, _database) = fresh();
    for (width, rows) in [(2, 1), (2, 30_000), (8, 3000)] {
        let pool = &pool;
        let query = |n: i32| async move {
            pool.query("SELECT $1::int, repeat('x', 100) FROM generate_series(1, $2)", &[&n, &rows])
                .await
        };
        scope(async {
            let mut results = stream::iter(0..10).map(query).buffered(width).enumerate();
            while let Some((n, result)) = results.next().await {
                let result = result.unwrap();
                assert_eq!((result.len(), result[0].get::<_, i32>(0)), (rows as usize, n as i32));
                assert_eq!(text(pool, "1").await, "1");
            }
        })
        .await;
    }
}

#[tokio::test]
async fn a_statement_that_nobody_polls_is_finished_for_its_sibling() {
    let (pool, _database) = fresh();
    scope(async {
        let pid = backend(&pool).await;
        // It is left while it is being prepared, and then, once cached, while it runs.
        for _ in 0..2 {
            let mut left = Box::pin(pool.query("SELECT generate_series(1, 30000)", &[]));
            assert!(futures::poll!(&mut left).is_pending());
            let sibling = tokio::time::timeout(Duration::from_secs(60), backend(&pool));
            assert_eq!(sibling.await.expect("the sibling got no turn"), pid);
            assert_eq!(left.await.unwrap().len(), 30_000);
        }
    })
    .await;
}

#[tokio::test]
async fn joined_statements_run_in_order_whether_cached_or_not() {
    let (pool, _database) = fresh();
    let create = pool.execute("CREATE TABLE items (id int)", &[]);
    let insert = pool.execute("INSERT INTO items VALUES (7)", &[]);
    let (_, _, row) = scope(async {
        tokio::try_join!(create, insert, pool.query_one("SELECT id FROM items", &[]))
    })
    .await
    .unwrap();
    assert_eq!(row.get::<_, i32>(0), 7);
}

#[tokio::test]
async fn the_owner_goes_on_after_a_child_is_aborted_mid_query() {
    let (pool, database) = fresh();
    scope(async {
        let (pid, child) = (backend(&pool).await, pool.clone());
        let task = tokio::spawn(
            lend().run(async move { child.batch_execute("SELECT pg_sleep(300)").await }),
        );
        until(&database, &format!("{SLEEPERS} = 1")).await;
        task.abort();
        assert_eq!(backend(&pool).await, pid);
    })
    .await;
}

#[tokio::test]
async fn only_a_plain_session_is_replaced_when_it_is_lost() {
    let (pool, database) = fresh();
    for (sql, is_plain) in [
        ("SELECT 1", true),
        ("SET ROLE pg_monitor", false),
        ("BEGIN", false),
        ("SELECT pg_advisory_lock(1)", false),
    ] {
        scope(async {
            pool.batch_execute(sql).await.unwrap();
            database.psql(&format!("SELECT pg_terminate_backend({}, 60000)", backend(&pool).await));
            assert_eq!(
                pool.batch_execute("SELECT 1").await.unwrap_err().kind(),
                ErrorKind::OutcomeUnknown
            );
            let next = pool
                .transaction(|| pool.batch_execute("SELECT 1"))
                .await
                .map_err(|error| error.kind());
            assert_eq!(
                next,
                if is_plain { Ok(()) } else { Err(ErrorKind::SessionLost) },
                "after {sql}"
            );
            assert!(pool.release().unwrap());
            pool.batch_execute("SELECT 1").await.unwrap();
        })
        .await;
    }
}

#[tokio::test]
async fn a_detached_connection_keeps_its_session_while_the_pool_goes_on() {
    let (pool, _database) = fresh();
    let detached = pool.conn().await.unwrap().detach().await.unwrap();
    detached.batch_execute("SELECT pg_advisory_lock(7)").await.unwrap();
    let is_free = pool.query_one("SELECT pg_try_advisory_xact_lock(7)", &[]).await.unwrap();
    assert!(!is_free.get::<_, bool>(0));
}

#[test]
fn a_pool_outlives_the_runtime_that_opened_its_sockets() {
    let database = server_tests::postgres::database();
    let pool = builder(&database.url()).build().unwrap();
    for _ in 0..3 {
        assert_eq!(tokio::runtime::Runtime::new().unwrap().block_on(text(&pool, "1")), "1");
    }
    assert_eq!(pool.block_on(text(&pool, "2")), "2");
}
