//! Reading a pool's state.

use super::shared::{PoolParts, Shared};
use super::who::Who;
use crate::driver::Driver;
use crate::handoff::queue::Host;
use crate::machine::lending::Machine;
use crate::machine::slots::State;
use crate::machine::time::Time;
use crate::report::Holder;
use crate::status::{Snapshot, Status, Waiters};
use std::cmp::Reverse;
use std::pin::pin;
use std::sync::Arc;

pub(super) type PoolMachine<D> = Machine<PoolParts<D>>;

/// Who has each lent connection, and since when.
pub(super) fn borrowers<D: Driver>(machine: &PoolMachine<D>) -> impl Iterator<Item = (Who, Time)> {
    machine.slots.iter().filter_map(|(_, slot)| match slot.state() {
        State::Lent { who, .. } => Some((*who, slot.since)),
        _ => None,
    })
}

pub(super) fn oldest_first(borrowers: impl Iterator<Item = (Who, Time)>, now: Time) -> Vec<Holder> {
    let mut holders: Vec<_> = borrowers.map(|(who, since)| who.holder(since, now)).collect();
    holders.sort_by_key(|holder| Reverse(holder.age));
    holders
}

impl<D: Driver> Shared<D> {
    pub(crate) fn status_of(&self, machine: &PoolMachine<D>) -> Status {
        let counts = machine.slots.counts();
        let [timeouts, leaks, retries] = self.events.totals();
        Status {
            max_size: machine.limits.max_size,
            size: machine.slots.total(),
            idle: counts.idle,
            in_use: counts.in_use,
            connecting: counts.connecting,
            checking: counts.checking,
            resetting: counts.resetting,
            closing: counts.closing,
            written_off: counts.written_off,
            waiting: machine.waiting(),
            paused: machine.paused,
            closed: machine.closed.is_some(),
            timeouts,
            leaks,
            retries,
        }
    }

    pub(crate) fn snapshot(self: &Arc<Self>) -> Snapshot {
        self.apply_now(|machine, _| {
            let mut waiters: Vec<Waiters> = Vec::new();
            for (_, waiter) in machine.line.iter() {
                match waiters.iter_mut().find(|group| group.site == waiter.who.site) {
                    Some(group) => group.count += 1,
                    None => waiters.push(Waiters {
                        site: waiter.who.site,
                        count: 1,
                        age: machine.now.since(waiter.since),
                    }),
                }
            }
            let written_off = machine.slots.iter().filter_map(|(_, slot)| match slot.state() {
                State::WrittenOff { who } => Some((*who, slot.since)),
                _ => None,
            });
            Snapshot {
                name: self.config.name.clone(),
                status: self.status_of(machine),
                holders: oldest_first(borrowers(machine), machine.now),
                written_off: oldest_first(written_off, machine.now),
                waiters,
            }
        })
    }

    /// Publishes the gauges, and says so if the oldest waiter has waited for long.
    /// Returns when that wait will be long, if it is not yet.
    pub(super) fn observe(self: &Arc<Self>) -> Time {
        let (status, oldest, now) = self.apply(|machine, _| {
            let oldest =
                machine.line.iter().next().map(|(_, waiter)| (waiter.who.site, waiter.since));
            (self.status_of(machine), oldest, machine.now)
        });
        self.events.meter.observe(&status, self.config.min_idle);
        let Some((site, since)) = oldest else { return Time::NEVER };
        let slow_at = since.after(self.config.report_wait_after);
        if slow_at > now {
            return slow_at;
        }
        self.events.slow_wait(site, now.since(since), &status);
        Time::NEVER
    }

    /// Waits until a connection's opening or closing makes `is_done` true.
    pub(crate) async fn until(self: &Arc<Self>, is_done: impl Fn(&PoolMachine<D>) -> bool) {
        loop {
            let mut change = pin!(self.changes.notified());
            change.as_mut().enable();
            let done = self.apply(|machine, effects| {
                let done = is_done(machine);
                if !done {
                    // The keeper's runtime may have ended, and the wait may need its deadlines.
                    machine.stir(effects);
                }
                done
            });
            if done {
                return;
            }
            change.await;
        }
    }
}
