//! PostgreSQL: a server of a test's own, or just a fresh database.

mod database;
mod server;

use std::process::Command;

pub use database::{Database, SHARED_SERVER_VARIABLE, database};
pub use server::{PostgresServer, Shutdown, Tls};

use crate::program;

/// The superuser of every [`PostgresServer`].
pub const USER: &str = "postgres";
pub const PASSWORD: &str = "scopepool";
/// [`PASSWORD`], hashed once. The usual 4096 rounds take a debug build longer than
/// most tests take.
pub const VERIFIER: &str = "SCRAM-SHA-256$1:c2NvcGVwb29sLXNhbHQ=$\
    xAJAGckY4Rq6Jy7uHia0snbLSs93s96u/H/gLTELshQ=:Xn4Y4FFnW5QNY6b177r1lNGucTNud0piNXsAtMl+JgI=";

const PACKAGE: &str = "postgresql";

/// Runs `sql` over the connection that `target` describes, as a URL or as `key=value` pairs.
///
/// Rows come back one to a line, with `|` between columns.
pub fn try_psql(target: &str, sql: &str) -> Result<String, String> {
    program::try_run(&mut psql_command(target, sql))
}

/// Like [`try_psql`], but panics on failure.
#[track_caller]
pub fn psql(target: &str, sql: &str) -> String {
    program::run(&mut psql_command(target, sql))
}

fn psql_command(target: &str, sql: &str) -> Command {
    let mut psql = program::command("psql", PACKAGE);
    psql.args(["--no-psqlrc", "--no-password", "--quiet"])
        .args(["--no-align", "--tuples-only"])
        .args(["--dbname", target, "--command", sql]);
    psql
}

pub(crate) fn url_at(port: u16) -> String {
    format!("postgres://{USER}:{PASSWORD}@127.0.0.1:{port}/postgres")
}
