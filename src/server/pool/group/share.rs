//! One pool's dealings with its group.
//!
//! A mere checkout reports nothing, so the group may think a connection idle for longer than it is,
//! until it nudges that pool.

use super::Group;
use super::quota::{Next, Standing};
use crate::base::Time;
use crate::contract::Driver;
use crate::rt::Clock;
use crate::server::pool::actions::Action;
use crate::server::pool::waiters::Rank;
use crate::server::pool::{Job, Link, Party, Phase, ServerPool, State, Wait};
use std::sync::{Arc, Weak};
use std::time::Duration;

/// For how long a close or a reset is counted on. One whose server is silent takes far longer.
const PATIENCE: Duration = Duration::from_millis(250);
/// For how long after a checkout a pool tops itself up to `min_idle`.
const IN_USE_FOR: Duration = Duration::from_secs(10);

pub(in crate::server::pool) struct Share<D: Driver> {
    pub(in crate::server::pool) group: Arc<Group<D>>,
    pool: Weak<ServerPool<D>>,
    reported: Standing,
    /// Its place while it wants room in no waiter's place.
    own_order: Option<u64>,
    /// The quota has something for it to do, though its standing may not have changed.
    is_nudged: bool,
    /// How many connections it has closed to make room since it last reported.
    unreported_closes: usize,
    /// In a group, `min_idle` opens connections and keeps none.
    min_idle: usize,
    pub(in crate::server::pool) last_asked: Time,
    /// When the latest sleeper that it has acted on was caught, in the group's order.
    sleeper_seen: Option<u64>,
    /// When the latest tenure of its connections ends.
    pub(super) tenure: Time,
    /// How far the group's clock is ahead of the pool's.
    pub(super) group_ahead: Duration,
    /// When it last began a connect for which it had waited in line.
    got_room_at: Option<Time>,
}

impl<D: Driver> Share<D> {
    pub(in crate::server::pool) fn new(
        group: Arc<Group<D>>,
        pool: Weak<ServerPool<D>>,
        min_idle: usize,
        keeps_real_time: bool,
    ) -> Box<Self> {
        let group_ahead =
            group.clock.get_or_init(|| Clock::new(keeps_real_time)).now().since(Time(0));
        Box::new(Self {
            group,
            pool,
            reported: Standing::default(),
            own_order: None,
            is_nudged: false,
            unreported_closes: 0,
            min_idle,
            last_asked: Time(0),
            sleeper_seen: None,
            tenure: Time(0),
            group_ahead,
            got_room_at: None,
        })
    }
}

impl<D: Driver> State<D> {
    /// Whether a connection must be closed for another pool, rather than serve a caller of this rank.
    pub(in crate::server::pool) fn must_make_room(&self, rank: Rank, link: &Link<D>) -> bool {
        let Some(share) = &self.share else { return false };
        // In its tenure it goes only to a higher priority.
        let rank = if self.now < link.life.tenure { Rank::like(Some(rank), 0) } else { rank };
        let quota = share.group.quota.lock();
        quota.is_short_before(rank, share.reported.wants, share.unreported_closes)
    }

    pub(in crate::server::pool) fn make_room(&mut self, link: Box<Link<D>>) {
        if let Some(share) = &mut self.share {
            share.unreported_closes += 1;
        }
        self.start(link, Phase::Closing);
    }

    /// `max_size`, or its group's cap if that is less.
    pub(in crate::server::pool) fn size_limit(&self) -> usize {
        let cap = self.share.as_ref().map_or(usize::MAX, |share| share.group.max_total);
        self.config.max_size.min(cap)
    }

    /// A task has let a grant go by. It may have as many waiters in other pools as there are pools.
    pub(in crate::server::pool) fn tell_of_sleeper(&self, runner: Party) {
        if let Some(Share { group, .. }) = self.share.as_deref() {
            group.quota.lock().sleeper = Some((runner, group.next_order()));
        }
    }

    /// Takes that task's waiters out of the queue. Any that is awake comes back to its place.
    fn set_sleepers_aside(&mut self) {
        let Some(share) = self.share.as_mut().filter(|it| it.reported.wants.is_some()) else {
            return;
        };
        let Some((runner, caught)) = share.group.quota.lock().sleeper else { return };
        if share.sleeper_seen.replace(caught) == Some(caught) {
            return;
        }
        let own = self
            .waiters
            .iter()
            .filter(|(_, it)| it.who.runner() == runner && it.place.order < caught);
        for key in Vec::from_iter(own.map(|(key, _)| key)) {
            let waiter = self.waiters.dequeue(key);
            waiter.state = Wait::Dormant;
            waiter.wake(&mut self.actions);
        }
    }

    /// Whether only the group's cap keeps it from opening a connection.
    pub(in crate::server::pool) fn waits_for_room(&self) -> bool {
        self.share.as_ref().is_some_and(|share| share.reported.wants.is_some())
    }

    pub(in crate::server::pool) fn got_room_at(&self) -> Option<Time> {
        self.share.as_ref()?.got_room_at
    }

    /// Whether it has no connection, and its server is slow to give it one.
    pub(in crate::server::pool) fn is_unanswered(&self) -> bool {
        self.open_connections() == 0
            && self.slots.since(Phase::Connecting).any(|since| self.now.since(since) > PATIENCE)
    }

    /// Whether one more connection would need another's place.
    pub(in crate::server::pool) fn is_short_of_room(&self) -> bool {
        self.share.as_ref().is_some_and(|share| share.group.quota.lock().free() == 0)
    }

    /// Whether another pool of its group waits for room.
    pub(in crate::server::pool) fn others_wait_for_room(&self) -> bool {
        self.first_rival().is_some()
    }

    /// Reports to the group, and does as it is told. Every event ends with this.
    pub(in crate::server::pool) fn share_out(&mut self) {
        self.set_sleepers_aside();
        while let Some(next) = self.report() {
            match next {
                Next::Open => {
                    self.actions.push(Action::Start(self.slots.open(self.now), Job::Connect))
                }
                Next::Evict => self.evict(),
                Next::Nudge(pool) => return self.actions.push(Action::Nudge(pool)),
                Next::Rest => return,
            }
        }
    }

    pub(super) fn nudged(&mut self) {
        if let Some(share) = &mut self.share {
            share.is_nudged = true;
        }
    }

    /// If one close hangs, the rest will, and waiting for each in turn would take too long.
    fn evict(&mut self) {
        let hangs = self.slots.count(Phase::Closing) > self.brief(Phase::Closing);
        let count = if hangs { self.idle.len() } else { 1 };
        for link in Vec::from_iter(self.idle.drain(..count)) {
            self.start(link, Phase::Closing);
        }
    }

    fn report(&mut self) -> Option<Next<Weak<ServerPool<D>>>> {
        let standing = self.standing();
        // A tick finds that nothing is left to wait for, which lets the group forget the pool.
        if standing.size == 0 && self.share.as_ref()?.reported.size > 0 && self.has_keeper {
            self.keep_ticking();
        }
        let Share {
            group,
            pool,
            reported,
            own_order,
            is_nudged,
            unreported_closes,
            got_room_at,
            ..
        } = self.share.as_deref_mut()?;
        *unreported_closes = 0;
        let is_news =
            std::mem::take(is_nudged) || !reported.stands_for(standing) || standing.wants_spare;
        let was_in_line = reported.wants.is_some();
        let next = is_news.then(|| group.quota.lock().report(pool, reported, standing))?;
        if was_in_line && matches!(next, Next::Open) {
            *got_room_at = Some(self.now);
            // A place in line is good for one connection.
            *own_order = None;
        }
        // Whatever it does next, it must report again.
        *is_nudged = matches!(next, Next::Open | Next::Evict);
        Some(next)
    }

    fn standing(&mut self) -> Standing {
        let closing = self.brief(Phase::Closing);
        let resetting = self.brief(Phase::Resetting);
        let connecting = self.slots.count(Phase::Connecting);
        let coming = self.idle.len() + self.slots.count(Phase::Checking) + connecting + resetting;
        let is_needed = self.servable(self.waiters.len()) > coming;
        let is_warming_up = self.warming_up > 0 && self.open_connections() + connecting == 0;
        let in_use = self.share.as_ref().filter(|it| self.now < it.last_asked + IN_USE_FOR);
        let is_short = coming < in_use.map_or(0, |it| it.min_idle) + self.held_back;
        // Slow start, so that a server which does not answer ties up little of the cap.
        let mut may_open = (is_needed || is_warming_up || is_short)
            && connecting < self.open_connections().max(1)
            && self.may_connect();
        if may_open && self.backoff.retry_at() > self.now {
            self.look_again(self.backoff.retry_at());
            may_open = false;
        }
        let waiter = (may_open && is_needed).then(|| self.waiters.iter().nth(coming)).flatten();
        let rank = waiter.map(|(_, waiter)| waiter.rank());
        // After a failed connect it goes to the back, or its waiters would hold up all behind them.
        // So it does while a new connection is serving them, which may well be enough.
        let tenure = self.share.as_ref().map(|it| it.tenure).filter(|end| *end > self.now);
        if let Some(end) = rank.and(tenure) {
            self.look_again(end);
        }
        let goes_last = match rank {
            Some(_) => self.connect_error.is_some() || tenure.is_some(),
            None => may_open && is_warming_up,
        };
        let own_order = self.own_order(goes_last);
        Standing {
            size: self.slots.total(),
            closing,
            wants: own_order.map(|order| Rank::like(rank, order)).or(rank),
            wants_spare: may_open && is_short,
            idle_since: self.idle.first().map(|link| link.life.idle_order),
        }
    }

    fn own_order(&mut self, is_needed: bool) -> Option<u64> {
        let Share { group, own_order, .. } = self.share.as_deref_mut()?;
        *own_order = is_needed.then(|| own_order.unwrap_or_else(|| group.next_order()));
        *own_order
    }

    /// The waiter of another pool that is first in line for room.
    pub(super) fn first_rival(&self) -> Option<Rank> {
        let share = self.share.as_ref()?;
        share.group.quota.lock().first_but(share.reported.wants)
    }

    /// How many jobs of a phase are still counted on. The keeper comes when the first no longer is.
    fn brief(&mut self, phase: Phase) -> usize {
        if self.slots.count(phase) == 0 {
            return 0;
        }
        let ends = self.slots.since(phase).map(|since| since + PATIENCE);
        let (count, first) = (ends.filter(|end| *end > self.now))
            .fold((0, Time::NEVER), |(count, first), end| (count + 1, first.min(end)));
        self.look_again(first);
        count
    }

    /// Starting a keeper is left to the waiters. A runtime that is ending would drop one after another.
    fn look_again(&mut self, at: Time) {
        if self.has_keeper {
            self.set_alarm(at);
        }
    }
}
