//! A connection that can be lent to one of sqlx's `Transaction`s.
//!
//! Such a transaction can own nothing but a connection of sqlx's pool. So each connection is opened
//! by a pool of one that is all its own, and which never opens another.

use super::connection::drain;
use crate::drivers::pg::wire::{SharedWire, Status};
use futures::FutureExt;
use futures::channel::oneshot;
use parking_lot::Mutex;
use sqlx_core::Error;
use sqlx_core::connection::Connection;
use sqlx_core::pool::PoolConnection;
use sqlx_core::transaction::TransactionManager;
use sqlx_postgres::{
    PgConnectOptions, PgConnection, PgPool, PgPoolOptions, PgTransactionManager, Postgres,
};
use std::io;
use std::ops::{Deref, DerefMut};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::timeout;

/// A lent connection that is not back this long after its drop is closed.
pub(super) const GIVE_UP_AFTER: Duration = Duration::from_secs(5);
/// The deadlines are those of our own pool.
const NEVER: Duration = Duration::from_secs(10 * 365 * 24 * 60 * 60);
/// No system has such a socket, so a connect to it fails without any I/O.
const NOWHERE: &str = "/\0";
const PRESENT: &str = "the connection is taken out only as its wrapper ends";

/// Where its pool says that the connection has been dropped.
type News = Arc<Mutex<Option<(oneshot::Sender<bool>, SharedWire)>>>;

pub(super) struct Lendable {
    connection: Option<PoolConnection<Postgres>>,
    home: PgPool,
    news: News,
}

impl Lendable {
    pub(super) async fn connect(options: PgConnectOptions) -> Result<Self, Error> {
        let (news, nowhere) = (News::default(), options.clone().socket(NOWHERE));
        let home = pool_of_one(news.clone()).connect_lazy_with(options);
        // The endpoint serves one connect, and anybody may have its address afterwards. So only the
        // first poll gets that address.
        let mut first = pin!(home.acquire());
        let early = first.as_mut().now_or_never();
        home.set_connect_options(nowhere);
        let connection = if let Some(early) = early { early } else { first.await }?;
        Ok(Self { connection: Some(connection), home, news })
    }

    /// Gives the connection, and two futures. The first resolves once it has been dropped, and says
    /// whether a transaction was open then. The second gives it back, if it has survived.
    pub(super) fn lend(
        mut self,
        wire: SharedWire,
    ) -> (PoolConnection<Postgres>, impl Future<Output = bool>, impl Future<Output = Option<Self>>)
    {
        let (home, news, (sender, dropped)) =
            (self.home.clone(), self.news.clone(), oneshot::channel());
        *news.lock() = Some((sender, wire));
        let back =
            async move { Some(Self { connection: Some(home.acquire().await.ok()?), home, news }) };
        (self.connection.take().expect(PRESENT), dropped.map(|was_open| was_open == Ok(true)), back)
    }
}

fn pool_of_one(news: News) -> PgPoolOptions {
    PgPoolOptions::new()
        .max_connections(1)
        .max_lifetime(None)
        .idle_timeout(None)
        .acquire_timeout(NEVER)
        .acquire_slow_threshold(NEVER)
        .test_before_acquire(false)
        .after_release(move |connection, _| {
            let has_rollback_queued = connection.should_flush();
            let (lender, wire) = news.lock().take().unzip();
            lender.map(|lender| lender.send(has_rollback_queued));
            Box::pin(async move {
                // A dropped statement's error may come first, over which sqlx would close the connection.
                timeout(GIVE_UP_AFTER, drain(connection)).await.map_err(io::Error::from)??;
                if let Some(wire) = wire
                    && let Some(guest) = &mut wire.lock().guest
                {
                    if std::mem::take(&mut guest.has_spare_level) && connection.is_in_transaction()
                    {
                        guest.echoes.push_back(Status::Idle);
                        PgTransactionManager::start_rollback(connection);
                    }
                    // sqlx pings next, which is not worth a round trip.
                    guest.echoes.push_back(Status::Idle);
                }
                Ok(true)
            })
        })
}

impl From<Lendable> for PgConnection {
    fn from(mut lendable: Lendable) -> Self {
        lendable.connection.take().expect(PRESENT).detach()
    }
}

/// Otherwise sqlx would spawn a task to take it back, and panic where there is no runtime.
impl Drop for Lendable {
    fn drop(&mut self) {
        drop(self.connection.take().map(PoolConnection::detach));
    }
}

impl Deref for Lendable {
    type Target = PgConnection;

    fn deref(&self) -> &PgConnection {
        self.connection.as_ref().expect(PRESENT)
    }
}

impl DerefMut for Lendable {
    fn deref_mut(&mut self) -> &mut PgConnection {
        self.connection.as_mut().expect(PRESENT)
    }
}
