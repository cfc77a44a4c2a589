//! What one scope has of each pool.

use super::budget::Deferred;
use crate::handoff::first_use::Claim;
use crate::lease::AnyLoan;
use crate::report::Site;
use crate::runtime::who::Origin;
use smallvec::SmallVec;
use std::sync::Arc;
use tokio::task;

pub(super) struct Entry {
    pool: u64,
    pub(super) claim: Claim<Arc<dyn AnyLoan>>,
    pub(super) last_handle: Option<Site>,
    /// The value of `Holdings::uses` when this pool was last asked for.
    last_use: u64,
    /// How many of the branches that shared the latest wait have gone on.
    pub(super) served: u32,
}

pub(super) struct Holdings {
    /// Never reordered, so that an index can stand for a pool.
    entries: SmallVec<[Entry; 1]>,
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
            entries: SmallVec::new_const(),
            uses: 0,
            origin: Origin::new_scope(),
            task,
            is_ended: false,
            deferred: Deferred::default(),
        }
    }

    #[inline]
    pub(super) fn index_of(&self, pool: u64) -> Option<usize> {
        self.entries.iter().position(|entry| entry.pool == pool)
    }

    #[inline]
    pub(super) fn entry(&mut self, pool: u64) -> &mut Entry {
        let index = self.index_of(pool).unwrap_or_else(|| {
            self.entries.push(Entry {
                pool,
                claim: Claim::Vacant,
                last_handle: None,
                last_use: 0,
                served: 0,
            });
            self.entries.len() - 1
        });
        &mut self.entries[index]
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
        for (index, entry) in self.entries.iter().enumerate() {
            if matches!(entry.claim, Claim::Vacant) {
                *barred &= !bit(index);
            } else if entry.last_use > uses {
                *barred |= bit(index);
            }
        }
    }

    pub(super) fn loans(&self) -> Vec<Arc<dyn AnyLoan>> {
        let held = self.entries.iter().filter_map(|entry| match &entry.claim {
            Claim::Held(loan) => Some(loan.clone()),
            _ => None,
        });
        held.collect()
    }

    /// Ends the scope. Each call takes out one more loan, for the caller to end.
    #[inline]
    pub(super) fn drain(&mut self) -> Option<(Arc<dyn AnyLoan>, Option<Site>)> {
        self.is_ended = true;
        loop {
            let entry = self.entries.pop()?;
            if let Claim::Held(loan) = entry.claim {
                return Some((loan, entry.last_handle));
            }
        }
    }
}

/// Entries from the 64th on share a bit, which at worst keeps a connection until the scope ends.
#[inline]
pub(super) fn bit(index: usize) -> u64 {
    1 << index.min(63)
}
