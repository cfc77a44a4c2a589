//! Scopes for [`actix`] handlers.
//!
//! Put `#[scoped]` on `handle`, or end its chain of actor futures with
//! [`scoped`](ScopeExt::scoped). Handlers that actix interleaves in one task then each have their
//! own connection and their own transaction. [`SendScoped`] takes the sender's along instead.
//!
//! ```
//! use actix::prelude::*;
//! use scopepool::{Error, Pool, scoped, sqlite::Sqlite};
//!
//! struct Counter {
//!     db: Pool<Sqlite>,
//!     handled: u64,
//! }
//! # impl Actor for Counter { type Context = Context<Self>; }
//! # struct Hit;
//! # impl Message for Hit { type Result = Result<u64, Error>; }
//!
//! impl Handler<Hit> for Counter {
//!     type Result = ResponseActFuture<Self, Result<u64, Error>>;
//!
//!     #[scoped]
//!     fn handle(&mut self, _: Hit, _: &mut Context<Self>) -> Self::Result {
//!         let db = self.db.clone();
//!         async move { db.execute("update hits set n = n + 1", &[]).await }
//!             .into_actor(self)
//!             .map(|changed, counter, _| {
//!                 counter.handled += 1;
//!                 changed
//!             })
//!             .boxed_local()
//!     }
//! }
//! ```
//!
//! - `#[scoped]` needs the handler to end in `Box::pin(async move { .. })`, or in a chain that has
//!   `into_actor` or `wrap_future` in it and is given to `Box::pin`, `boxed_local`, `AtomicResponse::new` or
//!   `ActorResponse::r#async`. For any other shape, import `ScopeExt` and call `.scoped()` at the end of the chain.
//! - `AtomicResponse`, `ActorResponse` and `Response` hide their futures. A handler that returns one needs `#[scoped]` to get
//!   its sender's scope, which then goes to every scoped future that it makes. With none, a sender in a transaction
//!   gets `Misuse`.
//! - actix interleaves `ResponseActFuture` handlers in one task. Each has its own scope, so they never share
//!   a transaction. Handlers that run in one `ActorScope` share its connection, and wait for each other's
//!   transactions.
//! - A `Supervisor` restarts the same value, with the same `ActorScope`. Assign a new one in `restarting`
//!   to give the connection back.
//! - Each arbiter is a runtime. A pool that several of them share moves to
//!   a thread of its own.
//! - A lifelong connection returns when the actor is dropped.

mod send;

pub use ::actix;
#[doc(hidden)]
pub use send::{__Carried, __Handled};
pub use send::{SendScoped, accept_scoped};

use super::in_scope::InScope;
use crate::Scope;
use crate::errand::Handling;
use actix::{Actor, ActorFuture};
use parking_lot::Mutex;
use pin_project::pin_project;
use std::fmt;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};

/// Runs an [`ActorFuture`] in a scope, as [`scope`](crate::scope) does a plain future.
///
/// The scope covers the chain up to this call, with its `map` and `then` closures.
pub trait ScopeExt<A: Actor>: ActorFuture<A> + Sized {
    /// Makes this future a scope, which gives its connections back when the future ends.
    ///
    /// Cancelling it, as stopping or restarting the actor does, rolls back an open transaction.
    #[track_caller]
    fn scoped(self) -> ScopedActorFuture<Self> {
        self.in_scope(Scope::new())
    }

    /// Runs this future in the given scope. Cancelling it rolls back a transaction that it began.
    ///
    /// Pass `lent.scope()` for a [`Lent`](crate::Lent) that came with the message, or
    /// `Scope::new().elastic()` for an [`elastic`](crate::elastic) one.
    fn in_scope(self, scope: Scope) -> ScopedActorFuture<Self> {
        ScopedActorFuture::new(scope, self, None)
    }
}

impl<A: Actor, F: ActorFuture<A>> ScopeExt<A> for F {}

/// A scope to keep in an actor, so that its handlers share one connection for its life.
///
/// The connection is checked out on first use. It goes back when this value and the futures from
/// [`run`](Self::run) have been dropped, so assign a new one to give it back early.
pub struct ActorScope(Arc<Mutex<Scope>>);

impl ActorScope {
    /// A scope that has no connection yet, and never joins another.
    #[track_caller]
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(Scope::isolated())))
    }

    /// Like [`new`](Self::new), but [`elastic`](crate::elastic): the actor keeps a connection only
    /// once a handler has left state on it.
    #[track_caller]
    pub fn elastic() -> Self {
        Self(Arc::new(Mutex::new(Scope::isolated().elastic())))
    }

    /// Runs an actor future in this scope. Futures that are interleaved take turns on the connection.
    ///
    /// The response to [`send_scoped`](SendScoped::send_scoped) runs in its sender's scope instead.
    ///
    /// Cancelling one rolls back a transaction that it began, and does not end the scope.
    #[track_caller]
    pub fn run<A: Actor, F: ActorFuture<A>>(&self, future: F) -> ScopedActorFuture<F> {
        let lent = self.0.lock().lend();
        ScopedActorFuture::new(lent.scope(), future, Some(self.0.clone()))
    }
}

impl Default for ActorScope {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for ActorScope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ActorScope").finish_non_exhaustive()
    }
}

/// An [`ActorFuture`] that runs in a scope, from [`ScopeExt`] or [`ActorScope::run`].
///
/// Dropping it drops the inner future, with the scope still current, and then the scope.
#[pin_project]
#[must_use = "a scope does nothing unless it is polled"]
pub struct ScopedActorFuture<F> {
    #[pin]
    future: InScope<InScope<F>>,
    /// Filled before the first poll, if it turns out to be the response to a message that carries a scope.
    sender: Option<Arc<OnceLock<Handling>>>,
    is_first: bool,
    /// actix drops an actor before its unfinished futures, whose handles would then look leaked.
    owner: Option<Arc<Mutex<Scope>>>,
}

impl<F> ScopedActorFuture<F> {
    fn new(scope: Scope, future: F, owner: Option<Arc<Mutex<Scope>>>) -> Self {
        let future = InScope::new(None, InScope::new(Some(scope), future));
        Self { future, sender: send::offer_response(), is_first: true, owner }
    }
}

impl<A: Actor, F: ActorFuture<A>> ActorFuture<A> for ScopedActorFuture<F> {
    type Output = F::Output;

    fn poll(
        self: Pin<&mut Self>,
        actor: &mut A,
        context: &mut A::Context,
        cx: &mut Context<'_>,
    ) -> Poll<F::Output> {
        let mut this = self.project();
        let is_first = std::mem::take(this.is_first);
        if let Some(sender) = this.sender.as_ref().and_then(|it| it.get()).filter(|_| is_first) {
            this.future.as_mut().set_scope(Some(sender.scope()));
        }
        let polled = this.future.poll_to_end(|mut own| {
            if is_first && this.owner.is_some() && Handling::is_current() {
                own.as_mut().set_scope(None);
            }
            own.poll_to_end(|future| future.poll(actor, context, cx)).map(|(output, _scope)| output)
        });
        polled.map(|(output, _scope)| output)
    }
}

impl<F> fmt::Debug for ScopedActorFuture<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ScopedActorFuture").finish_non_exhaustive()
    }
}
