//! Running a driver's or a user's code where a panic or a hang would cost the pool a slot.

use crate::rt;
use futures::FutureExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

/// `None` if it panicked.
#[inline]
pub(crate) fn shielded<R>(foreign: impl FnOnce() -> R) -> Option<R> {
    catch_unwind(AssertUnwindSafe(foreign)).ok()
}

/// `None` if the work panicked or ran out of time. For the pool's own tasks, which have timers.
// Not an `async fn`, which would hold `work` twice.
pub(crate) fn bounded<T>(
    limit: Duration,
    work: impl Future<Output = T>,
) -> impl Future<Output = Option<T>> {
    rt::timeout(limit, AssertUnwindSafe(work).catch_unwind()).map(|result| result.ok()?.ok())
}
