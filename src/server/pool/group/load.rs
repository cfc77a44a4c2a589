//! What a full group does about more work than it can serve.
//!
//! Strictly in order, most hand-offs would go to another pool, and cost a login. So a new connection has a
//! *tenure*, in which it serves its own pool's waiters ahead of other pools' earlier ones.

use crate::base::Time;
use crate::contract::Driver;
use crate::server::pool::patience::{Pace, Patience};
use crate::server::pool::{Link, State};
use std::time::Duration;

/// A tenure is this many times as long as its login took, which is then a small part of the whole.
const LOGINS_PER_TENURE: u32 = 10;
const LONGEST_TENURE: Duration = Duration::from_millis(250);

/// What all the pools have seen, by the group's own time.
#[derive(Default)]
pub(super) struct Load {
    patience: Patience,
    /// How many have been served after a wait.
    served: u64,
    pace: Pace,
}

impl<D: Driver> State<D> {
    /// Takes a connection whose login has just ended.
    pub(in crate::server::pool) fn begin_tenure(&mut self, link: &mut Link<D>, login: Duration) {
        if let Some(share) = &mut self.share {
            link.life.tenure = self.now + (login * LOGINS_PER_TENURE).min(LONGEST_TENURE);
            share.tenure = share.tenure.max(link.life.tenure);
        }
    }

    /// Whether any pool of its group waits for room.
    pub(in crate::server::pool) fn is_contended(&self) -> bool {
        self.share.as_ref().is_some_and(|share| share.group.quota.lock().wanting() > 0)
    }

    pub(in crate::server::pool) fn tell_group_of_giving_up(&self, age: Duration, was_served: bool) {
        self.with_load(|load, now| {
            load.pace.wasted += u64::from(was_served);
            load.patience.gave_up(age, load.served, now);
        });
    }

    pub(in crate::server::pool) fn tell_group_of_service(&self) {
        self.with_load(|load, _| load.served += 1);
    }

    pub(in crate::server::pool) fn tell_group_of_refusal(&self) {
        self.with_load(|load, now| load.patience.refused(now));
    }

    pub(in crate::server::pool) fn patience_of_group(&self) -> Option<Duration> {
        self.with_load(|load, now| load.patience.age(now))?
    }

    /// How long a newcomer would wait if the pool had an equal share of the group, by about the last `span`.
    /// `None` unless it is the group that holds it back.
    pub(in crate::server::pool) fn wait_in_group(&self, span: Duration) -> Option<Duration> {
        let share = self.share.as_ref().filter(|_| self.slots.total() < self.config.max_size)?;
        let rivals = share.group.quota.lock().wanting() + usize::from(!self.waits_for_room());
        let count = (self.waiters.len() + 1) * rivals;
        let wait = self.with_load(|load, now| load.pace.time_for(count, load.served, span, now))?;
        // A line this short moves only as fast as callers come, which says nothing of the group's speed.
        Some(if count <= share.group.max_total { Duration::ZERO } else { wait })
    }

    /// Only while the pools are in each other's way does one's load concern another.
    fn with_load<R>(&self, event: impl FnOnce(&mut Load, Time) -> R) -> Option<R> {
        let share = self.share.as_ref()?;
        let mut quota = share.group.quota.lock();
        (quota.wanting() > 0).then(|| event(&mut quota.load, self.now + share.group_ahead))
    }
}
