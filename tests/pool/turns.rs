//! Branches of one scope taking turns on its connection.

use crate::fake::Session;
use crate::support::*;
use futures::future::join_all;
use futures::{StreamExt, poll, stream};
use scopepool::driver::Effect;

#[tokio::test(start_paused = true)]
async fn branches_that_both_ask_first_get_the_one_connection_at_once() {
    let (db, started) = (pool_of(1), Instant::now());
    scope(async {
        let (left, right) = tokio::try_join!(db.conn(), db.conn()).unwrap();
        assert_eq!((left.query().await.unwrap(), right.query().await.unwrap()), (0, 0));
    })
    .await;
    assert_eq!(started.elapsed(), Duration::ZERO);
}

#[tokio::test(start_paused = true)]
async fn a_branch_keeps_the_shared_wait_when_the_first_to_ask_is_dropped() {
    let db = pool_of(1);
    let held = db.conn().await.unwrap();
    scope(async {
        let (mut first, mut second) = (db.query(), db.query());
        assert!(poll!(&mut first).is_pending() && poll!(&mut second).is_pending());
        let _later = tokio::spawn(db.slow_query(secs(60)));
        settle().await;
        assert_eq!(db.status().waiting, 2);
        drop((first, held));
        assert_eq!(second.await.unwrap(), 0);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn branches_run_in_the_order_written_on_a_cold_pool_and_a_warm_one() {
    for connect_takes in [Duration::ZERO, millis(30)] {
        let (db, order) = (pool_of(1), Log::default());
        db.driver().script().connect_takes = connect_takes;
        let branch = async |number: usize| {
            let step = async |session: &mut Session| {
                order.push(number);
                session.work(millis(3)).await
            };
            db.run(step).await.unwrap()
        };
        for round in ["cold", "warm"] {
            scope(async { tokio::join!(branch(0), branch(1), branch(2), branch(3)) }).await;
            assert_eq!(order.take(), [0, 1, 2, 3], "{round}");
            settle().await;
        }
        for count in [5, 50, 300] {
            db.retire_all();
            scope(join_all((0..count).map(&branch))).await;
            assert_eq!(order.take(), (0..count).collect::<Vec<_>>());
        }
    }
}

#[tokio::test(start_paused = true)]
async fn branches_keep_their_order_wherever_the_tasks_budget_runs_out() {
    let (db, order) = (pool_of(1), Log::default());
    db.ready().await.unwrap();
    let branch = async |number: usize| {
        let conn = db.conn().await.unwrap();
        let _guard = conn.lock().await.unwrap();
        order.push(number);
    };
    for spent in 110..140 {
        settle().await;
        for _ in 0..spent {
            tokio::task::coop::consume_budget().await;
        }
        scope(async { tokio::join!(branch(0), branch(1), branch(2), branch(3)) }).await;
        assert_eq!(order.take(), [0, 1, 2, 3], "with {spent} spent");
    }
}

#[tokio::test(start_paused = true)]
async fn a_wait_for_a_lock_times_out_and_names_the_line_that_holds_it() {
    let db = builder(1).lock_timeout(secs(2)).build().unwrap();
    let conn = db.conn().await.unwrap();
    let (guard, holder) = (conn.lock().await.unwrap(), here());
    let started = Instant::now();
    let (result, waiter) = (conn.query().await, here());
    assert_says(&assert_fails(result, ErrorKind::LockTimeout), &[&holder, &waiter, "2s"]);
    assert!((secs(2)..millis(2200)).contains(&started.elapsed()));
    drop(guard);
    assert_eq!(conn.query().await.unwrap(), 0);
}

#[tokio::test(start_paused = true)]
async fn lock_timeout_restarts_at_each_hand_off() {
    let db = builder(1).lock_timeout(secs(2)).build().unwrap();
    let conn = db.conn().await.unwrap();
    let hold = async || conn.lock().await?.work(millis(1500)).await.map_err(anyhow::Error::from);
    assert!(join_all((0..5).map(|_| hold())).await.iter().all(Result::is_ok));
}

#[tokio::test(start_paused = true)]
async fn lock_timeout_does_not_count_a_running_statement() {
    let db = builder(1).lock_timeout(secs(1)).build().unwrap();
    let borrowing = db.run(async |session| session.work(secs(20)).await);
    let ids = scope(async { tokio::try_join!(db.slow_query(secs(20)), borrowing, db.query()) });
    assert_eq!(ids.await.unwrap(), (0, 0, 0));
}

#[tokio::test(start_paused = true)]
async fn buffered_queries_with_another_in_the_loop_all_finish() {
    for (width, takes) in [2, 8].into_iter().flat_map(|w| [0, 3, 8000].map(|t| (w, millis(t)))) {
        let (db, started) = (pool_of(1), Instant::now());
        let finished = scope(async {
            let mut rows = stream::iter(0..20).map(|_| db.slow_query(takes)).buffered(width);
            let mut finished = 0;
            while let Some(row) = rows.next().await {
                assert_eq!(row.unwrap(), db.slow_query(takes).await.unwrap());
                finished += 1;
            }
            finished
        });
        assert_eq!(finished.await, 20);
        assert!(started.elapsed() <= takes * 40 + secs(3), "{:?}", started.elapsed());
    }
}

#[tokio::test(start_paused = true)]
async fn a_borrowing_statement_that_nobody_polls_ends_in_the_lock_error() {
    let db = pool_of(1);
    let conn = db.conn().await.unwrap();
    let (unpolled, site) = (conn.run(async |session| session.work(millis(5)).await), here());
    let mut unpolled = Box::pin(unpolled);
    assert!(poll!(&mut unpolled).is_pending());
    assert_says(&assert_fails(conn.query().await, ErrorKind::LockTimeout), &[&site]);
    assert_eq!(unpolled.await.unwrap(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_statement_fails_at_once_while_a_stream_is_open() {
    let (db, started) = (pool_of(1), Instant::now());
    scope(async {
        let (mut rows, site) = (db.operation(Effect::Plain), here());
        rows.run(async |_| Ok(())).await.unwrap();
        rows.keep_streaming().unwrap();
        assert_says(&assert_fails(db.query().await, ErrorKind::Misuse), &[&site, "stream"]);
        rows.finish(Ok(())).unwrap();
        assert_eq!(db.query().await.unwrap(), 0);
    })
    .await;
    assert_eq!(started.elapsed(), Duration::ZERO);
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_is_dropped_halfway_is_drained_before_the_next_statement() {
    let db = pool_of(1);
    let conn = db.conn().await.unwrap();
    let mut rows = conn.operation(Effect::Plain);
    rows.run(async |_| Ok(())).await.unwrap();
    rows.keep_streaming().unwrap();
    drop(rows);
    assert_eq!(conn.query().await.unwrap(), 0);
    assert_eq!(db.driver().count(Call::Ping), 1);
}

#[tokio::test(start_paused = true)]
async fn a_statement_from_inside_an_operation_fails_at_once() {
    let db = pool_of(1);
    let inner = scope(db.run(async |_| Ok(db.query().await))).await.unwrap();
    assert_says(&assert_fails(inner, ErrorKind::Misuse), &["inside the operation"]);
}

#[tokio::test(start_paused = true)]
async fn a_scope_goes_on_after_its_driver_panics_while_stopping_a_dropped_statement() {
    let db = pool_of(1);
    db.driver().script().panics_in = Some(Call::Cancel);
    scope(async {
        tokio::time::timeout(secs(1), db.slow_query(secs(60))).await.unwrap_err();
        assert_eq!(db.query().await.unwrap(), 1);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn idempotent_sees_a_failure_under_another_of_any_pool() {
    let (db, other) = (pool_of(1), pool_of(1));
    db.query().await.unwrap();
    settle().await;
    db.driver().kill_silently();
    let wrapped = || async { other.idempotent(|| async { db.query().await.or(Err(())) }).await };
    assert_eq!((db.idempotent(wrapped).await, db.status().retries), (Ok(1), 1));
}
