//! Finishing what a cancelled caller left on a connection, before anyone else gets a turn.

use super::frame;
use super::turn::{Duty, Turn};
use crate::driver::{self, Driver};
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
        if !driver::has_ping::<D>() {
            return Err(frame::dropped(self.hold.site));
        }
        let shared = self.lease.shared.clone();
        let (connection, supervisor) = self.start()?;
        let outcome = supervisor.run(shared.driver.ping(connection), true).await;
        match outcome {
            super::supervise::Outcome::Finished(Ok(())) => Ok(()),
            _ => Err(frame::dropped(self.hold.site)),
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
