//! How fast the pool may dial a server that has been failing.

use crate::base::Time;
use std::time::Duration;

const SHORTEST_PAUSE: Duration = Duration::from_millis(25);
/// Short enough that a restarted server is back in use within a quarter of a second.
const LONGEST_EARLY_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
const LONG_OUTAGE: Duration = Duration::from_secs(30);

/// One backoff for the whole pool, so that the attempts do not multiply with the callers.
pub(super) struct Backoff {
    /// How many connects may run at once. Each success adds one, which doubles it per round.
    pub(super) window: usize,
    failures: Option<Outage>,
    /// Connections that died before their first answer. Only an answer ends it, and no mere login.
    pub(super) deaths: Option<Outage>,
    jitter: fastrand::Rng,
}

#[derive(Clone, Copy)]
pub(super) struct Outage {
    since: Time,
    retry_at: Time,
}

impl Backoff {
    pub(super) fn new() -> Self {
        Self { window: usize::MAX, failures: None, deaths: None, jitter: fastrand::Rng::new() }
    }

    pub(super) fn retry_at(&self) -> Time {
        self.failures.iter().chain(&self.deaths).map(|it| it.retry_at).max().unwrap_or_default()
    }

    pub(super) fn succeeded(&mut self) {
        self.window = self.window.saturating_add(1);
        self.failures = None;
    }

    pub(super) fn failed(&mut self, now: Time) {
        self.failures = Some(self.pause(self.failures.map_or(now, |it| it.since), now));
    }

    /// Says whether it was one of a run. A single death is replaced at once.
    pub(super) fn died_young(&mut self, now: Time) -> bool {
        let run = self.deaths.filter(|deaths| now < deaths.retry_at + LONGEST_PAUSE);
        let first = Outage { since: now, retry_at: now };
        self.deaths = Some(run.map_or(first, |run| self.pause(run.since, now)));
        run.is_some()
    }

    fn pause(&mut self, since: Time, now: Time) -> Outage {
        self.window = 1;
        let outage = now.since(since);
        let longest = if outage < LONG_OUTAGE { LONGEST_EARLY_PAUSE } else { LONGEST_PAUSE };
        let pause = outage.clamp(SHORTEST_PAUSE, longest).mul_f64(1.0 - self.jitter.f64() / 4.0);
        Outage { since, retry_at: now + pause }
    }
}
