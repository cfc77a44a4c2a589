//! Having the turn on a lent connection.

use super::flight::Flight;
use super::frame::{self, Frame};
use super::{Hold, Lease, Loss, Purpose, Token, janitor, patience};
use crate::driver::Driver;
use crate::error::{Error, ErrorKind};
use crate::handoff::gate::Arrival;
use crate::handoff::queue::Host;
use crate::machine::lending::Condition;
use crate::machine::turns::{Level, Returned};
use crate::runtime::link::Link;
use crate::runtime::who::Who;
use std::sync::Arc;

/// Dropping it passes the turn on, by way of the janitor if a call was left unfinished.
pub(crate) struct Turn<D: Driver> {
    pub(crate) lease: Arc<Lease<D>>,
    pub(super) token: Token<D>,
    pub(crate) frame: Option<Arc<Frame>>,
    pub(crate) hold: Hold,
    pub(super) flight: Option<Arc<Flight>>,
    pub(super) duty: Duty,
    /// If the current call does not finish, no ping can show that the connection is fit for use.
    pub(super) must_finish: bool,
    /// The last call succeeded, though it had been cancelled for running past `statement_timeout`.
    pub(super) timed_out: bool,
}

#[derive(PartialEq)]
pub(super) enum Duty {
    Ordinary,
    /// The janitor has it. Whatever that leaves unfinished cannot be mended.
    Mending,
    /// The turn has been handed on by other means.
    Discharged,
}

impl<D: Driver> Lease<D> {
    /// Waits for the turn. The connection may still need [`prepare`](Turn::prepare).
    pub(crate) async fn wait_for_turn(
        self: &Arc<Self>,
        frame: Option<&Arc<Frame>>,
        hold: Hold,
    ) -> Result<Turn<D>, Error> {
        let level = frame.map_or(Level::BASE, |frame| frame.level);
        let token =
            match self.gate.arrive(level, hold).map_err(|shut| self.shut_error(shut, hold.site))? {
                Arrival::Admitted(token) => token,
                Arrival::Waiting(waiting) => Box::pin(patience::wait(self, waiting, hold)).await?,
            };
        Ok(Turn::new(self.clone(), token, frame.cloned(), hold))
    }

    /// Waits for the turn, with the connection ready for use.
    pub(crate) async fn take_turn(
        self: &Arc<Self>,
        frame: Option<&Arc<Frame>>,
        hold: Hold,
    ) -> Result<Turn<D>, Error> {
        loop {
            if let Some(turn) = self.wait_for_turn(frame, hold).await?.prepare().await? {
                return Ok(turn);
            }
        }
    }

    /// Ends a frame that will not commit. Returns the turn to roll it back with, if that is free.
    /// If not, the janitor rolls back as soon as it is.
    pub(crate) fn abandon(self: &Arc<Self>, frame: &Frame) -> Option<(Turn<D>, usize)> {
        // Not the janitor's hold: the caller may leak this turn, and then the reaper must cut it.
        let hold = Hold {
            site: frame.site,
            task: tokio::task::try_id(),
            purpose: Purpose::Transaction,
            depth: frame.depth - 1,
        };
        let Returned::Unwind(token, depth) =
            self.gate.apply(|turns| turns.abandon_level(frame.level, hold))
        else {
            return None;
        };
        Some((Turn::new(self.clone(), token, frame.parent.clone(), hold), depth))
    }

    pub(super) fn loss_cause(&self) -> Error {
        let cause = self.loss.lock().as_ref().map(|loss| loss.cause.clone());
        cause.unwrap_or_else(|| Error::new(ErrorKind::Disconnected, "the connection was lost"))
    }
}

impl<D: Driver> Turn<D> {
    pub(super) fn new(
        lease: Arc<Lease<D>>,
        token: Token<D>,
        frame: Option<Arc<Frame>>,
        hold: Hold,
    ) -> Self {
        let (flight, duty) = (None, Duty::Ordinary);
        Self { lease, token, frame, hold, flight, duty, must_finish: false, timed_out: false }
    }

    pub(crate) fn link(&mut self) -> Result<&mut Link<D>, Error> {
        self.token.as_deref_mut().ok_or_else(|| self.lease.loss_cause())
    }

    /// The caller takes over the duty to put the token back.
    pub(crate) fn into_link(mut self) -> Result<Box<Link<D>>, Error> {
        let link = self.token.take().ok_or_else(|| self.lease.loss_cause())?;
        self.duty = Duty::Discharged;
        Ok(link)
    }

    /// Gives the connection up, and with it any transaction. Returns `cause`.
    pub(crate) fn lose(&mut self, cause: Error) -> Error {
        if let Some(frame) = &self.frame {
            frame.fail_all(&cause);
        }
        if let Some(link) = self.token.take() {
            let shared = &self.lease.shared;
            let who = shared
                .apply(|machine, _| machine.borrower(link.stamp))
                .map_or_else(|| Who::unscoped(self.hold.site), |(who, _)| who);
            let loss = Loss { cause: cause.clone(), was_stateful: link.session.is_stateful(), who };
            let earlier = self.lease.loss.lock().replace(loss);
            drop(earlier);
            shared.give_back(link.stamp, link, Condition::Broken);
        }
        cause
    }

    /// Rolls back in the background, until `depth` levels are open.
    pub(crate) fn unwind_later(self, depth: usize) {
        self.lease.gate.apply(|turns| turns.set_holder(Hold::JANITOR));
        janitor::dispatch(self, Some(depth));
    }
}

impl<D: Driver> Drop for Turn<D> {
    fn drop(&mut self) {
        let unfinished = self.token.as_mut().filter(|link| link.session.unsettled);
        match (&self.duty, unfinished) {
            (Duty::Discharged, _) => return,
            (_, None) => {}
            (Duty::Ordinary, Some(link)) if !self.must_finish => {
                link.session.failed = true;
                if let Some(frame) = &self.frame {
                    frame.fail_dropped(self.hold.site);
                }
                self.lease.gate.apply(|turns| turns.set_holder(Hold::JANITOR));
                return janitor::dispatch(
                    Self::new(self.lease.clone(), self.token.take(), self.frame.take(), self.hold),
                    None,
                );
            }
            (_, Some(_)) => drop(self.lose(frame::dropped(self.hold.site))),
        }
        self.lease.put_back(self.token.take());
    }
}
