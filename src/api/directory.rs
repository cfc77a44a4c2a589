//! Finding a group's pool by its key.
//!
//! Its references are weak, so a pool is forgotten by being dropped. A declared session keeps its pool
//! alive, since the next pool of that key would not have it. One that replaces a closed pool takes
//! over its sessions and transactions.

use crate::base::Error;
use crate::contract::Driver;
use crate::route::{Servers, WeakServers};
use crate::scope::held;
use crate::server::Listing;
use parking_lot::Mutex;
use scopeguard::guard;
use std::hash::Hash;
use std::sync::{Arc, Weak};

/// A key's pools, oldest first. All but the last have been closed.
///
/// It is held while one is made, so that it is made once and no other key waits for that.
type Entry<D> = Arc<Mutex<Vec<WeakServers<D>>>>;

/// It keeps no pool alive. Every request reads it, hence a concurrent map.
pub(super) struct Directory<K, D: Driver>(Arc<scc::HashMap<K, Entry<D>>>);

impl<K: Hash + Eq + Clone + Send + Sync + 'static, D: Driver> Directory<K, D> {
    pub(super) fn new() -> Self {
        Self(Arc::new(scc::HashMap::new()))
    }

    pub(super) fn share(&self) -> Self {
        Self(self.0.clone())
    }

    /// The pool of a key. One that is gone is replaced, and so is one that has been closed, except
    /// for a scope that has its connection. `make` gets the family of any closed one.
    pub(super) fn get(
        &self,
        key: &K,
        make: impl FnOnce(Listing, Option<u64>) -> Result<Servers<D>, Error>,
    ) -> Result<Servers<D>, Error> {
        // If no pool comes of it, even through a panic, the key must not stay.
        let tidy = guard((), |()| remove_if_unused(&self.0, key));
        let entry = self.0.read_sync(key, |_, entry| entry.clone());
        let entry = entry.unwrap_or_else(|| self.0.entry_sync(key.clone()).or_default().clone());
        let mut listed = entry.lock();
        let serves = |pool: &Servers<D>| {
            !pool.primary.is_shut() || pool.each().into_iter().any(|it| held::has_connection(it))
        };
        let pool = match listed.iter().filter_map(WeakServers::upgrade).find(serves) {
            Some(pool) => pool,
            None => {
                let family = listed
                    .iter()
                    .find_map(WeakServers::upgrade)
                    .map(|closed| closed.primary.family);
                let pool = make(self.listing(key.clone()), family)?;
                listed.retain(WeakServers::is_alive);
                listed.push(pool.downgrade());
                pool
            }
        };
        scopeguard::ScopeGuard::into_inner(tidy);
        Ok(pool)
    }

    fn listing(&self, key: K) -> Listing {
        struct Listed<K: Hash + Eq, D: Driver>(Weak<scc::HashMap<K, Entry<D>>>, K);

        impl<K: Hash + Eq, D: Driver> Drop for Listed<K, D> {
            fn drop(&mut self) {
                if let Some(map) = self.0.upgrade() {
                    remove_if_unused(&map, &self.1);
                }
            }
        }

        Box::new(Listed(Arc::downgrade(&self.0), key))
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn pools(&self) -> Vec<Servers<D>> {
        let mut entries = Vec::new();
        self.0.iter_sync(|key, entry| {
            entries.push((key.clone(), entry.clone()));
            true
        });
        let pools = |(key, entry): (K, Entry<D>)| {
            let pools = Vec::from_iter(entry.lock().iter().filter_map(WeakServers::upgrade));
            drop(entry);
            remove_if_unused(&self.0, &key);
            pools
        };
        entries.into_iter().flat_map(pools).collect()
    }
}

/// Anyone else who has the entry either puts a pool in it, or comes here afterwards.
fn remove_if_unused<K: Hash + Eq, D: Driver>(map: &scc::HashMap<K, Entry<D>>, key: &K) {
    map.remove_if_sync(key, |entry| {
        Arc::get_mut(entry).is_some_and(|entry| !entry.get_mut().iter().any(WeakServers::is_alive))
    });
}
