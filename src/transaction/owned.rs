//! A transaction as a value, for code that begins and ends one in separate calls.

use super::attempt::{Attempt, boxed};
use super::open::OpenFrame;
use super::{Retry, TransactionBuilder};
use crate::api::Pool;
use crate::base::{Error, ErrorKind, Site};
use crate::contract::Transactional;
use crate::exec::Conn;
use crate::scope::{ambient, context};
use std::fmt;
use tracing::Instrument;

/// An open transaction or savepoint, from [`TransactionBuilder::begin`]. Dropping it rolls it back.
///
/// It is not ambient: only calls on [`conn`](Self::conn) and inside [`run`](Self::run) join it. It
/// has its scope's connection until it ends, so that scope's other calls take a second checkout. Those
/// that need state on the first wait, and fail after `lock_timeout`. It never runs again.
#[must_use = "a transaction is rolled back unless it is committed"]
pub struct Transaction<D: Transactional> {
    open: OpenFrame<D>,
    attempt: Attempt<D>,
}

impl<D: Transactional> TransactionBuilder<'_, D> {
    /// Begins a transaction that the caller ends by hand. Inside another it is a savepoint.
    ///
    /// Prefer [`run`](Self::run), which can retry. Cancelling leaves no transaction open.
    pub fn begin(self) -> impl Future<Output = Result<Transaction<D>, Error>> + Send + use<D> {
        let pool = self.pool.clone();
        let options = self.options;
        let ledger = self.ledger;
        async move {
            let builder =
                TransactionBuilder { pool: &pool, options, retry: Retry::never(), ledger };
            let mut attempt = Attempt::new(&builder, 1);
            attempt.is_lone = false;
            attempt.is_by_hand = true;
            let open = boxed(|| attempt.begin()).await?;
            Ok(Transaction { open, attempt })
        }
    }
}

impl<D: Transactional> Transaction<D> {
    /// A handle whose calls run in this transaction. It is revoked when that ends.
    pub fn conn(&self) -> &Conn<D> {
        &self.open.inner
    }

    /// The pool that it belongs to.
    pub fn pool(&self) -> &Pool<D> {
        &self.attempt.pool
    }

    /// Runs `future` with this as the ambient transaction, so that calls on the pool join it.
    ///
    /// Cancelling it leaves the transaction open, though a statement that is dropped fails it.
    pub async fn run<F: Future>(&self, future: F) -> F::Output {
        let inside = async {
            // The caller may be in a savepoint of it already.
            let innermost = self.conn().ticket.frame(self.open.frame.site).ok().flatten();
            let frame = innermost.as_ref().unwrap_or(&self.open.frame);
            ambient::inside(frame, &self.conn().ticket.tie, || future).await
        };
        self.attempt.scope().run(inside.instrument(self.attempt.span.clone())).await
    }

    /// Begins a savepoint inside this transaction, which waits until that has ended.
    ///
    /// Cancelling leaves no savepoint open.
    #[track_caller]
    pub fn begin(&self) -> impl Future<Output = Result<Self, Error>> + Send {
        self.run(self.attempt.pool.transaction_with().begin())
    }

    /// Commits, and runs the hooks. If a statement in it has failed, this rolls back and fails.
    ///
    /// Cancelling rolls back, unless COMMIT has been sent. The hooks then run in the background.
    pub async fn commit(self) -> Result<(), Error> {
        self.end(Ok(())).await
    }

    /// Rolls back, and runs the hooks. It fails only if some of the work may have been committed
    /// behind the pool's back.
    ///
    /// Cancelling rolls back too.
    #[track_caller]
    pub fn rollback(self) -> impl Future<Output = Result<(), Error>> + Send {
        let asked = Error::new(ErrorKind::RolledBack, format!("rolled back at {}", Site::caller()));
        async move {
            let ended = self.end(Err(asked.clone())).await;
            ended.or_else(|error| if error.is_clone_of(&asked) { Ok(()) } else { Err(error) })
        }
    }

    async fn end(self, result: Result<(), Error>) -> Result<(), Error> {
        let attempt = self.attempt.clone();
        let is_lone = !context::is_scoped();
        let finish = async {
            if is_lone {
                attempt.pool.servers().mark_scope_as_lone();
            }
            attempt.finish(&self.open, result).await
        };
        let ended = boxed(|| attempt.scope().run(finish)).await;
        let outer = self.open.frame.parent.clone();
        let tie = self.conn().ticket.tie.clone();
        // The hooks may need the connection.
        drop(self);
        let settle = || attempt.settle(ended);
        match outer {
            Some(outer) => {
                attempt.scope().run(async { ambient::inside(&outer, &tie, settle).await }).await.0
            }
            None => boxed(settle).await.0,
        }
    }
}

impl<D: Transactional> Drop for Transaction<D> {
    fn drop(&mut self) {
        self.attempt.abandon(&self.open);
    }
}

impl<D: Transactional> fmt::Debug for Transaction<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transaction").field("site", &self.open.frame.site.0).finish_non_exhaustive()
    }
}
