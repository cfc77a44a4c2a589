//! What the pool does unasked: filling, ageing, pinging and reconnecting.

use crate::support::*;
use futures::future::join_all;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

#[tokio::test(start_paused = true)]
async fn min_idle_is_kept_from_the_first_use_on() {
    let db = builder(3).min_idle(2).build().unwrap();
    sleep(secs(1)).await;
    assert_eq!(db.status().size, 0);
    let mut held = Vec::new();
    for idle in [2, 1, 0] {
        held.push(db.conn().await.unwrap());
        settle().await;
        assert_eq!((db.status().idle, db.status().size), (idle, 3));
    }
    drop(held);
    sleep(secs(3 * 3600)).await;
    assert_eq!(db.status().idle, 2);
}

#[tokio::test(start_paused = true)]
async fn busy_connections_retire_on_time_spread_over_the_jitter_window() {
    let db = builder(50).max_lifetime(secs(100)).build().unwrap();
    let started = Instant::now();
    let worker = async || {
        while started.elapsed() < secs(120) {
            db.slow_query(millis(900)).await.unwrap();
        }
    };
    join_all((0..50).map(|_| worker())).await;
    let ages: Vec<_> = db.driver().times_of(Call::Close).iter().map(|at| *at - started).collect();
    assert_eq!(ages.len(), 50);
    assert!(ages.iter().all(|age| (secs(90)..=secs(101)).contains(age)), "{ages:?}");
    assert!(ages[0] < secs(95) && ages[49] > secs(95), "{ages:?}");
}

#[tokio::test(start_paused = true)]
async fn a_connection_past_its_lifetime_stays_with_its_owner() {
    let db = builder(1).max_lifetime(secs(1)).build().unwrap();
    let conn = db.conn().await.unwrap();
    sleep(secs(10)).await;
    assert_eq!(conn.query().await.unwrap(), 0);
    drop(conn);
    assert_eq!(db.query().await.unwrap(), 1);
}

#[tokio::test(start_paused = true)]
async fn spare_connections_idle_out_under_light_use() {
    let db = builder(4).idle_timeout(secs(10)).build().unwrap();
    join_all((0..4).map(|_| db.slow_query(millis(1)))).await;
    for second in 1..=12 {
        sleep(secs(1)).await;
        assert!(second > 9 || db.status().size == 4);
        db.query().await.unwrap();
    }
    assert_eq!(db.status().size, 1);
    sleep(secs(11)).await;
    assert_eq!(db.driver().open_connections(), 0);
}

#[tokio::test(start_paused = true)]
async fn keepalive_pings_without_holding_off_the_idle_timeout() {
    let db = builder(1).keepalive(secs(10)).idle_timeout(secs(35)).build().unwrap();
    db.ready().await.unwrap();
    sleep(secs(36)).await;
    assert_eq!((db.driver().count(Call::Ping), db.status().size), (3, 0));
}

#[tokio::test(start_paused = true)]
async fn keepalive_replaces_a_dead_connection() {
    let db = builder(1).min_idle(1).keepalive(secs(10)).build().unwrap();
    db.ready().await.unwrap();
    db.driver().kill_silently();
    sleep(secs(11)).await;
    assert_eq!((db.driver().count(Call::Connect), db.status().idle), (2, 1));
}

#[tokio::test(start_paused = true)]
async fn a_connection_is_pinged_only_after_lying_idle() {
    let db = pool_of(1);
    for _ in 0..20 {
        db.query().await.unwrap();
        sleep(millis(800)).await;
    }
    assert_eq!(db.driver().count(Call::Ping), 0);
    sleep(millis(400)).await;
    db.driver().kill_silently();
    assert_eq!((db.query().await.unwrap(), db.driver().count(Call::Ping)), (1, 1));
}

#[tokio::test(start_paused = true)]
async fn a_connection_known_to_be_closed_is_never_lent() {
    let db = builder(3).min_idle(3).build().unwrap();
    db.ready().await.unwrap();
    db.driver().hang_up();
    assert!(db.query().await.unwrap() >= 3);
}

#[tokio::test(start_paused = true)]
async fn an_idle_connection_is_closed_before_the_server_would() {
    let db = pool_of(1);
    db.driver().script().idle_limit = Some(secs(60));
    db.ready().await.unwrap();
    sleep(secs(30)).await;
    assert_eq!(db.query().await.unwrap(), 0);
    sleep(secs(30)).await;
    assert_eq!(db.status().size, 1);
    sleep(secs(29)).await;
    assert_eq!(db.driver().open_connections(), 0);
}

#[tokio::test(start_paused = true)]
async fn an_outage_is_probed_by_one_connect_at_a_time_and_ends_in_a_prompt_refill() {
    let db = pool_of(10);
    db.driver().script().connect_takes = millis(10);
    db.driver().script().connect_fails = Some(Failure::Refused);
    let callers: Vec<_> = (0..200).map(|_| tokio::spawn(db.slow_query(millis(100)))).collect();
    sleep(millis(20)).await;
    for _ in 0..2000 {
        settle().await;
        assert!(db.status().connecting <= 1);
    }
    let attempts = db.driver().count(Call::Connect);
    assert!((15..35).contains(&attempts), "{attempts}");
    db.driver().script().connect_fails = None;
    sleep(millis(300)).await;
    assert_eq!(db.driver().open_connections(), 10);
    assert!(join_all(callers).await.into_iter().all(|result| result.unwrap().is_ok()));
}

#[tokio::test(start_paused = true)]
async fn nothing_is_dialled_once_nobody_waits() {
    let db = pool_of(10);
    db.driver().script().connect_fails = Some(Failure::Refused);
    assert_fails(db.conn().await, ErrorKind::Unreachable);
    let attempts = db.driver().count(Call::Connect);
    sleep(secs(60)).await;
    assert_eq!(db.driver().count(Call::Connect), attempts);
}

#[test]
fn an_idle_pool_does_not_wake_up() {
    let parks = Arc::new(AtomicUsize::new(0));
    let counter = parks.clone();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .on_thread_park(move || _ = counter.fetch_add(1, Ordering::Relaxed))
        .build()
        .unwrap();
    runtime.block_on(async {
        let db = builder(2).min_idle(1).build().unwrap();
        db.query().await.unwrap();
        sleep(secs(1)).await;
        parks.store(0, Ordering::Relaxed);
        sleep(secs(9 * 60)).await;
        // Tokio's wheel steps down through its levels to reach the test's own timer.
        assert!(parks.load(Ordering::Relaxed) <= 6, "{parks:?}");
    });
}
