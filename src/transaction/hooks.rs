//! Work that waits for a transaction's outcome.

use super::outside_transaction;
use crate::driver::{BoxFuture, Driver, Transactional};
use crate::error::Error;
use crate::lease::frame::{Frame, Hooks, Kind};
use crate::pool::Pool;
use crate::pool::Shared;
use crate::report::Site;
use crate::scope::{Lent, ambient};
use futures::FutureExt;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, Location};
use std::sync::Arc;
use std::task::Poll;

type Hook = BoxFuture<'static, ()>;

impl<D: Transactional> Pool<D> {
    /// Runs `hook` once the outermost transaction has committed, before that returns.
    ///
    /// Hooks run in the order in which they were added, outside the transaction. One that was added
    /// in a savepoint or an attempt that is rolled back is dropped. If the caller is cancelled while
    /// they run, they finish in the background.
    ///
    /// # Errors
    ///
    /// [`Misuse`](crate::ErrorKind::Misuse) outside a transaction.
    #[track_caller]
    pub fn after_commit(
        &self,
        hook: impl Future<Output = ()> + Send + 'static,
    ) -> Result<(), Error> {
        self.add_hook(Box::pin(hook), Location::caller(), |hooks| &mut hooks.after_commit)
    }

    /// Runs `hook` once the outermost transaction has rolled back for good: after an error, a panic
    /// or a cancellation, but not when the outcome is unknown. Otherwise it is like
    /// [`after_commit`](Self::after_commit).
    #[track_caller]
    pub fn after_rollback(
        &self,
        hook: impl Future<Output = ()> + Send + 'static,
    ) -> Result<(), Error> {
        self.add_hook(Box::pin(hook), Location::caller(), |hooks| &mut hooks.after_rollback)
    }

    fn add_hook(
        &self,
        hook: Hook,
        site: Site,
        list: fn(&mut Hooks) -> &mut Vec<Hook>,
    ) -> Result<(), Error> {
        let frame = ambient::frame(self.shared().id)
            .filter(|frame| frame.kind != Kind::Sandbox)
            .ok_or_else(|| outside_transaction(site))?;
        let mut open = frame.open.lock();
        list(&mut open.as_mut().ok_or_else(|| frame.ended())?.hooks).push(hook);
        Ok(())
    }
}

/// A released savepoint's hooks share the fate of the frame around it.
pub(super) fn pass_on(mut hooks: Hooks, outer: &Frame) {
    if let Some(open) = &mut *outer.open.lock() {
        open.hooks.after_commit.append(&mut hooks.after_commit);
        open.hooks.after_rollback.append(&mut hooks.after_rollback);
    }
}

/// Hooks whose time has come. Dropping this runs the rest of them in the background.
pub(super) struct Due<D: Driver> {
    hooks: VecDeque<Hook>,
    shared: Arc<Shared<D>>,
    /// Keeps them inside a sandbox even then.
    sandbox: Lent,
}

impl<D: Driver> Due<D> {
    pub(super) fn new(shared: &Arc<Shared<D>>, hooks: Vec<Hook>, sandbox: &Lent) -> Option<Self> {
        (!hooks.is_empty()).then(|| Self {
            hooks: hooks.into(),
            shared: shared.clone(),
            sandbox: sandbox.clone(),
        })
    }

    pub(super) async fn run(mut self) {
        poll_fn(|cx| {
            // Each is out of the list while it is polled, so one that panics is not polled again.
            while let Some(mut hook) = self.hooks.pop_front() {
                if hook.as_mut().poll(cx).is_pending() {
                    self.hooks.push_front(hook);
                    return Poll::Pending;
                }
            }
            Poll::Ready(())
        })
        .await;
    }

    pub(super) fn discard(mut self) {
        self.hooks.clear();
    }
}

impl<D: Driver> Drop for Due<D> {
    fn drop(&mut self) {
        let hooks = std::mem::take(&mut self.hooks);
        if !hooks.is_empty() {
            self.shared.executor.spawn(self.sandbox.run(async move {
                for hook in hooks {
                    // One that panics must not take the rest with it.
                    drop(AssertUnwindSafe(hook).catch_unwind().await);
                }
            }));
        }
    }
}
