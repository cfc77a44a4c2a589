//! What reaches clients in time when they ask for more than a pool can serve.
//!
//! Requests arrive at random, however slow the answers are, and each gives up after a second. The work
//! is a sleep on the server, so the connections decide the capacity, and not the processor.

use crate::plot::Curve;
use crate::two_workers;
use bb8_postgres::PostgresConnectionManager;
use futures::FutureExt;
use futures::future::{BoxFuture, join_all};
use scopepool::postgres::Postgres;
use scopepool::postgres::tokio_postgres::NoTls;
use scopepool::{Pool, PoolGroup, scope};
use server_tests::postgres::PostgresServer;
use sqlx_postgres::{PgPoolOptions, Postgres as Pg};
use std::sync::Arc;
use std::time::Duration;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{Instant, sleep, sleep_until, timeout};

const SIZE: usize = 10;
const WORK: &str = "SELECT pg_sleep(0.02)";
/// With the real login on loopback, that makes about 25 ms.
const LOGIN_DELAY: Duration = Duration::from_millis(20);
const PATIENCE: Duration = Duration::from_secs(1);
const LOADS: [f64; 6] = [0.8, 1.0, 1.2, 1.5, 2.0, 3.0];
const RUN: Duration = Duration::from_secs(15);
/// What is served before this does not count for the steady rate.
const ONSET: Duration = Duration::from_secs(5);

/// Serves a tenant's request, and says whether it worked.
type Service = Arc<dyn Fn(usize) -> BoxFuture<'static, bool> + Send + Sync>;

/// Builds a pool for a URL.
type Make = fn(&str) -> Service;

fn service<P, F>(pool: P, request: fn(P, usize) -> F) -> Service
where
    P: Clone + Send + Sync + 'static,
    F: Future<Output = Option<()>> + Send + 'static,
{
    Arc::new(move |tenant| request(pool.clone(), tenant).map(|it| it.is_some()).boxed())
}

async fn work(pool: Pool<Postgres>) -> Option<()> {
    scope(pool.execute(WORK, &[])).await.ok().map(drop)
}

fn ours(url: &str) -> Service {
    let pool = Pool::builder(Postgres::from_url(url).unwrap()).max_size(SIZE).build().unwrap();
    service(pool, |pool, _| work(pool))
}

/// Returns a port that leads to the server's, and holds each new connection up.
async fn slow_to_log_in(server: u16) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    let forward = move |mut near: TcpStream| async move {
        sleep(LOGIN_DELAY).await;
        let mut far = TcpStream::connect(("127.0.0.1", server)).await?;
        near.set_nodelay(true).and(far.set_nodelay(true))?;
        tokio::io::copy_bidirectional(&mut near, &mut far).await
    };
    tokio::spawn(async move {
        while let Ok((near, _)) = listener.accept().await {
            tokio::spawn(forward(near));
        }
    });
    port
}

async fn group(server: &PostgresServer) -> Service {
    let url = server.url_via(slow_to_log_in(server.port()).await) + "?sslmode=disable";
    let driver = Postgres::from_url(&url).unwrap();
    let group = PoolGroup::new(SIZE, move |_: &usize| Ok(Pool::builder(driver.clone()))).unwrap();
    service(group, |group, tenant| async move { work(group.pool(&tenant).ok()?).await })
}

fn sqlx(url: &str) -> Service {
    let pool = PgPoolOptions::new().max_connections(SIZE as u32).connect_lazy(url).unwrap();
    service(pool, |pool, _| async move {
        sqlx_core::query::query::<Pg>(WORK).execute(&pool).await.ok().map(drop)
    })
}

fn deadpool(url: &str) -> Service {
    let manager = deadpool_postgres::Manager::new(url.parse().unwrap(), NoTls);
    let pool = deadpool_postgres::Pool::builder(manager).max_size(SIZE).build().unwrap();
    service(pool, |pool, _| async move { pool.get().await.ok()?.batch_execute(WORK).await.ok() })
}

fn bb8(url: &str) -> Service {
    let manager = PostgresConnectionManager::new(url.parse().unwrap(), NoTls);
    let pool = bb8::Pool::builder().max_size(SIZE as u32).build_unchecked(manager);
    service(pool, |pool, _| async move { pool.get().await.ok()?.batch_execute(WORK).await.ok() })
}

/// Requests a second, from twice as many patient clients as there are connections.
async fn capacity(service: Service) -> f64 {
    const EACH: usize = 100;
    let client = async |requests| {
        for _ in 0..requests {
            assert!(service(0).await);
        }
    };
    join_all((0..2 * SIZE).map(|_| client(5))).await;
    let start = Instant::now();
    join_all((0..2 * SIZE).map(|_| client(EACH))).await;
    (2 * SIZE * EACH) as f64 / start.elapsed().as_secs_f64()
}

/// Requests a second that were served in time.
struct Goodput {
    whole: f64,
    steady: f64,
    /// The steady rate of the tenant that got least, over the tenants' mean.
    least_share: f64,
}

async fn offer(service: Service, rate: f64, tenants: usize) -> Goodput {
    let (start, mut random) = (Instant::now(), fastrand::Rng::with_seed(1));
    let (mut due, mut requests) = (Duration::ZERO, Vec::new());
    while due < RUN {
        sleep_until(start + due).await;
        let tenant = random.usize(..tenants);
        let request = timeout(PATIENCE, service(tenant));
        let request = request.map(move |it| (it == Ok(true)).then(|| (tenant, start.elapsed())));
        requests.push(tokio::spawn(request));
        due += Duration::from_secs_f64(-(1.0 - random.f64()).ln() / rate);
    }
    let served = join_all(requests).await.into_iter().filter_map(Result::unwrap);
    let (mut whole, mut steady) = (0.0, vec![0.0; tenants]);
    for (tenant, at) in served.filter(|(_, at)| *at < RUN) {
        whole += 1.0 / RUN.as_secs_f64();
        steady[tenant] += f64::from(at >= ONSET) / (RUN - ONSET).as_secs_f64();
    }
    let (least, steady) = (steady.iter().copied().fold(f64::MAX, f64::min), steady.iter().sum());
    Goodput { whole, steady, least_share: least * tenants as f64 / steady }
}

pub fn run() -> Vec<Curve> {
    let server = PostgresServer::start();
    let url = &format!("{}?sslmode=disable", server.url());
    let pools: [(_, Make); 4] =
        [("scopepool", ours), ("sqlx", sqlx), ("deadpool", deadpool), ("bb8", bb8)];
    // A runtime for each run, whose end closes the run's connections.
    let capacity = two_workers().block_on(async { capacity(deadpool(url)).await });
    let percent = |rate: f64| 100.0 * rate / capacity;
    let show = |it: &Goodput| format!("{:.0} ({:.0})", percent(it.steady), percent(it.whole));

    println!("\n### Goodput, in % of {capacity:.0} requests a second: steady (whole run)\n");
    println!("| Offered | {} |\n|--:|--:|--:|--:|--:|", pools.map(|(name, _)| name).join(" | "));
    let mut curves = pools.map(|(name, _)| Curve { name, points: Vec::new() });
    for load in LOADS {
        let results = pools.map(|(_, make)| {
            two_workers().block_on(async { offer(make(url), load * capacity, 1).await })
        });
        println!(
            "| {:.0} | {} |",
            100.0 * load,
            Vec::from_iter(results.iter().map(show)).join(" | ")
        );
        for (curve, result) in curves.iter_mut().zip(results) {
            curve.points.push((load, result.steady / capacity));
        }
    }
    println!(
        "\n| Tenants in a group | Offered | Goodput | Least served, % of the mean |\n|--:|--:|--:|--:|"
    );
    for (tenants, load) in [(5, 1.5), (5, 3.0), (50, 1.5), (50, 3.0)] {
        let result = two_workers()
            .block_on(async { offer(group(&server).await, load * capacity, tenants).await });
        let (offered, least) = (100.0 * load, 100.0 * result.least_share);
        println!("| {tenants} | {offered:.0} | {} | {least:.0} |", show(&result));
    }
    curves.into()
}
