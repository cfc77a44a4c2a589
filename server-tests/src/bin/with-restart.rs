//! Runs a command with `DATABASE_URL` set to a throwaway PostgreSQL server, which crashes and
//! restarts when the command first prints a cue.

use std::env;
use std::io::{BufRead, BufReader};
use std::process::{Command, ExitCode, Stdio};

use server_tests::postgres::{PostgresServer, Shutdown};

fn main() -> ExitCode {
    let mut arguments = env::args().skip(1);
    let (Some(cue), Some(program)) = (arguments.next(), arguments.next()) else {
        eprintln!("usage: with-restart <cue> <program> [arguments]");
        return ExitCode::FAILURE;
    };
    let mut server = PostgresServer::start();
    let mut child = Command::new(&program)
        .args(arguments)
        .env("DATABASE_URL", server.url())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap_or_else(|error| panic!("cannot run {program:?}: {error}"));

    let mut has_restarted = false;
    let output = BufReader::new(child.stdout.take().expect("the output is piped"));
    for line in output.lines().map_while(Result::ok) {
        println!("{line}");
        if !has_restarted && line.contains(&cue) {
            server.restart(Shutdown::Immediate);
            println!("The server has crashed and restarted");
            has_restarted = true;
        }
    }
    let status = child.wait().expect("the command was started");
    if !has_restarted {
        eprintln!("{program} never printed {cue:?}, so the server was not restarted");
    }
    if status.success() && has_restarted { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
