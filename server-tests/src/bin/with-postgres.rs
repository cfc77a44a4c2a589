//! Runs a command while one PostgreSQL server is up for all of its tests to share.

use std::env;
use std::process::{Command, ExitCode};

use server_tests::postgres::{PostgresServer, SHARED_SERVER_VARIABLE};

fn main() -> ExitCode {
    let mut arguments = env::args_os().skip(1);
    let Some(program) = arguments.next() else {
        eprintln!("usage: with-postgres <program> [arguments]");
        return ExitCode::FAILURE;
    };
    let server = PostgresServer::start();
    let status = Command::new(&program)
        .args(arguments)
        .env(SHARED_SERVER_VARIABLE, server.url())
        .status()
        .unwrap_or_else(|error| panic!("cannot run {program:?}: {error}"));
    let code = status.code().and_then(|code| u8::try_from(code).ok());
    code.map_or(ExitCode::FAILURE, ExitCode::from)
}
