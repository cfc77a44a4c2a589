//! The rule as a test: code that is right on a plain pool gets the same results here, or is refused.
//!
//! Each seed makes a program, which runs step by step through the pool and through bare connections.
//! `DIFFERENTIAL_SEEDS=0..10000` sets the range. A single number runs that seed and prints its trace.

mod bare;
mod client;
mod compare;
mod generate;
mod program;
mod shrink;
mod stage;
mod tally;
mod topics;

use client::Client;
use stage::{Path, Stage};
use std::ops::Range;
use tally::Tally;

const QUICK_BATCH: Range<u64> = 0..20;
const MOST_FAILURES_SHOWN: usize = 5;

macro_rules! on_each_path {
    ($($module:ident $driver:ident),*) => {$(
        mod $module {
            use super::{Path, every_seed_agrees};
            use scopepool::$module::$driver;

            #[tokio::test]
            async fn agrees_with_bare_connections() {
                every_seed_agrees::<$driver>(Path::Direct).await;
            }

            #[tokio::test]
            async fn agrees_behind_a_pooler_that_the_url_does_not_mention() {
                every_seed_agrees::<$driver>(Path::Pooler).await;
            }
        }
    )*};
}

on_each_path!(postgres Postgres, sqlx Sqlx, diesel Diesel);

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("DIFFERENTIAL_SEEDS") else { return QUICK_BATCH };
    let parse = |seed: &str| seed.parse::<u64>().expect("DIFFERENTIAL_SEEDS is like 7 or 0..1000");
    match text.split_once("..") {
        Some((first, end)) => parse(first)..parse(end),
        None => parse(&text)..parse(&text) + 1,
    }
}

async fn every_seed_agrees<D: Client>(path: Path) {
    let seeds = seeds();
    assert!(!seeds.is_empty(), "DIFFERENTIAL_SEEDS is an empty range");
    let count = seeds.end - seeds.start;
    let stage = Stage::new(path).await;
    let (mut tally, mut failures) = (Tally::default(), 0);
    for seed in seeds {
        let program = generate::program(seed, path);
        let outcome = compare::run::<D>(&stage, &program).await;
        if count == 1 {
            println!("{program}\n{}\n", outcome.trace.join("\n"));
        }
        tally.add(outcome.tally);
        if let Some(difference) = outcome.difference {
            let (program, difference) = shrink::shrink::<D>(&stage, program, difference).await;
            println!("DIFFERENTIAL_SEEDS={seed} differs. Shrunk:\n{program}{difference}\n");
            failures += 1;
            assert!(failures < MOST_FAILURES_SHOWN, "{failures} seeds differ, up to {seed}");
        }
    }
    println!("{tally}");
    assert_eq!(failures, 0, "some seeds differ");
    if count >= QUICK_BATCH.end {
        tally.assert_that_enough_was_compared(path);
    }
}
