//! A future or a stream together with its scope.

use super::{Role, Scope, Visit, context, held};
use crate::base::Site;
use futures::Stream;
use futures::future::FusedFuture;
use futures::stream::FusedStream;
use pin_project::{pin_project, pinned_drop};
use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

/// Runs a future or a [`Stream`] in a scope, whose calls share one connection of each pool.
///
/// The scope checks out on first use, and gives back when `inner` finishes, panics or is dropped.
/// Inside another scope it joins that one. A task spawned from it inherits nothing: see
/// [`lend`](crate::lend).
#[track_caller]
#[inline]
pub fn scope<T>(inner: T) -> Scoped<T> {
    Scoped {
        inner: Some(inner),
        scope: Scope { context: None },
        unopened: Some(Site::caller()),
        has_answered: false,
    }
}

/// Like [`scope`], but with connections of its own even inside another scope or a transaction.
///
/// The caller's connection stays checked out meanwhile. So its checkout of that pool is a second one: it
/// goes ahead of first ones, and the pool keeps room for such from then on.
#[track_caller]
pub fn isolated<T>(inner: T) -> Scoped<T> {
    Scope::isolated().run(inner)
}

/// Like [`scope`], but it holds a connection only while something needs that very connection.
///
/// | In it | Connection |
/// |---|---|
/// | A plain statement | A checkout for it alone, so `join!` branches run side by side |
/// | A transaction | One for the transaction |
/// | A live [`Conn`](crate::Conn), or a nested ordinary scope that has used the pool | Pinned for that long, and shared by whatever starts meanwhile |
/// | A statement that leaves state, `lock()` or `run` | Pinned until the scope ends |
/// | An [`OwnedGuard`](crate::OwnedGuard) | Pinned while it lives, and longer unless the driver knows that it has left no state |
/// | A statement that reads what an earlier one left, such as `lastval()` | Refused unless one is pinned |
///
/// A transaction that leaves state while another connection is pinned rolls back, and runs again on the pinned one.
/// One that runs only once fails with `Conflict`. Put such branches in a [`scope`], where they share one from the start.
///
/// Inside another scope it joins that one, and behaves as that does.
#[track_caller]
pub fn elastic<T>(inner: T) -> Scoped<T> {
    Scope::new().elastic().run(inner)
}

/// A future or a stream that runs in a scope.
///
/// Dropping it drops the inner value, with the scope still current, and then ends the scope.
#[pin_project(PinnedDrop)]
#[must_use = "a scope does nothing unless it is polled"]
pub struct Scoped<T> {
    #[pin]
    pub(super) inner: Option<T>,
    pub(super) scope: Scope,
    /// The line of a [`scope`] that has yet to get its context. With no call in making it, the compiler
    /// need not copy `inner`.
    pub(super) unopened: Option<Site>,
    /// It is a stream that has given an item, so one who drops it may simply have had enough.
    pub(super) has_answered: bool,
}

impl<T> Scoped<T> {
    #[cold]
    fn cancel(self: Pin<&mut Self>) {
        let mut this = self.project();
        open(this.scope, this.unopened);
        this.scope.enter(|| {
            if !*this.has_answered {
                held::note_giving_up();
            }
            this.inner.set(None);
        });
    }

    /// Polls the inner value. Once it `is_over`, it is dropped and the scope ends.
    #[inline]
    fn poll_with<R>(
        self: Pin<&mut Self>,
        poll: impl FnOnce(Pin<&mut T>) -> Poll<R>,
        is_over: impl FnOnce(&R) -> bool,
    ) -> Poll<Option<R>> {
        let mut this = self.project();
        let Some(inner) = this.inner.as_mut().as_pin_mut() else { return Poll::Ready(None) };
        open(this.scope, this.unopened);
        let visit = Visit::new(&mut this.scope.context);
        let output = ready!(poll(inner));
        if is_over(&output) {
            this.inner.set(None);
            drop(visit);
            if let Some(context) = this.scope.context.take() {
                context.end();
            }
        } else {
            *this.has_answered = true;
        }
        Poll::Ready(Some(output))
    }
}

#[inline]
fn open(scope: &mut Scope, unopened: &mut Option<Site>) {
    if let Some(site) = unopened.take() {
        scope.context = Some(context::Context::new(Role::Joining, site));
    }
}

impl<F: Future> Future for Scoped<F> {
    type Output = F::Output;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        ready!(self.poll_with(|future| future.poll(cx), |_| true))
            .map_or(Poll::Pending, Poll::Ready)
    }
}

impl<F: Future> FusedFuture for Scoped<F> {
    fn is_terminated(&self) -> bool {
        self.inner.is_none()
    }
}

impl<S: Stream> Stream for Scoped<S> {
    type Item = S::Item;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<S::Item>> {
        self.poll_with(|stream| stream.poll_next(cx), Option::is_none).map(Option::flatten)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.inner.as_ref().map_or((0, Some(0)), Stream::size_hint)
    }
}

impl<S: Stream> FusedStream for Scoped<S> {
    fn is_terminated(&self) -> bool {
        self.inner.is_none()
    }
}

#[pinned_drop]
impl<T> PinnedDrop for Scoped<T> {
    #[inline]
    fn drop(self: Pin<&mut Self>) {
        if self.inner.is_some() {
            self.cancel();
        }
    }
}

impl<T> fmt::Debug for Scoped<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scoped").field("scope", &self.scope).finish_non_exhaustive()
    }
}
