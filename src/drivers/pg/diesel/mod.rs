//! PostgreSQL, through [`diesel_async`] 0.10.
//!
//! Diesel's queries run on a `Conn<Diesel>`, as in `users.load(&mut conn)`, and on a [`Handle`],
//! which also has Diesel's own `transaction`. A shared reference to either runs several together, as
//! in `users.load(&mut &conn)`. Diesel's error converts from the pool's, so a
//! transaction's body can return it.

mod captured;
mod connection;
mod error;
mod handle;
mod levels;
mod statement;
mod transactions;

pub use super::canceller::Canceller;
pub use crate::drivers::credentials::Credentials;
pub use connection::DieselConnection;
pub use error::{DieselError, pool_error};
pub use handle::Handle;
pub use {::diesel, diesel_async};

use super::Engine;
use super::dial::{Target, libpq};
use super::engine::invalid;
use crate::Error;

/// The Diesel driver for PostgreSQL.
pub type Diesel = Engine<DieselConnection>;

impl Diesel {
    /// Reads a URL or a `key=value` string as the [`postgres`](crate::postgres) driver does, with
    /// several hosts and TLS.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`](crate::ErrorKind::Config), with the cause and without the password.
    pub fn from_url(url: &str) -> Result<Self, Error> {
        Ok(Self::new(Target::parse(url).map_err(invalid)?, ()))
    }

    /// Reads `DATABASE_URL`, libpq's `PG*` variables and the password file, as the
    /// [`postgres`](crate::postgres) driver does.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`](crate::ErrorKind::Config), naming the variable and without the password.
    pub fn from_env() -> Result<Self, Error> {
        Ok(Self::new(Target::from_env().map_err(libpq::error)?, ()))
    }
}
