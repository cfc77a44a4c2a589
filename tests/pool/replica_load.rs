//! What replicas cost while reads wait for them, and in a full group.

use crate::replicas::{Server, cluster, read, run};
use crate::support::*;
use futures::future::try_join_all;
use futures::stream::{FuturesUnordered, StreamExt};
use futures::{FutureExt, poll};
use scopepool::PoolGroup;
use scopepool::driver::Writes;
use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use tokio::task::JoinHandle;

const WAITERS: usize = 2000;

/// Starts the reads, and returns how often they are polled in the next two seconds.
async fn idle_polls<F>(read: impl Fn() -> F) -> (usize, Vec<JoinHandle<&'static str>>)
where
    F: Future<Output = &'static str> + Send + 'static,
{
    let polls = Arc::new(AtomicUsize::new(0));
    let start = |_| {
        let (mut read, polls) = (read().boxed(), polls.clone());
        tokio::spawn(poll_fn(move |cx| {
            polls.fetch_add(1, Ordering::Relaxed);
            read.poll_unpin(cx)
        }))
    };
    let reads = Vec::from_iter((0..WAITERS).map(start));
    sleep(millis(1100)).await;
    let before = polls.load(Ordering::Relaxed);
    sleep(secs(2)).await;
    (polls.load(Ordering::Relaxed) - before, reads)
}

fn reader(db: &Pool<Server>) -> impl Future<Output = &'static str> + use<> {
    let db = db.clone();
    async move { scope(read(&db)).await }
}

async fn served_by(reads: Vec<JoinHandle<&'static str>>, server: &str) -> usize {
    try_join_all(reads).await.unwrap().into_iter().filter(|it| *it == server).count()
}

#[tokio::test(start_paused = true)]
async fn reads_in_a_replicas_queue_are_not_polled_until_it_moves() {
    let db = cluster().0.max_size(1).build().unwrap();
    let held = db.on_replica(db.conn()).await.unwrap();
    let (polls, reads) = idle_polls(|| reader(&db)).await;
    drop(held);
    assert_eq!((polls, served_by(reads, "replica").await), (0, WAITERS));
}

#[tokio::test(start_paused = true)]
async fn nor_are_those_that_wait_for_a_replica_to_come_back() {
    let (builder, _primary, replica) = cluster();
    let db = builder.replica_fallback(false).checkout_timeout(secs(60)).build().unwrap();
    db.ready().await.unwrap();
    replica.stop();
    sleep(secs(1)).await;
    let (polls, reads) = idle_polls(|| reader(&db)).await;
    replica.reach(1, 100);
    assert_eq!((polls, served_by(reads, "replica").await), (0, WAITERS));
}

#[tokio::test(start_paused = true)]
async fn nor_those_in_the_primarys_queue_until_a_replica_has_caught_up() {
    let (builder, primary, replica) = cluster();
    let db = builder.max_size(1).build().unwrap();
    db.ready().await.unwrap();
    primary.reach(1, 200);
    let position = db.position().await.unwrap();
    let _held = db.conn().await.unwrap();
    let (polls, reads) = idle_polls(|| db.with_position(position, reader(&db))).await;
    replica.reach(1, 200);
    assert_eq!((polls, served_by(reads, "replica").await), (0, WAITERS));
}

#[tokio::test(start_paused = true)]
async fn a_read_leaves_its_queue_for_a_replica_that_has_come_free() {
    let db = cluster().0.replica(Server::new("other")).max_size(1).build().unwrap();
    db.ready().await.unwrap();
    let mut held = try_join_all([(); 2].map(|()| db.on_replica(db.conn()))).await.unwrap();
    let reads = Vec::from_iter((0..6).map(|_| tokio::spawn(reader(&db))));
    sleep(secs(1)).await;
    held.pop();
    let began = Instant::now();
    let served = try_join_all(reads).await.unwrap();
    assert!(served.iter().all(|it| *it == served[0]) && began.elapsed() < secs(1), "{served:?}");
}

#[tokio::test(start_paused = true)]
async fn a_read_leaves_its_queue_as_soon_as_a_sibling_has_a_connection() {
    let db = &cluster().0.max_size(1).build().unwrap();
    let _held = db.on_replica(db.conn()).await.unwrap();
    scope(async {
        let mut waiting = FuturesUnordered::from_iter([read(db)]);
        assert!(poll!(waiting.next()).is_pending());
        run(db, Writes::No).await.unwrap();
        let began = Instant::now();
        assert_eq!((waiting.next().await, began.elapsed()), (Some("primary"), Duration::ZERO));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn the_probes_of_idle_pools_do_not_take_each_others_places() {
    for (tenants, reads_per_visit) in [(8, 1), (8, 5), (30, 1)] {
        let [primary, replica] = ["primary", "replica"].map(Server::new);
        let servers = (primary.clone(), replica.clone());
        let factory =
            move |_: &usize| Ok(Pool::builder(servers.0.clone()).replica(servers.1.clone()));
        let group = PoolGroup::new(10, factory).unwrap();
        for visit in 0..40 {
            let db = group.pool(&(visit % tenants)).unwrap();
            for _ in 0..reads_per_visit {
                assert_eq!(read(&db).await, "replica");
                sleep(millis(100)).await;
            }
        }
        sleep(secs(10)).await;
        // Each visit needs two probes and one connection.
        let logins = primary.logins() + replica.logins();
        assert!(logins <= 3 * 40, "{logins} logins for {tenants} tenants");
    }
}
