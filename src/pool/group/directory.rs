//! Finding a group's pool by its key.

use crate::pool::Shared;
use crate::{Driver, Error};
use parking_lot::Mutex;
use scopeguard::guard;
use std::hash::Hash;
use std::sync::{Arc, Weak};

/// Held while a key's pool is made, so that it is made once and no other key waits for that.
type Entry<D> = Arc<Mutex<Weak<Shared<D>>>>;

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

    /// The pool of a key. One that is gone or has been closed is replaced.
    pub(super) fn get(
        &self,
        key: &K,
        make: impl FnOnce(Listing) -> Result<Arc<Shared<D>>, Error>,
    ) -> Result<Arc<Shared<D>>, Error> {
        // If no pool comes of it, even through a panic, the key must not stay.
        let tidy = guard((), |()| remove_if_unused(&self.0, key));
        let entry = self.0.read_sync(key, |_, entry| entry.clone());
        let entry = entry.unwrap_or_else(|| self.0.entry_sync(key.clone()).or_default().clone());
        let mut listed = entry.lock();
        let pool = match listed.upgrade().filter(|pool| pool.lock().closed.is_none()) {
            Some(pool) => pool,
            None => make(self.listing(key.clone()))?,
        };
        *listed = Arc::downgrade(&pool);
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
        let pool = |(key, entry): (K, Entry<D>)| {
            let pool = entry.lock().upgrade();
            drop(entry);
            remove_if_unused(&self.0, &key);
            pool
        };
        entries.into_iter().filter_map(pool).collect()
    }
}

/// Anyone else who has the entry either puts a pool in it, or comes here afterwards.
fn remove_if_unused<K: Hash + Eq, D: Driver>(map: &scc::HashMap<K, Entry<D>>, key: &K) {
    map.remove_if_sync(key, |entry| {
        Arc::get_mut(entry).is_some_and(|entry| entry.get_mut().strong_count() == 0)
    });
}
