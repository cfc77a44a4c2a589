//! What an operator does to a pool: resizing, pausing, retiring and closing.

use super::{ServerPool, State};
use crate::contract::Driver;
use std::sync::Arc;

impl<D: Driver> ServerPool<D> {
    pub(crate) fn resize(self: &Arc<Self>, max_size: usize) {
        self.update(|state| state.resize(max_size));
    }

    pub(crate) fn retire_all(self: &Arc<Self>) {
        self.update(State::retire_all);
    }

    pub(crate) fn set_paused(self: &Arc<Self>, is_paused: bool) {
        self.update(|state| state.set_paused(is_paused));
    }

    /// It `is_abandoned` if nobody is left to wait for its connections to close.
    pub(crate) fn close(self: &Arc<Self>, is_abandoned: bool) {
        self.update(|state| {
            state.is_abandoned |= is_abandoned;
            state.close();
        });
        self.on_close.notify_waiters();
    }

    /// Resolves once the pool has been closed.
    pub(crate) async fn closed(&self) {
        let closed = self.on_close.notified();
        if self.state.lock().closed.is_none() {
            closed.await;
        }
    }

    /// Resolves once the last connection has closed.
    pub(crate) async fn emptied(self: &Arc<Self>) {
        self.until(|state| (state.slots.total() == 0).then_some(())).await;
    }

    pub(crate) async fn emptied_or_resumed(self: &Arc<Self>) {
        self.until(|state| (!state.is_paused || state.slots.total() == 0).then_some(())).await;
    }
}
