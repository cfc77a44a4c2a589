//! Reads on one replica, and on two.

use crate::postgres::{Ours, busy};
use crate::table::Report;
use crate::two_workers;
use scopepool::postgres::Postgres;
use scopepool::{Pool, scope};
use server_tests::postgres::PostgresServer;
use server_tests::proxy::Proxy;
use std::time::Duration;

const ROWS: i32 = 10_000;
/// With more connections, the cores that every server shares count for more, and round trips for less.
const SIZES: [usize; 2] = [2, 4];

async fn read(db: Ours) {
    let id = fastrand::i32(1..=ROWS);
    let row = db.query_one("SELECT cents FROM accounts WHERE id = $1", &[&id]).await;
    row.unwrap();
}

pub fn run(report: &mut Report) {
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
