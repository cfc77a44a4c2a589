//! Many pools under one cap.
//!
//! Each pool keeps its own lock and queue. At the end of every event it reports its *standing* to the
//! group's quota, whose lock is the only one that is ever taken inside another. The quota then names
//! the next step, by the order in which the waiters of all pools arrived.
//!
//! | The group has | Next |
//! |---|---|
//! | Room, and a pool that wants it | The pool with the first rank connects |
//! | No room, and more such pools than closes under way | The longest-idle connection is closed |
//! | The same, when a connection comes back for a later rank | That one is closed, unless it is new (`load.rs`) |
//!
//! If the step is another pool's, that pool is *nudged* once the lock is released, and reports in turn.
//! So every change ends with a look at what is next, and no wake-up is lost.

mod keeper;
mod load;
mod nudge;
mod quota;
mod share;

pub(super) use share::Share;

use super::{History, ServerPool};
use crate::base::GroupStatus;
use crate::contract::Driver;
use crate::rt::{Clock, InnerMutex, Mutex};
use keeper::Alarms;
use quota::Quota;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use tokio::sync::Notify;

/// Dropping it takes a pool's key out of its group's directory.
pub(crate) type Listing = Box<dyn Send + Sync>;

/// What a group's pools share.
pub(crate) struct Group<D: Driver> {
    pub(crate) max_total: usize,
    quota: InnerMutex<Quota<Weak<ServerPool<D>>>>,
    order: AtomicU64,
    /// Each pool has a clock of its own. This one starts with the first.
    clock: OnceLock<Clock>,
    alarms: Mutex<Alarms<D>>,
    keeper_alarm: Notify,
    pub(crate) history: Arc<History<D>>,
}

impl<D: Driver> Group<D> {
    pub(crate) fn new(max_total: usize) -> Self {
        Self {
            max_total,
            quota: InnerMutex::new(Quota::new(max_total)),
            order: AtomicU64::new(0),
            clock: OnceLock::new(),
            alarms: Mutex::new(Alarms::new()),
            keeper_alarm: Notify::new(),
            history: Arc::new(History::new()),
        }
    }

    pub(super) fn next_order(&self) -> u64 {
        self.order.fetch_add(1, Ordering::Relaxed)
    }

    pub(crate) fn status(&self, pools: usize) -> GroupStatus {
        let quota = self.quota.lock();
        GroupStatus {
            max_total: self.max_total,
            size: quota.size,
            pools,
            waiting_pools: quota.wanting(),
        }
    }
}
