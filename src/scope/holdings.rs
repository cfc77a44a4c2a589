//! What one scope has of each pool.

use super::budget::Deferred;
use crate::handoff::first_use::Claim;
use crate::lease::AnyLoan;
use crate::report::Site;
use crate::runtime::who::Origin;
use std::mem;
use std::sync::Arc;
use tokio::task;

pub(super) struct Entry {
    pool: u64,
    pub(super) claim: Claim<Arc<dyn AnyLoan>>,
    pub(super) last_handle: Option<Site>,
    /// The value of `Holdings::uses` when this pool was last asked for.
    last_use: u64,
    /// How many of the branches that shared the latest wait have gone on.
    pub(super) served: usize,
}

/// A loan that its scope has let go of, and where the latest `Conn` was taken.
pub(super) type Parting = (Arc<dyn AnyLoan>, Option<Site>);

/// Marks an entry that stands for no pool yet.
const NO_POOL: u64 = u64::MAX;

impl Entry {
    #[inline]
    fn new(pool: u64) -> Self {
        Self { pool, claim: Claim::Vacant, last_handle: None, last_use: 0, served: 0 }
    }

    #[inline]
    fn take(&mut self) -> Option<Parting> {
        match mem::replace(&mut self.claim, Claim::Vacant) {
            Claim::Held(loan) => Some((loan, self.last_handle)),
            Claim::Vacant | Claim::Asking(_) => None,
        }
    }
}

pub(super) struct Holdings {
    /// Most scopes use one pool. Entries are never reordered, so an index can stand for a pool.
    first: Entry,
    #[expect(clippy::box_collection, reason = "a scope is moved twice in each poll")]
    others: Option<Box<Vec<Entry>>>,
    pub(super) uses: u64,
    pub(super) origin: Origin,
    /// The task of the owner, not of a guest.
    pub(super) task: Option<task::Id>,
    pub(super) is_ended: bool,
    pub(super) deferred: Deferred,
}

impl Holdings {
    #[inline]
    pub(super) fn new(task: Option<task::Id>) -> Self {
        Self {
            first: Entry::new(NO_POOL),
            others: None,
            uses: 0,
            origin: Origin::new_scope(),
            task,
            is_ended: false,
            deferred: Deferred::default(),
        }
    }

    #[inline]
    fn entries(&self) -> impl Iterator<Item = &Entry> {
        let others = self.others.as_deref().map_or(&[][..], Vec::as_slice);
        std::iter::once(&self.first).chain(others)
    }

    pub(super) fn index_of(&self, pool: u64) -> Option<usize> {
        self.entries().position(|entry| entry.pool == pool)
    }

    #[inline]
    pub(super) fn entry(&mut self, pool: u64) -> &mut Entry {
        if self.first.pool != pool && self.first.pool != NO_POOL {
            return self.other_entry(pool);
        }
        self.first.pool = pool;
        &mut self.first
    }

    #[cold]
    fn other_entry(&mut self, pool: u64) -> &mut Entry {
        let others = self.others.get_or_insert_default();
        let index = others.iter().position(|entry| entry.pool == pool).unwrap_or_else(|| {
            others.push(Entry::new(pool));
            others.len() - 1
        });
        &mut others[index]
    }

    /// The entry, marked as used by whichever nested scope is being polled.
    #[inline]
    pub(super) fn touch(&mut self, pool: u64) -> &mut Entry {
        self.uses += 1;
        let uses = self.uses;
        let entry = self.entry(pool);
        entry.last_use = uses;
        entry
    }

    /// Updates a nested scope's set of connections that others have used, a bit for each entry.
    #[inline]
    pub(super) fn bar_used_since(&self, uses: u64, barred: &mut u64) {
        for (index, entry) in self.entries().enumerate() {
            if matches!(entry.claim, Claim::Vacant) {
                *barred &= !bit(index);
            } else if entry.last_use > uses {
                *barred |= bit(index);
            }
        }
    }

    pub(super) fn loans(&self) -> Vec<Arc<dyn AnyLoan>> {
        let held = self.entries().filter_map(|entry| match &entry.claim {
            Claim::Held(loan) => Some(loan.clone()),
            _ => None,
        });
        held.collect()
    }

    /// Ends the scope. Each call takes out one more loan, for the caller to end.
    pub(super) fn drain(&mut self) -> Option<Parting> {
        self.is_ended = true;
        let others = self.others.iter_mut().flat_map(|others| others.iter_mut().rev());
        others.chain([&mut self.first]).find_map(Entry::take)
    }

    /// Takes out any loan, if that leaves nothing to drop.
    #[inline]
    pub(super) fn take_all(&mut self) -> Option<Option<Parting>> {
        self.others.is_none().then(|| self.first.take())
    }
}

/// Entries from the 64th on share a bit, which at worst keeps a connection until the scope ends.
#[inline]
pub(super) fn bit(index: usize) -> u64 {
    1 << index.min(63)
}
