//! Lending a guard's connection to one of sqlx's transactions, until that has been dropped.
//!
//! That tells nobody of its drop, so a task keeps the guard until the connection is back. The scope may
//! have ended by then, so such a guard counts as leaked only once `guard_grace` has run out.

use super::lendable::{GIVE_UP_AFTER, Lendable};
use super::{Sqlx, SqlxConnection};
use crate::OwnedGuard;
use crate::drivers::pg::calls::settle_doubts;
use crate::drivers::pg::client::{Client, settle};
use crate::drivers::pg::outside::Outside;
use crate::drivers::pg::wire::Nesting;
use futures::channel::oneshot;
use futures::future::{Either, select};
use sqlx_core::Error;
use sqlx_core::transaction::Transaction;
use sqlx_postgres::Postgres;
use std::io;
use std::pin::pin;
use std::time::Duration;
use tokio::time::timeout;

/// A rollback that takes longer may be waiting behind a query that was dropped with it.
const CANCEL_AFTER: Duration = Duration::from_millis(200);

/// A task keeps the guard until the connection is back. It also does the BEGIN, since sqlx rolls
/// back two levels when that is cancelled.
pub(super) async fn begin(
    guard: OwnedGuard<Sqlx>,
) -> Result<Transaction<'static, Postgres>, Error> {
    OwnedGuard::expect_late_drop(&guard);
    let done = OwnedGuard::when_done(&guard);
    let (borrower, begun) = oneshot::channel();
    guard.runtime.clone().spawn(async move {
        // Until it is back, the connection counts as lost.
        let mut guard = scopeguard::guard(guard, |guard| {
            if guard.raw.is_none() {
                guard.io.abort();
            }
        });
        if lend(&mut guard, borrower, done).await.is_none() {
            guard.io.abort();
        }
    });
    begun.await.map_err(|_| Error::from(io::Error::from(io::ErrorKind::NotConnected)))?
}

/// `None` if the connection is of no more use.
async fn lend(
    connection: &mut SqlxConnection,
    borrower: oneshot::Sender<Result<Transaction<'static, Postgres>, Error>>,
    done: impl FnOnce(),
) -> Option<()> {
    let needs_spare = connection.depth() == 0;
    if needs_spare {
        connection.count_level().await.ok()?;
        connection.io.guest(|guest| guest.has_spare_level = true);
    }
    connection.io.expose();
    let (lent, dropped, back) = connection.raw.take()?.lend(connection.io.wire.clone());
    drop(borrower.send(Transaction::begin(lent, None).await));
    let (back, dropped) = (pin!(back), pin!(dropped));
    let first = select(back, dropped).await;
    done();
    connection.raw = match first {
        Either::Left((raw, _)) => raw,
        Either::Right((was_open, back)) => {
            let remote = was_open.then(|| connection.io.outside());
            timeout(GIVE_UP_AFTER, hurry(back, remote)).await.ok()?
        }
    };
    // Its ping has reached the wire, so no COPY has been left unread.
    connection.io.guest(|guest| guest.nesting = Nesting::Sound);
    settle(connection).await.ok()?;
    if needs_spare {
        connection.forget_transactions();
    }
    // So that an elastic scope can let go of it.
    timeout(GIVE_UP_AFTER, settle_doubts(connection)).await.ok()?.ok()
}

/// `None` also if a cancel has failed, since it may yet hit a later statement.
async fn hurry(
    back: impl Future<Output = Option<Lendable>>,
    remote: Option<Outside>,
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
