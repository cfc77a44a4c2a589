//! What must be true of a connection before a turn may use it.
//!
//! A driver may put off a reset, a BEGIN, a SAVEPOINT or a RELEASE, and is offered `Step::Flush` before
//! the connection is next used. If that reset fails, nothing of the new owner's has run. So the turn
//! fetches another connection and opens its frames there. If the turn ends first, they fail.

use super::conclude::NOT_RESET;
use super::{Access, Sent, Turn, frame, statement};
use crate::base::{Error, ErrorKind, Session};
use crate::contract::{Driver, Effect, Fault, Occasion, Step};
use futures::future::OptionFuture;

/// What a turn is for, as far as its connection must be readied for that.
#[derive(Clone)]
pub(crate) struct Needs {
    /// What it may do. `None` for a savepoint's step, which any session will do for.
    pub(crate) next: Option<Effect>,
    pub(crate) session: Option<Session>,
    /// It begins a transaction's second or later attempt.
    pub(crate) is_retry: bool,
    /// For a checkout in place of a lost connection.
    pub(crate) is_urgent: bool,
    pub(crate) access: Access,
    /// It may follow others in a flight.
    pub(crate) shares: bool,
}

impl<D: Driver> Turn<D> {
    /// `None` if the turn was given up meanwhile, and must be asked for again.
    pub(crate) async fn prepare(mut self, needs: &Needs) -> Result<Option<Self>, Error> {
        let access = needs.access;
        if self.is_boarding() {
            if self.can_follow(needs) {
                return Ok(Some(self));
            }
            self = self.step_back().wait().await?;
        }
        if !self.check()?
            && !self.must_prepare_for_lock(needs)
            && !self.must_change_level(needs)
            && self.declare_by_deferring(needs)
        {
            return self.with_access(access).map(Some);
        }
        let lease = self.lease.clone();
        let needs = needs.clone();
        let work = async move {
            let result = self.mend(&needs).await.and_then(|()| self.check_not_ended());
            (self, result)
        };
        let (turn, result) = statement::run(&lease, false, work).await;
        result.and_then(|()| turn.map(|turn| turn.with_access(access)).transpose())
    }

    fn with_access(mut self, access: Access) -> Result<Self, Error> {
        self.link()?.session.set_turn_read_only(access != Access::ReadWrite);
        Ok(self)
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
            if !link.session.is_unverified() {
                link.refresh_depth(pool);
            }
            if link.session.depth() < usize::from(frame.depth) {
                let words = "the server has ended the transaction";
                frame.fail_all(&Error::new(ErrorKind::RolledBack, words));
            }
            is_untidy = link.session.is_unverified();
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
        let is_unverified = link.session.is_unverified();
        let error = self.lose_unused(pool.driver_error(ErrorKind::Disconnected, NOT_RESET, reason));
        if is_unverified {
            self.stay(&error);
        }
        Ok(())
    }

    async fn mend(&mut self, needs: &Needs) -> Result<(), Error> {
        loop {
            if self.link.is_none() {
                self.refill(needs).await.inspect_err(|error| self.stay(error))?;
                self.call.may_move = false;
                self.check_replacement(needs.is_retry).await?;
                self.reopen().await?;
            }
            if self.frame.is_some() {
                self.verify().await?;
                self.change_level(needs).await?;
            } else if self.lease.pool.sandbox.is_some() && !self.tidy_sandboxed(needs).await? {
                continue;
            }
            let readied = async {
                self.flush().await?;
                self.declare(needs).await?;
                match self.must_prepare_for_lock(needs) {
                    true => self.let_driver_prepare(Occasion::Lock).await,
                    false => Ok(()),
                }
            };
            match readied.await {
                Err(error) if self.call.may_move && error.kind() == ErrorKind::Disconnected => {}
                result => return result.inspect_err(|error| self.stay(error)),
            }
        }
    }

    fn must_prepare_for_lock(&mut self, needs: &Needs) -> bool {
        let link = self.link.as_mut().filter(|_| needs.next == Some(Effect::Unknown));
        link.is_some_and(|link| self.lease.needs_preparing(link, Occasion::Lock))
    }

    pub(super) async fn let_driver_prepare(&mut self, occasion: Occasion) -> Result<(), Error> {
        let pool = self.lease.pool.clone();
        // After a panic in it, nobody knows what the library has been told.
        self.call.must_finish = true;
        let (connection, supervisor) = self.start()?;
        let work = OptionFuture::from(pool.driver.prepare(connection, occasion));
        let end = supervisor.run(async { work.await.unwrap_or(Ok(())) }, false).await;
        self.conclude(Sent::Uncommitted, end).await
    }

    async fn flush(&mut self) -> Result<(), Error> {
        if self.flush_by_deferring() {
            return Ok(());
        }
        let end = self.send_step(Step::Flush).await?;
        if let Err(error) = self.conclude(Sent::Uncommitted, end).await {
            // Nobody knows which of the steps failed.
            if let Some(frame) = self.frame.as_ref().filter(|_| !self.call.may_move) {
                frame.fail_all(&error);
            }
            return Err(error);
        }
        self.link().map(|link| link.needs_flush = false)
    }

    /// Whether the turn can be used without a call to send what was deferred.
    fn flush_by_deferring(&mut self) -> bool {
        let needs_flush = self.link.as_ref().is_some_and(|link| link.needs_flush);
        !needs_flush || self.purpose.is_step() || self.defer(Step::Flush)
    }

    /// Finds out whether raw code has left the transaction good.
    async fn verify(&mut self) -> Result<(), Error> {
        if self.link()?.session.take_unverified() {
            drop(self.step(Step::Verify).await);
        }
        self.check()?;
        self.link().map(drop)
    }
}
