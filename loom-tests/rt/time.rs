//! A clock that moves only when a model moves it.

use crate::base::{LATE, Time};
use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Poll, Waker};
use std::time::Duration;

thread_local! {
    static NOW: Cell<Time> = const { Cell::new(Time(0)) };
    static TIMERS: RefCell<Vec<(Time, Waker)>> = const { RefCell::new(Vec::new()) };
}

pub(super) fn reset() {
    NOW.set(Time(0));
    // A task that is still there belongs to an execution that is over, and must not be dropped.
    TIMERS.take().into_iter().for_each(std::mem::forget);
}

/// Jumps ahead, and runs the timers that are then due.
pub(crate) fn advance(duration: Duration) {
    NOW.set(NOW.get() + duration);
    let is_due = |timer: &mut (Time, Waker)| timer.0 <= NOW.get();
    let due: Vec<_> = TIMERS.with_borrow_mut(|timers| timers.extract_if(.., is_due).collect());
    due.into_iter().for_each(|(_, waker)| waker.wake());
}

pub(crate) fn timeout<F: Future>(
    limit: Duration,
    work: F,
) -> impl Future<Output = Result<F::Output, ()>> {
    let deadline = NOW.get() + limit;
    async move {
        let mut work = pin!(work);
        poll_fn(|cx| match work.as_mut().poll(cx) {
            Poll::Pending if NOW.get() >= deadline => Poll::Ready(Err(())),
            Poll::Pending => {
                TIMERS.with_borrow_mut(|timers| timers.push((deadline, cx.waker().clone())));
                Poll::Pending
            }
            Poll::Ready(output) => Poll::Ready(Ok(output)),
        })
        .await
    }
}

pub(crate) struct Clock {
    late_after: AtomicU64,
}

impl Clock {
    pub(crate) fn new(_: bool) -> Self {
        Self { late_after: AtomicU64::new(0) }
    }

    pub(crate) fn now(&self) -> Time {
        NOW.get()
    }

    pub(crate) fn catch_up(&self, _: Time) {}

    pub(crate) fn ticked(&self) {
        self.late_after.store((NOW.get() + LATE).0, Ordering::Relaxed);
    }

    pub(crate) fn is_tick_late(&self) -> bool {
        NOW.get().0 > self.late_after.load(Ordering::Relaxed)
    }
}
