//! The last look at a turn in a pool with replicas: writes are noted, and reads are checked.
//!
//! A scope's state is on one server, and a turn on another is refused. For a statement whose text
//! shows no write, the server is asked whether there was one.

use super::{Need, Read, Replicas, Servers};
use crate::base::{Error, ErrorKind, shielded};
use crate::contract::{Driver, Writes};
use crate::scope::{Writing, Written};
use crate::server::{Duty, Link, ServerPool, Turn, Uncommitted, Witness};
use std::sync::{Arc, Weak};

/// What a handle remembers of the servers that it was taken from.
pub(crate) struct Route<D: Driver> {
    primary: Arc<ServerPool<D>>,
    replicas: Arc<Replicas<D>>,
    /// The record of the scope that took it. A clone may write in a task that has no scope.
    owner: Weak<Written>,
}

/// What a turn is for.
pub(crate) struct Intent<'a, D: Driver> {
    pub(crate) read: Option<&'a Read<D>>,
    pub(crate) writes: Writes,
    /// It may leave a setting, a lock or a raw transaction in the session.
    pub(crate) leaves_state: bool,
    /// It is the pool's own, and depends on no state.
    pub(crate) is_internal: bool,
}

impl<D: Driver> Route<D> {
    pub(super) fn new(
        primary: Arc<ServerPool<D>>,
        replicas: Arc<Replicas<D>>,
        owner: Option<Arc<Written>>,
    ) -> Arc<Self> {
        let owner = owner.as_ref().map_or_else(Weak::new, Arc::downgrade);
        Arc::new(Self { primary, replicas, owner })
    }

    pub(crate) fn primary(&self) -> &Arc<ServerPool<D>> {
        &self.primary
    }

    pub(crate) fn servers(&self) -> Servers<D> {
        Servers { primary: self.primary.clone(), replicas: Some(self.replicas.clone()) }
    }

    pub(super) fn owner(&self) -> Option<Arc<Written>> {
        self.owner.upgrade()
    }

    /// It must run in the caller's scope.
    pub(crate) fn admit(&self, turn: &mut Turn<D>, intent: Intent<'_, D>) -> Result<(), Error> {
        if let Some(read) = intent.read {
            self.check_replayed(turn, read.need)?;
        }
        let frame = turn.frame.clone();
        let is_read_only = intent.read.is_some() || frame.as_ref().is_some_and(|it| it.read_only);
        let is_write = intent.writes > Writes::No && !is_read_only;
        if frame.is_none() && !intent.is_internal {
            self.check_state_is_here(turn)?;
        }
        let is_watched = is_write && intent.writes == Writes::Unlikely && self.watch(turn)?;
        let done = Uncommitted { writes: is_write && !is_watched, state: intent.leaves_state };
        let uncommitted = turn.link()?.session.uncommitted();
        if frame.is_some() {
            uncommitted.writes |= done.writes;
            uncommitted.state |= done.state;
            if is_write {
                self.note_writer(turn.link()?);
            }
        } else {
            *uncommitted = Uncommitted::default();
            turn.link()?.writers.clear();
            self.note(turn, done, Vec::new());
        }
        Ok(())
    }

    /// An owned transaction may be committed by another than the scopes that have written in it.
    fn note_writer(&self, link: &mut Link<D>) {
        let Some(scope) = self.replicas.callers.of_scope(&self.primary) else { return };
        link.writers.retain(|it| it.strong_count() > 0);
        if !link.writers.iter().any(|it| std::ptr::addr_eq(it.as_ptr(), Arc::as_ptr(&scope))) {
            link.writers.push(Arc::downgrade(&scope) as _);
        }
    }

    /// The turn is about to commit a transaction. What that has left counts from now on.
    pub(crate) fn note_commit(&self, turn: &mut Turn<D>) -> Result<(), Error> {
        let link = turn.link()?;
        let done = *link.session.uncommitted();
        let writers =
            link.writers.drain(..).filter_map(|it| it.upgrade()?.downcast().ok()).collect();
        self.note(turn, done, writers);
        Ok(())
    }

    /// The caller's reads stay on the primary until a write is known to be replayed. After state,
    /// they stay on this connection.
    fn note(&self, turn: &Turn<D>, done: Uncommitted, writers: Vec<Arc<Written>>) {
        if done.writes {
            let begun = self.records(turn).into_iter().chain(writers).map(Written::begin).collect();
            turn.add_witness(Box::new(Write {
                replicas: self.replicas.clone(),
                begun,
                watched: None,
            }));
        }
        if done.state {
            turn.note_state();
        }
    }

    /// Has the server say whether the turn writes, if it is one that tells its progress.
    fn watch(&self, turn: &mut Turn<D>) -> Result<bool, Error> {
        let (driver, is_follower) = (turn.lease.pool.driver.clone(), turn.is_boarding());
        let link = turn.link()?;
        // A follower's caller goes on before the turn ends, and so before the pool hears the answer.
        if instance(link) == 0 || is_follower {
            return Ok(false);
        }
        shielded(|| (self.replicas.calls.watch_for_writes)(&driver, &mut link.connection));
        if !link.session.set_watched(true) {
            let watched = Some(if turn.frame.is_none() { self.records(turn) } else { Vec::new() });
            turn.add_witness(Box::new(Write {
                replicas: self.replicas.clone(),
                begun: Vec::new(),
                watched,
            }));
        }
        Ok(true)
    }

    /// The records in which a write of the caller's is noted.
    fn records(&self, turn: &Turn<D>) -> Vec<Arc<Written>> {
        if turn.lease.pool.duty != Duty::Writes {
            return Vec::new();
        }
        self.replicas.keep_watching(&self.primary);
        let mut records = self.replicas.callers.records(&self.primary);
        records.extend(self.owner());
        records
    }

    /// Fails if the scope may have left state on its connection to another server.
    fn check_state_is_here(&self, turn: &Turn<D>) -> Result<(), Error> {
        let pool = &turn.lease.pool;
        let site = turn.site;
        let here = self.replicas.index_of(pool);
        let held = self.replicas.held(&self.primary);
        if !held.iter().any(|(server, condition)| condition.has_state && *server != here) {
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
    fn check_replayed(&self, turn: &mut Turn<D>, need: Need) -> Result<(), Error> {
        let pool = turn.lease.pool.clone();
        let site = turn.site;
        let frame = turn.frame.clone();
        let link = turn.link()?;
        let name = &pool.config.name;
        // A transaction was checked as it began, but may have been given a position since.
        let need = if frame.is_some() { need.beyond(link.reached) } else { need };
        if need == Need::default() {
            return Ok(());
        }
        let has_replayed = match self.replicas.index_of(&pool) {
            Some(index) => self.replicas.tracker.lock().covers_on(index, instance(link), need),
            // It is of a group's closed pool, whose transaction has been joined.
            None if pool.duty == Duty::Reads => false,
            None if is_on_standby(link) => {
                let words =
                    format!("{site} must see a write, but pool {name:?} leads to a standby");
                return Err(turn.lose(Error::new(ErrorKind::Disconnected, words)));
            }
            None => true,
        };
        if has_replayed {
            link.reached = link.reached.max(need.position);
            return Ok(());
        }
        let words = format!(
            "{site} is bound to a connection of {name:?}, which has not replayed what it must see. \
             Call release(), or drop the handle, and ask the pool again"
        );
        let error = Error::new(ErrorKind::Conflict, words);
        if let Some(frame) = frame {
            frame.fail_all(&error);
        }
        Err(error)
    }
}

/// Which server a connection leads to, or zero if that would not tell.
fn instance<D: Driver>(link: &Link<D>) -> u64 {
    link.login.map_or(0, |it| it.instance)
}

/// As of its login.
fn is_on_standby<D: Driver>(link: &Link<D>) -> bool {
    link.login.is_some_and(|it| it.is_standby)
}

/// A turn that may write. Its writes end with it.
struct Write<D: Driver> {
    replicas: Arc<Replicas<D>>,
    begun: Vec<Writing>,
    /// If the server is asked: the records that get a write, unless it says that the turn only read.
    watched: Option<Vec<Arc<Written>>>,
}

impl<D: Driver> Write<D> {
    fn assume_write(&mut self) {
        let records = self.watched.iter_mut().flat_map(|records| records.drain(..));
        self.begun.extend(records.map(Written::begin));
    }

    /// Ends the watch. `false` only if the server has said that nothing was written.
    fn has_written(&self, driver: &D, link: &mut Link<D>) -> bool {
        if !link.session.set_watched(false) {
            return true;
        }
        let answer = shielded(|| (self.replicas.calls.has_written)(driver, &mut link.connection));
        let has_written = answer != Some(false);
        link.session.uncommitted().writes |= has_written && link.session.depth() > 0;
        has_written
    }
}

impl<D: Driver> Witness<D> for Write<D> {
    fn call_dropped(&mut self) {
        self.assume_write();
    }

    fn turn_ended(&mut self, driver: &D, mut link: Option<&mut Link<D>>) {
        if self.watched.is_some() && link.as_mut().is_none_or(|link| self.has_written(driver, link))
        {
            self.assume_write();
        }
        // The primary has answered a statement, whatever its probe gets.
        if !self.begun.is_empty() && link.is_some_and(|link| !is_on_standby(link)) {
            let now = self.replicas.now();
            self.replicas.tracker.lock().alive(now);
        }
    }
}
