//! Having the turn on a lent connection, and cleaning up after a caller that was cancelled in it.

use super::{Call, Ending, Frame, Hold, Lease, Level, Loss, Needs, Purpose};
use super::{frame, statement};
use crate::base::{Error, ErrorKind, Site};
use crate::contract::Driver;
use crate::rt;
use crate::server::{Link, Who};
use std::sync::Arc;

/// Dropping it passes the turn on, after a clean-up if a call was left unfinished.
pub(crate) struct Turn<D: Driver> {
    pub(crate) lease: Arc<Lease<D>>,
    /// `None` after the connection was lost.
    pub(super) link: Option<Box<Link<D>>>,
    pub(crate) frame: Option<Arc<Frame>>,
    pub(crate) site: Site,
    pub(super) purpose: Purpose,
    pub(super) call: Call,
    /// A guard or a boarder has the turn now.
    pub(super) is_handed_on: bool,
    /// Followers wait for their answers, so a loss is postponed.
    pub(super) keeps_link: bool,
}

impl<D: Driver> Lease<D> {
    /// Waits for the turn, with the connection ready for use.
    pub(crate) async fn take_turn(
        self: &Arc<Self>,
        frame: &Option<Arc<Frame>>,
        hold: Hold,
        needs: &Needs,
    ) -> Result<Turn<D>, Error> {
        loop {
            let link = self.wait_for_turn(None, frame, hold).await?;
            if let Some(turn) = Turn::new(self, link, frame.clone(), hold).prepare(needs).await? {
                return Ok(turn);
            }
        }
    }

    /// Why it last lost a connection, if it ever has.
    pub(crate) fn earlier_loss(&self) -> Option<Error> {
        self.state.lock().loss.as_ref().map(|loss| loss.cause.clone())
    }

    pub(super) fn loss_cause(&self) -> Error {
        self.earlier_loss()
            .unwrap_or_else(|| Error::new(ErrorKind::Disconnected, "the connection was lost"))
    }
}

impl<D: Driver> Turn<D> {
    #[inline]
    pub(crate) fn new(
        lease: &Arc<Lease<D>>,
        link: Option<Box<Link<D>>>,
        frame: Option<Arc<Frame>>,
        hold: Hold,
    ) -> Self {
        let lease = lease.clone();
        let Hold { site, purpose, .. } = hold;
        Self {
            lease,
            link,
            frame,
            site,
            purpose,
            call: Call::default(),
            is_handed_on: false,
            keeps_link: false,
        }
    }

    /// How many transactions and savepoints it is inside.
    pub(crate) fn depth(&self) -> u8 {
        self.frame.as_ref().map_or(0, |frame| frame.depth)
    }

    fn hold(&self) -> Hold {
        let Self { site, purpose, .. } = *self;
        Hold { site, task: rt::task_id(), purpose, depth: self.depth(), user: 0, shares: false }
    }

    pub(crate) fn link(&mut self) -> Result<&mut Link<D>, Error> {
        self.link.as_deref_mut().ok_or_else(|| self.lease.loss_cause())
    }

    /// The owner would now miss this connection's state on another server.
    pub(crate) fn note_state(&self) {
        self.lease.update(|state| state.has_state_under = Some(state.stamp));
    }

    /// Lets the next calls finish if their caller goes, unless their transaction does too.
    pub(crate) fn run_on(&mut self) {
        self.call.runs_on = true;
    }

    /// Has the next call's answer waited for at length, even if its caller goes.
    pub(crate) fn need_answer(&mut self) {
        self.call.needs_answer = true;
    }

    /// The caller takes over the duty to put the connection back.
    pub(crate) fn into_link(mut self) -> Result<Box<Link<D>>, Error> {
        let link = self.link.take().ok_or_else(|| self.lease.loss_cause())?;
        self.is_handed_on = true;
        Ok(link)
    }

    /// Ends the lease, and takes its connection out of the pool.
    pub(crate) fn detach(self) -> Result<D::Connection, Error> {
        let lease = self.lease.clone();
        let ended = lease.update(|state| state.end(Ending::Detached));
        ended.ok_or_else(|| lease.refusal(Ending::ScopeEnded, self.site))?;
        let link = self.into_link()?;
        lease.pool.detach(link.stamp);
        Ok(link.connection)
    }

    /// The call that has just ended left a stream open.
    pub(crate) fn keep_streaming(&mut self) -> Result<(), Error> {
        self.purpose = Purpose::Stream;
        self.link()?.session.begin_call();
        self.reconsider_state();
        self.lease.update(|state| {
            let user = state.holder.map_or(0, |holder| holder.user);
            state.set_holder(Hold { user, ..self.hold() });
        });
        Ok(())
    }

    /// For a caller that goes on while it has the turn, or a level.
    pub(crate) fn reconsider_state(&self) {
        if let Some(link) = &self.link {
            self.lease.reconsider_state(link);
        }
    }

    /// Opens a level inside the turn's own.
    pub(crate) fn push_level(&self) -> Result<Level, Error> {
        let level =
            self.lease.update(|state| state.push_level(Level::of(&self.frame), self.hold()));
        level.ok_or_else(|| self.lease.refusal(Ending::FrameEnded, self.site))
    }

    /// Ends a level that the caller is about to commit.
    pub(crate) fn pop_level(&self, level: Level) -> Result<(), Error> {
        let was_open = self.lease.update(|state| state.pop_level(level));
        if was_open { Ok(()) } else { Err(self.lease.refusal(Ending::FrameEnded, self.site)) }
    }

    /// Gives the connection up, and with it any transaction. Returns `cause`.
    pub(crate) fn lose(&mut self, cause: Error) -> Error {
        if let Some(frame) = &self.frame {
            frame.fail_all(&cause);
        }
        if self.keeps_link || self.is_boarding() {
            self.postpone_loss(&cause);
            if let Some(link) = self.link.as_mut().filter(|_| self.keeps_link) {
                link.session.end_call();
            }
        } else if let Some(link) = self.give_up(cause.clone()) {
            self.lease.pool.discard(link);
        }
        cause
    }

    /// Takes the connection out of the lease, whose next turn fetches another.
    pub(super) fn give_up(&mut self, cause: Error) -> Option<Box<Link<D>>> {
        let link = self.link.take()?;
        let unknown = || Who::unscoped(self.site, rt::task_id());
        let owner = self.lease.pool.borrower(link.stamp).map_or_else(unknown, |(who, _)| who);
        let loss = Loss::new(cause, link.session, owner, link.stamp);
        drop(self.lease.update(|state| state.loss.replace(loss)));
        Some(link)
    }

    /// In a task of its own: waits out a dropped call, if there was one, and rolls back until
    /// `depth` levels are open.
    pub(crate) fn clean_up(mut self, depth: Option<usize>) {
        let Some(link) = &mut self.link else { return };
        // Marked, so that the connection is closed if the task never gets to finish.
        let was_unsettled = link.session.is_unsettled();
        link.session.begin_call();
        self.call.must_finish = true;
        let lease = self.lease.clone();
        lease.update(|state| state.set_holder(Hold::CLEANUP));
        statement::run_abandoned(&lease, async move {
            if was_unsettled && !self.settle().await {
                let cause = self.committed_unseen().unwrap_or_else(|| frame::dropped(self.site));
                self.lose(cause);
            }
            if let Some(link) = &mut self.link {
                link.session.end_call();
            }
            if let Some(depth) = depth {
                self.roll_back_abandoned(depth).await;
            }
            (self, Ok(()))
        });
    }

    /// A ping queues behind the dropped call, so stopping the one stops the other.
    async fn settle(&mut self) -> bool {
        let pool = self.lease.pool.clone();
        let Ok((connection, supervisor)) = self.start() else { return false };
        let Some(ping) = pool.driver.ping(connection) else { return false };
        matches!(supervisor.run(ping, true).await, Ok(Ok(())))
    }

    fn drop_unfinished(&mut self) {
        self.keeps_link = false;
        if self.is_boarding() && self.end_boarding() {
            return;
        } else if self.link.is_none() {
            self.stay(&self.lease.loss_cause());
            return self.lease.put_back(None);
        } else if self.call.must_finish {
            self.lose(frame::dropped(self.site));
            return self.lease.put_back(None);
        }
        if let Some(link) = &mut self.link {
            link.session.record_failure();
        }
        self.lease.tell_of_dropped_call();
        let hold = self.hold();
        // A stream's caller may simply have had enough.
        if hold.purpose != Purpose::Stream {
            self.lease.note_giving_up();
        }
        if let Some(frame) = &self.frame {
            frame.fail(&frame::dropped(self.site));
        }
        Self::new(&self.lease, self.link.take(), self.frame.take(), hold).clean_up(None);
    }
}

impl<D: Driver> Drop for Turn<D> {
    #[inline]
    fn drop(&mut self) {
        if self.link.as_ref().map_or(self.call.may_move, |link| link.session.is_unsettled()) {
            self.drop_unfinished();
        } else if !self.is_handed_on {
            self.lease.put_back(self.link.take());
        }
    }
}
