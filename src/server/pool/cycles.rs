//! Finding out whether a pool can never serve its waiters, because its holders are waiting too.
//!
//! A waiter that may hold a connection notes its wait in one map for all pools. A search starts
//! from one pool's holders and follows those notes, so unrelated pools cost it nothing.
//!
//! A waiter outside a scope leaves such a note too. In a fast queue it does so only once a tick has
//! woken it.

use super::{Origin, Party, Phase, ServerPool, Who};
use crate::base::Site;
use crate::contract::Driver;
use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock, Weak};

/// A search that would visit more pools than this finds nothing, rather than delay an error.
const MOST_VISITS: usize = 32;

/// Waiters on all threads write here while the keepers read, hence a concurrent map.
static WAITS: LazyLock<scc::HashMap<Party, BTreeMap<u64, Waits>>> =
    LazyLock::new(scc::HashMap::new);

pub(super) fn is_waiting(who: &Who, pool: u64) -> bool {
    WAITS.read_sync(&who.owner(), |_, waits| waits.contains_key(&pool)) == Some(true)
}

/// One party's waits for one pool.
#[derive(Clone)]
struct Waits {
    pool: Weak<dyn AnyPool>,
    site: Site,
    count: usize,
}

/// Keeps a wait in the map until it is dropped.
pub(crate) struct Blocked {
    pool: u64,
    parties: Vec<Party>,
}

impl Blocked {
    pub(crate) fn new<D: Driver>(
        pool: &Arc<ServerPool<D>>,
        who: Who,
        enclosing: &[Origin],
    ) -> Self {
        let first =
            || Waits { pool: Arc::<ServerPool<D>>::downgrade(pool), site: who.site, count: 0 };
        let parties = enclosing.iter().map(|scope| Party::Scope(*scope)).chain([who.owner()]);
        let parties: Vec<_> = parties.collect();
        for &party in &parties {
            WAITS.entry_sync(party).or_default().entry(pool.id).or_insert_with(first).count += 1;
        }
        Self { pool: pool.id, parties }
    }
}

impl Drop for Blocked {
    fn drop(&mut self) {
        for party in &self.parties {
            WAITS.remove_if_sync(party, |waits| {
                waits.entry(self.pool).and_modify(|waits| waits.count -= 1);
                if waits.get(&self.pool).is_some_and(|waits| waits.count == 0) {
                    waits.remove(&self.pool);
                }
                waits.is_empty()
            });
        }
    }
}

/// A pool of any driver.
pub(super) trait AnyPool: Send + Sync {
    fn name(&self) -> &str;
    fn holders(&self) -> Vec<Who>;
    /// The holders, if they have every connection and none will give one back by itself.
    fn all_holders(&self) -> Option<Vec<Who>>;
}

// These read no clock, since the caller's runtime may keep another time.
impl<D: Driver> AnyPool for ServerPool<D> {
    fn name(&self) -> &str {
        &self.config.name
    }

    fn holders(&self) -> Vec<Who> {
        self.state.lock().slots.lent(Phase::Ready).map(|(_, who, _)| who).collect()
    }

    fn all_holders(&self) -> Option<Vec<Who>> {
        let state = self.state.lock();
        let held = state.slots.lent(Phase::Ready).map(|(_, who, slot)| (who, slot.lease.clone()));
        let (holders, leases): (Vec<_>, Vec<_>) = held.unzip();
        let is_exhausted = holders.len() >= state.ordinary_size();
        drop(state);
        let ends_by_itself = leases.iter().flatten().any(|lease| lease.has_lone_statement());
        (is_exhausted && !ends_by_itself).then_some(holders)
    }
}

/// Describes the deadlock that the pool is part of, if it is in one.
pub(super) fn find<D: Driver>(pool: &ServerPool<D>) -> Option<String> {
    let mut stuck = Vec::new();
    let mut visits = 0;
    is_stuck(pool.id, pool, &mut stuck, &mut visits).then(|| {
        let steps: String = stuck.into_iter().map(|(_, step)| step).collect();
        format!(". This is a cycle, a deadlock that only a timeout ends{steps}")
    })
}

/// Whether each holder waits for a pool of which the same is true. `stuck` has the pools that are
/// taken to be, each with one of its holders in words.
fn is_stuck(
    id: u64,
    pool: &dyn AnyPool,
    stuck: &mut Vec<(u64, String)>,
    visits: &mut usize,
) -> bool {
    *visits += 1;
    let Some(holders) = (*visits <= MOST_VISITS).then(|| pool.all_holders()).flatten() else {
        return false;
    };
    let index = stuck.len();
    stuck.push((id, String::new()));
    let is_blocked = |who: &Who| {
        let some = |_: &_, waits: &BTreeMap<u64, Waits>| {
            Vec::from_iter(waits.iter().take(MOST_VISITS).map(|(id, it)| (*id, it.clone())))
        };
        WAITS.read_sync(&who.owner(), some).into_iter().flatten().any(|(id, waits)| {
            let Some(wanted) = waits.pool.upgrade() else { return false };
            let holds = who.site;
            let held = pool.name();
            let at = waits.site;
            let next = wanted.name();
            stuck[index].1 =
                format!("\n  {holds} holds pool {held:?} and waits at {at} for pool {next:?}");
            stuck.iter().any(|(stuck, _)| *stuck == id) || is_stuck(id, &*wanted, stuck, visits)
        })
    };
    holders.iter().all(is_blocked) || {
        stuck.truncate(index);
        false
    }
}
