//! A PostgreSQL connection beside the pool, for a listener or an advisory lock.
//!
//! It takes no slot, so no scope, reset, lifetime or reaper can touch it.

mod retry;

pub(super) use retry::{Backoff, in_time, is_permanent};

use super::listen::Notification;
use super::postgres_rules::settings::UNKNOWN_PROXY;
use crate::driver::{Companion, Fault};
use crate::{Driver, Error, ErrorKind};
use futures::FutureExt;
use futures::future::{Either, select};
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::time::Duration;
use tokio::time::timeout;

/// A role or a URL may set limits that were meant for the pool's statements.
const NO_STATEMENT_LIMIT: &str = "SET statement_timeout = 0";
/// Not every version has these settings.
const NO_OTHER_LIMITS: &str = "SELECT pg_catalog.count(pg_catalog.set_config(name, '0', false)) \
    FROM pg_catalog.pg_settings WHERE name IN ('idle_session_timeout', 'transaction_timeout')";
const IS_STANDBY: &str = "SELECT pg_catalog.pg_is_in_recovery()::int::bigint";
pub(super) const IS_WRITABLE: &str =
    "SELECT (pg_catalog.current_setting('transaction_read_only') = 'off')::int::bigint";

/// A driver that can open such a connection.
pub(super) trait Dedicates: Driver {
    /// Dropping it closes its socket at once, even on a silent network. It is not used after an error.
    type Raw: Send;

    fn is_behind_pooler(&self) -> bool;

    /// Whether the login has met a proxy whose kind the user has not said.
    fn is_behind_proxy(_: &Self::Raw) -> bool {
        false
    }

    fn open(&self) -> impl Future<Output = Result<Self::Raw, Self::Error>> + Send;

    /// Runs SQL to its end, and returns the `BIGINT` in the last row.
    ///
    /// It must be one simple query. Between the messages of any other kind, the server's
    /// `idle_session_timeout` does not run.
    fn ask(
        raw: &mut Self::Raw,
        sql: &str,
    ) -> impl Future<Output = Result<Option<i64>, Self::Error>> + Send;

    /// The next notification, or the error that ends the connection. Cancelling loses nothing.
    fn receive(
        raw: &mut Self::Raw,
    ) -> impl Future<Output = Result<Notification, Self::Error>> + Send;
}

/// One such connection, to a primary.
pub(super) struct Line<D: Dedicates> {
    pool: Companion<D>,
    raw: D::Raw,
    has_failed: bool,
    /// As of its login.
    pub(super) is_writable: bool,
}

impl<D: Dedicates> Line<D> {
    /// Connects and runs `setup`, within `connect_timeout`. `user` names what it is for.
    pub(super) async fn open(pool: &Companion<D>, user: &str, setup: &str) -> Result<Self, Error> {
        let limit = pool.config().connect_timeout;
        let opening = AssertUnwindSafe(Self::set_up(pool, user, setup)).catch_unwind();
        let words = match timeout(limit, opening).await {
            Ok(Ok(result)) => return result,
            Ok(Err(_)) => "the driver or its credentials hook panicked".to_owned(),
            Err(_) => format!("no connection within connect_timeout ({limit:?})"),
        };
        Err(Error::new(ErrorKind::Unreachable, words))
    }

    async fn set_up(pool: &Companion<D>, user: &str, setup: &str) -> Result<Self, Error> {
        let raw = pool.driver().open().await.map_err(|error| {
            let is_rejected = pool.driver().classify(&error) == Fault::Rejected;
            let kind = if is_rejected { ErrorKind::Rejected } else { ErrorKind::Unreachable };
            pool.error(kind, "cannot connect", error)
        })?;
        if D::is_behind_proxy(&raw) {
            let words = format!("{user} needs a session. {UNKNOWN_PROXY}");
            return Err(Error::new(ErrorKind::Misuse, words));
        }
        let mut line = Self { pool: pool.clone(), raw, has_failed: false, is_writable: false };
        let inspect = format!("{NO_STATEMENT_LIMIT}; {NO_OTHER_LIMITS}; {IS_STANDBY}");
        if line.ask(&inspect, Duration::MAX).await? != Some(0) {
            let words = format!(
                "{user} needs the primary, and this server is a standby. \
                 Name the primary, or set `target_session_attrs=read-write`"
            );
            return Err(Error::new(ErrorKind::Misuse, words));
        }
        line.is_writable =
            line.ask(&format!("{setup}; {IS_WRITABLE}"), Duration::MAX).await? == Some(1);
        Ok(line)
    }

    pub(super) async fn ask(&mut self, sql: &str, limit: Duration) -> Result<Option<i64>, Error> {
        if self.has_failed {
            return Err(Error::new(ErrorKind::Disconnected, "the connection was lost"));
        }
        let Ok(answer) = timeout(limit, D::ask(&mut self.raw, sql)).await else {
            self.has_failed = true;
            let words = format!("the server did not answer within {limit:?}");
            return Err(Error::new(ErrorKind::Disconnected, words));
        };
        answer.map_err(|error| self.fail(error))
    }

    /// `None` if nothing comes within `limit`.
    pub(super) async fn receive(&mut self, limit: Duration) -> Result<Option<Notification>, Error> {
        let received = timeout(limit, D::receive(&mut self.raw)).await.ok();
        received.transpose().map_err(|error| self.fail(error))
    }

    fn fail(&mut self, error: D::Error) -> Error {
        self.has_failed = true;
        let driver = self.pool.driver();
        if driver.sqlstate(&error).is_some() && driver.classify(&error) != Fault::Disconnected {
            self.pool.error(ErrorKind::Statement, "", error)
        } else {
            self.pool.error(ErrorKind::Disconnected, "the connection was lost", error)
        }
    }
}

pub(super) fn refuse_pooler<D: Dedicates>(pool: &Companion<D>, user: &str) -> Result<(), Error> {
    if !pool.driver().is_behind_pooler() {
        return Ok(());
    }
    let words = format!(
        "{user} needs a session, and a transaction pooler gives none. \
         Make it from a second pool that reaches the server directly"
    );
    Err(Error::new(ErrorKind::Misuse, words))
}

/// What a caller is told when the task that served it is gone.
pub(super) fn ended() -> Error {
    Error::new(ErrorKind::Closed, "the pool is closed, or the runtime that hosted it has ended")
}

/// Runs `work` until `stop` resolves, which is asked first.
pub(super) async fn unless<F: Future>(stop: impl Future, work: F) -> Option<F::Output> {
    match select(pin!(stop), pin!(work)).await {
        Either::Left(_) => None,
        Either::Right((output, _)) => Some(output),
    }
}

/// Puts the listener and the lock on a driver's pool.
macro_rules! dedicated_methods {
    ($driver:ty) => {
        /// Work on a connection of its own, which does not count toward `max_size`.
        impl $crate::Pool<$driver> {
            /// Starts to set up a listener for `NOTIFY`.
            pub fn listener(&self) -> $crate::listen::ListenerBuilder {
                $crate::listen::ListenerBuilder::new(self.companion())
            }

            /// Starts to ask for the advisory lock `key`, as a candidate for leader does.
            pub fn advisory_lock(&self, key: i64) -> $crate::leader::LockBuilder {
                $crate::leader::LockBuilder::new(self.companion(), key)
            }
        }
    };
}
pub(super) use dedicated_methods;
