//! First come, first served.

use crate::support::*;
use futures::future::join_all;
use futures::{FutureExt, poll};
use tokio::task::JoinHandle;

/// Queues a task that logs its name when it is served.
async fn enqueue<T: Send + 'static>(db: &Db, served: &Log<T>, name: T) -> JoinHandle<()> {
    let (db, served) = (db.clone(), served.clone());
    let task = tokio::spawn(scope(async move {
        db.query().await.unwrap();
        served.push(name);
    }));
    settle().await;
    task
}

#[tokio::test(start_paused = true)]
async fn whoever_gives_back_and_asks_again_goes_to_the_back() {
    let (db, served) = (pool_of(1), Log::default());
    let held = db.conn().await.unwrap();
    enqueue(&db, &served, "B").await;
    enqueue(&db, &served, "C").await;
    drop(held);
    assert_eq!(db.status().idle, 0);
    db.conn().await.unwrap();
    served.push("A");
    assert_eq!(served.take(), ["B", "C", "A"]);
}

#[tokio::test(start_paused = true)]
async fn waiters_keep_their_order_when_others_leave() {
    let (db, served) = (pool_of(1), Log::default());
    let held = db.conn().await.unwrap();
    let mut tasks = Vec::new();
    for number in 0..100 {
        tasks.push(enqueue(&db, &served, number).await);
    }
    tasks.iter().step_by(3).for_each(JoinHandle::abort);
    settle().await;
    assert_eq!(db.status().waiting, 66);
    drop(held);
    join_all(tasks).await;
    assert_eq!(served.take(), (0..100).filter(|number| number % 3 != 0).collect::<Vec<_>>());
}

#[tokio::test(start_paused = true)]
async fn the_second_waiter_is_served_whenever_the_first_is_dropped() {
    for moment in ["before its grant", "during its grant", "after its grant"] {
        let (db, served) = (pool_of(1), Log::default());
        let held = db.conn().await.unwrap();
        let mut first = Box::pin(scope(async {
            db.conn().await.unwrap();
            std::future::pending::<()>().await
        }));
        assert!(poll!(&mut first).is_pending());
        enqueue(&db, &served, moment).await;
        if moment == "before its grant" {
            drop((first, held));
        } else {
            drop(held);
            assert!(moment == "during its grant" || poll!(&mut first).is_pending());
            drop(first);
        }
        settle().await;
        assert_eq!(served.take(), [moment]);
    }
}

#[tokio::test(start_paused = true)]
async fn waiters_get_fresh_connections_in_order_when_each_comes_back_broken() {
    let (db, served) = (pool_of(2), Log::default());
    let held = (db.conn().await.unwrap(), db.conn().await.unwrap());
    let mut tasks = Vec::new();
    for number in 0..6 {
        let (db, served) = (db.clone(), served.clone());
        tasks.push(tokio::spawn(scope(async move {
            served.push((number, db.query().await.unwrap()));
            let lost = db.run(async |_| Err::<(), _>(Failure::Lost)).await;
            assert_fails(lost, ErrorKind::OutcomeUnknown);
        })));
        settle().await;
    }
    db.driver().hang_up();
    drop(held);
    join_all(tasks).await.into_iter().for_each(Result::unwrap);
    assert_eq!(served.take(), [(0, 2), (1, 3), (2, 4), (3, 5), (4, 6), (5, 7)]);
}

#[tokio::test(start_paused = true)]
async fn a_waiter_whose_connection_proves_dead_keeps_its_place() {
    let (db, served) = (pool_of(1), Log::default());
    let held = db.conn().await.unwrap();
    let tasks = [enqueue(&db, &served, "B").await, enqueue(&db, &served, "C").await];
    drop(held);
    db.driver().hang_up();
    join_all(tasks).await;
    assert_eq!(served.take(), ["B", "C"]);
}

#[tokio::test(start_paused = true)]
async fn a_connect_outlives_the_callers_that_gave_up_on_it() {
    let db = builder(1).checkout_timeout(millis(50)).build().unwrap();
    db.driver().script().connect_takes = millis(200);
    for _ in 0..3 {
        assert_fails(db.conn().await, ErrorKind::Unreachable);
    }
    sleep(millis(20)).await;
    assert_eq!(db.query().await.unwrap(), 0);
    assert_eq!(db.driver().count(Call::Connect), 1);
}

#[tokio::test(start_paused = true)]
async fn a_returned_connection_serves_a_waiter_whose_connect_is_slow() {
    let db = pool_of(2);
    let held = db.conn().await.unwrap();
    db.driver().script().connect_takes = secs(3);
    let waiter = tokio::spawn(db.query());
    settle().await;
    drop(held);
    assert_eq!(waiter.await.unwrap().unwrap(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_place_comes_back_when_a_ping_reset_or_close_hangs_or_panics() {
    for (call, panics) in
        [Call::Ping, Call::Reset, Call::Close].into_iter().flat_map(|c| [(c, false), (c, true)])
    {
        let db = builder(1).checkout_timeout(secs(6)).build().unwrap();
        let conn = db.conn().await.unwrap();
        conn.query().await.unwrap();
        if panics {
            db.driver().script().panics_in = Some(call);
        } else {
            db.driver().script().never_answers = Some(call);
        }
        drop(conn);
        match call {
            Call::Ping => sleep(secs(2)).await,
            Call::Close => db.retire_all(),
            _ => {}
        }
        assert_eq!(db.query().await.unwrap(), 1, "{call:?}");
        assert_eq!(db.driver().open_connections(), 1, "{call:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_place_comes_back_when_a_connect_hangs_or_panics() {
    let db = builder(1).connect_timeout(secs(1)).build().unwrap();
    db.driver().script().never_answers = Some(Call::Connect);
    assert_says(&assert_fails(db.conn().await, ErrorKind::Unreachable), &["connect_timeout"]);
    db.driver().script().panics_in = Some(Call::Connect);
    assert_says(&assert_fails(db.conn().await, ErrorKind::Unreachable), &["panicked"]);
    *db.driver().script() = Default::default();
    assert_eq!(db.query().await.unwrap(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_closing_connection_counts_toward_max_size() {
    let db = pool_of(1);
    db.ready().await.unwrap();
    db.driver().script().never_answers = Some(Call::Close);
    db.retire_all();
    let _waiter = tokio::spawn(db.query());
    sleep(secs(4)).await;
    assert_eq!((db.status().closing, db.driver().count(Call::Connect)), (1, 1));
}

#[tokio::test(start_paused = true)]
async fn the_cap_on_waiters_refuses_at_once_until_one_leaves() {
    let (db, served) = (builder(1).max_waiters(2).build().unwrap(), Log::default());
    let _held = db.conn().await.unwrap();
    let first = enqueue(&db, &served, ()).await;
    enqueue(&db, &served, ()).await;
    let error = assert_fails(db.conn().now_or_never().unwrap(), ErrorKind::QueueFull);
    assert_says(&error, &["max_waiters is 2"]);
    assert_eq!(db.status().refusals, 1);
    assert!(error.is_unavailable());
    first.abort();
    settle().await;
    assert!(db.conn().now_or_never().is_none());
}

#[tokio::test(start_paused = true)]
async fn a_cap_of_zero_still_lets_a_cold_pool_connect() {
    let db = builder(2).max_waiters(0).build().unwrap();
    let results = join_all([db.conn(), db.conn(), db.conn()]).await;
    let kinds: Vec<_> = results.into_iter().map(|r| r.err().map(|error| error.kind())).collect();
    assert_eq!(kinds, [None, None, Some(ErrorKind::QueueFull)]);
}

#[tokio::test(start_paused = true)]
async fn checkouts_that_are_always_ready_let_other_tasks_run() {
    let db = pool_of(1);
    db.ready().await.unwrap();
    let other = tokio::spawn(async {});
    for _ in 0..1000 {
        db.conn().await.unwrap();
    }
    assert!(other.is_finished());
}
