//! The connection of a listener or an advisory lock.
//!
//! Only sqlx's `PgListener` can wait for what a server sends unasked, and it takes its connection
//! from a sqlx pool. So each connection has a private pool, which is used once.

use super::{Sqlx, SqlxError};
use crate::drivers::dedicated::{Dedicates, dedicated_methods};
use crate::listen::Notification;
use futures::future::{pending, select};
use sqlx_core::connection::{ConnectOptions, Connection};
use sqlx_core::executor::Executor;
use sqlx_core::row::Row;
use sqlx_core::sql_str::AssertSqlSafe;
use sqlx_postgres::{PgConnectOptions, PgListener, PgPoolOptions};
use std::io;
use std::pin::pin;
use std::time::Duration;
use tokio::runtime::{Builder, Runtime};
use tokio::time::sleep;

/// The caller sets the deadline.
const NO_LIMIT: Duration = Duration::from_secs(24 * 60 * 60);
const SLOW: Duration = Duration::from_millis(500);

/// It is `None` only while it is dropped.
pub(in crate::drivers) struct Direct(Option<PgListener>);

impl Direct {
    fn listener(&mut self) -> Result<&mut PgListener, sqlx_core::Error> {
        self.0.as_mut().ok_or_else(closed)
    }
}

fn closed() -> sqlx_core::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "connection closed").into()
}

/// sqlx's pool keeps quiet about a server that is down or full, and tries ever more rarely. So when
/// it is slow, a plain connect finds the cause.
async fn hidden_failure(options: &PgConnectOptions) -> Result<PgListener, sqlx_core::Error> {
    sleep(SLOW).await;
    drop(options.connect().await?.close().await);
    pending().await
}

/// A dropped `PgListener` spawns a task that keeps the socket until the server answers, which on a
/// silent network is never. That task is given a runtime which ends at once.
impl Drop for Direct {
    fn drop(&mut self) {
        let runtime = Builder::new_current_thread().build().ok();
        let context = runtime.as_ref().map(Runtime::enter);
        self.0 = None;
        drop(context);
        runtime.into_iter().for_each(Runtime::shutdown_background);
    }
}

impl Dedicates for Sqlx {
    type Raw = Direct;

    fn is_behind_pooler(&self) -> bool {
        self.transaction_pooling
    }

    async fn open(&self) -> Result<Direct, SqlxError> {
        let opening = async {
            let options = self.login().await?;
            let pool = PgPoolOptions::new().max_connections(1).acquire_timeout(NO_LIMIT);
            let pool =
                pool.max_lifetime(None).idle_timeout(None).connect_lazy_with(options.clone());
            let (connecting, failure) = (PgListener::connect_with(&pool), hidden_failure(&options));
            let mut listener = select(pin!(connecting), pin!(failure)).await.factor_first().0?;
            // Its own reconnect would not ask for a new login, or set the session up.
            listener.eager_reconnect(false);
            Ok(Direct(Some(listener)))
        };
        opening.await.map_err(|error| SqlxError::at_login(error, &self.options))
    }

    async fn ask(raw: &mut Direct, sql: &str) -> Result<Option<i64>, SqlxError> {
        let rows = raw.listener()?.fetch_all(AssertSqlSafe(sql)).await?;
        Ok(rows.last().map(|row| row.try_get(0)).transpose()?)
    }

    async fn receive(raw: &mut Direct) -> Result<Notification, SqlxError> {
        let it = raw.listener()?.try_recv().await?.ok_or_else(closed)?;
        Ok(Notification { channel: it.channel().to_owned(), payload: it.payload().to_owned() })
    }
}

dedicated_methods!(Sqlx);
