//! What a request costs on a busy pool. docs/performance.md has these counts.

use crate::client::Client;
use crate::counting::{Counts, count};
use crate::session_costs::round_trips;
use crate::{on_each, pool};
use scopepool::sqlx::Sqlx;
use server_tests::pgbouncer::PgBouncer;
use server_tests::postgres::{PostgresServer, Tls};
use server_tests::proxy::Proxy;
use sqlx::Acquire;

on_each!(the_pool_adds_none_but_commit, a_transaction_pooler_needs_no_more);

const FEWEST: Counts = Counts {
    unscoped_read: 1,
    read: 1,
    transaction_of_three: 4,
    savepoint: 2,
    empty_transaction: 0,
    transaction_around_run: 2,
    transaction_around_lock: 2,
    lone_run: 2,
};

async fn counts<D: Client>(server: &PostgresServer, port: u16, options: &str) -> Counts {
    let proxy = Proxy::start(port);
    let pool = pool::<D>(&format!("{}?{options}", server.url_via(proxy.port())));
    count(&pool, &proxy, async || D::it(&pool, "SELECT 'one' AS it").await.map(drop)).await
}

async fn the_pool_adds_none_but_commit<D: Client>() {
    let server = PostgresServer::start_with_tls(Tls::Offered);
    for options in ["sslmode=disable", "sslmode=require"] {
        assert_eq!(counts::<D>(&server, server.port(), options).await, FEWEST, "{options}");
    }
    let bouncer = PgBouncer::start_with(&server, "pool_mode = session");
    assert_eq!(counts::<D>(&server, bouncer.port(), "pgbouncer=false").await, FEWEST, "PgBouncer");
}

async fn a_transaction_pooler_needs_no_more<D: Client>() {
    let server = PostgresServer::start();
    let bouncer = PgBouncer::start(&server, 2);
    let counted = counts::<D>(&server, bouncer.port(), "pgbouncer=true").await;
    assert_eq!(counted, Counts { lone_run: 1, ..FEWEST });
}

#[tokio::test]
async fn sqlxs_own_begin_costs_one_more() {
    let server = PostgresServer::start();
    let proxy = Proxy::start(server.port());
    let pool = pool::<Sqlx>(&format!("{}?sslmode=disable", server.url_via(proxy.port())));
    let three = async || {
        let mut transaction = pool.begin().await?;
        for _ in 0..3 {
            sqlx::query("SELECT 1").execute(&mut *transaction).await?;
        }
        Ok(transaction.commit().await?)
    };
    assert_eq!(round_trips(&pool, &proxy, three).await, 5);
}
