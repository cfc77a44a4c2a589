//! One run of a transaction's body, from BEGIN to its hooks.

use super::hooks::{Due, Hook};
use super::ledger::{Ledger, Token};
use super::open::{OpenFrame, Opening};
use super::{Options, TransactionBuilder};
use crate::driver::Transactional;
use crate::lease::{Hooks, Kind, Turn};
use crate::scope::{ambient, context};
use crate::{Error, ErrorKind, Lent, Pool, Retry, lend};
use futures::future::OptionFuture;
use scopeguard::defer;
use std::pin::Pin;

pub(super) struct Attempt<'a, D: Transactional> {
    pool: &'a Pool<D>,
    options: Options,
    retry: Retry,
    number: u32,
    ledger: Option<&'a Ledger<D>>,
    is_outermost: bool,
    /// The checkout exists for this transaction alone.
    is_last: bool,
    /// Keeps hooks that finish in the background inside the sandbox, if there is one.
    sandbox: Lent,
}

pub(super) enum End<T, E> {
    Committed(T),
    /// COMMIT was sent, so the ledger may know more.
    InDoubt(T, Error, Option<Token>),
    Unknown(Error),
    /// The second part is what the pool saw.
    Failed(E, Option<Error>),
}

// `transact` is on the stack once for each level of nesting. A debug build gives every temporary
// its own room there, so all that comes before or after the body is done elsewhere.
impl<'a, D: Transactional> Attempt<'a, D> {
    pub(super) fn new(builder: &'a TransactionBuilder<'a, D>, number: u32) -> Self {
        let TransactionBuilder { pool, options, retry, .. } = *builder;
        let outer = ambient::frame(pool.shared().id).map(|outer| outer.kind);
        let is_real = outer.is_none() && pool.shared().sandbox.is_none();
        let ledger = builder.ledger.as_ref().filter(|_| is_real);
        let is_outermost = outer.is_none_or(|kind| kind == Kind::Sandbox);
        let is_last = !context::is_scoped();
        let sandbox = if outer == Some(Kind::Sandbox) { lend() } else { Lent::default() };
        Self { pool, options, retry, number, ledger, is_outermost, is_last, sandbox }
    }

    pub(super) async fn transact<T, E: From<Error>, Fut: Future<Output = Result<T, E>>>(
        &self,
        body: impl FnOnce() -> Fut,
    ) -> Box<(End<T, E>, Hooks)> {
        let open = match boxed(|| self.begin()).await {
            Ok(open) => open,
            Err(error) => return never_begun(error),
        };
        // A cancellation or a panic leaves these in the frame, and they run in the background.
        defer!(drop(self.due(open.close().after_rollback)));
        let result = ambient::inside(&open.frame, body).await;
        boxed(|| self.finish(&open, result)).await
    }

    fn due(&self, hooks: Vec<Hook>) -> Option<Due<D>> {
        let hooks = Some(hooks).filter(|hooks| self.is_outermost && !hooks.is_empty())?.into();
        Some(Due { hooks, pool: self.pool.shared().clone(), sandbox: self.sandbox.clone() })
    }

    async fn begin(&self) -> Result<OpenFrame<D>, Error> {
        if let Some(ledger) = self.ledger.filter(|_| !self.options.read_only) {
            boxed(|| ledger.prepare(self.pool, self.options.site)).await?;
        }
        let opening = if self.number > 1 { Opening::Retry } else { Opening::FirstAttempt };
        OpenFrame::begin(self.pool.shared(), self.options, opening).await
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
                let end = open
                    .roll_back()
                    .await
                    .map(|()| End::Failed(error, cause.or_else(|| open.frame.failure())));
                (end.unwrap_or_else(End::Unknown), open.close())
            }
        })
    }

    /// Asks the ledger about an outcome that is in doubt, and runs the hooks. `None` calls for
    /// another attempt.
    pub(super) async fn settle<T, E: From<Error>>(
        &self,
        ended: Box<(End<T, E>, Hooks)>,
    ) -> Option<Result<T, E>> {
        let ((end, hooks), retry, number) = (*ended, self.retry, self.number);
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
        let (result, hooks) = match end {
            End::Committed(value) => (Ok(value), hooks.after_commit),
            End::InDoubt(_, error, _) | End::Unknown(error) => return Some(Err(error.into())),
            End::Failed(error, Some(cause))
                if self.is_outermost && retry.allows(number, &cause) =>
            {
                drop((error, hooks));
                retry.back_off(self.pool.shared(), self.options.site, number, &cause).await;
                return None;
            }
            End::Failed(error, _) => (Err(error), hooks.after_rollback),
        };
        OptionFuture::from(self.due(hooks).map(Due::run)).await;
        Some(result)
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
