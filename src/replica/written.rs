//! What a scope or a task has written, as far as its later reads must know.

use super::{Need, Replicas};
use crate::pool::{KeepAlive, Shared};
use crate::scope::context;
use crate::{Driver, rt};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};

/// A scope's record for each pool. The isolated scopes inside it share this.
pub(crate) type Records = Arc<rt::Mutex<Vec<Arc<Written>>>>;

/// One writer's writes to one pool.
pub(crate) struct Written {
    pool: u64,
    samples_begun: Arc<AtomicU64>,
    /// How many are under way.
    open: AtomicUsize,
    /// The first sample that began after the latest had ended.
    sample: AtomicU64,
    /// Its scope exists for one transaction, whose caller is in none.
    is_lone: AtomicBool,
    _pool: Option<KeepAlive>,
}

impl Written {
    pub(super) fn new(samples_begun: Arc<AtomicU64>) -> Self {
        let (open, sample, is_lone) = Default::default();
        Self { pool: 0, samples_begun, open, sample, is_lone, _pool: None }
    }

    /// The current scope's.
    pub(crate) fn current<D: Driver>(pool: &Arc<Shared<D>>) -> Option<Arc<Self>> {
        let Replicas { samples_begun, callers, .. } = pool.replicas()?;
        let records = context::with(rt::task_id(), context::Context::records)?;
        let find = |all: &[Arc<Self>]| all.iter().find(|record| record.pool == pool.id).cloned();
        if let Some(known) = find(&records.lock()) {
            return Some(known);
        }
        let new = Self::new(samples_begun.clone());
        let new = Arc::new(Self { pool: pool.id, _pool: pool.keep_alive(), ..new });
        new.raise_to(callers.before_scope());
        let mut records = records.lock();
        Some(find(&records).unwrap_or_else(|| records.push_mut(new.clone()).clone()))
    }

    /// Says that the current scope exists for one transaction, and so counts as none.
    pub(crate) fn mark_lone<D: Driver>(pool: &Arc<Shared<D>>) {
        Self::current(pool).inspect(|scope| scope.is_lone.store(true, SeqCst));
    }

    pub(super) fn is_lone(&self) -> bool {
        self.is_lone.load(SeqCst)
    }

    /// The first sample that covers all that it has committed by now.
    pub(super) fn so_far(&self) -> u64 {
        self.need().sample.min(self.samples_begun.load(SeqCst) + 1)
    }

    pub(super) fn raise_to(&self, sample: u64) {
        self.sample.fetch_max(sample, SeqCst);
    }

    pub(super) fn need(&self) -> Need {
        // A write that is under way may have committed already, as under a guard.
        let sample = if self.open.load(SeqCst) > 0 { u64::MAX } else { self.sample.load(SeqCst) };
        Need { sample, position: None }
    }

    pub(crate) fn begin(self: Arc<Self>) -> Writing {
        self.open.fetch_add(1, SeqCst);
        Writing(self)
    }
}

/// A write that is under way. It lasts as long as its turn, whatever becomes of its caller.
pub(crate) struct Writing(Arc<Written>);

impl Drop for Writing {
    fn drop(&mut self) {
        let Written { samples_begun, open, sample, .. } = &*self.0;
        sample.fetch_max(samples_begun.load(SeqCst) + 1, SeqCst);
        open.fetch_sub(1, SeqCst);
    }
}
