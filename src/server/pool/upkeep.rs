//! The rules for the rest of a pool's life: connects, deadlines, resizing, pausing and closing.

use super::actions::Action;
use super::state::FAST_CLAIMS;
use super::{Job, Link, Phase, Stamp, State, Use};
use crate::base::{Error, ErrorKind, Report, ReportKind, Site, TICK, Time};
use crate::contract::Driver;
use std::time::Duration;

/// How long a granted waiter has to claim its connection.
const CLAIM_WITHIN: Duration = Duration::from_millis(600);
/// How often the reaper looks at the leases of a pool in which nothing else happens.
pub(super) const PATROL: Duration = Duration::from_millis(500);

impl<D: Driver> State<D> {
    /// `lifetime` has its jitter already.
    pub(super) fn connected(&mut self, mut link: Box<Link<D>>, lifetime: Option<Duration>) {
        self.backoff.succeeded();
        self.connects += 1;
        self.actions.drop_later(self.connect_error.take());
        // However short the lifetime, the waiter that it was opened for gets to use it.
        link.life.retire_at = self.now.after(lifetime).max(self.now + Duration::from_nanos(1));
        link.life.checked = self.slots.next_serial();
        if let Some(slot) = self.slots.find(link.stamp) {
            slot.remote.clone_from(&link.remote);
            let login = self.now.since(slot.since);
            self.begin_tenure(&mut link, login);
        }
        self.give_back(link, Phase::Ready);
        self.actions.push(Action::Changed);
    }

    pub(super) fn note_missing_ping(&mut self) {
        self.has_ping = false;
        self.config.ping_after = None;
        self.config.keepalive = None;
    }

    /// A rejection fails the waiters at once, unless an open connection may yet serve them.
    pub(super) fn connect_failed(&mut self, stamp: Stamp, error: &Error) {
        self.actions.drop_later(self.connect_error.replace(error.clone()));
        if error.kind() == ErrorKind::Rejected && self.open_connections() == 0 {
            self.fail_queued(error);
        }
        self.free(stamp);
    }

    /// One connection found its server gone, so the others are checked before anyone gets them.
    pub(super) fn suspect_all(&mut self) {
        self.backoff.window = 1;
        if self.has_ping {
            self.changed_at = self.slots.next_serial();
            self.suspect_before = self.changed_at;
            while let Some(link) = self.idle.pop() {
                self.start(link, Phase::Checking);
            }
        }
    }

    /// The owner of a lease has ended, but someone still has the connection in hand.
    pub(super) fn start_grace(&mut self, stamp: Stamp, unreported: Option<Site>) {
        let cut_at = self.now + self.config.guard_grace;
        if let Some(slot) = self.slots.find(stamp).filter(|slot| slot.cut_at == Time::NEVER) {
            slot.cut_at = cut_at;
            slot.unreported = unreported;
            self.set_alarm(cut_at);
        }
    }

    pub(super) fn resize(&mut self, max_size: usize) {
        self.config.max_size = max_size;
        self.changed_at = self.slots.next_serial();
        self.tend_idle();
        self.actions.push(Action::Changed);
        self.settle();
    }

    /// Idle connections close now, and the rest as they come back.
    pub(super) fn retire_all(&mut self) {
        self.changed_at = self.slots.next_serial();
        self.retired_before = self.changed_at;
        self.tend_idle();
    }

    pub(super) fn set_paused(&mut self, is_paused: bool) {
        self.is_paused = is_paused;
        if is_paused {
            self.retire_all();
        }
        // Its group's keeper holds on to it for as long as it is paused.
        if self.share.is_some() {
            self.keep_ticking();
        }
        self.actions.push(Action::Changed);
        self.settle();
    }

    pub(super) fn close(&mut self) {
        let words = || format!("pool {:?} is closed", self.config.name);
        let error =
            self.closed.get_or_insert_with(|| Error::new(ErrorKind::Closed, words())).clone();
        self.fail_queued(&error);
        self.retire_all();
        for key in self.granted_by(Time::NEVER) {
            self.fail(key, error.clone());
        }
        self.actions.push(Action::Changed);
        self.actions.push(Action::WakeKeeper);
    }

    /// The keeper's runtime has ended, and may have taken the sockets with it. Each waiter is
    /// woken so that its next poll starts a keeper on a runtime that still runs.
    pub(super) fn keeper_lost(&mut self) {
        self.alarm = Time::NEVER;
        self.has_keeper = false;
        self.is_active = false;
        self.retire_all();
        self.waiters.wake_all(&mut self.actions);
        self.actions.push(Action::Changed);
    }

    /// The waiters whose time is up, oldest first.
    pub(super) fn expired(&self) -> impl Iterator<Item = u32> {
        let is_due = |since: Time| since + self.config.checkout_timeout <= self.now;
        self.waiters
            .iter()
            .take_while(move |(_, waiter)| waiter.has_returned || is_due(waiter.place.since))
            .filter(move |(_, waiter)| is_due(waiter.place.since))
            .map(|(key, _)| key)
    }

    /// Acts on every deadline but the waiters', and sets the next alarm.
    pub(super) fn tick(&mut self) {
        // The keeper is awake, so nothing below needs to wake it.
        self.alarm = Time(0);
        // Only those whose grants were delayed have yet to be woken.
        for key in self.granted_by(self.now + CLAIM_WITHIN) {
            self.waiters.at(key).wake(&mut self.actions);
        }
        for key in self.granted_by(self.now) {
            let runner = self.waiters.at(key).who.runner();
            self.overslept(runner);
            if let Some(link) = self.take_grant(key) {
                self.take_back(link);
            }
        }
        // These joined a fast queue. When next polled they note their waits, in case of a cycle.
        let newest = self.waiters.iter().rev().take_while(|(_, it)| it.place.since > self.now);
        for key in Vec::from_iter(newest.filter(|(_, it)| !it.who.is_scoped()).map(|it| it.0)) {
            self.waiters.at(key).wake(&mut self.actions);
        }
        self.cut_overdue();
        self.tend_idle();
        self.review_room();
        self.settle();
        self.retire_lookouts();
        self.waiters.shrink();
        self.alarm = self.next_deadline();
        self.is_active = false;
        self.claims = (self.claims / 2).min(FAST_CLAIMS + 1);
    }

    /// The waiters whose grants were to be claimed by `time`.
    fn granted_by(&self, time: Time) -> Vec<u32> {
        let due = self.slots.granted().filter(|(.., since)| *since + CLAIM_WITHIN <= time);
        due.map(|(_, waiter, _)| waiter).collect()
    }

    fn cut_overdue(&mut self) {
        let overdue = self.slots.lent(Phase::Ready).filter(|(.., slot)| slot.cut_at <= self.now);
        let overdue = overdue.map(|(stamp, who, slot)| {
            let report = slot.unreported.map(|site| {
                let holder = who.holder(slot.since, slot.label(), self.now);
                Report {
                    kind: ReportKind::GuardLeaked,
                    holder,
                    taken_at: Some(site.0),
                    revoked: true,
                }
            });
            (stamp, slot.remote.clone(), report)
        });
        for (mut stamp, remote, report) in overdue.collect::<Vec<_>>() {
            if let Some(it) = report {
                self.actions.push(Action::Report(Box::new(it)));
            }
            if let Some(remote) = remote {
                self.slots.set_phase(stamp.key, Phase::Closing);
                let slot = self.slots.restamp(&mut stamp);
                slot.using = Use::Nothing;
                slot.since = self.now;
                self.actions.push(Action::Start(stamp, Job::Cut(remote)));
            } else {
                self.slots.set_phase(stamp.key, Phase::WrittenOff);
                self.actions.drop_later(self.slots.at(stamp.key).lease.take());
                self.actions.push(Action::Changed);
            }
        }
    }

    /// Closes the idle connections that are not needed, and pings those whose keepalive is due.
    fn tend_idle(&mut self) {
        let mut spare = self.spare();
        for link in self.idle.drain(..).collect::<Vec<_>>() {
            let is_unneeded =
                spare > 0 && link.life.unused_since.after(self.config.idle_timeout) <= self.now;
            if is_unneeded || self.is_unwanted(&link) {
                spare = spare.saturating_sub(1);
                self.start(link, Phase::Closing);
            } else if link.life.verified.after(self.config.keepalive) <= self.now {
                self.start(link, Phase::Checking);
            } else {
                self.idle.push(link);
            }
        }
    }

    /// How many idle connections there are above `min_idle`.
    fn spare(&self) -> usize {
        (self.idle.len() + self.slots.count(Phase::Checking)).saturating_sub(self.config.min_idle)
    }

    /// When an idle connection next needs the keeper.
    pub(super) fn idle_alarm(&self, link: &Link<D>) -> Time {
        let keepalive = link.life.verified.after(self.config.keepalive);
        let unneeded =
            link.life.unused_since.after(self.config.idle_timeout.filter(|_| self.spare() > 0));
        link.life.end().min(unneeded).min(keepalive)
    }

    fn next_deadline(&self) -> Time {
        let idle = self.idle.iter().map(|link| self.idle_alarm(link));
        let lent =
            self.slots.lent(Phase::Ready).map(|(.., slot)| slot.cut_at.min(self.now + PATROL));
        let retry = Some(self.backoff.retry_at()).filter(|at| *at > self.now);
        let is_busy =
            self.is_active || self.slots.granted().next().is_some() || self.last_second().is_some();
        let tick = is_busy.then(|| self.now + TICK);
        let delayed = self.slots.granted().map(|(.., since)| since).filter(|at| *at > self.now);
        let due = idle.chain(lent).chain(retry).chain(tick).chain(delayed);
        let mut next = due.min().unwrap_or(Time::NEVER);
        for (_, waiter) in self.waiters.iter() {
            next = next.min(waiter.place.since + self.config.checkout_timeout);
            if !waiter.has_returned {
                break;
            }
        }
        next
    }

    fn fail_queued(&mut self, error: &Error) {
        while let Some(key) = self.waiters.first() {
            self.fail(key, error.clone());
        }
    }
}
