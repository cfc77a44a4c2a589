//! A value that is polled and dropped in a scope, whichever trait polls it.

use crate::Scope;
use pin_project::{pin_project, pinned_drop};
use std::borrow::BorrowMut;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

/// Unlike [`Scoped`](crate::Scoped), it can borrow its scope, or pass it on at the end.
#[pin_project(PinnedDrop)]
pub(super) struct InScope<T, S: BorrowMut<Scope> = Scope> {
    #[pin]
    inner: Option<T>,
    scope: Option<S>,
}

impl<T, S: BorrowMut<Scope>> InScope<T, S> {
    /// With `None` for a scope, `inner` runs as it would have anyway.
    pub(super) fn new(scope: Option<S>, inner: T) -> Self {
        Self { inner: Some(inner), scope }
    }

    /// `None` once it is finished.
    #[cfg(any(feature = "actix-web", feature = "tower"))]
    pub(super) fn get(&self) -> Option<&T> {
        self.inner.as_ref()
    }

    /// Before its first poll.
    #[cfg(feature = "actix")]
    pub(super) fn set_scope(self: Pin<&mut Self>, scope: Option<S>) {
        *self.project().scope = scope;
    }

    /// Runs `f` in the scope. `None` once it is finished.
    pub(super) fn enter<R>(self: Pin<&mut Self>, f: impl FnOnce(Pin<&mut T>) -> R) -> Option<R> {
        let this = self.project();
        let inner = this.inner.as_pin_mut()?;
        Some(match this.scope {
            Some(scope) => S::borrow_mut(scope).enter(|| f(inner)),
            None => f(inner),
        })
    }

    /// Drops the value first, so that the handles in it are not reported as leaks.
    pub(super) fn finish(self: Pin<&mut Self>) -> Option<S> {
        let mut this = self.project();
        match this.scope {
            Some(scope) => S::borrow_mut(scope).enter(|| this.inner.set(None)),
            None => this.inner.set(None),
        }
        this.scope.take()
    }

    /// Polls a kind of future, and finishes it when it is ready. After that it stays pending.
    pub(super) fn poll_to_end<R>(
        mut self: Pin<&mut Self>,
        poll: impl FnOnce(Pin<&mut T>) -> Poll<R>,
    ) -> Poll<(R, Option<S>)> {
        let output = ready!(self.as_mut().enter(poll).unwrap_or(Poll::Pending));
        Poll::Ready((output, self.finish()))
    }
}

impl<F: Future, S: BorrowMut<Scope>> Future for InScope<F, S> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        self.poll_to_end(|future| future.poll(cx)).map(|(output, _scope)| output)
    }
}

#[pinned_drop]
impl<T, S: BorrowMut<Scope>> PinnedDrop for InScope<T, S> {
    fn drop(self: Pin<&mut Self>) {
        self.finish();
    }
}
