//! What a stream holds back while it may still have to start again on another server.

use crate::HEAP;
use futures::{Stream, TryStreamExt};
use scopepool::driver::Replicated;
use scopepool::postgres::Postgres;
use scopepool::sqlx::Sqlx;
use scopepool::{Pool, ReplicaState};
use server_tests::postgres::PostgresServer;
use std::fmt::Debug;
use std::pin::pin;
use std::time::Duration;

const ROWS: &str = "SELECT repeat('x', 200000), pg_is_in_recovery() FROM generate_series(1, 1200)";
const ALLOWED: usize = 8 << 20;

async fn serving<D: Replicated>([primary, replica]: [D; 2]) -> Pool<D> {
    let pool = Pool::builder(primary).replica(replica).build().unwrap();
    pool.ready().await.unwrap();
    while pool.replica_status()[0].replica != Some(ReplicaState::Serving) {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    pool
}

/// Each item says whether its row is a standby's.
async fn read(before: usize, rows: impl Stream<Item = Result<bool, impl Debug>>) {
    let mut rows = pin!(rows);
    while let Some(is_standbys) = rows.try_next().await.unwrap() {
        let held = HEAP.allocated().saturating_sub(before);
        assert!(is_standbys && held < ALLOWED, "{} MiB are held", held >> 20);
    }
}

pub async fn a_routed_stream_holds_few_large_rows_back() {
    let primary = PostgresServer::start();
    let standby = primary.start_replica();
    let urls = [&primary, &standby].map(|it| it.url() + "?sslmode=disable");

    let pool = serving(urls.each_ref().map(|url| Postgres::from_url(url).unwrap())).await;
    pool.on_replica(async {
        let (before, rows) = (HEAP.allocated(), pool.query_stream(ROWS, &[]).await.unwrap());
        read(before, rows.map_ok(|row| row.get(1))).await;
    })
    .await;

    let pool = serving(urls.each_ref().map(|url| Sqlx::from_url(url).unwrap())).await;
    pool.on_replica(async {
        let rows = sqlx::query(ROWS).fetch(&pool).map_ok(|row| sqlx::Row::get(&row, 1));
        read(HEAP.allocated(), rows).await;
    })
    .await;
}
