//! The pool's life: deadlines, connect results, resizing, pausing and closing.

use super::lending::{Condition, Machine, TICK};
use super::line::Wait;
use super::slots::{Slot, Stamp, State};
use super::time::{Span, Time};
use super::{Effect, Effects, Job, Parts};
use std::time::Duration;

/// How long a granted waiter has to claim its connection.
pub(crate) const CLAIM_WITHIN: Duration = Duration::from_millis(600);
/// How often the reaper looks at the loans of a pool in which nothing else happens.
const PATROL: Duration = Duration::from_millis(500);

/// The terms of a new connection.
pub(crate) struct Opened {
    /// With its jitter already applied.
    pub(crate) lifetime: Option<Duration>,
    pub(crate) idle_limit: Option<Duration>,
    pub(crate) can_cut: bool,
}

impl<P: Parts> Machine<P> {
    pub(crate) fn connected(
        &mut self,
        stamp: Stamp,
        item: P::Item,
        opened: Opened,
        effects: &mut Effects<P>,
    ) {
        self.backoff.succeeded();
        // However short the lifetime, the waiter that it was opened for gets to use it.
        let retire_at = self.now.after(opened.lifetime).max(self.now + Duration::from_nanos(1));
        if let Some(slot) = self.slots.find(stamp) {
            slot.retire_at = slot.retire_at.min(retire_at);
            // Short of the server's own limit, so as not to race it.
            slot.idle_limit = opened
                .idle_limit
                .map_or(Span::ENDLESS, |limit| (limit - limit / 4).max(TICK).into());
            slot.can_cut = opened.can_cut;
        }
        self.give_back(stamp, item, Condition::Clean, effects);
        self.settle(effects);
        effects.push(Effect::Changed);
    }

    /// A `rejection` is a failure that waiting cannot mend. It fails the waiters at once, unless
    /// an open connection may yet serve them.
    pub(crate) fn connect_failed(
        &mut self,
        stamp: Stamp,
        rejection: Option<&P::Failure>,
        jitter: f64,
        effects: &mut Effects<P>,
    ) {
        self.backoff.failed(self.now, jitter);
        if let Some(rejection) = rejection.filter(|_| self.open_connections() == 0) {
            self.fail_waiters(rejection, effects);
        }
        self.free(stamp, effects);
    }

    /// One connection found its server gone, so the others are checked before anyone gets them.
    pub(crate) fn suspect_all(&mut self, effects: &mut Effects<P>) {
        self.backoff.doubt();
        if !self.limits.has_ping {
            return;
        }
        for slot in self.slots.iter_mut() {
            slot.suspect = !matches!(slot.state(), State::Connecting | State::Checking);
        }
        while let Some(&key) = self.idle.last() {
            let Some(item) = self.take_idle(key) else { break };
            self.start_check(key, item, effects);
        }
    }

    /// The owner of a loan has ended, but someone still has the connection in hand.
    pub(crate) fn mark_overdue(&mut self, stamp: Stamp, grace: Duration, effects: &mut Effects<P>) {
        if let Some(slot) = self.slots.find(stamp)
            && let &State::Lent { who, cut_at: Time::NEVER } = slot.state()
        {
            let cut_at = self.now + grace;
            self.slots.set(stamp.key, State::Lent { who, cut_at });
            self.set_alarm(cut_at, effects);
        }
    }

    pub(crate) fn resize(&mut self, max_size: usize, effects: &mut Effects<P>) {
        self.limits.max_size = max_size;
        self.close_unwanted(effects);
        self.settle(effects);
    }

    /// Shortens the life of a connection that is about to come back.
    pub(crate) fn retire_within(&mut self, stamp: Stamp, life_left: Duration) {
        if let Some(slot) = self.slots.find(stamp) {
            slot.retire_at = slot.retire_at.min(self.now + life_left);
        }
    }

    /// Idle connections close now, and the rest as they come back.
    pub(crate) fn retire_all(&mut self, effects: &mut Effects<P>) {
        self.slots.iter_mut().for_each(|slot| slot.retire_at = Time(0));
        self.close_unwanted(effects);
    }

    pub(crate) fn set_paused(&mut self, paused: bool, effects: &mut Effects<P>) {
        self.paused = paused;
        if paused {
            self.retire_all(effects);
        }
        effects.push(Effect::Changed);
        self.settle(effects);
    }

    pub(crate) fn close(&mut self, failure: &P::Failure, effects: &mut Effects<P>) {
        self.closed.get_or_insert_with(|| failure.clone());
        self.fail_waiters(failure, effects);
        self.retire_all(effects);
        for (key, waiter) in self.grants(Time::NEVER) {
            self.line.set(waiter, Wait::Failed(failure.clone()));
            self.take_back(key, effects);
        }
        effects.push(Effect::Changed);
    }

    /// The keeper's runtime has ended, and may have taken the sockets with it. Each waiter is
    /// woken so that its next poll starts a keeper on a runtime that still runs.
    pub(crate) fn keeper_lost(&mut self, effects: &mut Effects<P>) {
        self.alarm = Time::NEVER;
        self.retire_all(effects);
        self.line.wake_all(effects);
        effects.push(Effect::Changed);
    }

    /// The waiters whose time is up, oldest first.
    pub(crate) fn expired(&self) -> impl Iterator<Item = u32> {
        let is_due = |since: Time| since + self.limits.checkout_timeout <= self.now;
        self.line
            .iter()
            .take_while(move |(_, waiter)| waiter.revived || is_due(waiter.since))
            .filter(move |(_, waiter)| is_due(waiter.since))
            .map(|(key, _)| key)
    }

    /// Fails the expired waiters, and returns how many there were.
    pub(crate) fn time_out(
        &mut self,
        failure: impl Fn(&P::Who) -> P::Failure,
        effects: &mut Effects<P>,
    ) -> usize {
        let expired: Vec<u32> = self.expired().collect();
        for &key in &expired {
            let failure = failure(&self.line.at(key).who);
            self.fail(key, failure, effects);
        }
        expired.len()
    }

    /// Acts on every deadline but the waiters', and returns when to tick next.
    pub(crate) fn tick(&mut self, effects: &mut Effects<P>) -> Time {
        // The keeper is awake, so nothing below needs to rouse it.
        self.alarm = Time(0);
        for (key, waiter) in self.grants(self.now) {
            self.line.set(waiter, Wait::Dormant);
            self.take_back(key, effects);
        }
        self.cut_overdue(effects);
        self.close_unwanted(effects);
        self.tend_idle(effects);
        self.settle(effects);
        self.line.shrink();
        self.alarm = self.next_deadline();
        self.stirred = false;
        self.alarm
    }

    /// The slot and waiter keys of the grants that were to be claimed by `time`.
    fn grants(&self, time: Time) -> Vec<(u32, u32)> {
        let due = self.slots.iter().filter(|(_, slot)| slot.since + CLAIM_WITHIN <= time);
        due.filter_map(|(stamp, slot)| match slot.state() {
            State::Granted { waiter, .. } => Some((stamp.key, *waiter)),
            _ => None,
        })
        .collect()
    }

    fn cut_overdue(&mut self, effects: &mut Effects<P>) {
        let overdue = self.slots.iter().filter_map(|(stamp, slot)| match slot.state() {
            &State::Lent { who, cut_at } if cut_at <= self.now => Some((stamp, who)),
            _ => None,
        });
        for (stamp, who) in overdue.collect::<Vec<_>>() {
            let slot = self.slots.at(stamp.key);
            match slot.tether.take() {
                Some(tether) if slot.can_cut => {
                    self.slots.set(stamp.key, State::Closing);
                    effects.push(Effect::Start(self.slots.restamp(stamp.key), Job::Cut(tether)));
                }
                tether => {
                    self.slots.set(stamp.key, State::WrittenOff { who });
                    effects.extend(tether.map(Effect::DropTether));
                    effects.push(Effect::Changed);
                }
            }
        }
    }

    fn close_unwanted(&mut self, effects: &mut Effects<P>) {
        let mut index = 0;
        while let Some(&key) = self.idle.get(index) {
            match self.is_unwanted(key).then(|| self.take_idle(key)).flatten() {
                Some(item) => self.start_close(key, item, effects),
                None => index += 1,
            }
        }
    }

    fn tend_idle(&mut self, effects: &mut Effects<P>) {
        let mut index = 0;
        while let Some(&key) = self.idle.get(index) {
            let slot = self.slots.at(key);
            let (since, verified) = (slot.since, slot.verified);
            let unneeded = self.idle_deadline(since) <= self.now;
            let due = unneeded || verified.after(self.limits.keepalive) <= self.now;
            match due.then(|| self.take_idle(key)).flatten() {
                Some(item) if unneeded => self.start_close(key, item, effects),
                Some(item) => self.start_check(key, item, effects),
                None => index += 1,
            }
        }
    }

    fn idle_deadline(&self, since: Time) -> Time {
        let counts = self.slots.counts();
        let has_spare = counts.idle + counts.checking > self.limits.min_idle;
        since.after(self.limits.idle_timeout.filter(|_| has_spare))
    }

    /// When an idle slot next needs the keeper.
    pub(super) fn idle_alarm(&self, slot: &Slot<P>) -> Time {
        slot.end_of_life()
            .min(self.idle_deadline(slot.since))
            .min(slot.verified.after(self.limits.keepalive))
    }

    fn next_deadline(&self) -> Time {
        let slots = self.slots.iter().map(|(_, slot)| match slot.state() {
            State::Idle(_) => self.idle_alarm(slot),
            State::Granted { .. } => self.now + TICK,
            State::Lent { cut_at, .. } => (*cut_at).min(self.now + PATROL),
            _ => Time::NEVER,
        });
        let mut next = slots.min().unwrap_or(Time::NEVER);
        for (_, waiter) in self.line.iter() {
            next = next.min(waiter.since + self.limits.checkout_timeout);
            if !waiter.revived {
                break;
            }
        }
        if self.backoff.retry_at() > self.now {
            next = next.min(self.backoff.retry_at());
        }
        if self.stirred { next.min(self.now + TICK) } else { next }
    }

    fn fail_waiters(&mut self, failure: &P::Failure, effects: &mut Effects<P>) {
        while let Some(key) = self.line.first() {
            self.fail(key, failure.clone(), effects);
        }
    }

    fn fail(&mut self, key: u32, failure: P::Failure, effects: &mut Effects<P>) {
        self.line.set(key, Wait::Failed(failure));
        self.line.at(key).wake(effects);
    }
}
