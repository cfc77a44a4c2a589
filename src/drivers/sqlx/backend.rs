//! Signalling a connection's server process.
//!
//! sqlx keeps the cancel key to itself, so this takes a second connection and SQL.

use super::Sqlx;
use super::error::is_refusal;
use crate::BoxError;
use crate::driver::{BoxFuture, Remote};
use sqlx_core::Error;
use sqlx_core::connection::{ConnectOptions, Connection};
use sqlx_core::executor::Executor;
use sqlx_core::row::Row;
use sqlx_core::sql_str::AssertSqlSafe;
use sqlx_postgres::PgConnection;
use std::sync::{Arc, Weak};

/// A role from the URL's `options` may not see or signal the login's own backends.
const AS_LOGIN: &str = "SET LOCAL ROLE NONE";
const STARTED: &str = "(extract(epoch FROM backend_start) * 1000000)::bigint";
/// A load balancer may send the second connection to another server.
const TRIES: usize = 4;

/// A pid is reused, and other servers have it too. With the microsecond of its start, it is unique.
#[derive(Clone, Copy)]
struct Identity {
    pid: i32,
    started: i64,
}

/// The backend of a connection, for as long as that is open. Afterwards, a proxy that pools
/// sessions may give it to somebody else.
pub(super) struct Backend {
    _identity: Arc<Identity>,
    pub(super) remote: Arc<dyn Remote>,
}

impl Backend {
    /// `None` if the server does not say.
    pub(super) async fn of(
        connection: &mut PgConnection,
        driver: &Sqlx,
    ) -> Result<Option<Self>, Error> {
        let sql = format!(
            "{AS_LOGIN}; SELECT pid, {STARTED} FROM pg_catalog.pg_stat_get_activity(pg_catalog.pg_backend_pid())"
        );
        let row = match connection.fetch_optional(AssertSqlSafe(sql)).await {
            Err(error) if is_refusal(&error) => None,
            result => result?,
        };
        let identity = row.and_then(|row| {
            Some(Identity { pid: row.try_get(0).ok()?, started: row.try_get(1).ok()? })
        });
        Ok(identity.map(Arc::new).map(|identity| {
            let target = Arc::downgrade(&identity);
            Self {
                _identity: identity,
                remote: Arc::new(Signaller { driver: driver.clone(), target }),
            }
        }))
    }
}

struct Signaller {
    driver: Sqlx,
    target: Weak<Identity>,
}

impl Signaller {
    /// The server answers once it has sent the signal, so that cannot hit a later statement.
    async fn signal(&self, function: &str) -> Result<(), BoxError> {
        let mut turn = self.driver.side.turn().await;
        let mut tries = 0;
        while tries < TRIES {
            let inherited = turn.inherit();
            let is_new = inherited.is_none();
            let mut side = match inherited {
                Some(side) => side,
                None => self.driver.login().await?.connect().await?,
            };
            tries += usize::from(is_new);
            let Identity { pid, started } = *self.target.upgrade().ok_or("it is closed")?;
            let sql = format!(
                "{AS_LOGIN}; SELECT pg_catalog.{function}(pid) FROM pg_catalog.pg_stat_get_activity({pid}) WHERE {STARTED} = {started}"
            );
            let found = side.fetch_optional(AssertSqlSafe(sql)).await;
            let done_with =
                if matches!(found, Ok(Some(_))) { turn.pass_on(side) } else { Some(side) };
            if let Some(side) = done_with {
                drop(side.close().await);
            }
            match found {
                Ok(Some(_)) => return Ok(()),
                Err(error) if is_new => return Err(error.into()),
                Ok(None) | Err(_) => {}
            }
        }
        Err("the connection's backend was not found".into())
    }
}

impl Remote for Signaller {
    fn cancel(&self) -> BoxFuture<'_, Result<(), BoxError>> {
        Box::pin(self.signal("pg_cancel_backend"))
    }

    fn cut(&self) -> BoxFuture<'_, ()> {
        Box::pin(async { drop(self.signal("pg_terminate_backend").await) })
    }
}
