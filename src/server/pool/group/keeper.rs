//! The one keeper of all of a group's pools.
//!
//! The pools read the clock themselves, and need it only twice a second while they are in use. It holds
//! on to each for as long as that has a connection or a deadline.

use super::Group;
use crate::base::Time;
use crate::contract::Driver;
use crate::rt;
use crate::server::pool::{ServerPool, State, keeper};
use scopeguard::{ScopeGuard, guard};
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

/// When each pool is next due. A pool is here while it has anything, which is what keeps it alive.
pub(super) struct Alarms<D: Driver> {
    by_time: BTreeMap<(Time, u64), Arc<ServerPool<D>>>,
    by_pool: HashMap<u64, Time>,
    has_keeper: bool,
}

impl<D: Driver> Alarms<D> {
    pub(super) fn new() -> Self {
        Self { by_time: BTreeMap::new(), by_pool: HashMap::new(), has_keeper: false }
    }

    /// The earlier of two times stands, so a wake-up during a pool's round is not lost.
    fn set(&mut self, pool: &Arc<ServerPool<D>>, at: Time) {
        let earlier = self.by_pool.get(&pool.id).copied();
        let kept = earlier.and_then(|time| self.by_time.remove(&(time, pool.id)));
        let at = earlier.map_or(at, |earlier| earlier.min(at));
        self.by_pool.insert(pool.id, at);
        self.by_time.insert((at, pool.id), kept.unwrap_or_else(|| pool.clone()));
    }

    /// A pool that is due, or else when one will be. With none left, the keeper must end.
    fn next(&mut self, now: Time) -> Option<Result<Arc<ServerPool<D>>, Time>> {
        self.has_keeper = !self.by_time.is_empty();
        let first = self.by_time.first_entry()?;
        let (at, pool) = *first.key();
        if at > now {
            return Some(Err(at));
        }
        self.by_pool.remove(&pool);
        Some(Ok(first.remove()))
    }
}

impl<D: Driver> Group<D> {
    /// The pools that have anything, but for one whose round is under way.
    pub(in crate::server::pool) fn busy_pools(&self) -> Vec<Arc<ServerPool<D>>> {
        self.alarms.lock().by_time.values().cloned().collect()
    }

    /// Has the keeper look at a pool at once.
    pub(in crate::server::pool) fn wake_keeper(self: &Arc<Self>, pool: &Arc<ServerPool<D>>) {
        let mut alarms = self.alarms.lock();
        alarms.set(pool, Time(0));
        let has_keeper = std::mem::replace(&mut alarms.has_keeper, true);
        drop(alarms);
        if has_keeper {
            return self.keeper_alarm.notify_one();
        }
        let executor = pool.executor.clone();
        let group = guard(self.clone(), move |group| {
            executor.move_on(std::thread::panicking());
            let lost = std::mem::replace(&mut *group.alarms.lock(), Alarms::new());
            for pool in lost.by_time.into_values() {
                pool.update(State::keeper_lost);
            }
        });
        let clock = rt::Clock::new(pool.keeps_real_time);
        pool.executor.spawn_upkeep(async move {
            group.keep(clock).await;
            ScopeGuard::into_inner(group);
        });
    }

    async fn keep(&self, clock: rt::Clock) {
        let mut all_notes = HashMap::new();
        loop {
            if rt::must_yield() {
                rt::yield_now().await;
            }
            let now = clock.now();
            let next = self.alarms.lock().next(now);
            match next {
                None => return,
                Some(Err(Time::NEVER)) => self.keeper_alarm.notified().await,
                Some(Err(at)) => _ = rt::timeout(at.since(now), self.keeper_alarm.notified()).await,
                Some(Ok(pool)) => {
                    let mut notes = all_notes.remove(&pool.id).unwrap_or_default();
                    pool.clock.catch_up(pool.update(|state| state.now));
                    let Some(at) = keeper::round(&pool, &mut notes) else {
                        keeper::leave(&pool);
                        continue;
                    };
                    all_notes.extend((!notes.is_empty()).then_some((pool.id, notes)));
                    let wait = (at != Time::NEVER).then(|| at.since(pool.clock.now()));
                    let at = clock.now().after(wait);
                    self.alarms.lock().set(&pool, at);
                }
            }
        }
    }
}
