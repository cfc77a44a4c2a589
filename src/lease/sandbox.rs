//! Making a connection that is inside a sandbox behave like one that is not.

use super::{Lease, Loss, Needs, Purpose, Turn};
use crate::driver::Step;
use crate::pool::sandbox::LOST;
use crate::pool::{Stamp, Who};
use crate::{Driver, Error, ErrorKind};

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
        link.into_iter().for_each(|link| self.pool.recycle(link));
    }
}

impl<D: Driver> Turn<D> {
    /// Each lone statement gets a savepoint inside the sandbox's `depth`, which the next turn ends.
    pub(super) async fn end_lone_savepoint(&mut self, depth: usize) -> Result<(), Error> {
        let session = &mut self.link()?.session;
        let unverified = std::mem::take(&mut session.unverified);
        if session.depth > depth {
            let is_good = !session.failed && (!unverified || self.step(Step::Verify).await.is_ok());
            if is_good && self.step(Step::Release { depth: depth + 1 }).await.is_ok() {
                self.link()?.session.depth = depth;
            }
            self.unwind(depth).await;
        }
        self.link()?.session.has_lone_savepoint = false;
        Ok(())
    }

    pub(super) async fn open_lone_savepoint(
        &mut self,
        depth: usize,
        needs: &Needs,
    ) -> Result<(), Error> {
        if self.purpose != Purpose::Transaction {
            let read_only = needs.must_be_refused_writes()
                && self.lease.pool.driver.read_only_session().is_some();
            self.step(Step::Savepoint { depth: depth + 1, read_only }).await?;
            let session = &mut self.link()?.session;
            (session.depth, session.has_lone_savepoint) = (depth + 1, depth == 0);
        }
        self.link()?.session.failed = false;
        Ok(())
    }

    /// Readies a sandboxed pool's connection for a turn outside any transaction. `false` if it has
    /// gone back to the pool instead.
    pub(super) async fn tidy_sandboxed(&mut self, needs: &Needs) -> Result<bool, Error> {
        self.end_lone_savepoint(0).await?;
        let pool = self.lease.pool.clone();
        if self.link()?.has_no_transaction(&pool) {
            return Err(self.lose(Error::new(ErrorKind::RolledBack, LOST)));
        }
        // `SET LOCAL` outlives a savepoint, and only a reset ends it as a COMMIT would have.
        let session = self.link()?.session;
        if !session.is_plain() && !session.is_stateful() {
            self.give_up(lent_out()).into_iter().for_each(|link| pool.recycle(link));
            return Ok(false);
        }
        self.open_lone_savepoint(0, needs).await.map(|()| true)
    }
}
