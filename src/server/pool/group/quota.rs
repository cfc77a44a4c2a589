//! Which of a group's pools may connect, and which must close a connection for it.
//!
//! A plain state machine. Each pool reports its [`Standing`] whenever that changes, and is told the
//! [`Next`] thing to do. That may be another pool's to do, which is then made to report too.

use super::load::Load;
use crate::server::pool::Party;
use crate::server::pool::waiters::Rank;
use std::collections::BTreeMap;

/// What the group must know of one pool.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Standing {
    pub(super) size: usize,
    /// How many of its closes should end soon.
    pub(super) closing: usize,
    /// The first of its waiters that it would open a connection for.
    pub(super) wants: Option<Rank>,
    /// It would open one that nobody waits for.
    pub(super) wants_spare: bool,
    /// When its longest-idle connection became idle, in the group's order.
    pub(super) idle_since: Option<u64>,
}

impl Standing {
    /// Whether it can stay in the quota, which spares a checkout any work there. An `idle_since`
    /// that is too early only has its pool nudged in vain, and is corrected then.
    pub(super) fn stands_for(self, now: Self) -> bool {
        let is_early = now.idle_since.is_none_or(|now| self.idle_since.is_some_and(|it| it <= now));
        is_early && self == Self { idle_since: self.idle_since, ..now }
    }
}

pub(super) enum Next<P> {
    Rest,
    /// The pool that has reported must open a connection, which is counted already.
    Open,
    /// It must close its longest-idle one.
    Evict,
    /// Another pool has one of the two to do.
    Nudge(P),
}

/// `P` leads to a pool. Keys are unique, since they come from the group's one order.
pub(super) struct Quota<P> {
    max_total: usize,
    pub(super) size: usize,
    closing: usize,
    pub(super) load: Load,
    wanting: BTreeMap<Rank, P>,
    idle: BTreeMap<u64, P>,
    /// The task that was last caught asleep, and when in the group's order.
    pub(super) sleeper: Option<(Party, u64)>,
}

impl<P: Clone> Quota<P> {
    pub(super) fn new(max_total: usize) -> Self {
        let wanting = BTreeMap::new();
        let idle = BTreeMap::new();
        Self { max_total, size: 0, closing: 0, load: Load::default(), wanting, idle, sleeper: None }
    }

    /// Replaces what a pool has `reported` before.
    pub(super) fn report(&mut self, pool: &P, reported: &mut Standing, now: Standing) -> Next<P> {
        self.record(pool, reported, now);
        let next = self.next(now);
        let after = match next {
            Next::Open => Standing { size: now.size + 1, wants: None, wants_spare: false, ..now },
            Next::Evict => Standing { closing: now.closing + 1, idle_since: None, ..now },
            Next::Rest | Next::Nudge(_) => now,
        };
        self.record(pool, reported, after);
        next
    }

    fn record(&mut self, pool: &P, reported: &mut Standing, now: Standing) {
        let before = std::mem::replace(reported, now);
        self.size = self.size + now.size - before.size;
        self.closing = self.closing + now.closing - before.closing;
        rekey(&mut self.wanting, pool, before.wants, now.wants);
        rekey(&mut self.idle, pool, before.idle_since, now.idle_since);
    }

    fn next(&self, own: Standing) -> Next<P> {
        match (self.wanting.first_key_value(), self.idle.first_key_value()) {
            (None, _) if own.wants_spare && self.free() > 0 => Next::Open,
            (Some((first, pool)), _) if self.free() > 0 => {
                if own.wants == Some(*first) {
                    Next::Open
                } else {
                    Next::Nudge(pool.clone())
                }
            }
            (_, Some((oldest, pool))) if self.wanting.len() > self.closing => {
                if own.idle_since == Some(*oldest) {
                    Next::Evict
                } else {
                    Next::Nudge(pool.clone())
                }
            }
            _ => Next::Rest,
        }
    }

    pub(super) fn free(&self) -> usize {
        self.max_total.saturating_sub(self.size)
    }

    /// How many pools wait for room.
    pub(super) fn wanting(&self) -> usize {
        self.wanting.len()
    }

    pub(super) fn first_but(&self, own: Option<Rank>) -> Option<Rank> {
        self.wanting.keys().copied().find(|rank| Some(*rank) != own)
    }

    /// Whether waiters ahead of `rank`, apart from `own`, need more room than is free or on its way.
    /// `unreported` closes are on their way too.
    pub(super) fn is_short_before(&self, rank: Rank, own: Option<Rank>, unreported: usize) -> bool {
        let mut ahead = self.wanting.range(..rank).filter(|(it, _)| Some(**it) != own);
        ahead.nth(self.free().saturating_add(self.closing + unreported)).is_some()
    }
}

fn rekey<K: Ord, P: Clone>(map: &mut BTreeMap<K, P>, pool: &P, before: Option<K>, now: Option<K>) {
    if before != now {
        let pool = before.and_then(|key| map.remove(&key)).unwrap_or_else(|| pool.clone());
        map.extend(now.map(|key| (key, pool)));
    }
}
