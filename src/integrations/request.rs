//! What the middleware of every web framework does with a request: its scope, and its session.

use crate::driver::Sessions;
use crate::{Pool, Position, Scope, Session};
use futures::{FutureExt, future};
use std::panic::Location;
use std::task::Poll;

/// A response extension that keeps the request's scope until the body ends, fails or is dropped.
///
/// The body is then polled in that scope, and holds any connection of it however slowly the client reads.
#[derive(Clone, Copy, Debug, Default)]
pub struct KeepScope;

/// The kind of scope that each request gets.
#[derive(Clone, Copy, Debug)]
pub(super) struct Scopes {
    pub(super) is_elastic: bool,
    pub(super) is_named: bool,
    site: &'static Location<'static>,
}

impl Scopes {
    #[track_caller]
    pub(super) fn new() -> Self {
        Self { is_elastic: false, is_named: false, site: Location::caller() }
    }

    pub(super) fn open(self, method: &str, path: &str) -> Scope {
        let mut scope = Scope::isolated().opened_at(self.site);
        if self.is_named {
            scope = scope.named(format!("{method:.20} {path:.200}"));
        }
        if self.is_elastic { scope.elastic() } else { scope }
    }
}

/// What is declared for a request's handler, or for its body.
pub(super) struct Declared<D: Sessions> {
    pool: Pool<D>,
    session: Option<Session>,
    position: Option<Position>,
}

impl<D: Sessions> Declared<D> {
    pub(super) fn for_handler(pool: &Pool<D>, session: Option<Session>) -> Self {
        Self { pool: pool.clone(), session: session.map(Session::for_request), position: None }
    }

    pub(super) fn enter<R>(&self, f: impl FnOnce() -> R) -> R {
        let call = future::lazy(|_| f());
        let call = match self.position {
            Some(position) => self.pool.with_position(position, call).left_future(),
            None => call.right_future(),
        };
        let call = match &self.session {
            Some(session) => self.pool.with_session(session.clone(), call).left_future(),
            None => call.right_future(),
        };
        call.now_or_never().expect("a lazy future is ready at its first poll")
    }

    /// Polls the handler. Its answer comes with what to declare for the body, which is all that
    /// the handler had, from here and from further out.
    pub(super) fn poll_handler<R>(&self, poll: impl FnOnce() -> Poll<R>) -> Poll<(R, Self)> {
        let polled = self.enter(|| poll().map(|response| (response, self.pool.session())));
        polled.map(|(response, whole)| {
            // The tenant's own session has ended, and the body must not go on as nobody's.
            let session = whole.filter(|session| !session.lacks_its_tenant());
            let position = self.pool.given_position();
            (response, Self { pool: self.pool.clone(), session, position })
        })
    }
}
