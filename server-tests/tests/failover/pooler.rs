//! PgBouncer in transaction mode.

use crate::transfers::{Transfers, create_tables};
use scopepool::postgres::Postgres;
use scopepool::{Error, Pool};
use server_tests::pgbouncer::PgBouncer;
use server_tests::postgres::PostgresServer;
use std::time::Duration;

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn statements_and_transactions_work_with_transaction_pooling() {
    let server = PostgresServer::start();
    let bouncer = PgBouncer::start(&server, 3);
    let driver = Postgres::from_url(&bouncer.url()).unwrap().transaction_pooling(true);
    let pool = Pool::builder(driver).checkout_timeout(Duration::from_secs(90)).build().unwrap();
    create_tables(&pool).await;
    let transfers = Transfers::start(&pool, true);
    for n in 0..40i64 {
        let sql = format!("SELECT $1::bigint + {}", n % 7);
        let sum = || async { Ok::<i64, Error>(pool.query_one(&sql, &[&n]).await?.get(0)) };
        assert_eq!(sum().await.unwrap(), n + n % 7);
        assert_eq!(pool.transaction(|| pool.transaction(sum)).await.unwrap(), n + n % 7);
        assert_eq!(pool.query("SELECT nothing", &[]).await.unwrap_err().sqlstate(), Some("42703"));
    }
    assert_eq!(
        pool.execute("UPDATE accounts SET cents = cents WHERE id = $1", &[&1i64]).await.unwrap(),
        1
    );
    transfers.progress(100).await;
    transfers.audit(&pool).await;
    assert_eq!(pool.status().retries, 0);
}
