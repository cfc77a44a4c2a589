//! What the three PostgreSQL drivers must do alike at the edges: outcomes, caches, resets and errors.

mod by_hand;
mod caches;
mod client;
mod cockroach;
#[path = "../common/round_trips.rs"]
mod counting;
mod crowd;
mod deferred_resets;
mod deferred_steps;
mod errors;
#[path = "../common/events.rs"]
mod events;
mod flights;
mod flights_in_trouble;
mod functions;
mod hosted;
mod living;
mod lone_calls;
mod ordinary_schemas;
mod outcomes;
mod own_settings;
mod plans;
mod poolers;
mod read_write;
mod resets;
mod revoked;
mod round_trips;
mod runtimes;
mod sandboxed;
mod session_costs;
mod sessions;
mod siblings;
mod slow_resets;
mod tenants;
mod tls;
mod unheard;
mod urls;
mod watchdog;

use client::Client;
use scopepool::{Builder, Pool};
use server_tests::postgres::psql;
use std::time::Duration;

const PATIENCE: Duration = Duration::from_secs(60);
const HASTY: Duration = Duration::from_millis(300);

/// A pool of one, so that each owner follows the last on the same connection.
fn builder<D: Client>(url: &str) -> Builder<D> {
    let builder = Pool::builder(D::at(url).unwrap()).max_size(1);
    builder.checkout_timeout(PATIENCE).ping_timeout(PATIENCE).cleanup_timeout(PATIENCE)
}

fn pool<D: Client>(url: &str) -> Pool<D> {
    builder(url).build().unwrap()
}

/// Waits until a condition holds on the server.
async fn until(url: &str, condition: &str) {
    let holds = async {
        let began = std::time::Instant::now();
        while psql(url, &format!("SELECT {condition}")) != "t" {
            tokio::time::sleep((began.elapsed() / 4).min(HASTY)).await;
        }
    };
    assert!(tokio::time::timeout(PATIENCE, holds).await.is_ok(), "never true: {condition}");
}

/// Makes a test for each of the named drivers, or for all three, out of each generic case.
macro_rules! on_each {
    ($($case:ident),* $(,)?) => {
        $(crate::on_each!($case: postgres Postgres, sqlx Sqlx, diesel Diesel);)*
    };
    ($case:ident: $($module:ident $driver:ident),*) => {
        mod $case {$(
            #[tokio::test]
            async fn $module() {
                super::$case::<scopepool::$module::$driver>().await;
            }
        )*}
    };
}
use on_each;
