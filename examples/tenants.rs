//! A service for several tenants, under PostgreSQL's row-level security. It sends itself requests
//! while it kills its own backends, checks that no row crossed, and ends.
//!
//! `DATABASE_URL=postgres://.. cargo run --all-features --example tenants`
//!
//! The login must be allowed to create a schema and a role. Both are dropped at the end. It owns
//! the table, so a query that ran outside its tenant's session would see every row.

use anyhow::{Context, bail, ensure};
use axum::body::Body;
use axum::extract::{Path, Request, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::{Router, routing::get};
use futures::channel::mpsc;
use futures::{SinkExt, StreamExt, future, stream};
use scopepool::postgres::Postgres;
use scopepool::tower::{ScopeLayer, SessionLayer};
use scopepool::{Error, Pool, Session};
use std::net::SocketAddr;
use std::sync::LazyLock;
use std::time::{Duration, Instant};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::sleep;

const TENANTS: [&str; 4] = ["acme", "globex", "initech", "o'reilly"];
const PAGES: i32 = 3;
const REQUESTS: usize = 168;
const SLOW_CALL: Duration = Duration::from_millis(200);

/// That of the schema, of the role and of the application.
static NAME: LazyLock<String> =
    LazyLock::new(|| format!("scopepool_tenants_{}", std::process::id()));

type Db = Pool<Postgres>;

struct Failure(anyhow::Error);

impl<E: Into<anyhow::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        // The message names files and lines, which are not for clients.
        eprintln!("{}", self.0);
        match self.0.downcast_ref().is_some_and(Error::is_unavailable) {
            true => StatusCode::SERVICE_UNAVAILABLE.into_response(),
            false => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
        }
    }
}

/// The owner of each note on a page, a line for each. No query here names a tenant.
async fn page(db: &Db, page: i32) -> Result<String, Error> {
    let select = format!("SELECT tenant FROM {}.notes WHERE page = $1", *NAME);
    let read = || async { db.query(&select, &[&page]).await };
    let rows = db.idempotent(read).await?;
    Ok(rows.iter().map(|row| format!("{}\n", row.get::<_, &str>(0))).collect())
}

/// It holds no connection while it waits for the other service.
async fn slow(State(db): State<Db>) -> Result<String, Failure> {
    let before = page(&db, 0).await?;
    sleep(SLOW_CALL).await;
    Ok(before + &page(&db, 1).await?)
}

/// The three queries run side by side.
async fn joined(State(db): State<Db>) -> Result<String, Failure> {
    let (a, b, c) = tokio::try_join!(page(&db, 0), page(&db, 1), page(&db, 2))?;
    Ok(a + &b + &c)
}

/// The queries run after the handler has returned.
async fn streamed(State(db): State<Db>) -> Body {
    Body::from_stream(stream::iter(0..PAGES).then(move |number| {
        let db = db.clone();
        async move {
            sleep(SLOW_CALL / 4).await;
            page(&db, number).await
        }
    }))
}

/// A task from `scopepool::spawn` is the same tenant.
async fn spawned(State(db): State<Db>) -> Result<String, Failure> {
    Ok(scopepool::spawn(async move { page(&db, 0).await }).await??)
}

/// Such a task outlives the handler, and feeds the body through a channel.
async fn piped(State(db): State<Db>) -> Body {
    let (mut sender, receiver) = mpsc::channel(1);
    scopepool::spawn(async move {
        for number in 0..PAGES {
            sleep(SLOW_CALL / 4).await;
            if sender.send(page(&db, number).await).await.is_err() {
                return;
            }
        }
    });
    Body::from_stream(receiver)
}

/// A mistake: a task from `tokio::spawn` is no tenant's. The pool refuses its query.
async fn careless(State(db): State<Db>) -> Result<String, Failure> {
    Ok(tokio::spawn(async move { page(&db, 0).await }).await??)
}

/// If its backend is killed halfway, the transaction runs again as the same tenant.
async fn write(State(db): State<Db>, Path(id): Path<i32>) -> Result<String, Failure> {
    let insert =
        format!("INSERT INTO {}.notes (id, page) VALUES ($1, 0) ON CONFLICT DO NOTHING", *NAME);
    let body = || async {
        db.execute(&insert, &[&id]).await?;
        page(&db, 0).await
    };
    Ok(db.transaction(body).await?)
}

fn app(db: Db) -> Router {
    // A real service would take the tenant from what its authentication has found.
    let declare = |request: &Request| {
        let tenant = request.headers().get("x-tenant")?.to_str().ok()?;
        Some(Session::new().set("app.tenant", tenant).role(&*NAME).set("application_name", &*NAME))
    };
    Router::new()
        .route("/slow", get(slow))
        .route("/joined", get(joined))
        .route("/streamed", get(streamed))
        .route("/spawned", get(spawned))
        .route("/piped", get(piped))
        .route("/careless", get(careless))
        .route("/write/{id}", get(write))
        .layer(SessionLayer::new(db.clone(), declare))
        .layer(ScopeLayer::new().elastic())
        .with_state(db)
}

/// The body of a 200 response, or `None` for any other.
async fn fetch(server: SocketAddr, path: &str, header: &str) -> anyhow::Result<Option<String>> {
    let (mut socket, mut response) = (TcpStream::connect(server).await?, String::new());
    socket.write_all(format!("GET {path} HTTP/1.0\r\n{header}\r\n\r\n").as_bytes()).await?;
    socket.read_to_string(&mut response).await?;
    let (head, body) = response.split_once("\r\n\r\n").context("the response has no body")?;
    Ok(head.starts_with("HTTP/1.0 200").then(|| body.to_owned()))
}

/// Sends one request, and checks that every row of the answer is the tenant's own.
async fn request(server: SocketAddr, number: usize) -> anyhow::Result<usize> {
    let tenant = TENANTS[number % TENANTS.len()];
    let write = format!("/write/{number}");
    let routes = [
        ("/slow", 2),
        ("/joined", 3),
        ("/streamed", 3),
        ("/spawned", 1),
        ("/piped", 3),
        (&write, 1),
    ];
    let (path, pages) = routes[number / TENANTS.len() % routes.len()];
    sleep(Duration::from_millis(3) * number as u32).await;
    // A COMMIT that loses its backend has an unknown outcome, and this write may be repeated.
    for _ in 0..10 {
        if let Some(body) = fetch(server, path, &format!("x-tenant: {tenant}")).await? {
            ensure!(body.lines().all(|owner| owner == tenant), "{tenant} got {body:?} from {path}");
            ensure!(body.lines().count() >= pages, "{tenant} got only {body:?} from {path}");
            return Ok(body.lines().count());
        }
    }
    bail!("{path} failed ten times")
}

/// Kills the backends that are in a tenant's session, five times over. Returns how many it hit.
async fn kill_backends(admin: &Db) -> Result<usize, Error> {
    let kill = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = $1";
    let mut killed = 0;
    for _ in 0..5 {
        sleep(SLOW_CALL / 2).await;
        killed += admin.query(kill, &[&*NAME]).await?.len();
    }
    Ok(killed)
}

async fn serve_and_check(url: &str, admin: &Db) -> anyhow::Result<()> {
    let db = Pool::builder(Postgres::from_url(url)?).max_size(4).build()?;
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let (server, started) = (listener.local_addr()?, Instant::now());
    tokio::spawn(axum::serve(listener, app(db.clone())).into_future());

    let requests = future::try_join_all((0..REQUESTS).map(|number| request(server, number)));
    let (rows, killed) = tokio::join!(requests, kill_backends(admin));
    let (rows, killed, took) = (rows?.iter().sum::<usize>(), killed?, started.elapsed());
    for (path, header) in [("/joined", "x-other: 1"), ("/careless", "x-tenant: acme")] {
        let body = fetch(server, path, header).await?;
        ensure!(body.is_none(), "{path} served {body:?} outside a tenant's session");
    }
    db.close().await;
    println!("{REQUESTS} requests on 4 connections in {took:.1?}, with {killed} backends killed");
    println!("{rows} rows were served, and none to another tenant");
    Ok(())
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let url = std::env::var("DATABASE_URL").context("set DATABASE_URL to a PostgreSQL server")?;
    let admin = Pool::builder(Postgres::from_url(&url)?).max_size(1).build()?;
    let name = &*NAME;
    let schema = format!(
        "CREATE ROLE {name}; GRANT {name} TO CURRENT_USER; CREATE SCHEMA {name};
         CREATE TABLE {name}.notes (id int UNIQUE, page int, tenant text DEFAULT current_setting('app.tenant'));
         ALTER TABLE {name}.notes ENABLE ROW LEVEL SECURITY;
         CREATE POLICY own ON {name}.notes USING (tenant = current_setting('app.tenant'));
         GRANT USAGE ON SCHEMA {name} TO {name}; GRANT SELECT, INSERT ON {name}.notes TO {name}"
    );
    let fill = format!(
        "INSERT INTO {name}.notes (page, tenant) SELECT page, unnest($1::text[]) FROM generate_series(0, $2 - 1) page"
    );
    let set_up = || async {
        admin.batch_execute(&schema).await?;
        admin.execute(&fill, &[&&TENANTS[..], &PAGES]).await
    };
    admin.transaction(set_up).await?;
    let outcome = serve_and_check(&url, &admin).await;
    admin.batch_execute(&format!("DROP SCHEMA {name} CASCADE; DROP ROLE {name}")).await?;
    outcome
}
