//! A pool's clock. It follows tokio's, so paused time works, unless its keeper's time cannot pause.

use crate::base::{LATE, Time};
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering};
use tokio::time::Instant;

pub(crate) struct Clock {
    epoch: Instant,
    /// A caller on paused time must not carry the pool away from a keeper on real time.
    is_real: bool,
    /// A paused runtime can run far ahead of the one that follows it. This makes up the difference.
    skew: AtomicI64,
    /// When the keeper must have ticked again, by the operating system's cheap clock.
    late_after: AtomicU64,
}

impl Clock {
    pub(crate) fn new(is_real: bool) -> Self {
        Self { epoch: read(is_real), is_real, skew: 0.into(), late_after: 0.into() }
    }

    pub(crate) fn now(&self) -> Time {
        Time(u64::try_from(self.signed_now()).unwrap_or(0))
    }

    /// Moves the clock forward, if need be, so that it reads at least `time` on this runtime.
    pub(crate) fn catch_up(&self, time: Time) {
        let behind = i64::try_from(time.0).unwrap_or(i64::MAX).saturating_sub(self.signed_now());
        self.skew.fetch_add(behind.max(0), Ordering::Relaxed);
    }

    pub(crate) fn ticked(&self) {
        let late_after = coarsetime::Instant::now() + coarsetime::Duration::from(LATE);
        self.late_after.store(late_after.as_ticks(), Ordering::Relaxed);
    }

    #[inline]
    pub(crate) fn is_tick_late(&self) -> bool {
        coarsetime::Instant::now().as_ticks() > self.late_after.load(Ordering::Relaxed)
    }

    fn signed_now(&self) -> i64 {
        let now = read(self.is_real);
        let nanos =
            |duration: std::time::Duration| i64::try_from(duration.as_nanos()).unwrap_or(i64::MAX);
        let elapsed =
            now.checked_duration_since(self.epoch).map_or_else(|| -nanos(self.epoch - now), nanos);
        elapsed.saturating_add(self.skew.load(Ordering::Relaxed))
    }
}

fn read(is_real: bool) -> Instant {
    if is_real { std::time::Instant::now().into() } else { Instant::now() }
}
