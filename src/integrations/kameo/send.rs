//! Messages that carry their sender's scope or session.

use crate::errand::Errand;
use kameo::actor::{Actor, ActorRef};
use kameo::error::{BoxSendError, SendError};
use kameo::message::{Context, DynMessage, Message};
use kameo::reply::{Reply, ReplyError, ReplySender};
use std::any::Any;
use std::fmt;
use std::marker::PhantomData;
use std::panic::Location;

type ReplyOf<A, M> = <A as Message<M>>::Reply;
type Answer<M, R> = Result<<R as Reply>::Ok, SendError<M, <R as Reply>::Error>>;

/// Sends a message so that its handler runs on the sender's behalf. The actor needs [`accept_scoped!`].
pub trait SendScoped<A: Actor> {
    /// `ask`, for a handler that gets the sender's session, connection and transaction, as they are
    /// when this is first polled.
    ///
    /// Cancelling it before the handler has begun keeps that from running. After that it fails the
    /// sender's transaction, and so does an actor that stops without an answer.
    fn ask_scoped<M: Send + 'static>(
        &self,
        message: M,
    ) -> impl Future<Output = Answer<M, ReplyOf<A, M>>> + Send
    where
        A: Message<M> + Message<__Carried<M>, Reply = __Handled<ReplyOf<A, M>>>;

    /// `tell`, for a handler that gets the sender's session only. It runs outside the sender's
    /// transaction, and perhaps before that ends.
    ///
    /// Cancelling it while the mailbox is full sends nothing.
    fn tell_scoped<M: Send + 'static>(
        &self,
        message: M,
    ) -> impl Future<Output = Result<(), SendError<M>>> + Send
    where
        A: Message<__Carried<M>>;
}

impl<A: Actor> SendScoped<A> for ActorRef<A> {
    #[track_caller]
    fn ask_scoped<M: Send + 'static>(
        &self,
        message: M,
    ) -> impl Future<Output = Answer<M, ReplyOf<A, M>>> + Send
    where
        A: Message<M> + Message<__Carried<M>, Reply = __Handled<ReplyOf<A, M>>>,
    {
        let site = Location::caller();
        async move {
            let (errand, asked) = Errand::ask(("kameo", self.id()), site);
            let answer = self.ask(__Carried { message, errand }).await;
            if matches!(answer, Ok(_) | Err(SendError::HandlerError(_))) {
                asked.answered();
            }
            answer.map_err(|error| error.map_msg(|carried| carried.message))
        }
    }

    async fn tell_scoped<M: Send + 'static>(&self, message: M) -> Result<(), SendError<M>>
    where
        A: Message<__Carried<M>>,
    {
        let errand = Errand::tell(("kameo", self.id()));
        self.tell(__Carried { message, errand })
            .await
            .map_err(|error| error.map_msg(|it| it.message))
    }
}

/// Lets an actor take all its messages from [`SendScoped`] too. Its handlers stay as they are.
///
/// ```
/// # use kameo::{error::Infallible, prelude::*};
/// struct Stock;
/// # impl Actor for Stock {
/// #     type Args = Self;
/// #     type Error = Infallible;
/// #     async fn on_start(stock: Self, _: ActorRef<Self>) -> Result<Self, Infallible> { Ok(stock) }
/// # }
///
/// scopepool::kameo::accept_scoped!(Stock);
/// ```
///
/// A generic actor's parameters come first, in brackets: `accept_scoped!([T: Send + 'static] Store<T>)`.
#[doc(inline)]
pub use crate::__kameo_accept_scoped as accept_scoped;

#[doc(hidden)]
#[macro_export]
macro_rules! __kameo_accept_scoped {
    ([$($parameters:tt)*] $actor:ty) => {
        impl<__M: ::core::marker::Send + 'static, $($parameters)*>
            $crate::kameo::kameo::message::Message<$crate::kameo::__Carried<__M>> for $actor
        where
            Self: $crate::kameo::kameo::message::Message<__M>,
        {
            type Reply = $crate::kameo::__Handled<<Self as $crate::kameo::kameo::message::Message<__M>>::Reply>;

            fn name() -> &'static str {
                <Self as $crate::kameo::kameo::message::Message<__M>>::name()
            }

            fn handle(
                &mut self,
                carried: $crate::kameo::__Carried<__M>,
                context: &mut $crate::kameo::kameo::message::Context<Self, Self::Reply>,
            ) -> impl ::core::future::Future<Output = Self::Reply> + ::core::marker::Send {
                carried.deliver(self, context)
            }
        }
    };
    ($actor:ty) => {
        $crate::__kameo_accept_scoped!([] $actor);
    };
}

/// A message with what its sender has sent along. Not part of the API.
#[doc(hidden)]
pub struct __Carried<M> {
    message: M,
    errand: Errand,
}

impl<M: Send + 'static> __Carried<M> {
    /// What [`accept_scoped!`] expands to.
    pub async fn deliver<A: Message<M>>(
        self,
        actor: &mut A,
        context: &mut Context<A, __Handled<ReplyOf<A, M>>>,
    ) -> __Handled<ReplyOf<A, M>> {
        let reply = context.reply_sender().1.map(ReplySender::boxed);
        let Some(handling) = self.errand.begin() else { return __Handled(None, PhantomData) };
        let (myself, mut stop) = (context.actor_ref().clone(), false);
        let handler = <M as DynMessage<A>>::handle_dyn(
            Box::new(self.message),
            actor,
            myself,
            reply,
            &mut stop,
        );
        let error = handling.scope().run(handler).await.err();
        if stop {
            context.stop();
        }
        __Handled(error, PhantomData)
    }
}

impl<M> fmt::Debug for __Carried<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Carried").finish_non_exhaustive()
    }
}

/// Stands for a reply that the handler has sent itself, and has a tell's error. Not part of the API.
#[doc(hidden)]
#[derive(Debug)]
pub struct __Handled<R>(Option<Box<dyn ReplyError>>, PhantomData<fn() -> R>);

const SENT: &str = "kameo asks for the value only while it has the reply's sender";

impl<R: Reply> Reply for __Handled<R> {
    type Ok = R::Ok;
    type Error = R::Error;
    type Value = R::Value;

    fn to_result(self) -> Result<R::Ok, R::Error> {
        unreachable!("{SENT}")
    }

    fn into_any_err(self) -> Option<Box<dyn ReplyError>> {
        self.0
    }

    fn into_value(self) -> R::Value {
        unreachable!("{SENT}")
    }

    fn downcast_ok(ok: Box<dyn Any>) -> R::Ok {
        R::downcast_ok(ok)
    }

    fn downcast_err<M: 'static>(error: BoxSendError) -> SendError<M, R::Error> {
        R::downcast_err(error)
    }
}
