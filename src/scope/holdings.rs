//! What one scope has of each pool.

use super::order::Order;
use super::pins::Elastic;
use super::written::Records;
use crate::base::Site;
use crate::server::{AnyHandle, Origin, Remembered};
use std::mem;
use std::sync::{Arc, Weak};
use tokio::task;

/// What a scope has of one pool.
#[derive(Default)]
pub(super) enum Claim {
    #[default]
    Vacant,
    /// A branch is talking to the pool, perhaps on another thread.
    Busy,
    /// The key of a waiter in the pool's queue. Its wait may have ended since.
    Waiting(u32),
    Held(Arc<dyn AnyHandle>),
}

#[derive(Default)]
pub(super) struct Entry {
    /// The pool's id, or zero for none yet.
    pub(super) pool: u64,
    pub(super) claim: Claim,
    /// Where the latest `Conn` was taken.
    pub(super) last_taken: Option<Site>,
    /// The value of `Holdings::uses` when this pool was last asked for.
    pub(super) last_use: u64,
    /// The branches that share the latest wait.
    pub(super) order: Order,
}

impl Entry {
    pub(super) fn handle(&self) -> Option<&Arc<dyn AnyHandle>> {
        match &self.claim {
            Claim::Held(handle) => Some(handle),
            _ => None,
        }
    }

    /// Takes out the handle, for the caller to end.
    #[inline]
    pub(super) fn vacate(&mut self) -> Option<(Arc<dyn AnyHandle>, Option<Site>)> {
        self.pool = 0;
        let last_taken = self.last_taken.take();
        match mem::take(&mut self.claim) {
            Claim::Held(handle) => Some((handle, last_taken)),
            _ => None,
        }
    }
}

#[derive(Default)]
pub(super) struct Holdings {
    /// Most scopes use one pool. Entries are never reordered, so an index can stand for a connection.
    pub(super) first: Entry,
    pub(super) others: Vec<Entry>,
    /// The checkouts that it has beside those, each for as long as a handle to it lives.
    pub(super) seconds: Vec<Weak<dyn AnyHandle>>,
    pub(super) uses: u64,
    pub(super) origin: Origin,
    /// The task of the owner, not of a guest.
    pub(super) task: Option<task::Id>,
    /// Set while it is lent, since a guest may check out long after that task has finished.
    pub(super) remembered: Option<Remembered>,
    pub(super) is_ended: bool,
    pub(super) elastic: Option<Box<Elastic>>,
    /// What it has written to pools whose reads must know that.
    pub(super) written: Option<Records>,
}

impl Holdings {
    pub(super) fn entries(&self) -> impl Iterator<Item = &Entry> {
        std::iter::once(&self.first).chain(&self.others)
    }

    /// The caller must drop them outside the lock.
    pub(super) fn handles(&self) -> Vec<Arc<dyn AnyHandle>> {
        let transactions = self.elastic.iter().flat_map(|elastic| &elastic.transactions);
        let own =
            self.entries().filter_map(Entry::handle).chain(transactions.flat_map(|(_, own)| own));
        own.cloned().chain(self.seconds.iter().filter_map(Weak::upgrade)).collect()
    }

    pub(super) fn add_second(&mut self, handle: &Arc<dyn AnyHandle>) {
        self.seconds.retain(|second| second.strong_count() > 0);
        self.seconds.push(Arc::downgrade(handle));
    }

    /// The handle that the scope has of a pool, and that entry's bit.
    pub(super) fn held(&self, pool: u64) -> Option<(&Arc<dyn AnyHandle>, u64)> {
        let (index, entry) = self.entries().enumerate().find(|(_, entry)| entry.pool == pool)?;
        Some((entry.handle()?, bit(index)))
    }

    #[inline]
    pub(super) fn entry(&mut self, pool: u64) -> &mut Entry {
        if self.first.pool != pool && (self.first.pool != 0 || !self.others.is_empty()) {
            return self.other_entry(pool);
        }
        self.first.pool = pool;
        &mut self.first
    }

    fn other_entry(&mut self, pool: u64) -> &mut Entry {
        let find = |pool| self.entries().position(|entry| entry.pool == pool);
        let entry = match find(pool).or_else(|| find(0)) {
            Some(0) => &mut self.first,
            Some(index) => &mut self.others[index - 1],
            None => self.others.push_mut(Entry::default()),
        };
        entry.pool = pool;
        entry
    }

    /// Updates a nested scope's set of connections that others have used, a bit for each entry.
    pub(super) fn mark_used_since(&self, uses: u64, not_own: &mut u64) {
        for (index, entry) in self.entries().enumerate() {
            if matches!(entry.claim, Claim::Vacant) {
                *not_own &= !bit(index);
            } else if entry.last_use > uses {
                *not_own |= bit(index);
            }
        }
    }

    /// Ends the scope. Each call takes out one more handle, for the caller to end.
    pub(super) fn drain(&mut self) -> Option<(Arc<dyn AnyHandle>, Option<Site>)> {
        self.is_ended = true;
        self.remembered = None;
        if let Some(second) = std::iter::from_fn(|| self.seconds.pop()).find_map(|it| it.upgrade())
        {
            return Some((second, None));
        }
        let mut transactions = self.elastic.iter_mut().flat_map(|it| &mut it.transactions);
        if let Some(handle) = transactions.find_map(|(_, own)| own.take()) {
            return Some((handle, None));
        }
        self.others.iter_mut().rev().chain([&mut self.first]).find_map(Entry::vacate)
    }
}

/// Entries from the 64th on share a bit, which at worst keeps a connection until the scope ends.
#[inline]
fn bit(index: usize) -> u64 {
    1 << index.min(63)
}
