//! Instructions for each cycle, counted by callgrind on one thread, so that noise plays no part.

use crate::cycles::{ALONE, CROWD, Load, STATEMENT, contender, one_thread};
use crate::peers::{Asyncband, Bb8, Deadpool, Floor, Mobc, Scopepool, Subject};
use crate::{every_pool, group};
use std::process::Command;

const LOADS: [Load; 3] = [ALONE, CROWD, STATEMENT];
const CYCLES: usize = 32_000;
const GROUP: &str = "group";

pub fn run() -> Result<(), String> {
    let names = every_pool!(name());
    println!("\n### Instructions for each cycle\n\n| | {} |", names.join(" | "));
    println!("|---|{}", "--:|".repeat(names.len()));
    for (index, load) in LOADS.iter().enumerate() {
        print!("| {} |", load.title);
        for name in &names {
            print!(" {} |", each(name, index, CYCLES)?);
        }
        println!();
    }
    println!("\n| Pools in a group, all in use | Instructions for each checkout |\n|--:|--:|");
    for pools in [100, 10_000] {
        // Ten times as many, since setting the pools up does not cost the same in each run.
        println!("| {pools} | {} |", each(GROUP, pools, 10 * CYCLES)?);
    }
    Ok(())
}

/// What runs under callgrind: a pool's name, the index of a load, and a number of cycles. A
/// group's load is its number of pools.
pub fn run_counted(arguments: &[String]) -> Option<()> {
    let [wanted, load, cycles] = arguments else { return None };
    let (load, cycles): (usize, usize) = (load.parse().ok()?, cycles.parse().ok()?);
    if wanted == GROUP {
        group::run_counted(load, cycles);
        return Some(());
    }
    let load = *LOADS.get(load)?;
    let load = Load { cycles_each: cycles / load.tasks, ..load };
    let runtime = one_thread();
    let mut contenders = every_pool!(contender(&runtime, load));
    contenders.iter_mut().find(|(name, _)| name == wanted)?.1();
    Some(())
}

fn name<S: Subject>() -> &'static str {
    S::NAME
}

/// The difference of two runs leaves out the start and the end of the program.
fn each(pool: &str, load: usize, cycles: usize) -> Result<usize, String> {
    Ok(count(pool, load, 2 * cycles)?.saturating_sub(count(pool, load, cycles)?) / cycles)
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
