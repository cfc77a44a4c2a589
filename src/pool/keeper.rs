//! The pool's one timer: a task that sleeps until the next deadline.

use super::reaper::Reaper;
use super::shared::Shared;
use super::state::State;
use super::{diagnosis, tasks};
use crate::driver::Driver;
use crate::rt;
use crate::shield::shielded;
use crate::time::Time;
use std::sync::Arc;

struct Keeper<D: Driver> {
    pool: Arc<Shared<D>>,
    is_finished: bool,
}

pub(super) fn start<D: Driver>(pool: &Arc<Shared<D>>) {
    pool.executor.spawn(Keeper { pool: pool.clone(), is_finished: false }.run());
}

impl<D: Driver> Keeper<D> {
    async fn run(mut self) {
        let (pool, mut reaper) = (&self.pool, Reaper::default());
        pool.clock.catch_up(pool.update(|state| state.now));
        loop {
            pool.clock.ticked();
            // A tick looks at every slot, so a mere change of plan or of the gauges causes none.
            if pool.update_now(|state| state.alarm <= state.now) {
                diagnosis::time_out(pool);
                pool.update(State::tick);
                // A subscriber that panics must not take the timer with it.
                shielded(|| reaper.patrol(pool));
                tasks::sweep();
            }
            let slow_wait_at = shielded(|| pool.observe()).unwrap_or(Time::NEVER);
            let Some(alarm) = pool.update(|state| state.is_alive().then_some(state.alarm)) else {
                break;
            };
            let woken = pool.keeper_alarm.notified();
            match alarm.min(slow_wait_at) {
                Time::NEVER => woken.await,
                next => drop(rt::timeout(next.since(pool.clock.now()), woken).await),
            }
        }
        self.is_finished = true;
        shielded(|| self.pool.events.meter.observe(None));
    }
}

impl<D: Driver> Drop for Keeper<D> {
    fn drop(&mut self) {
        if !self.is_finished {
            self.pool.executor.move_on(std::thread::panicking());
            self.pool.update(State::keeper_lost);
        }
    }
}
