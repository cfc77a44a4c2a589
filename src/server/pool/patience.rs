//! Learning how long callers wait before they give up, and how fast a queue moves. Plain state machines.

use crate::base::Time;
use std::time::Duration;

/// A caller that leaves sooner has only been trying its luck.
pub(super) const LEAST_AGE: Duration = Duration::from_millis(10);
/// How many must have given up at about the same age.
const QUORUM: u64 = 4;
/// They must be at least one for every so many that were served meanwhile.
const ONE_IN: u64 = 10;
/// What was learnt is forgotten when nobody has given up or been refused for this long.
pub(super) const QUIET: Duration = Duration::from_secs(1);
/// Refusals alone keep it for no longer, since the callers may have become patient.
const LONGEST: Duration = Duration::from_secs(60);

/// A majority vote among ages.
#[derive(Clone, Copy, Default)]
pub(super) struct Vote {
    pub(super) age: Duration,
    pub(super) lead: u64,
    since: Time,
}

impl Vote {
    /// Says whether enough have agreed, and over a `span` that is too long for one event to explain it.
    pub(super) fn cast(
        &mut self,
        age: Duration,
        slack: Duration,
        span: Duration,
        now: Time,
    ) -> bool {
        if self.lead == 0 {
            *self = Self { age, lead: 0, since: now };
        }
        let agrees = age.abs_diff(self.age) <= slack;
        self.lead = if agrees { self.lead + 1 } else { self.lead - 1 };
        agrees && self.lead >= QUORUM && now.since(self.since) >= span
    }
}

#[derive(Default)]
pub(super) struct Patience {
    vote: Vote,
    /// How many had been served when the vote began.
    served: u64,
    last_give_up: Time,
    /// The age at which callers give up, and when that was last shown.
    learnt: Option<(Duration, Time)>,
    last_refusal: Time,
}

impl Patience {
    /// `served` is how many have been served so far.
    pub(super) fn gave_up(&mut self, age: Duration, served: u64, now: Time) {
        if now.since(self.vote.since) > 2 * QUIET.max(age) {
            self.vote.lead = 0;
        }
        if self.vote.lead == 0 {
            self.served = served;
        }
        self.last_give_up = now;
        if self.vote.cast(age, self.vote.age / 4, age / 20, now)
            && self.vote.lead * ONE_IN >= served - self.served
        {
            self.learnt = Some((self.vote.age, now));
        }
    }

    pub(super) fn refused(&mut self, now: Time) {
        self.last_refusal = now;
    }

    /// The age at which callers give up, while there is evidence of that.
    pub(super) fn age(&self, now: Time) -> Option<Duration> {
        let (age, shown) = self.learnt?;
        let is_felt = now.since(shown.max(self.last_refusal)) <= QUIET;
        (is_felt && now.since(shown) <= LONGEST).then_some(age)
    }

    /// Whether it has nothing that could still count.
    pub(super) fn is_blank(&self, now: Time) -> bool {
        self.age(now).is_none() && now.since(self.last_give_up) > 2 * QUIET.max(self.vote.age)
    }
}

/// How fast a line has moved of late.
#[derive(Default)]
pub(super) struct Pace {
    /// Two earlier times, each with how many had been served by then.
    marks: Option<[(Time, u64); 2]>,
    /// How many have given up while they were served. They make a line move faster than it can go on.
    pub(super) wasted: u64,
}

impl Pace {
    /// How long it takes to serve so many more, by about the last `span`.
    pub(super) fn time_for(
        &mut self,
        count: usize,
        served: u64,
        span: Duration,
        now: Time,
    ) -> Duration {
        let served = served.saturating_sub(self.wasted);
        let marks = self.marks.get_or_insert([(now, served); 2]);
        if now.since(marks[1].0) > 2 * span {
            *marks = [(now, served); 2];
        } else if now.since(marks[1].0) > span {
            *marks = [marks[1], (now, served)];
        }
        let (since, before) = marks[0];
        let nanos = now.since(since).as_nanos() * count as u128
            / u128::from(served.saturating_sub(before).max(1));
        Duration::from_nanos(nanos.try_into().unwrap_or(u64::MAX))
    }
}
