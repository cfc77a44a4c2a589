//! A turn's part in reading from replicas: writes that are noted or refused, and reads that are checked.

use super::state::State;
use super::{Kind, Lease, Needs, Turn};
use crate::driver::Step;
use crate::pool::{Link, Shared};
use crate::replica::{Need, Written};
use crate::scope::held;
use crate::shield::shielded;
use crate::{Driver, Error, ErrorKind};
use std::sync::Arc;

#[derive(Clone, Copy, Default)]
pub(crate) struct Access {
    /// `Some` inside `on_replica`, and on a replica's connection.
    pub(crate) read: Option<Need>,
    pub(crate) may_write: bool,
    /// Its text shows no write, so the server is asked whether there was one.
    pub(crate) seems_to_read: bool,
    /// It may leave a setting, a lock or a raw transaction in the session.
    pub(crate) leaves_state: bool,
    /// It is the pool's own, and depends on no state.
    pub(crate) is_internal: bool,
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

impl<D: Driver> State<D> {
    /// Keeps the turn's end off the short path, which would not end its writes.
    fn end_turn_in_full(&mut self) {
        self.waiters.get_or_insert_default();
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

    /// Has a turn that only seemed to read count as a write.
    pub(super) fn assume_write(&self) {
        self.update(|state| state.writes.extend(state.watchers.drain(..).map(Written::begin)));
    }

    /// Ends a turn's writes, and finds out whether one that seemed to read has made any.
    pub(super) fn end_writes(&self, mut link: Option<&mut Link<D>>) {
        let Some(replicas) = self.pool.replicas() else { return };
        let watched = link.as_deref_mut().filter(|link| link.session.is_watched);
        let has_only_read = watched.is_some_and(|link| {
            let answer = shielded(|| self.pool.driver.has_written(&mut link.connection));
            let (session, has_written) = (&mut link.session, answer != Some(false));
            session.has_uncommitted |= has_written && session.depth > 0;
            session.is_watched = false;
            !has_written
        });
        let (mut writes, watchers) = self.update(|state| {
            (std::mem::take(&mut state.writes), std::mem::take(&mut state.watchers))
        });
        writes.extend(watchers.into_iter().filter(|_| !has_only_read).map(Written::begin));
        if !writes.is_empty() && link.is_some_and(|link| !link.is_on_standby) {
            replicas.note_life(self.pool.clock.now());
        }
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
        let pool = &self.lease.pool;
        if pool.replicas().is_none() && pool.replica_index().is_none() {
            return Ok(self);
        }
        let is_read_only = self.frame.as_ref().is_some_and(|frame| frame.read_only);
        let is_write = access.read.is_none() && access.may_write && !is_read_only;
        let is_watched = is_write && access.seems_to_read && self.watch()?;
        if self.frame.is_some() {
            let session = &mut self.link()?.session;
            session.has_uncommitted |= is_write && !is_watched;
            session.has_uncommitted_state |= access.leaves_state;
            return Ok(self);
        } else if !access.is_internal {
            self.check_state_is_here()?;
        }
        let session = &mut self.link()?.session;
        (session.has_uncommitted, session.has_uncommitted_state) = (false, false);
        is_write.then(|| self.begin_write(is_watched));
        access.leaves_state.then(|| self.bind());
        Ok(self)
    }

    /// Has the server say whether this turn writes, if it is one that tells its progress.
    fn watch(&mut self) -> Result<bool, Error> {
        let lease = self.lease.clone();
        let link = self.link()?;
        if link.instance == 0 {
            return Ok(false);
        }
        shielded(|| lease.pool.driver.watch_for_writes(&mut link.connection));
        link.session.is_watched = true;
        lease.update(State::end_turn_in_full);
        Ok(true)
    }

    /// Fails if the scope may have left state on its connection to another server.
    fn check_state_is_here(&self) -> Result<(), Error> {
        let (pool, site) = (&self.lease.pool, self.site);
        let (here, primary) = (pool.replica_index(), pool.primary());
        let held = held::servers(primary.as_ref().unwrap_or(pool));
        if !held.iter().any(|(server, standing)| standing.has_state && *server != here) {
            return Ok(());
        }
        // A read can choose another server.
        let kind = if here.is_some() { ErrorKind::Conflict } else { ErrorKind::Misuse };
        let words = format!(
            "{site} would run on {:?} without the state that its scope may have left on another server, by SET, run() or lock(). \
             Call release() first, put that work in isolated(), or declare settings with with_session()",
            pool.config.name
        );
        Err(Error::new(kind, words))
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
        let session = self.link()?.session;
        session.has_uncommitted.then(|| self.begin_write(false));
        session.has_uncommitted_state.then(|| self.bind());
        Ok(())
    }

    /// The scope's reads stay on this connection, since no other has its state.
    fn bind(&self) {
        self.lease.update(|state| state.has_state_under = Some(state.stamp));
    }

    /// The caller's reads stay on the primary until this turn's work is known to be replayed. For
    /// one that `is_watched`, that is decided at its end.
    fn begin_write(&self, is_watched: bool) {
        let pool = &self.lease.pool;
        let Some(replicas) = pool.replicas() else { return };
        let mut records = replicas.records(pool);
        records.extend(self.lease.owner());
        self.lease.update(|state| {
            match is_watched {
                true => state.watchers.append(&mut records),
                false => state.writes.extend(records.drain(..).map(Written::begin)),
            }
            state.end_turn_in_full();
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
