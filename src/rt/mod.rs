//! Everything that the core takes from the machine and from tokio: locks, atomics, thread-locals,
//! tasks, timers and the clock.
//!
//! The models in `loom-tests/` compile the rest of the core, unchanged, over their own `rt`.

mod clock;
mod executor;
mod mutex;
mod stay;

pub(crate) use clock::Clock;
pub(crate) use executor::{Executor, Home};
pub(crate) use mutex::Mutex;
/// The one kind that may be locked under another. None may be locked under it.
pub(crate) use mutex::Mutex as InnerMutex;
pub(crate) use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
pub(crate) use std::thread_local as local;
pub(crate) use tokio::task::{try_id as task_id, yield_now};
pub(crate) use tokio::time::timeout;

use std::cell::Cell;
use std::pin::pin;
use std::task::{Context, Poll, Waker};
use tokio::task::coop;

/// A call to the pool is so much cheaper than I/O that several make one unit of tokio's budget.
const CALLS_PER_UNIT: u8 = 7;

local! {
    static FREE_CALLS: Cell<u8> = const { Cell::new(0) };
}

/// Has the caller polled again, after whatever else is ready to run.
pub(crate) fn wake_later(cx: &mut Context<'_>) {
    let _ = pin!(yield_now()).poll(cx);
}

/// Whether the task has used up its budget, so that calls that are always ready starve no worker.
#[inline]
pub(crate) fn must_yield() -> bool {
    // Unlike `get` and `set`, `try_with` is inlined.
    let is_free = FREE_CALLS.try_with(|left| left.get().checked_sub(1).map(|it| left.set(it)));
    is_free == Ok(None) && !spend_budget()
}

fn spend_budget() -> bool {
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

pub(crate) fn is_in_runtime() -> bool {
    tokio::runtime::Handle::try_current().is_ok()
}
