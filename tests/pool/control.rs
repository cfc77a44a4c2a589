//! What an operator can ask of a pool.

use crate::support::*;
use futures::future::join_all;
use futures::{FutureExt, poll};

#[tokio::test(start_paused = true)]
async fn ready_opens_min_idle_connections_or_one() {
    for (min_idle, opened) in [(0, 1), (3, 3)] {
        let db = builder(3).min_idle(min_idle).build().unwrap();
        db.driver().script().connect_takes = millis(10);
        db.ready().await.unwrap();
        assert_eq!(db.status().idle, opened);
    }
}

#[tokio::test(start_paused = true)]
async fn ready_reports_a_wrong_password_at_once_and_works_once_it_is_mended() {
    let (db, started) = (pool_of(2), Instant::now());
    db.driver().script().connect_fails = Some(Failure::WrongPassword);
    assert_says(&assert_fails(db.ready().await, ErrorKind::Rejected), &["WrongPassword"]);
    assert_eq!(started.elapsed(), Duration::ZERO);
    db.driver().script().connect_fails = None;
    db.ready().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn ready_fails_when_min_idle_cannot_be_reached_or_the_pool_closes() {
    let db = builder(2).min_idle(2).build().unwrap();
    db.ready().await.unwrap();
    db.driver().script().connect_fails = Some(Failure::Refused);
    db.conn().await.unwrap().detach().await.unwrap();
    assert_says(&assert_fails(db.ready().await, ErrorKind::Unreachable), &["min_idle", "Refused"]);
    let (interrupted, ()) = tokio::join!(db.ready(), async { db.close().await });
    assert_fails(interrupted, ErrorKind::Closed);
    assert_fails(db.ready().await, ErrorKind::Closed);
}

#[tokio::test(start_paused = true)]
async fn growing_serves_waiters_and_shrinking_waits_for_owners() {
    let db = pool_of(1);
    let first = db.conn().await.unwrap();
    let (second, third, ()) = tokio::join!(db.conn(), db.conn(), async { db.resize(3).unwrap() });
    drop(third.unwrap());
    db.resize(1).unwrap();
    settle().await;
    assert_eq!((db.status().size, first.query().await.unwrap()), (2, 0));
    drop(first);
    assert_fails(db.conn().await, ErrorKind::Busy);
    drop(second.unwrap());
    assert_eq!((db.query().await.unwrap(), db.driver().open_connections()), (1, 1));
}

#[tokio::test(start_paused = true)]
async fn retire_all_replaces_idle_connections_now_and_lent_ones_later() {
    let db = pool_of(2);
    let held = db.conn().await.unwrap();
    db.conn().await.unwrap();
    db.retire_all();
    assert_eq!((db.query().await.unwrap(), held.query().await.unwrap()), (2, 0));
    drop(held);
    settle().await;
    assert_eq!(db.driver().count(Call::Close), 2);
}

#[tokio::test(start_paused = true)]
async fn a_pause_drains_the_pool_and_resume_serves_its_waiters_in_order() {
    let db = builder(2).min_idle(1).build().unwrap();
    let held = db.conn().await.unwrap();
    let mut paused = Box::pin(db.pause());
    assert_fails(db.conn().await, ErrorKind::Paused);
    assert!(poll!(&mut paused).is_pending());
    drop(held);
    paused.await;
    let waiters = [tokio::spawn(db.query()), tokio::spawn(db.query())];
    sleep(secs(1)).await;
    assert_eq!((db.driver().open_connections(), db.status().waiting), (0, 2));
    db.resume();
    let ids: Vec<_> = join_all(waiters).await.into_iter().map(|id| id.unwrap().unwrap()).collect();
    assert_eq!(ids, [2, 3]);
}

#[tokio::test(start_paused = true)]
async fn a_detached_connection_leaves_the_pool_for_good() {
    let db = pool_of(1);
    scope(async {
        let conn = db.conn().await.unwrap();
        let mut listener = conn.clone().detach().await.unwrap();
        assert_says(&assert_fails(conn.query().await, ErrorKind::Revoked), &["detached"]);
        assert_eq!(db.query().await.unwrap(), 1);
        db.close().await;
        assert_eq!(listener.work(millis(1)).await, Ok(0));
    })
    .await;
    assert_eq!(db.status().leaks, 0);
}

#[tokio::test(start_paused = true)]
async fn close_fails_waiters_at_once_and_returns_after_the_last_connection() {
    let db = pool_of(1);
    let held = db.conn().await.unwrap();
    let waiter = tokio::spawn(db.query());
    settle().await;
    let (started, mut closed) = (Instant::now(), Box::pin(db.close()));
    assert_fails(waiter.await.unwrap(), ErrorKind::Closed);
    assert_fails(db.conn().now_or_never().unwrap(), ErrorKind::Closed);
    assert_eq!(started.elapsed(), Duration::ZERO);
    held.slow_query(secs(10)).await.unwrap();
    assert!(poll!(&mut closed).is_pending());
    drop(held);
    closed.await;
    assert_eq!((db.driver().count(Call::Close), db.driver().open_connections()), (1, 0));
    assert!(db.status().closed && db.close().now_or_never().is_some());
}

#[tokio::test(start_paused = true)]
async fn close_does_not_wait_for_a_connect_or_an_unclaimed_grant() {
    let db = pool_of(2);
    let held = db.conn().await.unwrap();
    db.driver().script().never_answers = Some(Call::Connect);
    let mut granted = Box::pin(db.conn());
    assert!(poll!(&mut granted).is_pending());
    settle().await;
    drop(held);
    let started = Instant::now();
    db.close().await;
    assert_eq!(started.elapsed(), Duration::ZERO);
    assert_fails(granted.await, ErrorKind::Closed);
}

#[tokio::test(start_paused = true)]
async fn status_counts_each_state() {
    let db = builder(3).max_lifetime(None).build().unwrap();
    let (held, used) = (db.conn().await.unwrap(), db.conn().await.unwrap());
    used.query().await.unwrap();
    db.driver().script().never_answers = Some(Call::Reset);
    db.driver().script().connect_takes = secs(1);
    drop(used);
    let _waiter = tokio::spawn(db.query());
    settle().await;
    let status = db.status();
    assert_eq!((status.size, status.in_use, status.resetting, status.connecting), (3, 1, 1, 1));
    assert_eq!(
        status.to_string(),
        "1 of 3 connections in use, 1 waiting, 1 connecting, 1 being reset"
    );
    drop(held);
}

#[tokio::test(start_paused = true)]
async fn ready_opens_no_spare_connection_and_needs_no_time_for_a_checkout() {
    for limit in [Duration::ZERO, secs(5)] {
        let db = builder(9).min_idle(3).checkout_timeout(limit).build().unwrap();
        db.driver().script().connect_takes = millis(10);
        db.ready().await.unwrap();
        sleep(secs(1)).await;
        assert_eq!(db.driver().count(Call::Connect), 3);
    }
}
