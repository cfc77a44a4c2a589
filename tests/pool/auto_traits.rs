//! Callers can rely on a future's auto traits, though no signature shows them.

use crate::support::*;
use futures::FutureExt;
use scopepool::driver::Effect;

fn shareable<F: Future + Send + Sync>(future: F) -> F {
    future
}

#[tokio::test(start_paused = true)]
async fn futures_that_run_statements_are_send_and_sync() {
    let pool = pool_of(1);
    let mut operation = pool.operation(Effect::Plain);
    shareable(operation.connection()).await.unwrap();
    shareable(operation.send(|session| session.work(Duration::ZERO).boxed())).await.unwrap();
    drop(operation);
    assert_eq!(shareable(pool.sandbox(async { 7 })).await.unwrap(), 7);
    let conn = shareable(pool.conn()).await.unwrap();
    shareable(conn.detach()).await.unwrap();
    shareable(pool.close()).await;
}
