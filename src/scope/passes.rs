//! Keeping one scope that fans out from starving all others.
//!
//! A second checkout goes ahead only with a pass, of which a scope has two for each pool. One is enough to
//! rule out a deadlock, and the other serves a third checkout. The rest queue as first checkouts do, until a
//! pass comes back.

use crate::contract::BoxFuture;
use crate::server::Origin;
use std::sync::{Arc, LazyLock, Weak};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

const PASSES: usize = 2;

/// A scope, and a pool's id.
type Key = (Origin, u64);

/// Not in the scope itself, since an isolated one knows only the name of that around it.
static IN_USE: LazyLock<scc::HashMap<Key, Weak<Passes>>> = LazyLock::new(scc::HashMap::new);

struct Passes {
    key: Key,
    free: Arc<Semaphore>,
}

impl Drop for Passes {
    fn drop(&mut self) {
        IN_USE.remove_if_sync(&self.key, |passes| passes.strong_count() == 0);
    }
}

/// It is kept until its checkout ends.
pub(super) struct Pass {
    _permit: Option<OwnedSemaphorePermit>,
    _of: Arc<Passes>,
}

pub(super) fn ask(key: Key) -> BoxFuture<'static, Pass> {
    let mut entry = IN_USE.entry_sync(key).or_default();
    let passes = entry
        .upgrade()
        .unwrap_or_else(|| Arc::new(Passes { key, free: Arc::new(Semaphore::new(PASSES)) }));
    *entry.get_mut() = Arc::downgrade(&passes);
    drop(entry);
    // A task that has used up its budget must not be taken for one that has no pass.
    Box::pin(tokio::task::coop::unconstrained(async move {
        Pass { _permit: passes.free.clone().acquire_owned().await.ok(), _of: passes }
    }))
}
