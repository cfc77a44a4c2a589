//! Redis, through [`redis`] 1.8, for what a multiplexed connection cannot share: `WATCH`, `MULTI`
//! and blocking commands.
//!
//! `Conn<Redis>` is a [`ConnectionLike`](::redis::aio::ConnectionLike), so the crate's command
//! traits, pipelines and `transaction_async` work on it.

mod commands;
mod connection;
mod error;
mod wire;

pub use ::redis;
pub use connection::RedisConnection;
pub use error::pool_error;

use crate::driver::{Fault, Remote, Usage};
use crate::{Driver, Error, ErrorKind};
use ::redis::{Client, RedisError};
use std::fmt;
use std::sync::Arc;

/// The Redis driver.
#[derive(Clone)]
pub struct Redis {
    client: Client,
}

impl Redis {
    /// Reads a `redis://` or `unix://` URL as the `redis` crate does. `rediss://` needs one of that
    /// crate's own TLS features for tokio.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`], with the cause and without the password.
    pub fn from_url(url: &str) -> Result<Self, Error> {
        Client::open(url).map(Self::from_client).map_err(|cause| {
            Error::new(ErrorKind::Config, format!("the Redis URL is not valid: {cause}"))
        })
    }

    /// Takes settings that were built in code, such as certificates.
    pub fn from_client(client: Client) -> Self {
        Self { client }
    }
}

impl fmt::Debug for Redis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let info = self.client.get_connection_info();
        f.debug_struct("Redis")
            .field("address", &format_args!("{}", info.addr()))
            .field("user", &info.redis_settings().username())
            .field("db", &info.redis_settings().db())
            .finish_non_exhaustive()
    }
}

impl Driver for Redis {
    type Connection = RedisConnection;
    type Error = RedisError;

    async fn connect(&self) -> Result<RedisConnection, RedisError> {
        RedisConnection::open(&self.client).await
    }

    async fn ping(&self, connection: &mut RedisConnection) -> Result<(), RedisError> {
        connection.check().await
    }

    async fn reset(&self, connection: &mut RedisConnection, _: Usage) -> Result<(), RedisError> {
        connection.reset(&self.client).await
    }

    fn needs_reset(&self, usage: Usage) -> bool {
        !usage.is_plain()
    }

    async fn close(&self, connection: RedisConnection) {
        connection.line.hang_up();
    }

    fn is_closed(&self, connection: &RedisConnection) -> bool {
        connection.line.is_closed()
    }

    fn remote(&self, connection: &RedisConnection) -> Option<Arc<dyn Remote>> {
        Some(Arc::new(Arc::downgrade(&connection.line)))
    }

    fn classify(&self, error: &RedisError) -> Fault {
        error::fault(error)
    }
}
