//! MySQL and MariaDB, through [`mysql_async`].
//!
//! `Pool<MySql>` and `Conn<MySql>` have `query`, `query_one`, `query_opt`, `execute`, `insert` and
//! `batch_execute`.
//!
//! ```no_run
//! use scopepool::{Pool, mysql::MySql};
//!
//! # async fn example() -> Result<(), scopepool::Error> {
//! let db = Pool::builder(MySql::from_url("mysql://app:secret@localhost/shop")?).build()?;
//! let id = db.insert("insert into customers (name) values (?)", ("Ada",)).await?;
//! let row = db.query_one("select name from customers where id = ?", (id,)).await?;
//! assert_eq!(row.get::<String, _>("name").as_deref(), Some("Ada"));
//! # Ok(())
//! # }
//! ```
//!
//! If the process has no default rustls provider at the first TLS connect, ring becomes the default. `ssl-mode=verify_ca`
//! without `ssl-ca` checks the host's name too.
//!
//! # Errors
//!
//! | The server says | The pool |
//! |---|---|
//! | 1213 (deadlock, or a lost Galera certification), 1205 (lock wait), 1020, 3101 | Rolls back and runs the whole transaction again |
//! | 1205 at once, which is how MariaDB answers `NOWAIT` | Fails the statement, as MySQL's 3572 does |
//! | 1047 (node not ready), 1053, 1181, 1927, SQLSTATE class 08, a closed socket | Runs it again on another connection, unless COMMIT was sent |
//! | 1290 for `--read-only`, 1836 | Retires every connection, unless the pool is for a replica |
//! | At login: too many connections or statements, `offline_mode`, no memory or disk | Tries again until `checkout_timeout` |
//! | 1180, or any error at COMMIT but a conflict or read-only | `OutcomeUnknown` |
//!
//! As on PostgreSQL, a failed statement fails its transaction or savepoint, though the server would go on. A
//! statement that commits implicitly, such as `CREATE TABLE`, is refused inside a transaction. So is a transaction after
//! `SET TRANSACTION`, which would not hold for a retry: use the options of `transaction_with()`.
//!
//! A transaction runs again, or counts as rolled back, only if nothing of it has been kept. These end it with
//! `OutcomeUnknown` instead:
//!
//! | In the transaction | How the driver knows |
//! |---|---|
//! | A procedure, an `EXECUTE`, or code under `lock()` or `run` commits, or begins another transaction | The server's counts of the session's commands. After a `CALL` or an `EXECUTE` they cost a round trip |
//! | The connection is lost after such code, and before the next call has read the counts | It assumes the worst |
//! | A write to a table without transactions, such as one of MyISAM's, and then a rollback | The server's warning |
//! | Any write and then a lost connection, in a database that has such a table. Code under `lock()` or `run` counts as writing to every database that the account can see, and past 16 of them the worst is assumed. `exactly_once` then settles only a COMMIT that arrived | The catalog |
//!
//! The server cannot make a savepoint read-only. So in a nested `read_only()` the driver refuses a plain write, and fails
//! the savepoint at its end if the counts show any other, with SQLSTATE 25006.
//!
//! Idle connections are closed at three quarters of the server's `wait_timeout`, read once at connect. To change
//! that for a session, use `init`, which runs before it is read.
//!
//! # State on the connection
//!
//! Take an insert's id from `insert`. `LAST_INSERT_ID()`, `ROW_COUNT()`, `FOUND_ROWS()`, `SHOW WARNINGS` and the variables
//! that mean the same read what an earlier statement left, so both must be in one scope, transaction or batch.
//!
//! | The earlier statement | The read fails with |
//! |---|---|
//! | Had a checkout to itself, outside a scope or in an elastic one | `Misuse` |
//! | Ran on a connection that has been lost, or before a transaction that is now running again | `SessionLost` |
//! | Left counts or warnings, and the driver has sent a query since: after `lock()` or `run`, or to apply a declared session | `Misuse` |
//!
//! # Triggers and stored programs
//!
//! A trigger or a stored function can set a variable or take a lock. After a statement that may reach one, an elastic
//! scope stays pinned, `Reset::UnlessPlain` resets, and a lost connection is `SessionLost`. A transaction that runs again
//! makes its own state again, and does not count.
//!
//! | The database has | These count |
//! |---|---|
//! | A trigger that sets something, or any that the account cannot see for want of the `TRIGGER` privilege | Every write |
//! | A routine or a view that reads its caller's `LAST_INSERT_ID()`, or whose body the account cannot see | Every write |
//! | A function that sets something or cannot be seen, or one that writes where writes count | Every write, and whatever names a function or a view |
//!
//! The driver reads the catalog between owners: at the first connect, after DDL through the pool, and once a minute. It
//! reads the session's database, and any other that a statement or a program names. Until then it assumes the worst.
//!
//! # The reset
//!
//! Between owners the driver sends `COM_RESET_CONNECTION`. That rolls back, and drops table locks, `GET_LOCK` locks,
//! temporary tables, user variables, session settings, the last insert id and prepared statements. The driver then
//! restores the login's roles and settings and the URL's database, and runs the server's `init_connect` again if that left
//! more than settings. It runs `after_connect`, `init` and `setup`, each list
//! from first to last, and turns autocommit on. The pool's `on_connect` comes last. After an owner that only read and
//! wrote, with no set-up, all of this is one round trip on MariaDB and two on MySQL. After any other, MySQL takes one more
//! to check the resource group.
//!
//! Every owner gets `utf8mb4` with its default collation, as the `mysql` client does, unless the URL names another.
//!
//! - It empties the statement cache, so each owner prepares its statements again. `Reset::UnlessPlain` avoids that,
//!   but then `LAST_INSERT_ID()` passes to the next owner.
//! - It cannot undo `USE` if the URL names no database, so that connection is closed. So is every used connection on
//!   a server older than MySQL 5.7.3 or MariaDB 10.2.4.
//!
//! A connection that has carried a message of more than 4 MiB is retired 2 s after it comes back, since its buffers do not shrink.
//! The pool does not see the sizes under `lock()` or `run`.
//!
//! ## On a Galera node
//!
//! After `COM_RESET_CONNECTION`, MariaDB ignores `wsrep_sync_wait`, so reads go stale without an error (MDEV-41385).
//! Where `wsrep_on` is set, the driver therefore resets in SQL. It rolls back, releases `GET_LOCK` locks, clears user
//! variables and the last insert id, and puts back settings, roles and the database. The statement cache stays.
//!
//! The server's counts of the session's commands show what ran, also inside a function or a trigger. After a command
//! that SQL cannot be trusted to undo, such as DDL, a temporary table, `PREPARE`, `LOCK TABLES` or XA, the connection is
//! closed and the next owner waits for a login. So it is when a setting changed and a statement was prepared on the raw
//! connection, because the cached statement would keep its old meaning.
//!
//! Percona XtraDB Cluster gets the server's own reset.
//!
//! # Cancelling
//!
//! An abandoned statement is stopped by `KILL QUERY` from a brief second connection, and a leaked guard's session by
//! `KILL CONNECTION`. So is a batch of several statements outside a transaction, since the rest of it would otherwise
//! run. There is one such connection at a time, beyond `max_size`, so leave room in `max_connections`. It needs no
//! privilege. Behind a load balancer the same id is somebody else on another node, so the driver first checks that
//! it has reached the same run of the same server, and opens up to 8 connections to find it. If it cannot, it sends
//! no KILL and gives the connection up: the statement may run on, and a leaked guard keeps its locks. Behind a proxy
//! that shares sessions among clients it never sends one.
//!
//! mysql_async's own futures are not cancel-safe. Dropping one under `lock()` or `run` ends the connection, and later
//! calls on it fail. Call through the guard each time: on a `&mut mysql_async::Conn` kept from before the drop, your
//! next call can still read the old reply. The pool finds that out before it uses the connection again, at the cost
//! of one round trip after each use of the raw connection.
//!
//! Under `lock()`, a wrong number of parameters makes mysql_async close the connection.

mod catalog;
mod commands;
mod connection;
mod declare;
mod ending;
mod error;
mod facts;
mod galera;
mod inquiry;
mod kill;
mod methods;
mod sandbox;
mod session;
mod side_connection;
mod statement;
mod target;
#[cfg(feature = "testing")]
mod testing;
mod tls;
mod transaction;
mod url;
mod variables;

pub use super::credentials::Credentials;
pub use connection::MySqlConnection;
pub use error::MySqlError;
pub use mysql_async;

use super::sql::{Dialect, inspect};
use super::{buffers, credentials};
use crate::driver::{
    Effect, Fault, Occasion, Opened, Return, Server, Sessions, SqlDriver, Step, Transactional,
    Usage,
};
use crate::{BoxError, Config, Driver, Error, ErrorKind, Session};
use connection::Owner;
use error::Cause;
use facts::Facts;
use mysql_async::prelude::Queryable;
use mysql_async::{Opts, OptsBuilder, Row};
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use target::Target;

/// The driver for MySQL and MariaDB.
#[derive(Clone)]
pub struct MySql {
    target: Target,
    /// Whether any connection has been writable. A pool for a replica must not retire itself.
    is_writer: Arc<AtomicBool>,
}

impl MySql {
    /// Reads a `mysql://` or `mariadb://` URL.
    ///
    /// It takes the parameters of [`Opts`], and those that hosted services write for other clients,
    /// such as `ssl-mode`, `sslaccept` and `connection_limit`. `prefer_socket` is off unless the URL
    /// turns it on. TLS needs the `rustls` feature, and gives way to plain text only under `preferred`.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`], with the cause and without the password.
    pub fn from_url(url: &str) -> Result<Self, Error> {
        Self::new(url::parse(url))
    }

    /// Takes settings that were built in code, as [`Opts`] or an [`OptsBuilder`].
    ///
    /// Their `after_connect`, `init` and `setup` run on each new connection and after each reset,
    /// in that order, and each list from first to last. Their pool options have no effect. Nor has
    /// `prefer_socket`, whose default would bypass a load balancer: set `socket` to use one.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`] if they ask for TLS without the `rustls` feature, or on a Unix socket.
    pub fn from_config(config: impl Into<Opts>) -> Result<Self, Error> {
        let opts = OptsBuilder::from_opts(config.into()).prefer_socket(false).into();
        Self::new(Ok(url::Reading { opts, is_tls_optional: false, limits: Default::default() }))
    }

    fn new(reading: Result<url::Reading, String>) -> Result<Self, Error> {
        let target =
            reading.and_then(Target::new).map_err(|cause| Error::new(ErrorKind::Config, cause))?;
        Ok(Self { target, is_writer: Arc::default() })
    }

    /// Asks `fetch` for the login of each new connection, also of the brief ones that stop a
    /// statement. Its error counts as a passing failure.
    #[must_use]
    pub fn credentials<F, Fut>(mut self, fetch: F) -> Self
    where
        F: Fn() -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<Credentials, BoxError>> + Send + 'static,
    {
        self.target.credentials = Some(credentials::hook(fetch));
        self
    }
}

impl fmt::Debug for MySql {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MySql").field("target", &self.target).finish_non_exhaustive()
    }
}

impl Driver for MySql {
    type Connection = MySqlConnection;
    type Error = MySqlError;

    async fn connect(&self) -> Result<MySqlConnection, MySqlError> {
        let connection =
            MySqlConnection::open(&self.target).await.map_err(MySqlError::while_connecting)?;
        self.is_writer.fetch_or(connection.baseline.is_writable, Ordering::Relaxed);
        Ok(connection)
    }

    fn configure(&self, config: &mut Config) {
        self.target.limits.apply(config);
    }

    fn ping(
        &self,
        connection: &mut MySqlConnection,
    ) -> Option<impl Future<Output = Result<(), MySqlError>> + Send> {
        Some(connection.exchange(async |raw| raw.ping().await))
    }

    fn reset(
        &self,
        connection: &mut MySqlConnection,
        usage: Usage,
    ) -> Option<impl Future<Output = Result<(), MySqlError>> + Send> {
        Some(connection.reset_session(&self.target.set_up, usage))
    }

    fn prepare(
        &self,
        connection: &mut MySqlConnection,
        occasion: Occasion,
    ) -> Option<impl Future<Output = Result<(), MySqlError>> + Send> {
        let Occasion::Replacement(earlier) = occasion else { return None };
        Some(check_replacement(connection, earlier))
    }

    fn opened(&self, connection: &MySqlConnection) -> Opened {
        let remote = connection.killer.clone().map(|killer| killer as _);
        Opened { remote, idle_limit: connection.baseline.wait_timeout }
    }

    fn on_return(&self, connection: &mut MySqlConnection, returned: &mut Return) {
        connection.owner = Owner::default();
        connection.note_request("", 0);
        returned.retire_within(buffers::life_left(connection.largest_message));
    }

    /// `SLEEP`, `BENCHMARK` and `GET_LOCK` answer a KILL with a value, and no error.
    fn review(
        &self,
        connection: &mut MySqlConnection,
        error: Option<&MySqlError>,
        was_cancelled: bool,
    ) -> Option<MySqlError> {
        let commits_nothing =
            std::mem::take(&mut connection.only_reads) || connection.open.is_some();
        if let Some(declined) =
            error.and_then(|it| it.as_declined_wait(connection.called_at.elapsed()))
        {
            return Some(declined);
        }
        let has_succeeded = error.is_none_or(|error| self.classify(error) == Fault::Harmless);
        let cause = if commits_nothing { Cause::Interrupted } else { Cause::CutShort };
        (was_cancelled && has_succeeded).then(|| cause.into())
    }

    async fn close(&self, connection: MySqlConnection) {
        connection.quit().await;
    }

    fn is_closed(&self, connection: &MySqlConnection) -> bool {
        connection.is_unusable()
    }

    fn close_reason(&self, connection: &MySqlConnection) -> Option<MySqlError> {
        let open = connection.open.as_ref()?;
        if open.is_in_doubt {
            return Some(Cause::CommittedEarly.into());
        }
        open.may_keep_writes.then(|| Cause::PerhapsNotUndone.into())
    }

    fn server(&self) -> Server {
        self.target.server()
    }

    fn classify(&self, error: &MySqlError) -> Fault {
        error.fault(self.is_writer.load(Ordering::Relaxed))
    }

    fn sqlstate(&self, error: &MySqlError) -> Option<String> {
        error.sqlstate().map(str::to_owned)
    }

    fn status_code(&self, error: &MySqlError) -> Option<String> {
        error.server_error().map(|error| error.code.to_string())
    }
}

/// Fails if a trigger or a function may have left state on the connection that was lost.
async fn check_replacement(
    connection: &mut MySqlConnection,
    earlier: Usage,
) -> Result<(), MySqlError> {
    // Asked afresh, since another client may have just made the program.
    let database = connection.baseline.database.clone();
    let facts = connection.exchange(async |raw| Facts::read(raw, database.as_deref()).await);
    let facts = facts.await?;
    let may_have = !earlier.only_reads() || Facts::has_state_from_calls([&facts].into_iter());
    match facts.state_from_writes.filter(|_| may_have) {
        Some(why) => Err(Cause::HiddenState(why).into()),
        None => Ok(()),
    }
}

impl Sessions for MySql {
    async fn apply_session(
        &self,
        connection: &mut MySqlConnection,
        session: &Session,
        next: Effect,
    ) -> Result<(), MySqlError> {
        connection.apply_session(session, next).await
    }

    fn defer_session(
        &self,
        connection: &mut MySqlConnection,
        session: &Session,
        next: Effect,
    ) -> bool {
        let is_ready = matches!(connection.declare(session), Ok(false));
        if is_ready {
            connection.declared.expect(next);
        }
        is_ready
    }
}

impl Transactional for MySql {
    async fn step(&self, connection: &mut MySqlConnection, step: Step) -> Result<(), MySqlError> {
        connection.step(step, &self.target.set_up).await
    }

    fn in_transaction(&self, connection: &MySqlConnection) -> Option<bool> {
        connection.in_transaction()
    }

    fn can_roll_back(&self, connection: &MySqlConnection) -> bool {
        connection.open.as_ref().is_none_or(|open| !open.may_keep_writes)
    }
}

impl SqlDriver for MySql {
    const UNIX_TIME: &'static str = "UNIX_TIMESTAMP()";

    async fn run_sql(connection: &mut MySqlConnection, sql: &str) -> Result<(), MySqlError> {
        let reading = inspect(sql, Dialect::MySql);
        let reach = connection.catalog.reach(sql, reading).unwrap_or(catalog::Reach::WORST);
        connection.batch(sql, (reading, reach)).await?;
        // The ledger's table is made just before the transaction that needs the facts.
        let is_ddl = reading.changes_names && reading.effect == Effect::TransactionControl;
        if is_ddl { connection.read_catalog().await } else { Ok(()) }
    }

    async fn query_integer(
        connection: &mut MySqlConnection,
        sql: &str,
    ) -> Result<Option<i64>, MySqlError> {
        let row: Option<Row> = connection.exchange(async |raw| raw.query_first(sql).await).await?;
        let integer = |row| session::column(&row, 0).ok_or(Cause::NotAnInteger.into());
        row.map(integer).transpose()
    }
}
