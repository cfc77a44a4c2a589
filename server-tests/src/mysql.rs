//! A single MySQL or MariaDB node.

use std::fs;
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::Command;

use crate::certificates;
use crate::port::{Port, loopback};
use crate::process::{Process, Signal};
use crate::program::{self, run, try_run};
use crate::server_dir::ServerDir;
use crate::template::Template;

/// Logs in over TCP, and has every privilege.
pub const USER: &str = "tester";
pub const PASSWORD: &str = "scopepool";
pub const DATABASE: &str = "scopepool";

const AUTHORITY_FILE: &str = "authority.pem";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flavor {
    MariaDb,
    MySql,
}

impl Flavor {
    /// MySQL if [`program::PROGRAMS_VARIABLE`] leads to one, and otherwise MariaDB.
    pub fn under_test() -> Self {
        let is_mysql =
            |dir: &PathBuf| dir.join("mysqld").exists() && !dir.join("mariadbd").exists();
        if program::named_dirs().iter().any(is_mysql) { Self::MySql } else { Self::MariaDb }
    }

    pub fn pick<T>(self, for_mariadb: T, for_mysql: T) -> T {
        match self {
            Self::MariaDb => for_mariadb,
            Self::MySql => for_mysql,
        }
    }

    /// An expression that is 1 while the session has a transaction open, and otherwise 0.
    pub fn in_transaction(self) -> &'static str {
        self.pick(
            "@@in_transaction",
            "(SELECT count(*) FROM performance_schema.events_transactions_current \
             WHERE thread_id = PS_CURRENT_THREAD_ID() AND state = 'ACTIVE' AND autocommit = 'NO')",
        )
    }

    fn package(self) -> &'static str {
        self.pick("mariadb-server", "mysql-server")
    }

    fn server(self) -> &'static str {
        self.pick("mariadbd", "mysqld")
    }

    fn template(self) -> Template {
        let (installer, option) = self
            .pick(("mariadb-install-db", "--skip-test-db"), ("mysqld", "--initialize-insecure"));
        Template::of((self.server(), self.package()), (option, self.options()), |dir| {
            run(self.command(installer, dir).arg(option));
            if self == Self::MySql {
                // It holds `server_uuid`, which each copy must make for itself.
                fs::remove_file(dir.join("data/auto.cnf")).expect("the installer made the file");
            }
        })
    }

    fn command(self, program: &str, dir: &ServerDir) -> Command {
        let path = dir.path().display();
        let mut command = dir.command(program, self.package());
        command
            .arg("--no-defaults")
            .arg(format!("--datadir={path}/data"))
            // Servers that share a temporary directory delete each other's files as they start.
            .arg(format!("--tmpdir={path}"))
            .args(self.options());
        command
    }

    fn options(self) -> Vec<&'static str> {
        let common = [
            "--skip-name-resolve",
            "--innodb-flush-log-at-trx-commit=2",
            "--innodb-buffer-pool-size=16M",
        ];
        let own: &[&str] = match self {
            Self::MariaDb => &["--innodb-log-file-size=8M"],
            Self::MySql => &[
                "--innodb-redo-log-capacity=8M",
                "--innodb-flush-method=nosync",
                "--mysqlx=OFF",
                "--skip-log-bin",
                "--innodb-doublewrite=OFF",
                // The usual builds' defaults, which conda-forge's lacks.
                "--character-set-server=utf8mb4",
                "--collation-server=utf8mb4_0900_ai_ci",
            ],
        };
        [&common, own].concat()
    }
}

pub struct MySqlServer {
    process: Option<Process>,
    flavor: Flavor,
    port: Port,
    options: Vec<String>,
    dir: ServerDir,
}

impl MySqlServer {
    /// A server of the flavor that is [under test](Flavor::under_test).
    pub fn start() -> Self {
        Self::start_with(&[])
    }

    /// Passes `options` to the server.
    pub fn start_with(options: &[&str]) -> Self {
        let mut server = Self::without_data(Flavor::under_test());
        server.options.extend(options.iter().map(ToString::to_string));
        server.install_and_start();
        server
    }

    /// Takes TLS as well as plain text. Its certificate is for `localhost` alone.
    pub fn start_with_tls() -> Self {
        Self::start_with_certificate_for(&["localhost"])
    }

    /// With no names, the certificate is like the one that MySQL makes for itself.
    pub fn start_with_certificate_for(names: &[&str]) -> Self {
        let mut server = Self::without_data(Flavor::under_test());
        let certificates =
            certificates::for_names(names).expect("the certificates are well formed");
        server.dir.write(AUTHORITY_FILE, &certificates.authority);
        for (option, pem) in
            [("ssl-cert", certificates.server), ("ssl-key", certificates.server_key)]
        {
            let file = server.dir.write(&format!("{option}.pem"), &pem);
            server.options.push(format!("--{option}={}", file.display()));
        }
        server.install_and_start();
        server
    }

    /// A stopped server whose data is yet to be installed, or copied from a peer.
    pub(crate) fn without_data(flavor: Flavor) -> Self {
        let dir = ServerDir::new("mysql");
        run(dir.command("mkdir", "coreutils").arg("data"));
        Self { process: None, flavor, port: Port::reserve(), options: Vec::new(), dir }
    }

    pub(crate) fn install_and_start(&mut self) {
        let setup = format!(
            "create database {DATABASE};\n\
             create user {USER}@'127.0.0.1' identified by '{PASSWORD}';\n\
             grant all on *.* to {USER}@'127.0.0.1' with grant option;\n"
        );
        let init_file = format!("--init-file={}", self.dir.write("setup.sql", &setup).display());
        self.flavor.template().copy_into(&self.dir);
        self.launch(&[init_file], "select 1");
    }

    /// Shuts down in good order.
    pub fn stop(&mut self) {
        let process = self.process.take().expect("the server is running");
        process.stop(Signal::SIGTERM);
    }

    /// Starts a stopped server, with the same port and data.
    pub fn start_again(&mut self) {
        self.launch(&[], "select 1");
    }

    /// Starts it with more options for this run, and waits until the query `is_ready` selects 1.
    pub(crate) fn launch(&mut self, options: &[String], is_ready: &str) {
        assert!(self.process.is_none(), "the server is already running");
        let mut server = self.flavor.command(self.flavor.server(), &self.dir);
        server.args([
            "--bind-address=127.0.0.1".to_owned(),
            format!("--port={}", self.port()),
            format!("--socket={}", self.dir.join("socket").display()),
        ]);
        server.args(&self.options).args(options);
        // A connect is far cheaper to repeat than a run of the client.
        let is_ready = || {
            TcpStream::connect(loopback(self.port())).is_ok()
                && try_run(&mut self.client(is_ready)).is_ok_and(|answer| answer == "1")
        };
        let process = Process::start(&mut server, &self.dir, Signal::SIGKILL, is_ready);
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

    /// The PEM file of the authority that signed the server's certificate.
    pub fn authority_file(&self) -> PathBuf {
        self.dir.join(AUTHORITY_FILE)
    }

    pub fn data_file(&self, name: &str) -> PathBuf {
        self.dir.join("data").join(name)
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
        let mut client =
            program::command(self.flavor.pick("mariadb", "mysql"), self.flavor.package());
        client
            .args(["--no-defaults", "--batch", "--skip-column-names"])
            .args([
                "--default-character-set=utf8mb4",
                self.flavor.pick("--skip-ssl", "--get-server-public-key"),
            ])
            .args(["--host=127.0.0.1", &format!("--port={}", self.port())])
            .args([format!("--user={USER}"), format!("--password={PASSWORD}")])
            .args(["--database", DATABASE, "--execute", sql]);
        client
    }
}
