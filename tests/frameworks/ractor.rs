//! Scopes in ractor actors. ractor's macro lets these compile with and without its `async-trait`.

#[macro_use]
mod actor_suite;
mod fixture;

use actor_suite::{FORMS, Form, Job, Kept, Worker};
use fixture::*;
use ractor::{
    Actor, ActorCell, ActorProcessingErr, ActorRef, MessagingErr, RpcReplyPort, SupervisionEvent,
};
use scopepool::ractor::{ScopedActor, SendScoped};
use scopepool::{Error, scoped};
use tokio::sync::mpsc;

type Outcome<T = ()> = Result<T, ActorProcessingErr>;

async fn run(job: Option<Job>, kept: Kept) -> Outcome<Kept> {
    Ok(match job {
        Some(job) => job.0(kept).await,
        None => kept,
    })
}

/// Its argument is a job for `pre_start`.
struct Runner;

#[ractor::actor(message = Job, state = Kept, arguments = Option<Job>)]
impl Runner {
    async fn pre_start(&self, _: ActorRef<Job>, job: Option<Job>) -> Outcome<Kept> {
        run(job, None).await
    }

    async fn handle(&self, _: ActorRef<Job>, job: Job, kept: &mut Kept) -> Outcome {
        *kept = run(Some(job), kept.take()).await?;
        Ok(())
    }
}

struct AttributeRunner;

#[ractor::actor(message = Job, state = Kept, arguments = Option<Job>)]
impl AttributeRunner {
    #[scoped(isolated)]
    async fn pre_start(&self, _: ActorRef<Job>, job: Option<Job>) -> Outcome<Kept> {
        run(job, None).await
    }

    #[scoped]
    async fn handle(&self, _: ActorRef<Job>, job: Job, kept: &mut Kept) -> Outcome {
        *kept = run(Some(job), kept.take()).await?;
        Ok(())
    }
}

async fn spawn(form: Form, pre_start: Option<Job>) -> ActorRef<Job> {
    let spawned = match form {
        Form::PerMessage => Actor::spawn(None, ScopedActor::new(Runner), pre_start).await,
        Form::Attribute => Actor::spawn(None, AttributeRunner, pre_start).await,
        Form::ForLife => Actor::spawn(None, ScopedActor::for_life(Runner), pre_start).await,
    };
    spawned.unwrap().0
}

impl Worker for ActorRef<Job> {
    const CARRYING: &[Form] = &[Form::PerMessage, Form::ForLife];

    fn block_on(test: impl Future<Output = ()>) {
        tokio::runtime::Runtime::new().unwrap().block_on(test);
    }

    async fn start(form: Form) -> Self {
        spawn(form, None).await
    }

    fn tell(&self, job: Job) {
        self.cast(job).unwrap();
    }

    fn kill(&self) {
        ActorCell::kill(self);
    }

    async fn tell_scoped(&self, job: Job) {
        self.cast_scoped(job).unwrap();
    }

    async fn ask_scoped<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> Option<T> {
        let job = |port: RpcReplyPort<T>| Job::new(async { port.send(work.await).is_ok() }).0;
        self.call_scoped(job, None).await.ok()?.success_or(()).ok()
    }
}

actor_suite!(ActorRef<Job>);

/// Starts a child, and another whenever that fails, and announces each.
struct Parent {
    form: Form,
    children: mpsc::UnboundedSender<ActorRef<Job>>,
}

#[ractor::actor(message = ())]
impl Parent {
    async fn start_child(&self, myself: ActorRef<()>) -> Outcome {
        let child = spawn(self.form, None).await;
        child.link(myself.get_cell());
        self.children.send(child).map_err(|_| "the test has ended".into())
    }

    async fn post_start(&self, myself: ActorRef<()>, _: &mut ()) -> Outcome {
        self.start_child(myself).await
    }

    async fn handle_supervisor_evt(
        &self,
        myself: ActorRef<()>,
        event: SupervisionEvent,
        _: &mut (),
    ) -> Outcome {
        match event {
            SupervisionEvent::ActorFailed(..) => self.start_child(myself).await,
            _ => Ok(()),
        }
    }
}

#[tokio::test]
async fn a_supervised_restart_rolls_back() {
    in_time(async {
        for form in FORMS {
            let (mut fixture, (children, mut started)) =
                (Fixture::new(1).await, mpsc::unbounded_channel());
            Actor::spawn(None, ScopedActor::new(Parent { form, children }), ()).await.unwrap();
            let first = started.recv().await.unwrap();
            first.ask(panic_in_transaction(fixture.db.clone())).await.unwrap_err();

            let second = started.recv().await.unwrap();
            fixture.assert_rolled_back().await;
            let seen = second.with_db(&fixture.db, |db| async move { notes(&db).await });
            assert_eq!(seen.await, ["after"]);
        }
    })
    .await;
}

#[tokio::test]
async fn pre_start_does_not_capture_the_callers_connection() {
    let Fixture { db, .. } = &Fixture::new(2).await;
    let look = || {
        let db = db.clone();
        Job::new(async move { (db.in_transaction(), notes(&db).await.len()) })
    };
    let caller = db.transaction(|| async {
        write(db, "uncommitted").await?;

        let (job, seen) = look();
        Actor::spawn(None, Runner, Some(job)).await.unwrap();
        assert_eq!(seen.await.unwrap(), (true, 1), "a bare actor does capture it");

        for form in FORMS {
            let (job, seen) = look();
            spawn(form, Some(job)).await;
            assert_eq!(seen.await.unwrap(), (false, 0), "{form:?}");
        }
        Ok::<_, Error>(())
    });
    in_time(caller).await.unwrap();
}

#[tokio::test]
async fn a_session_from_pre_start_outlives_the_task_that_spawned_the_actor() {
    let mut fixture = Fixture::new(1).await;
    let db = fixture.db.clone();
    let spawner = scopepool::spawn(async move {
        let marked = db.clone();
        let (job, _) = Job::new(async move { mark_session(&marked).await });
        let actor = spawn(Form::ForLife, Some(job)).await;
        // On this one thread, the actor's own task has not run yet.
        assert_ne!(db.snapshot().holders[0].task, Some(tokio::task::id()));
        actor
    });
    let actor = in_time(spawner).await.unwrap();
    assert!(actor.with_db(&fixture.db, |db| async move { is_marked(&db).await }).await);
    fixture.assert_no_report();
}

#[tokio::test]
async fn an_actor_that_keeps_its_connection_can_release_it() {
    let (fixture, actor) = (Fixture::new(1).await, spawn(Form::ForLife, None).await);
    actor.with_db(&fixture.db, |db| async move { mark_session(&db).await }).await;
    assert!(actor.with_db(&fixture.db, |db| async move { db.release().unwrap() }).await);
    assert!(!is_marked(&fixture.db).await);
}

/// Tells, from each of its other hooks, whether that ran in a scope.
struct Hooks {
    db: Db,
    seen: mpsc::UnboundedSender<(&'static str, bool)>,
}

#[ractor::actor(message = ())]
impl Hooks {
    async fn look(&self, hook: &'static str) -> Outcome {
        mark_session(&self.db).await;
        Ok(self.seen.send((hook, is_marked(&self.db).await))?)
    }

    async fn post_start(&self, _: ActorRef<()>, _: &mut ()) -> Outcome {
        self.look("post_start").await
    }

    async fn handle_supervisor_evt(
        &self,
        _: ActorRef<()>,
        _: SupervisionEvent,
        _: &mut (),
    ) -> Outcome {
        self.look("handle_supervisor_evt").await
    }

    async fn post_stop(&self, _: ActorRef<()>, _: &mut ()) -> Outcome {
        self.look("post_stop").await
    }
}

#[tokio::test]
async fn every_other_hook_is_a_scope() {
    in_time(async {
        let (fixture, (seen, mut hooks)) = (Fixture::new(1).await, mpsc::unbounded_channel());
        let parent = ScopedActor::new(Hooks { db: fixture.db.clone(), seen });
        let (parent, _) = Actor::spawn(None, parent, ()).await.unwrap();
        assert_eq!(hooks.recv().await, Some(("post_start", true)));
        Actor::spawn_linked(None, Runner, None, parent.get_cell()).await.unwrap();
        assert_eq!(hooks.recv().await, Some(("handle_supervisor_evt", true)));
        parent.stop(None);
        assert_eq!(hooks.recv().await, Some(("post_stop", true)));
    })
    .await;
}

#[tokio::test]
async fn each_message_or_a_whole_life_can_be_elastic() {
    for (actor, keeps_state) in
        [(ScopedActor::new(Runner), false), (ScopedActor::for_life(Runner), true)]
    {
        let Fixture { db, .. } = &Fixture::new(1).await;
        let (actor, _) = Actor::spawn(None, actor.elastic(), None).await.unwrap();
        assert!(in_time(actor.with_db(db, is_elastic)).await);
        assert_eq!(actor.with_db(db, |db| async move { is_marked(&db).await }).await, keeps_state);
    }
}

#[tokio::test]
async fn an_actor_without_the_wrapper_is_sent_nothing() {
    let bare = spawn(Form::Attribute, None).await;
    in_time(bare.ask(async {})).await.unwrap();
    let (job, has_run) = Job::new(async {});
    assert!(matches!(bare.cast_scoped(job), Err(MessagingErr::InvalidActorType)));
    has_run.await.unwrap_err();
}

#[tokio::test]
async fn the_handler_runs_in_the_senders_span() {
    use tracing::Instrument;
    let _default = tracing::subscriber::set_default(tracing_subscriber::registry());
    let (actor, span) = (spawn(Form::PerMessage, None).await, tracing::info_span!("order"));
    let inside = actor.ask_scoped(async { tracing::Span::current().id() }).instrument(span.clone());
    assert_eq!(in_time(inside).await.unwrap(), span.id());
}
