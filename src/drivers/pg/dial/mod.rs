//! Reaches a PostgreSQL server: from a connection string to a logged-in client.
//!
//! `Config::connect` would be shorter, but it cannot verify certificates by
//! `sslmode`, bound a handshake, or wait for a cancel request to land.

mod cancel;
mod conninfo;
mod environment;
mod error;
mod handshake;
mod hosts;
pub(super) mod libpq;
mod parameters;
mod socket;
mod syntax;
mod tls;

use crate::driver::Server;
use crate::drivers::defaults;
use std::borrow::Cow;
use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;
use tokio_postgres::error::DbError;
use tokio_postgres::{Client, Config};

pub(crate) use self::cancel::CancelRequest;
use self::conninfo::{Hints, Reading};
#[cfg(feature = "sqlx")]
pub(super) use self::conninfo::{Values, escape_option};
pub(crate) use self::error::DialError;
use self::handshake::Route;
pub(super) use self::handshake::alongside;
use self::hosts::{Host, Hosts, Wanted};
use self::libpq::Passfile;
pub(super) use self::socket::stream_hook;
use self::socket::{Address, Stream, StreamHook};
use self::tls::{Tls, TlsParameters};
use super::wire::SharedWire;

/// How long one of several hosts or addresses may take, without a `connect_timeout`.
const DEFAULT_PATIENCE: Duration = Duration::from_secs(3);

/// The half of a connection that does the I/O. The client stalls unless it is polled.
pub(crate) type Connection = tokio_postgres::Connection<Stream, Stream>;

/// Where and how to connect. Clones share their memory of which host works.
#[derive(Clone)]
pub(crate) struct Target {
    config: Arc<Config>,
    hosts: Arc<Hosts>,
    wanted: Wanted,
    tls: Tls,
    passfile: Option<Arc<Passfile>>,
    /// Why no dial can work, if that was found where no error could be returned.
    refusal: Option<String>,
    pub(super) hook: Option<StreamHook>,
    pub(super) hints: Hints,
}

/// Credentials that replace the connection string's.
pub(crate) struct Login {
    pub(crate) user: Option<String>,
    pub(crate) password: String,
}

/// Names and values of a server's parameters.
pub(crate) type Versions = Vec<(&'static str, String)>;

/// A session that is ready for statements.
pub(crate) struct Dialled {
    pub(crate) client: Client,
    pub(crate) connection: Connection,
    pub(crate) cancel: CancelRequest,
    pub(super) wire: SharedWire,
    /// The statements that reset the session.
    pub(crate) reset: Vec<String>,
    /// Those that came with the login.
    pub(crate) notices: Vec<DbError>,
    /// Whether `transaction_read_only` was off.
    pub(crate) writable: bool,
    pub(crate) versions: Versions,
    /// The cancel key is not known to be the backend's own.
    pub(crate) is_proxied: bool,
}

impl Target {
    /// Reads a URL or a `key=value` string, and the certificate files that it names.
    ///
    /// An error never repeats any part of the password.
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        Self::new(conninfo::read(text)?)
    }

    /// A `Config` cannot name a CA, so its TLS encrypts without verifying.
    pub(crate) fn from_config(config: Config) -> Result<Self, String> {
        conninfo::check_names(&config)?;
        let (tls, wanted) = (TlsParameters::of(&config), Wanted::of(&config));
        Self::new(Reading { config, tls, wanted, hints: Hints::default() })
    }

    fn from_values(values: conninfo::Values, is_of_sqlx: bool) -> Result<Self, String> {
        let mut reading = conninfo::interpret(values)?;
        reading.tls.is_of_sqlx = is_of_sqlx;
        Self::new(reading)
    }

    /// For sqlx's options, whose constructor cannot fail. If the values are not valid, each dial says why.
    #[cfg(feature = "sqlx")]
    pub(crate) fn from_values_or_refusing(values: Values) -> Self {
        Self::from_values(values, true).unwrap_or_else(|cause| Self {
            config: Arc::default(),
            hosts: Arc::default(),
            wanted: Wanted::Any,
            tls: Tls::off(),
            passfile: None,
            refusal: Some(cause),
            hook: None,
            hints: Hints::default(),
        })
    }

    fn new(Reading { mut config, tls, wanted, hints }: Reading) -> Result<Self, String> {
        let is_named = config.get_options().is_some_and(|it| it.contains("application_name"));
        if config.get_application_name().is_none() && !is_named {
            config.application_name(defaults::application_name());
        }
        Ok(Self {
            hosts: Arc::new(Hosts::of(&config)?),
            wanted,
            tls: Tls::new(&tls, config.get_ssl_negotiation())?,
            config: Arc::new(config),
            passfile: None,
            refusal: None,
            hook: None,
            hints,
        })
    }

    pub(crate) fn server(&self) -> Server {
        let mut server = Server::new("postgresql");
        server.namespace = self.config.get_dbname().or(self.config.get_user()).map(str::to_owned);
        (server.address, server.port) = self.hosts.first_named().map(|host| host.address()).unzip();
        server
    }

    /// Tries the hosts in turn until one gives a suitable session.
    ///
    /// A lone host without a `connect_timeout` has no deadline but the caller's.
    /// Cancelling closes the socket.
    pub(crate) async fn dial(
        &self,
        login: Option<Login>,
        startup: &[u8],
    ) -> Result<Dialled, DialError> {
        if let Some(cause) = &self.refusal {
            return Err(DialError::Invalid(cause.clone()));
        }
        let config = self.config_for(login);
        let has_no_choice = self.wanted == Wanted::PreferStandby && !self.hosts.are_several();
        let wanted = if has_no_choice { Wanted::Any } else { self.wanted };
        let mut tries =
            VecDeque::from_iter(self.hosts.in_turn().into_iter().map(|it| (it, wanted)));
        let (mut failures, mut look_limit) = (Vec::new(), None);
        while let Some(((index, host), wanted)) = tries.pop_front() {
            let limits = [self.host_limit(), look_limit.filter(|_| wanted != Wanted::Any)];
            let dialling = self.dial_host(host, &config, wanted, startup);
            match in_time(host, limits.into_iter().flatten().min(), dialling).await {
                Ok(dialled) => {
                    self.hosts.worked(index);
                    return Ok(dialled);
                }
                Err(failure) if wanted == Wanted::PreferStandby && failure.has_met_server() => {
                    // Silent standbys must leave time to come back to this one.
                    look_limit.get_or_insert(DEFAULT_PATIENCE / tries.len().max(1) as u32);
                    tries.push_back(((index, host), Wanted::Any));
                }
                Err(failure) => {
                    self.hosts.failed(index);
                    failures.push(failure);
                }
            }
        }
        Err(DialError::from_all(failures))
    }

    /// Logs in at the very address that another session has reached.
    pub(crate) async fn dial_beside(
        &self,
        session: &CancelRequest,
        login: Option<Login>,
    ) -> Result<Dialled, DialError> {
        let mut config = self.config_for(login);
        if let Some(password) = self.password_for(&session.route.host, &config).await {
            config.password(password);
        }
        session.route.clone().establish(&config, Wanted::Any).await
    }

    fn config_for(&self, login: Option<Login>) -> Config {
        let mut config = Config::clone(&self.config);
        if let Some(login) = login {
            config.password(login.password);
            if let Some(user) = login.user {
                config.user(user);
            }
        }
        config
    }

    fn host_limit(&self) -> Option<Duration> {
        let default = self.hosts.are_several().then_some(DEFAULT_PATIENCE);
        self.config.get_connect_timeout().copied().or(default)
    }

    async fn dial_host(
        &self,
        host: &Host,
        config: &Config,
        wanted: Wanted,
        startup: &[u8],
    ) -> Result<Dialled, DialError> {
        let mut config = Cow::Borrowed(config);
        if let Some(password) = self.password_for(host, &config).await {
            config.to_mut().password(password);
        }
        let addresses = match &self.hook {
            Some(hook) => vec![Address::Hook(hook.clone(), host.address())],
            None => self.hosts.resolve(host).await.map_err(|source| {
                let server = host.to_string();
                DialError::Socket { server, source }
            })?,
        };
        // An address that swallows packets must leave time for those after it.
        let count = addresses.len();
        let share = self
            .host_limit()
            .and_then(|limit| limit.checked_div(u32::try_from(count).ok()?))
            .unwrap_or(DEFAULT_PATIENCE);

        let mut failures = Vec::new();
        for address in addresses {
            let more_follow = failures.len() + 1 < count;
            let route = Route {
                host: host.clone(),
                address,
                config: Arc::clone(&self.config),
                tls: self.tls.clone(),
                startup: startup.to_vec(),
                socket_limit: more_follow.then_some(share),
            };
            match Arc::new(route).establish(&config, wanted).await {
                Ok(dialled) => return Ok(dialled),
                // This is the host's answer, even if `::1` was refused before it.
                Err(failure) if failure.is_permanent() => return Err(failure),
                Err(failure) => failures.push(failure),
            }
        }
        Err(DialError::from_all(failures))
    }
}

async fn in_time(
    host: &Host,
    limit: Option<Duration>,
    dialling: impl Future<Output = Result<Dialled, DialError>>,
) -> Result<Dialled, DialError> {
    let Some(limit) = limit else { return dialling.await };
    let timed_out = |_| Err(DialError::TimedOut { server: host.to_string(), limit });
    timeout(limit, dialling).await.unwrap_or_else(timed_out)
}

impl fmt::Debug for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Target")
            .field("hosts", &self.hosts)
            .field("user", &self.config.get_user())
            .field("dbname", &self.config.get_dbname())
            .field("tls", &self.tls)
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn debug_shows_the_server_and_hides_the_password() {
        let target = Target::parse("postgres://ann:hunter2@db:6000/shop").unwrap();
        let shown = format!("{target:?}");
        assert!(shown.contains("db:6000"), "{shown}");
        assert!(!shown.contains("hunter2"), "{shown}");
    }

    #[test]
    fn only_several_hosts_get_a_default_limit() {
        let limit = |text| Target::parse(text).unwrap().host_limit();
        let seven_seconds = Some(Duration::from_secs(7));
        assert_eq!(limit("host=a"), None);
        assert_eq!(limit("host=a,b"), Some(DEFAULT_PATIENCE));
        assert_eq!(limit("host=a connect_timeout=7"), seven_seconds);
        assert_eq!(limit("host=a,b connect_timeout=7"), seven_seconds);
    }

    #[test]
    fn a_config_keeps_its_demand_for_tls() {
        let target = Target::from_config("host=a sslmode=require".parse().unwrap());
        if cfg!(feature = "rustls") {
            assert_eq!(target.unwrap().tls.plan(), (tls::Encryption::Required, None));
        } else {
            assert!(target.unwrap_err().contains("`rustls` feature"));
        }
    }
}
