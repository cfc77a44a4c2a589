//! The same sqlx code on scopepool and on sqlx's own pool, each with its defaults.

use crate::postgres::{SIZE, busy, one_sqlx, read_sqlx, start_server, transaction_sqlx};
use crate::table::Report;
use crate::two_workers;
use scopepool::scope;
use scopepool::sqlx::Sqlx;
use sqlx_core::acquire::Acquire;
use sqlx_core::query_as::query_as;
use sqlx_postgres::{PgExecutor, PgPoolOptions};

type Ours = scopepool::Pool<Sqlx>;

async fn transaction(pool: Ours) {
    let body = || async {
        for _ in 0..3 {
            read_sqlx(&pool).await;
        }
        Ok::<_, scopepool::Error>(())
    };
    scope(pool.transaction(body)).await.unwrap();
}

async fn by_begin(pool: Ours) {
    scope(async {
        let mut transaction = pool.begin().await.unwrap();
        for _ in 0..3 {
            read_sqlx(&mut *transaction).await;
        }
        transaction.commit().await.unwrap();
    })
    .await;
}

async fn all_rows(executor: impl PgExecutor<'_>) {
    let rows: Vec<(i32, i64)> = query_as("TABLE accounts").fetch_all(executor).await.unwrap();
    assert_eq!(rows.len(), 10_000);
}

pub fn run(report: &mut Report) {
    let (server, proxy) = start_server();
    let runtime = &two_workers();
    let _context = runtime.enter();
    for (url, place) in [(server.url(), "on loopback"), (server.url_via(proxy.port()), "1 ms away")]
    {
        let url = url + "?sslmode=disable";
        let pool = Ours::builder(Sqlx::from_url(&url).unwrap()).max_size(SIZE).build().unwrap();
        let (ours, by_hand) = (("scopepool", pool.clone()), ("scopepool, by begin()", pool));
        let theirs = PgPoolOptions::new().max_connections(SIZE as u32).connect_lazy(&url).unwrap();
        let theirs = ("sqlx's pool, no reset", theirs);
        let mut compare = |work, contenders| {
            report.compare(&format!("sqlx {place}, {work}"), "µs per request", contenders);
        };
        let one = |pool: Ours| async move { scope(read_sqlx(&pool)).await };
        compare("one read", vec![busy(runtime, &ours, one), busy(runtime, &theirs, one_sqlx)]);
        let contenders = vec![
            busy(runtime, &ours, transaction),
            busy(runtime, &theirs, transaction_sqlx),
            busy(runtime, &by_hand, by_begin),
        ];
        compare("a transaction of three reads", contenders);
        let contenders = vec![
            busy(runtime, &ours, |pool| async move { scope(all_rows(&pool)).await }),
            busy(runtime, &theirs, |pool| async move { all_rows(&pool).await }),
        ];
        compare("10,000 rows", contenders);
    }
}
