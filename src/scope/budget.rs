//! Yielding to other tasks without reordering a scope's branches.

use super::context;
use tokio::task::{coop, yield_now};

/// The branches of a scope that found the task's budget spent, numbered as they came.
#[derive(Default)]
pub(super) struct Deferred {
    arrived: u32,
    resumed: u32,
}

impl Deferred {
    fn arrive(&mut self) -> u32 {
        if self.resumed == self.arrived {
            *self = Self::default();
        }
        let rank = self.arrived;
        self.arrived = rank.saturating_add(1);
        rank
    }

    /// Lets a branch go on, or returns the count for it to wait on.
    fn resume(&mut self, rank: u32, seen: Option<u32>) -> Option<u32> {
        // If the count stands still, an earlier branch was dropped or is no longer polled.
        if self.resumed < rank && seen != Some(self.resumed) {
            return Some(self.resumed);
        }
        self.resumed = self.resumed.max(rank.saturating_add(1)).min(self.arrived);
        None
    }
}

/// Spends a unit of the task's budget, so that a call that is always ready cannot starve a worker.
///
/// Neither `join!` nor tokio resumes branches in the order in which they yielded, so each lets the
/// earlier ones go first.
#[inline]
pub(crate) async fn cooperate() {
    if coop::has_budget_remaining() {
        return coop::consume_budget().await;
    }
    let rank = with_deferred(Deferred::arrive).unwrap_or_default();
    let mut seen = None;
    loop {
        yield_now().await;
        seen = with_deferred(|deferred| deferred.resume(rank, seen)).flatten();
        if seen.is_none() {
            return;
        }
    }
}

fn with_deferred<R>(f: impl FnOnce(&mut Deferred) -> R) -> Option<R> {
    context::with(|context| context.holdings(|holdings| f(&mut holdings.deferred)))
}
