//! Declaring a session for a pool.

use super::Marked;
use super::layers::{self, Declared};
use crate::pool::Shared;
use crate::report::Site;
use crate::{Driver, Error, Pool, Session};
use futures::Stream;
use futures::future::FusedFuture;
use futures::stream::FusedStream;
use pin_project::pin_project;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

fn current<D: Driver>(pool: &Shared<D>) -> Option<Session> {
    layers::read(pool, |declared| declared.session.clone())?
}

/// The session that a use of the pool at `site` runs in.
pub(crate) fn for_use<D: Driver>(pool: &Shared<D>, site: Site) -> Result<Option<Session>, Error> {
    let session = current(pool);
    if session.is_none() && pool.config.require_session {
        let name = &pool.config.name;
        return Err(Error::misuse(format!(
            "{site} uses pool {name:?} outside any declared session, and require_session is on. \
             Wrap the future in pool.with_session(..), also in a spawned task or a streamed body"
        )));
    }
    Ok(session)
}

impl<D: Driver> Pool<D> {
    /// Runs a future or a [`Stream`] so that its every use of this pool has `session`'s settings,
    /// on whichever connection that runs. Nothing outside it has them.
    ///
    /// Inside another, it adds to that one's settings and overrides them. If a setting cannot be
    /// applied, the statement does not run. A spawned task inherits nothing: hand it
    /// [`session`](Self::session), or [`lend`](crate::lend).
    ///
    /// It holds no connection, so cancelling it only cancels `inner`.
    pub fn with_session<T>(&self, session: Session, inner: T) -> WithSession<T> {
        self.shared().expect_declarations();
        let mut declared = Declared::of(self.shared());
        declared.session = Some(session);
        WithSession(Marked::new(Arc::new([declared]), inner))
    }

    /// The session that the caller is inside, with the settings of every enclosing
    /// [`with_session`](Self::with_session).
    pub fn session(&self) -> Option<Session> {
        current(self.shared())
    }
}

/// A future or a stream that runs in a declared session, from [`Pool::with_session`].
#[pin_project]
#[must_use = "a session does nothing unless it is polled"]
pub struct WithSession<T>(#[pin] Marked<T>);

impl<F: Future> Future for WithSession<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        self.project().0.poll(cx)
    }
}

impl<F: FusedFuture> FusedFuture for WithSession<F> {
    fn is_terminated(&self) -> bool {
        self.0.is_terminated()
    }
}

impl<S: Stream> Stream for WithSession<S> {
    type Item = S::Item;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<S::Item>> {
        self.project().0.poll_next(cx)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.0.size_hint()
    }
}

impl<S: FusedStream> FusedStream for WithSession<S> {
    fn is_terminated(&self) -> bool {
        self.0.is_terminated()
    }
}

impl<T> fmt::Debug for WithSession<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let session = self.0.layer.own.first().and_then(|declared| declared.session.as_ref());
        f.debug_struct("WithSession").field("session", &session).finish_non_exhaustive()
    }
}
