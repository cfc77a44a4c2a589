//! Giving an owner a new connection in place of a lost one, unless it would miss its state.

use super::{Ending, Frame, Needs, Turn, frame};
use crate::base::{Error, ErrorKind};
use crate::contract::{Driver, Occasion};
use crate::rt::Ordering;
use crate::server::{Checkout, Duty, Priority, Request};
use std::future::poll_fn;
use std::task::Poll;

const STATE_LOST: &str = "the session was lost with state in it (a setting, a lock, a raw transaction, a use of lock(), \
                          or a call of a volatile function), so its owner gets no other connection until it ends or calls release()";

impl<D: Driver> Turn<D> {
    /// Fetches a connection in place of a lost one, unless the owner would miss its state.
    pub(super) async fn refill(&mut self, needs: &Needs) -> Result<(), Error> {
        let lease = &self.lease;
        let site = self.site;
        // A wait for this server could outlast it, or close a cycle. The read chooses anew instead.
        if lease.pool.duty == Duty::Reads && !lease.condition().has_state {
            let words = format!("the standby's connection is gone: {}", lease.loss_cause());
            return Err(Error::new(ErrorKind::Disconnected, words));
        }
        let owner = || {
            lease.update(|state| match (&state.loss, state.ending) {
                (Some(loss), None) => Ok((loss.owner, loss.session)),
                (_, ending) => Err(ending.unwrap_or(Ending::ScopeEnded)),
            })
        };
        // A second checkout keeps its priority, or it could wait for its own caller.
        let callers = lease.calling_scopes();
        let held = (!callers.is_empty()).then(|| lease.pool.priority_behind(&callers, 0)).flatten();
        let priority = Priority::new(needs.is_urgent).max(held.unwrap_or(Priority::ORDINARY));
        let mut checkout = Checkout::new(&lease.pool);
        checkout.mark_as_admitted();
        let link = poll_fn(|cx| {
            let (owner, lost) = owner().map_err(|ending| lease.refusal(ending, site))?;
            let was_stateful =
                if needs.is_retry { lost.is_stateful_on_retry() } else { lost.is_stateful() };
            if was_stateful {
                return Poll::Ready(Err(lease
                    .loss_cause()
                    .leads_to(ErrorKind::SessionLost, STATE_LOST)));
            } else if lease.is_abandoned.load(Ordering::Relaxed) {
                return Poll::Ready(Err(frame::dropped(site)));
            }
            checkout.poll_alone(Request { who: owner, priority }, cx)
        });
        let link = self.link.insert(link.await?);
        link.spare = None;
        lease.pool.attach(link.stamp, lease);
        let ending = lease.update(|state| {
            state.stamp = link.stamp;
            state.ending
        });
        ending.map_or(Ok(()), |ending| Err(lease.refusal(ending, site)))
    }

    /// Asks the driver, which knows of triggers and functions that could have set state.
    pub(super) async fn check_replacement(&mut self, is_retry: bool) -> Result<(), Error> {
        let lost = self.lease.state.lock().loss.as_ref().map(|loss| loss.session);
        let Some(earlier) = lost.and_then(|lost| lost.unrepeated_usage(is_retry)) else {
            return Ok(());
        };
        let lease = self.lease.clone();
        let occasion = Occasion::Replacement(earlier);
        if lease.pool.sandbox.is_some() || !lease.needs_preparing(self.link()?, occasion) {
            return Ok(());
        }
        // Until the driver has answered, a loss of this connection too must not hide the first.
        let fresh = self.link()?.session;
        self.link()?.session.record_hidden_state();
        let Err(error) = self.let_driver_prepare(occasion).await else {
            return self.link().map(|link| link.session = fresh);
        };
        let words =
            "the session was lost, and its owner gets no other until it ends or calls release()";
        let error = error.leads_to(ErrorKind::SessionLost, words);
        if let Some(link) = self.give_up(error.clone()) {
            lease.pool.recycle(link);
        }
        Err(error)
    }

    /// Opens the turn's transactions on a new connection, since nothing has run in them yet.
    pub(super) async fn reopen(&mut self) -> Result<(), Error> {
        let Some(frame) = self.frame.clone() else { return Ok(()) };
        if self.lease.pool.duty == Duty::Reads {
            // The server may have restarted with less than the transaction must see.
            let error = self.lease.loss_cause();
            frame.fail_all(&error);
            return Err(error);
        }
        let steps: Vec<_> = frame.outward().map(Frame::opening_step).collect();
        for step in steps.into_iter().rev() {
            self.link()?.session.open_level(false);
            self.step(step).await.inspect_err(|error| frame.fail_all(error))?;
        }
        Ok(())
    }
}
