//! What the pool allocates. A target of its own, because counting replaces the global allocator.

use allocation_counter::measure;
use futures::future::join_all;
use scopepool::{Driver, Pool, scope};
use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Waker};
use std::time::Duration;
use tokio::runtime::{Builder, Runtime};
use tokio::time::sleep;

struct Free;

impl Driver for Free {
    type Connection = u64;
    type Error = Infallible;

    async fn connect(&self) -> Result<u64, Infallible> {
        Ok(0)
    }
}

/// One thread, since allocations are counted for each.
fn runtime() -> Runtime {
    Builder::new_current_thread().enable_time().start_paused(true).build().unwrap()
}

/// All threads share the lists of tasks and pools, so one test could pay for another's entries.
fn alone() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

#[test]
fn a_warm_scoped_cycle_allocates_nothing() {
    let _alone = alone();
    let (runtime, pool) = (runtime(), Pool::builder(Free).build().unwrap());
    let cycles = async |count| {
        for _ in 0..count {
            scope(async {
                let conn = pool.conn().await.unwrap();
                *conn.lock().await.unwrap() += 1;
                scope(pool.conn()).await.unwrap();
            })
            .await;
        }
    };
    runtime.block_on(cycles(1000));
    // Each `block_on` allocates tokio's list of the tasks that have yielded.
    let tokios_own = measure(|| runtime.block_on(tokio::task::yield_now())).count_total;
    assert_eq!(measure(|| runtime.block_on(cycles(10_000))).count_total, tokios_own);
    let uses = runtime.block_on(async { *pool.conn().await.unwrap().lock().await.unwrap() });
    assert_eq!(uses, 11_000);
}

#[test]
fn a_waiter_costs_at_most_128_bytes_which_come_back_after_the_burst() {
    let _alone = alone();
    const WAITERS: usize = 100_000;
    let (runtime, pool) = (runtime(), Pool::builder(Free).max_size(1).build().unwrap());
    let _held = runtime.block_on(pool.conn()).unwrap();
    let mut waiters: Vec<_> =
        (0..WAITERS).map(|_| Box::pin(scopepool::Scope::new().run(pool.conn()))).collect();
    let queued = measure(|| {
        let (_runtime, mut cx) = (runtime.enter(), Context::from_waker(Waker::noop()));
        assert!(waiters.iter_mut().all(|waiter| waiter.as_mut().poll(&mut cx).is_pending()));
    });
    assert_eq!(pool.status().waiting, WAITERS);
    assert!(queued.bytes_current <= 128 * WAITERS as i64, "{queued:?}");

    drop(waiters);
    let second = async { sleep(Duration::from_secs(1)).await };
    let freed = measure(|| runtime.block_on(second));
    assert!(queued.bytes_current + freed.bytes_current < 10_000, "{freed:?}");
}

#[test]
fn a_wait_in_a_fast_queue_adds_no_allocation_to_an_unscoped_checkout() {
    let _alone = alone();
    let (runtime, pool) = (runtime(), Pool::builder(Free).max_size(1).build().unwrap());
    let take_turns = async |pool: Pool<Free>| {
        for _ in 0..5000 {
            let _held = pool.conn().await.unwrap();
            tokio::task::yield_now().await;
        }
    };
    let crowd =
        || runtime.block_on(join_all([0, 1].map(|_| runtime.spawn(take_turns(pool.clone())))));
    crowd();
    let used = measure(|| assert!(crowd().iter().all(Result::is_ok)));
    // Each checkout allocates its handle.
    assert!(used.count_total < 10_100, "{used:?} for 10,000 waits");
}

#[test]
fn finished_tasks_are_forgotten() {
    let _alone = alone();
    let runtime = runtime();
    let spawns = async {
        for _ in 0..50_000 {
            scopepool::spawn(async {}).await.unwrap();
        }
    };
    let kept = measure(|| runtime.block_on(spawns));
    assert!(kept.bytes_max < 500_000, "{kept:?}");
}

#[test]
fn a_burst_of_tasks_is_freed_with_no_more_spawns() {
    let _alone = alone();
    let (runtime, alive) = (runtime(), Arc::new(()));
    let burst = async {
        for _ in 0..50_000 {
            let (in_future, in_output) = (alive.clone(), alive.clone());
            // All are spawned before any runs, so no spawn sees a finished task.
            drop(scopepool::spawn(async move {
                let _kept = (in_future, [0u8; 1000]);
                sleep(Duration::from_secs(1)).await;
                in_output
            }));
        }
        sleep(Duration::from_secs(2)).await;
    };
    let kept = measure(|| runtime.block_on(burst));
    assert_eq!(Arc::strong_count(&alive), 1);
    // The run queue keeps its capacity, which is 8 bytes for each task.
    assert!(kept.bytes_max > 50_000_000 && kept.bytes_current < 1_000_000, "{kept:?}");
}

#[test]
fn a_timeout_allocates_no_more_among_many_saturated_pools() {
    let _alone = alone();
    let allocations_each = |count: u64| {
        let pools = || (0..count).map(|_| Pool::builder(Free).max_size(1).build().unwrap());
        let (runtime, pairs) = (runtime(), Vec::from_iter(pools().zip(pools())));
        let _held = runtime.block_on(join_all(pairs.iter().map(|(_, wanted)| wanted.conn())));
        let waits = pairs.iter().map(|(own, wanted)| {
            scope(async {
                own.conn().await.unwrap();
                wanted.conn().await.unwrap_err();
            })
        });
        measure(|| drop(runtime.block_on(join_all(waits)))).count_total / count
    };
    let (few, many) = (allocations_each(10), allocations_each(100));
    assert!(many <= 2 * few, "{few} among 20 pools, and {many} among 200");
}
