//! A pool's notion of time.

use std::ops::Add;
use std::time::Duration;

/// How often the keeper stores the time while the pool is in use.
pub(crate) const TICK: Duration = Duration::from_millis(100);

/// A stored time that is older than this is not trusted.
pub(crate) const LATE: Duration = Duration::from_millis(200);

/// Nanoseconds on a pool's own clock. Arithmetic saturates, so a huge duration means "never".
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Time(pub(crate) u64);

impl Time {
    pub(crate) const NEVER: Self = Self(u64::MAX);

    pub(crate) fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }

    /// The time at which an optional limit that starts now runs out.
    #[inline]
    pub(crate) fn after(self, limit: Option<Duration>) -> Self {
        limit.map_or(Self::NEVER, |limit| self + limit)
    }
}

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration.as_nanos().try_into().unwrap_or(u64::MAX)))
    }
}
