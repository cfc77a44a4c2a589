//! One run of a transaction's body, from BEGIN to its hooks.

use super::Options;
use super::hooks::Due;
use super::ledger::{Ledger, Token};
use super::open::OpenFrame;
use crate::driver::Transactional;
use crate::error::{Error, ErrorKind};
use crate::lease::Turn;
use crate::lease::frame::{Hooks, Kind};
use crate::pool::Pool;
use crate::scope::{Lent, ambient, context, lend, scope};
use futures::future::OptionFuture;
use std::pin::Pin;

pub(super) struct Attempt<'a, D: Transactional> {
    pool: &'a Pool<D>,
    options: Options,
    ledger: Option<&'a Ledger<D>>,
    is_outermost: bool,
    /// The checkout exists for this transaction alone.
    is_last: bool,
    /// Keeps hooks that finish in the background inside the sandbox, if there is one.
    sandbox: Lent,
}

impl<'a, D: Transactional> Attempt<'a, D> {
    pub(super) fn new(pool: &'a Pool<D>, options: Options, ledger: Option<&'a Ledger<D>>) -> Self {
        let outer = ambient::frame(pool.shared().id).map(|outer| outer.kind);
        Self {
            pool,
            options,
            ledger: ledger.filter(|_| outer.is_none()),
            is_outermost: outer.is_none_or(|kind| kind == Kind::Sandbox),
            is_last: !context::is_scoped(),
            sandbox: if outer == Some(Kind::Sandbox) { lend() } else { Lent::default() },
        }
    }
}

/// An attempt that did not commit, or is not known to have.
pub(super) struct Failure<D: Transactional, E> {
    error: E,
    /// What the pool saw go wrong, however the body wrapped it. `None` in a nested transaction.
    pub(super) cause: Option<Error>,
    after_rollback: Option<Due<D>>,
}

impl<D: Transactional, E> Failure<D, E> {
    /// It is the last attempt.
    pub(super) async fn conclude(self) -> E {
        if let Some(hooks) = self.after_rollback {
            hooks.run().await;
        }
        self.error
    }

    /// Another attempt follows.
    pub(super) fn forget(self) {
        self.after_rollback.into_iter().for_each(Due::discard);
    }
}

enum End<T, E> {
    Committed(T),
    /// COMMIT was sent, so the ledger may know more.
    InDoubt(T, Error, Option<Token>),
    Unknown(Error),
    /// The second part is what the pool saw.
    Failed(E, Option<Error>),
}

/// Runs the after-rollback hooks if the attempt is cancelled or panics while they are in the frame.
struct OnInterrupt<'a, D: Transactional> {
    open: &'a OpenFrame<D>,
    sandbox: &'a Lent,
}

impl<D: Transactional> Drop for OnInterrupt<'_, D> {
    fn drop(&mut self) {
        let hooks = self.open.close().after_rollback;
        if self.open.frame.kind == Kind::Transaction {
            drop(Due::new(&self.open.conn.lease().pool, hooks, self.sandbox));
        }
    }
}

// `run` and `transact` are on the stack once for each level of nesting. A debug build gives every
// temporary its own room there, so all that comes before or after the body is done elsewhere.
impl<D: Transactional> Attempt<'_, D> {
    pub(super) async fn run<T, E, Fut>(self, body: impl FnOnce() -> Fut) -> Result<T, Failure<D, E>>
    where
        Fut: Future<Output = Result<T, E>>,
        E: From<Error>,
    {
        let ended = boxed(|| scope(self.transact(body))).await;
        boxed(|| self.settle(ended)).await
    }

    async fn transact<T, E, Fut>(&self, body: impl FnOnce() -> Fut) -> Box<(End<T, E>, Hooks)>
    where
        Fut: Future<Output = Result<T, E>>,
        E: From<Error>,
    {
        let open = match boxed(|| self.begin()).await {
            Ok(open) => open,
            Err(error) => return never_begun(error),
        };
        let _on_interrupt = OnInterrupt { open: &open, sandbox: &self.sandbox };
        let result = ambient::inside(&open.frame, body).await;
        boxed(|| self.finish(&open, result)).await
    }

    async fn begin(&self) -> Result<OpenFrame<D>, Error> {
        if let Some(ledger) = self.ledger.filter(|_| !self.options.read_only) {
            boxed(|| ledger.prepare(self.pool, self.options.site)).await?;
        }
        OpenFrame::begin(self.pool.shared(), self.options, false).await
    }

    /// Commits or rolls back.
    async fn finish<T, E: From<Error>>(
        &self,
        open: &OpenFrame<D>,
        result: Result<T, E>,
    ) -> Box<(End<T, E>, Hooks)> {
        let sealed = match result {
            Ok(value) => self.seal(open).await.map(|sealed| (value, sealed)).map_err(E::from),
            Err(error) => Err(error),
        };
        Box::new(match sealed {
            Ok((value, (turn, token))) => {
                // Out of the frame first: once COMMIT is sent, cancelling must run none of them.
                let mut hooks = open.close();
                let end = match open.commit(turn, &mut hooks, self.is_last).await {
                    Ok(()) => End::Committed(value),
                    Err(error)
                        if error.kind() == ErrorKind::OutcomeUnknown && open.frame.depth == 1 =>
                    {
                        End::InDoubt(value, error, token)
                    }
                    Err(error) => failed(error),
                };
                (end, hooks)
            }
            Err(error) => {
                let cause = open.frame.failure();
                let rolled_back = open.roll_back().await;
                (
                    rolled_back.map_or_else(End::Unknown, |()| End::Failed(error, cause)),
                    open.close(),
                )
            }
        })
    }

    /// Asks the ledger about an outcome that is in doubt, and runs the hooks of a commit.
    async fn settle<T, E: From<Error>>(
        &self,
        ended: Box<(End<T, E>, Hooks)>,
    ) -> Result<T, Failure<D, E>> {
        let (end, hooks) = *ended;
        let shared = self.pool.shared();
        let due =
            |hooks| self.is_outermost.then(|| Due::new(shared, hooks, &self.sandbox)).flatten();
        let end = match (end, self.ledger) {
            (End::InDoubt(value, error, token), Some(ledger)) => {
                match boxed(|| ledger.has_committed(self.pool, token, self.options.site)).await {
                    Some(true) => End::Committed(value),
                    Some(false) => failed(error.restated(
                        ErrorKind::Disconnected,
                        "the connection was lost, and the ledger shows that the transaction did not commit".to_owned(),
                    )),
                    None => End::Unknown(error),
                }
            }
            (end, _) => end,
        };
        match end {
            End::Committed(value) => {
                OptionFuture::from(due(hooks.after_commit).map(Due::run)).await;
                Ok(value)
            }
            End::InDoubt(_, error, _) | End::Unknown(error) => {
                Err(Failure { error: error.into(), cause: None, after_rollback: None })
            }
            End::Failed(error, cause) => Err(Failure {
                error,
                cause: cause.filter(|_| self.is_outermost),
                after_rollback: due(hooks.after_rollback),
            }),
        }
    }

    /// Everything between a body's `Ok` and its COMMIT.
    async fn seal(&self, open: &OpenFrame<D>) -> Result<(Turn<D>, Option<Token>), Error> {
        let token = match self.ledger.filter(|_| !self.options.read_only) {
            Some(ledger) if open.frame.failure().is_none() => {
                let record = || ledger.record(self.pool, self.options.site);
                Some(ambient::inside(&open.frame, record).await?)
            }
            _ => None,
        };
        Ok((open.last_turn().await?, token))
    }
}

/// Builds a future in a stack frame of its own and moves it to the heap. Otherwise each level of
/// nesting would carry the size of all its steps, which overflows the stack in a debug build.
pub(super) fn boxed<F: Future>(make: impl FnOnce() -> F) -> Pin<Box<F>> {
    Box::pin(make())
}

fn failed<T, E: From<Error>>(error: Error) -> End<T, E> {
    End::Failed(error.clone().into(), Some(error))
}

fn never_begun<T, E: From<Error>>(error: Error) -> Box<(End<T, E>, Hooks)> {
    Box::new((failed(error), Hooks::default()))
}
