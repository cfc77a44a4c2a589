//! What a scope or a task has written, as far as its later reads must know.
//!
//! A write notes a number, and not a position. Samples of the server's position are numbered as they
//! begin. When a turn that may have written ends, it notes the next number, and any sample from then
//! on is past the write. So a write costs no round trip, and needs no answer from its connection.

use super::context::{self, Context};
use crate::contract::Driver;
use crate::rt;
use crate::server::{KeepAlive, ServerPool};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use tokio::sync::Notify;

/// A scope's record for each pool. The isolated scopes inside it share this.
pub(super) type Records = Arc<rt::Mutex<Vec<Arc<Written>>>>;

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
    /// Its scope has got a connection of one of the pool's servers.
    pub(crate) on_checkout: Notify,
    _pool: Option<KeepAlive>,
}

impl Written {
    pub(crate) fn new(samples_begun: Arc<AtomicU64>) -> Self {
        let (open, sample, is_lone, on_checkout) = Default::default();
        Self { pool: 0, samples_begun, open, sample, is_lone, on_checkout, _pool: None }
    }

    /// The current scope's. A new one starts from the sample that `before` gives.
    pub(crate) fn current<D: Driver>(
        pool: &Arc<ServerPool<D>>,
        samples_begun: &Arc<AtomicU64>,
        before: impl FnOnce() -> u64,
    ) -> Option<Arc<Self>> {
        let records = context::with(rt::task_id(), Context::records)?;
        let find = |all: &[Arc<Self>]| all.iter().find(|record| record.pool == pool.id).cloned();
        if let Some(known) = find(&records.lock()) {
            return Some(known);
        }
        let new = Self::new(samples_begun.clone());
        let new = Arc::new(Self { pool: pool.id, _pool: pool.keep_alive(), ..new });
        new.raise_to(before());
        let mut records = records.lock();
        Some(find(&records).unwrap_or_else(|| records.push_mut(new.clone()).clone()))
    }

    /// Says that its scope exists for one transaction, and so counts as none.
    pub(crate) fn mark_lone(&self) {
        self.is_lone.store(true, SeqCst);
    }

    pub(crate) fn is_lone(&self) -> bool {
        self.is_lone.load(SeqCst)
    }

    /// The first sample that covers all that it has committed by now.
    pub(crate) fn so_far(&self) -> u64 {
        self.needed_sample().min(self.samples_begun.load(SeqCst) + 1)
    }

    pub(crate) fn raise_to(&self, sample: u64) {
        self.sample.fetch_max(sample, SeqCst);
    }

    /// The sample that its reads must have, or zero.
    pub(crate) fn needed_sample(&self) -> u64 {
        // A write that is under way may have committed already, as under a guard.
        if self.open.load(SeqCst) > 0 { u64::MAX } else { self.sample.load(SeqCst) }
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
