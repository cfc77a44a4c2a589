//! What a scope has written, as far as its later reads must know.

use super::{Need, Replicas};
use crate::pool::{KeepAlive, Shared};
use crate::scope::context;
use crate::{Driver, rt};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};

/// A scope's record for each pool. The isolated scopes inside it share this.
pub(crate) type Records = Arc<rt::Mutex<Vec<Arc<Written>>>>;

/// One scope's writes to one pool.
pub(crate) struct Written {
    pool: u64,
    samples_begun: Arc<AtomicU64>,
    /// How many are under way.
    open: AtomicUsize,
    /// The first sample that began after the latest had ended.
    sample: AtomicU64,
    _pool: Option<KeepAlive>,
}

impl Written {
    /// The current scope's.
    pub(crate) fn current<D: Driver>(pool: &Arc<Shared<D>>) -> Option<Arc<Self>> {
        let Replicas { samples_begun, .. } = pool.replicas()?;
        let records = context::with(rt::task_id(), context::Context::records)?;
        let mut records = records.lock();
        let known = records.iter().find(|record| record.pool == pool.id).cloned();
        Some(known.unwrap_or_else(|| {
            let record = Self {
                pool: pool.id,
                samples_begun: samples_begun.clone(),
                open: AtomicUsize::new(0),
                sample: AtomicU64::new(0),
                _pool: pool.keep_alive(),
            };
            records.push_mut(Arc::new(record)).clone()
        }))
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
