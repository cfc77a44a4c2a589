//! Redis, through [`redis`] 1.8, for what a multiplexed connection cannot share: `WATCH`, `MULTI`
//! and blocking commands.
//!
//! `Conn<Redis>` is a [`ConnectionLike`](::redis::aio::ConnectionLike), so the crate's command
//! traits, pipelines and `transaction_async` work on it.
//!
//! Dropping a blocking command closes its connection, which stops it on the server. On plain TCP that
//! happens within the drop, and on other sockets a few milliseconds later. The owner's next command gets
//! a new connection, unless the owner had left state in the old one. A `WAIT` that would come first on that connection
//! fails, since it covers only its own connection's writes.
//!
//! # What is reset between owners
//!
//! | Reset | Kept |
//! |---|---|
//! | `MULTI`, `WATCH`, `SELECT` and the client's name, each by its own command | The URL's database, protocol and login |
//!
//! The driver never sends `RESET`, and sends nothing after ordinary commands. It reconnects if the
//! server refuses part of the reset, or if the owner changed anything else, as with `AUTH`, `HELLO` or
//! `CLIENT TRACKING`.
//!
//! # Limits
//!
//! - An element that the server has already popped is lost with the reply. Use `BLMOVE` where that matters.
//! - A `READONLY` reply retires the pool's connections, unless it has only ever reached replicas. In a pipeline
//!   that is not atomic, it retires that one connection.
//! - Of a client's `TcpSettings`, plain TCP takes the keepalive and the user timeout, which have
//!   defaults. `nodelay` is always on, and the crate does not show
//!   the linger time.
//! - `redis://name@host` names a user with no password, as it does to the crate. Write a password as
//!   `redis://:secret@host`.
//! - The driver cannot tell that a module's command blocks. A dropped one is stopped a few milliseconds later.

mod commands;
mod connection;
mod error;
mod wire;

pub use ::redis;
pub use connection::RedisConnection;
pub use error::pool_error;

use super::{buffers, password};
use crate::driver::{Fault, Opened, Return, Server, Usage};
use crate::{Driver, Error, ErrorKind};
use ::redis::{Client, ConnectionAddr, RedisError};
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

/// The Redis driver.
#[derive(Clone)]
pub struct Redis {
    client: Client,
    /// Whether any connection has reached a primary. A pool for a replica must not retire itself.
    is_writer: Arc<AtomicBool>,
}

impl Redis {
    /// Reads a `redis://` or `unix://` URL as the `redis` crate does. `rediss://` needs one of that
    /// crate's own TLS features for tokio.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`], with the cause and without the password.
    pub fn from_url(url: &str) -> Result<Self, Error> {
        let invalid = |cause: &dyn fmt::Display| {
            Error::new(ErrorKind::Config, format!("the Redis URL is not valid: {cause}"))
        };
        // Otherwise a piece of the password would pass for the host or the port.
        if let Some((scheme, rest)) = url.split_once("://")
            && !scheme.contains("unix")
            && rest.split_once(['/', '?', '#']).is_some_and(|(_, tail)| tail.contains('@'))
        {
            return Err(invalid(&"percent-encode any @ / ? or # in its user or password"));
        }
        let misplaced = || invalid(&password::misplaced("a part of it"));
        // The crate repeats a parameter that it cannot read.
        let query = url.split_once('?').map_or("", |(_, query)| query);
        let values = query.split('&').filter_map(|pair| pair.split_once('='));
        if values.filter(|(key, _)| *key != "pass").any(|(_, value)| password::is_in_name(value)) {
            return Err(misplaced());
        }
        refuse_ignored_tls(&url.trim().to_ascii_lowercase()).map_err(|cause| invalid(&cause))?;
        let driver = Self::from_client(Client::open(url).map_err(|cause| invalid(&cause))?);
        match driver.server().address.is_some_and(|host| password::is_in_host(&host)) {
            true => Err(misplaced()),
            false => Ok(driver),
        }
    }

    /// Takes settings that were built in code, such as certificates.
    pub fn from_client(client: Client) -> Self {
        Self { client, is_writer: Arc::default() }
    }
}

/// The crate ignores the parameters that it does not know, even one that asks for protection.
fn refuse_ignored_tls(url: &str) -> Result<(), &'static str> {
    let is_encrypted = url.starts_with("rediss:") || url.starts_with("valkeys:");
    for pair in url.split(['?', '&']).skip(1) {
        let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
        if !(key.contains("ssl") || key.contains("tls")) || matches!(value, "false" | "0") {
            continue;
        } else if !is_encrypted {
            return Err("a parameter asks for TLS, which needs the scheme rediss://");
        } else if key.contains("ca") || key.contains("file") {
            return Err(
                "a parameter names a certificate. Give that to a Client, and use from_client",
            );
        }
    }
    Ok(())
}

impl fmt::Debug for Redis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let info = self.client.get_connection_info();
        let login = info.redis_settings();
        // To redis-cli, a lone name before the `@` is the password.
        let user = login.username().filter(|_| login.password().is_some());
        f.debug_struct("Redis")
            .field("address", &format_args!("{}", info.addr()))
            .field("user", &user)
            .field("db", &login.db())
            .finish_non_exhaustive()
    }
}

impl Driver for Redis {
    type Connection = RedisConnection;
    type Error = RedisError;

    async fn connect(&self) -> Result<RedisConnection, RedisError> {
        let mut connection = RedisConnection::open(&self.client).await?;
        self.is_writer.fetch_or(!connection.is_replica().await?, Ordering::Relaxed);
        connection.is_used = false;
        Ok(connection)
    }

    fn ping(
        &self,
        connection: &mut RedisConnection,
    ) -> Option<impl Future<Output = Result<(), RedisError>> + Send> {
        Some(connection.check())
    }

    fn reset(
        &self,
        connection: &mut RedisConnection,
        usage: Usage,
    ) -> Option<impl Future<Output = Result<(), RedisError>> + Send> {
        (!usage.is_plain()).then_some(connection.reset(&self.client))
    }

    fn on_return(&self, connection: &mut RedisConnection, returned: &mut Return) {
        connection.is_used = false;
        connection.line.latest.lock().clear();
        if connection.is_demoted && self.is_writer.load(Ordering::Relaxed) {
            returned.retire_within(Duration::ZERO);
        }
        returned.retire_within(buffers::life_left(connection.largest_message));
    }

    async fn close(&self, connection: RedisConnection) {
        connection.line.hang_up();
    }

    fn is_closed(&self, connection: &RedisConnection) -> bool {
        connection.line.is_closed()
    }

    fn opened(&self, connection: &RedisConnection) -> Opened {
        Opened { remote: Some(Arc::new(Arc::downgrade(&connection.line))), idle_limit: None }
    }

    fn server(&self) -> Server {
        let (info, mut server) = (self.client.get_connection_info(), Server::new("redis"));
        server.namespace = Some(info.redis_settings().db().to_string());
        (server.address, server.port) = match info.addr() {
            ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } => {
                (Some(host.clone()), Some(*port))
            }
            other => (Some(other.to_string()), None),
        };
        server
    }

    fn classify(&self, error: &RedisError) -> Fault {
        error::fault(error, self.is_writer.load(Ordering::Relaxed))
    }

    fn status_code(&self, error: &RedisError) -> Option<String> {
        error.code().map(str::to_owned)
    }
}
