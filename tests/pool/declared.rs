//! Which declared session a use of the pool gets.

use crate::support::*;
use futures::{FutureExt, StreamExt, stream};
use scopepool::driver::{Effect, Sessions, Step, Transactional};
use scopepool::{Driver, Error, Reset, Session, elastic, isolated, lend};
use std::convert::Infallible;
use tokio::join;

/// Its connection is the text of the session that it was last given.
pub struct Echo;

impl Driver for Echo {
    type Connection = String;
    type Error = Infallible;

    async fn connect(&self) -> Result<String, Infallible> {
        Ok(String::new())
    }
}

impl Sessions for Echo {
    async fn apply_session(
        &self,
        connection: &mut String,
        session: &Session,
        _: Effect,
    ) -> Result<(), Infallible> {
        *connection = session.settings().map(|(name, value)| format!("{name}={value};")).collect();
        Ok(())
    }
}

impl Transactional for Echo {
    async fn step(&self, _: &mut String, _: Step) -> Result<(), Infallible> {
        Ok(())
    }
}

pub fn echo() -> Builder<Echo> {
    Pool::builder(Echo).max_size(2).reset(Reset::Never)
}

fn tenant(name: &str) -> Session {
    Session::new().set("t", name)
}

pub fn seen(db: &Pool<Echo>) -> impl Future<Output = Result<String, Error>> + Send + use<> {
    let mut operation = db.operation(Effect::Plain);
    async move { operation.send(|raw| async { Ok(raw.clone()) }.boxed()).await }
}

#[tokio::test(start_paused = true)]
async fn every_use_inside_has_it_and_none_outside() {
    let db = echo().build().unwrap();
    let uses = async || {
        let conn = db.conn().await?;
        let locked = conn.lock().await?.clone();
        drop(conn);
        db.release()?;
        Ok::<_, Error>([
            locked,
            seen(&db).await?,
            db.run(async |raw| Ok(raw.clone())).await?,
            isolated(seen(&db)).await?,
            elastic(seen(&db)).await?,
            db.transaction(|| seen(&db)).await?,
            tokio::spawn(lend().run(seen(&db))).await.unwrap()?,
        ])
    };
    let check = async || {
        assert_eq!(db.with_session(tenant("a"), uses()).await.unwrap(), ["t=a;"; 7]);
        assert_eq!(uses().await.unwrap(), [""; 7]);
    };
    check().await;
    scope(check()).await;
    elastic(check()).await;
}

#[tokio::test(start_paused = true)]
async fn branches_of_one_transaction_each_have_their_own() {
    let db = echo().build().unwrap();
    let branch = |name| db.with_session(tenant(name), async { [seen(&db).await, seen(&db).await] });
    let body = async { Ok::<_, Error>(join!(branch("a"), seen(&db), branch("b"))) };
    let (a, none, b) = db.transaction_with().run_once(body).await.unwrap();
    assert_eq!(
        (a.map(Result::unwrap), b.map(Result::unwrap)),
        (["t=a;"; 2].map(Into::into), ["t=b;"; 2].map(Into::into))
    );
    assert_eq!(none.unwrap(), "");
}

#[tokio::test(start_paused = true)]
async fn an_inner_one_adds_and_overrides_until_it_ends() {
    let (db, other) = (echo().build().unwrap(), echo().build().unwrap());
    let outer = Session::new().role("r").set("T", String::from("a")).set("u", "1");
    db.with_session(outer, async {
        let inner = db.with_session(tenant("b").set("z", "2"), async {
            other.with_session(tenant("c"), async { join!(seen(&db), seen(&other)) }).await
        });
        let (own, others) = inner.await;
        assert_eq!([own.unwrap(), others.unwrap()], ["t=b;u=1;z=2;role=r;", "t=c;"]);
        assert_eq!(seen(&db).await.unwrap(), "t=a;u=1;role=r;");
        assert_eq!((seen(&other).await.unwrap(), other.session()), (String::new(), None));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn it_covers_a_stream_and_not_the_loop_that_reads_it() {
    let db = echo().build().unwrap();
    let rows = db.with_session(tenant("a"), stream::iter(0..2).then(|_| seen(&db)));
    let both = rows.then(async |row| [row.unwrap(), seen(&db).await.unwrap()]);
    assert_eq!(both.collect::<Vec<_>>().await, [["t=a;", ""]; 2]);
}

#[tokio::test(start_paused = true)]
async fn another_task_has_it_only_if_it_is_handed_on() {
    let db = echo().build().unwrap();
    db.with_session(tenant("a"), async {
        assert_eq!(tokio::spawn(seen(&db)).await.unwrap().unwrap(), "");
        let local = tokio::task::LocalSet::new();
        assert_eq!(local.run_until(local.spawn_local(seen(&db))).await.unwrap().unwrap(), "");
        let handed_on = db.with_session(db.session().unwrap(), seen(&db));
        assert_eq!(tokio::spawn(handed_on).await.unwrap().unwrap(), "t=a;");
        let (lent, pool) = (lend(), db.clone());
        let blocking = move || (lent.enter(|| pool.block_on(seen(&pool))), pool.session());
        let (inside, afterwards) = tokio::task::spawn_blocking(blocking).await.unwrap();
        assert_eq!((inside.unwrap().as_str(), afterwards), ("t=a;", None));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_hook_has_the_session_that_it_was_added_in_even_in_the_background() {
    let (db, log) = (echo().build().unwrap(), Log::default());
    let hook = || {
        seen(&db).map({
            let log = log.clone();
            move |session| log.push(session.unwrap())
        })
    };
    let commits = || db.with_session(tenant("inner"), async { db.after_commit(hook()) });
    db.with_session(tenant("outer"), db.transaction(commits)).await.unwrap();
    let hangs =
        || async { db.after_undo(hook()).map(|()| sleep(secs(9)))?.map(Ok::<_, Error>).await };
    let cancelled = db.with_session(tenant("outer"), db.transaction(hangs));
    tokio::time::timeout(secs(1), cancelled).await.unwrap_err();
    settle().await;
    assert_eq!(log.take(), ["t=inner;", "t=outer;"]);
}

#[tokio::test(start_paused = true)]
async fn the_users_own_reset_does_not_run_in_it() {
    let log = Log::default();
    let sink = log.clone();
    let db = echo().reset(Reset::Always).reset_with(move |raw| {
        sink.push(raw.clone());
        Box::pin(async { Ok(()) })
    });
    let db = db.build().unwrap();
    db.with_session(tenant("a"), seen(&db)).await.unwrap();
    settle().await;
    assert_eq!(log.take(), [""]);
}

#[tokio::test(start_paused = true)]
async fn require_session_refuses_every_use_outside_one() {
    let db = echo().require_session(true).build().unwrap();
    let conn = db.with_session(Session::new(), db.conn()).await.unwrap();
    let refusals = [
        seen(&db).await.map(drop),
        db.conn().await.map(drop),
        conn.lock().await.map(drop),
        conn.run(async |_| Ok(())).await,
        db.transaction(|| async { Ok(()) }).await,
    ];
    for refused in refusals {
        assert_says(&assert_fails(refused, ErrorKind::Misuse), &["declared.rs", "with_session"]);
    }
    db.ready().await.unwrap();
    assert_eq!(db.with_session(Session::new(), seen(&db)).await.unwrap(), "");
}

#[test]
fn debug_shows_no_value() {
    let db = echo().build().unwrap();
    let session = Session::new().set("app.token", "hunter2").role("clerk");
    let shown = format!("{:?} {session:?}", db.with_session(session.clone(), ()));
    assert!(shown.contains("app.token") && !shown.contains("hunter2"), "{shown}");
}
