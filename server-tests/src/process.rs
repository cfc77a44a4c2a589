//! A running server, which does not outlive its value.

use std::fs::File;
use std::process::{Child, Command};

pub use nix::sys::signal::Signal;
use nix::sys::signal::kill;
use nix::unistd::Pid;

use crate::server_dir::ServerDir;
use crate::wait::eventually;

pub struct Process {
    child: Child,
    quickest_stop: Signal,
}

impl Process {
    /// Starts `command` with its output in `dir`'s log, and waits until `is_ready`.
    ///
    /// Dropping the process sends it `quickest_stop`.
    pub fn start(
        command: &mut Command,
        dir: &ServerDir,
        quickest_stop: Signal,
        mut is_ready: impl FnMut() -> bool,
    ) -> Self {
        let open_log = || {
            let log = File::options().create(true).append(true).open(dir.log_path());
            log.expect("the server's directory is writable")
        };
        let child = (command.stdout(open_log()).stderr(open_log()).spawn())
            .unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
        let mut process = Self { child, quickest_stop };
        let settled = eventually(|| process.has_ended() || is_ready());
        assert!(settled && !process.has_ended(), "{command:?} did not start:\n{}", dir.log());
        process
    }

    /// Sends `signal` and waits for the server to end.
    pub fn stop(mut self, signal: Signal) {
        assert!(self.ends_on(signal), "the server ignored {signal}");
    }

    fn ends_on(&mut self, signal: Signal) -> bool {
        // The id of a child that has been waited for may already be another process's.
        let id = Pid::from_raw(self.child.id().cast_signed());
        self.has_ended() || (kill(id, signal).is_ok() && eventually(|| self.has_ended()))
    }

    fn has_ended(&mut self) -> bool {
        !matches!(self.child.try_wait(), Ok(None))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if !self.ends_on(self.quickest_stop) && !self.ends_on(Signal::SIGKILL) {
            eprintln!("server process {} could not be stopped", self.child.id());
        }
    }
}
