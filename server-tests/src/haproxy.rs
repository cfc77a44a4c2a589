//! HAProxy, dealing connections out to MySQL or MariaDB nodes in rotation.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;

use crate::port::{Port, loopback};
use crate::process::{Process, Signal};
use crate::server_dir::ServerDir;
use crate::wait::eventually;

const STATS_SOCKET: &str = "stats";

pub struct HaProxy {
    _process: Process,
    port: Port,
    dir: ServerDir,
}

/// What HAProxy knows of one node.
#[derive(Clone, Copy, Debug)]
pub struct Backend {
    /// It gets connections, and has passed its latest check. HAProxy trusts a node until the first.
    pub is_up: bool,
    pub connections: usize,
}

impl HaProxy {
    pub fn start(node_ports: &[u16]) -> Self {
        let (dir, port) = (ServerDir::new("haproxy"), Port::reserve());
        let (stats, address) = (dir.join(STATS_SOCKET), loopback(port.number()));
        // The check names no user, since MySQL 8.4 refuses the way in which HAProxy logs in.
        let mut settings = format!(
            "global\n\
             maxconn 200\n\
             nbthread 1\n\
             stats socket {}\n\
             listen mariadb\n\
             bind {address}\n\
             mode tcp\n\
             balance roundrobin\n\
             option mysql-check\n\
             option redispatch 1\n\
             retries 3\n\
             timeout connect 10s\n\
             timeout check 10s\n\
             timeout client 1h\n\
             timeout server 1h\n\
             default-server check inter 500ms fall 2 rise 2\n",
            stats.display()
        );
        for (index, &port) in node_ports.iter().enumerate() {
            settings += &format!("server node{index} {}\n", loopback(port));
        }
        let mut haproxy = dir.command("haproxy", "haproxy");
        haproxy.args(["-db", "-f"]).arg(dir.write("haproxy.cfg", &settings));
        let is_ready = || read_stats(&dir).is_ok();
        let _process = Process::start(&mut haproxy, &dir, Signal::SIGKILL, is_ready);
        let balancer = Self { _process, port, dir };
        balancer.wait_until_all_are_up();
        balancer
    }

    pub fn port(&self) -> u16 {
        self.port.number()
    }

    /// In the order that they were given.
    pub fn backends(&self) -> Vec<Backend> {
        const CURRENT_SESSIONS: usize = 4;
        const STATUS: usize = 17;
        const CHECK_STATUS: usize = 36;
        let stats = read_stats(&self.dir).expect("HAProxy answers on its socket");
        let backend = |line: &str| {
            let fields: Vec<_> = line.split(',').collect();
            let connections = fields[CURRENT_SESSIONS].parse().expect("it is a count");
            let is_up = fields[STATUS] == "UP" && fields[CHECK_STATUS].ends_with("L7OK");
            Backend { is_up, connections }
        };
        stats.lines().filter(|line| line.starts_with("mariadb,node")).map(backend).collect()
    }

    pub fn wait_until_all_are_up(&self) {
        let are_up = eventually(|| self.backends().iter().all(|backend| backend.is_up));
        assert!(are_up, "a node stays down:\n{}", self.dir.log());
    }
}

fn read_stats(dir: &ServerDir) -> io::Result<String> {
    let (mut socket, mut stats) = (UnixStream::connect(dir.join(STATS_SOCKET))?, String::new());
    socket.write_all(b"show stat\n")?;
    socket.read_to_string(&mut stats)?;
    Ok(stats)
}
