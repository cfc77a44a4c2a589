//! What a service needs of PostgreSQL besides statements: settings from its environment, a
//! listener, a leader, bulk loads, a web framework and databases for its tests.

mod actix_web;
mod binary_copy;
mod copy_types;
mod environment;
#[path = "../common/events.rs"]
mod events;
mod leader;
mod listener;
#[path = "../common/sql.rs"]
mod sql;
mod testing;
mod trust;

use scopepool::driver::{Sessions, SqlDriver};
use scopepool::leader::LockBuilder;
use scopepool::listen::ListenerBuilder;
use scopepool::{Builder, Error, Pool};
use std::time::Duration;

const PATIENCE: Duration = Duration::from_secs(60);
/// The sessions of this database, but for the one that asks.
const OTHERS: &str = "FROM pg_stat_activity WHERE datname = current_database() \
                      AND backend_type = 'client backend' AND pid <> pg_backend_pid()";

/// The calls that the three drivers have under the same names.
trait Service: SqlDriver + Sessions + Clone + std::fmt::Debug {
    fn at(url: &str) -> Self;
    fn from_env() -> Result<Self, Error>;
    fn listener(pool: &Pool<Self>) -> ListenerBuilder;
    fn lock(pool: &Pool<Self>, key: i64) -> LockBuilder;
}

macro_rules! services {
    ($($driver:ty),*) => {$(
        impl Service for $driver {
            fn at(url: &str) -> Self {
                Self::from_url(url).unwrap()
            }

            fn from_env() -> Result<Self, Error> {
                Self::from_env()
            }

            fn listener(pool: &Pool<Self>) -> ListenerBuilder {
                pool.listener()
            }

            fn lock(pool: &Pool<Self>, key: i64) -> LockBuilder {
                pool.advisory_lock(key)
            }
        }
    )*};
}
services!(scopepool::postgres::Postgres, scopepool::sqlx::Sqlx, scopepool::diesel::Diesel);

fn builder<D: Service>(url: &str) -> Builder<D> {
    Pool::builder(D::at(url)).max_size(1).checkout_timeout(PATIENCE).ping_timeout(PATIENCE)
}

fn pool<D: Service>(url: &str) -> Pool<D> {
    builder(url).build().unwrap()
}

/// Fails the test if something that must happen does not.
async fn soon<F: Future>(event: F) -> F::Output {
    tokio::time::timeout(PATIENCE, event).await.expect("it never happened")
}

/// Waits for something that sends no notice.
async fn until(mut condition: impl AsyncFnMut() -> bool) {
    soon(async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    })
    .await;
}

/// Runs a call that blocks, while the test's other tasks go on.
fn blocking<T>(call: impl FnOnce() -> T) -> T {
    tokio::task::block_in_place(call)
}

/// Makes a test for each of the named drivers, or for all three, out of each generic case.
macro_rules! on_each {
    ($($case:ident),* $(,)?) => {
        $(crate::on_each!($case: postgres Postgres, sqlx Sqlx, diesel Diesel);)*
    };
    ($case:ident: $($module:ident $driver:ident),*) => {
        mod $case {$(
            #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            async fn $module() {
                super::$case::<scopepool::$module::$driver>().await;
            }
        )*}
    };
}
use on_each;
