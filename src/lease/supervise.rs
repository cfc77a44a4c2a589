//! Running one driver call: its deadline and its abandonment.

use super::flight::{self, Flight};
use super::outcome::Sent;
use super::turn::Turn;
use crate::driver::{Driver, Remote, Step};
use crate::error::Error;
use crate::runtime::shared::Shared;
use crate::runtime::stop::{BRIEF, stop};
use crate::sync::{AtomicBool, Ordering};
use futures::FutureExt;
use futures::future::OptionFuture;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::Poll;
use std::time::Duration;

/// How a call ended.
pub(crate) enum End<T, E> {
    Finished(Result<T, E>),
    /// It ran past `statement_timeout`, and ended with this once it was cancelled.
    TimedOut(Result<T, E>),
    /// It ran past `statement_timeout`, and the server answered nothing, not even the cancel.
    Silent,
    /// It could not be stopped, and may still be running.
    Stuck {
        timed_out: bool,
    },
}

/// Watches over one call on a connection.
pub(crate) struct Supervisor<'a, D: Driver> {
    shared: &'a Shared<D>,
    remote: Option<&'a dyn Remote>,
    /// `None` if nobody ever waited for the result.
    flight: Option<&'a Flight>,
    /// Set before a cancel, which could hit a later statement unless it is seen through.
    must_finish: &'a mut bool,
}

impl<D: Driver> Supervisor<'_, D> {
    /// Work whose caller has gone is cancelled if it `may_be_cancelled`, and else waited for.
    pub(crate) async fn run<T>(
        self,
        work: impl Future<Output = Result<T, D::Error>>,
        may_be_cancelled: bool,
    ) -> End<T, D::Error> {
        let mut work = pin!(work);
        let limit = self.shared.config.statement_timeout;
        let mut timer =
            pin!(OptionFuture::from(limit.map(|limit| self.shared.executor.sleep(limit))));
        let race = poll_fn(|cx| {
            if let Poll::Ready(result) = work.as_mut().poll(cx) {
                Poll::Ready(Ok(result))
            } else if self.flight.is_none_or(|flight| flight.poll_abandoned(cx).is_ready()) {
                Poll::Ready(Err(false))
            } else if let Poll::Ready(Some(())) = timer.as_mut().poll(cx) {
                Poll::Ready(Err(true))
            } else {
                Poll::Pending
            }
        });
        let result = race.await;
        *self.must_finish |= result.is_err();
        match result {
            Ok(result) => End::Finished(result),
            Err(true) => Box::pin(self.stop_late(work)).await,
            Err(false) => {
                let Shared { executor, config, .. } = self.shared;
                let cancel = self.remote.filter(|_| may_be_cancelled).map(|it| || it.cancel());
                let stopped = stop(executor, work, cancel, BRIEF);
                let result = Box::pin(executor.timeout(config.cleanup_timeout, stopped)).await;
                result.flatten().map_or(End::Stuck { timed_out: false }, End::Finished)
            }
        }
    }

    /// The cancel doubles as a probe, which tells a slow statement from a dead network.
    async fn stop_late<T, F: Future<Output = Result<T, D::Error>>>(
        &self,
        work: Pin<&mut F>,
    ) -> End<T, D::Error> {
        let Some(remote) = self.remote else { return End::Stuck { timed_out: true } };
        let answered = AtomicBool::new(false);
        let cancel = || remote.cancel().inspect(|_| answered.store(true, Ordering::Relaxed));
        let Shared { executor, config, .. } = self.shared;
        let stopped = stop(executor, work, Some(cancel), Duration::ZERO);
        match executor.timeout(config.ping_timeout, stopped).await {
            Some(Some(result)) => End::TimedOut(result),
            None if !answered.load(Ordering::Relaxed) => End::Silent,
            Some(None) | None => End::Stuck { timed_out: true },
        }
    }
}

impl<D: Driver> Turn<D> {
    /// Marks a call as begun. Its [`End`] must go to [`conclude`](Self::conclude).
    pub(crate) fn start(&mut self) -> Result<(&mut D::Connection, Supervisor<'_, D>), Error> {
        let link = self.token.as_mut().ok_or_else(|| self.lease.loss_cause())?;
        link.session.unsettled = true;
        let supervisor = Supervisor {
            shared: &self.lease.shared,
            remote: link.remote.as_deref(),
            flight: self.flight.as_deref(),
            must_finish: &mut self.must_finish,
        };
        Ok((&mut link.connection, supervisor))
    }

    /// Runs a call that borrows from its caller. Dropping it leaves the rest to the janitor.
    pub(crate) async fn run_borrowed<T>(
        &mut self,
        work: impl AsyncFnOnce(&mut D::Connection) -> Result<T, D::Error>,
    ) -> Result<T, Error> {
        let watched = flight::watch(self);
        let (connection, supervisor) = self.start()?;
        let end = watched.run(supervisor.run(work(connection), true)).await;
        self.conclude(self.statement(), end).await
    }

    /// Runs a transaction step. It is never cancelled for want of a caller.
    pub(crate) async fn step(&mut self, step: Step) -> Result<(), Error> {
        let end = self.send_step(step).await?;
        let sent = if step == Step::Commit { Sent::Commit } else { Sent::Uncommitted };
        self.conclude(sent, end).await
    }

    pub(super) async fn send_step(&mut self, step: Step) -> Result<End<(), D::Error>, Error> {
        let Some(run) = self.link()?.control.as_ref().map(|control| control.step) else {
            return Ok(End::Finished(Ok(())));
        };
        // After a panic in it, nobody knows which levels the server has open.
        self.must_finish = true;
        let (connection, supervisor) = self.start()?;
        let work = run(&supervisor.shared.driver, connection, step);
        Ok(supervisor.run(work, false).await)
    }
}
