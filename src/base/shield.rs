//! Running a driver's or a user's code where a panic would cost the pool a slot.

use std::panic::{AssertUnwindSafe, catch_unwind};

/// `None` if it panicked.
#[inline]
pub(crate) fn shielded<R>(foreign: impl FnOnce() -> R) -> Option<R> {
    catch_unwind(AssertUnwindSafe(foreign)).ok()
}
