//! What replicas cost a request.

use crate::client::Client;
use crate::cluster::*;
use crate::on_each;
use scopepool::postgres::Postgres;
use scopepool::{Pool, scope};
use server_tests::proxy::Proxy;
use std::any::TypeId;
use std::time::Duration;

on_each!(a_request_pays_nothing_for_them_and_one_for_a_position);

/// The least of several tries, since the first prepares and a pause has the reset sent alone.
async fn least<D: Client>(db: &Pool<D>, proxies: &[Proxy], request: impl AsyncFn()) -> usize {
    let count = || proxies.iter().map(Proxy::round_trips).sum::<usize>();
    let mut least = usize::MAX;
    for _ in 0..20 {
        let before = count();
        scope(request()).await;
        // These wait for a reset that is not deferred, and send nothing.
        drop(db.conn().await.unwrap());
        scope(async { drop(db.on_replica(db.conn()).await.unwrap()) }).await;
        least = least.min(count() - before);
    }
    least
}

/// For a read, a write, and both twice over.
async fn counts<D: Client>(db: &Pool<D>, proxies: &[Proxy], read: impl AsyncFn()) -> [usize; 3] {
    let write = async || D::batch(db, INSERT).await.unwrap();
    let both = async || _ = (write().await, read().await, write().await, read().await);
    [
        least(db, proxies, &read).await,
        least(db, proxies, write).await,
        least(db, proxies, both).await,
    ]
}

async fn a_request_pays_nothing_for_them_and_one_for_a_position<D: Client>() {
    let cluster = Cluster::start();
    let proxies = [&cluster.primary, &cluster.standbys[0]].map(|it| Proxy::start(it.port()));
    let plain = || builder::<D>(&url(proxies[0].port())).max_size(1);
    let replicated = plain().replica(D::at(&url(proxies[1].port())));
    // Seldom, so that the probes' own round trips are not counted.
    let db = &serving(replicated.replica_check_every(Duration::from_secs(3600))).await;
    let plain = &plain().build().unwrap();
    // As text, since a client may or may not send the close of a prepared statement by itself.
    let read = async || db.on_replica(D::batch(db, ROWS)).await.unwrap();
    let without = counts(plain, &proxies, async || D::batch(plain, ROWS).await.unwrap()).await;
    assert_eq!(counts(db, &proxies, &read).await, without);

    // Nor does it cost one to learn that a query on the primary has not written.
    if TypeId::of::<D>() == TypeId::of::<Postgres>() {
        assert_eq!(least(db, &proxies, async || _ = D::it(db, ROWS).await).await, 1);
    }

    let read_only = async || _ = (read().await, db.position().await.unwrap());
    assert_eq!(least(db, &proxies, read_only).await, without[0]);
    let with_position = async || _ = D::batch(db, INSERT).await.and(db.position().await).unwrap();
    assert_eq!(least(db, &proxies, with_position).await, without[1] + 1);
}
