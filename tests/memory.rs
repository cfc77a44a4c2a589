//! What the pool allocates. A target of its own, because counting replaces the global allocator.

use allocation_counter::measure;
use scopepool::{Driver, Pool, scope};
use std::convert::Infallible;
use std::task::{Context, Waker};
use tokio::runtime::{Builder, Runtime};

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

#[test]
fn a_warm_scoped_cycle_allocates_nothing() {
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
    const WAITERS: usize = 100_000;
    let (runtime, pool) = (runtime(), Pool::builder(Free).max_size(1).build().unwrap());
    let _held = runtime.block_on(pool.conn()).unwrap();
    let mut waiters: Vec<_> = (0..WAITERS).map(|_| Box::pin(scope(pool.conn()))).collect();
    let queued = measure(|| {
        let (_runtime, mut cx) = (runtime.enter(), Context::from_waker(Waker::noop()));
        assert!(waiters.iter_mut().all(|waiter| waiter.as_mut().poll(&mut cx).is_pending()));
    });
    assert_eq!(pool.status().waiting, WAITERS);
    assert!(queued.bytes_current <= 128 * WAITERS as i64, "{queued:?}");

    drop(waiters);
    let second = async { tokio::time::sleep(std::time::Duration::from_secs(1)).await };
    let freed = measure(|| runtime.block_on(second));
    assert!(queued.bytes_current + freed.bytes_current < 10_000, "{freed:?}");
}

#[test]
fn finished_tasks_are_forgotten() {
    let runtime = runtime();
    let spawns = async {
        for _ in 0..50_000 {
            scopepool::spawn(async {}).await.unwrap();
        }
    };
    let kept = measure(|| runtime.block_on(spawns));
    assert!(kept.bytes_max < 500_000, "{kept:?}");
}
