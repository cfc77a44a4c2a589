//! The tokio side of a pool: its clock, its background jobs, the reaper and what it reports.

pub(crate) mod blocking;
pub(crate) mod census;
pub(crate) mod clock;
mod diagnosis;
pub(crate) mod events;
pub(crate) mod executor;
pub(crate) mod hold_back;
pub(crate) mod jobs;
mod keeper;
pub(crate) mod link;
pub(crate) mod meter;
pub(crate) mod reaper;
pub(crate) mod registry;
pub(crate) mod shared;
mod short_lived;
pub(crate) mod standby;
pub(crate) mod stop;
pub(crate) mod warm_up;
pub(crate) mod who;

use std::panic::{AssertUnwindSafe, catch_unwind};

/// Runs a driver's or a user's code where a panic would otherwise cost the pool a slot.
#[inline]
pub(crate) fn shielded<R>(foreign: impl FnOnce() -> R) -> Option<R> {
    catch_unwind(AssertUnwindSafe(foreign)).ok()
}
