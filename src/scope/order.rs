//! Keeping a scope's branches in the order in which they asked.
//!
//! Branches that waited for one checkout, or yielded for one spent budget, are woken together, and
//! neither `join!` nor tokio resumes them in order. So each lets the earlier ones go first.

use super::context;
use crate::rt;
use std::task::{Context, Poll};

/// `join!` rotates by one branch in each poll, so this orders as many. It also bounds the polls.
const MOST_YIELDS: u8 = 64;

#[derive(Default)]
pub(super) struct Order {
    arrived: u32,
    resumed: u32,
}

/// One branch's place in an [`Order`].
#[derive(Clone, Copy, Default)]
pub(crate) struct Rank {
    number: u32,
    /// How many had resumed when it last looked.
    seen: u32,
    yields: u8,
}

impl Order {
    pub(super) fn arrive(&mut self) -> Rank {
        if self.resumed == self.arrived {
            *self = Self::default();
        }
        let number = self.arrived;
        self.arrived = number.saturating_add(1);
        Rank { number, seen: u32::MAX, yields: 0 }
    }

    /// Whether a branch may go on. If not, it must yield and ask again.
    #[inline]
    pub(super) fn resume(&mut self, rank: &mut Rank) -> bool {
        // If the count stands still, an earlier branch was dropped or is no longer polled.
        if self.resumed < rank.number && rank.seen != self.resumed && rank.yields < MOST_YIELDS {
            (rank.seen, rank.yields) = (self.resumed, rank.yields + 1);
            return false;
        }
        self.resumed = self.resumed.max(rank.number.saturating_add(1)).min(self.arrived);
        true
    }
}

/// Yields if the task's budget is spent. `rank` starts as `None`, and is that again when ready.
#[inline(always)]
pub(crate) fn poll_budget(rank: &mut Option<Rank>, cx: &mut Context<'_>) -> Poll<()> {
    if rank.is_none() && !rt::must_yield() { Poll::Ready(()) } else { poll_yield(rank, cx) }
}

fn poll_yield(rank: &mut Option<Rank>, cx: &mut Context<'_>) -> Poll<()> {
    let task = rt::task_id();
    *rank = match *rank {
        None => Some(context::with(task, |it| it.yielded.arrive()).unwrap_or_default()),
        Some(mut rank) => {
            let must_wait = context::with(task, |it| it.yielded.resume(&mut rank)) == Some(false);
            must_wait.then_some(rank)
        }
    };
    if rank.is_none() {
        return Poll::Ready(());
    }
    rt::wake_later(cx);
    Poll::Pending
}
