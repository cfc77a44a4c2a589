//! Yielding to other tasks without reordering a scope's branches.

use super::context;
use std::cell::Cell;
use std::task::{Context, Poll, Waker};
use tokio::task::{coop, yield_now};

/// A call here is so much cheaper than I/O that several make one unit of tokio's budget.
const CALLS_PER_UNIT: u8 = 4;

thread_local! {
    static FREE_CALLS: Cell<u8> = const { Cell::new(0) };
}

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

/// Says when to call [`cooperate`], so that calls that are always ready cannot starve a worker.
#[inline]
pub(crate) fn is_due() -> bool {
    let left = FREE_CALLS.get();
    FREE_CALLS.set(left.saturating_sub(1));
    left == 0 && !spend()
}

/// Spends a unit of the task's budget. If there is none, every call is due until there is.
fn spend() -> bool {
    // The waker is used only when there is no budget.
    let mut cx = Context::from_waker(Waker::noop());
    if coop::has_budget_remaining()
        && let Poll::Ready(unit) = coop::poll_proceed(&mut cx)
    {
        unit.made_progress();
        FREE_CALLS.set(CALLS_PER_UNIT - 1);
        return true;
    }
    false
}

/// Yields, because the task's budget is spent.
///
/// Neither `join!` nor tokio resumes branches in the order in which they yielded, so each lets the
/// earlier ones go first.
pub(crate) async fn cooperate() {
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
    context::with_holdings(|holdings| f(&mut holdings.deferred))
}
