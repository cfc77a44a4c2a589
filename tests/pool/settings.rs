//! Settings that are wrong, huge or tiny.

use crate::support::*;
use futures::future::join_all;

type Setter = fn(Builder<Fake>, Duration) -> Builder<Fake>;

/// Each duration's name, its setter, and whether it may be zero.
const DURATIONS: [(&str, Setter, bool); 15] = [
    ("checkout_timeout", Builder::checkout_timeout, true),
    ("connect_timeout", Builder::connect_timeout, false),
    ("lock_timeout", Builder::lock_timeout, true),
    ("statement_timeout", Builder::statement_timeout, false),
    ("ping_timeout", Builder::ping_timeout, false),
    ("cleanup_timeout", Builder::cleanup_timeout, false),
    ("max_lifetime", Builder::max_lifetime, false),
    ("idle_timeout", Builder::idle_timeout, false),
    ("ping_after", Builder::ping_after, true),
    ("keepalive", Builder::keepalive, false),
    ("guard_grace", Builder::guard_grace, true),
    ("unused_timeout", Builder::unused_timeout, false),
    ("report_wait_after", Builder::report_wait_after, true),
    ("report_hold_after", Builder::report_hold_after, true),
    ("max_hold", Builder::max_hold, false),
];

/// Passes through every deadline that a setting feeds.
async fn exercise(db: &Db) {
    db.ready().await.unwrap();
    let branches = || scope(join_all([db.slow_query(millis(300)), db.query()]));
    assert!(join_all([branches(), branches()]).await.iter().flatten().all(Result::is_ok));
    assert!(tokio::time::timeout(millis(5), db.slow_query(secs(1))).await.is_err());
    sleep(secs(2)).await;
    let conn = scope(async { db.conn().await }).await.unwrap();
    let held = db.conn().await.unwrap();
    std::mem::forget(held.lock().await.unwrap());
    drop((conn, held));
    sleep(secs(2)).await;
    assert_eq!(db.status().leaks, 2);
}

#[test]
fn a_bad_size_fails_the_build_by_name() {
    assert_says(&assert_fails(builder(0).build(), ErrorKind::Config), &["max_size"]);
    for (max_size, min_idle) in [(2, 3), (2, usize::MAX), (usize::MAX, usize::MAX)] {
        let result = builder(max_size).min_idle(min_idle).build();
        assert_says(&assert_fails(result, ErrorKind::Config), &["min_idle"]);
    }
}

#[test]
fn a_bad_size_fails_a_resize_and_changes_nothing() {
    let db = builder(4).min_idle(2).build().unwrap();
    assert_says(&assert_fails(db.resize(0), ErrorKind::Config), &["max_size"]);
    assert_says(&assert_fails(db.resize(1), ErrorKind::Config), &["min_idle"]);
    assert_eq!(db.status().max_size, 4);
}

#[tokio::test(start_paused = true)]
async fn a_zero_duration_works_or_fails_the_build_by_name() {
    for (name, set, may_be_zero) in DURATIONS {
        let built = set(builder(1), Duration::ZERO).build();
        if !may_be_zero {
            assert_says(&assert_fails(built, ErrorKind::Config), &[name]);
        } else if name != "checkout_timeout" {
            exercise(&built.unwrap()).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn any_duration_may_be_huge() {
    for huge in [Duration::MAX, secs(u64::MAX / 2), secs(500 * 365 * 86_400)] {
        for (_, set, _) in DURATIONS {
            exercise(&set(builder(1), huge).build().unwrap()).await;
        }
        let all = DURATIONS.iter().fold(builder(1), |builder, (_, set, _)| set(builder, huge));
        let db = all.build().unwrap();
        db.driver().script().idle_limit = Some(huge);
        exercise(&db).await;
    }
}

#[tokio::test(start_paused = true)]
async fn sizes_may_be_huge() {
    let db = builder(usize::MAX).max_waiters(usize::MAX).build().unwrap();
    exercise(&db).await;
    let db = builder(1).max_waiters(usize::MAX).build().unwrap();
    exercise(&db).await;
    db.resize(usize::MAX).unwrap();
    assert!(join_all([db.conn(), db.conn()]).await.iter().all(Result::is_ok));
}

#[tokio::test(start_paused = true)]
async fn a_zero_checkout_timeout_takes_what_is_idle_and_never_waits() {
    let db = builder(1).checkout_timeout(Duration::ZERO).build().unwrap();
    db.driver().script().connect_takes = millis(10);
    assert_fails(db.conn().await, ErrorKind::Unreachable);
    sleep(millis(20)).await;
    let (_held, started) = (db.conn().await.unwrap(), Instant::now());
    assert_fails(db.conn().await, ErrorKind::Busy);
    assert_eq!(started.elapsed(), Duration::ZERO);
}

#[tokio::test(start_paused = true)]
async fn a_lifetime_shorter_than_a_connect_still_serves() {
    let db = builder(1).max_lifetime(Duration::from_nanos(1)).build().unwrap();
    db.driver().script().connect_takes = millis(10);
    assert_eq!(db.slow_query(secs(1)).await.unwrap(), 0);
    assert_eq!(db.slow_query(secs(1)).await.unwrap(), 1);
}
