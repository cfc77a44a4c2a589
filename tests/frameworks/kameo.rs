//! Scopes in kameo actors.

#[macro_use]
mod actor_suite;
mod fixture;

use actor_suite::{Form, Job, Kept, Worker};
use fixture::*;
use kameo::error::Infallible;
use kameo::prelude::*;
use scopepool::kameo::{SendScoped, accept_scoped, scope_messages};
use scopepool::{Error, Scope, scoped};
use std::ops::ControlFlow;

/// Defines an actor that runs jobs: `[attributes of its handler] { items of its impl Actor }`.
macro_rules! runner {
    ($name:ident { $($field:ident: $ty:ty = $value:expr)? } [$(#[$attribute:meta])?] { $($items:tt)* }) => {
        struct $name {
            kept: Kept,
            $($field: $ty,)?
        }

        impl Actor for $name {
            type Args = ();
            type Error = Infallible;

            async fn on_start((): (), _: ActorRef<Self>) -> Result<Self, Infallible> {
                Ok(Self { kept: None, $($field: $value)? })
            }

            $($items)*
        }

        accept_scoped!($name);

        impl Message<Job> for $name {
            type Reply = ();

            $(#[$attribute])?
            async fn handle(&mut self, job: Job, _: &mut Context<Self, ()>) {
                self.kept = job.0(self.kept.take()).await;
            }
        }
    };
}

runner!(PerMessage {} [] { scope_messages!(); });
runner!(Elastic {} [] { scope_messages!(elastic); });
runner!(Attribute {} [#[scoped]] {});
runner!(ForLife { life: Scope = Scope::isolated() } [] { scope_messages!(self.life); });
runner!(Survivor { life: Scope = Scope::isolated() } [] {
    scope_messages!(self.life);

    async fn on_panic(
        &mut self,
        _: WeakActorRef<Self>,
        _: PanicError,
    ) -> Result<ControlFlow<ActorStopReason>, Infallible> {
        Ok(ControlFlow::Continue(()))
    }
});

#[derive(Clone)]
enum Address {
    PerMessage(ActorRef<PerMessage>),
    Attribute(ActorRef<Attribute>),
    ForLife(ActorRef<ForLife>),
    /// It takes no scope.
    Other(Recipient<Job>),
}

macro_rules! on_actor {
    ($address:expr, $actor:ident => $call:expr, $other:pat => $otherwise:expr) => {
        match $address {
            Address::PerMessage($actor) => $call,
            Address::Attribute($actor) => $call,
            Address::ForLife($actor) => $call,
            Address::Other($other) => $otherwise,
        }
    };
}

impl Worker for Address {
    fn block_on(test: impl Future<Output = ()>) {
        tokio::runtime::Runtime::new().unwrap().block_on(test);
    }

    async fn start(form: Form) -> Self {
        match form {
            Form::PerMessage => Self::PerMessage(PerMessage::spawn(())),
            Form::Attribute => Self::Attribute(Attribute::spawn(())),
            Form::ForLife => Self::ForLife(ForLife::spawn(())),
        }
    }

    fn tell(&self, job: Job) {
        assert!(
            on_actor!(self, it => it.tell(job).try_send(), it => it.tell(job).try_send()).is_ok()
        );
    }

    fn kill(&self) {
        on_actor!(self, it => it.kill(), it => it.kill());
    }

    async fn tell_scoped(&self, job: Job) {
        assert!(on_actor!(self, it => it.tell_scoped(job).await, _ => unreachable!()).is_ok());
    }

    async fn ask_scoped<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> Option<T> {
        let (job, result) = Job::new(work);
        on_actor!(self, it => it.ask_scoped(job).await.ok(), _ => unreachable!())
            .and(result.await.ok())
    }
}

actor_suite!(Address);

async fn restart_rolls_back<A: Actor<Args = ()> + Message<Job>>() {
    let (mut fixture, parent) = (Fixture::new(1).await, PerMessage::spawn(()));
    let child = Address::Other(A::supervise(&parent, ()).spawn().await.recipient());
    child.ask(panic_in_transaction(fixture.db.clone())).await.unwrap_err();

    fixture.assert_rolled_back().await;
    assert_eq!(child.with_db(&fixture.db, |db| async move { notes(&db).await }).await, ["after"]);
}

#[tokio::test]
async fn a_supervised_restart_rolls_back() {
    in_time(restart_rolls_back::<PerMessage>()).await;
    in_time(restart_rolls_back::<Attribute>()).await;
    in_time(restart_rolls_back::<ForLife>()).await;
}

#[tokio::test]
async fn an_actor_that_survives_a_panic_keeps_its_session_until_it_releases_it() {
    in_time(async {
        let (mut fixture, actor) =
            (Fixture::new(1).await, Address::Other(Survivor::spawn(()).recipient()));
        actor.with_db(&fixture.db, |db| async move { mark_session(&db).await }).await;
        actor.ask(panic_in_transaction(fixture.db.clone())).await.unwrap_err();

        let after = actor.with_db(&fixture.db, |db| async move {
            (is_marked(&db).await, db.release().unwrap())
        });
        assert_eq!(after.await, (true, true));
        fixture.assert_rolled_back().await;
    })
    .await;
}

#[tokio::test]
async fn an_actor_that_is_run_inside_a_transaction_stays_out_of_it() {
    let Fixture { db, .. } = &Fixture::new(2).await;
    let caller = db.transaction(|| async {
        write(db, "uncommitted").await?;
        let prepared = PerMessage::prepare();
        let actor = Address::Other(prepared.actor_ref().clone().recipient());
        tokio::select! {
            _ = prepared.run(()) => panic!("the actor stopped"),
            seen = actor.with_db(db, |db| async move { notes(&db).await }) => Ok::<_, Error>(seen),
        }
    });
    assert!(in_time(caller).await.unwrap().is_empty());
}

#[tokio::test]
async fn each_message_can_be_elastic() {
    let (Fixture { db, .. }, actor) =
        (&Fixture::new(1).await, Address::Other(Elastic::spawn(()).recipient()));
    assert!(in_time(actor.with_db(db, is_elastic)).await);
    assert!(!actor.with_db(db, |db| async move { is_marked(&db).await }).await);
}

/// A generic actor, whose handler fails.
struct Refuser<T>(T);

impl<T: Send + 'static> Actor for Refuser<T> {
    type Args = Self;
    type Error = Infallible;

    async fn on_start(refuser: Self, _: ActorRef<Self>) -> Result<Self, Infallible> {
        Ok(refuser)
    }
}

accept_scoped!([T: Send + 'static] Refuser<T>);

impl<T: Send + 'static> Message<u8> for Refuser<T> {
    type Reply = Result<(), u8>;

    async fn handle(&mut self, number: u8, _: &mut Context<Self, Self::Reply>) -> Self::Reply {
        Err(number)
    }
}

#[tokio::test]
async fn errors_are_those_of_ask_and_tell() {
    let actor = Refuser::spawn(Refuser(()));
    assert_eq!(actor.ask_scoped(1).await, Err(SendError::HandlerError(1)));
    actor.tell_scoped(2).await.unwrap();
    in_time(actor.wait_for_shutdown()).await;
    assert_eq!(actor.ask_scoped(3).await, Err(SendError::ActorNotRunning(3)));
}
