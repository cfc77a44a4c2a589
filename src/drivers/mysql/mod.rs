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
