//! Marking work, as urgent or as reads.

use super::layers::{Declarations, Declared, Layer};
use futures::Stream;
use futures::future::FusedFuture;
use futures::stream::FusedStream;
use pin_project::pin_project;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

/// Runs a future or a [`Stream`] whose checkouts, of any pool, go ahead of ordinary waiters and may
/// use the pool's [`reserve`](crate::Builder::reserve). Urgent checkouts keep their own order.
///
/// It opens no scope. A spawned task inherits nothing, unless it is given [`lend`](crate::lend).
/// Cancelling it only cancels `inner`.
pub fn urgent<T>(inner: T) -> Marked<T> {
    Marked::new(Arc::new([Declared::urgent()]), inner)
}

/// A future or a stream whose uses of a pool are marked, as by [`urgent`] or
/// [`with_position`](crate::Pool::with_position).
#[pin_project]
#[must_use = "it does nothing unless it is polled"]
pub struct Marked<T> {
    #[pin]
    inner: T,
    pub(super) layer: Layer,
}

impl<T> Marked<T> {
    pub(crate) fn new(declarations: Declarations, inner: T) -> Self {
        Self { inner, layer: Layer::new(declarations) }
    }
}

impl<F: Future> Future for Marked<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let this = self.project();
        this.layer.around(|| this.inner.poll(cx))
    }
}

impl<F: FusedFuture> FusedFuture for Marked<F> {
    fn is_terminated(&self) -> bool {
        self.inner.is_terminated()
    }
}

impl<S: Stream> Stream for Marked<S> {
    type Item = S::Item;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<S::Item>> {
        let this = self.project();
        this.layer.around(|| this.inner.poll_next(cx))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.inner.size_hint()
    }
}

impl<S: FusedStream> FusedStream for Marked<S> {
    fn is_terminated(&self) -> bool {
        self.inner.is_terminated()
    }
}

impl<T> fmt::Debug for Marked<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Marked").finish_non_exhaustive()
    }
}
