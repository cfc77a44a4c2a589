//! Urgent work, and the connections that are kept for it.

use crate::support::*;
use futures::future::join_all;
use futures::{FutureExt, StreamExt, stream};
use scopepool::{Session, elastic, isolated, lend, urgent};

fn reserving(max_size: usize, reserve: usize) -> Db {
    builder(max_size).reserve(reserve).checkout_timeout(secs(60)).build().unwrap()
}

async fn crowd(db: &Db, count: usize) {
    (0..count).for_each(|_| drop(tokio::spawn(db.slow_query(millis(10)))));
    settle().await;
}

#[tokio::test(start_paused = true)]
async fn behind_a_thousand_waiters_urgent_work_gets_the_reserve_at_once() {
    let db = reserving(4, 1);
    crowd(&db, 1003).await;
    assert_eq!((db.status().size, db.status().waiting), (3, 1000));
    for _ in 0..20 {
        let started = Instant::now();
        urgent(db.query()).await.unwrap();
        assert_eq!(started.elapsed(), Duration::ZERO);
        sleep(millis(7)).await;
        assert_eq!(db.status().in_use, 3);
    }
}

#[tokio::test(start_paused = true)]
async fn with_no_reserve_urgent_work_gets_the_next_hand_off() {
    let db = reserving(1, 0);
    crowd(&db, 1001).await;
    let _held = urgent(db.conn()).await.unwrap();
    assert_eq!(db.status().waiting, 1000);
}

#[tokio::test(start_paused = true)]
async fn urgent_work_keeps_its_own_order_and_so_does_the_rest() {
    let (db, order) = (reserving(2, 1), Log::default());
    let held = (db.conn().await.unwrap(), urgent(db.conn()).await.unwrap());
    let mut tasks = Vec::new();
    for number in 0..8 {
        let (db, order) = (db.clone(), order.clone());
        let work = async move { db.conn().await.map(|_conn| order.push(number)).unwrap() };
        tasks.push(if number % 2 == 1 { tokio::spawn(urgent(work)) } else { tokio::spawn(work) });
        settle().await;
    }
    drop(held.0);
    join_all(tasks).await;
    assert_eq!(order.take(), [1, 3, 5, 7, 0, 2, 4, 6]);
}

#[tokio::test(start_paused = true)]
async fn ordinary_work_has_its_whole_share_whatever_urgent_work_holds_of_the_reserve() {
    let db = builder(4).reserve(2).build().unwrap();
    let _first = urgent(db.conn()).await.unwrap();
    let _ordinary = (db.conn().await.unwrap(), db.conn().await.unwrap());
    let error = assert_fails(db.conn().await, ErrorKind::Busy);
    assert_says(&error, &["a reserve of 1 for urgent work"]);
    let _second = urgent(db.conn()).await.unwrap();
    assert_fails(urgent(db.conn()).await, ErrorKind::Busy);
}

#[tokio::test(start_paused = true)]
async fn a_reset_that_hangs_does_not_cost_the_reserve() {
    let db = reserving(2, 1);
    db.driver().script().never_answers = Some(Call::Reset);
    db.query().await.unwrap();
    let waiter = tokio::spawn(db.slow_query(secs(1)));
    settle().await;
    let started = Instant::now();
    let _held = urgent(db.conn()).await.unwrap();
    assert_eq!(started.elapsed(), Duration::ZERO);
    waiter.await.unwrap().unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_full_queue_does_not_refuse_urgent_work() {
    let db = builder(1).max_waiters(1).build().unwrap();
    crowd(&db, 2).await;
    assert_fails(db.query().await, ErrorKind::QueueFull);
    let (first, second) = urgent(async { tokio::join!(db.query(), db.query()) }).await;
    assert_eq!([&first, &second].map(Result::is_ok).iter().filter(|it| **it).count(), 1);
    assert_fails(first.and(second), ErrorKind::QueueFull);
}

#[tokio::test(start_paused = true)]
async fn an_ordinary_waiter_times_out_on_time_behind_a_later_urgent_one() {
    let db = pool_of(1);
    let _held = db.conn().await.unwrap();
    let (started, ordinary) = (Instant::now(), tokio::spawn(db.query()));
    sleep(secs(3)).await;
    let _urgent = tokio::spawn(urgent(db.query()));
    assert_fails(ordinary.await.unwrap(), ErrorKind::Busy);
    assert_eq!(started.elapsed(), secs(5));
}

#[tokio::test(start_paused = true)]
async fn it_nests_with_every_wrapper_and_goes_along_only_with_lend() {
    let db = builder(2).reserve(1).build().unwrap();
    let _held = db.conn().await.unwrap();
    urgent(scope(db.query())).await.unwrap();
    scope(urgent(db.query())).await.unwrap();
    urgent(elastic(isolated(db.transaction(|| db.query())))).await.unwrap();
    urgent(db.with_session(Session::new(), db.query())).await.unwrap();
    db.with_session(Session::new(), urgent(db.query())).await.unwrap();
    urgent(stream::once(db.query())).next().await.unwrap().unwrap();
    urgent(async {
        tokio::spawn(lend().run(db.query())).await.unwrap().unwrap();
        assert_fails(tokio::spawn(db.query()).await.unwrap(), ErrorKind::Busy);
    })
    .await;
    assert_fails(db.query().await, ErrorKind::Busy);
}

#[tokio::test(start_paused = true)]
async fn an_urgent_branch_takes_its_scopes_wait_to_the_front() {
    let db = reserving(2, 1);
    crowd(&db, 100).await;
    let started = Instant::now();
    let later = settle().then(|()| urgent(db.query()));
    let (first, second) = scope(async { tokio::join!(db.query(), later) }).await;
    assert_eq!(first.unwrap(), second.unwrap());
    assert_eq!(started.elapsed(), millis(1));
}

#[tokio::test(start_paused = true)]
async fn urgent_branches_that_nobody_polls_hold_nothing_up() {
    let db = reserving(2, 1);
    let _held = db.conn().await.unwrap();
    let _ordinary = tokio::spawn(db.query());
    let started = Instant::now();
    urgent(async {
        let mut answers = stream::iter(0..6).map(|_| db.slow_query(millis(1))).buffered(3);
        while let Some(answer) = answers.next().await {
            answer.and(db.query().await).unwrap();
        }
    })
    .await;
    assert!(started.elapsed() < millis(50), "{:?}", started.elapsed());
    assert_eq!(db.status().waiting, 1);
}

#[test]
fn a_reserve_of_the_whole_pool_is_refused_by_name() {
    for reserve in [3, 4, usize::MAX] {
        let error = assert_fails(builder(3).reserve(reserve).build(), ErrorKind::Config);
        assert_says(&error, &["reserve", "max_size"]);
    }
    assert_says(&assert_fails(reserving(3, 2).resize(2), ErrorKind::Config), &["reserve (2)"]);
}
