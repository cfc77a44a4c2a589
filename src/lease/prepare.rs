//! What must be true of a connection before a turn may use it.

use super::conclude::NOT_RESET;
use super::{Access, Ending, Frame, Kind, Purpose, Sent, Turn, frame, statement};
use crate::driver::{Effect, Fault, Step, optional};
use crate::pool::Checkout;
use crate::rt::Ordering;
use crate::{Driver, Error, ErrorKind, Session};
use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

const STATE_LOST: &str = "the session was lost with state in it (a setting, a lock, a raw transaction, a use of lock(), \
                          or a call of a volatile function), so its owner gets no other connection until it ends or calls release()";

/// What a turn is for, as far as its connection must be readied for that.
#[derive(Clone)]
pub(crate) struct Needs {
    /// What it may do. `None` for a savepoint's step, which any session will do for.
    pub(crate) next: Option<Effect>,
    pub(crate) session: Option<Session>,
    /// It begins a transaction's second or later attempt.
    pub(crate) is_retry: bool,
    pub(crate) access: Access,
}

impl Needs {
    pub(crate) fn of(next: Effect, session: Option<Session>) -> Self {
        Self { next: Some(next), session, is_retry: false, access: Access::default() }
    }

    /// Whether the driver must ready the connection for `lock()` or `run`.
    fn is_raw<D: Driver>(&self) -> bool {
        self.next == Some(Effect::Unknown) && optional::prepares_for_lock::<D>()
    }
}

impl<D: Driver> Turn<D> {
    /// `None` if the turn was given up meanwhile, and must be asked for again.
    pub(crate) async fn prepare(mut self, needs: &Needs) -> Result<Option<Self>, Error> {
        let access = needs.access;
        if !self.check()?
            && !needs.is_raw::<D>()
            && !self.must_change_level(needs)
            && self.declare_by_deferring(needs)
        {
            return self.admit(access).map(Some);
        }
        let (lease, needs) = (self.lease.clone(), needs.clone());
        let work = async move {
            let result = self.mend(&needs).await.and_then(|()| self.check_not_ended());
            (self, result)
        };
        let (turn, result) = statement::run(&lease, false, work).await;
        result.and_then(|()| turn.map(|turn| turn.admit(access)).transpose())
    }

    /// A lease may end while its turn is readied, and its scope may have another connection by then.
    fn check_not_ended(&self) -> Result<(), Error> {
        let ending = self.lease.state.lock().ending;
        ending.map_or(Ok(()), |ending| Err(self.lease.refusal(ending, self.site)))
    }

    /// Fails if nothing may be sent. Otherwise says whether there is I/O to do first.
    fn check(&mut self) -> Result<bool, Error> {
        self.check_open()?;
        let pool = &self.lease.pool;
        let Some(frame) = &self.frame else {
            let is_untidy = self.link.is_none() || pool.sandbox.is_some();
            return Ok(is_untidy || !self.flush_by_deferring());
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

    async fn mend(&mut self, needs: &Needs) -> Result<(), Error> {
        loop {
            if self.link.is_none() {
                self.refill(needs.is_retry).await.inspect_err(|error| self.stay(error))?;
                self.call.may_move = false;
                self.check_replacement(needs.is_retry).await?;
                self.reopen().await?;
            }
            if let Some(frame) = self.frame.clone() {
                self.tidy(&frame, needs).await?;
                self.change_level(needs).await?;
            } else if self.lease.pool.sandbox.is_some() && !self.tidy_sandboxed(needs).await? {
                continue;
            }
            let readied = async {
                self.flush().await?;
                self.declare(needs).await?;
                self.prepare_for_lock(needs).await
            };
            match readied.await {
                Err(error) if self.call.may_move && error.kind() == ErrorKind::Disconnected => {}
                result => return result.inspect_err(|error| self.stay(error)),
            }
        }
    }

    async fn prepare_for_lock(&mut self, needs: &Needs) -> Result<(), Error> {
        if !needs.is_raw::<D>() {
            return Ok(());
        }
        let pool = self.lease.pool.clone();
        // After a panic in it, nobody knows what the library has been told.
        self.call.must_finish = true;
        let (connection, supervisor) = self.start()?;
        let end = supervisor.run(pool.driver.prepare_for_lock(connection), false).await;
        self.conclude(Sent::Uncommitted, end).await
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
        if self.lease.pool.replica_index().is_some() {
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

    async fn tidy(&mut self, frame: &Arc<Frame>, needs: &Needs) -> Result<(), Error> {
        if frame.kind == Kind::Sandbox {
            self.end_lone_savepoint(frame.depth.into()).await?;
            return self.open_lone_savepoint(frame.depth.into(), needs).await;
        }
        if std::mem::take(&mut self.link()?.session.unverified) {
            drop(self.step(Step::Verify).await);
        }
        self.check().and_then(|_| self.link().map(drop))
    }

    /// Fetches a connection in place of a lost one, unless the owner would miss its state.
    async fn refill(&mut self, is_retry: bool) -> Result<(), Error> {
        let (lease, site) = (&self.lease, self.site);
        // A wait for this replica could outlast it, or close a cycle. The read chooses anew instead.
        if lease.pool.replica_index().is_some() && !lease.standing().has_state {
            let words = format!("the replica's connection is gone: {}", lease.loss_cause());
            return Err(Error::new(ErrorKind::Disconnected, words));
        }
        let owner = || {
            lease.update(|state| match (&state.loss, state.ending) {
                (Some(loss), None) => Ok((loss.owner, loss.session)),
                (_, ending) => Err(ending.unwrap_or(Ending::ScopeEnded)),
            })
        };
        let mut checkout = Checkout::new(&lease.pool);
        let link = poll_fn(|cx| {
            let (owner, lost) = owner().map_err(|ending| lease.refusal(ending, site))?;
            let was_stateful =
                if is_retry { lost.is_stateful_on_retry() } else { lost.is_stateful() };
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
