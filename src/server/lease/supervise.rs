//! Running one driver call: its deadline and its abandonment.

use super::{Lease, Purpose, Sent, Turn, Verdict, statement};
use crate::base::Error;
use crate::contract::{BoxFuture, Driver, Fault, Remote, Step};
use crate::rt::{AtomicBool, Ordering};
use crate::server::ServerPool;
use crate::server::pool::{BRIEF, stop};
use futures::FutureExt;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::Poll;
use std::time::Duration;

/// A commit may wait long for a standby. But a silent network must not keep its slot for ever.
const ANSWER_WITHIN: Duration = Duration::from_secs(60);

/// What a turn knows of its latest call.
#[derive(Default)]
pub(super) struct Call {
    /// If it does not finish, no ping can show that the connection is fit for use.
    pub(super) must_finish: bool,
    /// It ran past `statement_timeout` or was in a deadlock, and was cancelled.
    pub(super) timed_out: bool,
    /// It was the watchdog that ended it, whose verdict says why.
    pub(super) is_judged: bool,
    /// Its connection proved not to be reset, and the turn may go on with another. If it does not,
    /// its transaction fails.
    pub(super) may_move: bool,
    /// It is not stopped for want of a caller, as long as its transaction is open.
    pub(super) runs_on: bool,
    /// Hooks depend on how it ends.
    pub(super) needs_answer: bool,
}

/// Why a call has no value for its caller.
pub(super) enum Trouble<E> {
    Error(E, Fault),
    /// It ran past `statement_timeout`, and the server answered nothing, not even the cancel. Or the
    /// watchdog has found it lost.
    Silent,
    /// It was not seen to end, and may still be running.
    Stuck,
    /// The same, after its caller had gone.
    Dropped,
}

/// Why a call is stopped.
#[derive(Clone, Copy, PartialEq)]
enum Cause {
    Abandoned,
    Late,
    Lost,
    Deadlock,
}

/// The driver's result, if one came.
pub(super) type End<T, E> = Result<Result<T, E>, Trouble<E>>;

/// Watches over one call on a connection.
pub(super) struct Supervisor<'a, D: Driver> {
    pub(super) lease: &'a Lease<D>,
    pub(super) remote: Option<&'a dyn Remote>,
    pub(super) call: &'a mut Call,
}

impl<D: Driver> Supervisor<'_, D> {
    /// Work whose caller has gone is cancelled if it `may_be_cancelled`, and else waited for.
    #[inline]
    pub(super) async fn run<T>(
        self,
        work: impl Future<Output = Result<T, D::Error>>,
        may_be_cancelled: bool,
    ) -> End<T, D::Error> {
        let mut work = pin!(work);
        let ServerPool { executor, config, .. } = &*self.lease.pool;
        let mut timer = config.statement_timeout.map(|limit| Box::pin(executor.sleep(limit)));
        let finished = poll_fn(|cx| {
            // First, since the watchdog's cut would pass for an error that says less.
            if self.lease.is_interrupted.load(Ordering::Relaxed)
                && let Some(verdict) = self.lease.verdict()
            {
                let is_lost = matches!(verdict, Verdict::Lost(_));
                return Poll::Ready(Err(if is_lost { Cause::Lost } else { Cause::Deadlock }));
            }
            match work.as_mut().poll(cx) {
                Poll::Ready(result) => Poll::Ready(Ok(result)),
                _ if self.lease.is_abandoned.load(Ordering::Relaxed) && !self.runs_on() => {
                    Poll::Ready(Err(Cause::Abandoned))
                }
                _ => timer
                    .as_mut()
                    .map_or(Poll::Pending, |it| it.poll_unpin(cx).map(|()| Err(Cause::Late))),
            }
        });
        match finished.await {
            Ok(result) => Ok(result),
            Err(cause) => Box::pin(self.stop(work, cause, may_be_cancelled)).await,
        }
    }

    fn runs_on(&self) -> bool {
        self.call.runs_on && self.lease.update(|state| state.ending.is_none() && !state.must_unwind)
    }

    async fn stop<T, F: Future<Output = Result<T, D::Error>>>(
        self,
        work: Pin<&mut F>,
        cause: Cause,
        may_be_cancelled: bool,
    ) -> End<T, D::Error> {
        let ServerPool { executor, config, .. } = &*self.lease.pool;
        // A cancel could hit a later statement unless it is seen through.
        self.call.must_finish = true;
        self.call.timed_out |= cause != Cause::Abandoned;
        self.call.is_judged = matches!(cause, Cause::Lost | Cause::Deadlock);
        self.lease.expect_cancel();
        if cause == Cause::Lost {
            return Err(Trouble::Silent);
        } else if cause == Cause::Abandoned {
            let cancel = self.remote.filter(|_| may_be_cancelled).map(|remote| || remote.cancel());
            let stopped = stop(executor, work, cancel, BRIEF);
            let least = if self.call.needs_answer { ANSWER_WITHIN } else { Duration::ZERO };
            let limit = config.cleanup_timeout.max(least);
            return executor.timeout(limit, stopped).await.flatten().ok_or(Trouble::Dropped);
        }
        // The cancel doubles as a probe, which tells a slow statement from a dead network.
        let remote = self.remote.ok_or(Trouble::Stuck)?;
        let answered = AtomicBool::new(false);
        let cancel = || remote.cancel().inspect(|_| answered.store(true, Ordering::Relaxed));
        let stopped = stop(executor, work, Some(cancel), Duration::ZERO);
        match executor.timeout(config.ping_timeout, stopped).await {
            None if !answered.load(Ordering::Relaxed) => Err(Trouble::Silent),
            result => result.flatten().ok_or(Trouble::Stuck),
        }
    }
}

impl<D: Driver> Turn<D> {
    /// Marks a call as begun. Its [`End`] must go to [`conclude`](Self::conclude).
    pub(super) fn start(&mut self) -> Result<(&mut D::Connection, Supervisor<'_, D>), Error> {
        let link = self.link.as_mut().ok_or_else(|| self.lease.loss_cause())?;
        link.session.begin_call();
        // The server may open a stream after a cancel, and only then send the error.
        self.call.timed_out &= self.purpose == Purpose::Stream;
        let supervisor =
            Supervisor { lease: &self.lease, remote: link.remote.as_deref(), call: &mut self.call };
        Ok((&mut link.connection, supervisor))
    }

    /// A call that owns its data, for [`statement::run`].
    #[expect(clippy::manual_async_fn, reason = "that would keep its arguments twice")]
    pub(crate) fn run_owned<T: Send>(
        mut self,
        work: impl for<'c> FnOnce(&'c mut D::Connection) -> BoxFuture<'c, Result<T, D::Error>> + Send,
    ) -> impl Future<Output = (Self, Result<T, Error>)> + Send {
        async move {
            let end = match self.start() {
                Ok((connection, supervisor)) => supervisor.run(work(connection), true).await,
                Err(error) => return (self, Err(error)),
            };
            let result = match self.sift(end) {
                Ok(value) => Ok(value),
                Err(trouble) => Err(Box::pin(self.look_into(self.statement(), trouble)).await),
            };
            (self, result)
        }
    }

    /// Runs a call that borrows from its caller. Dropping it leaves the rest to a clean-up.
    pub(crate) async fn run_borrowed<T>(
        &mut self,
        work: impl AsyncFnOnce(&mut D::Connection) -> Result<T, D::Error>,
    ) -> Result<T, Error> {
        let lease = self.lease.clone();
        let (connection, supervisor) = self.start()?;
        let end = statement::in_view(&lease, supervisor.run(work(connection), true)).await;
        self.conclude(self.statement(), end).await
    }

    /// Whether the driver will take care of a transaction step without a call.
    pub(crate) fn defer(&mut self, step: Step) -> bool {
        let ServerPool { driver, step_calls, .. } = &*self.lease.pool;
        let (Some(calls), Some(link)) = (step_calls.get(), &mut self.link) else { return false };
        // After a panic in it, nobody knows which levels the server will open.
        link.session.begin_call();
        self.call.must_finish = true;
        let is_deferred = (calls.defer_step)(driver, &mut link.connection, step);
        link.session.end_call();
        self.call.must_finish = false;
        if is_deferred {
            link.needs_flush = step != Step::Flush;
        }
        is_deferred
    }

    /// Runs a transaction step, or has it deferred.
    pub(crate) async fn step(&mut self, step: Step) -> Result<(), Error> {
        if self.defer(step) { Ok(()) } else { self.run_step(step).await }
    }

    /// Runs a transaction step. It is never cancelled for want of a caller.
    pub(crate) async fn run_step(&mut self, step: Step) -> Result<(), Error> {
        let end = self.send_step(step).await?;
        // A transaction that may only read has nothing to commit.
        let sent = if step == Step::Commit && !self.forbids_writes() {
            Sent::Commit
        } else {
            Sent::Uncommitted
        };
        self.conclude(sent, end).await.inspect_err(|error| self.stay(error))
    }

    pub(super) async fn send_step(&mut self, step: Step) -> Result<End<(), D::Error>, Error> {
        self.link()?.session.record_step();
        let Some(run) = self.lease.pool.step_calls.get().map(|calls| calls.step) else {
            return Ok(Ok(Ok(())));
        };
        // After a panic in it, nobody knows which levels the server has open.
        self.call.must_finish = true;
        let (connection, supervisor) = self.start()?;
        let work = run(&supervisor.lease.pool.driver, connection, step);
        Ok(supervisor.run(work, false).await)
    }
}
