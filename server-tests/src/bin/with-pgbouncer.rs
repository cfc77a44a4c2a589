//! Runs a command with `DATABASE_URL` leading through PgBouncer in transaction mode, which it does not mention.

use std::env;
use std::process::{Command, ExitCode};

use server_tests::pgbouncer::PgBouncer;
use server_tests::postgres::PostgresServer;

const BACKENDS: usize = 3;

fn main() -> ExitCode {
    let mut arguments = env::args_os().skip(1);
    let Some(program) = arguments.next() else {
        eprintln!("usage: with-pgbouncer <program> [arguments]");
        return ExitCode::FAILURE;
    };
    let server = PostgresServer::start();
    let bouncer = PgBouncer::start(&server, BACKENDS);
    let status = Command::new(&program)
        .args(arguments)
        .env("DATABASE_URL", bouncer.url())
        .status()
        .unwrap_or_else(|error| panic!("cannot run {program:?}: {error}"));
    if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
