//! The declared sessions: current for each poll as a scope is, but apart from any scope.

use crate::pool::Shared;
use crate::report::Site;
use crate::{Driver, Error, Pool, Session, rt};
use futures::Stream;
use futures::future::FusedFuture;
use futures::stream::FusedStream;
use pin_project::pin_project;
use scopeguard::guard;
use std::cell::Cell;
use std::fmt;
use std::mem::ManuallyDrop;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use tokio::task;

/// The session of each pool that has one, by the pool's id.
pub(crate) type Sessions = Arc<[(u64, Session)]>;

/// Another task that is polled inside this one, as on a `LocalSet`, must not see them.
type Current = Option<(Option<task::Id>, Sessions)>;

rt::local! {
    // Empty between polls, so it needs no destructor.
    static CURRENT: ManuallyDrop<Cell<Current>> = const { ManuallyDrop::new(Cell::new(None)) };
}

fn replace(next: Current) -> Current {
    CURRENT.try_with(|current| current.replace(next)).ok().flatten()
}

/// What the caller is inside.
pub(crate) fn all() -> Option<Sessions> {
    let current = replace(None);
    let own = current.as_ref().filter(|(task, _)| *task == rt::task_id());
    let sessions = own.map(|(_, sessions)| sessions.clone());
    replace(current);
    sessions
}

fn find(sessions: &Sessions, pool: u64) -> Option<&Session> {
    sessions.iter().find(|(id, _)| *id == pool).map(|(_, session)| session)
}

fn current(pool: u64) -> Option<Session> {
    find(&all()?, pool).cloned()
}

/// The session that a use of the pool at `site` runs in.
pub(crate) fn for_use<D: Driver>(pool: &Shared<D>, site: Site) -> Result<Option<Session>, Error> {
    let session = current(pool.id);
    if session.is_none() && pool.config.require_session {
        let name = &pool.config.name;
        return Err(Error::misuse(format!(
            "{site} uses pool {name:?} outside any declared session, and require_session is on. \
             Wrap the future in pool.with_session(..), also in a spawned task or a streamed body"
        )));
    }
    Ok(session)
}

/// Sessions that go on top of whichever are current.
pub(crate) struct Layer {
    own: Sessions,
    /// The latest that it was entered in, and the two together.
    merged: Option<(Sessions, Sessions)>,
    /// While it is entered, what was current before.
    outer: Current,
}

impl Layer {
    pub(crate) fn new(own: Sessions) -> Self {
        Self { own, merged: None, outer: None }
    }

    pub(super) fn enter(&mut self) {
        let (task, outer) = (rt::task_id(), replace(None));
        let sessions = match &outer {
            Some((owner, outer)) if *owner == task => self.on_top_of(outer),
            _ => self.own.clone(),
        };
        self.outer = outer;
        replace(Some((task, sessions)));
    }

    pub(super) fn leave(&mut self) {
        replace(self.outer.take());
    }

    fn on_top_of(&mut self, outer: &Sessions) -> Sessions {
        self.merged.take_if(|(earlier, _)| !Arc::ptr_eq(earlier, outer));
        let merge = || {
            let others = outer.iter().filter(|(pool, _)| find(&self.own, *pool).is_none()).cloned();
            let own = self.own.iter().map(|(pool, own)| {
                (*pool, find(outer, *pool).map_or_else(|| own.clone(), |outer| outer.under(own)))
            });
            (outer.clone(), others.chain(own).collect())
        };
        self.merged.get_or_insert_with(merge).1.clone()
    }

    fn around<R>(&mut self, f: impl FnOnce() -> R) -> R {
        self.enter();
        let _leave = guard(self, Self::leave);
        f()
    }

    pub(crate) fn run<T>(self, inner: T) -> WithSession<T> {
        WithSession { inner, layer: self }
    }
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
        self.shared().expect_sessions();
        Layer::new(Arc::new([(self.shared().id, session)])).run(inner)
    }

    /// The session that the caller is inside, with the settings of every enclosing
    /// [`with_session`](Self::with_session).
    pub fn session(&self) -> Option<Session> {
        current(self.shared().id)
    }
}

/// A future or a stream that runs in a declared session, from [`Pool::with_session`].
#[pin_project]
#[must_use = "a session does nothing unless it is polled"]
pub struct WithSession<T> {
    #[pin]
    inner: T,
    layer: Layer,
}

impl<F: Future> Future for WithSession<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let this = self.project();
        this.layer.around(|| this.inner.poll(cx))
    }
}

impl<F: FusedFuture> FusedFuture for WithSession<F> {
    fn is_terminated(&self) -> bool {
        self.inner.is_terminated()
    }
}

impl<S: Stream> Stream for WithSession<S> {
    type Item = S::Item;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<S::Item>> {
        let this = self.project();
        this.layer.around(|| this.inner.poll_next(cx))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.inner.size_hint()
    }
}

impl<S: FusedStream> FusedStream for WithSession<S> {
    fn is_terminated(&self) -> bool {
        self.inner.is_terminated()
    }
}

impl<T> fmt::Debug for WithSession<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let session = self.layer.own.first().map(|(_, session)| session);
        f.debug_struct("WithSession").field("session", &session).finish_non_exhaustive()
    }
}
