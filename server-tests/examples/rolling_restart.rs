//! Restarts each node of a Galera cluster in turn, under 32 tasks that transfer money.
//!
//! `cargo run -p server-tests --example rolling_restart` starts three nodes and HAProxy on
//! loopback, prints a line each second, audits the books and stops everything again.

#[path = "../tests/common/galera.rs"]
mod galera;
#[path = "../tests/common/sql.rs"]
mod sql;
#[path = "../tests/common/transfers.rs"]
mod transfers;

use scopepool::Pool;
use scopepool::mysql::MySql;
use server_tests::galera::GaleraCluster;
use server_tests::haproxy::HaProxy;
use std::time::{Duration, Instant};
use tokio::time::{MissedTickBehavior, interval, sleep};
use transfers::Transfers;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    println!("Starting three Galera nodes and HAProxy");
    let mut cluster = GaleraCluster::start();
    let balancer = HaProxy::start(&cluster.ports());
    let url = cluster.node(0).url_via(balancer.port());
    let pool = galera::pool(&url);
    galera::create_tables(&pool, &cluster).await;

    let exactly_once = true;
    let transfers = Transfers::start(&pool, exactly_once);
    let cluster = tokio::select! {
        cluster = async {
            transfers.progress(500).await;
            for node in 0..3 {
                println!("Restarting node {node}");
                cluster = tokio::task::spawn_blocking(move || {
                    cluster.restart(node);
                    cluster
                })
                .await?;
                println!("Node {node} is back, and gets connections as old ones are retired");
                sleep(galera::MAX_LIFETIME + Duration::from_secs(2)).await;
            }
            anyhow::Ok(cluster)
        } => cluster?,
        never = report(&pool, &transfers, &balancer) => match never {},
    };

    galera::audit(transfers, &pool).await;
    println!("The audit found nothing lost and nothing doubled");
    pool.close().await;
    drop(cluster);
    Ok(())
}

async fn report(
    pool: &Pool<MySql>,
    transfers: &Transfers,
    balancer: &HaProxy,
) -> std::convert::Infallible {
    let (start, mut ticks) = (Instant::now(), interval(Duration::from_secs(1)));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    ticks.tick().await;
    let totals = || (transfers.counts(), pool.status().retries);
    let mut before = totals();
    println!("second  transfers  retries  errors  connections by node");
    loop {
        ticks.tick().await;
        let now @ ((done, failed), retries) = totals();
        let ((done_before, failed_before), retries_before) = std::mem::replace(&mut before, now);
        let nodes: String = (balancer.backends().iter())
            .map(|node| match (node.is_up, node.connections) {
                (false, 0) => "  down".to_owned(),
                (_, connections) => format!("{connections:6}"),
            })
            .collect();
        println!(
            "{:6}  {:9}  {:7}  {:6}  {nodes}",
            start.elapsed().as_secs(),
            done - done_before,
            retries - retries_before,
            failed - failed_before,
        );
    }
}
