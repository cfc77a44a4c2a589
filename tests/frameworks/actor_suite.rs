//! What must hold in every actor framework.

use crate::fixture::*;
use futures::FutureExt;
use futures::future::{BoxFuture, join_all};
use scopepool::sqlite::Sqlite;
use scopepool::{Conn, Error, ErrorKind, ReportKind, lend};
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
    fn block_on(test: impl Future<Output = ()>);
    async fn start(form: Form) -> Self;
    fn tell(&self, job: Job);
    fn kill(&self);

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
            a_lent_scope_brings_the_other_actor_into_the_transaction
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
