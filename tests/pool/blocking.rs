//! Checking out from threads that may block.

use crate::support::*;
use scopepool::{Scope, lend};
use std::thread;
use tokio::task::{spawn_blocking, yield_now};

/// These tests wait on real threads, and a slow machine must not fail them.
fn patient_pool(max_size: usize) -> Db {
    builder(max_size).checkout_timeout(secs(600)).lock_timeout(secs(600)).build().unwrap()
}

#[test]
fn a_plain_thread_checks_out_with_no_runtime_anywhere() {
    let db = patient_pool(2);
    let mut owner = Scope::new();
    assert_eq!(owner.enter(|| db.block_on(db.slow_query(millis(1)))).unwrap(), 0);
    assert_eq!(db.block_on(db.query()).unwrap(), 1);
    assert_eq!(owner.enter(|| db.block_on(db.query())).unwrap(), 0);
}

#[test]
fn a_plain_thread_times_out() {
    let db = builder(1).checkout_timeout(millis(1)).build().unwrap();
    db.driver().script().never_answers = Some(Call::Connect);
    assert_fails(db.block_on(db.conn()), ErrorKind::Unreachable);
}

#[test]
fn a_plain_thread_closes_the_pool_in_good_order() {
    let db = patient_pool(1);
    db.block_on(db.ready()).unwrap();
    db.block_on(db.close());
    assert_eq!(db.driver().count(Call::Close), 1);
}

#[test]
fn a_blocking_helper_works_inside_a_future_that_is_blocked_on() {
    let db = patient_pool(1);
    let helper = || db.block_on(db.slow_query(millis(1))).unwrap();
    let ids = db.block_on(scope(async { (db.query().await.unwrap(), helper()) }));
    assert_eq!(ids, (0, 0));
}

#[tokio::test]
async fn blocking_code_uses_a_scope_only_if_it_is_lent() {
    let db = patient_pool(2);
    scope(async {
        assert_eq!(db.query().await.unwrap(), 0);
        let (pool, lent) = (db.clone(), lend());
        let both = move || {
            let query = || pool.block_on(pool.query()).unwrap();
            (lent.enter(query), query())
        };
        assert_eq!(spawn_blocking(both.clone()).await.unwrap(), (0, 1));
        let plain = thread::spawn(both);
        // That thread has no runtime, so the pool leaves this one and replaces its idle connection.
        assert_eq!(spawn_blocking(|| plain.join().unwrap()).await.unwrap(), (0, 2));
    })
    .await;
}

#[tokio::test]
async fn threads_and_tasks_wait_in_one_queue() {
    let (db, served) = (patient_pool(1), Log::default());
    let held = db.conn().await.unwrap();
    for number in 0..6 {
        let (pool, handle, served) = (db.clone(), db.clone(), served.clone());
        let work = async move {
            let _conn = pool.conn().await.unwrap();
            served.push(number);
        };
        match number % 3 {
            0 => drop(thread::spawn(move || handle.block_on(work))),
            1 => drop(tokio::spawn(work)),
            _ => drop(spawn_blocking(move || handle.block_on(work))),
        }
        while db.status().waiting <= number {
            yield_now().await;
        }
    }
    drop(held);
    db.conn().await.unwrap();
    assert_eq!(served.take(), [0, 1, 2, 3, 4, 5]);
}
