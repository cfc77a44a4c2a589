//! One run of a transaction's body, from BEGIN to its hooks.

use super::hooks::{Bequest, Due, Hook};
use super::ledger::{Ledger, Token};
use super::open::{OpenFrame, Opening};
use super::{Options, TransactionBuilder};
use crate::driver::Transactional;
use crate::lease::{Hooks, Kind, Turn};
use crate::pool::trace::record_error;
use crate::scope::{ambient, context, lend_sandbox};
use crate::{Error, ErrorKind, Lent, Pool, Retry, Scope, replica};
use futures::future::OptionFuture;
use scopeguard::defer;
use std::pin::Pin;
use tracing::{Instrument, Span};

pub(super) struct Attempt<D: Transactional> {
    pub(super) pool: Pool<D>,
    options: Options,
    retry: Retry,
    number: u32,
    ledger: Option<Ledger<D>>,
    is_outermost: bool,
    /// The checkout exists for this transaction alone.
    pub(super) is_last: bool,
    /// Keeps hooks that finish in the background inside the sandbox, if there is one.
    sandbox: Lent,
    pub(super) span: Span,
}

impl<D: Transactional> Clone for Attempt<D> {
    fn clone(&self) -> Self {
        Self {
            pool: self.pool.clone(),
            sandbox: self.sandbox.clone(),
            span: self.span.clone(),
            ..*self
        }
    }
}

pub(super) enum End<T, E> {
    Committed(T),
    /// COMMIT was sent, so the ledger may know more.
    InDoubt(T, Error, Option<Token>),
    Unknown(Error),
    /// The second part is what the pool saw.
    Failed(E, Option<Error>),
}

impl<T, E> End<T, E> {
    fn record(&self, span: &Span) {
        let (outcome, error) = match self {
            Self::Committed(_) => ("committed", None),
            Self::InDoubt(_, error, _) | Self::Unknown(error) => ("unknown", Some(error)),
            Self::Failed(_, cause) => ("rolled back", cause.as_ref()),
        };
        span.record("outcome", outcome);
        error.inspect(|error| record_error(span, error));
    }
}

// `transact` is on the stack once for each level of nesting. A debug build gives every temporary
// its own room there, so all that comes before or after the body is done elsewhere.
impl<D: Transactional> Attempt<D> {
    pub(super) fn new(builder: &TransactionBuilder<'_, D>, number: u32) -> Self {
        let TransactionBuilder { pool, options, retry, .. } = *builder;
        let is_read = pool.shared().prepares_each_turn() && replica::is_read(pool.shared());
        let options = if is_read { options.for_read(number) } else { options };
        let frame = ambient::frame(pool.shared().family);
        let outer = frame.as_ref().map(|outer| outer.kind);
        let is_real = outer.is_none() && pool.shared().sandbox.is_none();
        let ledger = builder.ledger.filter(|_| is_real);
        let is_outermost = outer.is_none_or(|kind| kind == Kind::Sandbox);
        let is_last = !context::is_scoped();
        let sandbox = frame.map_or_else(Lent::default, lend_sandbox);
        let (span, pool) =
            (pool.shared().transaction_span(is_outermost, number, options.site), pool.clone());
        Self { pool, options, retry, number, ledger, is_outermost, is_last, sandbox, span }
    }

    pub(super) fn scope(&self) -> Scope {
        Scope::for_transaction(self.options.site)
    }

    pub(super) async fn transact<T, E: From<Error>, Fut: Future<Output = Result<T, E>>>(
        &self,
        body: impl FnOnce() -> Fut,
    ) -> Box<(End<T, E>, Hooks)> {
        let open = match boxed(|| self.begin()).await {
            Ok(open) => open,
            Err(error) => return never_begun(error),
        };
        defer!(self.abandon(&open));
        let result = ambient::inside(&open.frame, body).instrument(self.span.clone()).await;
        boxed(|| self.finish(&open, result)).await
    }

    /// A cancellation or a panic leaves the hooks in the frame, and they run in the background.
    pub(super) fn abandon(&self, open: &OpenFrame<D>) {
        if open.frame.open.lock().is_none() {
            return;
        }
        match open.frame.failure() {
            Some(cause) if cause.kind() == ErrorKind::OutcomeUnknown => {
                End::<(), ()>::Unknown(cause).record(&self.span);
            }
            cause => {
                End::<(), ()>::Failed((), cause).record(&self.span);
                drop(self.due(open.close().for_rollback(self.is_outermost)));
            }
        }
    }

    fn due(&self, hooks: Vec<Hook>) -> Option<Due<D>> {
        let hooks = Some(hooks).filter(|hooks| !hooks.is_empty())?.into();
        Some(Due { hooks, pool: self.pool.shared().clone(), sandbox: self.sandbox.clone() })
    }

    pub(super) async fn begin(&self) -> Result<OpenFrame<D>, Error> {
        if let Some(ledger) = self.ledger.filter(|_| !self.options.read_only) {
            boxed(|| ledger.prepare(&self.pool, self.options.site)).await?;
        }
        self.is_last.then(|| replica::Written::mark_lone(self.pool.shared()));
        let opening = if self.number > 1 { Opening::Retry } else { Opening::FirstAttempt };
        let open = OpenFrame::begin(self.pool.shared(), self.options, opening).await?;
        let server = &open.conn.lease().pool;
        server.replica_index().inspect(|_| server.record_server(&self.span));
        Ok(open)
    }

    /// Commits or rolls back.
    pub(super) async fn finish<T, E: From<Error>>(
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
                let bequest = self.bequest(open, &mut hooks);
                let end = match open.commit(turn, bequest, &mut hooks, self.is_last).await {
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

    /// Takes a savepoint's hooks, to be passed on as it is released.
    fn bequest(&self, open: &OpenFrame<D>, hooks: &mut Hooks) -> Option<Bequest<D>> {
        let outer = open.frame.parent.clone().filter(|_| !self.is_outermost)?;
        let mut hooks = std::mem::take(hooks);
        let undo = self.due(Hooks::undoing(&mut hooks));
        Some(Bequest { hooks, undo, outer })
    }

    /// Like [`settle`](Self::settle). `None` calls for another attempt, whose time has come.
    pub(super) async fn settle_or_pause<T, E: From<Error>>(
        &self,
        ended: Box<(End<T, E>, Hooks)>,
    ) -> Option<Result<T, E>> {
        let cause = match self.settle(ended).await {
            (result, None) => return Some(result),
            (_, Some(cause)) => cause,
        };
        self.retry.back_off(self.pool.shared(), self.options.site, self.number, &cause).await;
        None
    }

    /// Asks the ledger about an outcome that is in doubt, and runs the hooks. The second part is
    /// the cause for another attempt, if there is to be one.
    pub(super) async fn settle<T, E: From<Error>>(
        &self,
        ended: Box<(End<T, E>, Hooks)>,
    ) -> (Result<T, E>, Option<Error>) {
        let ((end, hooks), retry, number) = (*ended, self.retry, self.number);
        let end = match (end, self.ledger) {
            (End::InDoubt(value, error, token), Some(ledger)) => {
                match boxed(|| ledger.has_committed(&self.pool, token, self.options.site)).await {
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
        end.record(&self.span);
        let (result, again, hooks) = match end {
            End::Committed(value) => (Ok(value), None, hooks.after_commit),
            End::InDoubt(_, error, _) | End::Unknown(error) => return (Err(error.into()), None),
            End::Failed(error, cause) => {
                let again = cause.filter(|cause| self.is_outermost && retry.allows(number, cause));
                let hooks = hooks.for_rollback(self.is_outermost && again.is_none());
                (Err(error), again, hooks)
            }
        };
        OptionFuture::from(self.due(hooks).map(Due::run)).await;
        (result, again)
    }

    /// Everything between a body's `Ok` and its COMMIT.
    async fn seal(&self, open: &OpenFrame<D>) -> Result<(Turn<D>, Option<Token>), Error> {
        let token = match self.ledger.filter(|_| !self.options.read_only) {
            Some(ledger) if open.frame.failure().is_none() => {
                let record = || ledger.record(&self.pool, self.options.site);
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
