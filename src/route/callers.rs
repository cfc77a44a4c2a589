//! Whose writes a read must see, where a scope does not say.
//!
//! | A read | Must see | Sees too, while the primary is up |
//! |---|---|---|
//! | In a scope | The scope's, and those of its task outside any scope before it | |
//! | Outside | All of its task's | All that were made outside any scope |
//!
//! A task from `spawn`, and a hook, must also see those of the tasks that it has come from.

use super::Need;
use crate::contract::Driver;
use crate::rt::{self, Mutex};
use crate::scope::{Written, layers};
use crate::server::ServerPool;
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use tokio::task;

/// Nothing says when a task ends, so the older half is forgotten at this many.
const MOST_TASKS: usize = 4096;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Made {
    InScope,
    Outside,
}

type Caller = (Option<task::Id>, Made);

pub(super) struct Callers {
    samples_begun: Arc<AtomicU64>,
    tasks: Mutex<HashMap<Caller, Arc<Written>>>,
    /// Every write outside a scope, and those of the tasks that have been forgotten.
    unscoped: Arc<Written>,
    /// The sample that covers what those tasks wrote outside a scope. Any scope may be theirs.
    forgotten: AtomicU64,
    /// The same for all that they wrote. Any spawned task may have come from one of them.
    all_forgotten: AtomicU64,
}

impl Callers {
    pub(super) fn new(samples_begun: Arc<AtomicU64>) -> Self {
        let unscoped = Arc::new(Written::new(samples_begun.clone()));
        let tasks = Mutex::new(HashMap::new());
        Self {
            samples_begun,
            tasks,
            unscoped,
            forgotten: AtomicU64::new(0),
            all_forgotten: AtomicU64::new(0),
        }
    }

    /// The current scope's record.
    pub(super) fn of_scope<D: Driver>(&self, pool: &Arc<ServerPool<D>>) -> Option<Arc<Written>> {
        Written::current(pool, &self.samples_begun, || self.before_scope())
    }

    /// The records in which a write of the caller's is noted.
    pub(super) fn records<D: Driver>(&self, pool: &Arc<ServerPool<D>>) -> Vec<Arc<Written>> {
        match self.of_scope(pool).filter(|scope| !scope.is_lone()) {
            Some(scope) => vec![scope, self.record(Made::InScope)],
            None => vec![self.unscoped.clone(), self.record(Made::Outside)],
        }
    }

    /// What a read of the caller's must see, and the sample that covers what others may have
    /// written for it.
    pub(super) fn need<D: Driver>(&self, pool: &Arc<ServerPool<D>>) -> (Need, u64) {
        if let Some(scope) = self.of_scope(pool).filter(|scope| !scope.is_lone()) {
            return (Need::of(&scope), self.forgotten.load(SeqCst));
        }
        let own = [Made::InScope, Made::Outside].map(|made| self.find(rt::task_id(), made));
        let sample =
            own.iter().flatten().map(|it| it.needed_sample()).fold(self.inherited(), u64::max);
        (Need { sample, position: None }, self.unscoped().sample)
    }

    pub(super) fn unscoped(&self) -> Need {
        Need::of(&self.unscoped)
    }

    /// The sample that a scope which begins now starts from.
    fn before_scope(&self) -> u64 {
        self.find(rt::task_id(), Made::Outside).map_or(0, |it| it.so_far()).max(self.inherited())
    }

    /// The sample that covers the writes of the tasks that the caller has come from.
    fn inherited(&self) -> u64 {
        let Some(spawners) = layers::spawners() else { return self.samples_begun.load(SeqCst) + 1 };
        let of = |task| {
            let records = [Made::InScope, Made::Outside].map(|made| self.find(task, made));
            let known = records.into_iter().flatten().map(|it| it.so_far());
            known.fold(self.all_forgotten.load(SeqCst), u64::max)
        };
        spawners.into_iter().map(of).max().unwrap_or(0)
    }

    fn find(&self, task: Option<task::Id>, made: Made) -> Option<Arc<Written>> {
        self.tasks.lock().get(&(task, made)).cloned()
    }

    fn record(&self, made: Made) -> Arc<Written> {
        let key = (rt::task_id(), made);
        let mut tasks = self.tasks.lock();
        if tasks.len() >= MOST_TASKS {
            let mut samples = Vec::from_iter(tasks.values().map(|it| it.so_far()));
            let middle = *samples.select_nth_unstable(MOST_TASKS / 2).1;
            // One that is shared has a write under way.
            let is_old = |it: &Arc<Written>| Arc::strong_count(it) == 1 && it.so_far() <= middle;
            for ((_, made), old) in tasks.extract_if(|_, it| is_old(it)) {
                self.all_forgotten.fetch_max(old.so_far(), SeqCst);
                match made {
                    Made::InScope => self.unscoped.raise_to(old.so_far()),
                    Made::Outside => _ = self.forgotten.fetch_max(old.so_far(), SeqCst),
                }
            }
        }
        let first = || Arc::new(Written::new(self.samples_begun.clone()));
        tasks.entry(key).or_insert_with(first).clone()
    }
}
