//! A PostgreSQL connection beside the pool, for a listener or an advisory lock.
//!
//! It takes no slot, so no scope, reset, lifetime or reaper can touch it.

mod direct;
mod retry;

pub(super) use direct::Hear;
pub(super) use retry::{Backoff, in_time, is_permanent};

use super::error::PostgresError;
use super::leader::LockBuilder;
use super::listen::ListenerBuilder;
use super::rules::settings::UNKNOWN_PROXY;
use super::{Client, Engine};
use crate::driver::{Companion, Fault};
use crate::{Error, ErrorKind, Pool};
use direct::Direct;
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

/// Work on a connection of its own, which does not count toward `max_size`.
impl<C: Client> Pool<Engine<C>> {
    /// Starts to set up a listener for `NOTIFY`.
    pub fn listener(&self) -> ListenerBuilder {
        ListenerBuilder::new(self.companion())
    }

    /// Starts to ask for the advisory lock `key`, as a candidate for leader does.
    pub fn advisory_lock(&self, key: i64) -> LockBuilder {
        LockBuilder::new(self.companion(), key)
    }
}

/// One such connection, to a primary.
pub(super) struct Line<C: Client> {
    pool: Companion<Engine<C>>,
    raw: Direct,
    has_failed: bool,
    /// As of its login.
    pub(super) is_writable: bool,
}

impl<C: Client> Line<C> {
    /// Connects and runs `setup`, within `connect_timeout`. `user` names what it is for.
    pub(super) async fn open(
        pool: &Companion<Engine<C>>,
        user: &str,
        setup: &str,
        hear: Hear,
    ) -> Result<Self, Error> {
        let limit = pool.config().connect_timeout;
        let opening = AssertUnwindSafe(Self::set_up(pool, user, setup, hear)).catch_unwind();
        let words = match timeout(limit, opening).await {
            Ok(Ok(result)) => return result,
            Ok(Err(_)) => "the driver or its credentials hook panicked".to_owned(),
            Err(_) => format!("no connection within connect_timeout ({limit:?})"),
        };
        Err(Error::new(ErrorKind::Unreachable, words))
    }

    async fn set_up(
        pool: &Companion<Engine<C>>,
        user: &str,
        setup: &str,
        hear: Hear,
    ) -> Result<Self, Error> {
        let engine = pool.driver();
        let dialled = engine.log_in(&[]).await.map_err(|error| {
            let is_rejected = error.fault(engine.is_writer()) == Fault::Rejected;
            let kind = if is_rejected { ErrorKind::Rejected } else { ErrorKind::Unreachable };
            pool.error(kind, "cannot connect", C::wrap(error))
        })?;
        let raw = Direct::new(dialled, engine.on_notice.clone(), hear);
        if raw.is_behind_proxy {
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

    /// Runs SQL whose last row has a `BIGINT`.
    pub(super) async fn ask(&mut self, sql: &str, limit: Duration) -> Result<Option<i64>, Error> {
        Ok(self.ask_text(sql, limit).await?.and_then(|text| text.parse().ok()))
    }

    /// After an error of any kind but [`ErrorKind::Statement`], the connection is of no more use.
    pub(super) async fn ask_text(
        &mut self,
        sql: &str,
        limit: Duration,
    ) -> Result<Option<String>, Error> {
        if self.has_failed {
            return Err(Error::new(ErrorKind::Disconnected, "the connection was lost"));
        }
        let Ok(answer) = timeout(limit, self.raw.ask(sql)).await else {
            self.has_failed = true;
            let words = format!("the server did not answer within {limit:?}");
            return Err(Error::new(ErrorKind::Disconnected, words));
        };
        answer.map_err(|error| self.fail(error))
    }

    /// Waits for a notification, for at most `limit`.
    pub(super) async fn receive(&mut self, limit: Duration) -> Result<(), Error> {
        let received = timeout(limit, self.raw.receive()).await.unwrap_or(Ok(()));
        received.map_err(|error| self.fail(error))
    }

    fn fail(&mut self, error: PostgresError) -> Error {
        let fault = error.fault(self.pool.driver().is_writer());
        if error.sqlstate().is_some() && fault != Fault::Disconnected {
            self.pool.error(ErrorKind::Statement, "", C::wrap(error))
        } else {
            self.has_failed = true;
            self.pool.error(ErrorKind::Disconnected, "the connection was lost", C::wrap(error))
        }
    }
}

pub(super) fn refuse_pooler<C: Client>(
    pool: &Companion<Engine<C>>,
    user: &str,
) -> Result<(), Error> {
    if pool.driver().has_sessions() {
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
