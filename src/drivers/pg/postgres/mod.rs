//! PostgreSQL, through [`tokio_postgres`].
//!
//! `Pool<Postgres>` and `Conn<Postgres>` have `query`, `query_one`, `query_opt`, `execute`,
//! `batch_execute`, `query_stream`, `copy_in`, `copy_out`, `copy_in_binary` and `copy_out_binary`.
//! The pool also makes [listeners](crate::listen) and [advisory locks](crate::leader).
//!
//! What follows holds for the `sqlx` and `diesel` drivers too, but for streams and COPY.
//!
//! # Streams, COPY and cancelling
//!
//! `query_stream`, `copy_in` and `copy_out` keep the connection until they end, and other calls run
//! beside them. `statement_timeout` covers their opening, and starts again for the end of a COPY, which
//! waits for the commit.
//!
//! - A row whose values do not fit the types, in number or in kind, is an error of `write`. None of it is sent, and the
//!   COPY can go on. What the server refuses shows at `finish`, and then no row is stored.
//! - The format does not carry types, so the driver first asks for the columns', in one more round trip. A type that is not
//!   its column's is `Misuse`. A domain counts as its base type, and the kinds of text count as one.
//!
//! To stop a statement from elsewhere, take `conn.lock().await?.canceller()`. The client's own `cancel_token()` fails,
//! since it does not know the server's address. A statement that is dropped under `lock()` is cancelled when the
//! reset has waited 200 ms for it.
//!
//! # TLS
//!
//! - Wherever the CA is verified, a certificate that `~/.postgresql/root.crl` lists is refused. The file is read as the
//!   driver is made, and one that is not a version 2 list in PEM form is a `Config` error.
//! - If TLS fails under `prefer`, the driver connects in plain text as libpq does, and logs one warning with the cause.
//! - The crypto provider is ring, which lacks P-521 and Ed448 keys.
//! - An X.509 version 1 certificate works, on either side. A server's must be signed directly by a certificate in
//!   `sslrootcert`, and cannot pass `verify-full`.
//! - `sslmode=no-verify` is `require` without `~/.postgresql/root.crt`. Of `sslmode`, `ssl` and `sslaccept`, the strongest counts.
//!
//! # The statement cache
//!
//! With each
//! of the three libraries, a cached statement gives what a fresh one would:
//!
//! | After | The driver |
//! |---|---|
//! | DDL through the pool, also under `run` or in a function | Empties every connection's caches of statements and types |
//! | Another client's DDL, or a trigger's | Does the same within 30 s. If a statement has become invalid before then, it is sent again, which inside a transaction counts as a conflict |
//! | A change of any setting or of the role, whoever made it | Has the server plan again, with `DISCARD PLANS` in front of the next statement. If only a declared custom setting differs, and the server shows that it has no `IMMUTABLE` function of yours, the plans stay |
//! | A change of the search path, the role, the time zone or the like | Also keeps separate statements. A tenant's are there when it returns |
//!
//! `FETCH`, `EXECUTE`, `CALL` and statements with a word such as `now` in a literal are never cached. One that reaches an
//! `IMMUTABLE` function whose result can change is planned each time.
//!
//! # The reset
//!
//! No reset undoes `setseed`, `LOAD` or `dblink_connect`, so the connection is closed after such an
//! owner. So it is after `DISCARD ALL` or `DEALLOCATE ALL`, which break statements that the client hides. Settings that a proxy made with `SET` at the login are put back.
//!
//! The client's buffers grow to fit the largest message, and do not shrink. So a connection that has carried one
//! of more than 4 MiB is retired 2 s after it comes back.
//!
//! The reset goes in front of the next owner's first
//! statement, and the server skips that statement unless the reset has worked. If no statement comes, the reset is sent
//! alone within 100 ms, so a lock that a function took lasts that much longer.
//!
//! It is sent at once, in a round trip of its own:
//!
//! - after state that the pool knows of, such as a `SET`, a temporary table, an advisory lock or a raw `BEGIN`;
//! - after DDL, `lock()` or `run` outside a transaction, but not after sqlx's `begin()`;
//! - after a change of the session's user, or code under `lock()` or `run` that may have left state;
//! - in a pool with an `on_connect` hook or a reset of your own;
//! - if a trial at the login has failed, as for a user who may not call `set_config`.
//!
//! If a reset in front of a statement fails, the statement has not run. The pool closes the connection and sends the
//! statement on another, inside the same transaction and savepoints. A closure of `run`, or code under `lock()`, cannot be
//! sent again: it sees a closed connection, and its transaction is retried.
//!
//! Such a reset counts toward the statement's `statement_timeout`, and `cleanup_timeout` does not apply to it. Its
//! statements are prepared, and show in `pg_prepared_statements` under names that start with `scopepool`.
//!
//! BEGIN, SAVEPOINT and RELEASE wait for the next statement too, which the server skips if one of them fails. That fails the
//! whole transaction, however the body handles it, and so does a cancel that happens to hit one. Under `lock()`, a first statement that
//! meets a dead connection is not retried.
//!
//! The pool cannot see into `run` or `lock()`, so it checks afterwards that the transaction is still good, or before a
//! rollback that it has not been committed. A raw ROLLBACK there fails the transaction, even if a BEGIN follows it.
//! `transaction` is refused while a raw `BEGIN` is open.
//!
//! # State that a function sets
//!
//! An owner's session is no longer plain once it has reached code that may leave something there. A transaction that
//! reached the code itself is still retried.
//!
//! | A statement reaches such code if it | Unless |
//! |---|---|
//! | Calls a volatile function that is not built in | It is `pgcrypto`'s or `uuid-ossp`'s. Declare your own `STABLE` if it changes nothing |
//! | Calls a function whose source sets a setting, takes a session lock, makes a temporary table or the like, or runs a string as code | The setting is local, or the string starts with `INSERT`, `UPDATE` or `DELETE` |
//! | Names a function, view, table or domain that leads to one, through any chain of triggers, policies, defaults, constraints, rules, partitions and cascades | It only reads, and only a write leads there |
//! | Calls or writes anything, for a role that may not read the catalog | |
//!
//! The driver goes by names alone, in any schema, and takes an extension's `STABLE` and `IMMUTABLE` functions at their word.
//! It reads the catalog in front of a statement: after DDL through the pool,
//! at a function name that is new to it, and at most 30 s after the last time. That takes two round trips, and one more for
//! each link of the longest chain.
//!
//! # Flights
//!
//! These wait until a flight is over:
//!
//! - The first use of a text on a connection, a batch, a stream, and Diesel's `sql_query`.
//! - One that may leave or read session state, has another session, or is in another savepoint.
//! - One that does not fit. Those behind the oldest are at most 256, with 64 KB of parameters between them.
//!
//! | A statement | Outside a transaction | Inside one |
//! |---|---|---|
//! | Fails | Those behind it still run, and each commits by itself | Those behind it fail |
//! | Is dropped, or passes `statement_timeout` | It is cancelled. Another that the cancel hits is sent again | The transaction fails |
//! | Loses the connection | Those that have been answered keep their results. The others that were sent are `OutcomeUnknown` | The transaction runs again |
//!
//! - `statement_timeout` counts from when the statement before it has been answered.
//! - Outside a transaction, one that another's cancel hits just as it commits may be sent again after those behind it
//!   have run. Where the order matters, use a transaction.
//! - A statement that is dropped has often been sent, and may still run.
//! - After a failure outside a transaction, the server may skip those behind it, which the pool then sends again. The
//!   server's log shows each as `prepared statement "scopepool flight" does not exist`.
//! - In a pool with replicas, a flight of several on the primary counts as a write.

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
    /// It reads no `PG*` variables or password file, which are for [`from_env`](Self::from_env).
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
    /// | Variables | Are |
    /// |---|---|
    /// | `PGHOST`, `PGHOSTADDR`, `PGPORT`, `PGUSER`, `PGPASSWORD`, `PGDATABASE`, `PGAPPNAME` | read |
    /// | `PGOPTIONS` | read. `Sqlx` puts it before the URL's `options` |
    /// | `PGSSLMODE`, `PGSSLROOTCERT`, `PGSSLCERT`, `PGSSLKEY`, `PGCHANNELBINDING`, `PGSSLNEGOTIATION` | read |
    /// | `PGTARGETSESSIONATTRS`, `PGCONNECT_TIMEOUT`, `PGLOADBALANCEHOSTS` | read |
    /// | `PGTZ`, `PGDATESTYLE`, `PGGEQO` | read. `Sqlx` refuses them, but for `PGTZ=UTC` |
    /// | `PGSERVICE`, `PGREQUIREAUTH`, `PGREQUIREPEER`, `PGSSLCRL`, `PGSSLCRLDIR`, `PGSSLMINPROTOCOLVERSION`, `PGSSLMAXPROTOCOLVERSION` | refused |
    /// | `PGREQUIRESSL`, `PGGSSENCMODE`, `PGSSLCERTMODE`, `PGSSLSNI`, `PGMINPROTOCOLVERSION` | refused if they demand anything |
    ///
    /// Any other is ignored. An empty variable counts as unset, and a line end after a value is dropped. An error has the kind
    /// `Config`, names the variable, and never shows a password. Unlike in libpq, it is an error if none of `DATABASE_URL`,
    /// `PGHOST`, `PGHOSTADDR`, `PGPORT`, `PGDATABASE` and `PGUSER` is set.
    ///
    /// The password file has lines of `host:port:database:user:password`, and the first that matches counts. `*` matches
    /// anything, `\` escapes a `:` or a `\`, and a line that starts with `#` is a comment.
    ///
    /// - Each of several hosts is looked up for itself. A Unix socket matches its directory, and `localhost`.
    /// - A file that its group or others have access to is ignored with a warning.
    /// - It is read at each login, so a new password needs no restart.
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
