//! A seeded simulation: the real pool, on paused time, over a faulty driver and a model of a server.
//!
//! `SIMULATION_SEEDS=0..100000` sets the range. A single number runs that seed and prints its trace.

mod actions;
mod actor;
mod chance;
mod deferred;
mod driver;
mod journal;
mod network;
mod regressions;
mod replicas;
mod run;
mod server;
mod settings;
mod statements;
mod transactions;
mod verdict;
mod world;

use std::ops::Range;

const MOST_FAILURES_SHOWN: usize = 10;

fn seeds(quick_batch: Range<u64>) -> Range<u64> {
    let Ok(text) = std::env::var("SIMULATION_SEEDS") else { return quick_batch };
    let parse = |seed: &str| seed.parse::<u64>().expect("SIMULATION_SEEDS is like 7 or 0..1000");
    match text.split_once("..") {
        Some((first, end)) => parse(first)..parse(end),
        None => parse(&text)..parse(&text) + 1,
    }
}

#[test]
fn every_seed_keeps_the_invariants() {
    try_seeds(run::simulate, "every_seed", 0..500);
}

#[test]
fn replicas_keep_their_promises() {
    try_seeds(replicas::simulate, "replicas", 0..200);
}

fn try_seeds(simulate: fn(u64, bool) -> Result<(), String>, test: &str, quick_batch: Range<u64>) {
    let seeds = seeds(quick_batch);
    assert!(!seeds.is_empty(), "SIMULATION_SEEDS is an empty range");
    let is_traced = seeds.end - seeds.start == 1;
    let failures: Vec<_> = seeds
        .filter_map(|seed| {
            let violation = simulate(seed, is_traced).err()?;
            Some(format!(
                "seed {seed}: {violation}\n  rerun: SIMULATION_SEEDS={seed} cargo test --test simulation {test}"
            ))
        })
        .take(MOST_FAILURES_SHOWN)
        .collect();
    assert!(failures.is_empty(), "\n{}", failures.join("\n"));
}
