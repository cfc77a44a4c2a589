//! Failing one second checkout when every holder waits for one, so that the others go on.
//!
//! A holder that waits may have another branch that is about to finish. So nothing fails until every
//! connection has lain still for a moment. The pool then keeps room, and it does not happen again.
//!
//! A holder of more connections than the pool could learn to keep room for has most likely fanned out, and
//! will finish. That is left to the timeouts.

use super::watchdog::Lent;
use super::{Phase, ServerPool, State, cycles};
use crate::base::{Error, Time};
use crate::contract::Driver;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

const STILL_FOR: Duration = Duration::from_millis(300);
const MOST_ROOM: usize = 2;

/// The second checkout that would fail.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Victim {
    key: u32,
    order: u64,
    since: Time,
    held: usize,
}

impl<D: Driver> State<D> {
    /// The youngest of those whose callers hold the least.
    pub(super) fn last_second(&self) -> Option<Victim> {
        let (key, waiter) = self.waiters.ahead().next_back()?;
        let held = waiter.priority.held()?;
        Some(Victim { key, order: waiter.place.order, since: waiter.place.since, held })
    }

    /// Whether nothing is under way that could serve a waiter.
    fn is_at_rest(&self) -> bool {
        self.slots.total() == self.slots.count(Phase::Ready)
            && self.slots.granted().next().is_none()
            && !self.is_paused
    }

    /// Whether only its own size keeps it from serving the first in its queue.
    fn is_exhausted(&self) -> bool {
        self.in_use() >= self.size_limit()
            || (!self.idle.is_empty() && self.next_to_serve().is_none())
    }
}

pub(super) fn break_up<D: Driver>(pool: &Arc<ServerPool<D>>) {
    let patience = STILL_FOR.min(pool.config.checkout_timeout / 2);
    let seen = pool.update(|state| {
        let victim = state.last_second().filter(|it| it.since + patience <= state.now)?;
        let is_exhausted = state.is_exhausted();
        (is_exhausted || state.waits_for_room()).then_some((victim, is_exhausted))
    });
    let Some((victim, is_exhausted)) = seen else { return };
    let mut pools = vec![pool.clone()];
    if let Some(group) = pool.group.as_ref().filter(|_| !is_exhausted) {
        pools.extend(group.busy_pools().into_iter().filter(|it| it.id != pool.id));
    }
    let Some(holders) = stuck_holders(&pools, victim, patience) else { return };
    let mut owners = HashMap::<_, usize>::new();
    for holder in &holders {
        *owners.entry(holder.who.owner()).or_default() += 1;
    }
    let most = owners.values().copied().max().unwrap_or(0);
    // A caller that is alone would gain nothing, and its other branches may yet finish.
    if owners.len() < 2 || most > MOST_ROOM {
        return;
    }
    let error = |site| {
        let (name, count, example) = (&pool.config.name, holders.len(), holders[0].who.site);
        Error::deadlock(format!(
            "{site} asks pool {name:?} for another connection while its caller has one, as {example} does. \
             All {count} holders wait like that, so this one fails and the rest go on. \
             The pool keeps room for such calls from now on, and reserve({}) does so from the start",
            victim.held
        ))
    };
    pool.update(|state| {
        let is_news = most == 1 || state.room < most.min(state.size_limit() / 2);
        if is_news && state.last_second() == Some(victim) && state.is_at_rest() {
            state.keep_room_for(most);
            let site = state.waiters.at(victim.key).who.site;
            state.fail(victim.key, error(site));
        }
    });
}

/// The holders of these pools, if each lies still and waits for one of them, and `victim` is the last.
fn stuck_holders<D: Driver>(
    pools: &[Arc<ServerPool<D>>],
    victim: Victim,
    patience: Duration,
) -> Option<Vec<Lent<D>>> {
    let mut holders = Vec::new();
    for pool in pools {
        let state = pool.state.lock();
        let is_spared = state.last_second().is_none_or(|it| it.order <= victim.order);
        let lent = (is_spared && state.is_at_rest()).then(|| state.lent_connections());
        drop(state);
        let is_stuck = |it: &Lent<D>| {
            it.has_lain_still(patience)
                && pools.iter().any(|pool| cycles::is_waiting(&it.who, pool.id))
        };
        holders.extend(lent.filter(|lent| lent.iter().all(is_stuck))?);
    }
    Some(holders)
}
