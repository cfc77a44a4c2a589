//! PgBouncer, in transaction or session mode.

use std::net::TcpStream;

use crate::port::{Port, loopback};
use crate::postgres::{PostgresServer, USER, VERIFIER, url_at};
use crate::process::{Process, Signal};
use crate::server_dir::ServerDir;

pub struct PgBouncer {
    _process: Process,
    port: Port,
    dir: ServerDir,
}

impl PgBouncer {
    /// Lends at most `backends` connections of `server`, in rotation, so that a client which
    /// counts on keeping its session is soon found out.
    pub fn start(server: &PostgresServer, backends: usize) -> Self {
        Self::start_with(
            server,
            &format!("pool_mode = transaction\ndefault_pool_size = {backends}"),
        )
    }

    /// `settings` are lines of pgbouncer.ini. Without a `pool_mode`, it pools sessions. It knows
    /// the databases `postgres` and `shop`.
    pub fn start_with(server: &PostgresServer, settings: &str) -> Self {
        let (dir, port) = (ServerDir::new("pgbouncer"), Port::reserve());
        let (listen_port, server_port) = (port.number(), server.port());
        dir.write("users", &format!("\"{USER}\" \"{VERIFIER}\"\n"));
        let settings = format!(
            "[databases]\n\
             postgres = host=127.0.0.1 port={server_port}\n\
             shop = host=127.0.0.1 port={server_port}\n\
             [pgbouncer]\n\
             listen_addr = 127.0.0.1\n\
             listen_port = {listen_port}\n\
             unix_socket_dir =\n\
             auth_type = scram-sha-256\n\
             auth_file = users\n\
             admin_users = {USER}\n\
             server_round_robin = 1\n\
             max_client_conn = 200\n\
             {settings}\n"
        );
        let mut pgbouncer = dir.command("pgbouncer", "pgbouncer");
        pgbouncer.arg(dir.write("pgbouncer.ini", &settings));
        let is_ready = || TcpStream::connect(loopback(listen_port)).is_ok();
        Self {
            _process: Process::start(&mut pgbouncer, &dir, Signal::SIGKILL, is_ready),
            port,
            dir,
        }
    }

    pub fn url(&self) -> String {
        url_at(self.port())
    }

    pub fn port(&self) -> u16 {
        self.port.number()
    }

    pub fn log(&self) -> String {
        self.dir.log()
    }
}
