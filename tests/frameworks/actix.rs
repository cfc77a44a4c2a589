//! Scopes in actix actors.

#[macro_use]
mod actor_suite;
mod fixture;

use actix::fut::wrap_future;
use actix::prelude::*;
use actor_suite::{FORMS, Form, Job, Kept, Worker};
use fixture::*;
use scopepool::actix::{ActorScope, ScopeExt, SendScoped, accept_scoped};
use scopepool::{Error, scoped};
use tokio::sync::oneshot;

struct Runner {
    kept: Kept,
    life: ActorScope,
    restarts: u32,
}

impl Runner {
    fn new() -> Self {
        Self { kept: None, life: ActorScope::new(), restarts: 0 }
    }

    fn run(&mut self, job: Job) -> impl ActorFuture<Self, Output = ()> + use<> {
        job.0(self.kept.take()).into_actor(self).map(|kept, runner, _| runner.kept = kept)
    }
}

impl Actor for Runner {
    type Context = Context<Self>;
}

accept_scoped!(Runner);

impl Supervised for Runner {
    fn restarting(&mut self, _: &mut Context<Self>) {
        // A restart keeps the actor's value, and with it the old scope.
        self.life = ActorScope::new();
        self.restarts += 1;
    }
}

macro_rules! messages {
    ($($name:ident $(($field:ty))? -> $result:ty;)*) => {$(
        struct $name $(($field))?;
        impl Message for $name {
            type Result = $result;
        }
    )*};
}

messages! {
    PerMessage(Job) -> ();
    Attribute(Job) -> ();
    ForLife(Job) -> ();
    Stop -> ();
    Restarts -> u32;
    Plain(Db) -> bool;
    Chained(Db) -> bool;
    Atomic(Db) -> bool;
    Wrapped(Db) -> bool;
    Elastic(Db) -> bool;
    Bare(Db) -> bool;
    Hidden(Db) -> bool;
    WithChore(Db) -> bool;
}

impl Handler<PerMessage> for Runner {
    type Result = ResponseActFuture<Self, ()>;

    fn handle(&mut self, PerMessage(job): PerMessage, _: &mut Context<Self>) -> Self::Result {
        self.run(job).scoped().boxed_local()
    }
}

impl Handler<Attribute> for Runner {
    type Result = ResponseActFuture<Self, ()>;

    #[scoped]
    fn handle(&mut self, Attribute(job): Attribute, _: &mut Context<Self>) -> Self::Result {
        Box::pin(job.0(self.kept.take()).into_actor(self).map(|kept, runner, _| runner.kept = kept))
    }
}

impl Handler<ForLife> for Runner {
    type Result = ResponseActFuture<Self, ()>;

    fn handle(&mut self, ForLife(job): ForLife, _: &mut Context<Self>) -> Self::Result {
        let work = self.run(job);
        self.life.run(work).boxed_local()
    }
}

impl Handler<Stop> for Runner {
    type Result = ();

    fn handle(&mut self, _: Stop, context: &mut Context<Self>) {
        context.stop();
    }
}

impl Handler<Restarts> for Runner {
    type Result = u32;

    fn handle(&mut self, _: Restarts, _: &mut Context<Self>) -> u32 {
        self.restarts
    }
}

async fn keeps_its_session(db: Db) -> bool {
    mark_session(&db).await;
    is_marked(&db).await
}

impl Handler<Plain> for Runner {
    type Result = ResponseFuture<bool>;

    #[scoped]
    fn handle(&mut self, Plain(db): Plain, _: &mut Context<Self>) -> Self::Result {
        Box::pin(async move { keeps_its_session(db).await })
    }
}

impl Handler<Chained> for Runner {
    type Result = ResponseActFuture<Self, bool>;

    #[scoped(isolated)]
    fn handle(&mut self, Chained(db): Chained, _: &mut Context<Self>) -> Self::Result {
        keeps_its_session(db.clone())
            .into_actor(self)
            .then(|_, runner, _| async move { is_marked(&db).await }.into_actor(runner))
            .boxed_local()
    }
}

impl Handler<Atomic> for Runner {
    type Result = AtomicResponse<Self, bool>;

    #[scoped]
    fn handle(&mut self, Atomic(db): Atomic, _: &mut Context<Self>) -> Self::Result {
        AtomicResponse::new(keeps_its_session(db).into_actor(self).boxed_local())
    }
}

impl Handler<Wrapped> for Runner {
    type Result = ActorResponse<Self, bool>;

    #[scoped]
    fn handle(&mut self, Wrapped(db): Wrapped, _: &mut Context<Self>) -> Self::Result {
        ActorResponse::r#async(wrap_future::<_, Self>(keeps_its_session(db)))
    }
}

impl Handler<Elastic> for Runner {
    type Result = ResponseActFuture<Self, bool>;

    #[scoped(elastic)]
    fn handle(&mut self, Elastic(db): Elastic, _: &mut Context<Self>) -> Self::Result {
        is_elastic(db).into_actor(self).boxed_local()
    }
}

impl Handler<Bare> for Runner {
    type Result = ResponseFuture<bool>;

    fn handle(&mut self, Bare(db): Bare, _: &mut Context<Self>) -> Self::Result {
        Box::pin(keeps_its_session(db))
    }
}

impl Handler<Hidden> for Runner {
    type Result = AtomicResponse<Self, bool>;

    fn handle(&mut self, Hidden(db): Hidden, _: &mut Context<Self>) -> Self::Result {
        AtomicResponse::new(keeps_its_session(db).into_actor(self).boxed_local())
    }
}

impl Handler<WithChore> for Runner {
    type Result = AtomicResponse<Self, bool>;

    fn handle(&mut self, WithChore(db): WithChore, context: &mut Context<Self>) -> Self::Result {
        let response = keeps_its_session(db).into_actor(self).scoped().boxed_local();
        context.spawn(async {}.into_actor(self).scoped());
        AtomicResponse::new(response)
    }
}

#[derive(Clone)]
struct Address(Addr<Runner>, Form);

impl Worker for Address {
    fn block_on(test: impl Future<Output = ()>) {
        System::new().block_on(test);
    }

    async fn start(form: Form) -> Self {
        Self(Runner::new().start(), form)
    }

    fn tell(&self, job: Job) {
        match self.1 {
            Form::PerMessage => self.0.do_send(PerMessage(job)),
            Form::Attribute => self.0.do_send(Attribute(job)),
            Form::ForLife => self.0.do_send(ForLife(job)),
        }
    }

    fn kill(&self) {
        self.0.do_send(Stop);
    }

    async fn tell_scoped(&self, job: Job) {
        match self.1 {
            Form::PerMessage => self.0.do_send_scoped(PerMessage(job)),
            Form::Attribute => self.0.do_send_scoped(Attribute(job)),
            Form::ForLife => self.0.do_send_scoped(ForLife(job)),
        }
    }

    async fn ask_scoped<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> Option<T> {
        let (job, result) = Job::new(work);
        let answer = match self.1 {
            Form::PerMessage => self.0.send_scoped(PerMessage(job)).await,
            Form::Attribute => self.0.send_scoped(Attribute(job)).await,
            Form::ForLife => self.0.send_scoped(ForLife(job)).await,
        };
        answer.ok().and(result.await.ok())
    }
}

actor_suite!(Address);

#[test]
fn the_attribute_covers_each_kind_of_response() {
    Address::block_on(in_time(async {
        let (Fixture { db, .. }, runner) = (&Fixture::new(1).await, Runner::new().start());
        assert!(runner.send(Plain(db.clone())).await.unwrap());
        assert!(runner.send(Chained(db.clone())).await.unwrap());
        assert!(runner.send(Atomic(db.clone())).await.unwrap());
        assert!(runner.send(Wrapped(db.clone())).await.unwrap());
        assert!(!is_marked(db).await);
    }));
}

#[test]
fn a_supervised_restart_rolls_back() {
    Address::block_on(in_time(async {
        for form in FORMS {
            let mut fixture = Fixture::new(1).await;
            let worker = Address(Supervisor::start(|_| Runner::new()), form);
            let (work, has_written) = stuck_transaction(&fixture.db);
            let result = worker.ask(work);
            has_written.await.unwrap();
            worker.kill();
            result.await.unwrap_err();

            assert_eq!(worker.0.send(Restarts).await.unwrap(), 1);
            fixture.assert_rolled_back().await;
            let seen = worker.with_db(&fixture.db, |db| async move { notes(&db).await });
            assert_eq!(seen.await, ["after"]);
        }
    }));
}

#[test]
fn handlers_interleaved_in_one_task_never_share_a_transaction() {
    Address::block_on(in_time(async {
        for form in [Form::PerMessage, Form::Attribute] {
            let (fixture, worker) = (Fixture::new(2).await, Address::start(form).await);
            let ((written, has_written), (resume, resumed)) =
                (oneshot::channel(), oneshot::channel());
            let db = fixture.db.clone();
            let first = worker.ask(async move {
                let body = async {
                    write(&db, "first").await?;
                    written.send(tokio::task::id()).unwrap();
                    resumed.await.unwrap();
                    Ok::<_, Error>(())
                };
                db.transaction_with().run_once(body).await
            });
            let first_task = has_written.await.unwrap();

            let second = worker.with_db(&fixture.db, |db| async move {
                let was_in_transaction = db.in_transaction();
                let read = async { Ok::<_, Error>(notes(&db).await) };
                let seen = db.transaction_with().read_only().run_once(read).await.unwrap();
                (tokio::task::id(), was_in_transaction, seen)
            });
            assert_eq!(second.await, (first_task, false, vec![]));

            resume.send(()).unwrap();
            first.await.unwrap().unwrap();
            assert_eq!(notes(&fixture.db).await, ["first"]);
        }
    }));
}

#[test]
fn a_handler_in_the_actors_own_scope_waits_for_anothers_transaction() {
    Address::block_on(in_time(async {
        let (fixture, worker) = (Fixture::new(1).await, Address::start(Form::ForLife).await);
        let (db, (work, has_written)) = (fixture.db.clone(), stuck_transaction(&fixture.db));
        let (work, cancel) = futures::future::abortable(work);
        let first = worker.ask(work);
        has_written.await.unwrap();

        let seen = worker.ask(async move {
            let mut reading = Box::pin(notes(&db));
            assert!(futures::poll!(&mut reading).is_pending());
            cancel.abort();
            reading.await
        });
        assert!(seen.await.unwrap().is_empty());
        first.await.unwrap().unwrap_err();
    }));
}

#[test]
fn one_pool_serves_several_arbiters_and_survives_one_stopping() {
    Address::block_on(in_time(async {
        let mut fixture = Fixture::with(|builder| builder.max_size(1).own_thread()).await;
        let [(doomed, first), (survivor, second)] = [(); 2].map(|()| {
            let arbiter = Arbiter::new();
            let runner = Runner::start_in_arbiter(&arbiter.handle(), |_| Runner::new());
            (arbiter, Address(runner, Form::PerMessage))
        });
        let (work, has_written) = stuck_transaction(&fixture.db);
        let stuck = first.ask(work);
        has_written.await.unwrap();

        let (db, (queued, is_queued)) = (fixture.db.clone(), oneshot::channel());
        let waiter = second.ask(async move {
            let mut writing = Box::pin(write(&db, "survivor"));
            assert!(futures::poll!(&mut writing).is_pending());
            queued.send(db.status().waiting).unwrap();
            writing.await
        });
        assert_eq!(is_queued.await.unwrap(), 1);

        doomed.stop();
        doomed.join().unwrap();
        stuck.await.unwrap_err();
        waiter.await.unwrap().unwrap();
        assert_eq!(notes(&fixture.db).await, ["survivor"]);
        fixture.assert_no_report();
        survivor.stop();
        survivor.join().unwrap();
    }));
}

#[test]
fn a_handler_or_a_whole_life_can_be_elastic() {
    Address::block_on(in_time(async {
        let Fixture { db, .. } = &Fixture::new(1).await;
        let runner = Runner { life: ActorScope::elastic(), ..Runner::new() }.start();
        assert!(runner.send(Elastic(db.clone())).await.unwrap());
        let worker = Address(runner, Form::ForLife);
        assert!(worker.with_db(db, is_elastic).await);
        assert!(worker.with_db(db, |db| async move { is_marked(&db).await }).await);
    }));
}

#[test]
fn each_kind_of_response_gets_the_senders_scope_or_is_refused() {
    Address::block_on(in_time(async {
        let (Fixture { db, .. }, runner) = (&Fixture::new(1).await, Runner::new().start());
        macro_rules! leaves_its_mark {
            ($($message:ident),*) => {$(
                let body = || async { Ok::<_, Error>(runner.send_scoped($message(db.clone())).await.unwrap() && is_marked(db).await) };
                assert!(db.transaction(body).await.unwrap(), stringify!($message));
            )*};
        }
        leaves_its_mark!(Plain, Bare, Atomic, Wrapped, WithChore);
        let body =
            || async { Ok::<_, Error>(runner.send_scoped(Hidden(db.clone())).await.unwrap_err()) };
        let error = db.transaction(body).await.unwrap_err();
        assert!(error.to_string().contains("Put #[scoped] on the handler"), "{error}");
        assert_eq!(runner.send_scoped(Restarts).await, Ok(0));
    }));
}
