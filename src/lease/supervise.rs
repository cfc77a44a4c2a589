//! Running one driver call: its deadline and its abandonment.

use super::outcome::Sent;
use super::{Lease, Turn, statement};
use crate::driver::{BoxFuture, Driver, Remote, Step};
use crate::error::Error;
use crate::pool::Shared;
use crate::pool::stop::{BRIEF, stop};
use crate::rt::{AtomicBool, Ordering};
use futures::FutureExt;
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
    lease: &'a Lease<D>,
    remote: Option<&'a dyn Remote>,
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
        let Shared { executor, config, .. } = &*self.lease.pool;
        let mut timer = config.statement_timeout.map(|limit| Box::pin(executor.sleep(limit)));
        let finished = poll_fn(|cx| match work.as_mut().poll(cx) {
            Poll::Pending if self.lease.is_abandoned.load(Ordering::Relaxed) => {
                Poll::Ready(Err(false))
            }
            Poll::Pending => {
                timer.as_mut().map_or(Poll::Pending, |it| it.poll_unpin(cx).map(|()| Err(true)))
            }
            Poll::Ready(result) => Poll::Ready(Ok(result)),
        });
        let is_late = match finished.await {
            Ok(result) => return End::Finished(result),
            Err(is_late) => is_late,
        };
        *self.must_finish = true;
        if is_late {
            Box::pin(self.stop_late(work)).await
        } else {
            Box::pin(self.stop_abandoned(work, may_be_cancelled)).await
        }
    }

    async fn stop_abandoned<T, F: Future<Output = Result<T, D::Error>>>(
        &self,
        work: Pin<&mut F>,
        may_be_cancelled: bool,
    ) -> End<T, D::Error> {
        let Shared { executor, config, .. } = &*self.lease.pool;
        let cancel = self.remote.filter(|_| may_be_cancelled).map(|remote| || remote.cancel());
        let stopped = executor.timeout(config.cleanup_timeout, stop(executor, work, cancel, BRIEF));
        stopped.await.flatten().map_or(End::Stuck { timed_out: false }, End::Finished)
    }

    /// The cancel doubles as a probe, which tells a slow statement from a dead network.
    async fn stop_late<T, F: Future<Output = Result<T, D::Error>>>(
        &self,
        work: Pin<&mut F>,
    ) -> End<T, D::Error> {
        let Some(remote) = self.remote else { return End::Stuck { timed_out: true } };
        let answered = AtomicBool::new(false);
        let cancel = || remote.cancel().inspect(|_| answered.store(true, Ordering::Relaxed));
        let Shared { executor, config, .. } = &*self.lease.pool;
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
        let link = self.link.as_mut().ok_or_else(|| self.lease.loss_cause())?;
        link.session.unsettled = true;
        let supervisor = Supervisor {
            lease: &self.lease,
            remote: link.remote.as_deref(),
            must_finish: &mut self.must_finish,
        };
        Ok((&mut link.connection, supervisor))
    }

    /// A call that owns its data, for [`statement::run`].
    // Not an `async fn`, which would keep its arguments twice.
    #[inline]
    pub(crate) fn run_owned<T: Send>(
        mut self,
        work: impl for<'c> FnOnce(&'c mut D::Connection) -> BoxFuture<'c, Result<T, D::Error>> + Send,
    ) -> impl Future<Output = (Self, Result<T, Error>)> + Send {
        async move {
            let end = match self.start() {
                Ok((connection, supervisor)) => supervisor.run(work(connection), true).await,
                Err(error) => return (self, Err(error)),
            };
            let result = match self.sift(self.statement(), end) {
                Ok(value) => Ok(value),
                Err(trouble) => Err(Box::pin(self.look_into(trouble)).await),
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
        let work = run(&supervisor.lease.pool.driver, connection, step);
        Ok(supervisor.run(work, false).await)
    }
}
