//! What one waiter, pool or connection costs does not depend on how many there are.

use crate::support::*;
use futures::StreamExt;
use futures::future::{join_all, try_join_all};
use futures::stream::FuturesUnordered;
use scopepool::{Error, lend};
use std::future::poll_fn;
use std::pin::pin;

/// Runs a waiter that must succeed, and returns how often it was polled.
async fn polls_of<T>(waiter: impl Future<Output = Result<T, Error>>) -> usize {
    let (mut waiter, mut polls) = (pin!(waiter), 0);
    let counted = poll_fn(|cx| {
        polls += 1;
        // Fails early, where polling them all to the end would take minutes.
        assert!(polls <= 100, "a waiter is polled over and over");
        waiter.as_mut().poll(cx)
    });
    counted.await.unwrap();
    polls
}

/// Runs 100 waiters in one scope and then 10,000, and compares the most polls that any one took.
async fn assert_polls_are_constant(waiters: impl AsyncFn(&Db, usize) -> Vec<usize>) {
    let most_polls = async |count| {
        let db = builder(1).lock_timeout(secs(60)).build().unwrap();
        let polls = scope(waiters(&db, count)).await;
        assert_eq!(polls.len(), count);
        polls.into_iter().max().unwrap()
    };
    let (few, many) = (most_polls(100).await, most_polls(10_000).await);
    assert!(many <= 2 * few, "{few} polls among 100, and {many} among 10,000");
}

/// A longer line takes longer to serve, so the hold grows too: polls on a timer would show.
fn hold_for(count: usize) -> Duration {
    millis(2 * count as u64)
}

#[tokio::test(start_paused = true)]
async fn joined_statements_are_polled_a_constant_number_of_times() {
    assert_polls_are_constant(async |db, count| {
        join_all((0..count).map(|_| polls_of(db.slow_query(millis(1))))).await
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn unordered_statements_are_polled_a_constant_number_of_times() {
    assert_polls_are_constant(async |db, count| {
        let branches = (0..count).map(|_| polls_of(db.slow_query(millis(1))));
        FuturesUnordered::from_iter(branches).collect().await
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn branches_that_lock_are_polled_a_constant_number_of_times() {
    assert_polls_are_constant(async |db, count| {
        let conn = db.conn().await.unwrap();
        let lock = async || Ok(conn.lock().await?.work(millis(1)).await.unwrap());
        join_all((0..count).map(|_| polls_of(lock()))).await
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn borrowers_are_polled_a_constant_number_of_times() {
    assert_polls_are_constant(async |db, count| {
        let borrower = |_| tokio::spawn(lend().run(polls_of(db.slow_query(millis(1)))));
        try_join_all((0..count).map(borrower)).await.unwrap()
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn waiters_behind_a_long_held_guard_are_polled_a_constant_number_of_times() {
    assert_polls_are_constant(async |db, count| {
        let conn = db.conn().await.unwrap();
        let guard = conn.lock().await.unwrap();
        let holder = async {
            sleep(hold_for(count)).await;
            drop(guard);
        };
        tokio::join!(holder, join_all((0..count).map(|_| polls_of(db.query())))).1
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn waiters_behind_a_long_transaction_are_polled_a_constant_number_of_times() {
    assert_polls_are_constant(async |db, count| {
        let holder = db.transaction(|| async {
            sleep(hold_for(count)).await;
            db.query().await
        });
        let waiters = async {
            settle().await;
            join_all((0..count).map(|_| polls_of(db.query()))).await
        };
        let (committed, polls) = tokio::join!(holder, waiters);
        committed.map(|_| polls).unwrap()
    })
    .await;
}

/// Has the holder of each pool of one wait for the next pool, and the last of them for `last`.
async fn assert_all_time_out_on_time(pools: &[Db], last: &Db) {
    let tasks = pools.iter().zip(pools[1..].iter().chain([last])).map(|(own, wanted)| {
        let (holds, waits) = (own.slow_query(millis(10)), wanted.query());
        tokio::spawn(scope(async {
            holds.await.unwrap();
            let started = Instant::now();
            assert_fails(waits.await, ErrorKind::Busy);
            let waited = started.elapsed();
            // Ending at once would serve the neighbour.
            sleep(secs(1)).await;
            waited
        }))
    });
    for waited in try_join_all(tasks).await.unwrap() {
        assert!((secs(5)..=millis(5100)).contains(&waited), "{waited:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_chain_of_a_thousand_saturated_pools_times_out_on_time() {
    let (pools, last) = (Vec::from_iter((0..1000).map(|_| pool_of(1))), pool_of(1));
    let _held = last.conn().await.unwrap();
    assert_all_time_out_on_time(&pools, &last).await;
}

#[tokio::test(start_paused = true)]
async fn a_ring_of_a_thousand_saturated_pools_times_out_on_time() {
    let pools = Vec::from_iter((0..1000).map(|_| pool_of(1)));
    assert_all_time_out_on_time(&pools, &pools[0]).await;
}

#[tokio::test(start_paused = true)]
async fn ten_thousand_connections_that_are_lost_at_once_all_free_their_places() {
    const SIZE: usize = 10_000;
    let (db, mut held) = (pool_of(SIZE), Vec::new());
    for _ in 0..SIZE {
        held.push(db.conn().await.unwrap());
    }
    db.driver().kill_silently();
    // Half meet the loss in a statement, and the pool must find the rest among the idle.
    held.truncate(SIZE / 2);
    for conn in &held {
        assert_fails(conn.query().await, ErrorKind::OutcomeUnknown);
    }
    settle().await;
    assert_eq!((db.status().size, db.driver().open_connections()), (0, 0));
    assert_eq!(db.driver().count(Call::Ping), SIZE / 2);
    assert_eq!(held[0].query().await.unwrap(), SIZE);
}
