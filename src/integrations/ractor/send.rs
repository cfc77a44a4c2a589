//! Messages that carry their sender's scope or session.

use super::courier;
use crate::errand::Errand;
use ractor::concurrency::{oneshot, timeout};
use ractor::rpc::CallResult;
use ractor::{ActorId, ActorRef, ActorStatus, Message, MessagingErr, RpcReplyPort};
use std::panic::Location;
use std::sync::LazyLock;
use std::time::Duration;

/// The actors that look for what comes with a message.
static LISTED: LazyLock<scc::HashSet<ActorId>> = LazyLock::new(scc::HashSet::new);

/// Keeps an actor among them until it is dropped.
pub(super) struct Listing(ActorId);

impl Listing {
    pub(super) fn new(actor: ActorId) -> Self {
        _ = LISTED.insert_sync(actor);
        Self(actor)
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        LISTED.remove_sync(&self.0);
    }
}

/// Sends a message so that its handler runs on the sender's behalf.
///
/// The actor must be a [`ScopedActor`](super::ScopedActor). Any other is sent nothing, and the error is
/// [`InvalidActorType`](MessagingErr::InvalidActorType).
///
/// ractor carries nothing beside a message but a `tracing` span, so these calls set a subscriber for a
/// moment. In a program that has none of its own, `tracing` then stops passing events to the `log`
/// crate, unless its `log-always` feature is on.
pub trait SendScoped<M: Message> {
    /// `call`, for a handler that gets the sender's session, connection and transaction, as they are
    /// when this is first polled. The handler should reply last, since the sender goes on from then.
    ///
    /// Cancelling it before the handler has begun keeps that from running. After that it fails the
    /// sender's transaction, and so do the timeout and a reply port that is dropped.
    fn call_scoped<R: Send + 'static>(
        &self,
        message: impl FnOnce(RpcReplyPort<R>) -> M + Send,
        limit: Option<Duration>,
    ) -> impl Future<Output = Result<CallResult<R>, MessagingErr<M>>> + Send;

    /// `cast`, for a handler that gets the sender's session only. It runs outside the sender's
    /// transaction, and perhaps before that ends.
    ///
    /// # Errors
    ///
    /// Those of `cast`, and the one above.
    fn cast_scoped(&self, message: M) -> Result<(), MessagingErr<M>>;
}

impl<M: Message> SendScoped<M> for ActorRef<M> {
    #[track_caller]
    fn call_scoped<R: Send + 'static>(
        &self,
        message: impl FnOnce(RpcReplyPort<R>) -> M + Send,
        limit: Option<Duration>,
    ) -> impl Future<Output = Result<CallResult<R>, MessagingErr<M>>> + Send {
        let site = Location::caller();
        async move {
            let (sender, reply) = oneshot();
            let port = match limit {
                Some(limit) => (sender, limit).into(),
                None => sender.into(),
            };
            let (errand, asked) = Errand::ask(("ractor", self.get_id()), site);
            post(self, message(port), errand)?;
            let reply = match limit {
                Some(limit) => timeout(limit, reply).await,
                None => Ok(reply.await),
            };
            match reply {
                Ok(Ok(reply)) => asked
                    .answered()
                    .then_some(CallResult::Success(reply))
                    .ok_or(MessagingErr::InvalidActorType),
                Ok(Err(_)) => Ok(CallResult::SenderError),
                Err(_) => Ok(CallResult::Timeout),
            }
        }
    }

    fn cast_scoped(&self, message: M) -> Result<(), MessagingErr<M>> {
        post(self, message, Errand::tell(("ractor", self.get_id())))
    }
}

fn post<M: Message>(
    actor: &ActorRef<M>,
    message: M,
    errand: Errand,
) -> Result<(), MessagingErr<M>> {
    // One that has yet to start is not listed yet, and one that has stopped fails the send.
    let is_running = || matches!(actor.get_status(), ActorStatus::Running | ActorStatus::Upgrading);
    if is_running() && !LISTED.contains_sync(&actor.get_id()) && is_running() {
        return Err(MessagingErr::InvalidActorType);
    }
    courier::send_with(errand, || actor.send_message(message))
}
