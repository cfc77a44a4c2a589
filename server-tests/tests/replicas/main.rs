//! More than one server: replicas under the three PostgreSQL drivers, and many databases under one cap.

mod client;
mod cluster;
mod faults;
mod group;
mod notifications;
mod parity;
mod probes;
mod round_trips;
mod routing;
#[path = "../common/sql.rs"]
mod sql;
#[path = "../common/transfers.rs"]
mod transfers;
mod unseen;
mod writes;

use std::time::Duration;

const PATIENCE: Duration = Duration::from_secs(60);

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

/// Makes a test for each of the named drivers, or for all three, out of each generic case.
///
/// The case itself runs on the test's thread, so it may block while its tasks go on.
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
