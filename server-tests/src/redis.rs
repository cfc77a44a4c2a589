//! A Redis server that keeps nothing on disk.

use std::net::TcpStream;

use crate::port::{Port, loopback};
use crate::process::{Process, Signal};
use crate::program::{self, run};
use crate::server_dir::ServerDir;

const PACKAGE: &str = "redis-server";

pub struct RedisServer {
    _process: Process,
    port: Port,
    dir: ServerDir,
    /// `user:password@`, or nothing.
    login: String,
}

impl RedisServer {
    pub fn start() -> Self {
        Self::boot("", String::new())
    }

    pub fn start_with_password(password: &str) -> Self {
        let access = format!("requirepass {password}");
        Self::boot(&access, format!("default:{password}@"))
    }

    /// Only `user` can log in.
    pub fn start_with_user(user: &str, password: &str) -> Self {
        let access = format!("user default off\nuser {user} on >{password} ~* &* +@all");
        Self::boot(&access, format!("{user}:{password}@"))
    }

    pub fn url(&self) -> String {
        self.url_via(self.port())
    }

    /// The same URL through a proxy that listens on `port`.
    pub fn url_via(&self, port: u16) -> String {
        format!("redis://{}127.0.0.1:{port}", self.login)
    }

    pub fn port(&self) -> u16 {
        self.port.number()
    }

    pub fn log(&self) -> String {
        self.dir.log()
    }

    /// Runs one command and returns its reply. An error reply panics.
    #[track_caller]
    pub fn cli(&self, command: &[&str]) -> String {
        let mut cli = program::command("redis-cli", PACKAGE);
        run(cli.args(["-e", "-u", &self.url()]).args(command))
    }

    fn boot(access: &str, login: String) -> Self {
        let (dir, port) = (ServerDir::new("redis"), Port::reserve());
        let number = port.number();
        let settings = format!("bind 127.0.0.1\nport {number}\nsave \"\"\n{access}\n");
        let mut redis = dir.command("redis-server", PACKAGE);
        redis.arg(dir.write("redis.conf", &settings));
        let is_ready = || TcpStream::connect(loopback(number)).is_ok();
        Self {
            _process: Process::start(&mut redis, &dir, Signal::SIGKILL, is_ready),
            port,
            dir,
            login,
        }
    }
}
