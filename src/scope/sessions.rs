//! The declared session that a use of a pool runs in.
//!
//! A session belongs to a *turn*: the pool hands it to the driver before each statement, guard, BEGIN
//! and COMMIT, and an empty one if the caller has none but the connection may have. So nothing depends
//! on which connection that is, or on a reset. A pool that has never had a session skips all of this.
//! One that has had a tenant refuses a turn without one.

use super::Marked;
use super::layers;
use crate::base::{Error, Session, Site};
use crate::contract::Driver;
use crate::server::{Seen, ServerPool};
use futures::Stream;
use futures::future::FusedFuture;
use futures::stream::FusedStream;
use pin_project::pin_project;
use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

pub(crate) fn current<D: Driver>(pool: &ServerPool<D>) -> Option<Session> {
    layers::read(pool, |declared| declared.session.clone())?
}

/// The session that a use of the pool at `site` runs in.
pub(crate) fn for_use<D: Driver>(
    pool: &ServerPool<D>,
    site: Site,
) -> Result<Option<Session>, Error> {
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
         A task gets its caller's session from scopepool::spawn, an actor from SendScoped or lend(), and a streamed body from SessionLayer. \
         If it is for no tenant, wrap it in pool.with_session(Session::new(), ..), or build the pool with require_session(false)"
    )))
}

/// A future or a stream that runs in a declared session, from [`Pool::with_session`](crate::Pool::with_session).
#[pin_project]
#[must_use = "a session does nothing unless it is polled"]
pub struct WithSession<T>(#[pin] pub(crate) Marked<T>);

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
