//! One run of a transaction's body, from BEGIN to its hooks.

use super::Options;
use super::hooks::Due;
use super::ledger::{Ledger, Token};
use super::open::OpenFrame;
use crate::driver::Transactional;
use crate::error::{Error, ErrorKind};
use crate::lease::frame::{Hooks, Kind};
use crate::lease::turn::Turn;
use crate::pool::Pool;
use crate::scope::{Lent, context, lend, scope};
use futures::future::OptionFuture;
use std::pin::Pin;

pub(super) struct Attempt<'a, D: Transactional> {
    pub(super) pool: &'a Pool<D>,
    pub(super) options: Options,
    pub(super) ledger: Option<&'a Ledger<D>>,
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
            drop(Due::new(&self.open.conn.loan.lease.shared, hooks, self.sandbox));
        }
    }
}

impl<D: Transactional> Attempt<'_, D> {
    pub(super) async fn run<T, E, Fut>(self, body: impl FnOnce() -> Fut) -> Result<T, Failure<D, E>>
    where
        Fut: Future<Output = Result<T, E>>,
        E: From<Error>,
    {
        let shared = self.pool.shared();
        let outer = context::frame(shared.id);
        let is_outermost = outer.as_ref().is_none_or(|outer| outer.kind == Kind::Sandbox);
        let ledger = self.ledger.filter(|_| outer.is_none());
        let sandbox = if outer.is_some() && is_outermost { lend() } else { Lent::default() };
        let is_last = !context::is_scoped();
        let (end, hooks) = boxed(|| scope(self.transact(body, ledger, &sandbox, is_last))).await;

        let due = |hooks| if is_outermost { Due::new(shared, hooks, &sandbox) } else { None };
        let end = match (end, ledger) {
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
                cause: cause.filter(|_| is_outermost),
                after_rollback: due(hooks.after_rollback),
            }),
        }
    }

    async fn transact<T, E, Fut>(
        &self,
        body: impl FnOnce() -> Fut,
        ledger: Option<&Ledger<D>>,
        sandbox: &Lent,
        is_last: bool,
    ) -> (End<T, E>, Hooks)
    where
        Fut: Future<Output = Result<T, E>>,
        E: From<Error>,
    {
        let (site, ledger) = (self.options.site, ledger.filter(|_| !self.options.read_only));
        let begin = || async {
            if let Some(ledger) = ledger {
                boxed(|| ledger.prepare(self.pool, site)).await?;
            }
            OpenFrame::begin(self.pool.shared(), self.options, false).await
        };
        let open = match boxed(begin).await {
            Ok(open) => open,
            Err(error) => return (failed(error), Hooks::default()),
        };
        let _on_interrupt = OnInterrupt { open: &open, sandbox };

        let ready = match context::inside(&open.frame, body).await {
            Ok(value) => boxed(|| self.seal(&open, ledger))
                .await
                .map(|sealed| (value, sealed))
                .map_err(E::from),
            Err(error) => Err(error),
        };
        match ready {
            Ok((value, (turn, token))) => {
                // Out of the frame first: once COMMIT is sent, cancelling must run none of them.
                let mut hooks = open.close();
                let end = match boxed(|| open.commit(turn, &mut hooks, is_last)).await {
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
                let end = match boxed(|| open.roll_back()).await {
                    Ok(()) => End::Failed(error, cause),
                    Err(unknown) => End::Unknown(unknown),
                };
                (end, open.close())
            }
        }
    }

    /// Everything between a body's `Ok` and its COMMIT.
    async fn seal(
        &self,
        open: &OpenFrame<D>,
        ledger: Option<&Ledger<D>>,
    ) -> Result<(Turn<D>, Option<Token>), Error> {
        let token = match ledger {
            Some(ledger) if open.frame.failure().is_none() => {
                let record = || ledger.record(self.pool, self.options.site);
                Some(boxed(|| context::inside(&open.frame, record)).await?)
            }
            _ => None,
        };
        Ok((open.last_turn().await?, token))
    }
}

/// Builds a future in a stack frame of its own and moves it to the heap. Otherwise each level of
/// nesting would carry the size of all its steps, which overflows the stack in a debug build.
fn boxed<F: Future>(make: impl FnOnce() -> F) -> Pin<Box<F>> {
    Box::pin(make())
}

fn failed<T, E: From<Error>>(error: Error) -> End<T, E> {
    End::Failed(error.clone().into(), Some(error))
}
