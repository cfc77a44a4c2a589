//! Scopes for [`ractor`] actors: spawn the actor inside a [`ScopedActor`].
//!
//! ```
//! # async fn example<A: ractor::Actor>(actor: A, arguments: A::Arguments) -> Result<(), ractor::SpawnErr> {
//! use ractor::Actor;
//! use scopepool::ractor::ScopedActor;
//!
//! let (address, task) = Actor::spawn(None, ScopedActor::new(actor), arguments).await?;
//! # Ok(()) }
//! ```
//!
//! [`SendScoped`] takes the sender's transaction and session along to such an actor.
//!
//! `#[scoped]` works on a single handler too. ractor runs `pre_start` in the task that spawns the
//! actor, so write `#[scoped(isolated)]` there, or it joins that caller's scope.
//!
//! - `ScopedActor` keeps the actor's message, state and argument types. It also covers `pre_start`,
//!   `post_start`, `handle_supervisor_evt` and `post_stop`. Its `pre_start` gets a connection of its own.
//! - A handler should reply last, since its asker goes on from then.
//! - The scope travels as a `tracing` span. In a program with no subscriber, `tracing` then stops passing events to the `log`
//!   crate, unless its `log-always` feature is on.
//! - It works with ractor's `async-trait` feature on or off.
//! - A lifelong connection returns when the actor is dropped, or at `pool.release()`.

mod courier;
mod send;

pub use ::ractor;
pub use send::SendScoped;

use super::in_scope::InScope;
use crate::Scope;
use ractor::{Actor, ActorProcessingErr, ActorRef, SupervisionEvent};
use send::Listing;
use std::panic::Location;
use std::sync::OnceLock;
use std::{fmt, mem};
use tokio::sync::Mutex;
use tracing::Instrument;

/// An actor whose handlers run in scopes. Its message, state and argument types are those of `A`.
///
/// It covers `pre_start`, `post_start`, `handle`, `handle_supervisor_evt` and `post_stop`, and never
/// uses the connection of the code that spawns it. A kill or a panic rolls back an open transaction
/// and gives the connection back.
///
/// It does not forward `handle_serialized`, which ractor calls only on a cluster's proxy for a
/// remote actor.
pub struct ScopedActor<A> {
    actor: A,
    /// Never contended: ractor runs one handler at a time.
    life: Option<Mutex<Scope>>,
    is_elastic: bool,
    site: &'static Location<'static>,
    listing: OnceLock<Listing>,
}

impl<A: Actor> ScopedActor<A> {
    /// Makes each message, and each of the other hooks, a scope. An idle actor holds no connection.
    #[track_caller]
    pub fn new(actor: A) -> Self {
        Self {
            actor,
            life: None,
            is_elastic: false,
            site: Location::caller(),
            listing: OnceLock::new(),
        }
    }

    /// Makes the actor's whole life one scope, so that its session lasts from message to message.
    ///
    /// The actor holds a connection from its first use until it stops, or calls
    /// [`release`](crate::Pool::release).
    #[track_caller]
    pub fn for_life(actor: A) -> Self {
        Self { life: Some(Mutex::new(Scope::isolated())), ..Self::new(actor) }
    }

    /// Makes its scopes [`elastic`](crate::elastic), so that they hold a connection only while they
    /// need one.
    #[must_use]
    pub fn elastic(self) -> Self {
        let life = self.life.map(|life| Mutex::new(life.into_inner().elastic()));
        Self { life, is_elastic: true, ..self }
    }

    async fn run<F: Future>(&self, hook: impl FnOnce() -> F) -> F::Output {
        // A hook may do work before it returns its future.
        let hook = async { hook().await };
        let scope = || Scope::isolated().opened_at(self.site);
        match &self.life {
            Some(life) => InScope::<_, &mut Scope>::new(Some(&mut *life.lock().await), hook).await,
            None if self.is_elastic => scope().elastic().run(hook).await,
            None => scope().run(hook).await,
        }
    }

    /// The reaper reclaims what a finished task's scope holds. The task that ran `pre_start` may
    /// finish before the actor's own task first enters the scope, so another must enter it now.
    async fn leave_spawning_task(&self) -> Result<(), ActorProcessingErr> {
        let Some(life) = &self.life else { return Ok(()) };
        let mut life = life.lock().await;
        let mut scope = mem::take(&mut *life);
        let moved = ractor::concurrency::spawn(async move {
            scope.enter(|| ());
            scope
        });
        *life = moved.await.map_err(|_| "the runtime ended while the actor was starting")?;
        Ok(())
    }
}

// Any crate in a build can change the trait's signatures with ractor's `async-trait` feature. Only
// ractor's own macro knows whether one has.
#[ractor::actor(message = A::Msg, state = A::State, arguments = A::Arguments, crate_path = ::ractor)]
impl<A: Actor> ScopedActor<A> {
    async fn pre_start(
        &self,
        myself: ActorRef<A::Msg>,
        arguments: A::Arguments,
    ) -> Result<A::State, ActorProcessingErr> {
        self.listing.get_or_init(|| Listing::new(myself.get_id()));
        let state = self.run(|| self.actor.pre_start(myself, arguments)).await?;
        self.leave_spawning_task().await?;
        Ok(state)
    }

    async fn post_start(
        &self,
        myself: ActorRef<A::Msg>,
        state: &mut A::State,
    ) -> Result<(), ActorProcessingErr> {
        self.run(|| self.actor.post_start(myself, state)).await
    }

    async fn handle(
        &self,
        myself: ActorRef<A::Msg>,
        message: A::Msg,
        state: &mut A::State,
    ) -> Result<(), ActorProcessingErr> {
        let Some((errand, span)) = courier::take() else {
            return self.run(|| self.actor.handle(myself, message, state)).await;
        };
        let Some(handling) = errand.begin() else { return Ok(()) };
        let handler = async { self.actor.handle(myself, message, state).await };
        self.run(|| handling.scope().run(handler)).instrument(span).await
    }

    async fn handle_supervisor_evt(
        &self,
        myself: ActorRef<A::Msg>,
        event: SupervisionEvent,
        state: &mut A::State,
    ) -> Result<(), ActorProcessingErr> {
        self.run(|| self.actor.handle_supervisor_evt(myself, event, state)).await
    }

    async fn post_stop(
        &self,
        myself: ActorRef<A::Msg>,
        state: &mut A::State,
    ) -> Result<(), ActorProcessingErr> {
        self.run(|| self.actor.post_stop(myself, state)).await
    }
}

impl<A> fmt::Debug for ScopedActor<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ScopedActor")
            .field("for_life", &self.life.is_some())
            .field("elastic", &self.is_elastic)
            .finish_non_exhaustive()
    }
}
