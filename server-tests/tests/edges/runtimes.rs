//! A second runtime uses a pool, while nobody drives the first.

use crate::client::Client;
use crate::{PATIENCE, builder};
use scopepool::{Pool, scope};
use server_tests::postgres::database;
use std::time::Duration;
use tokio::runtime::{Builder, Runtime};

fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

fn takes_turns<D: Client>(pool: &Pool<D>, sql: &str) {
    let (first, second) = (runtime(), runtime());
    for runtime in [&first, &second, &first, &second] {
        // Far less than the pool's own deadlines, so none of those may be needed.
        let limit = PATIENCE - Duration::from_secs(40);
        let work = async { tokio::time::timeout(limit, scope(D::batch(pool, sql))).await };
        runtime.block_on(work).expect("it hangs").unwrap();
    }
    second.block_on(pool.close());
}

fn on_every_kind_of_pool<D: Client>() {
    let database = database();
    let builder = || builder::<D>(&database.url());
    takes_turns(&builder().build().unwrap(), "SELECT 1");
    // This leaves a reset on the first runtime.
    takes_turns(&builder().build().unwrap(), "CREATE TEMP TABLE draft ()");
    takes_turns(&builder().sandboxed().build().unwrap(), "SELECT 1");
}

#[test]
fn postgres() {
    on_every_kind_of_pool::<scopepool::postgres::Postgres>();
}

#[test]
fn sqlx() {
    on_every_kind_of_pool::<scopepool::sqlx::Sqlx>();
}

#[test]
fn diesel() {
    on_every_kind_of_pool::<scopepool::diesel::Diesel>();
}
