//! Runs a command with `DATABASE_URL` and `REPLICA_URLS` set to a throwaway primary and two standbys.

use std::env;
use std::process::{Command, ExitCode};

use server_tests::postgres::PostgresServer;

fn main() -> ExitCode {
    let mut arguments = env::args_os().skip(1);
    let Some(program) = arguments.next() else {
        eprintln!("usage: with-replicas <program> [arguments]");
        return ExitCode::FAILURE;
    };
    let primary = PostgresServer::start();
    let standbys = [(); 2].map(|()| primary.start_replica());
    let status = Command::new(&program)
        .args(arguments)
        .env("DATABASE_URL", primary.url())
        .env("REPLICA_URLS", standbys.each_ref().map(PostgresServer::url).join(" "))
        .status()
        .unwrap_or_else(|error| panic!("cannot run {program:?}: {error}"));
    if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
