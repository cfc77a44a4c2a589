//! PostgreSQL, through sqlx 0.9.
//!
//! `&Pool<Sqlx>` and `&Conn<Sqlx>` are executors, so `sqlx::query(..).fetch_all(&pool)` runs on the
//! scope's connection and joins the ambient transaction. [`sqlx_core::Error`], which is
//! `sqlx::Error`, converts from the pool's error, so a transaction's body can return it.
//!
//! The rules of the [`postgres`](crate::postgres) driver hold here too, also under guards.
//!
//! # TLS
//!
//! Two rules are sqlx's and not libpq's:
//!
//! - Without `sslrootcert`, the `verify` modes trust the system's roots, or Mozilla's if the system has none.
//!   `~/.postgresql/root.crt` is not read.
//! - If the server offers TLS and it fails, `prefer` does not go on in plain text.
//!
//! # Guards and sqlx's own transactions
//!
//! - A query that is dropped together with one of sqlx's transactions is cancelled after 0.2 s, and its connection is
//!   closed after 5 s. One that is dropped under a guard that lives on runs on, as with sqlx's pool.
//! - Each counts as a call of `conn()` for `require_scope`, and pins an elastic scope while it lives,
//!   or to its end if it leaves state.
//! - After one of sqlx's transactions has ended, its connection is busy for a moment, or until the rollback of a dropped one
//!   is done. `release()` fails until then.
//!
//! # Streams
//!
//! `statement_timeout` covers a stream to its end.
//!
//! | A stream is dropped early | Result |
//! |---|---|
//! | Inside a transaction | Its other rows are read and thrown away, and the transaction goes on after that. An error among them fails it, and so does a write that had yet to be sent. A rollback stops the query |
//! | Outside one | The query is stopped. A write may or may not have taken effect |
//!
//! sqlx builds `fetch_all` of `query_as`, `query_scalar` and `query!` on a stream, so a timeout around one of those follows
//! this table too. Dropping any other query stops it, and fails its transaction or savepoint.
//!
//! # Limits
//!
//! - sqlx loses count of the server's answers if a COPY is left unfinished. The next request then closes the connection,
//!   and is not sent. Read `copy_out_raw` to its end, and call `finish` or `abort` after `copy_in_raw`.
//! - sqlx 0.9.1 rolls back two levels when a `begin` on a connection, a guard or a transaction fails or is cancelled.
//!   Later statements under that guard are refused, since they would run outside the transaction. Dropping two levels
//!   together looks the same if nothing ran in the inner one. `begin` on the pool or on a `Conn` is safe to cancel.
//! - After such a `begin`, the `commit` of a transaction that was begun on a guard or under `run`, outside any of the
//!   pool's, **returns `Ok` and stores nothing**, as on sqlx's own pool. sqlx sends nothing for it. Use `db.begin()` or
//!   `db.transaction(..)`, where it fails.
//! - `describe` can fail behind a proxy, since sqlx names a prepared statement in its SQL.
//! - Each connection takes three descriptors, and each statement a trip through the local socket.
//!   That socket serves one connect, from this process alone. It has no file on Linux, and elsewhere on Unix one in a
//!   private temporary directory until it is connected. On Windows it is on loopback, with a secret.
//! - The feature turns on sqlx's `offline`. An application that also uses sqlx's MySQL or SQLite driver
//!   must keep sqlx's default feature `macros`, which turns it on for those.
//! - sqlx has a log of its own, which shows texts as they are written. Turn it off with `disable_statement_logging()` on the
//!   options for `Sqlx::from_config`.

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
