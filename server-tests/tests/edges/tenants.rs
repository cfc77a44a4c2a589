//! Work that no session covers, under a login that owns the table and so bypasses its policy.

use crate::client::{Client, Told};
use crate::sessions::{NOTES, SCHEMA, tenant};
use crate::{builder, on_each, pool};
use axum::body::{Body, to_bytes};
use axum::extract::Request;
use axum::{Router, routing::get};
use futures::stream;
use scopepool::kameo::kameo::{self, error::Infallible, prelude::*};
use scopepool::postgres::Postgres;
use scopepool::tower::SessionLayer;
use scopepool::{Error, ErrorKind, Pool, PoolGroup, Session, isolated};
use server_tests::postgres::{Database, PASSWORD, USER, database, psql};
use tower_service::Service;

type Db = Pool<Postgres>;

on_each!(a_use_after_a_tenants_session_needs_one);

/// A database, and the URL of a login that is no superuser and owns its table.
fn with_owner() -> (Database, String) {
    let database = database();
    let owner = database.name();
    database.psql(&format!(
        "CREATE ROLE {owner} LOGIN PASSWORD '{PASSWORD}' IN ROLE pg_monitor;
         {SCHEMA}; ALTER TABLE notes OWNER TO {owner}"
    ));
    let url = database.url().replace(&format!("//{USER}:"), &format!("//{owner}:"));
    assert_eq!(psql(&url, "SELECT current_user, count(*) FROM notes"), format!("{owner}|2"));
    (database, url)
}

async fn notes(db: Db) -> Result<String, Error> {
    Ok(db.query_one(NOTES, &[]).await?.get(0))
}

#[track_caller]
fn assert_refused(result: Result<String, impl Into<Told>>) {
    let told = result.map_err(Into::into).unwrap_err();
    assert_eq!(told.kind, Some(ErrorKind::Misuse), "{told:?}");
    assert!(told.words.contains("with_session"), "{told:?}");
}

async fn a_use_after_a_tenants_session_needs_one<D: Client>() {
    let (_database, url) = with_owner();
    let db = pool::<D>(&url);
    assert_eq!(db.with_session(tenant("a"), D::it(&db, NOTES)).await.unwrap(), "a1");
    assert_refused(D::it(&db, NOTES).await);
    assert_refused(isolated(D::it(&db, NOTES)).await);
    assert_refused(db.transaction(|| D::it(&db, NOTES)).await);
    assert_eq!(db.with_session(Session::new(), D::it(&db, NOTES)).await.unwrap(), "a1,b1");
}

#[tokio::test]
async fn a_task_from_tokio_spawn_is_refused() {
    let (_database, url) = with_owner();
    let db = pool(&url);
    let spawned = db.with_session(tenant("a"), async { tokio::spawn(notes(db.clone())).await });
    assert_refused(spawned.await.unwrap());
}

#[tokio::test]
async fn a_task_from_scopepool_spawn_is_the_tenant_and_outside_the_transaction() {
    let (database, url) = with_owner();
    let db: Db = builder(&url).max_size(2).build().unwrap();
    let body = async {
        db.execute("INSERT INTO notes (body) VALUES ('undone')", &[]).await?;
        let db = db.clone();
        let task = scopepool::spawn(async move {
            db.execute("INSERT INTO notes (body) VALUES ('a2')", &[]).await?;
            notes(db).await
        });
        assert_eq!(task.await.unwrap()?, "a1,a2");
        Err::<(), _>(Error::new(ErrorKind::Config, "the body gave up"))
    };
    let ended = db.with_session(tenant("a"), db.transaction_with().run_once(body)).await;
    assert_eq!(ended.unwrap_err().kind(), ErrorKind::Config);
    assert_eq!(database.psql(NOTES), "a1,a2,b1");
}

struct Clerk(Db);

impl Actor for Clerk {
    type Args = Self;
    type Error = Infallible;

    scopepool::kameo::scope_messages!();

    async fn on_start(clerk: Self, _: ActorRef<Self>) -> Result<Self, Infallible> {
        Ok(clerk)
    }
}

impl Message<scopepool::Lent> for Clerk {
    type Reply = Result<String, Error>;

    async fn handle(
        &mut self,
        lent: scopepool::Lent,
        _: &mut Context<Self, Self::Reply>,
    ) -> Self::Reply {
        lent.run(notes(self.0.clone())).await
    }
}

#[tokio::test]
async fn an_actor_that_is_asked_is_refused_unless_it_is_lent_the_session() {
    let (_database, url) = with_owner();
    let db = pool(&url);
    let clerk = Clerk::spawn(Clerk(db.clone()));
    db.with_session(tenant("a"), async {
        let bare = clerk.ask(scopepool::Lent::default()).await;
        assert_refused(bare.map_err(kameo::error::SendError::unwrap_err));
        assert_eq!(clerk.ask(scopepool::lend()).await.unwrap(), "a1");
    })
    .await;
}

/// Its one route queries only when its body is read.
fn streaming(db: &Db) -> Router {
    let db = db.clone();
    Router::new().route("/", get(async move || Body::from_stream(stream::once(notes(db)))))
}

async fn read(body: Body) -> Result<String, Error> {
    let cause = |error: axum::Error| {
        let first: &dyn std::error::Error = &error;
        let mut causes = std::iter::successors(Some(first), |&error| error.source());
        causes.find_map(|cause| cause.downcast_ref::<Error>()).unwrap().clone()
    };
    Ok(String::from_utf8(to_bytes(body, usize::MAX).await.map_err(cause)?.into()).unwrap())
}

#[tokio::test]
async fn a_body_that_is_streamed_after_its_session_is_refused() {
    let (_database, url) = with_owner();
    let db = pool(&url);
    let response = db.with_session(tenant("a"), streaming(&db).call(Request::new(Body::empty())));
    assert_refused(read(response.await.unwrap().into_body()).await);
}

#[tokio::test]
async fn a_request_that_the_layer_gives_no_session_is_refused_from_the_first() {
    let (_database, url) = with_owner();
    let db = pool(&url);
    let declare = |request: &Request| request.uri().query().map(tenant);
    let mut app = streaming(&db).layer(SessionLayer::new(db.clone(), declare));
    let mut fetch = async |uri| {
        let request = Request::builder().uri(uri).body(Body::empty()).unwrap();
        read(app.call(request).await.unwrap().into_body()).await
    };
    assert_refused(fetch("/").await);
    assert_eq!(fetch("/?b").await.unwrap(), "b1");
    assert_refused(fetch("/").await);
}

#[tokio::test]
async fn the_pools_own_work_needs_no_session() {
    let (database, url) = with_owner();
    database.psql("GRANT CREATE ON SCHEMA public TO PUBLIC");
    let db: Db = pool(&url);
    let write = || db.execute("INSERT INTO notes (body) VALUES ('a2')", &[]);
    db.with_session(tenant("a"), db.transaction_with().exactly_once().run(write)).await.unwrap();
    db.ready().await.unwrap();
    assert!(db.position().await.unwrap().is_some());
}

#[tokio::test]
async fn a_forced_policy_binds_the_owner() {
    let (database, url) = with_owner();
    database.psql("ALTER TABLE notes FORCE ROW LEVEL SECURITY");
    let db = pool(&url);
    let as_owner = Session::new().set("app.tenant", "b");
    assert_eq!(db.with_session(as_owner, notes(db.clone())).await.unwrap(), "b1");
    assert_eq!(db.with_session(Session::new(), notes(db.clone())).await.unwrap(), "");
}

#[tokio::test]
async fn a_helper_keeps_the_session_and_the_transaction_of_a_pool_that_was_closed() {
    let (database, url) = with_owner();
    let group = PoolGroup::new(4, move |_: &u8| Ok(builder::<Postgres>(&url))).unwrap();
    let db = group.pool(&0).unwrap();
    let body = async {
        db.execute("INSERT INTO notes (body) VALUES ('a2')", &[]).await?;
        let closed = db.clone();
        tokio::spawn(async move { drop(closed.close()) }).await.unwrap();
        let helpers = group.pool(&0)?;
        helpers.execute("INSERT INTO notes VALUES ('a', 'a3')", &[]).await?;
        assert_eq!(notes(helpers).await?, "a1,a2,a3");
        Err::<(), _>(Error::new(ErrorKind::Config, "the body gave up"))
    };
    let ended = db.with_session(tenant("a"), db.transaction_with().run_once(body)).await;
    assert_eq!(ended.unwrap_err().kind(), ErrorKind::Config);
    assert_eq!(database.psql(NOTES), "a1,b1");
}
