//! The MySQL driver, on real MariaDB or MySQL servers.

mod abandoned;
mod connecting;
#[path = "../common/round_trips.rs"]
mod counting;
mod database;
mod declared;
mod defaults;
mod errors;
mod failover;
#[path = "../common/galera.rs"]
mod galera;
mod galera_resets;
mod lone_calls;
mod lost_state;
mod outcomes;
mod programs;
mod resets;
mod rolling_restart;
mod round_trips;
mod sessions;
#[path = "../common/sql.rs"]
mod sql;
mod statements;
mod transactions;
#[path = "../common/transfers.rs"]
mod transfers;
mod unseen_commits;
mod watchdog;

use database::Database;
use scopepool::mysql::MySql;
use scopepool::{Builder, Pool};
use server_tests::mysql::Flavor;
use std::time::Duration;

const PATIENCE: Duration = Duration::from_secs(60);

/// A pool of one, so that each owner follows the last on the same connection.
fn builder_for(driver: MySql) -> Builder<MySql> {
    Pool::builder(driver)
        .max_size(1)
        .checkout_timeout(PATIENCE)
        .ping_timeout(PATIENCE)
        .cleanup_timeout(PATIENCE)
}

fn builder(url: &str) -> Builder<MySql> {
    builder_for(MySql::from_url(url).unwrap())
}

fn fresh() -> (Pool<MySql>, Database) {
    let database = Database::new();
    (builder(&database.url()).build().unwrap(), database)
}

async fn text(pool: &Pool<MySql>, expression: &str) -> String {
    let sql = format!("SELECT IFNULL(CAST(({expression}) AS CHAR), 'NULL')");
    pool.query_one(&sql, ()).await.unwrap().get(0).unwrap()
}

async fn session_id(pool: &Pool<MySql>) -> String {
    text(pool, "CONNECTION_ID()").await
}

fn pick<T>(for_mariadb: T, for_mysql: T) -> T {
    Flavor::under_test().pick(for_mariadb, for_mysql)
}

fn in_transaction() -> &'static str {
    Flavor::under_test().in_transaction()
}

/// A query for one of the session's status variables.
fn status(name: &str) -> String {
    let schema = pick("information_schema", "performance_schema");
    format!("SELECT variable_value FROM {schema}.session_status WHERE variable_name = '{name}'")
}

async fn add(pool: &Pool<MySql>, id: i32) -> Result<(), scopepool::Error> {
    pool.execute("INSERT INTO items (id) VALUES (?)", (id,)).await.map(drop)
}

async fn items(pool: &Pool<MySql>) -> String {
    text(pool, "SELECT IFNULL(GROUP_CONCAT(id ORDER BY id), '') FROM items").await
}

/// Waits, from a connection of its own, until a condition holds on the server.
async fn until(url: &str, condition: &str) {
    let observer = builder(url).build().unwrap();
    let holds = async {
        while text(&observer, condition).await != "1" {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    assert!(tokio::time::timeout(PATIENCE, holds).await.is_ok(), "never true: {condition}");
}

/// Outlasts [`PATIENCE`], so a test passes only if it is stopped.
const LONG_QUERY: &str = "SELECT SLEEP(600)";
const SLEEPERS: &str = "(SELECT count(*) FROM information_schema.processlist WHERE db = DATABASE() AND state = 'User sleep')";

/// Drops `statement` once the server is sleeping in it.
async fn abandon(url: &str, statement: impl Future) {
    let is_running = format!("{SLEEPERS} = 1");
    tokio::select! {
        _ = statement => panic!("the statement ended by itself"),
        () = until(url, &is_running) => {}
    }
}

async fn until_stopped(url: &str) {
    until(url, &format!("{SLEEPERS} = 0")).await;
}
