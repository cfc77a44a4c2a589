//! Scopes in HTTP requests.

mod fixture;
mod http_client;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Router};
use fixture::*;
use futures::future::{BoxFuture, Ready, ready};
use futures::{FutureExt, StreamExt, stream};
use http_body::Body as _;
use http_client::Client;
use scopepool::driver::{Effect, Sessions};
use scopepool::tower::{KeepScope, ScopeLayer, SessionLayer};
use scopepool::{Driver, Error, ErrorKind, Lent, Pool, ReportKind, Session, lend, scoped};
use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use tokio::sync::oneshot;
use tower_layer::Layer;
use tower_service::Service;

/// An app that answers one request, at `/`.
fn once(handler: impl Future<Output: IntoResponse> + Send + 'static) -> Router {
    let handler: BoxFuture<Response> = handler.map(IntoResponse::into_response).boxed();
    let handler = Arc::new(Mutex::new(Some(handler)));
    Router::new().route("/", get(move || handler.lock().unwrap().take().unwrap()))
}

/// Calls the app in this task, with no server.
async fn call(app: Router) -> Response<impl http_body::Body<Error = axum::Error>> {
    ScopeLayer::new().layer(app).call(Request::new(Body::empty())).await.unwrap()
}

/// A body that sends "first", and then whatever `rest` comes to.
fn two_chunks(rest: impl Future<Output = String> + Send + 'static) -> Body {
    let chunks = stream::iter(["first".to_owned()]).chain(stream::once(rest));
    Body::from_stream(chunks.map(Ok::<_, Infallible>))
}

#[scoped]
async fn mark_and_look(State(db): State<Db>) -> String {
    let before = is_marked(&db).await;
    mark_session(&db).await;
    format!("{} {before} {}", tokio::task::id(), is_marked(&db).await)
}

#[tokio::test]
async fn two_requests_on_one_keep_alive_connection_are_two_scopes() {
    in_time(async {
        let mut fixture = Fixture::new(1).await;
        let app = Router::new().route("/", get(mark_and_look)).with_state(fixture.db.clone());
        let mut client = Client::of(app).await;
        let first = client.get("/").await;
        assert!(first.ends_with(" false true"), "{first}");
        assert_eq!(fixture.db.status().in_use, 0);
        assert_eq!(client.get("/").await, first, "the same task, and a clean session");
        fixture.assert_no_report();
    })
    .await;
}

#[tokio::test]
async fn middleware_and_the_handler_share_a_connection() {
    async fn mark(State(db): State<Db>, request: Request, next: Next) -> Response {
        mark_session(&db).await;
        next.run(request).await
    }
    let fixture = Fixture::new(1).await;
    let db = fixture.db.clone();
    let app = once(async move { is_marked(&db).await.to_string() })
        .layer(from_fn_with_state(fixture.db.clone(), mark));
    assert_eq!(in_time(Client::of(app).await.get("/")).await, "true");
}

#[tokio::test]
async fn a_client_that_hangs_up_rolls_back() {
    in_time(async {
        let mut fixture = Fixture::new(1).await;
        let (work, has_written) = stuck_transaction(&fixture.db);
        let mut client = Client::of(once(work)).await;
        client.send("/").await;
        has_written.await.unwrap();
        drop(client);
        fixture.assert_rolled_back().await;
    })
    .await;
}

#[tokio::test]
async fn a_panic_rolls_back() {
    in_time(async {
        let mut fixture = Fixture::new(1).await;
        let mut client = Client::of(once(panic_in_transaction(fixture.db.clone()))).await;
        client.send("/").await;
        assert!(client.is_closed().await);
        fixture.assert_rolled_back().await;
    })
    .await;
}

#[tokio::test]
async fn a_handle_kept_after_the_request_is_revoked_and_reported() {
    in_time(async {
        let mut fixture = Fixture::new(1).await;
        let (db, (keep, kept)) = (fixture.db.clone(), oneshot::channel());
        let (handler, line) = (async move { keep.send(db.conn().await).unwrap() }, line!());
        Client::of(once(handler)).await.get("/").await;

        let report = fixture.reports.recv().await.unwrap();
        assert_eq!((report.kind, report.holder.site.line()), (ReportKind::HandleLeaked, line));
        let stale = kept.await.unwrap().unwrap().execute("delete from notes", &[]).await;
        assert_eq!(stale.unwrap_err().kind(), ErrorKind::Revoked);
    })
    .await;
}

#[tokio::test]
async fn a_streaming_body_has_the_scope_only_if_it_keeps_it() {
    in_time(async {
        for keeps in [false, true] {
            let mut fixture = Fixture::new(1).await;
            let (db, (resume, resumed)) = (fixture.db.clone(), oneshot::channel());
            let mut client = Client::of(once(async move {
                mark_session(&db).await;
                let body = two_chunks(async move {
                    resumed.await.unwrap();
                    is_marked(&db).await.to_string()
                });
                (keeps.then_some(Extension(KeepScope)), body)
            }))
            .await;
            client.send("/").await;
            assert_eq!(client.head().await, None);
            assert_eq!(client.chunk().await, "first");
            assert_eq!(fixture.db.status().in_use, usize::from(keeps));

            resume.send(()).unwrap();
            assert_eq!(client.chunk().await, keeps.to_string());
            assert_eq!(client.chunk().await, "");
            assert_eq!(fixture.db.status().in_use, 0);
            fixture.assert_no_report();
        }
    })
    .await;
}

#[tokio::test]
async fn a_client_that_hangs_up_on_a_streaming_body_rolls_back() {
    in_time(async {
        let mut fixture = Fixture::new(1).await;
        let (db, (work, has_written)) = (fixture.db.clone(), stuck_transaction(&fixture.db));
        let mut client = Client::of(once(async move {
            let conn = db.conn().await.unwrap();
            let body = two_chunks(work.map(move |()| format!("{conn:?}")));
            (Extension(KeepScope), body)
        }))
        .await;
        client.send("/").await;
        has_written.await.unwrap();
        drop(client);
        fixture.assert_rolled_back().await;
    })
    .await;
}

#[tokio::test]
async fn a_kept_scope_ends_at_the_last_frame_or_an_error_though_the_body_lives_on() {
    let failing = Body::from_stream(stream::iter([Err::<String, _>("broken")]));
    for (body, is_ok) in [(Body::from("whole"), true), (failing, false)] {
        let fixture = Fixture::new(1).await;
        let db = fixture.db.clone();
        let app = once(async move {
            mark_session(&db).await;
            (Extension(KeepScope), body)
        });
        let mut body = pin!(in_time(call(app)).await.into_body());
        assert_eq!(fixture.db.status().in_use, 1);
        let frame = poll_fn(|cx| body.as_mut().poll_frame(cx)).await;
        assert_eq!(frame.unwrap().is_ok(), is_ok);
        assert_eq!(fixture.db.status().in_use, 0);
        assert!(body.is_end_stream());
    }
}

#[tokio::test]
async fn a_request_never_joins_the_scope_that_it_is_polled_in() {
    let Fixture { db, .. } = &Fixture::new(2).await;
    let server = db.transaction(|| async {
        write(db, "uncommitted").await?;
        let (db, (reply, seen)) = (db.clone(), oneshot::channel());
        call(once(async move { reply.send(notes(&db).await).unwrap() })).await;
        Ok::<_, Error>(seen.await.unwrap())
    });
    assert!(in_time(server).await.unwrap().is_empty());
}

/// Answers with the scope that its `call` ran in.
struct LendsInCall;

impl Service<Request<()>> for LendsInCall {
    type Response = Response<()>;
    type Error = Infallible;
    type Future = Ready<Result<Response<()>, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Request<()>) -> Self::Future {
        ready(Ok(Response::builder().extension(lend()).extension(KeepScope).body(()).unwrap()))
    }
}

#[tokio::test]
async fn the_scope_covers_call_itself() {
    let Fixture { db, .. } = &Fixture::new(1).await;
    let response = ScopeLayer::new().layer(LendsInCall).call(Request::new(())).await.unwrap();
    let lent = response.extensions().get::<Lent>().unwrap().clone();
    in_time(lent.run(mark_session(db))).await;
    assert_eq!(db.status().in_use, 1);
    drop(response);
    assert_eq!(db.status().in_use, 0);
}

#[tokio::test]
async fn the_layer_can_be_elastic() {
    let Fixture { db, .. } = &Fixture::new(1).await;
    let app = once(is_elastic(db.clone()).map(|it| it.to_string()));
    let mut client = Client::of(app.layer(ScopeLayer::new().elastic())).await;
    assert_eq!(in_time(client.get("/")).await, "true");
    assert!(!is_marked(db).await);
}

/// It takes any session, which SQLite does not.
struct Blank;

impl Driver for Blank {
    type Connection = ();
    type Error = Infallible;

    async fn connect(&self) -> Result<(), Infallible> {
        Ok(())
    }
}

impl Sessions for Blank {
    async fn apply_session(&self, (): &mut (), _: &Session, _: Effect) -> Result<(), Infallible> {
        Ok(())
    }
}

#[tokio::test]
async fn a_requests_session_covers_its_handler_and_its_streamed_body() {
    async fn outer(State(db): State<Pool<Blank>>, request: Request, next: Next) -> Response {
        db.with_session(Session::new().role("clerk"), next.run(request)).await
    }

    async fn handler(State(db): State<Pool<Blank>>) -> Body {
        let shown = move || db.session().map(|it| format!("{:?}", Vec::from_iter(it.settings())));
        let before = shown();
        two_chunks(async move {
            assert_eq!(shown(), before);
            shown().unwrap_or_default()
        })
    }

    let db = &Pool::builder(Blank).build().unwrap();
    let declare = |request: &Request| Some(Session::new().set("tenant", request.uri().query()?));
    let app = Router::new().route("/", get(handler)).layer(SessionLayer::new(db.clone(), declare));
    let app = app.layer(from_fn_with_state(db.clone(), outer)).with_state(db.clone());
    let mut client = Client::of(app).await;
    for (path, expected) in
        [("/?a", r#"[("tenant", "a"), ("role", "clerk")]"#), ("/", r#"[("role", "clerk")]"#)]
    {
        client.send(path).await;
        client.head().await;
        let chunks = [client.chunk().await, client.chunk().await, client.chunk().await];
        assert_eq!(chunks, ["first", expected, ""]);
    }
}

#[tokio::test]
async fn a_layer_that_names_no_tenant_covers_no_work_of_a_tenants() {
    async fn handler(State(db): State<Pool<Blank>>, request: Request) -> Body {
        if request.uri().query() == Some("tenant") {
            db.with_session(Session::new().role("clerk"), async {}).await;
        }
        two_chunks(async move { format!("{:?}", db.conn().await.err().map(|it| it.kind())) })
    }

    let db = &Pool::builder(Blank).build().unwrap();
    let layer = SessionLayer::new(db.clone(), |_: &Request| Some(Session::new()));
    let timeout = Session::new().set("lock_timeout", "1s");
    let refused = db.with_session(timeout, db.conn()).await.unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::Misuse);
    let app = Router::new().route("/", get(handler)).layer(layer).with_state(db.clone());
    let mut client = Client::of(app).await;
    for (path, expected) in [("/", "None"), ("/?tenant", "Some(Misuse)"), ("/", "None")] {
        client.send(path).await;
        client.head().await;
        let chunks = [client.chunk().await, client.chunk().await, client.chunk().await];
        assert_eq!(chunks, ["first", expected, ""]);
    }
}

#[tokio::test]
async fn requests_through_a_listener_stay_in_a_sandboxed_pool() {
    async fn handler(State(db): State<Db>) -> String {
        db.transaction(|| write(&db, "note")).await.unwrap();
        let seen = scopepool::isolated(notes(&db)).await.len();
        let was_marked = is_marked(&db).await;
        mark_session(&db).await;
        format!("{was_marked} {seen}")
    }

    let Fixture { db: real, .. } = &Fixture::new(1).await;
    let db = scopepool::Pool::builder(real.driver().clone()).sandboxed().build().unwrap();
    let mut client =
        Client::of(Router::new().route("/", get(handler)).with_state(db.clone())).await;
    assert_eq!([client.get("/").await, client.get("/").await], ["false 1", "false 2"]);
    assert_eq!((notes(&db).await.len(), notes(real).await.len()), (2, 0));
    db.close().await;
    write(real, "real").await.unwrap();
    assert_eq!(notes(real).await, ["real"]);
}

#[tokio::test]
async fn a_holder_is_named_after_its_request() {
    let fixture = Fixture::new(1).await;
    let holder = |State(db): State<Db>| async move {
        let _conn = db.conn().await.unwrap();
        db.snapshot().holders[0].to_string()
    };
    let app = Router::new().route("/orders/{id}", get(holder)).with_state(fixture.db.clone());
    for layer in [ScopeLayer::new().named(), ScopeLayer::new().named().elastic()] {
        let request = Request::get("/orders/7?token=secret").body(Body::empty()).unwrap();
        let body = layer.layer(app.clone()).call(request).await.unwrap().into_body();
        let text = axum::body::to_bytes(Body::new(body), 1000).await.unwrap();
        assert!(String::from_utf8_lossy(&text).contains(" in GET /orders/7 ("), "{text:?}");
    }
    let _next = fixture.db.conn().await.unwrap();
    assert_eq!(fixture.db.snapshot().holders[0].label, None);
}

#[tokio::test]
async fn a_librarys_call_is_put_down_to_the_layers_line() {
    let fixture = Fixture::new(1).await;
    let db = fixture.db.clone();
    let app = once(async move {
        let mut operation = db.operation(scopepool::driver::Effect::Plain).for_library();
        operation.connection().await.unwrap();
        db.snapshot().holders[0].site.line().to_string()
    });
    let (layer, line) = (ScopeLayer::new(), line!());
    let body = layer.layer(app).call(Request::new(Body::empty())).await.unwrap().into_body();
    assert_eq!(axum::body::to_bytes(Body::new(body), 1000).await.unwrap(), line.to_string());
}
