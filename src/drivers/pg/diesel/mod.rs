//! PostgreSQL, through [`diesel_async`] 0.10.
//!
//! Diesel's queries run on a `Conn<Diesel>`, as in `users.load(&mut conn)`, and on a [`Handle`],
//! which also has Diesel's own `transaction`. A shared reference to either runs several together, as
//! in `users.load(&mut &conn)`. Diesel's error converts from the pool's, so a
//! transaction's body can return it.
//!
//! The rules of the [`postgres`](crate::postgres) driver hold here too. A reset keeps the time zone UTC, and clears Diesel's count of
//! open transactions. Under `lock()` or `run`, a statement that another client's DDL has made stale fails once, and a stale type has
//! the connection replaced.
//!
//! # Migrations
//!
//! - Inside a scope, migrations run on that scope's connection. Outside one, a setting that a migration makes does not
//!   reach the next.
//! - In a transaction or a sandboxed pool, each is a savepoint, and `CREATE INDEX CONCURRENTLY` fails.
//!
//! # Transactions that are begun by hand
//!
//! `begin_test_transaction`, Diesel's `TransactionManager` and the blocking `AsyncConnectionWrapper` begin and end a
//! transaction in separate calls. The handle keeps that transaction and its connection until it ends, and dropping the
//! handle rolls it back. It nests with `handle.transaction(..)` in either order.
//!
//! - Only that handle's queries join it. The scope's other calls run beside it. To test code
//!   that uses the pool, use a sandboxed pool.
//! - One that is begun in a scope ends with that scope, and the handle's queries then fail with `Revoked` until its commit
//!   or rollback is called.
//! - After a query in it has failed or been cancelled, its commit rolls back and fails.
//! - A closure of `transaction` must end what it begins by hand, and nothing else. Anything else fails with `Misuse`.
//!
//! # Instrumentation
//!
//! | Set by | Hears of |
//! |---|---|
//! | `handle.set_instrumentation(..)` | That handle's queries, without their parameters, and its transactions |
//! | Diesel's `set_default_instrumentation` | Every query, through an instance for each connection. A handle that has none of its own makes another instance for its transactions |
//!
//! `BeginTransaction`, `CommitTransaction` and `RollbackTransaction` come before their step, as on Diesel's own
//! connections. A cancelled closure counts as a rollback. The depth counts the handle's own levels, and one more if they
//! are inside any other transaction of the pool. `pool.transaction(..)` has no such events.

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
