//! Declaring a session for a pool.

use super::Marked;
use super::layers::{self, Declared};
use crate::pool::{Seen, Shared};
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
    let is_required = pool.config.require_session;
    let why = match &session {
        _ if is_required == Some(false) => return Ok(session),
        None if is_required == Some(true) => {
            "outside any declared session, and require_session is on"
        }
        None if pool.history.has(Seen::SessionLayer) => {
            "outside any declared session, where it could see every tenant's rows"
        }
        // Middleware may declare only a timeout, until the pool has had a tenant.
        Some(session)
            if !session.says_whose()
                && pool.history.has(if session.is_for_request() {
                    Seen::Identity
                } else {
                    Seen::SessionLayer
                }) =>
        {
            "in a session that names no tenant, where it could see every tenant's rows"
        }
        _ => return Ok(session),
    };
    let name = &pool.config.name;
    Err(Error::misuse(format!(
        "{site} uses pool {name:?} {why}. Wrap the work in pool.with_session(..). \
         A task gets its caller's session from scopepool::spawn, an actor from lend(), and a streamed body from SessionLayer. \
         If it is for no tenant, wrap it in pool.with_session(Session::new(), ..), or build the pool with require_session(false)"
    )))
}

impl<D: Driver> Pool<D> {
    /// Runs a future or a [`Stream`] so that its every use of this pool has `session`'s settings,
    /// on whichever connection that runs. Nothing outside it has them.
    ///
    /// Inside another, it adds to that one's settings and overrides them. If a setting cannot be
    /// applied, the statement does not run. Another task has the session only through
    /// [`spawn`](crate::spawn), [`lend`](crate::lend) or [`session`](Self::session).
    ///
    /// If `session` has an [identity](Session), then from this call on the pool and its group refuse
    /// any use that is in no such session and in no empty one: see
    /// [`require_session`](crate::Builder::require_session).
    ///
    /// It holds no connection, so cancelling it only cancels `inner`.
    pub fn with_session<T>(&self, session: Session, inner: T) -> WithSession<T> {
        let seen = if session.has_identity() { Seen::Identity } else { Seen::Declaration };
        self.shared().history.note(seen);
        if session.has_identity() {
            current(self.shared()).inspect(Session::note_tenant_inside);
        }
        let mut declared = Declared::of(self.shared());
        declared.session = Some(session);
        WithSession(Marked::new(Arc::new([declared]), inner))
    }

    /// Says that all work is meant to be in a declared session, before the first is made. From now
    /// on the pool and its group refuse a use outside one, unless
    /// [`require_session`](crate::Builder::require_session) is `false`. For authors of middleware.
    pub fn expect_sessions(&self) {
        self.shared().history.note(Seen::SessionLayer);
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
