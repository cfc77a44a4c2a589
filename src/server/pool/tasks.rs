//! Tasks whose end the reaper can see.
//!
//! A finished task is remembered only for as long as a pool may still have to reclaim from it.
//!
//! One from `spawn` leaves only its id. Nothing says when one from `watch` ends, so its memory is freed
//! by a later `spawn` or `watch`, or by a keeper's tick.

use super::ServerPool;
use super::cycles::AnyPool;
use crate::contract::Driver;
use parking_lot::Mutex;
use std::collections::HashSet;
use std::sync::atomic::{AtomicIsize, Ordering};
use std::sync::{Arc, LazyLock, Weak};
use std::time::{Duration, Instant};
use tokio::task::{self, AbortHandle, JoinHandle};

const FEWEST_WORTH_PRUNING: usize = 64;
const SWEEP_EVERY: Duration = Duration::from_secs(1);

static POOLS: Mutex<Vec<Weak<dyn AnyPool>>> = Mutex::new(Vec::new());
/// Tasks on all threads write here while the reapers read, hence a concurrent map.
static TASKS: LazyLock<scc::HashMap<task::Id, Task>> = LazyLock::new(scc::HashMap::new);
static UNTIL_PRUNING: AtomicIsize = AtomicIsize::new(FEWEST_WORTH_PRUNING as isize);
static LAST_SWEEP: Mutex<Option<Instant>> = Mutex::new(None);

#[derive(Default)]
struct Task {
    /// A task from `spawn` says itself when it ends, and so leaves nothing but this entry.
    has_ended: bool,
    watched: Option<AbortHandle>,
    /// How many [`Remembered`] there are of it.
    reminders: usize,
}

impl Task {
    fn is_finished(&self) -> bool {
        self.has_ended || self.watched.as_ref().is_some_and(AbortHandle::is_finished)
    }
}

/// Called by a task as its future is dropped. tokio does that under the task's id, also on an abort.
pub(crate) fn note_end() {
    if let Some(id) = task::try_id() {
        note(id, |task| task.has_ended = true);
    }
}

/// Has the reaper reclaim whatever this task checked out and still holds when it has finished.
///
/// That includes an unscoped [`Conn`](crate::Conn) that the task returns or passes on.
pub fn watch<T>(task: &JoinHandle<T>) {
    note(task.id(), |entry| entry.watched = Some(task.abort_handle()));
}

pub(super) fn has_finished(task: task::Id) -> bool {
    TASKS.read_sync(&task, |_, task| task.is_finished()) == Some(true)
}

/// Keeps a task from being forgotten while a connection may yet be checked out in its name: by a
/// lease that has lost its own, or by a guest of its scope.
pub(crate) struct Remembered(task::Id);

impl Remembered {
    pub(crate) fn new(task: task::Id) -> Self {
        TASKS.entry_sync(task).or_default().reminders += 1;
        Self(task)
    }
}

impl Drop for Remembered {
    fn drop(&mut self) {
        TASKS.remove_if_sync(&self.0, |task| {
            task.reminders -= 1;
            task.reminders == 0 && !task.has_ended && task.watched.is_none()
        });
    }
}

pub(super) fn register<D: Driver>(pool: &Arc<ServerPool<D>>) {
    let mut pools = POOLS.lock();
    // Only before the list would grow, which makes it O(1) for each pool.
    if pools.len() == pools.capacity() {
        pools.retain(|pool| pool.strong_count() > 0);
    }
    pools.push(Arc::<ServerPool<D>>::downgrade(pool));
}

/// Nothing says when a task from [`watch`] ends, so the keepers take turns to look.
pub(super) fn sweep() {
    let mut last = LAST_SWEEP.lock();
    if last.is_none_or(|last| last.elapsed() >= SWEEP_EVERY) {
        *last = Some(Instant::now());
        drop(last);
        prune();
    }
}

fn note(id: task::Id, change: impl FnOnce(&mut Task)) {
    change(&mut TASKS.entry_sync(id).or_default());
    if UNTIL_PRUNING.fetch_sub(1, Ordering::Relaxed) == 1 {
        prune();
    }
}

/// Forgets the finished tasks, except those that a reaper has yet to deal with.
fn prune() {
    let mut finished = HashSet::new();
    let mut work = 0;
    TASKS.iter_sync(|id, task| {
        finished.extend(task.is_finished().then_some(*id));
        true
    });
    if !finished.is_empty() {
        // Read second: a task that had finished by then has not checked out since, unless remembered.
        let pools = POOLS.lock().clone();
        for holders in pools.iter().filter_map(Weak::upgrade).map(|pool| pool.holders()) {
            work += 1 + holders.len();
            for task in holders.iter().filter_map(|who| who.task) {
                finished.remove(&task);
            }
        }
    }
    for id in finished {
        // Read last: a lease is counted here before it lets go of its slot.
        drop(TASKS.remove_if_sync(&id, |task| task.reminders == 0));
    }
    // As many tasks as the next pruning has work, so that it is O(1) for each.
    let due = (work + TASKS.len()).max(FEWEST_WORTH_PRUNING);
    UNTIL_PRUNING.store(due.try_into().unwrap_or(isize::MAX), Ordering::Relaxed);
}
