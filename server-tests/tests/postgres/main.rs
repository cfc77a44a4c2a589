//! The PostgreSQL driver, on a real server.

mod abandoned;
mod connecting;
mod ownership;
mod sessions;
mod statements;

use scopepool::postgres::Postgres;
use scopepool::{Builder, Pool};
use server_tests::postgres::{Database, database};
use std::time::Duration;

/// A pool of one, so that each owner follows the last on the same connection.
fn builder(url: &str) -> Builder<Postgres> {
    Pool::builder(Postgres::from_url(url).unwrap())
        .max_size(1)
        .checkout_timeout(Duration::from_secs(60))
}

fn fresh() -> (Pool<Postgres>, Database) {
    let database = database();
    (builder(&database.url()).build().unwrap(), database)
}

async fn text(pool: &Pool<Postgres>, expression: &str) -> String {
    pool.query_one(&format!("SELECT ({expression})::text"), &[]).await.unwrap().get(0)
}

async fn backend(pool: &Pool<Postgres>) -> String {
    text(pool, "pg_backend_pid()").await
}

/// Waits, from a connection of its own, until a condition holds on the server.
async fn until(database: &Database, condition: &str) {
    let observer = builder(&database.url()).build().unwrap();
    let holds = async {
        while text(&observer, condition).await != "true" {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    assert!(
        tokio::time::timeout(Duration::from_secs(60), holds).await.is_ok(),
        "never true: {condition}"
    );
}

const SLEEPERS: &str = "(SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep')";
const ADVISORY_LOCKS: &str = "(SELECT count(*) FROM pg_locks JOIN pg_database d ON d.oid = database WHERE locktype = 'advisory' AND datname = current_database())";
