//! An order service in which each request is a scope. It sends itself more requests than its queue
//! holds, checks the answers and ends.
//!
//! `cargo run --features tower,serde --example axum`. Add `-- --serve` to keep it serving.

use anyhow::{Context, bail, ensure};
use axum::Router;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use scopepool::sqlite::Sqlite;
use scopepool::tower::ScopeLayer;
use scopepool::{Error, Pool};
use std::net::SocketAddr;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

const CONNECTIONS: usize = 2;
const QUEUE: usize = 16;
const BURST: usize = 40;

type Db = Pool<Sqlite>;

fn app(db: Db) -> Router {
    let routes = Router::new()
        .route("/orders", get(count_orders))
        .route("/orders/{item}", post(place_order))
        .route("/debug/pool", get(|State(db): State<Db>| async move { db.snapshot().to_string() }));
    #[cfg(feature = "serde")]
    let routes = routes.route("/debug/pool.json", get(snapshot_as_json));
    routes.layer(ScopeLayer::new()).with_state(db)
}

async fn place_order(State(db): State<Db>, Path(item): Path<String>) -> Result<Response, Failure> {
    let order = db.transaction(|| async {
        let sql = "update stock set units = units - 1 where item = ?1 and units > 0";
        if db.execute(sql, &[&item]).await? == 0 {
            return Ok((StatusCode::CONFLICT, "not in stock\n").into_response());
        }
        let order =
            db.query_one("insert into orders values (?1) returning rowid", &[&item]).await?;
        Ok((StatusCode::CREATED, format!("{}\n", order.get::<i64>(0)?)).into_response())
    });
    order.await
}

async fn count_orders(State(db): State<Db>) -> Result<String, Failure> {
    let count: i64 = db.query_one("select count(*) from orders", &[]).await?.get(0)?;
    Ok(format!("{count}\n"))
}

#[cfg(feature = "serde")]
async fn snapshot_as_json(State(db): State<Db>) -> Response {
    match serde_json::to_string(&db.snapshot()) {
        Ok(json) => ([("content-type", "application/json")], json).into_response(),
        Err(_) => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
    }
}

struct Failure(Error);

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        if self.0.is_unavailable() {
            return (StatusCode::SERVICE_UNAVAILABLE, [("retry-after", "1")]).into_response();
        }
        // The message names files and lines, which are not for clients.
        eprintln!("{}", self.0);
        StatusCode::INTERNAL_SERVER_ERROR.into_response()
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let keeps_serving = match std::env::args().nth(1).as_deref() {
        None => false,
        Some("--serve") => true,
        Some(other) => bail!("unknown argument {other:?}: the only one is --serve"),
    };
    let db = Pool::builder(Sqlite::memory())
        .name("orders")
        .max_size(CONNECTIONS)
        .max_waiters(QUEUE)
        .build()?;
    db.batch_execute(
        "create table stock (item, units);
         create table orders (item);
         insert into stock values ('tea', 1000)",
    )
    .await?;

    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    let server = tokio::spawn(axum::serve(listener, app(db.clone())).into_future());
    overload(address, &db).await?;
    if keeps_serving {
        println!("serving http://{address}: POST /orders/tea, GET /orders, GET /debug/pool");
        server.await??;
    }
    Ok(())
}

/// Sends a burst while every connection is taken, so that the queue fills and the rest are refused.
async fn overload(address: SocketAddr, db: &Db) -> anyhow::Result<()> {
    let taken = futures::future::try_join_all((0..CONNECTIONS).map(|_| db.conn())).await?;
    let mut burst: JoinSet<_> = (0..BURST).map(|_| request(address, "POST /orders/tea")).collect();
    for _ in QUEUE..BURST {
        let (status, _) = burst.join_next().await.context("too few answers")???;
        ensure!(status == 503, "expected 503 with the queue full, got {status}");
    }

    let (_, table) = request(address, "GET /debug/pool").await?;
    print!("{table}");
    ensure!(table.contains(&format!("{QUEUE} waiting")), "the table lacks the waiters");
    if cfg!(feature = "serde") {
        let (_, json) = request(address, "GET /debug/pool.json").await?;
        let snapshot: serde_json::Value = serde_json::from_str(&json)?;
        ensure!(snapshot["status"]["waiting"] == QUEUE, "the JSON lacks the waiters: {json}");
    }

    drop(taken);
    for answer in burst.join_all().await {
        let (status, _) = answer?;
        ensure!(status == 201, "expected 201 for a queued request, got {status}");
    }
    let stored: usize = request(address, "GET /orders").await?.1.trim().parse()?;
    println!("{BURST} requests: {stored} orders stored, {} answered 503", BURST - QUEUE);
    ensure!(stored == QUEUE, "expected {QUEUE} orders");
    Ok(())
}

/// Returns the response's status and body.
async fn request(address: SocketAddr, method_and_path: &str) -> anyhow::Result<(u16, String)> {
    let mut stream = TcpStream::connect(address).await?;
    let head =
        format!("{method_and_path} HTTP/1.1\r\nhost: {address}\r\nconnection: close\r\n\r\n");
    stream.write_all(head.as_bytes()).await?;
    let mut response = String::new();
    stream.read_to_string(&mut response).await?;
    let (head, body) = response.split_once("\r\n\r\n").context("the response has no head")?;
    let status = head.split(' ').nth(1).context("the response has no status")?;
    Ok((status.parse()?, body.to_owned()))
}
