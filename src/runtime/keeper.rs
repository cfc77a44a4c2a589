//! The pool's one timer: a task that sleeps until the machine's next deadline.

use super::reaper::Reaper;
use super::shared::Shared;
use super::{diagnosis, shielded};
use crate::driver::Driver;
use crate::handoff::queue::Host;
use crate::machine::time::Time;
use crate::sync::Ordering;
use std::sync::Arc;
use tokio::time::timeout;

struct Keeper<D: Driver> {
    shared: Arc<Shared<D>>,
    is_finished: bool,
}

pub(super) fn start<D: Driver>(shared: &Arc<Shared<D>>) {
    shared.executor.spawn(Keeper { shared: shared.clone(), is_finished: false }.run());
}

impl<D: Driver> Keeper<D> {
    async fn run(mut self) {
        let shared = &self.shared;
        shared.clock.catch_up(shared.apply(|machine, _| machine.now));
        let mut reaper = Reaper::new(&shared.config);
        while !shared.is_abandoned.load(Ordering::Acquire) {
            let Some(next) = tick(shared) else { break };
            // A subscriber that panics must not take the timer with it.
            let slow_wait_at = shielded(|| {
                reaper.patrol(shared);
                shared.observe()
            });
            let next = next.min(slow_wait_at.unwrap_or(Time::NEVER));
            let roused = shared.keeper_alarm.notified();
            match next {
                Time::NEVER => roused.await,
                _ => drop(timeout(next.since(shared.now()), roused).await),
            }
        }
        self.is_finished = true;
        shielded(|| self.shared.events.meter.clear());
    }
}

/// Returns the next deadline, or `None` once the pool has closed for good.
fn tick<D: Driver>(shared: &Arc<Shared<D>>) -> Option<Time> {
    shared.clock.ticked();
    if shared.apply_now(|machine, _| machine.expired().next().is_some()) {
        diagnosis::time_out(shared);
    }
    shared.apply(|machine, effects| {
        let next = machine.tick(effects);
        (machine.closed.is_none() || machine.slots.total() > 0).then_some(next)
    })
}

impl<D: Driver> Drop for Keeper<D> {
    fn drop(&mut self) {
        if !self.is_finished {
            self.shared.executor.move_on(std::thread::panicking());
            self.shared.has_keeper.store(false, Ordering::Release);
            self.shared.apply(|machine, effects| machine.keeper_lost(effects));
        }
    }
}
