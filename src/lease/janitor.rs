//! Finishing what a cancelled caller left on a connection, before anyone else gets a turn.

use super::frame;
use super::outcome::Sent;
use super::supervise::End;
use super::turn::{Duty, Turn};
use crate::driver::{Driver, Step, optional};
use crate::error::Error;

/// Waits out a dropped call, if there was one, and rolls back until `depth` levels are open.
pub(super) fn dispatch<D: Driver>(mut turn: Turn<D>, depth: Option<usize>) {
    let Some(link) = &mut turn.token else { return };
    // Marked, so that the connection is closed if this task never gets to run.
    let was_unsettled = std::mem::replace(&mut link.session.unsettled, true);
    turn.duty = Duty::Mending;
    turn.flight = None;
    let shared = turn.lease.shared.clone();
    shared.executor.spawn(async move {
        if was_unsettled && let Err(error) = turn.settle().await {
            turn.lose(error);
        }
        if let Ok(link) = turn.link() {
            link.session.unsettled = false;
        }
        if let Some(depth) = depth {
            turn.unwind(depth).await;
        }
    });
}

impl<D: Driver> Turn<D> {
    /// A ping queues behind the dropped call, so stopping the one stops the other.
    async fn settle(&mut self) -> Result<(), Error> {
        if !self.lease.shared.has_ping {
            return Err(frame::dropped(self.hold.site));
        }
        let shared = self.lease.shared.clone();
        let (connection, supervisor) = self.start()?;
        match supervisor.run(optional::ping(&shared.driver, connection), true).await {
            End::Finished(Ok(true)) => Ok(()),
            _ => Err(frame::dropped(self.hold.site)),
        }
    }

    /// Before a rollback, finds out whether code that the pool could not see has committed.
    pub(crate) async fn check_uncommitted(&mut self) -> Result<(), Error> {
        if !self.token.as_mut().is_some_and(|link| std::mem::take(&mut link.session.unverified)) {
            return Ok(());
        }
        let end = self.send_step(Step::Verify).await?;
        match self.sift(Sent::Uncommitted, end) {
            Ok(()) => Ok(()),
            // A transaction that has merely failed is about to be rolled back anyway.
            Err(trouble) if trouble.is_refusal() => {
                self.link()?.session.unsettled = false;
                Ok(())
            }
            Err(trouble) => Err(self.fail(trouble)),
        }
    }

    /// Rolls back until `depth` levels are open. A connection that cannot is given up.
    pub(crate) async fn unwind(&mut self, depth: usize) {
        let Some(link) = &mut self.token else { return };
        link.refresh_depth(&self.lease.shared.driver);
        let Some(step) = link.session.unwinding_step(depth) else { return };
        match self.step(step).await {
            Ok(()) => self.token.iter_mut().for_each(|link| link.session.depth = depth),
            Err(error) => drop(self.lose(error)),
        }
    }
}
