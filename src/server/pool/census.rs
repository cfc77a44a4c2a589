//! Reading a pool's state.

use super::waiters::Waiter;
use super::watchdog::Lent;
use super::{Phase, ServerPool, State};
use crate::base::Waiters;
use crate::base::{Error, Holder, Snapshot, Status, Time};
use crate::contract::Driver;
use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

impl<D: Driver> State<D> {
    /// Who has the lent slots that are `Ready` or `WrittenOff`, oldest first.
    pub(super) fn holders(&self, phase: Phase) -> Vec<Holder> {
        let holders = self
            .slots
            .lent(phase)
            .map(|(_, who, slot)| who.holder(slot.since, slot.label(), self.now));
        let mut holders: Vec<_> = holders.collect();
        holders.sort_by_key(|holder| Reverse(holder.age));
        holders
    }

    fn describe(&self, waiter: &Waiter<D>) -> Waiters {
        let Holder { site, label, age, hides_site, .. } =
            waiter.who.holder(waiter.place.since, waiter.label(), self.now);
        Waiters { site, label, count: 1, age, hides_site }
    }
}

impl<D: Driver> ServerPool<D> {
    pub(super) fn status_of(&self, state: &State<D>) -> Status {
        let [timeouts, leaks, retries, refusals] = self.events.totals();
        Status {
            max_size: state.config.max_size,
            size: state.slots.total(),
            idle: state.idle.len(),
            in_use: state.in_use(),
            connecting: state.slots.count(Phase::Connecting),
            checking: state.slots.count(Phase::Checking),
            resetting: state.slots.count(Phase::Resetting),
            closing: state.slots.count(Phase::Closing),
            written_off: state.slots.count(Phase::WrittenOff),
            waiting: state.waiting(),
            paused: state.is_paused,
            closed: state.closed.is_some(),
            peak_in_use: state.tally.peak_in_use.max(state.in_use()),
            peak_waiting: state.tally.peak_waiting,
            peak_wait_time: Duration::from_nanos(state.tally.peak_wait_nanos),
            checkouts: state.tally.checkouts,
            waits: state.tally.waits,
            wait_time: Duration::from_nanos_u128(state.tally.wait_nanos),
            connects: state.connects,
            timeouts,
            leaks,
            retries,
            refusals,
            ..Status::EMPTY
        }
    }

    pub(crate) fn status(&self) -> Status {
        self.status_of(&self.lock())
    }

    pub(crate) fn reset_peaks(&self) {
        self.lock().reset_peaks();
    }

    /// How many callers have or want a connection, and how many can have one without waiting for another.
    pub(crate) fn load(&self, is_urgent: bool) -> (usize, usize) {
        let state = self.lock();
        let size = if is_urgent { state.config.max_size } else { state.ordinary_size() };
        let can_grow = state.connect_error.is_none() && !state.is_short_of_room();
        let capacity = if can_grow { size } else { size.min(state.open_connections()) };
        (state.in_use() + state.waiting(), capacity)
    }

    /// Whether it has no connection, and could get one only in another pool's place.
    pub(crate) fn is_shut_out(&self) -> bool {
        let state = self.lock();
        state.open_connections() == 0 && state.is_short_of_room()
    }

    pub(crate) fn connect_error(&self) -> Option<Error> {
        self.lock().connect_error.clone()
    }

    pub(crate) fn is_shut(&self) -> bool {
        self.lock().closed.is_some()
    }

    /// Whether it is closed or paused.
    pub(crate) fn is_stopped(&self) -> bool {
        let state = self.lock();
        state.closed.is_some() || state.is_paused
    }

    pub(crate) fn snapshot(self: &Arc<Self>) -> Snapshot {
        let (mut snapshot, lent) = self.update_now(|state| {
            let mut waiters: Vec<Waiters> = Vec::new();
            for (_, waiter) in state.waiters.iter() {
                match waiters.iter_mut().find(|group| group.site == waiter.who.site.0) {
                    Some(group) => group.count += 1,
                    None => waiters.push(state.describe(waiter)),
                }
            }
            let snapshot = Snapshot {
                written_off: state.holders(Phase::WrittenOff),
                waiters,
                ..Snapshot::new(self.config.name.clone(), self.status_of(state))
            };
            (snapshot, state.lent_connections())
        });
        snapshot.holders = lent.iter().map(Lent::describe).collect();
        snapshot.holders.sort_by_key(|holder| Reverse(holder.age));
        snapshot
    }

    /// Publishes the gauges, and says so if the oldest waiter has waited for long.
    /// Returns when that wait will be long, if it is not yet.
    pub(super) fn observe(self: &Arc<Self>) -> Time {
        let (status, slow_at, slow) = self.update(|state| {
            let mut waiters = state.waiters.iter().map(|(_, waiter)| waiter);
            let firsts = [waiters.next(), waiters.find(|waiter| waiter.priority.is_ordinary())];
            let oldest = firsts.into_iter().flatten().min_by_key(|waiter| waiter.place.since);
            let slow_at = oldest
                .map_or(Time::NEVER, |it| it.place.since.after(self.config.report_wait_after));
            let slow = oldest.filter(|_| slow_at <= state.now).map(|it| state.describe(it));
            (self.status_of(state), slow_at, slow)
        });
        self.events.meter.observe(Some((&status, self.config.min_idle)));
        let Some(slow) = slow else { return slow_at };
        self.events.slow_wait(slow.place(), slow.age, &status);
        Time::NEVER
    }

    /// Waits until a connection's opening or closing lets `answer` give one.
    pub(super) async fn until<T>(self: &Arc<Self>, answer: impl Fn(&State<D>) -> Option<T>) -> T {
        self.executor.meet_caller();
        loop {
            let change = self.on_change.notified();
            let found = self.update(|state| {
                // The keeper's runtime may have ended, and the wait may need its deadlines.
                answer(state).ok_or_else(|| state.keep_ticking())
            });
            match found {
                Ok(found) => return found,
                Err(()) => change.await,
            }
        }
    }
}
