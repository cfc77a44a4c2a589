//! PostgreSQL, through [`tokio_postgres`].
//!
//! `Pool<Postgres>` and `Conn<Postgres>` have `query`, `query_one`, `query_opt`, `execute`,
//! `batch_execute`, `query_stream`, `copy_in`, `copy_out`, `copy_in_binary` and `copy_out_binary`.
//! The pool also makes [listeners](crate::listen) and [advisory locks](crate::leader).

mod binary_copy;
mod cache;
mod connection;
mod methods;
mod params;
mod read_ahead;
mod statement;
mod stream;

pub use super::canceller::Canceller;
pub use super::engine::Engine;
pub use super::error::PostgresError;
pub use crate::drivers::credentials::Credentials;
pub use binary_copy::{BinaryCopyIn, BinaryCopyOut};
pub use connection::PostgresConnection;
pub use stream::{CopyIn, CopyOut, RowStream};
pub use tokio_postgres;

use super::dial::{Target, libpq};
use super::engine::invalid;
use crate::Error;

const CACHED_STATEMENTS: usize = 256;

/// The PostgreSQL driver.
pub type Postgres = Engine<PostgresConnection>;

impl Postgres {
    /// Reads a `postgres://` or `postgresql://` URL, or a `key=value` string, as libpq does.
    ///
    /// It may name several hosts or a Unix socket. TLS needs the `rustls` feature. `pgbouncer`
    /// sets [`transaction_pooling`](Self::transaction_pooling), and `schema` sets the search path.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`](crate::ErrorKind::Config), with the cause and without the password.
    pub fn from_url(url: &str) -> Result<Self, Error> {
        Target::parse(url).map(Self::at).map_err(invalid)
    }

    /// Reads `DATABASE_URL` as [`from_url`](Self::from_url) does. What that leaves out, or everything
    /// if it is not set, comes from libpq's `PG*` variables. With no password in either, each login
    /// reads the password file: `PGPASSFILE`, or else `~/.pgpass`.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`](crate::ErrorKind::Config), naming the variable and without the password: if no variable names a
    /// server, or one is malformed or cannot be obeyed, as `PGSERVICE` cannot.
    pub fn from_env() -> Result<Self, Error> {
        Target::from_env().map(Self::at).map_err(libpq::error)
    }

    /// Takes settings that were built in code. They cannot name a CA, so TLS does not verify.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`](crate::ErrorKind::Config) if they ask for TLS without the `rustls` feature, or are inconsistent.
    pub fn from_config(config: tokio_postgres::Config) -> Result<Self, Error> {
        Target::from_config(config).map(Self::at).map_err(invalid)
    }

    pub(super) fn at(target: Target) -> Self {
        let capacity = target.hints.statement_cache.unwrap_or(CACHED_STATEMENTS);
        Self::new(target, capacity)
    }

    /// How many prepared statements each connection keeps. The default is 256.
    #[must_use]
    pub fn statement_cache(mut self, capacity: usize) -> Self {
        self.options = capacity;
        self
    }
}
