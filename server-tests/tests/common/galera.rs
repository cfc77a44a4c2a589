//! What the transfers need in order to run on a Galera cluster behind a load balancer.

use super::transfers::{self, Transfers};
use scopepool::mysql::MySql;
use scopepool::{Error, Pool};
use server_tests::galera::GaleraCluster;
use std::time::Duration;

/// Short, so that a node which has come back soon gets its share.
pub const MAX_LIFETIME: Duration = Duration::from_secs(4);
/// The cluster can stand still for long on a busy machine.
const PATIENCE: Duration = Duration::from_secs(90);

pub fn pool(url: &str) -> Pool<MySql> {
    Pool::builder(MySql::from_url(url).unwrap())
        .max_size(12)
        .max_lifetime(MAX_LIFETIME)
        .checkout_timeout(PATIENCE)
        .build()
        .unwrap()
}

/// Creates the ledger too, and waits for every node to have it all, as a migration should.
pub async fn create_tables(pool: &Pool<MySql>, cluster: &GaleraCluster) {
    let create = async {
        transfers::create_tables(pool).await;
        pool.transaction_with().exactly_once().run(|| async { Ok::<_, Error>(()) }).await.unwrap();
    };
    scopepool::scope(create).await;
    cluster.catch_up();
}

/// Only the audit waits for its node to catch up. The transfers and the ledger must do without.
pub async fn audit(transfers: Transfers, pool: &Pool<MySql>) {
    let audit = async {
        pool.batch_execute("SET wsrep_sync_wait = 1").await.unwrap();
        transfers.audit(pool).await;
    };
    scopepool::scope(audit).await;
}
