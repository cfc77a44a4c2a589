//! Scopes for [`kameo`] actors: write [`scope_messages!`] in the `impl Actor`.
//!
//! An actor that derives `Actor` has no such block. Put `#[scoped]` on its handlers instead.
//!
//! [`SendScoped`] takes the sender's transaction and session along to a handler.
//!
//! Hooks such as `on_start`, and work given to `Context::spawn` or `Context::pipe_with`, are not messages
//! and get no scope from it.
//!
//! A lifelong connection returns when the actor is dropped, or at `pool.release()`. If an actor survives a panic, its
//! transaction rolls back and its session stays.

mod send;

pub use ::kameo;
#[doc(hidden)]
pub use send::{__Carried, __Handled};
pub use send::{SendScoped, accept_scoped};

use super::in_scope::InScope;
use crate::Scope;
use kameo::actor::{Actor, ActorRef};
use kameo::message::BoxMessage;
use kameo::reply::{BoxReplySender, ReplyError};
use std::mem;

/// Makes each message of an actor a scope, by defining [`Actor::on_message`](kameo::Actor::on_message).
///
/// ```
/// use kameo::{error::Infallible, prelude::*};
///
/// struct Clerk;
///
/// impl Actor for Clerk {
///     type Args = Self;
///     type Error = Infallible;
///
///     scopepool::kameo::scope_messages!();
///
///     async fn on_start(clerk: Self, _: ActorRef<Self>) -> Result<Self, Infallible> {
///         Ok(clerk)
///     }
/// }
/// ```
///
/// `scope_messages!(elastic)` makes each an [`elastic`](crate::elastic) scope.
///
/// `scope_messages!(self.scope)` runs every message in the [`Scope`](crate::Scope) in that field
/// instead, so that the actor keeps one connection for its life. Make it with
/// [`Scope::isolated`](crate::Scope::isolated). During a message the field holds a stand-in.
///
/// A kill or a panic rolls back an open transaction. The other hooks, the continuation of
/// `Context::pipe_with` and the future given to `Context::spawn` are not messages, and get no scope.
#[doc(inline)]
pub use crate::__kameo_scope_messages as scope_messages;

#[doc(hidden)]
#[macro_export]
macro_rules! __kameo_scope_messages {
    () => {
        $crate::__kameo_scope_messages!(@with $crate::kameo::__Scopes::Each($crate::Scope::isolated()));
    };
    (elastic) => {
        $crate::__kameo_scope_messages!(
            @with $crate::kameo::__Scopes::Each($crate::Scope::isolated().elastic())
        );
    };
    (self $(. $field:tt)+) => {
        $crate::__kameo_scope_messages!(
            @with $crate::kameo::__Scopes::Field(|actor: &mut Self| &mut actor $(. $field)+)
        );
    };
    (@with $scopes:expr) => {
        async fn on_message(
            &mut self,
            message: $crate::kameo::kameo::message::BoxMessage<Self>,
            myself: $crate::kameo::kameo::actor::ActorRef<Self>,
            reply: ::core::option::Option<$crate::kameo::kameo::reply::BoxReplySender>,
            stop: &mut bool,
        ) -> ::core::result::Result<(), ::std::boxed::Box<dyn $crate::kameo::kameo::reply::ReplyError>> {
            $crate::kameo::__on_message(self, $scopes, message, myself, reply, stop).await
        }
    };
}

type Field<A> = fn(&mut A) -> &mut Scope;

/// Where a message's scope comes from. Not part of the API.
#[doc(hidden)]
#[derive(Debug)]
pub enum __Scopes<A> {
    Each(Scope),
    Field(Field<A>),
}

/// What [`scope_messages!`] expands to. Not part of the API.
#[doc(hidden)]
pub async fn __on_message<A: Actor>(
    actor: &mut A,
    scopes: __Scopes<A>,
    message: BoxMessage<A>,
    myself: ActorRef<A>,
    reply: Option<BoxReplySender>,
    stop: &mut bool,
) -> Result<(), Box<dyn ReplyError>> {
    let field = match scopes {
        __Scopes::Each(scope) => {
            return scope.run(message.handle_dyn(actor, myself, reply, stop)).await;
        }
        __Scopes::Field(field) => field,
    };
    let mut taken = TakenScope { scope: mem::take(field(actor)), actor, field };
    let handling = message.handle_dyn(taken.actor, myself, reply, stop);
    InScope::<_, &mut Scope>::new(Some(&mut taken.scope), handling).await
}

/// The handler borrows the whole actor, so the scope has to leave it. It returns after a panic too,
/// which the actor may survive.
struct TakenScope<'a, A> {
    scope: Scope,
    actor: &'a mut A,
    field: Field<A>,
}

impl<A> Drop for TakenScope<'_, A> {
    fn drop(&mut self) {
        mem::swap((self.field)(self.actor), &mut self.scope);
    }
}
