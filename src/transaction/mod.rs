//! Transactions and savepoints, their retries and their hooks.

mod attempt;
mod departure;
mod hooks;
mod idempotent;
mod ledger;
mod open;
mod owned;
mod retry;

pub use owned::Transaction;
pub use retry::Retry;

use crate::api::Pool;
use crate::base::{Error, Site};
use crate::contract::{Isolation, SqlDriver, Transactional};
use crate::scope::ambient;
use attempt::{Attempt, boxed};
use ledger::Ledger;
use std::fmt;
use std::panic::Location;

/// A transaction's options, from [`Pool::transaction_with`].
#[must_use = "call run(), run_once() or begin() to start the transaction"]
pub struct TransactionBuilder<'a, D: Transactional> {
    pool: &'a Pool<D>,
    options: Options,
    retry: Retry,
    ledger: Option<Ledger<D>>,
}

#[derive(Clone, Copy, Debug)]
struct Options {
    site: Site,
    isolation: Option<Isolation>,
    read_only: bool,
    read_write: bool,
    deferrable: bool,
}

impl<D: Transactional> Pool<D> {
    /// Runs `body` in a transaction that everything it calls joins, through this pool or any of the
    /// scope's handles. Inside another transaction it is a savepoint, up to 64 deep.
    ///
    /// `Ok` commits, and `Ok` is returned only if it did commit. `Err` and a panic roll back. So does
    /// a statement that failed or was dropped, even if `body` goes on and returns `Ok`.
    ///
    /// The outermost transaction calls `body` again after a conflict, or when the connection is lost
    /// before COMMIT was sent: see [`Retry`]. Put effects outside the database in
    /// [`after_commit`](Self::after_commit).
    ///
    /// Where `E` cannot be inferred, as before a `?`, end the body with `Ok::<_, MyError>(value)`.
    ///
    /// Cancelling rolls back, unless COMMIT has been sent. Then the pool waits for the outcome, and
    /// runs its hooks in the background. A savepoint whose RELEASE has been sent stays part of the
    /// transaction, and so do its hooks.
    #[track_caller]
    pub fn transaction<T, E, F, Fut>(&self, body: F) -> impl Future<Output = Result<T, E>>
    where
        F: FnMut() -> Fut,
        Fut: Future<Output = Result<T, E>>,
        E: From<Error>,
    {
        self.transaction_with().run(body)
    }

    /// A [`transaction`](Self::transaction) with options.
    #[track_caller]
    pub fn transaction_with(&self) -> TransactionBuilder<'_, D> {
        let options = Options {
            site: Site::caller(),
            isolation: None,
            read_only: false,
            read_write: false,
            deferrable: false,
        };
        TransactionBuilder { pool: self, options, retry: Retry::default(), ledger: None }
    }

    /// Whether the caller is inside a transaction of this pool.
    pub fn in_transaction(&self) -> bool {
        ambient::is_open(self.primary().family)
    }

    /// Fails with [`Misuse`](crate::ErrorKind::Misuse) unless [`Self::in_transaction`] is true.
    #[track_caller]
    pub fn require_transaction(&self) -> Result<(), Error> {
        if self.in_transaction() { Ok(()) } else { Err(outside_transaction(Site::caller())) }
    }
}

impl<D: Transactional> TransactionBuilder<'_, D> {
    /// The isolation level. A nested transaction may not ask for more than the outer one named.
    pub fn isolation(mut self, isolation: Isolation) -> Self {
        self.options.isolation = Some(isolation);
        self
    }

    /// Makes writes fail, in nested transactions too.
    pub fn read_only(mut self) -> Self {
        self.options.read_only = true;
        self
    }

    /// Allows writes where transactions are read-only by default, as under PostgreSQL's
    /// `default_transaction_read_only`. It does not overrule [`read_only`](Self::read_only), a
    /// transaction around this one, or work that is marked as reads.
    pub fn read_write(mut self) -> Self {
        self.options.read_write = true;
        self
    }

    /// Has a transaction that is serializable and read-only wait for a snapshot on which it cannot
    /// meet a conflict, as a long report should. Only PostgreSQL has this. Other servers, other
    /// transactions and nested ones ignore it.
    pub fn deferrable(mut self) -> Self {
        self.options.deferrable = true;
        self
    }

    /// Has it count as begun at this line, for a library that begins transactions on a user's behalf.
    pub fn opened_at(mut self, site: &'static Location<'static>) -> Self {
        self.options.site = Site(site);
        self
    }

    /// How often and how soon to run again. A nested transaction never does.
    pub fn retry(mut self, retry: Retry) -> Self {
        self.retry = retry;
        self
    }

    /// Runs `body` as [`Pool::transaction`] does. Cancelling it does the same, too.
    pub async fn run<T, E, F, Fut>(self, mut body: F) -> Result<T, E>
    where
        F: FnMut() -> Fut,
        Fut: Future<Output = Result<T, E>>,
        E: From<Error>,
    {
        let mut number = 1;
        loop {
            let attempt = Attempt::new(&self, number);
            let ended = boxed(|| attempt.scope().run(attempt.transact(&mut body))).await;
            if let Some(result) = boxed(|| attempt.settle_or_pause(ended)).await {
                return result;
            }
            number += 1;
        }
    }

    /// Runs a body that consumes its inputs, once. Otherwise it is like [`run`](Self::run), also
    /// when cancelled.
    pub fn run_once<T, E: From<Error>>(
        self,
        body: impl Future<Output = Result<T, E>>,
    ) -> impl Future<Output = Result<T, E>> {
        // At once, or this future would keep room for it at every step on its way in.
        let mut body = Some(Box::pin(body));
        self.retry(Retry::never()).run(move || body.take().expect("there is only one attempt"))
    }
}

impl<D: SqlDriver> TransactionBuilder<'_, D> {
    /// Resolves "outcome unknown": the pool finds out whether the transaction committed, and then
    /// returns its result or runs it again.
    ///
    /// It costs one more statement, which writes a token to the table `scopepool_ledger_v1`. The
    /// pool creates that table if it is missing, and prunes it. A nested transaction ignores this.
    pub fn exactly_once(mut self) -> Self {
        self.ledger = Some(Ledger::new());
        self
    }
}

impl<D: Transactional> fmt::Debug for TransactionBuilder<'_, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TransactionBuilder")
            .field("options", &self.options)
            .field("retry", &self.retry)
            .finish_non_exhaustive()
    }
}

fn outside_transaction(site: Site) -> Error {
    let fix = "Wrap the call in pool.transaction(..)";
    Error::misuse(format!("{site} must run inside a transaction. {fix}"))
}
