//! Those who wait for a turn: in order, and past any that nobody polls.
//!
//! While the body of a loop over `buffered` runs, nobody polls the stream's waiters, and the body
//! waits behind them. So when something is woken that may be asleep, the newest waiter is woken
//! too, as the *lookout*. It yields twice. If nothing has moved by then, it takes the statement
//! over, or calls the waiters before it and has those that do not answer skipped. They keep their
//! order, and are served again as soon as they or an older one are polled.
//!
//! A sleeper in *another* task is found by the lease's timer the first time, after 50 ms.
//!
//! `lock()` and `run()` borrow from their caller and cannot be moved, so their siblings fail after
//! `lock_timeout` with the holder's line. A `run()` closure counts as running until the watchdog has
//! found that it waits for something other than the server.

use super::{Hold, Level};
use crate::base::Time;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::task::Waker;
use tokio::task;

/// A waiter that has been woken this often in vain is left alone, which bounds its polls.
const LOOKS: u8 = 8;
/// A branch that was woken would have been polled within this many yields of its own task.
pub(super) const YIELDS: u8 = 2;
const MOST_BRANCHING_TASKS: usize = 64;
/// A seat that is kept has the name of a turn for its arrival, and so comes before these.
const FIRST_ARRIVAL: u64 = 1 << 63;

/// Names a waiter. Sorts by level, then by arrival.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Seat {
    pub(super) level: Level,
    pub(super) arrival: u64,
}

impl Seat {
    fn from(level: Level, arrival: u64) -> RangeInclusive<Self> {
        Self { level, arrival }..=Self { level, arrival: u64::MAX }
    }
}

pub(super) struct Waiter {
    pub(super) hold: Hold,
    pub(super) since: Time,
    /// `None` if it has been woken, and not polled since.
    pub(super) waker: Option<Waker>,
    /// It could take a second checkout, and wants to hear when the connection is held by hand.
    pub(super) would_pass: bool,
    looks_left: u8,
    /// The timer has asked it to look.
    is_called: bool,
}

struct Lookout {
    seat: Seat,
    /// The lease's progress when the look began.
    progress: u64,
    yields: u8,
}

#[derive(Default)]
pub(super) struct Waiters {
    pub(super) seats: BTreeMap<Seat, Waiter>,
    arrivals: u64,
    /// Those who arrived before this have been found asleep, and are not called again.
    awake_from: u64,
    /// The oldest of those has not been polled since, so they are skipped while others wait.
    is_skipping: bool,
    lookout: Option<Lookout>,
    /// The tasks that have had two calls under way at once, and so may leave one unpolled.
    branching: BTreeSet<Option<task::Id>>,
    /// The lease's progress as last seen, and since when it has stood there.
    pub(super) still: (u64, Time),
}

impl Waiters {
    pub(super) fn is_empty(&self) -> bool {
        self.seats.is_empty()
    }

    /// Who is to have the next turn.
    pub(super) fn next(&self, level: Level) -> Option<(&Seat, &Waiter)> {
        let from = if self.is_skipping { self.awake_from } else { 0 };
        self.seats.range(Seat::from(level, from)).next()
    }

    pub(super) fn add(
        &mut self,
        level: Level,
        hold: Hold,
        holder: Option<Hold>,
        now: Time,
    ) -> Seat {
        let newest = self.seats.last_key_value().map(|(_, waiter)| waiter.hold);
        if newest.into_iter().chain(holder).any(|other| other.task == hold.task) {
            self.mark_branching(hold.task);
        }
        self.arrivals += 1;
        let seat = Seat { level, arrival: FIRST_ARRIVAL + self.arrivals };
        self.insert(seat, hold, now);
        seat
    }

    /// Seats one that has been aboard a flight. It counts as woken.
    pub(super) fn keep_seat(&mut self, seat: Seat, hold: Hold, now: Time) {
        self.mark_branching(hold.task);
        self.insert(seat, hold, now);
    }

    fn insert(&mut self, seat: Seat, hold: Hold, now: Time) {
        let waiter = Waiter {
            hold,
            since: now,
            waker: None,
            would_pass: false,
            looks_left: LOOKS,
            is_called: false,
        };
        self.seats.insert(seat, waiter);
    }

    /// Swaps in the waker of a waiter that is being polled.
    pub(super) fn polled(&mut self, seat: Seat, top: Level, waker: &mut Option<Waker>) {
        let oldest = self.seats.range(Seat::from(top, 0)).next();
        self.is_skipping &= oldest.is_none_or(|(oldest, _)| *oldest != seat);
        if self.is_skipping && seat.level == top {
            self.awake_from = self.awake_from.min(seat.arrival);
        }
        if let Some(waiter) = self.seats.get_mut(&seat) {
            std::mem::swap(&mut waiter.waker, waker);
        }
    }

    /// Wakes whoever is next. The oldest is woken even while it is skipped, to be polled some day.
    pub(super) fn offer(&mut self, level: Level, woken: &mut Vec<Waker>) {
        self.is_skipping &= self.next(level).is_some();
        let oldest = self.seats.range_mut(Seat::from(level, 0)).next();
        woken.extend(oldest.and_then(|(_, waiter)| waiter.waker.take()));
        if let Some((&seat, &Waiter { hold, .. })) = self.next(level) {
            woken.extend(self.seats.get_mut(&seat).and_then(|waiter| waiter.waker.take()));
            self.alert(hold, woken);
        }
    }

    /// Wakes whoever is next, if that one would board a flight.
    pub(super) fn offer_boarding(&mut self, level: Level, woken: &mut Vec<Waker>) {
        if let Some((&seat, _)) = self.next(level).filter(|(_, waiter)| waiter.hold.shares) {
            woken.extend(self.seats.get_mut(&seat).and_then(|waiter| waiter.waker.take()));
        }
    }

    /// Wakes the newest waiter, since `sleeper` has been woken and may never be polled.
    pub(super) fn alert(&mut self, sleeper: Hold, woken: &mut Vec<Waker>) {
        let is_branching = self.branching.contains(&sleeper.task);
        if let Some(newest) = self.seats.values_mut().next_back()
            && is_branching
            && newest.looks_left > 0
            && let Some(waker) = newest.waker.take()
        {
            newest.looks_left -= 1;
            woken.push(waker);
        }
    }

    pub(super) fn mark_branching(&mut self, task: Option<task::Id>) {
        if self.branching.len() == MOST_BRANCHING_TASKS {
            self.branching.pop_first();
        }
        self.branching.insert(task);
    }

    /// Counts a poll of a waiter that has `sleeper` in its way. Returns how often it has yielded
    /// with nothing moving, unless it has no reason to yield.
    pub(super) fn look(&mut self, seat: Seat, sleeper: Hold, progress: u64) -> Option<u8> {
        let is_newest = self.seats.last_key_value().is_some_and(|(newest, _)| *newest == seat);
        let waiter = self.seats.get_mut(&seat)?;
        let is_called = std::mem::take(&mut waiter.is_called);
        let yields = match self.lookout.as_ref().filter(|lookout| lookout.progress == progress) {
            Some(lookout) if lookout.seat == seat => lookout.yields + 1,
            Some(lookout) if lookout.seat > seat => return None,
            _ if is_called => 0,
            _ if is_newest && self.branching.contains(&sleeper.task) => {
                waiter.looks_left = waiter.looks_left.checked_sub(1)?;
                0
            }
            _ => return None,
        };
        self.lookout = Some(Lookout { seat, progress, yields });
        Some(yields)
    }

    /// The lookout has found a sleeper, and may have to find more.
    pub(super) fn reward(&mut self, lookout: Seat) {
        self.lookout = None;
        self.seats.entry(lookout).and_modify(|waiter| waiter.looks_left = LOOKS);
    }

    /// Wakes those before the lookout, to see which of them answer.
    pub(super) fn call(&mut self, lookout: Seat, woken: &mut Vec<Waker>) {
        let called = self.seats.range_mut(self.first_called(lookout)..lookout);
        woken.extend(called.filter_map(|(_, waiter)| waiter.waker.take()));
    }

    /// Skips everyone before the first who has answered.
    pub(super) fn skip_sleepers(&mut self, lookout: Seat) {
        let mut called = self.seats.range(self.first_called(lookout)..lookout);
        let first = called.find(|(_, waiter)| waiter.waker.is_some());
        self.awake_from = first.map_or(lookout, |(seat, _)| *seat).arrival;
        self.is_skipping = true;
    }

    fn first_called(&self, lookout: Seat) -> Seat {
        let arrival = Some(self.awake_from).filter(|from| *from <= lookout.arrival);
        Seat { arrival: arrival.unwrap_or(0), ..lookout }
    }

    /// Nothing has moved for a while, and no lookout has acted. Wakes the newest waiter and a few
    /// of the oldest, since any of them may be the only one that is polled.
    pub(super) fn call_for_lookout(&mut self, oldest: usize, woken: &mut Vec<Waker>) {
        self.lookout = None;
        let mut asleep = self.seats.values_mut().filter(|waiter| waiter.waker.is_some());
        let newest = asleep.next_back();
        for waiter in asleep.take(oldest).chain(newest) {
            waiter.is_called = true;
            woken.extend(waiter.waker.take());
        }
    }

    /// Wakes and removes those at this level and inside it.
    pub(super) fn turn_away(&mut self, level: Level, woken: &mut Vec<Waker>) {
        self.is_skipping = false;
        let inside = self.seats.split_off(&Seat { level, arrival: 0 });
        woken.extend(inside.into_values().filter_map(|waiter| waiter.waker));
    }
}
