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
pub(crate) struct Arrival {
    number: u32,
    /// How many had resumed when it last looked.
    seen: u32,
    yields: u8,
}

impl Order {
    pub(super) fn arrive(&mut self) -> Arrival {
        if self.resumed == self.arrived {
            *self = Self::default();
        }
        let number = self.arrived;
        self.arrived = number.saturating_add(1);
        Arrival { number, seen: u32::MAX, yields: 0 }
    }

    /// Whether a branch may go on. If not, it must yield and ask again.
    #[inline]
    pub(super) fn resume(&mut self, arrival: &mut Arrival) -> bool {
        // If the count stands still, an earlier branch was dropped or is no longer polled.
        if self.resumed < arrival.number
            && arrival.seen != self.resumed
            && arrival.yields < MOST_YIELDS
        {
            arrival.seen = self.resumed;
            arrival.yields += 1;
            return false;
        }
        self.resumed = self.resumed.max(arrival.number.saturating_add(1)).min(self.arrived);
        true
    }
}

/// Yields if the task's budget is spent. `arrival` starts as `None`, and is that again when ready.
#[inline]
pub(crate) fn poll_budget(arrival: &mut Option<Arrival>, cx: &mut Context<'_>) -> Poll<()> {
    if arrival.is_none() && !rt::must_yield() { Poll::Ready(()) } else { poll_yield(arrival, cx) }
}

fn poll_yield(arrival: &mut Option<Arrival>, cx: &mut Context<'_>) -> Poll<()> {
    let task = rt::task_id();
    *arrival = match *arrival {
        None => Some(context::with(task, |it| it.yielded.arrive()).unwrap_or_default()),
        Some(mut arrival) => {
            let must_wait =
                context::with(task, |it| it.yielded.resume(&mut arrival)) == Some(false);
            must_wait.then_some(arrival)
        }
    };
    if arrival.is_none() {
        return Poll::Ready(());
    }
    rt::wake_later(cx);
    Poll::Pending
}
