//! One run of a transaction's body, from BEGIN to its hooks.

use super::departure;
use super::hooks::{Bequest, Due, Hook};
use super::ledger::{Ledger, Token};
use super::open::{OpenFrame, Opening};
use super::{Options, TransactionBuilder};
use crate::driver::Transactional;
use crate::lease::{Hooks, Kind, Turn};
use crate::pool::trace::record_error;
use crate::scope::{ambient, context, lend_sandbox};
use crate::{Error, ErrorKind, Lent, Pool, Retry, Scope, replica};
use scopeguard::{ScopeGuard, defer};
use std::future::ready;
use std::pin::Pin;
use tracing::{Instrument, Span};

pub(super) struct Attempt<D: Transactional> {
    pub(super) pool: Pool<D>,
    pub(super) options: Options,
    retry: Retry,
    number: u32,
    ledger: Option<Ledger<D>>,
    pub(super) is_outermost: bool,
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
    InDoubt(T, Error, Receipt),
    Unknown(Error),
    /// The second part is what the pool saw.
    Failed(E, Option<Error>),
}

/// What there is to go by if the answer to a COMMIT is lost.
#[derive(Clone, Copy)]
pub(super) struct Receipt {
    token: Option<Token>,
    /// Nothing of the transaction stays unless it commits.
    rolls_back: bool,
}

/// Another attempt is to follow. Dropping this says that none will.
pub(super) struct Again<D: Transactional> {
    cause: Error,
    after_rollback: Option<Due<D>>,
}

impl<T, E: From<Error>> End<T, E> {
    /// `is_real` says that the answer is to a COMMIT, and not to a RELEASE.
    fn of(value: T, answer: Result<(), Error>, is_real: bool, receipt: Receipt) -> Self {
        match answer {
            Ok(()) => Self::Committed(value),
            Err(error) if error.kind() == ErrorKind::OutcomeUnknown && is_real => {
                Self::InDoubt(value, error, receipt)
            }
            Err(error) => failed(error),
        }
    }
}

impl<T, E> End<T, E> {
    pub(super) fn record(&self, span: &Span) {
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

    pub(super) fn due(&self, hooks: Vec<Hook>) -> Option<Due<D>> {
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
            Ok((value, (turn, receipt))) => {
                // Out of the frame first: once COMMIT is sent, cancelling is no rollback.
                let (mut hooks, is_real) = (open.close(), open.frame.depth == 1);
                let bequest = self.bequest(open, &mut hooks);
                let (teller, answer) = departure::listen(&hooks);
                let late_end = async move { End::of((), answer.await, is_real, receipt) };
                let mut hooks = self.hold(hooks, late_end);
                let answer = open.commit(turn, bequest, &mut hooks, teller, self.is_last).await;
                (End::of(value, answer, is_real, receipt), ScopeGuard::into_inner(hooks))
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
        let Again { cause, after_rollback } = match self.settle(ended).await {
            (result, None) => return Some(result),
            (_, Some(again)) => again,
        };
        self.retry.back_off(self.pool.shared(), self.options.site, self.number, &cause).await;
        drop(after_rollback.map(Due::put_off));
        None
    }

    /// Asks the ledger about an outcome that is in doubt, and runs the hooks.
    pub(super) async fn settle<T, E: From<Error>>(
        &self,
        ended: Box<(End<T, E>, Hooks)>,
    ) -> (Result<T, E>, Option<Again<D>>) {
        let ((mut end, mut hooks), retry, number) = (*ended, self.retry, self.number);
        if let (End::InDoubt(_, error, receipt), Some(_)) = (&end, self.ledger) {
            let held = self.hold(hooks, ready(End::InDoubt((), error.clone(), *receipt)));
            end = boxed(|| self.ask_ledger(end)).await;
            hooks = ScopeGuard::into_inner(held);
        }
        end.record(&self.span);
        let (result, cause, spared, hooks) = match end {
            End::Committed(value) => (Ok(value), None, 0, hooks.after_commit),
            End::InDoubt(_, error, _) | End::Unknown(error) => return (Err(error.into()), None),
            End::Failed(error, cause) => {
                let cause = cause.filter(|cause| self.is_outermost && retry.allows(number, cause));
                let spared = if cause.is_some() { hooks.after_rollback.len() } else { 0 };
                (Err(error), cause, spared, hooks.for_rollback(self.is_outermost))
            }
        };
        let mut due = self.due(hooks);
        if let Some(due) = &mut due {
            due.run_all_but(spared).await;
        }
        (result, cause.map(|cause| Again { cause, after_rollback: due }))
    }

    /// Settles an outcome that is in doubt, if there is a ledger and it can say.
    pub(super) async fn ask_ledger<T, E: From<Error>>(&self, end: End<T, E>) -> End<T, E> {
        let (value, error, receipt, ledger) = match (end, self.ledger) {
            (End::InDoubt(value, error, receipt), Some(ledger)) => (value, error, receipt, ledger),
            (end, _) => return end,
        };
        let words =
            "the connection was lost, and the ledger shows that the transaction did not commit";
        match ledger.has_committed(&self.pool, receipt.token, self.options.site).await {
            Some(true) => End::Committed(value),
            Some(false) if receipt.rolls_back => {
                failed(error.restated(ErrorKind::Disconnected, words.to_owned()))
            }
            _ => End::Unknown(error),
        }
    }

    /// Everything between a body's `Ok` and its COMMIT.
    async fn seal(&self, open: &OpenFrame<D>) -> Result<(Turn<D>, Receipt), Error> {
        let token = match self.ledger.filter(|_| !self.options.read_only) {
            Some(ledger) if open.frame.failure().is_none() => {
                let record = || ledger.record(&self.pool, self.options.site);
                Some(ambient::inside(&open.frame, record).await?)
            }
            _ => None,
        };
        let mut turn = open.last_turn().await?;
        let (driver, connection) = (&self.pool.shared().driver, &turn.link()?.connection);
        let receipt = Receipt { token, rolls_back: driver.can_roll_back(connection) };
        Ok((turn, receipt))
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
