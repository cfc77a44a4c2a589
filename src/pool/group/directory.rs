//! Finding a group's pool by its key.

use crate::pool::Shared;
use crate::scope::held;
use crate::{Driver, Error};
use parking_lot::Mutex;
use scopeguard::guard;
use std::hash::Hash;
use std::sync::{Arc, Weak};

/// A key's pools, oldest first. All but the last have been closed.
///
/// It is held while one is made, so that it is made once and no other key waits for that.
type Entry<D> = Arc<Mutex<Vec<Weak<Shared<D>>>>>;

/// Dropping it takes a pool's key out of the directory.
pub(crate) type Listing = Box<dyn Send + Sync>;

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
        make: impl FnOnce(Listing, Option<u64>) -> Result<Arc<Shared<D>>, Error>,
    ) -> Result<Arc<Shared<D>>, Error> {
        // If no pool comes of it, even through a panic, the key must not stay.
        let tidy = guard((), |()| remove_if_unused(&self.0, key));
        let entry = self.0.read_sync(key, |_, entry| entry.clone());
        let entry = entry.unwrap_or_else(|| self.0.entry_sync(key.clone()).or_default().clone());
        let mut listed = entry.lock();
        let serves = |pool: &Arc<Shared<D>>| {
            let is_open = pool.lock().closed.is_none();
            is_open || held::has_connection(pool)
        };
        let pool = match listed.iter().filter_map(Weak::upgrade).find(serves) {
            Some(pool) => pool,
            None => {
                let family = listed.iter().find_map(Weak::upgrade).map(|closed| closed.family);
                let pool = make(self.listing(key.clone()), family)?;
                listed.retain(|closed| closed.strong_count() > 0);
                listed.push(Arc::downgrade(&pool));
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
                self.0.upgrade().inspect(|map| remove_if_unused(map, &self.1));
            }
        }

        Box::new(Listed(Arc::downgrade(&self.0), key))
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn pools(&self) -> Vec<Arc<Shared<D>>> {
        let mut entries = Vec::new();
        self.0.iter_sync(|key, entry| {
            entries.push((key.clone(), entry.clone()));
            true
        });
        let pools = |(key, entry): (K, Entry<D>)| {
            let pools = Vec::from_iter(entry.lock().iter().filter_map(Weak::upgrade));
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
        Arc::get_mut(entry)
            .is_some_and(|entry| entry.get_mut().iter().all(|it| it.strong_count() == 0))
    });
}
