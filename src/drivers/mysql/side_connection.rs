//! The one connection beyond `max_size`, from which a driver stops statements on the others.

use parking_lot::Mutex;
use std::sync::{Arc, Weak};
use tokio::sync::{Mutex as AsyncMutex, OwnedMutexGuard};

/// It exists only while somebody uses it or waits for it.
pub(super) struct SideConnection<C>(Mutex<Weak<AsyncMutex<Option<C>>>>);

/// The sole right to have a side connection open.
pub(super) struct SideTurn<C>(OwnedMutexGuard<Option<C>>);

impl<C> Default for SideConnection<C> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<C> SideConnection<C> {
    pub(super) async fn turn(&self) -> SideTurn<C> {
        let place = {
            let mut current = self.0.lock();
            let place = current.upgrade().unwrap_or_default();
            *current = Arc::downgrade(&place);
            place
        };
        SideTurn(place.lock_owned().await)
    }
}

impl<C> SideTurn<C> {
    /// What the turn before left open.
    pub(super) fn inherit(&mut self) -> Option<C> {
        self.0.take()
    }

    /// Leaves the connection to the next turn. If nobody waits, it comes back to be closed.
    pub(super) fn pass_on(&mut self, connection: C) -> Option<C> {
        if Arc::strong_count(OwnedMutexGuard::mutex(&self.0)) == 1 {
            return Some(connection);
        }
        self.0.replace(connection)
    }
}
