//! Messages that carry their sender's scope or session.
//!
//! actix polls a handler's response after the handler has returned. A boxed future is wrapped here. One
//! inside a type that hides it is reached only if the handler has given it a scope, which is then put
//! inside the sender's.

use super::ScopeExt;
use crate::errand::{Errand, Handling};
use actix::dev::{MessageResponse, OneshotSender, ToEnvelope};
use actix::{
    Actor, ActorFutureExt, ActorResponse, Addr, AtomicResponse, Handler, MailboxError, Message,
    Response, ResponseActFuture, ResponseFuture,
};
use std::any::Any;
use std::cell::Cell;
use std::fmt;
use std::future::pending;
use std::mem;
use std::panic::Location;
use std::sync::{Arc, OnceLock};

const HIDDEN: &str = "has a response that hides its future, which could not join this transaction. Put #[scoped] on the handler";

type Offer = Arc<OnceLock<Handling>>;

thread_local! {
    /// While a handler of such a message runs. Nothing shows which of its scoped futures is the response, so
    /// they all share it.
    static OFFER: Cell<Option<Offer>> = const { Cell::new(None) };
}

/// For a scoped future that may be about to become such a response.
pub(super) fn offer_response() -> Option<Offer> {
    let offer = OFFER.try_with(Cell::take).ok()??;
    OFFER.set(Some(offer.clone()));
    Some(offer)
}

/// Sends a message so that its handler runs on the sender's behalf. The actor needs [`accept_scoped!`].
pub trait SendScoped<A: Actor> {
    /// `send`, for a handler that gets the sender's session, connection and transaction, as they are
    /// when this is first polled. Nothing is sent until then.
    ///
    /// Cancelling it before the handler has begun keeps that from running. After that it fails the
    /// sender's transaction, and so does an actor that stops without an answer.
    fn send_scoped<M>(
        &self,
        message: M,
    ) -> impl Future<Output = Result<M::Result, MailboxError>> + use<Self, A, M>
    where
        M: Message<Result: Send> + Send + 'static,
        A: Handler<__Carried<M>, Context: ToEnvelope<A, __Carried<M>>>;

    /// `do_send`, for a handler that gets the sender's session only. It runs outside the sender's
    /// transaction, and perhaps before that ends.
    fn do_send_scoped<M>(&self, message: M)
    where
        M: Message<Result: Send> + Send + 'static,
        A: Handler<__Carried<M>, Context: ToEnvelope<A, __Carried<M>>>;
}

impl<A: Actor> SendScoped<A> for Addr<A> {
    #[track_caller]
    fn send_scoped<M>(
        &self,
        message: M,
    ) -> impl Future<Output = Result<M::Result, MailboxError>> + use<A, M>
    where
        M: Message<Result: Send> + Send + 'static,
        A: Handler<__Carried<M>, Context: ToEnvelope<A, __Carried<M>>>,
    {
        let (address, site) = (self.clone(), Location::caller());
        async move {
            let (errand, asked) = Errand::ask(&address, site);
            let answer = address.send(__Carried { message, errand }).await?;
            asked.answered();
            Ok(answer)
        }
    }

    fn do_send_scoped<M>(&self, message: M)
    where
        M: Message<Result: Send> + Send + 'static,
        A: Handler<__Carried<M>, Context: ToEnvelope<A, __Carried<M>>>,
    {
        self.do_send(__Carried { message, errand: Errand::tell(self) });
    }
}

/// Lets an actor take all its messages from [`SendScoped`] too. Its handlers stay as they are.
///
/// ```
/// # use actix::prelude::*;
/// struct Stock;
/// # impl Actor for Stock { type Context = Context<Self>; }
///
/// scopepool::actix::accept_scoped!(Stock);
/// ```
///
/// A generic actor's parameters come first, in brackets: `accept_scoped!([T: Unpin + 'static] Store<T>)`.
///
/// `AtomicResponse`, `ActorResponse` and `Response` hide their futures, so a handler that returns one needs
/// `#[scoped]` or [`ScopeExt`]. Without that, its future is not run for a sender in a transaction, which fails.
#[doc(inline)]
pub use crate::__actix_accept_scoped as accept_scoped;

#[doc(hidden)]
#[macro_export]
macro_rules! __actix_accept_scoped {
    ([$($parameters:tt)*] $actor:ty) => {
        impl<__M: $crate::actix::actix::Message + 'static, $($parameters)*>
            $crate::actix::actix::Handler<$crate::actix::__Carried<__M>> for $actor
        where
            Self: $crate::actix::actix::Handler<__M>,
        {
            type Result = $crate::actix::__Handled<<Self as $crate::actix::actix::Handler<__M>>::Result>;

            fn handle(
                &mut self,
                carried: $crate::actix::__Carried<__M>,
                context: &mut <Self as $crate::actix::actix::Actor>::Context,
            ) -> Self::Result {
                carried.deliver(self, context)
            }
        }
    };
    ($actor:ty) => {
        $crate::__actix_accept_scoped!([] $actor);
    };
}

/// A message with what its sender has sent along. Not part of the API.
#[doc(hidden)]
pub struct __Carried<M> {
    message: M,
    errand: Errand,
}

impl<M: Message> Message for __Carried<M> {
    type Result = M::Result;
}

impl<M: Message + 'static> __Carried<M> {
    /// What [`accept_scoped!`] expands to.
    pub fn deliver<A: Handler<M>>(
        self,
        actor: &mut A,
        context: &mut A::Context,
    ) -> __Handled<A::Result> {
        let Some(handling) = self.errand.begin() else { return __Handled(None) };
        let _outer =
            scopeguard::guard(OFFER.replace(Some(Offer::default())), |outer| OFFER.set(outer));
        let mut response = handling.scope().enter(|| actor.handle(self.message, context));
        let offer = OFFER.take().filter(|offer| Arc::strong_count(offer) > 1);
        let any: &mut dyn Any = &mut response;
        if let Some(future) = any.downcast_mut::<ResponseFuture<M::Result>>() {
            let inner = handling.scope().run(mem::replace(future, Box::pin(pending())));
            *future = Box::pin(async move { (inner.await, handling).0 });
        } else if let Some(future) = any.downcast_mut::<ResponseActFuture<A, M::Result>>() {
            let inner = mem::replace(future, Box::pin(actix::fut::wrap_future(pending())));
            *future =
                Box::pin(inner.in_scope(handling.scope()).map(|output, _, _| (output, handling).0));
        } else if hides_future::<A, M::Result>(any) {
            match offer {
                Some(offer) => drop(offer.set(handling)),
                None if handling.refuse(HIDDEN) => return __Handled(None),
                None => {}
            }
        }
        __Handled(Some(response))
    }
}

fn hides_future<A: Actor, R: 'static>(response: &dyn Any) -> bool {
    // Only their `Debug` tells these two from a value that is ready.
    let is_pending = |it: &dyn fmt::Debug| !format!("{it:?}").contains("Result(");
    response.is::<AtomicResponse<A, R>>()
        || response.downcast_ref::<ActorResponse<A, R>>().is_some_and(|it| is_pending(it))
        || response.downcast_ref::<Response<R>>().is_some_and(|it| is_pending(it))
}

impl<M> fmt::Debug for __Carried<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Carried").finish_non_exhaustive()
    }
}

/// The handler's response, unless it must not run. Not part of the API.
#[doc(hidden)]
#[derive(Debug)]
pub struct __Handled<R>(Option<R>);

impl<A: Actor, M: Message, R: MessageResponse<A, M>> MessageResponse<A, __Carried<M>>
    for __Handled<R>
{
    fn handle(self, context: &mut A::Context, reply: Option<OneshotSender<M::Result>>) {
        if let Some(response) = self.0 {
            response.handle(context, reply);
        }
    }
}
