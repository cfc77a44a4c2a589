//! Counting the round trips of a request in a scope, with the reset that follows it.

use scopepool::driver::SqlDriver;
use scopepool::{Error, Pool, scope};
use server_tests::proxy::Proxy;
use std::fmt::Debug;

#[derive(Debug, PartialEq)]
pub struct Counts {
    pub unscoped_read: usize,
    pub read: usize,
    pub transaction_of_three: usize,
    pub savepoint: usize,
    pub empty_transaction: usize,
    pub transaction_around_run: usize,
    pub transaction_around_lock: usize,
    pub lone_run: usize,
}

/// `pool` has one connection, through `proxy`. `read` runs a statement that can be cached.
pub async fn count<D: SqlDriver, E: From<Error> + Debug>(
    pool: &Pool<D>,
    proxy: &Proxy,
    read: impl AsyncFn() -> Result<(), E>,
) -> Counts {
    let three = || async { read().await.and(read().await).and(read().await) };
    let run = || pool.run(async |raw| D::run_sql(raw, "SELECT 1").await);
    let lock = || async {
        D::run_sql(&mut *pool.conn().await?.lock().await?, "SELECT 1").await.unwrap();
        Ok::<_, Error>(())
    };
    let nothing = || async { Ok::<_, Error>(()) };
    let savepoint = || pool.transaction(|| read());
    Counts {
        unscoped_read: least(pool, proxy, || read()).await,
        read: least(pool, proxy, || scope(read())).await,
        transaction_of_three: least(pool, proxy, || scope(pool.transaction(three))).await,
        savepoint: least(pool, proxy, || scope(pool.transaction(savepoint))).await,
        empty_transaction: least(pool, proxy, || scope(pool.transaction(nothing))).await,
        transaction_around_run: least(pool, proxy, || scope(pool.transaction(run))).await,
        transaction_around_lock: least(pool, proxy, || scope(pool.transaction(lock))).await,
        lone_run: least(pool, proxy, || scope(run())).await,
    }
}

/// The least of several tries, since the first prepares and a pause has the reset sent alone.
async fn least<D: SqlDriver, E: Debug, F: Future<Output = Result<(), E>>>(
    pool: &Pool<D>,
    proxy: &Proxy,
    request: impl Fn() -> F,
) -> usize {
    let mut least = usize::MAX;
    for _ in 0..20 {
        let before = proxy.round_trips();
        request().await.unwrap();
        // This waits for a reset that is not deferred, and sends nothing.
        drop(pool.conn().await.unwrap());
        least = least.min(proxy.round_trips() - before);
    }
    least
}
