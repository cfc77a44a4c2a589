//! A very long queue, half of it cancelled in random order.

use crate::peers::{Scopepool, Subject};
use crate::table::percentile;
use crate::two_workers;
use std::task::{Context, Waker};
use std::time::Instant;

pub fn run() {
    println!("\n### Waiters, half cancelled in random order\n");
    println!(
        "| Waiters | Enqueue, ns each | Cancel, ns each | Serve, ns each | Pool memory, bytes each |\n|--:|--:|--:|--:|--:|"
    );
    for count in [100_000, 1_000_000] {
        let rounds = [(); 3].map(|()| round(count));
        let [enqueue, cancel, serve, bytes] =
            [0, 1, 2, 3].map(|column| percentile(&mut rounds.map(|round| round[column]), 0.5));
        println!("| {count} | {enqueue:.0} | {cancel:.0} | {serve:.0} | {bytes:.0} |");
    }
}

fn round(count: usize) -> [f64; 4] {
    let (runtime, pool) = (two_workers(), Scopepool::with_size(1));
    let holder = runtime.block_on(pool.conn()).unwrap();
    let _context = runtime.enter();
    let mut cx = Context::from_waker(Waker::noop());
    // Made first: the futures are the callers' memory, not the pool's.
    let mut waiters: Vec<_> = (0..count).map(|_| Some(Box::pin(pool.conn()))).collect();
    let mut order: Vec<_> = (0..count).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut order);
    let each = |start: Instant, count: usize| start.elapsed().as_nanos() as f64 / count as f64;

    let start = Instant::now();
    let memory = allocation_counter::measure(|| {
        waiters
            .iter_mut()
            .flatten()
            .for_each(|waiter| assert!(waiter.as_mut().poll(&mut cx).is_pending()));
    });
    let enqueue = each(start, count);

    let start = Instant::now();
    order[..count / 2].iter().for_each(|&index| waiters[index] = None);
    let cancel = each(start, count / 2);

    let start = Instant::now();
    drop(holder);
    waiters
        .iter_mut()
        .flatten()
        .for_each(|waiter| assert!(waiter.as_mut().poll(&mut cx).is_ready()));
    [enqueue, cancel, each(start, count / 2), memory.bytes_current as f64 / count as f64]
}
