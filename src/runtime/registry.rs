//! What is known across pools: which exist, and which tasks are watched.

use super::census::borrowers;
use super::shared::Shared;
use super::who::Who;
use crate::driver::Driver;
use crate::handoff::queue::Host;
use crate::sync::Mutex;
use std::collections::HashSet;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, Weak};
use tokio::task::{self, AbortHandle};

/// Bounds the time that a search for cycles keeps a pool locked.
const WAITERS_SEARCHED: usize = 1024;
const FEWEST_WORTH_PRUNING: usize = 64;

static POOLS: Mutex<Vec<Weak<dyn AnyPool>>> = Mutex::new(Vec::new());
/// Spawns on all threads insert here while the reapers read, hence a concurrent map.
static WATCHED: LazyLock<scc::HashMap<task::Id, AbortHandle>> = LazyLock::new(scc::HashMap::new);
static SPAWNS_UNTIL_PRUNING: AtomicUsize = AtomicUsize::new(FEWEST_WORTH_PRUNING);

/// A pool with every connection lent.
pub(super) struct Jam {
    pub(super) pool: u64,
    pub(super) name: String,
    pub(super) holders: Vec<Who>,
    pub(super) waiters: Vec<Who>,
}

pub(super) trait AnyPool: Send + Sync {
    fn holders(self: Arc<Self>) -> Vec<Who>;
    fn jam(self: Arc<Self>) -> Option<Jam>;
}

impl<D: Driver> AnyPool for Shared<D> {
    fn holders(self: Arc<Self>) -> Vec<Who> {
        self.queue().peek(|machine| borrowers(machine).map(|(who, _)| who).collect())
    }

    fn jam(self: Arc<Self>) -> Option<Jam> {
        self.queue().peek(|machine| {
            let holders: Vec<_> = borrowers(machine).map(|(who, _)| who).collect();
            (holders.len() >= machine.limits.max_size).then(|| Jam {
                pool: self.id,
                name: self.config.name.clone(),
                holders,
                waiters: machine.line.everyone().take(WAITERS_SEARCHED).collect(),
            })
        })
    }
}

pub(super) fn new_id() -> u64 {
    static POOLS_MADE: AtomicU64 = AtomicU64::new(0);
    POOLS_MADE.fetch_add(1, Ordering::Relaxed)
}

pub(super) fn register<D: Driver>(shared: &Arc<Shared<D>>) {
    let mut pools = POOLS.lock();
    pools.retain(|pool| pool.strong_count() > 0);
    pools.push(Arc::downgrade(shared) as Weak<dyn AnyPool>);
}

pub(super) fn pools() -> Vec<Arc<dyn AnyPool>> {
    POOLS.lock().iter().filter_map(Weak::upgrade).collect()
}

pub(crate) fn watch(task: AbortHandle) {
    drop(WATCHED.insert_sync(task.id(), task));
    if SPAWNS_UNTIL_PRUNING.fetch_sub(1, Ordering::Relaxed) == 1 {
        prune();
        // As many spawns as there are entries, so that pruning is O(1) for each.
        SPAWNS_UNTIL_PRUNING.store(WATCHED.len().max(FEWEST_WORTH_PRUNING), Ordering::Relaxed);
    }
}

pub(super) fn has_finished(task: task::Id) -> bool {
    WATCHED.read_sync(&task, |_, handle| handle.is_finished()).unwrap_or(false)
}

/// Forgets the finished tasks, except those that a reaper has yet to deal with.
fn prune() {
    let mut finished = HashSet::new();
    WATCHED.iter_sync(|id, handle| {
        finished.extend(handle.is_finished().then_some(*id));
        true
    });
    // Read second: a task that had finished by then cannot have checked out since.
    for task in pools().into_iter().flat_map(AnyPool::holders).filter_map(|who| who.task) {
        finished.remove(&task);
    }
    for id in finished {
        drop(WATCHED.remove_sync(&id));
    }
}
