//! What each replica is known to have replayed, as a plain state machine.
//!
//! The primary's position is sampled at intervals, and a write is covered by any sample that began
//! after it ended. Old samples are thinned out in proportion to their age, so a few hundred measure
//! any lag to within an eighth.

use crate::base::{ReplicaState, Time};
use crate::contract::{Position, Progress};
use crate::scope::Written;
use std::time::Duration;

/// The gap between two samples that are kept is at most this part of their age.
const RESOLUTION: u32 = 8;
/// How long a replica that answers probes, but no login of its pool's, is left alone.
const REST: Duration = Duration::from_secs(1);

/// What a read must see.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Need {
    /// The number of the first sample that covers its scope's writes, or zero if there are none.
    pub(super) sample: u64,
    pub(super) position: Option<Position>,
}

impl Need {
    pub(super) fn of(written: &Written) -> Self {
        Self { sample: written.needed_sample(), position: None }
    }

    /// Only its position, if that is further than one that has been met.
    pub(super) fn beyond(self, met: Option<Position>) -> Self {
        Self { sample: 0, position: self.position.filter(|_| self.position > met) }
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Contact {
    #[default]
    Unknown,
    Down,
    Up,
}

#[derive(Clone, Copy)]
struct Sample {
    number: u64,
    at: Time,
    progress: Progress,
}

#[derive(Clone, Default)]
struct Follower {
    contact: Contact,
    progress: Option<Progress>,
    /// How far it had come on the timeline before its present one.
    earlier: Option<Position>,
    rests_until: Time,
    lag: Option<Duration>,
}

pub(super) struct Tracker {
    primary: Contact,
    /// The server that the primary's probe last reached.
    probed_instance: Option<u64>,
    /// Oldest first.
    samples: Vec<Sample>,
    followers: Vec<Follower>,
    max_lag: Option<Duration>,
    between_samples: Duration,
    /// When the primary last answered with anything but a sample.
    alive_at: Option<Time>,
}

impl Tracker {
    pub(super) fn new(
        replicas: usize,
        max_lag: Option<Duration>,
        between_samples: Duration,
    ) -> Self {
        Self {
            primary: Contact::Unknown,
            probed_instance: None,
            samples: Vec::new(),
            followers: vec![Follower::default(); replicas],
            max_lag,
            between_samples,
            alive_at: None,
        }
    }

    /// Nobody is watching, so nothing that is known will stay true.
    pub(super) fn forget(&mut self) {
        *self = Self::new(self.followers.len(), self.max_lag, self.between_samples);
    }

    /// A probe of the primary has ended. A standby's answer says nothing of the writes.
    pub(super) fn sampled(&mut self, number: u64, now: Time, answer: Option<Progress>) {
        self.probed_instance = answer.map(|it| it.instance).or(self.probed_instance);
        let Some(progress) = answer.filter(|it| !it.is_standby) else {
            return self.lost(None);
        };
        self.primary = Contact::Up;
        self.samples.push(Sample { number, at: now, progress });
        let is_close = |three: &[Sample]| {
            three[2].at.since(three[0].at) <= now.since(three[2].at) / RESOLUTION
        };
        while let Some(index) = self.samples.windows(3).position(is_close) {
            self.samples.remove(index + 1);
        }
    }

    /// The primary is there, and has refused a probe.
    pub(super) fn refused(&mut self, now: Time) {
        self.primary = Contact::Up;
        self.alive_at = Some(now);
    }

    pub(super) fn alive(&mut self, now: Time) {
        self.alive_at = Some(now);
    }

    /// For how long the primary has gone on with a sample overdue. Any replica may lack all of that.
    fn unsampled(&self) -> Duration {
        let both = self.alive_at.zip(self.samples.last());
        let gap = both.map_or(Duration::ZERO, |(alive, latest)| alive.since(latest.at));
        gap.saturating_sub(self.between_samples.saturating_mul(2))
    }

    /// Whether the primary's probe is connected to another server than this one.
    pub(super) fn probes_elsewhere(&self, primary: Progress) -> bool {
        !primary.is_standby && self.probed_instance.is_some_and(|it| it != primary.instance)
    }

    /// A probe of a replica has been answered.
    pub(super) fn probed(&mut self, replica: usize, progress: Progress) {
        self.followers[replica].contact = Contact::Up;
        self.observe(replica, progress);
    }

    /// A replica's pool has opened a connection. After a restart, it may have less than it had.
    pub(super) fn connected(&mut self, replica: usize, progress: Progress) {
        self.followers[replica].rests_until = Time(0);
        self.observe(replica, progress);
    }

    fn observe(&mut self, replica: usize, progress: Progress) {
        let follower = &mut self.followers[replica];
        let before = follower.progress.replace(progress);
        let before = before.filter(|it| it.instance == progress.instance).map(|it| it.position);
        follower.earlier = match before {
            Some(before) if before.timeline < progress.position.timeline => Some(before),
            _ => follower
                .earlier
                .filter(|it| before.is_some() && it.offset <= progress.position.offset),
        };
        self.followers[replica].lag = self.lag_of(&self.followers[replica]);
    }

    /// A replica, or else the primary, has failed. It counts as down until a probe is answered.
    pub(super) fn lost(&mut self, replica: Option<usize>) {
        *replica.map_or(&mut self.primary, |it| &mut self.followers[it].contact) = Contact::Down;
    }

    pub(super) fn rest(&mut self, replica: usize, now: Time) {
        self.followers[replica].rests_until = now + REST;
    }

    /// For how long the primary had what the replica lacks, as of the primary's last answer. So it
    /// stops growing while the primary is down.
    fn lag_of(&self, follower: &Follower) -> Option<Duration> {
        let latest = self.samples.last()?.at;
        let age = follower.progress?.age;
        Some(match self.samples.iter().rposition(|it| self.has(follower, it.progress.sendable)) {
            Some(had) => self.samples.get(had + 1).map_or(Duration::ZERO, |it| latest.since(it.at)),
            None => latest.since(self.samples.first()?.at).max(age),
        })
    }

    /// A later timeline counts only if the primary is on it. Otherwise the two have parted.
    fn has(&self, follower: &Follower, wanted: Position) -> bool {
        let current = self.samples.last().map(|it| it.progress.position.timeline);
        follower.progress.iter().map(|it| it.position).chain(follower.earlier).any(|it| {
            let has_followed = it.timeline > wanted.timeline && Some(it.timeline) == current;
            it.offset >= wanted.offset && (it.timeline == wanted.timeline || has_followed)
        })
    }

    /// A position that covers the writes before a sample's number, once there is one.
    pub(super) fn position_after(&self, number: u64) -> Option<Position> {
        let first = self.samples.partition_point(|sample| sample.number < number);
        self.samples.get(first).map(|sample| sample.progress.position)
    }

    /// It changes when a replica comes to cover more: its position, and the latest sample that it has.
    pub(super) fn reach(&self, replica: usize) -> (Option<Position>, u64) {
        let follower = &self.followers[replica];
        let had = self.samples.iter().rfind(|it| self.has(follower, it.progress.position));
        (follower.progress.map(|it| it.position), had.map_or(0, |it| it.number))
    }

    pub(super) fn covers(&self, replica: usize, need: Need) -> bool {
        let has = |position| self.has(&self.followers[replica], position);
        // The first sample may be beyond where its timeline was left.
        let latest = self.samples.last().filter(|it| it.number >= need.sample);
        let has_writes = need.sample == 0
            || self.position_after(need.sample).is_some_and(has)
            || latest.is_some_and(|it| has(it.progress.position));
        has_writes && need.position.is_none_or(has)
    }

    /// The same for one connection, which may not lead to the server that was last heard of.
    pub(super) fn covers_on(&self, replica: usize, instance: u64, need: Need) -> bool {
        // A server that takes writes has a log of its own, unless a sample shows otherwise.
        let is_vouched_for = |it: Progress| it.is_standby || !self.samples.is_empty();
        let progress = self.followers[replica].progress.filter(|_| !self.is_stranger(replica));
        let is_same = progress.is_some_and(|it| it.instance == instance && is_vouched_for(it));
        need == Need::default() || (is_same && self.covers(replica, need))
    }

    pub(super) fn is_primary_down(&self) -> bool {
        self.primary == Contact::Down
    }

    pub(super) fn is_standby(&self, replica: usize) -> bool {
        self.followers[replica].progress.is_some_and(|it| it.is_standby)
    }

    /// Whether it is of another cluster, or writes a log of its own that positions cannot tell from
    /// the primary's, as a standby does that was started without being promoted.
    pub(super) fn is_stranger(&self, replica: usize) -> bool {
        let both = self.followers[replica].progress.zip(self.samples.last());
        both.is_some_and(|(own, Sample { progress: primary, .. })| {
            let is_rival = !own.is_standby && own.instance != primary.instance;
            own.cluster != primary.cluster
                || (is_rival && own.position.timeline <= primary.position.timeline)
        })
    }

    /// Whether a read could go to a replica that lacks something.
    pub(super) fn any_lacks(&self, need: Need, now: Time) -> bool {
        let lacks = |it| self.state(it, now).0 == ReplicaState::Serving && !self.covers(it, need);
        !self.is_primary_down() && (0..self.followers.len()).any(lacks)
    }

    pub(super) fn state(&self, replica: usize, now: Time) -> (ReplicaState, Option<Duration>) {
        let Follower { contact, rests_until, lag, .. } = self.followers[replica];
        let lag = lag.map(|lag| lag.saturating_add(self.unsampled()));
        let is_blind = self.primary != Contact::Unknown && self.samples.is_empty();
        let is_too_much = |most| lag.map_or(is_blind && self.alive_at.is_some(), |it| it > most);
        match contact {
            Contact::Down => (ReplicaState::Down, None),
            _ if rests_until > now || self.is_stranger(replica) => (ReplicaState::Down, None),
            Contact::Up if self.max_lag.is_some_and(is_too_much) => (ReplicaState::Lagging, lag),
            Contact::Up if lag.is_some() || is_blind || self.is_primary_down() => {
                (ReplicaState::Serving, lag)
            }
            Contact::Up | Contact::Unknown => (ReplicaState::Unknown, None),
        }
    }
}
