//! The pool's one timer: a task that sleeps until the next deadline. A group has one for all its pools.
//!
//! While the pool is in use it ticks every 100 ms and stores the time, which checkouts read instead of
//! a clock. So ages may be 0.1 s too long. A checkout does compare the system's coarse clock with the
//! last tick, and reads the real time if the keeper is late, as after a frozen process. An idle pool
//! sleeps until its next real deadline. If the keeper's runtime ends, the pool retires its connections
//! and wakes its waiters, and the first to be polled starts another. The same happens when a second
//! runtime uses a pool whose own has one thread, and so may never run again (`rt::stay`).
//!
//! A waiter's deadline needs the exact time, and reading it is a fifth of a queued checkout's cost. So
//! in a queue that serves over 10,000 a second, a `checkout_timeout` of 2 s or more counts from the
//! latest that it can be now. It may then end up to 0.2 s late, and never early.

use super::reaper::Notes;
use super::{ServerPool, Stamp, State, deadlock, diagnosis, reaper, tasks, watchdog};
use crate::base::{Time, shielded};
use crate::contract::Driver;
use crate::rt;
use scopeguard::{ScopeGuard, guard};
use std::collections::HashMap;
use std::sync::Arc;

pub(super) fn start<D: Driver>(pool: &Arc<ServerPool<D>>) {
    if let Some(group) = &pool.group {
        return group.wake_keeper(pool);
    }
    let keeper = guard(pool.clone(), |pool| {
        pool.executor.move_on(std::thread::panicking());
        pool.update(State::keeper_lost);
    });
    pool.executor.spawn_upkeep(async move {
        keep(&keeper).await;
        let pool = ScopeGuard::into_inner(keeper);
        leave(&pool);
    });
}

pub(super) fn wake<D: Driver>(pool: &Arc<ServerPool<D>>) {
    match &pool.group {
        None => pool.keeper_alarm.notify_one(),
        Some(group) if pool.state.lock().has_keeper => group.wake_keeper(pool),
        Some(_) => {}
    }
}

async fn keep<D: Driver>(pool: &Arc<ServerPool<D>>) {
    let mut notes = HashMap::new();
    pool.clock.catch_up(pool.update(|state| state.now));
    while let Some(next) = round(pool, &mut notes) {
        let woken = pool.keeper_alarm.notified();
        match next {
            Time::NEVER => woken.await,
            next => drop(rt::timeout(next.since(pool.clock.now()), woken).await),
        }
    }
}

/// Does what is due, and returns when more will be. `None` if the pool needs no keeper any more.
pub(super) fn round<D: Driver>(
    pool: &Arc<ServerPool<D>>,
    notes: &mut HashMap<Stamp, Notes>,
) -> Option<Time> {
    pool.clock.ticked();
    // A tick looks at every slot, so a mere change of plan or of the gauges causes none.
    if pool.update_now(|state| state.alarm <= state.now) {
        diagnosis::time_out(pool);
        pool.update(State::tick);
        // A subscriber that panics must not take the timer with it.
        shielded(|| watchdog::patrol(pool));
        shielded(|| deadlock::break_up(pool));
        shielded(|| reaper::patrol(pool, notes));
        tasks::sweep();
    }
    let slow_wait_at = shielded(|| pool.observe()).unwrap_or(Time::NEVER);
    pool.update(|state| state.needs_keeper().then_some(state.alarm.min(slow_wait_at)))
}

/// Takes a pool that needs no keeper out of the gauges.
pub(super) fn leave<D: Driver>(pool: &ServerPool<D>) {
    shielded(|| pool.events.meter.observe(None));
}

impl<D: Driver> State<D> {
    fn needs_keeper(&self) -> bool {
        // A group's keeper lets go of a pool that has nothing, so that it can be forgotten.
        let is_in_use = self.share.is_none() || self.alarm != Time::NEVER || self.is_paused;
        !self.is_abandoned && (self.slots.total() > 0 || (self.closed.is_none() && is_in_use))
    }
}
