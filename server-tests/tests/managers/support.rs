use std::time::Duration;

use bb8_postgres::PostgresConnectionManager;
use deadpool_postgres::tokio_postgres::NoTls;
use deadpool_postgres::{ManagerConfig, RecyclingMethod};
use scopepool::{Builder, Driver, Pool};

/// Generous, for a machine that is busy with other tests.
pub const PATIENCE: Duration = Duration::from_secs(30);

pub fn builder<D: Driver>(driver: D, size: usize) -> Builder<D> {
    Pool::builder(driver).max_size(size).checkout_timeout(PATIENCE).ping_timeout(PATIENCE)
}

/// A pool of one that checks no idle connection, so that a slow test sees no more checks than a fast one.
pub fn one<D: Driver>(driver: D) -> Pool<D> {
    builder(driver, 1).ping_after(None).build().unwrap()
}

/// A pool that checks an idle connection at every checkout.
pub fn wary<D: Driver>(driver: D, size: usize) -> Builder<D> {
    builder(driver, size).ping_after(Duration::ZERO)
}

pub fn deadpool_manager(
    url: &str,
    recycling_method: RecyclingMethod,
) -> deadpool_postgres::Manager {
    let config = ManagerConfig { recycling_method };
    deadpool_postgres::Manager::from_config(url.parse().unwrap(), NoTls, config)
}

pub fn bb8_manager(url: &str) -> PostgresConnectionManager<NoTls> {
    PostgresConnectionManager::new_from_stringlike(url, NoTls).unwrap()
}

/// Waits for something that sends no notice.
pub async fn until(mut condition: impl FnMut() -> bool) {
    let waiting = async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::time::timeout(PATIENCE, waiting).await.expect("it never happened");
}

pub async fn until_idle<D: Driver>(pool: &Pool<D>, count: usize) {
    until(|| pool.status().idle == count).await;
}

/// Drops `work` once `event` has happened.
pub async fn drop_at(event: impl Future<Output = ()>, work: impl Future) {
    tokio::select! {
        _ = work => panic!("it ended before it could be dropped"),
        () = event => {}
    }
}

/// The server's process for a pool's connection, where that dereferences to a PostgreSQL client.
macro_rules! pid {
    ($source:expr) => {
        $source.run(async |client| {
            Ok(client.query_one("select pg_backend_pid()", &[]).await?.get::<_, i32>(0))
        })
    };
}
pub(crate) use pid;
