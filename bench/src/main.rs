//! Runs scopepool and its peers in turn, and prints Markdown tables.
//!
//! `cargo run --release -p bench [-- [--rounds N] [--chart FILE] [--plot FILE] [PART]...]`

mod chart;
mod cycles;
mod goodput;
mod group;
mod instructions;
mod peers;
mod plot;
mod postgres;
mod recovery;
mod replicas;
mod services;
mod sqlx;
mod table;
mod tpcb;
mod waiters;

use std::process::ExitCode;
use table::Report;
use tokio::runtime::{Builder, Runtime};

const PARTS: [&str; 11] = [
    "cycles",
    "instructions",
    "waiters",
    "postgres",
    "delayed",
    "sqlx",
    "services",
    "replicas",
    "group",
    "goodput",
    "recovery",
];

fn main() -> ExitCode {
    let (mut report, mut chart, mut parts) = (Report::new(11), None, Vec::new());
    let (mut plot, mut curves) = (None, Vec::new());
    let mut arguments = std::env::args().skip(1);
    while let Some(argument) = arguments.next() {
        match argument.as_str() {
            "--rounds" => match arguments.next().and_then(|rounds| rounds.parse().ok()) {
                Some(rounds @ 1..) => report = Report::new(rounds),
                _ => return usage(),
            },
            "--counted" => {
                let ran = instructions::run_counted(&arguments.collect::<Vec<_>>());
                return ran.map_or_else(usage, |()| ExitCode::SUCCESS);
            }
            "--chart" => chart = arguments.next(),
            "--plot" => plot = arguments.next(),
            part if PARTS.contains(&part) => parts.push(argument),
            _ => return usage(),
        }
    }
    for part in PARTS
        .into_iter()
        .filter(|part| parts.is_empty() || parts.iter().any(|wanted| wanted == part))
    {
        match part {
            "cycles" => cycles::run(&mut report),
            "instructions" => {
                if let Err(error) = instructions::run() {
                    eprintln!("{error}");
                    return ExitCode::FAILURE;
                }
            }
            "waiters" => waiters::run(),
            "postgres" => postgres::run(&mut report, false),
            "delayed" => postgres::run(&mut report, true),
            "sqlx" => sqlx::run(&mut report),
            "services" => services::run(&mut report),
            "replicas" => replicas::run(&mut report),
            "group" => group::run(&mut report),
            "goodput" => curves = goodput::run(),
            _ => recovery::run(),
        }
    }
    for (path, picture) in [(chart, chart::draw(&report.rows)), (plot, plot::draw(&curves))] {
        if let Some(path) = path
            && let Err(error) = std::fs::write(&path, picture)
        {
            eprintln!("cannot write {path}: {error}");
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}

fn usage() -> ExitCode {
    eprintln!("usage: bench [--rounds N] [--chart FILE] [--plot FILE] [{}]...", PARTS.join("|"));
    ExitCode::FAILURE
}

fn two_workers() -> Runtime {
    Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap()
}
