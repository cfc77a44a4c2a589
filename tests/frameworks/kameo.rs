//! Scopes in kameo actors.

#[macro_use]
mod actor_suite;
mod fixture;

use actor_suite::{Form, Job, Kept, Worker};
use fixture::*;
use kameo::error::Infallible;
use kameo::prelude::*;
use scopepool::kameo::scope_messages;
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

impl Worker for Recipient<Job> {
    fn block_on(test: impl Future<Output = ()>) {
        tokio::runtime::Runtime::new().unwrap().block_on(test);
    }

    async fn start(form: Form) -> Self {
        match form {
            Form::PerMessage => PerMessage::spawn(()).recipient(),
            Form::Attribute => Attribute::spawn(()).recipient(),
            Form::ForLife => ForLife::spawn(()).recipient(),
        }
    }

    fn tell(&self, job: Job) {
        assert!(Recipient::tell(self, job).try_send().is_ok());
    }

    fn kill(&self) {
        Recipient::kill(self);
    }
}

actor_suite!(Recipient<Job>);

async fn restart_rolls_back<A: Actor<Args = ()> + Message<Job>>() {
    let (mut fixture, parent) = (Fixture::new(1).await, PerMessage::spawn(()));
    let child = A::supervise(&parent, ()).spawn().await.recipient::<Job>();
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
        let (mut fixture, actor) = (Fixture::new(1).await, Survivor::spawn(()).recipient::<Job>());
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
        let actor = prepared.actor_ref().clone().recipient::<Job>();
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
        (&Fixture::new(1).await, Elastic::spawn(()).recipient::<Job>());
    assert!(in_time(actor.with_db(db, is_elastic)).await);
    assert!(!actor.with_db(db, |db| async move { is_marked(&db).await }).await);
}
