//! How fast the pool may dial a server that has been failing.

use crate::time::Time;
use std::time::Duration;

const SHORTEST_PAUSE: Duration = Duration::from_millis(25);
/// Short enough that a restarted server is back in use within a quarter of a second.
const LONGEST_EARLY_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
const LONG_OUTAGE: Duration = Duration::from_secs(30);

/// One backoff for the whole pool, so that the attempts do not multiply with the callers.
pub(super) struct Backoff {
    /// How many connects may run at once. Each success adds one, which doubles it per round.
    window: usize,
    failing_since: Option<Time>,
    retry_at: Time,
    deaths: Option<Deaths>,
}

/// A run of connections that died before their first answer. A mere login does not end it.
struct Deaths {
    since: Time,
    retry_at: Time,
}

impl Backoff {
    pub(super) fn new() -> Self {
        Self { window: usize::MAX, failing_since: None, retry_at: Time(0), deaths: None }
    }

    pub(super) fn window(&self) -> usize {
        self.window
    }

    pub(super) fn retry_at(&self) -> Time {
        self.retry_at.max(self.deaths.as_ref().map_or(Time(0), |deaths| deaths.retry_at))
    }

    /// Allows one probe at a time until a connect succeeds.
    pub(super) fn doubt(&mut self) {
        self.window = 1;
    }

    pub(super) fn succeeded(&mut self) {
        self.window = self.window.saturating_add(1);
        self.failing_since = None;
        self.retry_at = Time(0);
    }

    /// `jitter` is drawn from `0.0..1.0`.
    pub(super) fn failed(&mut self, now: Time, jitter: f64) {
        self.window = 1;
        self.retry_at = now + pause(now.since(*self.failing_since.get_or_insert(now)), jitter);
    }

    /// Says whether it was one of a run. A single death is replaced at once.
    pub(super) fn died_young(&mut self, now: Time, jitter: f64) -> bool {
        match self.deaths.as_mut().filter(|deaths| now < deaths.retry_at + LONGEST_PAUSE) {
            Some(deaths) => {
                self.window = 1;
                deaths.retry_at = now + pause(now.since(deaths.since), jitter);
                true
            }
            None => {
                self.deaths = Some(Deaths { since: now, retry_at: now });
                false
            }
        }
    }

    /// A new connection has answered.
    pub(super) fn survived(&mut self) {
        self.deaths = None;
    }
}

fn pause(outage: Duration, jitter: f64) -> Duration {
    let longest = if outage < LONG_OUTAGE { LONGEST_EARLY_PAUSE } else { LONGEST_PAUSE };
    outage.clamp(SHORTEST_PAUSE, longest).mul_f64(1.0 - jitter / 4.0)
}
