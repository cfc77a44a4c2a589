//! Handlers of a web service, 1 ms from PostgreSQL. Each of scopepool's requests is in an elastic scope.

use crate::postgres::{SIZE, busy, light};
use crate::table::{Contender, Report};
use crate::two_workers;
use futures::future::{join_all, join3};
use scopepool::driver::Sessions;
use scopepool::postgres::Postgres;
use scopepool::sqlx::Sqlx;
use scopepool::{Pool, Session, elastic};
use server_tests::postgres::PostgresServer;
use server_tests::proxy::Proxy;
use sqlx_core::query::query;
use sqlx_postgres::{PgConnection, PgPool, PgPoolOptions, Postgres as Pg};
use std::time::{Duration, Instant};
use tokio::runtime::Runtime;

const ROWS: i32 = 10_000;
const TENANTS: i32 = 20;
const READ: &str = "SELECT cents FROM accounts WHERE id = $1";
const ROLE: &str = "tenant_user";
const SLOW_CALL: Duration = Duration::from_millis(500);

tokio::task_local! {
    /// How a request tells sqlx's hooks who it is.
    static TENANT: String;
}

/// A pool as a service uses it. A read fails unless it finds its row.
trait Db: Clone + Send + Sync + 'static {
    fn read(&self, id: i32) -> impl Future<Output = ()> + Send;

    fn as_tenant<F>(&self, tenant: String, work: F) -> impl Future<Output = ()> + Send
    where
        F: Future<Output = ()> + Send;
}

fn declare<D: Sessions, F: Future>(
    pool: &Pool<D>,
    tenant: String,
    work: F,
) -> impl Future<Output = F::Output> {
    pool.with_session(Session::new().set("app.tenant", tenant).role(ROLE), work)
}

impl Db for Pool<Postgres> {
    async fn read(&self, id: i32) {
        self.query_one(READ, &[&id]).await.unwrap();
    }

    async fn as_tenant<F: Future<Output = ()> + Send>(&self, tenant: String, work: F) {
        declare(self, tenant, work).await;
    }
}

impl Db for Pool<Sqlx> {
    async fn read(&self, id: i32) {
        query::<Pg>(READ).bind(id).fetch_one(self).await.unwrap();
    }

    async fn as_tenant<F: Future<Output = ()> + Send>(&self, tenant: String, work: F) {
        declare(self, tenant, work).await;
    }
}

impl Db for PgPool {
    async fn read(&self, id: i32) {
        query::<Pg>(READ).bind(id).fetch_one(self).await.unwrap();
    }

    async fn as_tenant<F: Future<Output = ()> + Send>(&self, tenant: String, work: F) {
        TENANT.scope(tenant, work).await;
    }
}

async fn set_tenant(connection: &mut PgConnection) -> Result<(), sqlx_core::Error> {
    let set = "SELECT set_config('app.tenant', $1, false), set_config('role', $2, false)";
    query::<Pg>(set).bind(TENANT.get()).bind(ROLE).execute(connection).await.map(drop)
}

fn any_id() -> i32 {
    fastrand::i32(1..=ROWS)
}

// An elastic scope means nothing to sqlx's pool, and costs it next to nothing.
async fn slow_call(db: impl Db) {
    elastic(async {
        db.read(any_id()).await;
        tokio::time::sleep(SLOW_CALL).await;
        db.read(any_id()).await;
    })
    .await;
}

async fn three_joined(db: impl Db) {
    elastic(join3(db.read(any_id()), db.read(any_id()), db.read(any_id()))).await;
}

async fn tenants_read(db: impl Db) {
    let id = any_id();
    elastic(db.as_tenant((id % TENANTS).to_string(), db.read(id))).await;
}

/// 100 requests arrive at once. The figure is the time until the last is served.
fn burst<'a>(runtime: &'a Runtime, (name, db): &'a (&'static str, impl Db)) -> Contender<'a> {
    let measure = move || {
        let start = Instant::now();
        let requests = (0..100).map(|_| runtime.spawn(slow_call(db.clone())));
        runtime.block_on(join_all(requests)).into_iter().for_each(Result::unwrap);
        start.elapsed().as_secs_f64() * 1e3
    };
    (name, Box::new(measure))
}

pub fn run(report: &mut Report) {
    let server = PostgresServer::start();
    server.psql(&format!(
        "CREATE TABLE accounts AS SELECT id, (id % {TENANTS})::text AS tenant, 100::bigint AS cents
             FROM generate_series(1, {ROWS}) id;
         ALTER TABLE accounts ADD PRIMARY KEY (id), ENABLE ROW LEVEL SECURITY; ANALYZE accounts;
         CREATE POLICY own ON accounts USING (tenant = current_setting('app.tenant'));
         CREATE ROLE {ROLE}; GRANT SELECT ON accounts TO {ROLE}"
    ));
    let proxy = Proxy::start(server.port());
    proxy.set_delay(Duration::from_micros(500));
    let url = format!("{}?sslmode=disable", server.url_via(proxy.port()));

    let runtime = &two_workers();
    let _context = runtime.enter();
    let pools = |url: &str, size: usize, options: PgPoolOptions| {
        let ours = Pool::builder(Postgres::from_url(url).unwrap()).max_size(size);
        let over_sqlx = Pool::builder(Sqlx::from_url(url).unwrap()).max_size(size);
        (
            ("scopepool", ours.build().unwrap()),
            ("sqlx", options.max_connections(size as u32).connect_lazy(url).unwrap()),
            ("scopepool's sqlx driver", over_sqlx.build().unwrap()),
        )
    };
    let title = |work| format!("A service 1 ms from PostgreSQL, {work}");

    let (ours, sqlx, over_sqlx) = pools(&url, 4, PgPoolOptions::new());
    let contenders = vec![burst(runtime, &ours), burst(runtime, &sqlx), burst(runtime, &over_sqlx)];
    report.compare(&title("100 slow calls on 4 connections"), "ms for all", contenders);

    let (ours, sqlx, over_sqlx) = pools(&url, SIZE, PgPoolOptions::new());
    let contenders = vec![
        busy(runtime, &ours, three_joined),
        busy(runtime, &sqlx, three_joined),
        busy(runtime, &over_sqlx, three_joined),
    ];
    report.compare(&title("join! of three reads"), "µs per request", contenders);
    let contenders = vec![
        light(runtime, &ours, three_joined),
        light(runtime, &sqlx, three_joined),
        light(runtime, &over_sqlx, three_joined),
    ];
    report.compare(&title("the same, lightly loaded"), "µs of latency", contenders);

    // The hook shows that the connection is alive, so sqlx is spared its own ping.
    let hooked = PgPoolOptions::new()
        .test_before_acquire(false)
        .after_connect(|connection, _| Box::pin(set_tenant(connection)))
        .before_acquire(|connection, _| {
            Box::pin(async { set_tenant(connection).await.map(|()| true) })
        });
    let nearby = format!("{}?sslmode=disable", server.url());
    let on_loopback = "A service beside PostgreSQL, a tenant's read".to_owned();
    for (url, title) in [(&url, title("a tenant's read")), (&nearby, on_loopback)] {
        let (ours, (_, sqlx), over_sqlx) = pools(url, SIZE, hooked.clone());
        let sqlx = ("sqlx, before_acquire", sqlx);
        let contenders = vec![
            busy(runtime, &ours, tenants_read),
            busy(runtime, &sqlx, tenants_read),
            busy(runtime, &over_sqlx, tenants_read),
        ];
        report.compare(&title, "µs per request", contenders);
    }
}
