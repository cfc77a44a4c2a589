//! What must be true of a connection before a turn may use it.

use super::checkout;
use super::flight::fly;
use super::frame::{self, Frame, Kind};
use super::turn::Turn;
use super::{Loss, Purpose};
use crate::driver::{Driver, Step};
use crate::error::{Error, ErrorKind};
use crate::handoff::gate::Shut;
use futures::future::{Either, select};
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;

impl<D: Driver> Turn<D> {
    /// `None` if the turn was given up meanwhile, and must be asked for again.
    pub(crate) async fn prepare(mut self) -> Result<Option<Self>, Error> {
        if !self.check()? {
            return Ok(Some(self));
        }
        let work = |mut turn: Self| async move {
            let result = match turn.frame.clone() {
                Some(frame) => turn.tidy(&frame).await,
                None => turn.refill().await,
            };
            (turn, result)
        };
        let (turn, result) = Box::pin(fly(self, work)).await;
        result.map(|()| turn)
    }

    /// Fails if nothing may be sent. Otherwise says whether there is I/O to do first.
    fn check(&mut self) -> Result<bool, Error> {
        let shared = &self.lease.shared;
        if let Some(link) = self.token.as_ref().filter(|link| shared.is_closed(link)) {
            let (kind, words) =
                (ErrorKind::Disconnected, "the connection was lost before the statement was sent");
            let error = match shared.close_reason(link) {
                Some((reason, _)) => shared.driver_error(kind, words, reason),
                None => Error::new(kind, words),
            };
            let error = self.committed_unseen().unwrap_or(error);
            return Err(self.disconnected(error));
        }
        let Some(frame) = &self.frame else { return Ok(self.token.is_none()) };
        let depth = usize::from(frame.depth);
        let Some(link) = &mut self.token else {
            frame.fail_all(&self.lease.loss_cause());
            return refuse_if_failed(frame).map(|()| false);
        };
        // Only the driver can tell a rollback from a commit that the pool did not see.
        if !link.session.unverified {
            link.refresh_depth(&shared.driver);
        }
        if link.session.depth < depth {
            frame.fail_all(&Error::new(
                ErrorKind::RolledBack,
                "the server has ended the transaction",
            ));
        }
        refuse_if_failed(frame)?;
        Ok(link.session.unverified || frame.kind == Kind::Sandbox)
    }

    async fn tidy(&mut self, frame: &Arc<Frame>) -> Result<(), Error> {
        let session = &mut self.link()?.session;
        let unverified = std::mem::take(&mut session.unverified);
        if frame.kind != Kind::Sandbox {
            drop(self.step(Step::Verify).await);
            return self.check().map(drop);
        }
        // In a sandbox each lone statement gets a savepoint, which the next turn ends.
        let (depth, failed) = (usize::from(frame.depth), std::mem::take(&mut session.failed));
        if session.depth > depth {
            let is_good = !failed && (!unverified || self.step(Step::Verify).await.is_ok());
            if is_good && self.step(Step::Release { depth: depth + 1 }).await.is_ok() {
                self.link()?.session.depth = depth;
            }
            self.unwind(depth).await;
        }
        if self.hold.purpose != Purpose::Transaction {
            self.step(Step::Savepoint { depth: depth + 1, read_only: false }).await?;
            self.link()?.session.depth = depth + 1;
        }
        self.link()?.session.failed = false;
        Ok(())
    }

    /// Fetches a connection in place of a lost one, unless the owner would miss its state.
    async fn refill(&mut self) -> Result<(), Error> {
        let lease = self.lease.clone();
        let loss = lease.loss.lock().clone();
        let Some(Loss { cause, was_stateful, who }) = loss else { return Err(lease.loss_cause()) };
        if was_stateful {
            let advice = "the session was lost with state in it (a setting, a lock, a raw transaction, or a use of lock()), \
                          so its owner gets no other connection until it ends or calls release()";
            return Err(cause.leads_to(ErrorKind::SessionLost, advice));
        }
        let flight = self.flight.clone();
        let abandoned = poll_fn(|cx| {
            flight.as_ref().map_or(std::task::Poll::Pending, |flight| flight.poll_abandoned(cx))
        });
        let Either::Left((link, _)) =
            select(pin!(checkout::alone(&lease.shared, who)), abandoned).await
        else {
            return Err(frame::dropped(self.hold.site));
        };
        let link = self.token.insert(link?);
        link.spare_loan = None;
        checkout::tether(&lease, link);
        let stamp = link.stamp;
        lease
            .gate
            .apply(|turns| turns.restamp(stamp))
            .map_err(|ending| lease.shut_error(Shut::LoanEnded(ending), self.hold.site))
    }
}

fn refuse_if_failed(frame: &Frame) -> Result<(), Error> {
    frame.failure().map_or(Ok(()), |cause| {
        Err(frame::failed(&cause, "not sent, because the transaction has failed"))
    })
}
