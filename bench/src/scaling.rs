//! Past one pool: reads on replicas, and a checkout in a group of many.

use crate::peers::Nothing;
use crate::postgres::{Ours, busy};
use crate::table::{Contender, Report};
use crate::two_workers;
use scopepool::postgres::Postgres;
use scopepool::{Pool, PoolGroup, scope};
use server_tests::postgres::PostgresServer;
use server_tests::proxy::Proxy;
use std::time::{Duration, Instant};
use tokio::runtime::Runtime;

const ROWS: i32 = 10_000;
/// With more connections, the cores that every server shares count for more, and round trips for less.
const SIZES: [usize; 2] = [2, 4];
const CHECKOUTS: usize = 200_000;

async fn read(db: Ours) {
    let id = fastrand::i32(1..=ROWS);
    let row = db.query_one("SELECT cents FROM accounts WHERE id = $1", &[&id]).await;
    row.unwrap();
}

pub fn replicas(report: &mut Report) {
    let primary = PostgresServer::start();
    primary.psql(&format!(
        "CREATE TABLE accounts AS SELECT id, 100::bigint AS cents FROM generate_series(1, {ROWS}) id;
         ALTER TABLE accounts ADD PRIMARY KEY (id); ANALYZE accounts"
    ));
    let standbys = [(); 2].map(|()| primary.start_replica());
    let proxies = [&primary, &standbys[0], &standbys[1]].map(|it| Proxy::start(it.port()));
    let drivers = proxies.each_ref().map(|proxy| {
        proxy.set_delay(Duration::from_micros(500));
        Postgres::from_url(&format!("{}?sslmode=disable", primary.url_via(proxy.port()))).unwrap()
    });
    let runtime = &two_workers();
    for size in SIZES {
        let pools =
            [("scopepool, one replica", 1), ("scopepool, two replicas", 2), ("scopepool, none", 0)];
        let pools = pools.map(|(name, replicas)| {
            let builder = Pool::builder(drivers[0].clone()).max_size(size);
            let replicas = drivers[1..=replicas].iter().cloned();
            (name, replicas.fold(builder, |builder, it| builder.replica(it)).build().unwrap())
        });
        let request = |db: Ours| scope(db.on_replica(read(db.clone())));
        let contenders = pools.iter().map(|pool| busy(runtime, pool, request)).collect();
        report.compare(
            &format!("One read, 1 ms from each server, {size} connections each"),
            "µs per request",
            contenders,
        );
    }
}

/// One task asks the group for one of `used` pools after another, and checks out.
fn lookups<'a>(
    runtime: &'a Runtime,
    name: &'static str,
    pools: usize,
    used: usize,
) -> Contender<'a> {
    let group = PoolGroup::new(pools, |_: &usize| Ok(Pool::builder(Nothing).max_size(1))).unwrap();
    let cycle = async |group: &PoolGroup<usize, Nothing>, key| {
        scope(async { drop(group.pool(&key).unwrap().conn().await.unwrap()) }).await;
    };
    runtime.block_on(async {
        for key in 0..pools {
            cycle(&group, key).await;
        }
    });
    let measure = move || {
        let start = Instant::now();
        runtime.block_on(async {
            for number in 0..CHECKOUTS {
                cycle(&group, number % used).await;
            }
        });
        start.elapsed().as_secs_f64() * 1e9 / CHECKOUTS as f64
    };
    (name, Box::new(measure))
}

pub fn group(report: &mut Report) {
    let runtime = &two_workers();
    let contenders = vec![
        lookups(runtime, "scopepool, 100 pools", 100, 100),
        lookups(runtime, "scopepool, 100 in use of 10,000", 10_000, 100),
        lookups(runtime, "scopepool, 10,000 in use", 10_000, 10_000),
    ];
    report.compare("A checkout in a group", "ns", contenders);
}
