//! Rolling back the levels that will not commit, and finding out whether all their work is undone.
//!
//! A cancelled transaction's undo hooks wait in the lease for the turn that rolls back, which may find
//! that raw code has committed.

use super::{AfterRollback, Frame, Hold, Lease, Purpose, Sent, Trouble, Turn};
use crate::base::{Error, ErrorKind};
use crate::contract::{Driver, Fault, Step};
use crate::rt;
use std::sync::Arc;

impl<D: Driver> Lease<D> {
    /// Ends a frame that will not commit. Returns the turn to roll it back with, if that is free.
    /// If not, it is rolled back as soon as it is.
    pub(crate) fn abandon(
        self: &Arc<Self>,
        frame: &Arc<Frame>,
        mut then: Option<AfterRollback>,
    ) -> Option<(Turn<D>, usize)> {
        // Not the pool's own hold: the caller may leak this turn, and then the reaper must cut it.
        let site = frame.site;
        let depth = frame.depth - 1;
        let hold = Hold {
            site,
            task: rt::task_id(),
            purpose: Purpose::Transaction,
            depth,
            user: 0,
            shares: false,
        };
        let (is_in_doubt, unwinding, _unwound) = self.update(|state| {
            let was_open = state.pop_level(frame.level);
            // Otherwise it has committed, or its rollback is over or left to the reset.
            if was_open || (then.is_some() && frame.is_among(&state.abandoned)) {
                state.must_unwind |= was_open;
                state.abandoned.push((frame.clone(), then.take()));
            }
            let is_in_doubt = state.ending.is_some() && state.has_ended_in_doubt;
            (is_in_doubt, state.unwind(hold), state.take_unwound())
        });
        if is_in_doubt && then.is_some() {
            let words = "outcome unknown: the connection was taken away after lock() or run, which may have committed";
            frame.fail_all(&Error::new(ErrorKind::OutcomeUnknown, words));
        }
        let (link, depth) = unwinding?;
        Some((Turn::new(self, link, frame.parent.clone(), hold), depth))
    }

    /// Whether the pool itself has the turn, which it then gives up within its own time limits.
    pub(crate) fn is_cleaning_up(&self) -> bool {
        self.state.lock().holder.is_some_and(|hold| hold.purpose == Purpose::Cleanup)
    }
}

impl Frame {
    /// Whether it is one of these, or inside one.
    fn is_among<T>(&self, frames: &[(Arc<Self>, T)]) -> bool {
        self.outward().any(|frame| frames.iter().any(|(it, _)| std::ptr::eq(frame, &**it)))
    }
}

impl<D: Driver> Turn<D> {
    /// Rolls back until `depth` levels are open. If some of their work may have outlived that, the
    /// abandoned frames fail with an unknown outcome.
    pub(crate) async fn roll_back_abandoned(&mut self, depth: usize) {
        let frame = self.lease.state.lock().abandoned.last().map(|(frame, _)| frame.clone());
        let Some(frame) = frame else { return };
        let checked = self.check_uncommitted(&frame).await.err();
        let mut causes = checked.into_iter().chain(self.unwind(depth).await);
        if let Some(unknown) = causes.find(|cause| cause.kind() == ErrorKind::OutcomeUnknown) {
            frame.fail_all(&unknown);
        }
    }

    /// Before `frame` is rolled back, finds out whether code that the pool could not see has committed.
    async fn check_uncommitted(&mut self, frame: &Frame) -> Result<(), Error> {
        if !self.link.as_mut().is_some_and(|link| link.session.take_unverified()) {
            return Ok(());
        }
        let end = self.send_step(Step::Verify).await?;
        match self.sift(end) {
            Ok(()) => {}
            // A transaction that has merely failed is about to be rolled back anyway.
            Err(Trouble::Error(_, Fault::Other | Fault::Harmless | Fault::Conflict)) => {
                self.link()?.session.end_call();
            }
            Err(trouble) => {
                let error = self.fail(Sent::Uncommitted, trouble);
                // That code has not run at all, so the transaction may run again.
                if std::mem::take(&mut self.call.may_move) {
                    frame.fail_all(&error);
                }
                return Err(error);
            }
        }
        Ok(())
    }

    /// Rolls back until `depth` levels are open. A connection that cannot is given up, and this
    /// returns why.
    pub(crate) async fn unwind(&mut self, depth: usize) -> Option<Error> {
        let link = self.link.as_mut()?;
        link.refresh_depth(&self.lease.pool);
        let step = link.session.unwinding_step(depth)?;
        if let Err(error) = self.step(step).await {
            return Some(self.lose(error));
        }
        self.link.as_mut()?.session.close_levels(depth);
        None
    }
}
