//! One run of a transaction's body, from BEGIN to its hooks.

use super::departure;
use super::hooks::{Bequest, Due, Hook};
use super::ledger::{Ledger, Token};
use super::open::OpenFrame;
use super::{Options, Retry, TransactionBuilder};
use crate::api::Pool;
use crate::base::{Error, ErrorKind};
use crate::contract::{Isolation, Transactional};
use crate::exec::Work;
use crate::route::is_read;
use crate::scope::{Scope, ambient, context};
use crate::server::{Duty, Hooks, ServerPool, Turn};
use scopeguard::{ScopeGuard, defer};
use std::future::ready;
use std::pin::Pin;
use tracing::{Instrument, Span};

pub(super) struct Attempt<D: Transactional> {
    pub(super) pool: Pool<D>,
    pub(super) options: Options,
    retry: Retry,
    number: u32,
    needs_primary: bool,
    ledger: Option<Ledger<D>>,
    is_outermost: bool,
    /// Its scope exists for this transaction alone.
    pub(super) is_lone: bool,
    pub(super) is_by_hand: bool,
    pub(super) span: Span,
}

impl<D: Transactional> Clone for Attempt<D> {
    fn clone(&self) -> Self {
        Self { pool: self.pool.clone(), span: self.span.clone(), ..*self }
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
    pub(super) fn record(&self, pool: &ServerPool<impl Transactional>, span: &Span) {
        let (outcome, error) = match self {
            Self::Committed(_) => ("committed", None),
            Self::InDoubt(_, error, _) | Self::Unknown(error) => ("unknown", Some(error)),
            Self::Failed(_, cause) => ("rolled back", cause.as_ref()),
        };
        span.record("outcome", outcome);
        if let Some(error) = error {
            pool.record_error(span, error);
        }
    }
}

// `transact` is on the stack once for each level of nesting. A debug build gives every temporary
// its own room there, so all that comes before or after the body is done elsewhere.
impl<D: Transactional> Attempt<D> {
    pub(super) fn new(builder: &TransactionBuilder<'_, D>, number: u32) -> Self {
        let TransactionBuilder { pool, options, retry, .. } = *builder;
        let primary = pool.primary();
        let is_outermost = ambient::frame(primary.family).is_none();
        let ledger = builder.ledger.filter(|_| is_outermost && primary.sandbox.is_none());
        let only_reads = primary.prepares_each_turn() && is_read(primary);
        // A standby has no serializable transactions.
        let needs_primary =
            !options.read_only || options.isolation == Some(Isolation::Serializable);
        Self {
            pool: pool.clone(),
            options: Options { read_only: options.read_only || only_reads, ..options },
            retry,
            number,
            needs_primary,
            ledger,
            is_outermost,
            is_lone: !context::is_scoped(),
            is_by_hand: false,
            span: primary.transaction_span(is_outermost, number, options.site),
        }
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
        let result = open.inside(body).instrument(self.span.clone()).await;
        boxed(|| self.finish(&open, result)).await
    }

    pub(super) fn due(&self, hooks: Vec<Hook>) -> Option<Due<D>> {
        let hooks = Some(hooks).filter(|hooks| !hooks.is_empty())?.into();
        Some(Due { hooks, pool: self.pool.primary().clone() })
    }

    pub(super) async fn begin(&self) -> Result<OpenFrame<D>, Error> {
        if let Some(ledger) = self.ledger.filter(|_| !self.options.read_only) {
            boxed(|| ledger.prepare(&self.pool, self.options.site)).await?;
        }
        if self.is_lone {
            self.pool.servers().mark_scope_as_lone();
        }
        let Self { number: attempt, needs_primary, is_by_hand, .. } = *self;
        let work = Work::Begin { attempt, needs_primary, is_by_hand };
        let open = OpenFrame::begin(self.pool.servers(), self.options, work).await?;
        let server = &open.outer.lease().pool;
        if server.duty == Duty::Reads {
            server.record_server(&self.span);
        }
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
                let mut hooks = open.close();
                let is_real = open.frame.depth == 1;
                let bequest = self.bequest(open, &mut hooks);
                let (teller, answer) = departure::listen(&hooks);
                let late_end = async move { End::of((), answer.await, is_real, receipt) };
                let mut hooks = self.hold(hooks, late_end);
                let answer = open.commit(turn, bequest, &mut hooks, teller).await;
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
        let undo = self.due(hooks.undoing());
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
        self.retry.back_off(self.pool.primary(), self.options.site, self.number, &cause).await;
        None
    }

    /// Asks the ledger about an outcome that is in doubt, and runs the hooks. It also returns
    /// the cause of a failure that calls for another attempt.
    pub(super) async fn settle<T, E: From<Error>>(
        &self,
        ended: Box<(End<T, E>, Hooks)>,
    ) -> (Result<T, E>, Option<Error>) {
        let (mut end, mut hooks) = *ended;
        let retry = self.retry;
        let number = self.number;
        if let (End::InDoubt(_, error, receipt), Some(_)) = (&end, self.ledger) {
            let held = self.hold(hooks, ready(End::InDoubt((), error.clone(), *receipt)));
            end = boxed(|| self.ask_ledger(end)).await;
            hooks = ScopeGuard::into_inner(held);
        }
        end.record(self.pool.primary(), &self.span);
        let (result, cause, hooks) = match end {
            End::Committed(value) => (Ok(value), None, hooks.after_commit),
            End::InDoubt(_, error, _) | End::Unknown(error) => return (Err(error.into()), None),
            End::Failed(error, cause) => {
                let cause = cause.filter(|cause| self.is_outermost && retry.allows(number, cause));
                (Err(error), cause, hooks.undoing())
            }
        };
        if let Some(mut due) = self.due(hooks) {
            due.run().await;
        }
        (result, cause)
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
                Some(open.inside(record).await?)
            }
            _ => None,
        };
        let mut turn = open.last_turn().await?;
        let driver = &self.pool.primary().driver;
        let connection = &turn.link()?.connection;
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
