//! Lending a guard's connection to one of sqlx's transactions, until that has been dropped.

use super::Sqlx;
use super::lendable::{GIVE_UP_AFTER, Lendable};
use crate::OwnedGuard;
use crate::driver::Remote;
use futures::channel::oneshot;
use futures::future::{Either, select};
use sqlx_core::Error;
use sqlx_core::transaction::Transaction;
use sqlx_postgres::Postgres;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::timeout;

/// A rollback that takes longer may be waiting behind a query that was dropped with it.
const CANCEL_AFTER: Duration = Duration::from_millis(200);

/// A task keeps the guard until the connection is back. It also does the BEGIN, since sqlx rolls
/// back two levels when that is cancelled.
pub(super) async fn begin(
    mut guard: OwnedGuard<Sqlx>,
) -> Result<Transaction<'static, Postgres>, Error> {
    OwnedGuard::expect_late_drop(&guard);
    guard.was_exposed = true;
    let ((lent, dropped, back), (sender, begun)) = (guard.raw.take()?.lend(), oneshot::channel());
    guard.raw.runtime.clone().spawn(async move {
        drop(sender.send(Transaction::begin(lent, None).await));
        let remote = guard.backend.as_ref().map(|backend| backend.remote.clone());
        guard.raw.connection = match select(pin!(back), pin!(dropped)).await {
            Either::Left((connection, _)) => connection,
            Either::Right((was_open, back)) => {
                let settled = settle(back, remote.filter(|_| was_open));
                timeout(GIVE_UP_AFTER, settled).await.ok().flatten()
            }
        };
    });
    begun.await.map_err(|_| Error::WorkerCrashed)?
}

/// `None` also if a cancel has failed, since it may yet hit a later statement.
async fn settle(
    back: impl Future<Output = Option<Lendable>>,
    remote: Option<Arc<dyn Remote>>,
) -> Option<Lendable> {
    let Some(remote) = remote else { return back.await };
    let mut back = pin!(back);
    loop {
        match timeout(CANCEL_AFTER, &mut back).await {
            Ok(connection) => return connection,
            Err(_) => remote.cancel().await.ok()?,
        }
    }
}
