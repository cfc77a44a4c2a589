//! Making a connection that is a sandboxed pool's behave like any other.

use super::{Access, Lease, Loss, Needs, Turn};
use crate::base::{Error, ErrorKind};
use crate::contract::{Driver, Step};
use crate::server::pool::Stamp;
use crate::server::pool::sandbox::LOST;
use crate::server::{ExtraLevel, Who};

fn lent_out() -> Error {
    Error::new(ErrorKind::Disconnected, "the sandbox has lent its one connection to another owner")
}

impl<D: Driver> Lease<D> {
    /// Gives the connection to the pool if it has no state and has not been used since `progress`.
    /// The lease fetches it again at its next turn.
    pub(crate) fn lend_out(&self, stamp: Stamp, owner: Who, progress: u64) {
        let mut loss = Some(Loss::new(lent_out(), Default::default(), owner, stamp));
        let link = self.update(|state| {
            let is_idle = state.stamp == stamp && state.progress == progress;
            let link = state.link.take_if(|link| is_idle && !link.session.is_stateful())?;
            std::mem::swap(&mut state.loss, &mut loss);
            Some(link)
        });
        if let Some(link) = link {
            self.pool.recycle(link);
        }
    }
}

impl<D: Driver> Turn<D> {
    /// Each lone statement gets a savepoint, which the next turn ends.
    async fn end_lone_savepoint(&mut self) -> Result<(), Error> {
        let session = &mut self.link()?.session;
        let is_unverified = session.take_unverified();
        if session.depth() > 0 {
            let is_good =
                !session.has_failed() && (!is_unverified || self.step(Step::Verify).await.is_ok());
            if is_good && self.step(Step::Release { depth: 1 }).await.is_ok() {
                self.link()?.session.close_levels(0);
            }
            self.unwind(0).await;
        }
        Ok(())
    }

    async fn open_lone_savepoint(&mut self, needs: &Needs) -> Result<(), Error> {
        if !self.purpose.is_step() {
            let read_only = needs.access == Access::Enforced;
            self.step(Step::Savepoint { depth: 1, read_only }).await?;
            self.link()?.session.open_extra_level(ExtraLevel::Lone);
        }
        self.link()?.session.forget_failure();
        Ok(())
    }

    /// Readies a sandboxed pool's connection for a turn outside any transaction. `false` if it has
    /// gone back to the pool instead.
    pub(super) async fn tidy_sandboxed(&mut self, needs: &Needs) -> Result<bool, Error> {
        self.end_lone_savepoint().await?;
        let pool = self.lease.pool.clone();
        if self.link()?.has_no_transaction(&pool) {
            return Err(self.lose(Error::new(ErrorKind::RolledBack, LOST)));
        }
        // `SET LOCAL` outlives a savepoint, and only a reset ends it as a COMMIT would have.
        let session = self.link()?.session;
        if !session.is_plain() && !session.is_stateful() {
            if let Some(link) = self.give_up(lent_out()) {
                pool.recycle(link);
            }
            return Ok(false);
        }
        self.open_lone_savepoint(needs).await.map(|()| true)
    }
}
