//! Instructions for each cycle, counted by callgrind on one thread, so that noise plays no part.

use crate::cycles::{ALONE, CROWD, Load, STATEMENT, contender, one_thread};
use crate::every_pool;
use crate::peers::{Bb8, Deadpool, Fastpool, Floor, Mobc, Scopepool, Subject};
use std::process::Command;

const LOADS: [Load; 3] = [ALONE, CROWD, STATEMENT];
const CYCLES: usize = 32_000;

pub fn run() -> Result<(), String> {
    let names = every_pool!(name());
    println!("\n### Instructions for each cycle\n\n| | {} |", names.join(" | "));
    println!("|---|{}", "--:|".repeat(names.len()));
    for (index, load) in LOADS.iter().enumerate() {
        print!("| {} |", load.title);
        for name in &names {
            // The difference of two runs leaves out the start and the end of the program.
            let extra = count(name, index, 2 * CYCLES)? - count(name, index, CYCLES)?;
            print!(" {} |", extra / CYCLES);
        }
        println!();
    }
    Ok(())
}

/// What runs under callgrind: a pool's name, the index of a load, and a number of cycles.
pub fn run_counted(arguments: &[String]) -> Option<()> {
    let [wanted, load, cycles] = arguments else { return None };
    let load = *LOADS.get(load.parse::<usize>().ok()?)?;
    let load = Load { cycles_each: cycles.parse::<usize>().ok()? / load.tasks, ..load };
    let runtime = one_thread();
    let mut contenders = every_pool!(contender(&runtime, load));
    contenders.iter_mut().find(|(name, _)| name == wanted)?.1();
    Some(())
}

fn name<S: Subject>() -> &'static str {
    S::NAME
}

fn count(pool: &str, load: usize, cycles: usize) -> Result<usize, String> {
    let output = Command::new("valgrind")
        .args(["--tool=callgrind", "--callgrind-out-file=/dev/null"])
        .arg(std::env::current_exe().map_err(|error| error.to_string())?)
        .args(["--counted", pool, &load.to_string(), &cycles.to_string()])
        .output()
        .map_err(|error| format!("cannot run valgrind: {error}"))?;
    let log = String::from_utf8_lossy(&output.stderr);
    let total = log.lines().find_map(|line| line.split_once("Collected :")?.1.trim().parse().ok());
    total.filter(|_| output.status.success()).ok_or_else(|| format!("callgrind failed:\n{log}"))
}
