//! The cost of the pool itself.

use crate::peers::{Asyncband, Bb8, Deadpool, Floor, Mobc, Scopepool, Subject};
use crate::table::{Contender, Report, percentile};
use crate::two_workers;
use futures::future::try_join_all;
use std::future::ready;
use std::hint::black_box;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;
use tokio::runtime::{Builder, Runtime};
use tokio::task::coop::unconstrained;
use tokio::task::yield_now;

#[derive(Clone, Copy)]
pub struct Load {
    pub title: &'static str,
    pub tasks: usize,
    pub size: usize,
    pub cycles_each: usize,
    pub work: Work,
}

#[derive(Clone, Copy)]
pub enum Work {
    Cycle,
    CycleWithYield,
    Statement,
}

pub const ALONE: Load =
    Load { title: "Cycle, 1 task", tasks: 1, size: 16, cycles_each: 300_000, work: Work::Cycle };
const PAIR: Load =
    Load { title: "Cycle, 2 tasks on 16 connections", tasks: 2, cycles_each: 100_000, ..ALONE };
pub const CROWD: Load = Load {
    title: "Cycle with a yield, 64 tasks on 8 connections",
    tasks: 64,
    size: 8,
    cycles_each: 2000,
    work: Work::CycleWithYield,
};
const THRONG: Load = Load {
    title: "Cycle with a yield, 10,000 tasks on 8 connections",
    tasks: 10_000,
    cycles_each: 25,
    ..CROWD
};
pub const STATEMENT: Load = Load {
    title: "Statement that yields once, 1 task",
    cycles_each: 50_000,
    work: Work::Statement,
    ..ALONE
};

#[macro_export]
macro_rules! every_pool {
    ($measure:ident($($argument:expr),*)) => {
        vec![
            $measure::<Scopepool>($($argument),*),
            $measure::<Asyncband>($($argument),*),
            $measure::<Deadpool>($($argument),*),
            $measure::<Bb8>($($argument),*),
            $measure::<Mobc>($($argument),*),
            $measure::<Floor>($($argument),*),
        ]
    };
}

pub fn run(report: &mut Report) {
    let runtime = two_workers();
    for load in [ALONE, PAIR, CROWD, THRONG, STATEMENT] {
        report.compare(load.title, "ns per cycle", every_pool!(contender(&runtime, load)));
    }
    let nested: Contender<'_> = (Scopepool::NAME, Box::new(|| nested(&runtime)));
    report.compare(
        "Nested conn() and lock()",
        "ns per call",
        vec![nested, contender::<Floor>(&runtime, ALONE)],
    );

    println!("\n### Fairness, 1,000 tasks on 8 connections\n");
    println!(
        "| Pool | 99th percentile wait, ms | Worst wait, ms | Overtaken, of 64,000 | Allocations in 1,000 lone cycles |\n|---|--:|--:|--:|--:|"
    );
    println!("{}", every_pool!(fairness(&runtime)).join("\n"));
}

pub fn contender<S: Subject>(runtime: &Runtime, load: Load) -> Contender<'_> {
    let pool = runtime.block_on(async { S::with_size(load.size) });
    let measure = move || {
        let task = |pool: S| async move {
            for _ in 0..load.cycles_each {
                match load.work {
                    Work::Cycle => pool.cycle(|| ready(())).await,
                    Work::CycleWithYield => pool.cycle(yield_now).await,
                    Work::Statement => pool.statement().await,
                }
            }
        };
        let start = Instant::now();
        runtime
            .block_on(try_join_all((0..load.tasks).map(|_| runtime.spawn(task(pool.clone())))))
            .unwrap();
        start.elapsed().as_nanos() as f64 / (load.tasks * load.cycles_each) as f64
    };
    (S::NAME, Box::new(measure))
}

fn nested(runtime: &Runtime) -> f64 {
    const CALLS: u32 = 500_000;
    let pool = Scopepool::with_size(1);
    let task = scopepool::scope(async move {
        let _outer = pool.conn().await.unwrap();
        let start = Instant::now();
        for _ in 0..CALLS {
            *black_box(&mut *pool.conn().await.unwrap().lock().await.unwrap()) += 1;
        }
        start.elapsed().as_nanos() as f64 / f64::from(CALLS)
    });
    runtime.block_on(runtime.spawn(task)).unwrap()
}

fn fairness<S: Subject>(runtime: &Runtime) -> String {
    let pool = runtime.block_on(async { S::with_size(8) });
    let task = |pool: S| async move {
        let mut waits = Vec::with_capacity(200);
        for _ in 0..200 {
            let (asked, waits) = (Instant::now(), &mut waits);
            let held = || {
                waits.push(asked.elapsed().as_secs_f64() * 1e3);
                yield_now()
            };
            pool.cycle(held).await;
        }
        waits
    };
    let mut waits = runtime
        .block_on(try_join_all((0..1000).map(|_| runtime.spawn(task(pool.clone())))))
        .unwrap()
        .concat();
    let (high, worst) = (percentile(&mut waits, 0.99), percentile(&mut waits, 1.0));
    format!(
        "| {} | {high:.2} | {worst:.2} | {} | {} |",
        S::NAME,
        overtaken::<S>(),
        allocations::<S>()
    )
}

/// On one thread, where the order of asking and of being served can both be seen exactly.
fn overtaken<S: Subject>() -> u64 {
    let counters: Arc<[AtomicU64; 3]> = Arc::default();
    let task = |pool: S, counters: Arc<[AtomicU64; 3]>| async move {
        let [asked, youngest_served, overtaken] = &*counters;
        for _ in 0..1000 {
            let number = asked.fetch_add(1, Relaxed);
            let held = || {
                overtaken.fetch_add(
                    u64::from(youngest_served.fetch_max(number, Relaxed) > number),
                    Relaxed,
                );
                yield_now()
            };
            pool.cycle(held).await;
        }
    };
    one_thread().block_on(async {
        let pool = S::with_size(8);
        try_join_all((0..64).map(|_| tokio::spawn(task(pool.clone(), counters.clone()))))
            .await
            .unwrap();
    });
    counters[2].load(Relaxed)
}

fn allocations<S: Subject>() -> u64 {
    let runtime = one_thread();
    let pool = runtime.block_on(async { S::with_size(8) });
    let cycles = || async {
        for _ in 0..1000 {
            pool.cycle(|| ready(())).await;
        }
    };
    runtime.block_on(cycles());
    // Unconstrained, because tokio itself allocates when a task first runs out of budget.
    allocation_counter::measure(|| runtime.block_on(unconstrained(cycles()))).count_total
}

pub fn one_thread() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}
