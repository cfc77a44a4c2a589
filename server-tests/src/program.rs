//! Finding the servers' programs, and running the short-lived ones.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::{env, fs};

/// Names a directory, or several as `PATH` does, whose programs are used in place of the system's.
pub const PROGRAMS_VARIABLE: &str = "SCOPEPOOL_TEST_PROGRAMS";

/// A command for `program`, which the Debian package `package` provides.
///
/// It inherits only `PATH`, so that variables such as `PGHOST` cannot point it at another server.
#[track_caller]
pub fn command(program: &str, package: &str) -> Command {
    let search_path = env::join_paths(search_dirs()).expect("PATH can be put together again");
    let Ok(path) = which::which_in(program, Some(&search_path), "/") else {
        panic!("`{program}` is missing: install `{package}`, or run scripts/test, which does");
    };
    let mut command = Command::new(path);
    command.env_clear().env("PATH", search_path);
    command.stdin(Stdio::null());
    command
}

/// The directories that [`PROGRAMS_VARIABLE`] names.
pub(crate) fn named_dirs() -> Vec<PathBuf> {
    let dirs: Vec<_> = env::var_os(PROGRAMS_VARIABLE).iter().flat_map(env::split_paths).collect();
    // Otherwise a typing error would test the system's servers a second time.
    assert!(dirs.iter().all(|dir| dir.is_dir()), "{PROGRAMS_VARIABLE} names a missing directory");
    dirs
}

/// Debian keeps servers off an ordinary user's `PATH`. The newest PostgreSQL comes first.
fn search_dirs() -> Vec<PathBuf> {
    let versions = fs::read_dir("/usr/lib/postgresql").into_iter().flatten();
    let mut dirs: Vec<_> = (versions.flatten())
        .map(|version| version.path().join("bin"))
        .filter(|bin| bin.join("postgres").exists())
        .collect();
    dirs.sort_by(|a, b| b.cmp(a));
    dirs.splice(..0, named_dirs());
    dirs.extend(env::split_paths(&env::var_os("PATH").unwrap_or_default()));
    dirs.extend(["/usr/sbin", "/usr/local/sbin"].map(PathBuf::from));
    dirs
}

/// Runs `command` to its end and returns what it printed, or else why it failed.
pub fn try_run(command: &mut Command) -> Result<String, String> {
    let output = (command.output()).map_err(|error| format!("cannot run {command:?}: {error}"))?;
    let stdout = String::from_utf8_lossy(&output.stdout);
    if output.status.success() {
        return Ok(stdout.trim_end().to_owned());
    }
    let (status, stderr) = (output.status, String::from_utf8_lossy(&output.stderr));
    Err(format!("{command:?} failed, {status}:\n{stdout}{stderr}"))
}

/// Like [`try_run`], but panics on failure.
#[track_caller]
pub fn run(command: &mut Command) -> String {
    match try_run(command) {
        Ok(printed) => printed,
        Err(failure) => panic!("{failure}"),
    }
}
