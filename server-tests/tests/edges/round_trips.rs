//! What a request costs on a busy pool. docs/performance.md has these counts.

use crate::client::Client;
use crate::counting::{Counts, count};
use crate::{on_each, pool};
use scopepool::postgres::Postgres;
use scopepool::sqlx::Sqlx;
use server_tests::pgbouncer::PgBouncer;
use server_tests::postgres::{PostgresServer, Tls};
use server_tests::proxy::Proxy;

on_each!(the_pool_adds_none_but_commit: postgres Postgres, diesel Diesel);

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

#[tokio::test]
async fn a_transaction_pooler_needs_no_more() {
    let server = PostgresServer::start();
    let bouncer = PgBouncer::start(&server, 2);
    let counted = counts::<Postgres>(&server, bouncer.port(), "pgbouncer=true").await;
    assert_eq!(counted, Counts { lone_run: 1, ..FEWEST });
}

#[tokio::test]
async fn sqlx_merges_the_pools_own_statements() {
    let server = PostgresServer::start();
    let expected = Counts {
        unscoped_read: 2,
        read: 2,
        transaction_of_three: 5,
        savepoint: 3,
        empty_transaction: 0,
        transaction_around_run: 5,
        transaction_around_lock: 5,
        lone_run: 2,
    };
    assert_eq!(counts::<Sqlx>(&server, server.port(), "sslmode=disable").await, expected);
}
