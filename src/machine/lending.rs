//! Who gets which connection: asking, granting, claiming and giving back.

use super::backoff::Backoff;
use super::line::{Line, Place, Wait, WaiterId};
use super::slots::{Slots, Stamp, State};
use super::time::{Span, Time};
use super::{Effect, Effects, Job, Parts};
use std::task::Waker;
use std::time::Duration;

/// How often the keeper refreshes the machine's clock while the pool is in use.
pub(crate) const TICK: Duration = Duration::from_millis(100);

#[derive(Clone, Debug)]
pub(crate) struct Limits {
    pub(crate) max_size: usize,
    pub(crate) min_idle: usize,
    pub(crate) max_waiters: Option<usize>,
    pub(crate) checkout_timeout: Duration,
    pub(crate) idle_timeout: Option<Duration>,
    pub(crate) has_ping: bool,
    pub(crate) ping_after: Option<Duration>,
    pub(crate) keepalive: Option<Duration>,
}

/// A connection that has left the machine, and the stamp to bring it back under.
pub(crate) struct Grant<P: Parts> {
    pub(crate) item: P::Item,
    pub(crate) stamp: Stamp,
    pub(crate) place: Place,
}

pub(crate) enum Asked<P: Parts> {
    Served(Grant<P>),
    Queued(WaiterId),
    Full,
    Closed(P::Failure),
}

pub(crate) enum Polled<P: Parts> {
    Served(Grant<P>),
    Pending,
    Failed(P::Failure),
    /// Another member of the same checkout claimed it, or it was dismissed.
    Gone,
}

/// The state of a connection that comes back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Condition {
    Clean,
    Dirty,
    Broken,
}

pub(crate) struct Machine<P: Parts> {
    pub(crate) limits: Limits,
    /// `limits.ping_after`, converted once.
    ping_after: Span,
    pub(crate) slots: Slots<P>,
    pub(crate) line: Line<P>,
    /// Keys of the idle slots. The last is lent first, so that spare ones age out.
    pub(super) idle: Vec<u32>,
    pub(crate) backoff: Backoff,
    /// At most one tick behind the real time, unless the machine is dozing.
    pub(crate) now: Time,
    /// When the keeper will tick next.
    pub(super) alarm: Time,
    /// Something was asked for or given back since the last tick.
    pub(super) stirred: bool,
    /// How many callers wait for the pool to have a connection, without asking for it.
    pub(crate) warming_up: usize,
    /// Writers that wait for the driver's word before they join the line. They count as waiters.
    pub(crate) held_back: usize,
    pub(crate) paused: bool,
    pub(crate) closed: Option<P::Failure>,
}

impl<P: Parts> Machine<P> {
    pub(crate) fn new(limits: Limits) -> Self {
        Self {
            ping_after: limits.ping_after.map_or(Span::ENDLESS, Span::from),
            limits,
            slots: Slots::new(),
            line: Line::new(),
            idle: Vec::new(),
            backoff: Backoff::new(),
            now: Time(0),
            alarm: Time::NEVER,
            stirred: false,
            warming_up: 0,
            held_back: 0,
            paused: false,
            closed: None,
        }
    }

    /// Whether `now` may be far behind, so that the caller must [`advance`](Self::advance) first.
    #[inline]
    pub(crate) fn is_dozing(&self) -> bool {
        self.alarm > self.now + TICK
    }

    pub(crate) fn advance(&mut self, now: Time) {
        self.now = self.now.max(now);
    }

    /// Lends an idle connection, unless someone is waiting for one.
    #[inline]
    pub(crate) fn try_take(&mut self, who: P::Who, effects: &mut Effects<P>) -> Option<Grant<P>> {
        let key = *self.idle.last()?;
        if !self.line.is_empty() || self.slots.get(key).fresh_until <= self.now {
            return None;
        }
        self.idle.pop();
        self.stir(effects);
        let place = self.line.new_place(self.now);
        let grant = self.lend(key, who, place);
        if self.limits.min_idle > 0 {
            self.settle(effects);
        }
        grant
    }

    /// Serves the caller or queues it: at the back, or at the `place` that it held before.
    #[inline(always)]
    pub(crate) fn ask(
        &mut self,
        who: P::Who,
        place: Option<Place>,
        waker: Waker,
        effects: &mut Effects<P>,
    ) -> Asked<P> {
        let answer = if let Some(closed) = &self.closed {
            Asked::Closed(closed.clone())
        } else if let Some(grant) = self.try_take(who, effects) {
            Asked::Served(Grant { place: place.unwrap_or(grant.place), ..grant })
        } else if place.is_none() && self.is_full(self.line.len()) {
            Asked::Full
        } else {
            let place = place.unwrap_or_else(|| self.line.new_place(self.now));
            let id = self.line.insert(who, place, waker);
            self.set_alarm(place.since + self.limits.checkout_timeout, effects);
            self.stir(effects);
            self.settle(effects);
            return Asked::Queued(id);
        };
        effects.push(Effect::DropWaker(waker));
        answer
    }

    /// Adds a member to a checkout that is still waiting, and returns the member's number.
    pub(crate) fn join(&mut self, id: WaiterId) -> Option<usize> {
        let waiter = self.line.at(self.line.find(id)?);
        (!matches!(waiter.state, Wait::Failed(_))).then(|| waiter.admit())
    }

    /// Any answer but `Pending` ends the membership. `Pending` keeps the waker, if there is one.
    #[inline(always)]
    pub(crate) fn poll(
        &mut self,
        id: WaiterId,
        member: usize,
        waker: &mut Option<Waker>,
        effects: &mut Effects<P>,
    ) -> Polled<P> {
        let Some(key) = self.line.find(id) else {
            return Polled::Gone;
        };
        if matches!(self.line.at(key).state, Wait::Dormant) {
            self.revive(key, effects);
        }
        let waiter = self.line.at(key);
        match &waiter.state {
            Wait::Queued | Wait::Dormant => {
                if waker.is_some() {
                    waiter.set_waker(member, waker.take(), effects);
                }
                // This restarts the keeper if its runtime has ended.
                self.stir(effects);
                Polled::Pending
            }
            Wait::Failed(failure) => {
                let failure = failure.clone();
                self.leave(id, member, effects);
                Polled::Failed(failure)
            }
            &Wait::Granted(slot) => {
                let (who, place) = (waiter.who, waiter.place());
                waiter.set_waker(member, None, effects);
                self.line.remove_granted(key, effects);
                self.stir(effects);
                self.lend(slot, who, place).map_or(Polled::Gone, Polled::Served)
            }
        }
    }

    /// One member stops waiting. The last to do so takes the checkout with it.
    pub(crate) fn leave(&mut self, id: WaiterId, member: usize, effects: &mut Effects<P>) {
        let Some(key) = self.line.find(id) else { return };
        let waiter = self.line.at(key);
        waiter.set_waker(member, None, effects);
        waiter.members -= 1;
        if waiter.members == 0 {
            self.dismiss(id, effects);
        }
    }

    /// Ends a checkout for all its members, and passes on what it was granted.
    pub(crate) fn dismiss(&mut self, id: WaiterId, effects: &mut Effects<P>) {
        let Some(key) = self.line.find(id) else { return };
        match self.line.remove(key, effects) {
            Wait::Granted(slot) => self.take_back(slot, effects),
            Wait::Failed(failure) => effects.push(Effect::DropFailure(failure)),
            Wait::Queued | Wait::Dormant => {}
        }
    }

    /// A connection comes back from a borrower or from a job.
    #[inline]
    pub(crate) fn give_back(
        &mut self,
        stamp: Stamp,
        item: P::Item,
        condition: Condition,
        effects: &mut Effects<P>,
    ) {
        let (now, key) = (self.now, stamp.key);
        let Some(slot) = self.slots.find(stamp) else {
            // It was cut. Its place has gone to another, so it must not be lent again.
            return effects.push(Effect::Start(stamp, Job::Close(item)));
        };
        slot.verified = now;
        match slot.state() {
            State::WrittenOff { .. } => return self.start_close(key, item, effects),
            // A keepalive is not a use, and must not hold off the idle timeout.
            State::Checking => self.watch_idle(key, effects),
            _ => {
                slot.since = now;
                self.stir(effects);
            }
        }
        match condition {
            Condition::Clean => self.place(key, item, effects),
            _ => self.mend(key, item, condition, effects),
        }
    }

    #[cold]
    fn watch_idle(&mut self, key: u32, effects: &mut Effects<P>) {
        let alarm = self.idle_alarm(self.slots.get(key));
        self.set_alarm(alarm, effects);
    }

    #[inline(never)]
    fn mend(&mut self, key: u32, item: P::Item, condition: Condition, effects: &mut Effects<P>) {
        if condition == Condition::Dirty && !self.is_unwanted(key) {
            self.slots.set(key, State::Resetting);
            effects.push(Effect::Start(self.slots.restamp(key), Job::Reset(item)));
        } else {
            self.start_close(key, item, effects);
            self.settle(effects);
        }
    }

    /// A slot's connection no longer exists, or is no longer the pool's.
    pub(crate) fn free(&mut self, stamp: Stamp, effects: &mut Effects<P>) {
        if self.slots.find(stamp).is_some() {
            effects.extend(self.slots.remove(stamp.key).map(Effect::DropTether));
            effects.push(Effect::Changed);
            self.settle(effects);
        }
    }

    /// Who has a loan, and since when.
    pub(crate) fn borrower(&mut self, stamp: Stamp) -> Option<(P::Who, Time)> {
        let slot = self.slots.find(stamp)?;
        match slot.state() {
            State::Lent { who, .. } | State::WrittenOff { who } => Some((*who, slot.since)),
            _ => None,
        }
    }

    pub(crate) fn update_borrower(&mut self, stamp: Stamp, update: impl FnOnce(P::Who) -> P::Who) {
        if let Some(&State::Lent { who, cut_at }) = self.slots.find(stamp).map(|slot| slot.state())
        {
            self.slots.set(stamp.key, State::Lent { who: update(who), cut_at });
        }
    }

    pub(crate) fn tether(&mut self, stamp: Stamp, tether: P::Tether, effects: &mut Effects<P>) {
        let spare = match self.slots.find(stamp) {
            Some(slot) => slot.tether.replace(tether),
            None => Some(tether),
        };
        effects.extend(spare.map(Effect::DropTether));
    }

    /// Finds a clean connection its next home. A waiter gets it before anyone can see it idle.
    #[inline]
    fn place(&mut self, key: u32, item: P::Item, effects: &mut Effects<P>) {
        let is_surplus = self.has_surplus();
        let slot = self.slots.at(key);
        let end_of_life = slot.end_of_life();
        if is_surplus || end_of_life <= self.now {
            self.start_close(key, item, effects);
        } else if slot.suspect {
            self.start_check(key, item, effects);
        } else if let Some(waiter) = self.line.first() {
            self.grant(key, item, waiter, effects);
        } else {
            slot.fresh_until = end_of_life.min(slot.verified + self.ping_after);
            self.slots.shelve(key, item);
            self.idle.push(key);
        }
    }

    #[inline]
    fn grant(&mut self, key: u32, item: P::Item, waiter: u32, effects: &mut Effects<P>) {
        self.slots.grant(key, item, waiter, self.now);
        self.stir(effects);
        self.line.set(waiter, Wait::Granted(key));
        self.line.at(waiter).wake(effects);
    }

    #[inline]
    fn lend(&mut self, key: u32, who: P::Who, place: Place) -> Option<Grant<P>> {
        let (item, stamp) = self.slots.lend(key, who, self.now)?;
        Some(Grant { item, stamp, place })
    }

    /// Undoes a grant that will not be claimed.
    pub(super) fn take_back(&mut self, key: u32, effects: &mut Effects<P>) {
        if let Some(item) = self.slots.set(key, State::Checking) {
            self.place(key, item, effects);
            self.settle(effects);
        }
    }

    #[cold]
    fn revive(&mut self, key: u32, effects: &mut Effects<P>) {
        if let Some(closed) = &self.closed {
            return self.line.set(key, Wait::Failed(closed.clone()));
        }
        let waiter = self.line.at(key);
        (waiter.since, waiter.revived) = (self.now, true);
        self.line.set(key, Wait::Queued);
        self.set_alarm(self.now + self.limits.checkout_timeout, effects);
        self.settle(effects);
    }

    /// Matches supply to demand: uses idle connections for the waiters, then opens more.
    pub(crate) fn settle(&mut self, effects: &mut Effects<P>) {
        while let (Some(waiter), Some(&key)) = (self.line.first(), self.idle.last()) {
            let stale = self.is_stale(key);
            if stale && self.slots.counts().checking >= self.line.len() {
                break;
            }
            let Some(item) = self.take_idle(key) else { break };
            if self.is_retired(key) {
                self.start_close(key, item, effects);
            } else if stale {
                self.start_check(key, item, effects);
            } else {
                self.grant(key, item, waiter, effects);
            }
        }
        while self.wants_another() {
            if self.backoff.retry_at() > self.now {
                return self.set_alarm(self.backoff.retry_at(), effects);
            }
            effects.push(Effect::Start(self.slots.open(self.now), Job::Connect));
        }
    }

    fn wants_another(&self) -> bool {
        if self.slots.total() >= self.limits.max_size || self.paused || self.closed.is_some() {
            return false;
        }
        let counts = self.slots.counts();
        let coming = counts.idle + counts.checking + counts.connecting;
        // Waiters do not count on a reset, which may be stuck behind the last owner's statement.
        let spare = self.limits.min_idle.saturating_sub(counts.resetting);
        let first = usize::from(self.warming_up > 0 && self.open_connections() == 0);
        coming < self.waiting().saturating_add(spare).max(first)
            && counts.connecting < self.backoff.window()
    }

    pub(crate) fn open_connections(&self) -> usize {
        let counts = self.slots.counts();
        self.slots.total() - counts.connecting - counts.closing
    }

    pub(crate) fn waiting(&self) -> usize {
        self.line.len() + self.held_back
    }

    /// The cap is on waiters beyond those for whom a connection is on its way.
    pub(crate) fn is_full(&self, waiters: usize) -> bool {
        let unclaimed = self.limits.max_size.saturating_sub(self.slots.counts().in_use);
        self.limits.max_waiters.is_some_and(|cap| waiters >= cap.saturating_add(unclaimed))
    }

    /// The caller must give the slot its next state.
    pub(super) fn take_idle(&mut self, key: u32) -> Option<P::Item> {
        let index = self.idle.iter().rposition(|&idle| idle == key)?;
        self.idle.remove(index);
        self.slots.set(key, State::Checking)
    }

    #[inline]
    pub(super) fn is_retired(&self, key: u32) -> bool {
        self.slots.get(key).end_of_life() <= self.now
    }

    #[inline]
    fn is_stale(&self, key: u32) -> bool {
        self.slots.get(key).verified + self.ping_after <= self.now
    }

    #[inline]
    pub(super) fn is_unwanted(&self, key: u32) -> bool {
        self.is_retired(key) || self.has_surplus()
    }

    #[inline]
    fn has_surplus(&self) -> bool {
        self.slots.total() - self.slots.counts().closing > self.limits.max_size
    }

    #[cold]
    pub(super) fn start_check(&mut self, key: u32, item: P::Item, effects: &mut Effects<P>) {
        self.slots.set(key, State::Checking);
        self.slots.at(key).suspect = false;
        effects.push(Effect::Start(self.slots.restamp(key), Job::Check(item)));
    }

    #[cold]
    pub(super) fn start_close(&mut self, key: u32, item: P::Item, effects: &mut Effects<P>) {
        self.slots.set(key, State::Closing);
        effects.push(Effect::Start(self.slots.restamp(key), Job::Close(item)));
    }

    /// Keeps the clock ticking, so that the next checkout need not read it.
    #[inline]
    pub(crate) fn stir(&mut self, effects: &mut Effects<P>) {
        self.stirred = true;
        self.set_alarm(self.now + TICK, effects);
    }

    #[inline]
    pub(super) fn set_alarm(&mut self, at: Time, effects: &mut Effects<P>) {
        if at < self.alarm {
            std::hint::cold_path();
            self.alarm = at;
            effects.push(Effect::Rouse);
        }
    }
}
