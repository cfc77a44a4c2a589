//! Running one driver call: its deadline, its abandonment, and what its result means.

use super::flight::{self, Flight};
use super::frame;
use super::turn::Turn;
use crate::driver::{Driver, Fault, Remote, Step};
use crate::error::{Error, ErrorKind};
use crate::handoff::queue::Host;
use crate::runtime::shared::Shared;
use crate::runtime::stop::{BRIEF, stop};
use crate::sync::{AtomicBool, Ordering};
use futures::FutureExt;
use futures::future::OptionFuture;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::Poll;
use std::time::Duration;
use tokio::time::timeout;

pub(crate) enum Outcome<T, E> {
    Finished(Result<T, E>),
    /// It ran past `statement_timeout`, and the server answered the cancel with this.
    TimedOut(E),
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
    ) -> Outcome<T, D::Error> {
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
            Ok(result) => Outcome::Finished(result),
            Err(true) => Box::pin(self.stop_late(work)).await,
            Err(false) => {
                let stopped = stop(
                    work,
                    self.remote.filter(|_| may_be_cancelled).map(|remote| || remote.cancel()),
                    BRIEF,
                );
                let result = Box::pin(timeout(self.shared.config.cleanup_timeout, stopped)).await;
                result.ok().flatten().map_or(Outcome::Stuck { timed_out: false }, Outcome::Finished)
            }
        }
    }

    /// The cancel doubles as a probe, which tells a slow statement from a dead network.
    async fn stop_late<T, F: Future<Output = Result<T, D::Error>>>(
        &self,
        work: Pin<&mut F>,
    ) -> Outcome<T, D::Error> {
        let Some(remote) = self.remote else { return Outcome::Stuck { timed_out: true } };
        let answered = AtomicBool::new(false);
        let cancel = || remote.cancel().inspect(|_| answered.store(true, Ordering::Relaxed));
        match timeout(self.shared.config.ping_timeout, stop(work, Some(cancel), Duration::ZERO))
            .await
        {
            Ok(Some(Ok(value))) => Outcome::Finished(Ok(value)),
            Ok(Some(Err(error))) => Outcome::TimedOut(error),
            Err(_) if !answered.load(Ordering::Relaxed) => Outcome::Silent,
            Ok(None) | Err(_) => Outcome::Stuck { timed_out: true },
        }
    }
}

impl<D: Driver> Turn<D> {
    /// Marks a call as begun. Its [`Outcome`] must go to [`conclude`](Self::conclude).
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
        let outcome = watched.run(supervisor.run(work(connection), true)).await;
        self.conclude(outcome)
    }

    /// Runs a transaction step. It is never cancelled for want of a caller.
    pub(crate) async fn step(&mut self, step: Step) -> Result<(), Error> {
        let Some(run) = self.link()?.control.as_ref().map(|control| control.step) else {
            return Ok(());
        };
        // After a panic in it, nobody knows which levels the server has open.
        self.must_finish = true;
        let (connection, supervisor) = self.start()?;
        let work = run(&supervisor.shared.driver, connection, step);
        let outcome = supervisor.run(work, false).await;
        self.conclude(outcome)
    }

    /// Acts on a call's outcome, before anyone else can have the turn.
    pub(crate) fn conclude<T>(&mut self, outcome: Outcome<T, D::Error>) -> Result<T, Error> {
        self.must_finish = false;
        let shared = &self.lease.shared;
        let too_slow = || {
            format!(
                "the statement ran past statement_timeout ({:?})",
                shared.config.statement_timeout.unwrap_or_default()
            )
        };
        let (driver_error, context) = match outcome {
            Outcome::Finished(Ok(value)) => {
                self.link()?.session.unsettled = false;
                return Ok(value);
            }
            Outcome::Finished(Err(error)) => (error, None),
            Outcome::TimedOut(error) => (error, Some(too_slow())),
            Outcome::Silent => {
                let error = Error::new(
                    ErrorKind::Disconnected,
                    format!(
                        "the connection was lost: {}, and the server answered nothing",
                        too_slow()
                    ),
                );
                return Err(self.disconnected(error));
            }
            Outcome::Stuck { timed_out: true } => {
                let error = Error::new(
                    ErrorKind::StatementTimeout,
                    format!("{}, and its connection was closed", too_slow()),
                );
                return Err(self.lose(error));
            }
            Outcome::Stuck { timed_out: false } => {
                return Err(self.lose(frame::dropped(self.hold.site)));
            }
        };
        Err(self.failed(driver_error, context))
    }

    fn failed(&mut self, cause: D::Error, timeout: Option<String>) -> Error {
        let shared = self.lease.shared.clone();
        let Some(link) = &mut self.token else { return self.lease.loss_cause() };
        link.session.unsettled = false;
        let asked_for_read_only =
            link.session.is_stateful() || self.frame.as_ref().is_some_and(|frame| frame.read_only);
        let fault = match shared.classify(&cause) {
            Fault::OutcomeUnknown => Fault::OutcomeUnknown,
            _ if shared.is_closed(link) => Fault::Disconnected,
            Fault::ReadOnly if asked_for_read_only => Fault::Other,
            fault => fault,
        };
        link.session.failed |= fault != Fault::Harmless;
        let (kind, context) = match (&timeout, fault) {
            (Some(context), _) => (ErrorKind::StatementTimeout, context.as_str()),
            (None, Fault::Disconnected) => (ErrorKind::Disconnected, "the connection was lost"),
            (None, Fault::OutcomeUnknown) => (ErrorKind::OutcomeUnknown, "outcome unknown"),
            (None, Fault::ReadOnly) => (ErrorKind::ReadOnly, "the server no longer takes writes"),
            (None, Fault::Conflict) => (ErrorKind::Conflict, ""),
            (None, _) => (ErrorKind::Statement, ""),
        };
        let error = shared.driver_error(kind, context, cause);
        match (fault, &self.frame) {
            (Fault::Disconnected | Fault::OutcomeUnknown, _) => return self.disconnected(error),
            (Fault::ReadOnly, _) => {
                shared.apply(|machine, effects| machine.retire_all(effects));
                return self.lose(error);
            }
            (Fault::Conflict, Some(frame)) => frame.fail_transaction(&error),
            (Fault::Harmless, _) | (_, None) => {}
            (_, Some(frame)) => frame.fail(&error),
        }
        error
    }

    /// Loses the connection, and has its siblings checked.
    pub(super) fn disconnected(&mut self, error: Error) -> Error {
        self.lease.shared.apply(|machine, effects| machine.suspect_all(effects));
        self.lose(error)
    }
}
