//! PostgreSQL, through sqlx 0.9.
//!
//! `&Pool<Sqlx>` and `&Conn<Sqlx>` are executors, so `sqlx::query(..).fetch_all(&pool)` runs on the
//! scope's connection and joins the ambient transaction. [`sqlx_core::Error`], which is
//! `sqlx::Error`, converts from the pool's error, so a transaction's body can return it.

mod acquire;
mod connection;
mod endpoint;
mod error;
mod executor;
mod lendable;
mod loan;
mod startup;
mod statement;
mod url;

pub use super::canceller::Canceller;
pub use crate::drivers::credentials::Credentials;
pub use acquire::Acquired;
pub use connection::SqlxConnection;
pub use error::{SqlxError, pool_error};
pub use {sqlx_core, sqlx_postgres};

use super::Engine;
use super::dial::libpq;
use super::engine::invalid;
use crate::Error;
use sqlx_postgres::PgConnectOptions;

/// The sqlx driver for PostgreSQL.
pub type Sqlx = Engine<SqlxConnection>;

impl Sqlx {
    /// Reads what the [`postgres`](crate::postgres) driver reads, and sqlx's own parameters too, such
    /// as `statement-cache-capacity`. As in sqlx, what it leaves out comes from libpq's `PG*`
    /// variables and the password file.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`](crate::ErrorKind::Config), with the cause and without the password.
    pub fn from_url(url: &str) -> Result<Self, Error> {
        if url.trim().is_empty() {
            return Err(invalid("the connection string is empty".to_owned()));
        }
        let (target, options) = url::read(Some(url.trim()), "the URL").map_err(invalid)?;
        Ok(Self::new(target, options))
    }

    /// Reads `DATABASE_URL` as [`from_url`](Self::from_url) does, or only the variables if it is not set.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`](crate::ErrorKind::Config), naming the variable and without the password:
    /// if no variable names a server, or one is malformed or cannot be obeyed.
    pub fn from_env() -> Result<Self, Error> {
        let read = || {
            for &(name, setting) in libpq::SETTINGS {
                // sqlx counts on its own time zone and style of dates.
                libpq::refuse(
                    name,
                    if setting == "TimeZone" { &["UTC"] } else { &[] },
                    " by sqlx",
                )?;
            }
            url::read(libpq::url()?.as_deref(), libpq::URL)
        };
        let (target, options) = read().map_err(libpq::error)?;
        Ok(Self::new(target, options))
    }

    /// Takes settings that were built in code. If they are not valid, as when a certificate's file
    /// is missing, each connect is [`Rejected`](crate::ErrorKind::Rejected) with the cause.
    pub fn from_config(options: PgConnectOptions) -> Self {
        let (target, options) = url::of_options(options);
        Self::new(target, options)
    }
}
