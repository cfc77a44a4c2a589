//! What must hold in every actor framework.

use crate::fixture::*;
use futures::FutureExt;
use futures::future::{BoxFuture, Either, join_all, select};
use scopepool::driver::{Effect, Sessions};
use scopepool::sqlite::{Sqlite, rusqlite};
use scopepool::{Conn, Driver, Error, ErrorKind, Pool, ReportKind, Session, lend};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use tokio::sync::oneshot;

/// An actor's state.
pub type Kept = Option<Conn<Sqlite>>;

/// A message that carries its handler's body, from the old state to the new.
pub struct Job(pub Box<dyn FnOnce(Kept) -> BoxFuture<'static, Kept> + Send>);

impl Job {
    /// The job, and its result. That is an error if the handler panics or is dropped.
    pub fn new<T: Send + 'static>(
        work: impl Future<Output = T> + Send + 'static,
    ) -> (Self, oneshot::Receiver<T>) {
        let (reply, result) = oneshot::channel();
        let body = |kept| {
            async {
                drop(reply.send(work.await));
                kept
            }
            .boxed()
        };
        (Self(Box::new(body)), result)
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Form {
    PerMessage,
    /// `#[scoped]` on the handler.
    Attribute,
    ForLife,
}

pub const FORMS: [Form; 3] = [Form::PerMessage, Form::Attribute, Form::ForLife];
const MESSAGE_FORMS: [Form; 2] = [Form::PerMessage, Form::Attribute];

/// The address of an actor that runs jobs.
pub trait Worker: Clone + Send + Sync + 'static {
    /// The forms that take a sender's scope.
    const CARRYING: &[Form] = &FORMS;

    fn block_on(test: impl Future<Output = ()>);
    async fn start(form: Form) -> Self;
    fn tell(&self, job: Job);
    fn kill(&self);
    async fn tell_scoped(&self, job: Job);
    /// `None` if there is no answer.
    fn ask_scoped<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> impl Future<Output = Option<T>> + Send;

    fn ask<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> oneshot::Receiver<T> {
        let (job, result) = Job::new(work);
        self.tell(job);
        result
    }

    /// Runs `work` in a handler, with a clone of the pool.
    async fn with_db<F>(&self, db: &Db, work: impl FnOnce(Db) -> F) -> F::Output
    where
        F: Future<Output: Send> + Send + 'static,
    {
        self.ask(work(db.clone())).await.unwrap()
    }
}

macro_rules! actor_suite {
    ($worker:ty) => {
        actor_suite!($worker:
            a_thousand_actors_on_four_connections_all_finish,
            a_message_keeps_one_session_and_an_idle_actor_none,
            an_actor_can_keep_one_session_for_life,
            a_panic_rolls_back,
            a_kill_rolls_back,
            a_handle_kept_in_the_state_is_revoked_and_reported,
            asking_while_holding_the_last_connection_names_the_holder,
            a_lent_scope_brings_the_other_actor_into_the_transaction,
            an_ask_takes_the_transaction_through_a_chain_of_actors,
            a_transaction_that_runs_again_asks_again,
            a_tell_leaves_the_transaction_behind,
            both_take_the_session_along,
            an_ask_that_is_cancelled_in_the_mailbox_does_not_run,
            half_of_a_handlers_work_is_never_committed
        );
    };
    ($worker:ty: $($name:ident),*) => {$(
        #[test]
        fn $name() {
            <$worker>::block_on(fixture::in_time(actor_suite::$name::<$worker>()));
        }
    )*};
}

pub async fn a_thousand_actors_on_four_connections_all_finish<W: Worker>() {
    let mut fixture = Fixture::new(4).await;
    let workers = join_all((0..1000).map(|_| W::start(Form::PerMessage))).await;
    let sizes = join_all(workers.iter().map(|worker| {
        worker.with_db(&fixture.db, |db| async move {
            db.transaction(|| write(&db, "done")).await.unwrap();
            db.status().size
        })
    }));
    assert_eq!(sizes.await.into_iter().max(), Some(4));
    assert_eq!(notes(&fixture.db).await.len(), 1000);
    // An actor replies a moment before its message's scope ends. A leak ends in the test's timeout.
    while fixture.db.status().in_use > 0 {
        tokio::task::yield_now().await;
    }
    fixture.assert_no_report();
}

pub async fn a_message_keeps_one_session_and_an_idle_actor_none<W: Worker>() {
    for form in MESSAGE_FORMS {
        let (mut fixture, worker) = (Fixture::new(1).await, W::start(form).await);
        let within = worker.with_db(&fixture.db, |db| async move {
            mark_session(&db).await;
            is_marked(&db).await
        });
        assert!(within.await, "{form:?}");
        assert!(!is_marked(&fixture.db).await, "{form:?}");
        fixture.assert_no_report();
    }
}

pub async fn an_actor_can_keep_one_session_for_life<W: Worker>() {
    let (mut fixture, worker) = (Fixture::new(1).await, W::start(Form::ForLife).await);
    worker.with_db(&fixture.db, |db| async move { mark_session(&db).await }).await;
    assert!(worker.with_db(&fixture.db, |db| async move { is_marked(&db).await }).await);
    assert_eq!(fixture.db.status().in_use, 1);

    worker.kill();
    assert!(!is_marked(&fixture.db).await);
    fixture.assert_no_report();
}

pub async fn a_panic_rolls_back<W: Worker>() {
    for form in FORMS {
        let (mut fixture, worker) = (Fixture::new(1).await, W::start(form).await);
        worker.ask(panic_in_transaction(fixture.db.clone())).await.unwrap_err();
        fixture.assert_rolled_back().await;
    }
}

pub async fn a_kill_rolls_back<W: Worker>() {
    for form in FORMS {
        let (mut fixture, worker) = (Fixture::new(1).await, W::start(form).await);
        let (work, has_written) = stuck_transaction(&fixture.db);
        let result = worker.ask(work);
        has_written.await.unwrap();
        worker.kill();
        result.await.unwrap_err();
        fixture.assert_rolled_back().await;
    }
}

pub async fn a_handle_kept_in_the_state_is_revoked_and_reported<W: Worker>() {
    for form in MESSAGE_FORMS {
        let (mut fixture, worker) = (Fixture::new(1).await, W::start(form).await);
        let db = fixture.db.clone();
        let (keep, line) = (async move { Some(db.conn().await.unwrap()) }, line!());
        worker.tell(Job(Box::new(|_| keep.boxed())));

        let report = fixture.reports.recv().await.unwrap();
        assert_eq!((report.kind, report.revoked), (ReportKind::HandleLeaked, true));
        assert!(report.to_string().contains(&format!("{}:{line}", file!())), "{report}");
        write(&fixture.db, "the connection is free").await.unwrap();

        let (reply, result) = oneshot::channel();
        let reuse = |kept: Kept| async {
            reply.send(kept.unwrap().execute("delete from notes", &[]).await).unwrap();
            None
        };
        worker.tell(Job(Box::new(move |kept| reuse(kept).boxed())));
        assert_eq!(result.await.unwrap().unwrap_err().kind(), ErrorKind::Revoked);
    }
}

pub async fn asking_while_holding_the_last_connection_names_the_holder<W: Worker>() {
    let wait = Duration::from_secs(2);
    let fixture = Fixture::with(|builder| builder.max_size(1).checkout_timeout(wait)).await;
    let (caller, callee) = (W::start(Form::PerMessage).await, W::start(Form::PerMessage).await);
    let asking = caller.with_db(&fixture.db, |db| async move {
        let (_held, line) = (db.conn().await.unwrap(), line!());
        (callee.ask(async move { write(&db, "callee").await }).await.unwrap(), line)
    });
    let (result, line) = asking.await;
    let error = result.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Busy);
    assert!(error.to_string().contains(&format!("held by {}:{line}", file!())), "{error}");
}

pub async fn a_lent_scope_brings_the_other_actor_into_the_transaction<W: Worker>() {
    for (form, commits) in FORMS.into_iter().flat_map(|form| [(form, true), (form, false)]) {
        let mut fixture = Fixture::new(1).await;
        let (caller, callee) = (W::start(Form::PerMessage).await, W::start(form).await);
        let outcome = caller.with_db(&fixture.db, |db| async move {
            db.transaction(|| async {
                write(&db, "caller").await?;
                let lent_db = db.clone();
                let work = lend().run(async move { write(&lent_db, "callee").await });
                callee.ask(work).await.unwrap()?;
                assert_eq!(notes(&db).await, ["caller", "callee"]);
                if commits { Ok(()) } else { Err(Error::new(ErrorKind::Statement, "declined")) }
            })
            .await
        });
        assert_eq!(outcome.await.is_ok(), commits);
        let expected: &[&str] = if commits { &["caller", "callee"] } else { &[] };
        assert_eq!(notes(&fixture.db).await, expected, "{form:?}");
        fixture.assert_no_report();
    }
}

/// Asks a worker to write a note.
async fn ask_to_write<W: Worker>(worker: &W, db: &Db, text: &'static str) -> Result<(), Error> {
    let db = db.clone();
    worker.ask_scoped(async move { write(&db, text).await }).await.expect("no answer")
}

pub async fn an_ask_takes_the_transaction_through_a_chain_of_actors<W: Worker>() {
    for (form, commits) in W::CARRYING.iter().flat_map(|form| [(*form, true), (*form, false)]) {
        let mut fixture = Fixture::new(1).await;
        let (db, middle, last) = (&fixture.db, W::start(form).await, W::start(form).await);
        let outcome = db.transaction(|| async {
            write(db, "caller").await?;
            let (db, last) = (db.clone(), last.clone());
            let relay = async move {
                write(&db, "middle").await.and(ask_to_write(&last, &db, "last").await)
            };
            middle.ask_scoped(relay).await.unwrap()?;
            if commits { Ok(()) } else { Err(Error::new(ErrorKind::Statement, "declined")) }
        });
        assert_eq!(outcome.await.is_ok(), commits);
        let expected: &[&str] = if commits { &["caller", "middle", "last"] } else { &[] };
        assert_eq!(notes(db).await, expected, "{form:?}");
        fixture.assert_no_report();
    }
}

pub async fn a_transaction_that_runs_again_asks_again<W: Worker>() {
    let (fixture, worker, mut attempts) =
        (Fixture::new(1).await, W::start(Form::PerMessage).await, 0);
    let body = || {
        attempts += 1;
        let (db, is_first) = (fixture.db.clone(), attempts == 1);
        let work = worker.ask_scoped(async move {
            write(&db, "asked").await?;
            let busy = rusqlite::Error::SqliteFailure(
                rusqlite::ffi::Error::new(rusqlite::ffi::SQLITE_BUSY),
                None,
            );
            db.call(move |_| if is_first { Err(busy) } else { Ok(()) }).await
        });
        async { work.await.unwrap() }
    };
    fixture.db.transaction(body).await.unwrap();
    assert_eq!((attempts, notes(&fixture.db).await), (2, vec!["asked".to_owned()]));
}

pub async fn a_tell_leaves_the_transaction_behind<W: Worker>() {
    let (fixture, worker) = (Fixture::new(2).await, W::start(Form::PerMessage).await);
    let body = || async {
        let db = fixture.db.clone();
        let (job, is_inside) = Job::new(async move { db.in_transaction() });
        worker.tell_scoped(job).await;
        Ok::<_, Error>(is_inside.await.unwrap())
    };
    assert!(!fixture.db.transaction(body).await.unwrap());
}

/// On a driver that has sessions, and no server.
pub async fn both_take_the_session_along<W: Worker>() {
    let db = Pool::builder(Tenanted).require_session(true).build().unwrap();
    let tenant =
        |db: Pool<Tenanted>| async move { db.run(async |tenant| Ok(tenant.clone())).await };
    for form in W::CARRYING {
        let worker = W::start(*form).await;
        let as_acme = db.with_session(Session::new().set("app.tenant", "acme"), async {
            let (job, told) = Job::new(tenant(db.clone()));
            worker.tell_scoped(job).await;
            [told.await.unwrap(), worker.ask_scoped(tenant(db.clone())).await.unwrap()]
        });
        assert_eq!(as_acme.await.map(Result::unwrap), ["acme"; 2], "{form:?}");
        let plain = worker.ask(tenant(db.clone())).await.unwrap();
        assert_eq!(plain.unwrap_err().kind(), ErrorKind::Misuse, "{form:?}");
    }
}

/// Its connection is the name of its tenant.
struct Tenanted;

impl Driver for Tenanted {
    type Connection = String;
    type Error = std::io::Error;

    async fn connect(&self) -> std::io::Result<String> {
        Ok(String::new())
    }
}

impl Sessions for Tenanted {
    async fn apply_session(
        &self,
        tenant: &mut String,
        session: &Session,
        _: Effect,
    ) -> std::io::Result<()> {
        session.get("app.tenant").unwrap_or_default().clone_into(tenant);
        Ok(())
    }
}

pub async fn an_ask_that_is_cancelled_in_the_mailbox_does_not_run<W: Worker>() {
    let (mut fixture, worker) = (Fixture::new(1).await, W::start(Form::PerMessage).await);
    let (db, has_run) = (&fixture.db, Arc::new(AtomicBool::new(false)));
    let body = async {
        let has_run = has_run.clone();
        // The actor cannot take the message before the asker has gone.
        let (open, gate) = oneshot::channel::<()>();
        let (entered, has_entered) = oneshot::channel();
        let busy = worker.ask(async { (entered.send(()), gate.await) });
        has_entered.await.unwrap();
        assert!(
            worker
                .ask_scoped(async move { has_run.store(true, Ordering::SeqCst) })
                .now_or_never()
                .is_none()
        );
        drop((open, busy));
        ask_to_write(&worker, db, "kept").await
    };
    db.transaction_with().run_once(body).await.unwrap();
    assert_eq!((has_run.load(Ordering::SeqCst), notes(db).await), (false, vec!["kept".to_owned()]));
    fixture.assert_no_report();
}

pub async fn half_of_a_handlers_work_is_never_committed<W: Worker>() {
    for end in ["cancel", "kill", "panic"] {
        let (mut fixture, worker) = (Fixture::new(1).await, W::start(Form::PerMessage).await);
        let (db, (written, has_written)) = (fixture.db.clone(), oneshot::channel());
        let half = async move {
            write(&db, "half").await.unwrap();
            written.send(()).unwrap();
            assert_ne!(end, "panic", "the handler fails on purpose");
            std::future::pending::<()>().await;
        };
        // Its asker takes no notice, and would commit.
        let body = async {
            let Either::Right((_, ask)) =
                select(Box::pin(worker.ask_scoped(half)), has_written).await
            else {
                return Ok(());
            };
            if end == "kill" {
                worker.kill();
            }
            assert!(end == "cancel" || ask.await.is_none());
            Ok::<_, Error>(())
        };
        let error = fixture.db.transaction_with().run_once(body).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::RolledBack, "{end}: {error}");
        fixture.assert_rolled_back().await;
    }
}
