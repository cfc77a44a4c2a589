//! A checkout in a group of many pools.

use crate::cycles::one_thread;
use crate::peers::{Deadpool, Nothing, Subject};
use crate::table::{Contender, Report};
use crate::two_workers;
use scopepool::{Pool, PoolGroup, scope};
use std::collections::HashMap;
use std::time::Instant;
use tokio::runtime::Runtime;
use tokio::task::unconstrained;

const CHECKOUTS: usize = 200_000;

/// Finds a key's pool in a group, and checks out.
fn in_a_group(pools: usize) -> impl AsyncFn(usize) {
    let group = PoolGroup::new(pools, |_: &usize| Ok(Pool::builder(Nothing).max_size(1))).unwrap();
    async move |key| scope(async { drop(group.pool(&key).unwrap().conn().await.unwrap()) }).await
}

/// Pools that share nothing, to show what the processor's caches alone make of a large number.
fn in_a_map(pools: usize) -> impl AsyncFn(usize) {
    let map: HashMap<_, _> = (0..pools).map(|key| (key, Deadpool::with_size(1))).collect();
    async move |key| drop(map[&key].get().await.unwrap())
}

async fn in_turn(checkout: &impl AsyncFn(usize), pools: usize, checkouts: usize) {
    for number in 0..checkouts {
        checkout(number % pools).await;
    }
}

/// Every pool gets a connection, and then one task goes round `used` of them.
fn contender<'a, C: AsyncFn(usize) + 'a>(
    runtime: &'a Runtime,
    name: &'static str,
    make: fn(usize) -> C,
    (used, pools): (usize, usize),
) -> Contender<'a> {
    let checkout = make(pools);
    runtime.block_on(in_turn(&checkout, pools, pools));
    let measure = move || {
        let start = Instant::now();
        runtime.block_on(in_turn(&checkout, used, CHECKOUTS));
        start.elapsed().as_secs_f64() * 1e9 / CHECKOUTS as f64
    };
    (name, Box::new(measure))
}

pub fn run(report: &mut Report) {
    let runtime = &two_workers();
    let (few, some, all) = ((100, 100), (100, 10_000), (10_000, 10_000));
    let contenders = vec![
        contender(runtime, "scopepool, 100 pools", in_a_group, few),
        contender(runtime, "scopepool, 100 in use of 10,000", in_a_group, some),
        contender(runtime, "scopepool, 10,000 in use", in_a_group, all),
        contender(runtime, "deadpool in a map, 100 pools", in_a_map, few),
        contender(runtime, "deadpool in a map, 100 in use of 10,000", in_a_map, some),
        contender(runtime, "deadpool in a map, 10,000 in use", in_a_map, all),
    ];
    report.compare("A checkout in a group", "ns", contenders);
}

/// What runs under callgrind. The keeper gets no turn among the checkouts: it comes by the clock,
/// and so would count for more the slower the program runs.
pub fn run_counted(pools: usize, checkouts: usize) {
    let (runtime, checkout) = (one_thread(), in_a_group(pools));
    runtime.block_on(in_turn(&checkout, pools, pools));
    runtime.block_on(unconstrained(in_turn(&checkout, pools, checkouts)));
}
