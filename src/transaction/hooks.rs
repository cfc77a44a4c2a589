//! Work that waits for a transaction's outcome.

use super::outside_transaction;
use crate::api::Pool;
use crate::base::{Error, ErrorKind, Site};
use crate::contract::{BoxFuture, Driver, Transactional};
use crate::scope::{Marked, ambient, layers};
use crate::server::{Frame, Hooks, ServerPool};
use futures::FutureExt;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::task::Poll;

pub(super) type Hook = BoxFuture<'static, ()>;

impl<D: Transactional> Pool<D> {
    /// Runs `hook` once the outermost transaction has committed, before that returns.
    ///
    /// Hooks run in the order in which they were added, outside the transaction and in the declared
    /// session that they were added in. One that was added in a savepoint or an attempt that is
    /// rolled back is dropped. If the caller is cancelled during the COMMIT or while they run, they
    /// finish in the background. The pool then waits up to a minute for the COMMIT's answer, and with
    /// `exactly_once` asks the ledger if need be. An outcome that stays unknown is logged.
    ///
    /// # Errors
    ///
    /// [`Misuse`](crate::ErrorKind::Misuse) outside a transaction.
    #[track_caller]
    pub fn after_commit(
        &self,
        hook: impl Future<Output = ()> + Send + 'static,
    ) -> Result<(), Error> {
        self.add_hook(Box::pin(hook), |hooks| &mut hooks.after_commit)
    }

    /// Runs `hook` when the work of the current transaction or savepoint is undone: by its own
    /// rollback, by that of one around it, or before a retry. Use it to clean up an effect outside
    /// the database, in code that cannot know whether its caller has a transaction open.
    ///
    /// These hooks run newest first. A savepoint's run inside the transaction around it, before the nested call returns. After a
    /// cancellation or a panic they run in the background once the rollback is over, outside any
    /// transaction. None runs if the outcome is unknown, but after a cancellation there is no check for
    /// a COMMIT under `run` or `lock()`.
    ///
    /// # Errors
    ///
    /// [`Misuse`](crate::ErrorKind::Misuse) outside a transaction.
    #[track_caller]
    pub fn after_undo(&self, hook: impl Future<Output = ()> + Send + 'static) -> Result<(), Error> {
        self.add_hook(Box::pin(hook), |hooks| &mut hooks.after_undo)
    }

    #[track_caller]
    fn add_hook(&self, hook: Hook, list: fn(&mut Hooks) -> &mut Vec<Hook>) -> Result<(), Error> {
        let frame = ambient::frame(self.primary().family);
        let Some(frame) = frame else { return Err(outside_transaction(Site::caller())) };
        // It runs after any `with_session` in the body has ended, and perhaps in another task.
        let hook = Box::pin(Marked::new(layers::for_hook(), hook));
        let mut open = frame.open.lock();
        let (_, hooks) = open.as_mut().ok_or_else(|| frame.ended())?;
        list(hooks).push(hook);
        Ok(())
    }
}

impl Hooks {
    pub(super) fn is_empty(&self) -> bool {
        self.after_commit.is_empty() && self.after_undo.is_empty()
    }

    /// Takes out those that undo the frame's work, in the order in which they run.
    pub(super) fn undoing(&mut self) -> Vec<Hook> {
        self.after_undo.drain(..).rev().collect()
    }
}

/// The hooks of a savepoint that is being released. Dropping it counts as a rollback.
pub(super) struct Bequest<D: Driver> {
    pub(super) hooks: Hooks,
    pub(super) undo: Option<Due<D>>,
    pub(super) outer: Arc<Frame>,
}

impl<D: Driver> Bequest<D> {
    /// Lets the hooks share the fate of the frame around them. Returns those that are due instead,
    /// because the release has failed or that frame has been rolled back meanwhile.
    pub(super) fn settle(mut self, released: &Result<(), Error>) -> Option<Due<D>> {
        match released {
            Ok(()) => {}
            Err(error) if error.kind() != ErrorKind::OutcomeUnknown => return self.undo,
            Err(_) => return self.undo.map(Due::put_off).and(None),
        }
        let mut open = self.outer.open.lock();
        let Some((_, outer)) = &mut *open else { return self.undo };
        outer.after_commit.append(&mut self.hooks.after_commit);
        outer.after_undo.extend(self.undo.iter_mut().flat_map(|due| due.hooks.drain(..).rev()));
        None
    }
}

/// Hooks whose time has come. Dropping this runs the rest of them in the background.
pub(super) struct Due<D: Driver> {
    pub(super) hooks: VecDeque<Hook>,
    pub(super) pool: Arc<ServerPool<D>>,
}

impl<D: Driver> Due<D> {
    /// Gives hooks that undo work back unrun, in the order in which they were added.
    pub(super) fn put_off(mut self) -> Vec<Hook> {
        self.hooks.drain(..).rev().collect()
    }

    /// Runs them in order.
    pub(super) async fn run(&mut self) {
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
}

impl<D: Driver> Drop for Due<D> {
    fn drop(&mut self) {
        let hooks = std::mem::take(&mut self.hooks);
        if !hooks.is_empty() {
            self.pool.executor.spawn(async move {
                for hook in hooks {
                    // One that panics must not take the rest with it.
                    drop(AssertUnwindSafe(hook).catch_unwind().await);
                }
            });
        }
    }
}
