//! A turn's part in reading from replicas: writes that are noted or refused, and reads that are checked.

use super::{Kind, Lease, Needs, Turn};
use crate::driver::{Effect, Step};
use crate::pool::Shared;
use crate::replica::{Need, Written};
use crate::{Driver, Error, ErrorKind};
use std::sync::Arc;

#[derive(Clone, Copy, Default)]
pub(crate) struct Access {
    /// `Some` inside `on_replica`, and on a replica's connection.
    pub(crate) read: Option<Need>,
    pub(crate) may_write: bool,
    /// Its text shows that it leaves a setting, a lock or a raw transaction.
    pub(crate) leaves_state: bool,
}

/// What the choice of a server must know of a lease.
#[derive(Clone, Copy)]
pub(crate) struct Standing {
    pub(crate) is_lost: bool,
    /// The owner would miss its state on another server.
    pub(crate) has_state: bool,
}

impl Needs {
    /// Outside a transaction, a declared session has the server refuse what must not write.
    pub(crate) fn with_access<D: Driver>(
        mut self,
        access: Access,
        pool: &Shared<D>,
        is_in_frame: bool,
    ) -> Self {
        self.access = access;
        if self.must_be_refused_writes()
            && !is_in_frame
            && let Some(read_only) = pool.read_only_session()
        {
            self.session = Some(self.session.unwrap_or_default().under(&read_only));
        }
        self
    }

    fn must_be_refused_writes(&self) -> bool {
        self.access.read.is_some() && self.access.may_write
    }
}

impl<D: Driver> Lease<D> {
    pub(crate) fn standing(&self) -> Standing {
        let state = self.state.lock();
        let is_lost = state.loss.as_ref().is_some_and(|loss| loss.stamp == state.stamp);
        Standing { is_lost, has_state: state.has_state_under == Some(state.stamp) }
    }

    /// Has its writes count as this scope's, wherever they are made.
    pub(crate) fn set_owner(&self, written: &Arc<Written>) {
        self.state.lock().owner = Arc::downgrade(written);
    }
}

impl<D: Driver> Turn<D> {
    /// The last step in readying a turn. It runs in the caller's scope.
    pub(super) fn admit(mut self, access: Access) -> Result<Self, Error> {
        if !self.lease.pool.prepares_each_turn() {
            return Ok(self);
        }
        let (pool, is_in_frame, site) = (self.lease.pool.clone(), self.frame.is_some(), self.site);
        let link = self.link()?;
        link.session.forbids_writes = access.read.is_some();
        match access.read {
            Some(need) if !is_in_frame && !pool.has_replayed(link.instance, need) => {
                let name = &pool.config.name;
                return Err(Error::new(
                    ErrorKind::Conflict,
                    format!(
                        "{site} is bound to a connection of {name:?}, which has not replayed what it must see. \
                     Call release(), or drop the handle, and ask the pool again"
                    ),
                ));
            }
            None if access.may_write && is_in_frame => link.session.has_uncommitted = true,
            None if access.may_write => self.begin_write(),
            _ => {}
        }
        if access.leaves_state {
            self.lease.update(|state| state.has_state_under = Some(state.stamp));
        }
        Ok(self)
    }

    /// The scope's reads stay on the primary until this turn's work is known to be replayed.
    pub(crate) fn begin_write(&self) {
        let Lease { pool, state, .. } = &*self.lease;
        let Some(replicas) = pool.replicas() else { return };
        replicas.keep_watching(pool);
        let owner = state.lock().owner.upgrade();
        let mut writes =
            Vec::from_iter(Written::current(pool).into_iter().chain(owner).map(Written::begin));
        self.lease.update(|state| {
            state.writes.append(&mut writes);
            // This keeps the turn's end off the short path, which would not end the writes.
            state.waiters.get_or_insert_default();
        });
    }

    /// Whether a savepoint must be opened or ended, in a transaction that is not read-only itself.
    pub(super) fn must_change_level(&self, needs: &Needs) -> bool {
        self.has_read_only_level() || self.needs_read_only_level(needs)
    }

    fn has_read_only_level(&self) -> bool {
        let session = self.link.as_ref().map(|link| link.session);
        session.is_some_and(|it| it.has_read_only_level && it.depth > self.depth().into())
    }

    /// A statement that is `Local` may be a raw savepoint, which would end with this one.
    fn needs_read_only_level(&self, needs: &Needs) -> bool {
        needs.must_be_refused_writes()
            && needs.next != Some(Effect::Local)
            && self.frame.as_ref().is_some_and(|it| !it.read_only && it.kind != Kind::Sandbox)
            && self.lease.pool.read_only_session().is_some()
    }

    /// Ends the last turn's read-only savepoint, and opens this one's.
    pub(super) async fn change_level(&mut self, needs: &Needs) -> Result<(), Error> {
        let depth = usize::from(self.depth());
        if self.has_read_only_level() {
            self.step(Step::Release { depth: depth + 1 }).await?;
            let session = &mut self.link()?.session;
            (session.depth, session.has_read_only_level) = (depth, false);
        }
        if self.needs_read_only_level(needs) {
            self.step(Step::Savepoint { depth: depth + 1, read_only: true }).await?;
            let session = &mut self.link()?.session;
            (session.depth, session.has_read_only_level) = (depth + 1, true);
        }
        Ok(())
    }
}
