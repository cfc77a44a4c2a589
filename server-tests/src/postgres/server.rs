//! A PostgreSQL server that one test can stop, restart and fail over.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use super::{PACKAGE, USER, VERIFIER, psql, url_at};
use crate::certificates;
use crate::port::Port;
use crate::process::{Process, Signal};
use crate::program::run;
use crate::server_dir::ServerDir;
use crate::template::Template;
use crate::wait::eventually;

const SETTINGS: &str = "
listen_addresses = '127.0.0.1'
max_connections = 200
shared_buffers = 16MB
fsync = off
full_page_writes = off
jit = off
";
const AUTHORITY_FILE: &str = "data/authority.crt";

#[derive(Clone, Copy, Debug)]
pub enum Shutdown {
    /// Ends each session with 57P01, and writes a checkpoint.
    Fast,
    /// As in a crash: the next start recovers from the log.
    Immediate,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tls {
    Offered,
    /// TCP connections without TLS are turned away.
    Required,
}

/// Asks for a SCRAM password over TCP, and for none over its Unix socket.
pub struct PostgresServer {
    process: Option<Process>,
    port: Port,
    dir: ServerDir,
}

impl PostgresServer {
    pub fn start() -> Self {
        Self::boot(new_cluster(None))
    }

    /// Its certificate is for `localhost` and not for `127.0.0.1`, so a test can see a name check
    /// both pass and fail.
    pub fn start_with_tls(tls: Tls) -> Self {
        Self::boot(new_cluster(Some(tls)))
    }

    /// Starts a streaming replica that no commit waits for.
    pub fn start_replica(&self) -> Self {
        // One that is paused or stopped must find the log that it has missed.
        self.set("wal_keep_size", "512MB");
        let dir = ServerDir::new("postgres");
        run(dir
            .command("pg_basebackup", PACKAGE)
            .args(["--pgdata=data", "--dbname", &self.socket_target()])
            .args(["--write-recovery-conf", "--checkpoint=fast", "--no-sync"]));
        Self::boot(dir)
    }

    /// Has a standby stream from another server.
    pub fn follow(&self, primary: &Self) {
        self.set("primary_conninfo", &primary.socket_target());
    }

    /// Starts a streaming replica. From then on, each commit here waits for it.
    pub fn start_standby(&self) -> Self {
        let standby = self.start_replica();
        // `remote_apply` lets a test read on the standby as soon as its commit returns.
        self.psql("alter system set synchronous_commit = remote_apply");
        self.psql("alter system set synchronous_standby_names = '*'");
        self.psql("select pg_reload_conf()");
        let in_sync = "select bool_or(sync_state = 'sync') from pg_stat_replication";
        let caught_up = eventually(|| self.psql(in_sync) == "t");
        assert!(caught_up, "the standby is behind:\n{}", standby.log());
        standby
    }

    /// Runs `ALTER SYSTEM SET`, and waits until new sessions show the value.
    pub fn set(&self, name: &str, value: &str) {
        self.psql(&format!("alter system set {name} = '{value}'"));
        self.psql("select pg_reload_conf()");
        assert!(eventually(|| self.psql(&format!("show {name}")) == value), "{}", self.log());
    }

    /// Replaces a file of the data directory, such as `server.crt`. A restart makes it count.
    pub fn write(&self, name: &str, contents: &str) {
        self.dir.write(&format!("data/{name}"), contents);
    }

    /// Turns a standby into a primary.
    pub fn promote(&self) {
        assert_eq!(self.psql("select pg_promote()"), "t", "{}", self.log());
    }

    pub fn stop(&mut self, shutdown: Shutdown) {
        let process = self.process.take().expect("the server is running");
        process.stop(match shutdown {
            Shutdown::Fast => Signal::SIGINT,
            Shutdown::Immediate => Signal::SIGQUIT,
        });
    }

    /// Starts a stopped server, with the same port and data.
    pub fn start_again(&mut self) {
        assert!(self.process.is_none(), "the server is already running");
        let mut postgres = self.dir.command("postgres", PACKAGE);
        postgres.args(["-D", "data", "-p", &self.port().to_string()]);
        postgres.arg("-k").arg(self.socket_dir());
        // As pg_ctl does, which is far cheaper than to start a client each time.
        let status = || std::fs::read_to_string(self.dir.join("data/postmaster.pid"));
        let is_ready = || status().is_ok_and(|it| it.lines().any(|line| line.trim() == "ready"));
        let process = Process::start(&mut postgres, &self.dir, Signal::SIGQUIT, is_ready);
        self.process = Some(process);
    }

    pub fn restart(&mut self, shutdown: Shutdown) {
        self.stop(shutdown);
        self.start_again();
    }

    /// The superuser's URL for the database `postgres`, with the host `127.0.0.1`.
    pub fn url(&self) -> String {
        url_at(self.port())
    }

    /// The same URL through a proxy that listens on `port`.
    pub fn url_via(&self, port: u16) -> String {
        url_at(port)
    }

    pub fn port(&self) -> u16 {
        self.port.number()
    }

    pub fn socket_dir(&self) -> &Path {
        self.dir.path()
    }

    /// The PEM file of the authority that signed the server's certificate.
    pub fn ca_path(&self) -> PathBuf {
        let path = self.dir.join(AUTHORITY_FILE);
        assert!(path.exists(), "only `start_with_tls` makes an authority");
        path
    }

    pub fn log(&self) -> String {
        self.dir.log()
    }

    /// Runs [`psql`] over the Unix socket, so it works whatever a test did to the password.
    #[track_caller]
    pub fn psql(&self, sql: &str) -> String {
        psql(&self.socket_target(), sql)
    }

    fn socket_target(&self) -> String {
        let (dir, port) = (self.socket_dir().display(), self.port());
        format!("host={dir} port={port} user={USER} dbname=postgres")
    }

    fn boot(dir: ServerDir) -> Self {
        let mut server = Self { process: None, port: Port::reserve(), dir };
        server.start_again();
        server
    }
}

fn new_cluster(tls: Option<Tls>) -> ServerDir {
    let dir = ServerDir::new("postgres");
    template().copy_into(&dir);
    renumber(&dir);

    let ssl = tls.is_some();
    dir.write("data/postgresql.conf", &format!("{SETTINGS}ssl = {ssl}\n"));
    let tcp = match tls {
        Some(Tls::Required) => "hostssl",
        Some(Tls::Offered) | None => "host",
    };
    let access = format!(
        "local all all trust\n\
         local replication all trust\n\
         {tcp} all all 127.0.0.1/32 scram-sha-256\n"
    );
    dir.write("data/pg_hba.conf", &access);
    if ssl {
        let certificates =
            certificates::for_names(&["localhost"]).expect("the certificates are well formed");
        dir.write(AUTHORITY_FILE, &certificates.authority);
        dir.write("data/server.crt", &certificates.server);
        dir.write("data/server.key", &certificates.server_key);
    }
    dir
}

fn template() -> Template {
    let options = ["--auth=scram-sha-256", "--encoding=UTF8", "--locale=C", "--wal-segsize=1"];
    Template::of(("postgres", PACKAGE), (options, USER, VERIFIER), |dir| {
        dir.write("password", VERIFIER);
        run(dir
            .command("initdb", PACKAGE)
            .args(["--pgdata=data", "--username", USER, "--pwfile=password", "--no-sync"])
            .args(options));
    })
}

/// Gives a copy its own system identifier, or it would pass for a standby of every other copy.
fn renumber(dir: &ServerDir) {
    // The identifier comes first in the file. `pg_resetwal` then mends the checksum and the log.
    let control = File::options().write(true).open(dir.join("data/global/pg_control"));
    let identifier = fastrand::i64(1..).to_ne_bytes();
    control.and_then(|mut file| file.write_all(&identifier)).expect("the copy is writable");
    run(dir.command("pg_resetwal", PACKAGE).args(["--force", "data"]));
}
