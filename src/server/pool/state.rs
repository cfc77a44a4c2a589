//! Who gets which connection: asking, granting, claiming and giving back.
//!
//! The rules are a plain state machine. Events and the time go in, and actions come out. Nothing
//! here locks, reads a clock, does I/O, or runs a driver's code.

use super::actions::{Action, Actions};
use super::backoff::Backoff;
use super::group::Share;
use super::overload::Overload;
use super::patience::LEAST_AGE;
use super::slots::Slots;
use super::stalls::Lookouts;
use super::tally::Tally;
use super::upkeep::PATROL;
use super::waiters::{Waiter, Waiters};
use super::{Job, Link, Member, Party, Phase, Place, Priority, Request, Stamp, Use, Wait, Who};
use crate::base::{Config, Error, LATE, TICK, Time};
use crate::contract::Driver;
use std::task::{Poll, Waker};

/// A queue that has served this many of late moves fast.
pub(super) const FAST_CLAIMS: u32 = 1000;

// What each checkout writes comes first, so that one cache line brings it along with the lock.
#[repr(C)]
pub(super) struct State<D: Driver> {
    /// How many grants were claimed of late. Each tick at least halves it.
    pub(super) claims: u32,
    /// How many ever were.
    pub(super) served: u64,
    pub(super) tally: Tally,
    /// Who queued last. Its waiter is likely to be in another core's cache.
    newest: Option<Party>,
    pub(super) waiters: Waiters<D>,
    pub(super) slots: Slots<D>,
    /// The last is lent first, so that spare ones age out.
    pub(super) idle: Vec<Box<Link<D>>>,
    pub(super) actions: Actions<D>,
    /// The pool's settings, with `max_size` as last resized.
    pub(super) config: Config,
    /// It keeps a reserve or is in a group.
    has_limits: bool,
    /// An idle connection beyond this many can be lent with no further thought.
    kept_idle: usize,
    pub(super) share: Option<Box<Share<D>>>,
    /// The grants and checkouts that count against the reserve. Some may have ended.
    pub(super) in_reserve: Vec<Stamp>,
    /// How many connections it has learnt to keep for second checkouts.
    pub(super) room: usize,
    /// Long holders have all the rest, so it lends those too.
    pub(super) is_room_lent: bool,
    pub(super) lookouts: Lookouts,
    pub(super) overload: Option<Box<Overload>>,
    /// When a borrower last gave back a connection that may have needed a job before the next.
    pub(super) returned_at: Option<Time>,
    /// The task that the keeper last caught asleep.
    pub(super) sleeper: Option<Party>,
    pub(super) backoff: Backoff,
    /// Until a connection has turned out to have none.
    pub(super) has_ping: bool,
    /// At most one tick behind the real time, unless the pool `is_dozing`.
    pub(super) now: Time,
    /// When the keeper will tick next.
    pub(super) alarm: Time,
    pub(super) has_keeper: bool,
    /// Something was asked for or given back since the last tick. Never set in a group.
    pub(super) is_active: bool,
    /// The serial of the latest resize, or of either of the next two.
    pub(super) changed_at: u64,
    /// A connection that was opened before this serial is closed when the pool next has it.
    pub(super) retired_before: u64,
    /// One that last answered a check before this serial is checked again.
    pub(super) suspect_before: u64,
    /// Why the latest connect failed, until one succeeds.
    pub(super) connect_error: Option<Error>,
    /// How many connects have succeeded.
    pub(super) connects: u64,
    /// How many callers wait for the pool to have a connection, without asking for it.
    pub(super) warming_up: usize,
    /// Writers that wait for the driver's word before they join the queue. They count as waiters.
    pub(super) held_back: usize,
    /// Until when the looks for a primary so far have used up their allowance.
    pub(super) looked_until: Time,
    /// The watchdog is asking the server, or waits to.
    pub(super) is_inquiring: bool,
    pub(super) is_paused: bool,
    pub(super) closed: Option<Error>,
    /// The last `Pool` has been dropped.
    pub(super) is_abandoned: bool,
}

impl<D: Driver> State<D> {
    pub(super) fn new(mut config: Config, share: Option<Box<Share<D>>>) -> Self {
        config.min_idle = if share.is_some() { 0 } else { config.min_idle };
        let has_limits = config.reserve > 0 || share.is_some();
        Self {
            has_limits,
            kept_idle: if has_limits { usize::MAX } else { config.min_idle },
            share,
            in_reserve: Vec::new(),
            room: 0,
            is_room_lent: false,
            config,
            slots: Slots::new(),
            waiters: Waiters::new(),
            lookouts: Lookouts::default(),
            sleeper: None,
            idle: Vec::new(),
            actions: Actions { waker: None, others: Vec::new() },
            backoff: Backoff::new(),
            has_ping: true,
            now: Time(0),
            alarm: Time::NEVER,
            has_keeper: false,
            is_active: false,
            claims: 0,
            served: 0,
            tally: Tally::default(),
            overload: None,
            returned_at: None,
            newest: None,
            changed_at: 0,
            retired_before: 0,
            suspect_before: 0,
            connect_error: None,
            connects: 0,
            warming_up: 0,
            held_back: 0,
            looked_until: Time(0),
            is_inquiring: false,
            is_paused: false,
            closed: None,
            is_abandoned: false,
        }
    }

    /// Takes the pool off the short paths, since it now keeps a reserve.
    pub(super) fn limit(&mut self) {
        self.has_limits = true;
        self.kept_idle = usize::MAX;
        self.changed_at = self.slots.next_serial();
    }

    /// Whether `now` may be far behind, so that the caller must [`advance`](Self::advance) first.
    pub(super) fn is_dozing(&self) -> bool {
        !self.is_active && self.alarm > self.now + TICK
    }

    pub(super) fn advance(&mut self, now: Time) {
        let passed = now.0.saturating_sub(self.now.0);
        self.tally.wait_nanos += u128::from(passed) * self.waiting() as u128;
        self.now = self.now.max(now);
    }

    /// Like [`try_take`](Self::try_take), only where that has no actions.
    #[inline(always)]
    pub(super) fn take_spare(&mut self, who: Who) -> Option<Box<Link<D>>> {
        if self.is_active && self.idle.len() > self.kept_idle { self.take(who) } else { None }
    }

    /// Lends an idle connection, unless someone is waiting for one.
    pub(super) fn try_take(
        &mut self,
        request: Request,
        place: Option<Place>,
    ) -> Option<Box<Link<D>>> {
        if request.priority.held().is_some() {
            self.keep_room_for(1);
        }
        let mut link = match self.has_limits {
            true => self.take_within_limits(request, place)?,
            false => self.take(request.who)?,
        };
        link.place = place.unwrap_or(link.place);
        self.keep_ticking();
        self.settle();
        Some(link)
    }

    #[inline(always)]
    fn take(&mut self, who: Who) -> Option<Box<Link<D>>> {
        let is_free = self.waiters.first().is_none();
        let mut link = self.idle.pop_if(|link| is_free && link.life.is_fresh(self.now))?;
        self.lend(&mut link, who);
        link.place = Place { order: link.stamp.serial, since: self.now };
        Some(link)
    }

    /// Closes a connection that was dead when it was lent. Its caller keeps its place.
    pub(super) fn replace(&mut self, dead: Box<Link<D>>) -> Place {
        let place = dead.place;
        self.give_back(dead, Phase::Closing);
        place
    }

    /// Queues a checkout: at the back, or at the `place` that it held before. Only a newcomer can be
    /// refused for overload.
    pub(super) fn enqueue(
        &mut self,
        Request { who, priority }: Request,
        place: Option<Place>,
        is_newcomer: bool,
        waker: &Waker,
        clock: impl FnOnce() -> Time,
    ) -> Result<Member, Error> {
        if let Some(closed) = &self.closed {
            return Err(closed.clone());
        } else if place.is_none() && self.config.max_waiters.is_some() {
            self.check_room(self.waiters.len(), priority)?;
        }
        // In a queue that moves fast, a long timeout counts from the latest that it can be now.
        // Reading the clock would take a fifth of the checkout's time.
        let since = if self.claims > FAST_CLAIMS
            && self.overload.is_none()
            && self.config.checkout_timeout >= 10 * LATE
        {
            self.now + LATE
        } else {
            self.advance(clock());
            let is_strained = self.overload.is_some() || self.share.is_some();
            if is_strained && is_newcomer && place.is_none() && priority.is_ordinary() {
                self.admit()?;
            }
            self.now
        };
        let follows_sibling = self.newest.replace(who.runner()) == Some(who.runner())
            && self.waiters.last_like(priority).is_some_and(|it| it.who.runner() == who.runner());
        let at = place.unwrap_or_else(|| Place { order: self.next_order(), since });
        let key = self.waiters.insert(who, at, priority, place.is_some(), waker.clone());
        self.count_waiter(place.is_none());
        if follows_sibling || !self.lookouts.is_empty() {
            self.appoint_lookout(key, follows_sibling);
        }
        self.set_alarm(at.since + self.config.checkout_timeout);
        self.keep_ticking();
        self.settle();
        Ok(Member { key, number: 0 })
    }

    /// Polls a wait, which the caller first joins if it is a `sibling`'s. `None` means that the wait
    /// is over and the caller must ask by itself. Any answer but `Pending` ends the membership.
    pub(super) fn poll(
        &mut self,
        member: &mut Option<Member>,
        sibling: Option<u32>,
        request: Request,
        waker: &Waker,
    ) -> Option<Poll<Result<Box<Link<D>>, Error>>> {
        if let Some(Member { key, .. }) = *member
            && (self.overload.is_none() || !self.delays(key))
            && let Waiter {
                members: 1,
                state: Wait::Granted(_),
                priority: Priority::ORDINARY,
                who: first,
                place,
                ..
            } = *self.waiters.at(key)
            && let Wait::Granted(link) = self.waiters.remove(key)
        {
            *member = None;
            return Some(Poll::Ready(Ok(self.claim(
                link,
                Who { task: request.who.task, ..first },
                place,
            ))));
        }
        self.poll_shared(member, sibling, request, waker)
    }

    fn poll_shared(
        &mut self,
        member: &mut Option<Member>,
        sibling: Option<u32>,
        request: Request,
        waker: &Waker,
    ) -> Option<Poll<Result<Box<Link<D>>, Error>>> {
        if let Some(over) = member.take_if(|it| matches!(self.waiters.at(it.key).state, Wait::Over))
        {
            self.leave(over);
        }
        let me = member.take().or_else(|| self.join(sibling?, request.who))?;
        if matches!(self.waiters.at(me.key).state, Wait::Dormant) {
            self.revive(me.key);
        }
        let waiter = self.waiters.at(me.key);
        if matches!(waiter.state, Wait::Queued) && waiter.priority < request.priority {
            self.promote(me.key, request.priority);
        }
        // This restarts the keeper if its runtime has ended.
        self.keep_ticking();
        let is_delayed = self.delays(me.key);
        let waiter = self.waiters.at(me.key);
        let who = Who { task: request.who.task, ..waiter.who };
        let place = waiter.place;
        let answer = match std::mem::replace(&mut waiter.state, Wait::Over) {
            Wait::Granted(link) if !is_delayed => {
                // Other members may have gone back to sleep while it was delayed.
                waiter.wake(&mut self.actions);
                let is_ordinary = waiter.priority.is_ordinary();
                let link = self.claim(link, who, place);
                if !is_ordinary {
                    self.count_against_reserve(&link);
                }
                Ok(link)
            }
            Wait::Failed(error) => {
                waiter.state = Wait::Failed(error.clone());
                Err(error)
            }
            state => {
                waiter.state = state;
                *member = Some(me);
                self.actions.drop_later(waiter.waker(me.number).replace(waker.clone()));
                return Some(Poll::Pending);
            }
        };
        self.leave(me);
        Some(Poll::Ready(answer))
    }

    /// Adds a branch to its scope's wait, if that is still going on.
    fn join(&mut self, key: u32, who: Who) -> Option<Member> {
        let waiter = self.waiters.get(key).filter(|waiter| waiter.who.origin == who.origin)?;
        let is_over = matches!(waiter.state, Wait::Over | Wait::Failed(_));
        (!is_over).then(|| Member { key, number: self.waiters.at(key).admit() })
    }

    #[inline]
    fn claim(&mut self, mut link: Box<Link<D>>, who: Who, place: Place) -> Box<Link<D>> {
        self.lend(&mut link, who);
        self.keep_ticking();
        self.claims = self.claims.saturating_add(1);
        self.served += 1;
        if self.share.is_some() {
            self.tell_group_of_service();
        }
        link.place = place;
        let waited = self.now.0.saturating_sub(place.since.0);
        self.tally.peak_wait_nanos = self.tally.peak_wait_nanos.max(waited);
        if waited >= LEAST_AGE.as_nanos() as u64 {
            self.note_long_wait(&mut link);
        }
        link
    }

    /// Puts a waiter whose grant was taken back in its old place, with a fresh deadline.
    fn revive(&mut self, key: u32) {
        if let Some(closed) = self.closed.clone() {
            return self.fail(key, closed);
        }
        self.waiters.at(key).place.since = self.now;
        self.waiters.requeue(key);
        self.set_alarm(self.now + self.config.checkout_timeout);
        self.settle();
    }

    /// One member stops waiting. The last to do so passes on any grant.
    pub(super) fn leave(&mut self, member: Member) {
        let waiter = self.waiters.at(member.key);
        self.actions.drop_later(waiter.waker(member.number).take());
        waiter.members -= 1;
        if waiter.members == 0 {
            match self.waiters.remove(member.key) {
                Wait::Granted(link) => self.take_back(link),
                Wait::Failed(error) => self.actions.drop_later(Some(error)),
                Wait::Queued | Wait::Dormant | Wait::Over => {}
            }
        }
    }

    pub(super) fn fail(&mut self, key: u32, error: Error) {
        self.waiters.at(key).wake(&mut self.actions);
        match std::mem::replace(&mut self.waiters.at(key).state, Wait::Failed(error)) {
            Wait::Queued => _ = self.waiters.dequeue(key),
            Wait::Granted(link) => self.take_back(link),
            Wait::Dormant | Wait::Over | Wait::Failed(_) => {}
        }
    }

    /// Undoes a grant that will not be claimed.
    pub(super) fn take_back(&mut self, link: Box<Link<D>>) {
        self.slots.at(link.stamp.key).using = Use::Nothing;
        self.examine(link, Phase::Ready);
    }

    /// A connection comes back from a borrower or from a job: `Ready`, or for a reset or a close.
    #[inline(always)]
    pub(super) fn give_back(&mut self, mut link: Box<Link<D>>, next: Phase) {
        let slot = self.slots.find(link.stamp).filter(|slot| slot.phase != Phase::WrittenOff);
        let Some(slot) = slot else {
            // Its place has gone to another, so it must be neither lent nor counted again.
            return self.actions.push(Action::Start(link.stamp, Job::Tend(link, Phase::Closing)));
        };
        let was_lent = matches!(std::mem::replace(&mut slot.using, Use::Nothing), Use::Lent(_));
        link.life.verified = self.now;
        // A keepalive is not a use, and must not hold off the idle timeout.
        if slot.phase == Phase::Checking {
            link.life.checked = self.slots.next_serial();
            self.set_alarm(self.idle_alarm(&link));
            return self.examine(link, next);
        }
        link.life.unused_since = self.now;
        let is_same = link.life.usual > self.changed_at && link.life.retire_at > self.now;
        let is_usual = is_same && slot.phase == Phase::Ready && next == Phase::Ready;
        self.keep_ticking();
        if is_usual {
            return self.offer(link);
        } else if was_lent {
            self.returned_at = Some(self.now);
        }
        self.examine(link, next);
    }

    /// Finds a connection its next home, with every rule considered.
    fn examine(&mut self, mut link: Box<Link<D>>, next: Phase) {
        if next == Phase::Closing || self.is_unwanted(&link) {
            self.start(link, Phase::Closing);
        } else if next == Phase::Resetting {
            return self.start(link, Phase::Resetting);
        } else if link.life.checked < self.suspect_before {
            self.start(link, Phase::Checking);
        } else {
            link.life.examined = self.slots.next_serial();
            link.life.usual = if self.has_limits { 0 } else { link.life.examined };
            let was = self.slots.set_phase(link.stamp.key, Phase::Ready);
            // From here on, the job that gave it back has no hold on the slot.
            self.slots.restamp(&mut link.stamp);
            if self.has_limits { self.offer_within_limits(link, was) } else { self.offer(link) }
        }
        self.settle();
    }

    /// A waiter gets the connection before anyone can see it idle.
    #[inline(always)]
    fn offer(&mut self, link: Box<Link<D>>) {
        match self.waiters.first() {
            Some(key) => self.grant(link, key),
            None => self.idle.push(link),
        }
    }

    /// A slot's connection no longer exists, is no longer the pool's, or was never opened.
    pub(super) fn free(&mut self, stamp: Stamp) {
        if let Some(slot) = self.slots.find(stamp) {
            // Also if its runtime dropped the job, or the pool would spin on such a runtime.
            if slot.phase == Phase::Connecting {
                self.backoff.failed(self.now);
            }
            self.actions.drop_later(Some(self.slots.remove(stamp.key)));
            self.actions.push(Action::Changed);
            self.settle();
        }
    }

    #[inline]
    pub(super) fn grant(&mut self, mut link: Box<Link<D>>, key: u32) {
        let slot = self.slots.restamp(&mut link.stamp);
        slot.using = Use::Granted(key);
        slot.since = self.now;
        if self.has_limits && !self.waiters.at(key).priority.is_ordinary() {
            self.count_against_reserve(&link);
        }
        let waiter = self.waiters.dequeue(key);
        waiter.state = Wait::Granted(link);
        waiter.wake(&mut self.actions);
        if !self.lookouts.is_empty() {
            let runner = waiter.who.runner();
            self.alert(runner);
        }
        self.keep_ticking();
    }

    #[inline]
    pub(super) fn lend(&mut self, link: &mut Link<D>, who: Who) {
        let slot = self.slots.restamp(&mut link.stamp);
        slot.using = Use::Lent(who);
        slot.since = self.now;
        slot.cut_at = Time::NEVER;
        self.count_checkout();
    }

    pub(super) fn start(&mut self, mut link: Box<Link<D>>, phase: Phase) {
        self.slots.set_phase(link.stamp.key, phase);
        self.slots.restamp(&mut link.stamp).since = self.now;
        self.actions.push(Action::Start(link.stamp, Job::Tend(link, phase)));
    }

    pub(super) fn is_retired(&self, link: &Link<D>) -> bool {
        link.life.end() <= self.now || link.life.opened < self.retired_before
    }

    pub(super) fn is_unwanted(&self, link: &Link<D>) -> bool {
        self.is_retired(link)
            || self.slots.total() - self.slots.count(Phase::Closing) > self.config.max_size
    }

    /// Keeps `now` fresh for another tick, so that the next checkout need not read the clock.
    #[inline]
    pub(super) fn keep_ticking(&mut self) {
        if !self.is_active {
            self.start_ticking();
        }
    }

    /// A group's pools read the clock instead, since ticks for thousands of them would cost more.
    /// The keeper comes only to look for new deadlines.
    #[cold]
    fn start_ticking(&mut self) {
        self.is_active = self.share.is_none();
        let patrol = self.config.idle_timeout.map_or(PATROL, |it| it.clamp(TICK, PATROL));
        self.set_alarm(self.now + if self.is_active { TICK } else { patrol });
    }

    pub(super) fn set_alarm(&mut self, at: Time) {
        if at < self.alarm {
            std::hint::cold_path();
            self.alarm = at;
            let has_keeper = std::mem::replace(&mut self.has_keeper, true) || self.is_abandoned;
            self.actions.push(if has_keeper { Action::WakeKeeper } else { Action::StartKeeper });
        }
    }
}
