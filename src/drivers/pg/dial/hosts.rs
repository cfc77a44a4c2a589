//! The servers that a `Config` names, and the order in which to try them.

use std::net::{IpAddr, SocketAddr};
#[cfg(unix)]
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{fmt, io};

use tokio_postgres::config::{self, Config, LoadBalanceHosts, TargetSessionAttrs};

use super::socket::Address;

const DEFAULT_PORT: u16 = 5432;

/// Which kind of server will do: libpq's `target_session_attrs`.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Wanted {
    Any,
    ReadWrite,
    ReadOnly,
    Primary,
    Standby,
    PreferStandby,
}

impl Wanted {
    pub(super) fn parse(text: String) -> Result<Self, &'static str> {
        match text.to_ascii_lowercase().as_str() {
            "any" => Ok(Self::Any),
            "read-write" => Ok(Self::ReadWrite),
            "read-only" => Ok(Self::ReadOnly),
            "primary" => Ok(Self::Primary),
            "standby" => Ok(Self::Standby),
            "prefer-standby" => Ok(Self::PreferStandby),
            _ => {
                Err("`target_session_attrs` must be any, read-write, read-only, primary, standby \
                      or prefer-standby")
            }
        }
    }

    pub(super) fn of(config: &Config) -> Self {
        match config.get_target_session_attrs() {
            TargetSessionAttrs::ReadWrite => Self::ReadWrite,
            TargetSessionAttrs::ReadOnly => Self::ReadOnly,
            _ => Self::Any,
        }
    }

    /// What a server is, if that will not do. `is_standby` is `None` if the server has not said.
    pub(super) fn objection(
        self,
        is_writable: bool,
        is_standby: Option<bool>,
    ) -> Option<&'static str> {
        match self {
            Self::ReadWrite if !is_writable => Some("read-only"),
            Self::ReadOnly if is_writable => Some("writable"),
            Self::Primary if is_standby != Some(false) => Some("not a primary"),
            Self::Standby | Self::PreferStandby if is_standby != Some(true) => {
                Some("not a standby")
            }
            _ => None,
        }
    }
}

#[derive(Clone)]
pub(super) enum Host {
    Tcp {
        name: String,
        /// `hostaddr`, which leaves the name to serve TLS alone.
        ip: Option<IpAddr>,
        port: u16,
    },
    #[cfg(unix)]
    Unix {
        /// The socket file itself, not its directory.
        path: PathBuf,
        port: u16,
    },
}

impl Host {
    fn new(host: Option<&config::Host>, ip: Option<IpAddr>, port: u16) -> Self {
        let name = match (host, ip) {
            (Some(config::Host::Tcp(name)), _) if !name.is_empty() => name.clone(),
            (_, Some(ip)) => ip.to_string(),
            #[cfg(unix)]
            (Some(config::Host::Unix(directory)), None) => return Self::unix(directory, port),
            (_, None) => return Self::local(port),
        };
        Self::Tcp { name, ip, port }
    }

    #[cfg(unix)]
    fn unix(directory: &Path, port: u16) -> Self {
        Self::Unix { path: directory.join(format!(".s.PGSQL.{port}")), port }
    }

    /// libpq's default is fixed when it is built: Linux distributions choose the
    /// first of these, and PostgreSQL's own build the second.
    #[cfg(unix)]
    fn local(port: u16) -> Self {
        let packaged = Path::new("/var/run/postgresql");
        let directory = if packaged.is_dir() { packaged } else { Path::new("/tmp") };
        Self::unix(directory, port)
    }

    #[cfg(not(unix))]
    fn local(port: u16) -> Self {
        let name = "localhost".to_owned();
        Self::Tcp { name, ip: None, port }
    }

    /// The name that a certificate must bear, or `None` where TLS is never used.
    pub(super) fn tls_name(&self) -> Option<&str> {
        match self {
            Self::Tcp { name, .. } => Some(name),
            #[cfg(unix)]
            Self::Unix { .. } => None,
        }
    }

    /// Its name or its socket's directory, and its port.
    pub(super) fn address(&self) -> (String, u16) {
        match self {
            Self::Tcp { name, port, .. } => (name.clone(), *port),
            #[cfg(unix)]
            Self::Unix { path, port } => {
                (path.parent().unwrap_or(path).display().to_string(), *port)
            }
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp { name, port, .. } if name.contains(':') => write!(f, "[{name}]:{port}"),
            Self::Tcp { name, port, .. } => write!(f, "{name}:{port}"),
            #[cfg(unix)]
            Self::Unix { path, .. } => path.display().fmt(f),
        }
    }
}

/// One host or more, except in a target that refuses to dial.
#[derive(Default)]
pub(super) struct Hosts {
    all: Vec<Host>,
    shuffled: bool,
    /// The index at which the next dial starts.
    first: AtomicUsize,
}

impl Hosts {
    pub(super) fn of(config: &Config) -> Result<Self, String> {
        let (names, ips, ports) = (config.get_hosts(), config.get_hostaddrs(), config.get_ports());
        if !names.is_empty() && !ips.is_empty() && names.len() != ips.len() {
            return Err("`host` and `hostaddr` must list equally many servers".into());
        }
        let count = names.len().max(ips.len()).max(1);
        if ports.len() > 1 && ports.len() != count {
            return Err("`port` must list one port, or one for each host".into());
        }
        if ports.contains(&0) {
            return Err("`port` must be from 1 to 65535".into());
        }
        let host = |index| {
            let port = ports.get(index).or(ports.first()).unwrap_or(&DEFAULT_PORT);
            Host::new(names.get(index), ips.get(index).copied(), *port)
        };
        Ok(Self {
            all: (0..count).map(host).collect(),
            shuffled: config.get_load_balance_hosts() == LoadBalanceHosts::Random,
            first: AtomicUsize::new(0),
        })
    }

    pub(super) fn first_named(&self) -> Option<&Host> {
        self.all.first()
    }

    pub(super) fn are_several(&self) -> bool {
        self.all.len() > 1
    }

    pub(super) fn in_turn(&self) -> Vec<(usize, &Host)> {
        let mut hosts: Vec<_> = self.all.iter().enumerate().collect();
        if self.shuffled {
            fastrand::shuffle(&mut hosts);
        } else {
            hosts.rotate_left(self.first.load(Relaxed));
        }
        hosts
    }

    pub(super) fn worked(&self, index: usize) {
        self.first.store(index, Relaxed);
    }

    /// Moves the start past a failed host, so that dials which are cut short
    /// still get to the end of a long list between them.
    pub(super) fn failed(&self, index: usize) {
        let next = (index + 1) % self.all.len();
        let advance = |first| if first == index { next } else { first };
        self.first.update(Relaxed, Relaxed, advance);
    }

    /// The host's addresses, of which there is at least one, in the order to try.
    pub(super) async fn resolve(&self, host: &Host) -> io::Result<Vec<Address>> {
        let mut addresses: Vec<_> = match host {
            Host::Tcp { ip: Some(ip), port, .. } => vec![Address::Tcp(SocketAddr::new(*ip, *port))],
            Host::Tcp { name, port, .. } => {
                let found = tokio::net::lookup_host((name.as_str(), *port)).await?;
                found.map(Address::Tcp).collect()
            }
            #[cfg(unix)]
            Host::Unix { path, .. } => vec![Address::Unix(path.clone())],
        };
        if addresses.is_empty() {
            return Err(io::Error::other("the name has no address"));
        }
        if self.shuffled {
            fastrand::shuffle(&mut addresses);
        }
        Ok(addresses)
    }
}

impl fmt::Debug for Hosts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = self.all.iter().map(Host::to_string);
        f.debug_list().entries(names).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hosts(text: &str) -> Result<Hosts, String> {
        Hosts::of(&text.parse().unwrap())
    }

    fn order(hosts: &Hosts) -> String {
        let names = hosts.in_turn().into_iter().map(|(_, host)| host.to_string());
        names.collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn hosts_pair_up_with_ports_and_addresses() {
        let cases = [
            ("host=a,::1", "a:5432 [::1]:5432"),
            ("host=a,b port=1", "a:1 b:1"),
            ("host=a,b port=1,2", "a:1 b:2"),
            ("hostaddr=127.0.0.1", "127.0.0.1:5432"),
            ("host=a hostaddr=127.0.0.1", "a:5432"),
            #[cfg(unix)]
            ("host=/run/pg port=1", "/run/pg/.s.PGSQL.1"),
        ];
        for (text, expected) in cases {
            assert_eq!(order(&hosts(text).unwrap()), expected);
        }
    }

    #[cfg(unix)]
    #[test]
    fn no_host_means_the_local_socket() {
        assert!(order(&hosts("port=7").unwrap()).ends_with("/.s.PGSQL.7"));
    }

    #[test]
    fn lists_that_do_not_pair_up_are_refused() {
        assert!(hosts("host=a,b,c port=1,2").unwrap_err().contains("`port`"));
        assert!(hosts("host=a port=0").unwrap_err().contains("`port`"));
        assert!(hosts("host=a,b hostaddr=::1").unwrap_err().contains("`hostaddr`"));
    }

    #[test]
    fn the_host_that_worked_stays_first_until_it_fails() {
        let hosts = hosts("host=a,b,c port=1").unwrap();
        hosts.worked(2);
        hosts.failed(0);
        assert_eq!(order(&hosts), "c:1 a:1 b:1");
        hosts.failed(2);
        assert_eq!(order(&hosts), "a:1 b:1 c:1");
    }

    #[test]
    fn random_balancing_ignores_what_worked() {
        let hosts = hosts("host=a,b port=1 load_balance_hosts=random").unwrap();
        hosts.worked(1);
        fastrand::seed(1);
        assert!((0..64).any(|_| order(&hosts) == "a:1 b:1"));
        assert!((0..64).any(|_| order(&hosts) == "b:1 a:1"));
    }
}
