//! Resetting a session, if possible in the same flight as the owner's last statement.

use super::connection::PostgresConnection;
use crate::driver::Usage;
use crate::drivers::postgres_rules::END_ANY_TRANSACTION;
use futures::future::{join, try_join3};
use futures::{FutureExt, TryStreamExt};
use std::future::poll_fn;
use std::mem;
use std::pin::{Pin, pin};
use std::task::Poll;
use tokio_postgres::{Client, Error, SimpleQueryStream};

pub(super) enum EarlyReset {
    No,
    /// It should follow the next request.
    Wanted,
    /// Its answer is still to be read.
    Sent(Pin<Box<SimpleQueryStream>>),
}

impl EarlyReset {
    /// Something more must run, as when a stale statement is prepared again, so a reset that has
    /// been sent no longer counts.
    pub(super) fn postpone(&mut self) {
        if matches!(self, Self::Sent(_)) {
            *self = Self::Wanted;
        }
    }
}

impl PostgresConnection {
    /// Only a plain session is sure to be outside a transaction after its last statement.
    pub(super) fn expect_reset(&mut self, usage: Usage) {
        if usage.is_plain() {
            self.early_reset = EarlyReset::Wanted;
        }
    }

    pub(super) fn cancel_early_reset(&mut self) {
        self.early_reset = EarlyReset::No;
    }

    /// Runs a request that is queued whole at its first poll, with any early reset behind it.
    pub(super) async fn send<T>(&mut self, request: impl AsyncFnOnce(&Client) -> T) -> T {
        self.early_reset.postpone();
        let mut request = pin!(request(&self.client));
        if matches!(self.early_reset, EarlyReset::Wanted) {
            // If it is answered at once, it never reached the server.
            if let Poll::Ready(output) = poll_fn(|cx| Poll::Ready(request.as_mut().poll(cx))).await
            {
                return output;
            }
            if let Some(Ok(answer)) =
                self.client.simple_query_raw(&self.io.reset_sql).now_or_never()
            {
                self.early_reset = EarlyReset::Sent(Box::pin(answer));
            }
        }
        request.await
    }

    pub(super) async fn reset(&mut self, usage: Usage) -> Result<(), Error> {
        self.seen.note_reset();
        if self.seen.take_outdated() {
            self.client.clear_type_cache();
        }
        (self.in_transaction, self.in_raw_transaction) = (false, false);
        self.cache.session_was_reset();
        if !usage.is_plain() {
            self.io.listener.send_replace(None);
        }
        match mem::replace(&mut self.early_reset, EarlyReset::No) {
            EarlyReset::Sent(answer) if usage.is_plain() => {
                answer.try_for_each(async |_| Ok(())).await
            }
            _ if usage.is_plain() => self.batch_execute(&self.io.reset_sql).await,
            early => {
                drop(early);
                Box::pin(self.reset_thoroughly()).await
            }
        }
    }

    /// Each request is queued at its first poll, so they all travel in one flight.
    async fn reset_thoroughly(&self) -> Result<(), Error> {
        let [begin, rollback] = END_ANY_TRANSACTION.map(|sql| self.batch_execute(sql));
        let Some(find_prepared) = &self.find_prepared else {
            return join(begin, rollback).await.1;
        };
        let rest = try_join3(
            rollback,
            self.batch_execute(&self.io.reset_sql),
            self.query(find_prepared, &[]),
        );
        let ((), (), leftovers) = join(begin, rest).await.1?;
        for row in leftovers {
            self.batch_execute(row.try_get(0)?).await?;
        }
        Ok(())
    }
}
