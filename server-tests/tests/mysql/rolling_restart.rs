use crate::galera::{self, MAX_LIFETIME};
use crate::transfers::Transfers;
use server_tests::galera::GaleraCluster;
use server_tests::haproxy::HaProxy;
use std::time::{Duration, Instant};
use tokio::time::sleep;

/// The transfers run on the workers, so this thread is free to block on the servers.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_galera_cluster_restarts_node_by_node_with_nothing_lost_or_doubled() {
    let mut cluster = GaleraCluster::start();
    let balancer = HaProxy::start(&cluster.ports());
    let url = cluster.node(0).url_via(balancer.port());
    for exactly_once in [false, true] {
        let pool = galera::pool(&url);
        galera::create_tables(&pool, &cluster).await;
        let transfers = Transfers::start(&pool, exactly_once);
        transfers.progress(100).await;
        every_node_gets_connections(&balancer, &transfers).await;
        for node in 0..3 {
            cluster.restart(node);
            every_node_gets_connections(&balancer, &transfers).await;
            transfers.progress(100).await;
        }
        galera::audit(transfers, &pool).await;
        pool.close().await;
    }
}

async fn every_node_gets_connections(balancer: &HaProxy, transfers: &Transfers) {
    balancer.wait_until_all_are_up();
    let start = Instant::now();
    let spread = async {
        while balancer.backends().iter().any(|node| node.connections == 0) {
            sleep(Duration::from_millis(20)).await;
        }
    };
    // The time to replace the last of the old connections is counted in work, not on the clock.
    let one_lifetime = async {
        sleep(MAX_LIFETIME).await;
        transfers.progress(200).await;
    };
    tokio::select! {
        () = spread => println!("every node had connections after {:.1?}", start.elapsed()),
        () = one_lifetime => panic!("a node is still unused: {:?}", balancer.backends()),
    }
}
