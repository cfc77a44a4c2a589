//! Reads and transactions on a real PostgreSQL. Every pool has 8 connections and caches statements,
//! and each of scopepool's requests is in a scope.

use crate::table::{Contender, Report, percentile};
use crate::{tpcb, two_workers};
use deadpool_postgres::{GenericClient, Manager, ManagerConfig, RecyclingMethod};
use futures::future::{join_all, try_join_all};
use scopepool::postgres::Postgres;
use scopepool::postgres::tokio_postgres::NoTls;
use scopepool::{Error, Reset, scope};
use server_tests::postgres::PostgresServer;
use server_tests::proxy::Proxy;
use sqlx_postgres::{PgPool, PgPoolOptions, Postgres as Pg};
use std::time::{Duration, Instant};
use tokio::runtime::Runtime;

pub const SIZE: usize = 8;
const ROWS: i32 = 10_000;
const READ: &str = "SELECT cents FROM accounts WHERE id = $1";
const JOINED: usize = 20;
const ROUND: Duration = Duration::from_millis(300);
const PAUSE: Duration = Duration::from_millis(2);

pub type Ours = scopepool::Pool<Postgres>;
pub type Deadpool = deadpool_postgres::Pool;

fn any_id() -> i32 {
    fastrand::i32(1..=ROWS)
}

async fn read_ours(pool: &Ours) -> Result<(), Error> {
    pool.query_one(READ, &[&any_id()]).await.map(drop)
}

async fn read_on(client: &impl GenericClient) {
    client.query_one(&client.prepare_cached(READ).await.unwrap(), &[&any_id()]).await.unwrap();
}

pub async fn read_sqlx<'c>(executor: impl sqlx_core::executor::Executor<'c, Database = Pg>) {
    sqlx_core::query::query::<Pg>(READ).bind(any_id()).fetch_one(executor).await.unwrap();
}

async fn one_ours(pool: Ours) {
    scope(read_ours(&pool)).await.unwrap();
}

async fn one_deadpool(pool: Deadpool) {
    read_on(&pool.get().await.unwrap()).await;
}

pub async fn one_sqlx(pool: PgPool) {
    read_sqlx(&pool).await;
}

async fn five_ours(pool: Ours) {
    scope(async {
        for _ in 0..5 {
            scope(read_ours(&pool)).await.unwrap();
        }
    })
    .await;
}

async fn five<P: Clone, F: Future>(pool: P, read: fn(P) -> F) {
    for _ in 0..5 {
        read(pool.clone()).await;
    }
}

async fn five_by_hand(pool: Deadpool) {
    let client = pool.get().await.unwrap();
    for _ in 0..5 {
        read_on(&client).await;
    }
}

async fn transaction_ours(pool: Ours) {
    let body = || async {
        read_ours(&pool).await?;
        read_ours(&pool).await?;
        read_ours(&pool).await
    };
    scope(pool.transaction(body)).await.unwrap();
}

async fn transaction_deadpool(pool: Deadpool) {
    let mut client = pool.get().await.unwrap();
    let transaction = client.transaction().await.unwrap();
    for _ in 0..3 {
        read_on(&transaction).await;
    }
    transaction.commit().await.unwrap();
}

async fn joined_ours(pool: Ours) {
    let body = || try_join_all((0..JOINED).map(|_| read_ours(&pool)));
    scope(pool.transaction(body)).await.unwrap();
}

async fn joined_deadpool(pool: Deadpool) {
    let mut client = pool.get().await.unwrap();
    let transaction = client.transaction().await.unwrap();
    join_all((0..JOINED).map(|_| read_on(&transaction))).await;
    transaction.commit().await.unwrap();
}

pub async fn transaction_sqlx(pool: PgPool) {
    let mut transaction = pool.begin().await.unwrap();
    for _ in 0..3 {
        read_sqlx(&mut *transaction).await;
    }
    transaction.commit().await.unwrap();
}

/// A server with the table `accounts`, and a proxy that puts it a millisecond away.
pub fn start_server() -> (PostgresServer, Proxy) {
    let server = PostgresServer::start();
    server.psql(&format!("CREATE TABLE accounts AS SELECT id, 100::bigint AS cents FROM generate_series(1, {ROWS}) id"));
    server.psql("ALTER TABLE accounts ADD PRIMARY KEY (id); ANALYZE accounts");
    let proxy = Proxy::start(server.port());
    proxy.set_delay(Duration::from_micros(500));
    (server, proxy)
}

pub fn run(report: &mut Report, is_delayed: bool) {
    let (server, proxy) = start_server();
    let url = format!(
        "{}?sslmode=disable",
        if is_delayed { server.url_via(proxy.port()) } else { server.url() }
    );

    let runtime = &two_workers();
    let _context = runtime.enter();
    let ours = |reset| {
        Ours::builder(Postgres::from_url(&url).unwrap())
            .max_size(SIZE)
            .reset(reset)
            .build()
            .unwrap()
    };
    let deadpool = |recycling_method| {
        let manager =
            Manager::from_config(url.parse().unwrap(), NoTls, ManagerConfig { recycling_method });
        Deadpool::builder(manager).max_size(SIZE).build().unwrap()
    };
    let (clean, skipping) =
        (("scopepool", ours(Reset::Always)), ("scopepool, UnlessPlain", ours(Reset::UnlessPlain)));
    let (dead_clean, dead_fast) = (
        ("deadpool, Clean", deadpool(RecyclingMethod::Clean)),
        ("deadpool, no reset", deadpool(RecyclingMethod::Fast)),
    );
    let sqlx = (
        "sqlx, no reset",
        PgPoolOptions::new().max_connections(SIZE as u32).connect_lazy(&url).unwrap(),
    );
    let by_hand = ("deadpool, Clean, passed by hand", dead_clean.1.clone());

    let title = |work| format!("PostgreSQL{}, {work}", if is_delayed { " 1 ms away" } else { "" });
    let contenders = vec![
        busy(runtime, &clean, one_ours),
        busy(runtime, &dead_clean, one_deadpool),
        busy(runtime, &sqlx, one_sqlx),
        busy(runtime, &skipping, one_ours),
        busy(runtime, &dead_fast, one_deadpool),
    ];
    report.compare(&title("one read"), "µs per request", contenders);
    let contenders = vec![
        busy(runtime, &clean, five_ours),
        busy(runtime, &dead_clean, |pool| five(pool, one_deadpool)),
        busy(runtime, &sqlx, |pool| five(pool, one_sqlx)),
        busy(runtime, &by_hand, five_by_hand),
    ];
    report.compare(&title("five nested reads"), "µs per request", contenders);
    let contenders = vec![
        busy(runtime, &clean, transaction_ours),
        busy(runtime, &dead_clean, transaction_deadpool),
        busy(runtime, &sqlx, transaction_sqlx),
        busy(runtime, &dead_fast, transaction_deadpool),
    ];
    report.compare(&title("a transaction of three reads"), "µs per request", contenders);
    let contenders = vec![
        busy(runtime, &clean, joined_ours),
        busy(runtime, &dead_clean, joined_deadpool),
        busy(runtime, &skipping, joined_ours),
        busy(runtime, &dead_fast, joined_deadpool),
    ];
    report.compare(&title("20 joined reads in a transaction"), "µs per request", contenders);
    let contenders = vec![
        light(runtime, &clean, one_ours),
        light(runtime, &dead_fast, one_deadpool),
        light(runtime, &dead_clean, one_deadpool),
        light(runtime, &sqlx, one_sqlx),
    ];
    report.compare(&title("one lightly loaded caller"), "µs of latency", contenders);

    tpcb::create_tables(&server.url());
    let contenders = vec![
        busy(runtime, &clean, tpcb::ours),
        busy(runtime, &dead_clean, tpcb::deadpool),
        busy(runtime, &sqlx, tpcb::sqlx),
        busy(runtime, &dead_fast, tpcb::deadpool),
        tpcb::pgbench(&url),
    ];
    report.compare(&title("TPC-B"), "µs per request", contenders);
}

/// 64 tasks ask as fast as they can. The figure is the time divided by the requests served.
pub fn busy<'a, P, F>(
    runtime: &'a Runtime,
    (name, pool): &'a (&'static str, P),
    request: fn(P) -> F,
) -> Contender<'a>
where
    P: Clone + Send + 'static,
    F: Future<Output = ()> + Send + 'static,
{
    let measure = move || {
        let start = Instant::now();
        let task = |pool: P| async move {
            let mut served = 0;
            while start.elapsed() < ROUND {
                request(pool.clone()).await;
                served += 1;
            }
            served
        };
        let served = runtime
            .block_on(try_join_all((0..64).map(|_| runtime.spawn(task(pool.clone())))))
            .unwrap();
        start.elapsed().as_secs_f64() * 1e6 / f64::from(served.iter().sum::<u32>())
    };
    (name, Box::new(measure))
}

/// One task pauses between requests. The figure is the median latency.
pub fn light<'a, P, F>(
    runtime: &'a Runtime,
    (name, pool): &'a (&'static str, P),
    request: fn(P) -> F,
) -> Contender<'a>
where
    P: Clone + Send + 'static,
    F: Future<Output = ()> + Send + 'static,
{
    let task = move |pool: P| async move {
        let mut latencies = Vec::new();
        for _ in 0..80 {
            tokio::time::sleep(PAUSE).await;
            let start = Instant::now();
            request(pool.clone()).await;
            latencies.push(start.elapsed().as_secs_f64() * 1e6);
        }
        percentile(&mut latencies, 0.5)
    };
    (name, Box::new(move || runtime.block_on(runtime.spawn(task(pool.clone()))).unwrap()))
}
