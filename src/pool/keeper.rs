//! The pool's one timer: a task that sleeps until the next deadline.

use super::{Shared, State, diagnosis, reaper, tasks};
use crate::shield::shielded;
use crate::time::Time;
use crate::{Driver, rt};
use scopeguard::{ScopeGuard, guard};
use std::collections::HashMap;
use std::sync::Arc;

pub(super) fn start<D: Driver>(pool: &Arc<Shared<D>>) {
    let keeper = guard(pool.clone(), |pool| {
        pool.executor.move_on(std::thread::panicking());
        pool.update(State::keeper_lost);
    });
    pool.executor.spawn(async move {
        keep(&keeper).await;
        shielded(|| ScopeGuard::into_inner(keeper).events.meter.observe(None));
    });
}

async fn keep<D: Driver>(pool: &Arc<Shared<D>>) {
    let mut notes = HashMap::new();
    pool.clock.catch_up(pool.update(|state| state.now));
    loop {
        pool.clock.ticked();
        // A tick looks at every slot, so a mere change of plan or of the gauges causes none.
        if pool.update_now(|state| state.alarm <= state.now) {
            diagnosis::time_out(pool);
            pool.update(State::tick);
            // A subscriber that panics must not take the timer with it.
            shielded(|| reaper::patrol(pool, &mut notes));
            tasks::sweep();
        }
        let slow_wait_at = shielded(|| pool.observe()).unwrap_or(Time::NEVER);
        let has_work =
            |it: &State<D>| !it.is_abandoned && (it.closed.is_none() || it.slots.total() > 0);
        let Some(alarm) = pool.update(|it| has_work(it).then_some(it.alarm)) else { return };
        let woken = pool.keeper_alarm.notified();
        match alarm.min(slow_wait_at) {
            Time::NEVER => woken.await,
            next => drop(rt::timeout(next.since(pool.clock.now()), woken).await),
        }
    }
}
