//! A single MariaDB node.

use std::process::Command;

use crate::port::Port;
use crate::process::{Process, Signal};
use crate::program::{self, run, try_run};
use crate::server_dir::ServerDir;

/// Logs in over TCP, and has every privilege.
pub const USER: &str = "tester";
pub const PASSWORD: &str = "scopepool";
pub const DATABASE: &str = "scopepool";

const PACKAGE: &str = "mariadb-server";

pub struct MariaDbServer {
    process: Option<Process>,
    port: Port,
    dir: ServerDir,
}

impl MariaDbServer {
    pub fn start() -> Self {
        let dir = ServerDir::new("mariadb");
        let setup = format!(
            "create database if not exists {DATABASE};\n\
             create user if not exists {USER}@'127.0.0.1' identified by '{PASSWORD}';\n\
             grant all on *.* to {USER}@'127.0.0.1' with grant option;\n"
        );
        dir.write("setup.sql", &setup);
        run(server_command(&dir, "mariadb-install-db").arg("--skip-test-db"));
        let mut server = Self { process: None, port: Port::reserve(), dir };
        server.start_again();
        server
    }

    /// Shuts down in good order.
    pub fn stop(&mut self) {
        let process = self.process.take().expect("the server is running");
        process.stop(Signal::SIGTERM);
    }

    /// Starts a stopped server, with the same port and data.
    pub fn start_again(&mut self) {
        assert!(self.process.is_none(), "the server is already running");
        let dir = self.dir.path().display();
        let mut mariadbd = server_command(&self.dir, "mariadbd");
        mariadbd.args([
            "--bind-address=127.0.0.1".to_owned(),
            format!("--port={}", self.port()),
            format!("--socket={dir}/socket"),
            format!("--init-file={dir}/setup.sql"),
        ]);
        let is_ready = || try_run(&mut self.client("select 1")).is_ok();
        let process = Process::start(&mut mariadbd, &self.dir, Signal::SIGKILL, is_ready);
        self.process = Some(process);
    }

    pub fn restart(&mut self) {
        self.stop();
        self.start_again();
    }

    pub fn url(&self) -> String {
        self.url_via(self.port())
    }

    /// The same URL through a proxy that listens on `port`.
    pub fn url_via(&self, port: u16) -> String {
        format!("mysql://{USER}:{PASSWORD}@127.0.0.1:{port}/{DATABASE}")
    }

    pub fn port(&self) -> u16 {
        self.port.number()
    }

    pub fn log(&self) -> String {
        self.dir.log()
    }

    /// Runs `sql`. Rows come back one to a line, with tabs between columns.
    #[track_caller]
    pub fn sql(&self, sql: &str) -> String {
        run(&mut self.client(sql))
    }

    fn client(&self, sql: &str) -> Command {
        let mut client = program::command("mariadb", PACKAGE);
        client
            .args(["--no-defaults", "--batch", "--skip-column-names"])
            .args(["--host=127.0.0.1", &format!("--port={}", self.port())])
            .args([format!("--user={USER}"), format!("--password={PASSWORD}")])
            .args(["--database", DATABASE, "--execute", sql]);
        client
    }
}

fn server_command(dir: &ServerDir, program: &str) -> Command {
    let path = dir.path().display();
    let mut command = dir.command(program, PACKAGE);
    command
        .arg("--no-defaults")
        .arg(format!("--datadir={path}/data"))
        // Servers that share a temporary directory delete each other's files as they start.
        .arg(format!("--tmpdir={path}"))
        .args(["--skip-name-resolve", "--innodb-flush-log-at-trx-commit=2"])
        .args(["--innodb-buffer-pool-size=16M", "--innodb-log-file-size=8M"]);
    command
}
