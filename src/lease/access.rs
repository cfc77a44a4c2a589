//! A turn's part in reading from replicas: writes that are noted or refused, and reads that are checked.

use super::{Kind, Lease, Needs, Turn};
use crate::driver::Step;
use crate::pool::Shared;
use crate::replica::{Need, Written};
use crate::{Driver, Error, ErrorKind};
use std::sync::Arc;

#[derive(Clone, Copy, Default)]
pub(crate) struct Access {
    /// `Some` inside `on_replica`, and on a replica's connection.
    pub(crate) read: Option<Need>,
    pub(crate) may_write: bool,
    pub(crate) leaves: Leaves,
}

/// Whether a turn leaves a setting, a lock or a raw transaction in the session.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Leaves {
    #[default]
    Nothing,
    /// It is code that the pool cannot see, or calls a volatile function.
    Perhaps,
    State,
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

    pub(super) fn must_be_refused_writes(&self) -> bool {
        self.access.read.is_some() && self.access.may_write
    }
}

impl<D: Driver> Lease<D> {
    pub(crate) fn standing(&self) -> Standing {
        let state = self.state.lock();
        let is_lost = state.loss.as_ref().is_some_and(|loss| loss.stamp == state.stamp);
        Standing { is_lost, has_state: state.has_state_under == Some(state.stamp) }
    }

    pub(crate) fn owner(&self) -> Option<Arc<Written>> {
        self.state.lock().owner.upgrade()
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
        self.link()?.session.forbids_writes = access.read.is_some();
        access.read.map_or(Ok(()), |need| self.check_replayed(need))?;
        let is_write = access.read.is_none() && access.may_write;
        // On a replica a mere maybe binds nothing, or a read that calls a function could never move.
        let is_replica = self.lease.pool.replica_index().is_some();
        let binds =
            access.leaves == Leaves::State || (access.leaves == Leaves::Perhaps && !is_replica);
        if self.frame.is_some() {
            self.link()?.session.has_uncommitted |= is_write;
        } else {
            is_write.then(|| self.begin_write());
            binds.then(|| self.bind());
        }
        Ok(self)
    }

    /// Fails unless the connection leads to a server that has what a read must see.
    fn check_replayed(&mut self, need: Need) -> Result<(), Error> {
        let (pool, site, frame) = (self.lease.pool.clone(), self.site, self.frame.clone());
        let (link, name) = (self.link()?, &pool.config.name);
        // A transaction was checked as it began, but may have been given a position since.
        let need = if frame.is_some() { need.beyond(link.replayed) } else { need };
        if need == Need::default() {
            return Ok(());
        } else if link.is_on_standby && pool.replicas().is_some() {
            let words = format!("{site} must see a write, but pool {name:?} leads to a standby");
            return Err(self.lose(Error::new(ErrorKind::Disconnected, words)));
        } else if pool.has_replayed(link.instance, need) {
            link.replayed = link.replayed.max(need.position());
            return Ok(());
        }
        let words = format!(
            "{site} is bound to a connection of {name:?}, which has not replayed what it must see. \
             Call release(), or drop the handle, and ask the pool again"
        );
        let error = Error::new(ErrorKind::Conflict, words);
        frame.inspect(|frame| frame.fail_transaction(&error));
        Err(error)
    }

    /// The turn is about to commit a transaction. What that has left counts from now on.
    pub(crate) fn note_commit(&mut self) -> Result<(), Error> {
        let is_primary = self.lease.pool.replicas().is_some();
        let session = &mut self.link()?.session;
        let (has_written, has_state) =
            (std::mem::take(&mut session.has_uncommitted), session.has_transaction_state());
        has_written.then(|| self.begin_write());
        (is_primary && has_state).then(|| self.bind());
        Ok(())
    }

    /// The scope's reads stay on this connection, since no other has its state.
    fn bind(&self) {
        self.lease.update(|state| state.has_state_under = Some(state.stamp));
    }

    /// The scope's reads stay on the primary until this turn's work is known to be replayed.
    fn begin_write(&self) {
        let pool = &self.lease.pool;
        let Some(replicas) = pool.replicas() else { return };
        replicas.keep_watching(pool);
        let owner = self.lease.owner();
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

    fn needs_read_only_level(&self, needs: &Needs) -> bool {
        needs.must_be_refused_writes()
            && self.frame.as_ref().is_some_and(|it| !it.read_only && it.kind != Kind::Sandbox)
            && self.lease.pool.driver.read_only_session().is_some()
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
