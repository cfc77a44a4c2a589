//! The pools of a primary and of its replicas, as one.

use super::{ReplicaDrivers, Replicas, Route};
use crate::base::{Error, Snapshot, Status};
use crate::contract::{Driver, Position};
use crate::scope::Written;
use crate::server::{Duty, Listing, Sandbox, ServerPool, Setup};
use std::sync::{Arc, Weak};

/// The servers of one `Pool`. Most have only the one.
pub(crate) struct Servers<D: Driver> {
    pub(crate) primary: Arc<ServerPool<D>>,
    /// The primary's pool keeps them alive too, as its observer.
    pub(super) replicas: Option<Arc<Replicas<D>>>,
}

/// Keeps nothing alive.
pub(crate) struct WeakServers<D: Driver> {
    primary: Weak<ServerPool<D>>,
    replicas: Weak<Replicas<D>>,
}

impl<D: Driver> Servers<D> {
    /// A sandboxed pool leaves its replicas out, since they could not see its data.
    pub(crate) fn new(
        setup: Setup<D>,
        replicas: Option<ReplicaDrivers<D>>,
        sandbox: Option<Sandbox<D>>,
        listing: Option<Listing>,
    ) -> Self {
        let replicas = replicas.filter(|_| sandbox.is_none()).map(|it| Replicas::new(&setup, it));
        let duty = if replicas.is_some() { Duty::Writes } else { Duty::Everything };
        let observer = replicas.clone().map(|it| it as _);
        Self { primary: ServerPool::new(setup, duty, observer, sandbox, listing), replicas }
    }

    pub(crate) fn only(primary: Arc<ServerPool<D>>) -> Self {
        Self { primary, replicas: None }
    }

    pub(crate) fn downgrade(&self) -> WeakServers<D> {
        let replicas = self.replicas.as_ref().map_or_else(Weak::new, Arc::downgrade);
        WeakServers { primary: Arc::downgrade(&self.primary), replicas }
    }

    pub(crate) fn has_replicas(&self) -> bool {
        self.replicas.is_some()
    }

    /// The pools that serve users: the primary's, and then the replicas'.
    pub(crate) fn each(&self) -> Vec<&Arc<ServerPool<D>>> {
        let replicas = self.replicas.iter().flat_map(|it| &it.all).map(|replica| &replica.pool);
        [&self.primary].into_iter().chain(replicas).collect()
    }

    /// The same, with the probes' pools.
    pub(crate) fn each_with_probes(&self) -> Vec<&Arc<ServerPool<D>>> {
        let mut pools = self.each();
        pools.extend(self.replicas.iter().flat_map(|replicas| replicas.probes()));
        pools
    }

    pub(crate) fn close(&self, is_abandoned: bool) {
        for pool in self.each_with_probes() {
            pool.close(is_abandoned);
        }
    }

    pub(crate) async fn warm_up(&self) -> Result<(), Error> {
        self.primary.warm_up().await?;
        let Some(replicas) = &self.replicas else { return Ok(()) };
        replicas.keep_watching(&self.primary);
        replicas.warm_up(&self.primary).await
    }

    pub(crate) fn replica_status(&self) -> Vec<Status> {
        let Some(replicas) = &self.replicas else { return Vec::new() };
        (0..replicas.all.len()).map(|index| replicas.status(index)).collect()
    }

    pub(crate) fn snapshot(&self) -> Snapshot {
        let mut snapshot = self.primary.snapshot();
        if let Some(replicas) = &self.replicas {
            for (index, replica) in replicas.all.iter().enumerate() {
                let own = replica.pool.snapshot();
                let status = replicas.with_state(index, own.status);
                snapshot.replicas.push(Snapshot { status, ..own });
            }
        }
        snapshot
    }

    /// What a handle that the caller takes now must remember, if there are replicas. One that
    /// `may_leave_scope` remembers that too.
    #[inline]
    pub(crate) fn route(&self, may_leave_scope: bool) -> Option<Arc<Route<D>>> {
        let replicas = self.replicas.clone()?;
        let owner = may_leave_scope.then(|| self.written()).flatten();
        Some(Route::new(self.primary.clone(), replicas, owner))
    }

    /// The current scope has got a connection, which its reads that still wait should use.
    #[inline]
    pub(crate) fn note_checkout(&self) {
        if self.replicas.as_ref().is_some_and(|it| it.news.is_awaited())
            && let Some(scope) = self.written()
        {
            scope.on_checkout.notify_waiters();
        }
    }

    /// The current scope's record of its writes, if there are replicas.
    fn written(&self) -> Option<Arc<Written>> {
        self.replicas.as_ref()?.callers.of_scope(&self.primary)
    }

    /// Says that the current scope exists for one transaction, and so counts as none.
    pub(crate) fn mark_scope_as_lone(&self) {
        if let Some(written) = self.written() {
            written.mark_lone();
        }
    }

    /// A position that covers the current scope's writes, or `Some(None)` if it has made none. `None`
    /// if only the primary can tell.
    pub(crate) fn known_position(&self) -> Option<Option<Position>> {
        match self.written()?.needed_sample() {
            0 => Some(None),
            sample => self.replicas.as_ref()?.tracker.lock().position_after(sample).map(Some),
        }
    }
}

impl<D: Driver> Clone for Servers<D> {
    #[inline]
    fn clone(&self) -> Self {
        Self { primary: self.primary.clone(), replicas: self.replicas.clone() }
    }
}

impl<D: Driver> WeakServers<D> {
    pub(crate) fn upgrade(&self) -> Option<Servers<D>> {
        Some(Servers { primary: self.primary.upgrade()?, replicas: self.replicas.upgrade() })
    }

    pub(crate) fn is_alive(&self) -> bool {
        self.primary.strong_count() > 0
    }
}
