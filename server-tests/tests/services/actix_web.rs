//! The middleware for actix-web, on a real server with several workers.

use crate::{PATIENCE, Service, on_each, soon, sql, until};
use actix_web::body::{BodySize, MessageBody};
use actix_web::dev::ServerHandle;
use actix_web::web::{self, Bytes, Data};
use actix_web::{App, HttpResponse, HttpServer};
use futures::future::join_all;
use futures::{StreamExt, stream};
use scopepool::actix_web::{KeepScope, ScopeMiddleware, SessionMiddleware};
use scopepool::{Error, ErrorKind, Pool, Session};
use server_tests::postgres::database;
use std::collections::HashSet;
use std::convert::Infallible;
use std::net::SocketAddr;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

const WORKERS: usize = 3;
const TENANT: &str = "SELECT current_setting('app.tenant')::bigint";
const DRAFT: &str = "SELECT count(*) FROM draft";

fn show(result: Result<i64, Error>) -> String {
    result.map_or_else(|error| format!("{:?};", error.kind()), |number| format!("{number};"))
}

/// Each piece is read after the handler has returned.
fn streamed<D: Service>(db: Data<Pool<D>>, query: &'static str) -> HttpResponse {
    let piece = move |_| {
        let db = db.clone();
        async move { sql::integer(&db, query).await }
    };
    let pieces =
        stream::iter(0..2).then(piece).map(|it| Ok::<_, Infallible>(Bytes::from(show(it))));
    HttpResponse::Ok().streaming(pieces)
}

async fn tenant<D: Service>(db: Data<Pool<D>>) -> String {
    format!("{}{:?}", show(sql::integer(&db, TENANT).await), std::thread::current().id())
}

async fn draft<D: Service>(db: Data<Pool<D>>, keeps: web::Path<bool>) -> HttpResponse {
    let create = async |raw: &mut _| D::run_sql(raw, "CREATE TEMP TABLE draft AS SELECT 1").await;
    db.run(create).await.unwrap();
    assert_eq!(sql::integer(&db, DRAFT).await.unwrap(), 1);
    let mut response = streamed(db, DRAFT);
    if *keeps {
        response.extensions_mut().insert(KeepScope);
    }
    response
}

async fn stall<D: Service>(db: Data<Pool<D>>) -> String {
    let body = || async {
        sql::run(&db, "INSERT INTO marks DEFAULT VALUES").await?;
        std::future::pending().await
    };
    show(db.transaction(body).await)
}

/// The query string is the tenant.
fn serve<D: Service>(db: Pool<D>, scopes: ScopeMiddleware) -> (SocketAddr, ServerHandle) {
    let sessions = SessionMiddleware::new(db.clone(), |request| {
        let tenant: u32 = request.query_string().parse().ok()?;
        Some(Session::new().set("app.tenant", tenant.to_string()))
    });
    let app = move || {
        App::new()
            .app_data(Data::new(db.clone()))
            .route("/tenant", web::get().to(tenant::<D>))
            .route("/stream", web::get().to(async |db: Data<Pool<D>>| streamed(db, TENANT)))
            .route("/draft/{keeps}", web::get().to(draft::<D>))
            .route("/stall", web::get().to(stall::<D>))
            .wrap(sessions.clone())
            .wrap(scopes)
    };
    let server =
        HttpServer::new(app).workers(WORKERS).h1_allow_half_closed(false).disable_signals();
    let server = server.bind("127.0.0.1:0").unwrap();
    let (address, server) = (server.addrs()[0], server.run());
    let handle = server.handle();
    tokio::spawn(server);
    (address, handle)
}

async fn send(address: SocketAddr, path: &str) -> TcpStream {
    let mut socket = TcpStream::connect(address).await.unwrap();
    let request = format!("GET {path} HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n\r\n");
    socket.write_all(request.as_bytes()).await.unwrap();
    socket
}

/// The body, without the lines that frame its chunks.
async fn get(address: SocketAddr, path: &str) -> String {
    let mut response = String::new();
    soon(send(address, path).await.read_to_string(&mut response)).await.unwrap();
    response.split_once("\r\n\r\n").unwrap().1.lines().filter(|it| it.contains(';')).collect()
}

fn pool_of_two<D: Service>(url: &str) -> Pool<D> {
    Pool::builder(D::at(url)).max_size(2).checkout_timeout(PATIENCE).build().unwrap()
}

async fn workers_share_one_pool_and_each_request_has_its_own_tenant<D: Service>() {
    let db = database();
    for scopes in [ScopeMiddleware::new(), ScopeMiddleware::new().elastic()] {
        // No runtime has used it yet, so the workers meet there.
        let pool = pool_of_two::<D>(&db.url());
        let (address, server) = serve(pool.clone(), scopes);
        let request = async |n| {
            assert_eq!(get(address, &format!("/stream?{n}")).await, format!("{n};{n};"));
            let answer = get(address, &format!("/tenant?{n}")).await;
            answer.strip_prefix(&format!("{n};")).expect(&answer).to_owned()
        };
        let threads: HashSet<_> = join_all((0..30).map(request)).await.into_iter().collect();
        assert!(threads.len() > 1 && pool.status().peak_in_use <= 2);
        assert!(get(address, "/tenant").await.starts_with("Misuse;"));
        assert_eq!(get(address, "/stream").await, "Misuse;Misuse;");

        // The pool outlives the workers' runtimes.
        soon(server.stop(true)).await;
        let after = pool.with_session(Session::new(), sql::integer(&pool, "SELECT 7::bigint"));
        assert_eq!(soon(after).await.unwrap(), 7);
        soon(pool.close()).await;
    }
}

async fn a_scope_ends_with_the_head_or_the_body_or_the_client<D: Service>() {
    let db = database();
    db.psql("CREATE TABLE marks ()");
    let pool = pool_of_two::<D>(&db.url());
    let (address, server) = serve(pool.clone(), ScopeMiddleware::new().named());
    assert_eq!(get(address, "/draft/false?1").await, "Statement;Statement;");
    assert_eq!(get(address, "/draft/true?1").await, "1;1;");
    until(async || pool.status().in_use == 0).await;

    let client = send(address, "/stall?1").await;
    until(async || pool.snapshot().to_string().contains("GET /stall, idle in transaction")).await;
    drop(client);
    until(async || pool.status().in_use == 0).await;
    assert_eq!((&*db.psql("SELECT count(*) FROM marks"), pool.status().leaks), ("0", 0));
    server.stop(false).await;
}

#[test]
fn an_error_becomes_a_status_and_shows_none_of_its_words() {
    for (kind, status) in [(ErrorKind::Overloaded, 503), (ErrorKind::Statement, 500)] {
        let response = actix_web::Error::from(Error::new(kind, "secret")).error_response();
        assert_eq!(response.status(), status);
        assert_eq!(response.body().size(), BodySize::Sized(0));
    }
}

on_each!(
    workers_share_one_pool_and_each_request_has_its_own_tenant,
    a_scope_ends_with_the_head_or_the_body_or_the_client,
);
