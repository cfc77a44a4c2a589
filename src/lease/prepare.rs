//! What must be true of a connection before a turn may use it.

use super::conclude::NOT_RESET;
use super::{Ending, Frame, Kind, Purpose, Sent, Turn, frame, statement};
use crate::driver::{Fault, Step};
use crate::pool::Checkout;
use crate::rt::Ordering;
use crate::{Driver, Error, ErrorKind};
use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

const STATE_LOST: &str = "the session was lost with state in it (a setting, a lock, a raw transaction, or a use of lock()), \
                          so its owner gets no other connection until it ends or calls release()";

impl<D: Driver> Turn<D> {
    /// `None` if the turn was given up meanwhile, and must be asked for again.
    pub(crate) async fn prepare(mut self) -> Result<Option<Self>, Error> {
        if !self.check()? {
            return Ok(Some(self));
        }
        let lease = self.lease.clone();
        let work = async move {
            let result = self.mend().await;
            (self, result)
        };
        let (turn, result) = statement::run(&lease, false, work).await;
        result.map(|()| turn)
    }

    /// Fails if nothing may be sent. Otherwise says whether there is I/O to do first.
    fn check(&mut self) -> Result<bool, Error> {
        self.check_open()?;
        let pool = &self.lease.pool;
        let Some(frame) = &self.frame else {
            return Ok(self.link.is_none() || !self.flush_by_deferring());
        };
        let mut is_untidy = true;
        if let Some(link) = &mut self.link {
            // Only the driver can tell a rollback from a commit that the pool did not see.
            if !link.session.unverified {
                link.refresh_depth(pool);
            }
            if link.session.depth < frame.depth.into() {
                let words = "the server has ended the transaction";
                frame.fail_all(&Error::new(ErrorKind::RolledBack, words));
            }
            is_untidy = link.session.unverified || frame.kind == Kind::Sandbox;
        } else if !self.call.may_move {
            frame.fail_all(&self.lease.loss_cause());
        }
        let refuse = |cause| frame::failed(&cause, "not sent, because the transaction has failed");
        frame.failure().map(refuse).map_or(Ok(()), Err)?;
        Ok(is_untidy || !self.flush_by_deferring())
    }

    /// Gives up a connection that is known to be closed. Fails if the caller would notice.
    fn check_open(&mut self) -> Result<(), Error> {
        let pool = &self.lease.pool;
        let Some(link) = self.link.as_ref().filter(|link| pool.is_closed(link)) else {
            return Ok(());
        };
        let Some((reason, Fault::NotReset)) = pool.close_reason(link) else {
            let words = "the connection was lost before the statement was sent";
            let error = pool.loss_error(link, ErrorKind::Disconnected, words);
            let error = self.committed_unseen().unwrap_or(error);
            return Err(self.disconnected(error));
        };
        // A statement of this transaction may have failed out of sight.
        let is_unverified = link.session.unverified;
        let error = self.lose_unused(pool.driver_error(ErrorKind::Disconnected, NOT_RESET, reason));
        if is_unverified {
            self.stay(&error);
        }
        Ok(())
    }

    async fn mend(&mut self) -> Result<(), Error> {
        loop {
            if self.link.is_none() {
                self.refill().await.inspect_err(|error| self.stay(error))?;
                self.call.may_move = false;
                self.reopen().await?;
            }
            if let Some(frame) = self.frame.clone() {
                self.tidy(&frame).await?;
            }
            match self.flush().await {
                Err(error) if self.call.may_move && error.kind() == ErrorKind::Disconnected => {}
                result => return result.inspect_err(|error| self.stay(error)),
            }
        }
    }

    async fn flush(&mut self) -> Result<(), Error> {
        if self.flush_by_deferring() {
            return Ok(());
        }
        let end = self.send_step(Step::Flush).await?;
        if let Err(error) = self.conclude(Sent::Uncommitted, end).await {
            // Nobody knows which of the steps failed.
            self.frame.iter().filter(|_| !self.call.may_move).for_each(|it| it.fail_all(&error));
            return Err(error);
        }
        self.link().map(|link| link.needs_flush = false)
    }

    /// Whether the turn can be used without a call to send what was deferred.
    fn flush_by_deferring(&mut self) -> bool {
        let needs_flush = self.link.as_ref().is_some_and(|link| link.needs_flush);
        !needs_flush || self.purpose == Purpose::Transaction || self.defer(Step::Flush)
    }

    /// Opens the turn's transactions on a new connection, since nothing has run in them yet.
    async fn reopen(&mut self) -> Result<(), Error> {
        let Some(frame) = self.frame.clone() else { return Ok(()) };
        let steps: Vec<_> = frame.outward().map(Frame::opening_step).collect();
        for step in steps.into_iter().rev() {
            self.link()?.session.open_level();
            self.step(step).await.inspect_err(|error| frame.fail_all(error))?;
        }
        Ok(())
    }

    async fn tidy(&mut self, frame: &Arc<Frame>) -> Result<(), Error> {
        let session = &mut self.link()?.session;
        let unverified = std::mem::take(&mut session.unverified);
        if frame.kind != Kind::Sandbox {
            if unverified {
                drop(self.step(Step::Verify).await);
            }
            return self.check().and_then(|_| self.link().map(drop));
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
        if self.purpose != Purpose::Transaction {
            self.step(Step::Savepoint { depth: depth + 1, read_only: false }).await?;
            self.link()?.session.depth = depth + 1;
        }
        self.link()?.session.failed = false;
        Ok(())
    }

    /// Fetches a connection in place of a lost one, unless the owner would miss its state.
    async fn refill(&mut self) -> Result<(), Error> {
        let (lease, site) = (&self.lease, self.site);
        let owner = || {
            lease.update(|state| match (&state.loss, state.ending) {
                (Some(loss), None) => Ok((loss.owner, loss.was_stateful)),
                (_, ending) => Err(ending.unwrap_or(Ending::ScopeEnded)),
            })
        };
        let mut checkout = Checkout::new(&lease.pool);
        let link = poll_fn(|cx| {
            let (owner, was_stateful) = owner().map_err(|ending| lease.refusal(ending, site))?;
            if was_stateful {
                return Poll::Ready(Err(lease
                    .loss_cause()
                    .leads_to(ErrorKind::SessionLost, STATE_LOST)));
            } else if lease.is_abandoned.load(Ordering::Relaxed) {
                return Poll::Ready(Err(frame::dropped(site)));
            }
            checkout.poll_alone(owner, cx)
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
}
