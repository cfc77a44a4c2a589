//! What the drivers keep of memory and descriptors. It is one test, since it counts the whole process's.

mod flights;
mod relay;
mod streams;

use cap::Cap;
use diesel::sql_types::Binary;
use futures::future::join_all;
use scopepool::diesel::Diesel;
use scopepool::mysql::MySql;
use scopepool::postgres::Postgres;
use scopepool::redis::Redis;
use scopepool::redis::redis::AsyncCommands;
use scopepool::sqlx::Sqlx;
use scopepool::{Conn, Driver, Pool, Reset};
use server_tests::mysql::MySqlServer;
use server_tests::postgres::database;
use server_tests::redis::RedisServer;
use std::alloc::System;
use std::time::{Duration, Instant};

#[global_allocator]
static HEAP: Cap<System> = Cap::new(System, usize::MAX);

const LARGE: usize = 24 << 20;
/// mysql_async keeps a few buffers of up to 4 MiB for the whole process.
const ALLOWED: usize = 23 << 20;

/// `echo` sends so many bytes to the server and back. Returns the driver's name if they stay.
async fn keeps_memory<D: Driver>(
    driver: D,
    echo: impl AsyncFn(Conn<D>, Vec<u8>),
) -> Option<String> {
    let builder = Pool::builder(driver).max_size(2).checkout_timeout(Duration::from_secs(60));
    let pool = builder.reset(Reset::UnlessPlain).build().unwrap();
    let (before, conns) = (HEAP.allocated(), join_all([pool.conn(), pool.conn()]).await);
    for conn in conns {
        echo(conn.unwrap(), vec![b'x'; LARGE]).await;
    }
    let began = Instant::now();
    loop {
        echo(pool.conn().await.unwrap(), vec![b'x']).await;
        let kept = HEAP.allocated().saturating_sub(before);
        if kept < ALLOWED || began.elapsed() > Duration::from_secs(20) {
            pool.close().await;
            return (kept >= ALLOWED)
                .then(|| format!("{}: {} MiB", std::any::type_name::<D>(), kept >> 20));
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

#[tokio::test]
async fn nothing_piles_up() {
    every_driver_frees_its_buffers_after_a_large_value().await;
    flights::a_long_flight_keeps_little_of_each_statement().await;
    streams::a_routed_stream_holds_few_large_rows_back().await;
    relay::a_gigabyte_passes_to_a_slow_reader().await;
    #[cfg(target_os = "linux")]
    relay::ten_thousand_connects_leave_nothing_behind().await;
}

async fn every_driver_frees_its_buffers_after_a_large_value() {
    let (database, redis) = (database(), RedisServer::start());
    let (url, mysql) = (database.url(), MySqlServer::start_with(&["--max-allowed-packet=64M"]));
    let kept = [
        keeps_memory(Postgres::from_url(&url).unwrap(), async |conn, value| {
            conn.query("SELECT $1::bytea", &[&value]).await.unwrap();
        })
        .await,
        keeps_memory(
            Sqlx::from_url(&format!("{url}?sslmode=disable")).unwrap(),
            async |conn, value| {
                sqlx::query("SELECT $1").bind(value).fetch_all(&conn).await.unwrap();
            },
        )
        .await,
        keeps_memory(Diesel::from_url(&url).unwrap(), async |mut conn, value| {
            use diesel::IntoSql;
            let echo = diesel::select(value.into_sql::<Binary>());
            diesel_async::RunQueryDsl::load::<Vec<u8>>(echo, &mut conn).await.unwrap();
        })
        .await,
        keeps_memory(MySql::from_url(&mysql.url()).unwrap(), async |conn, value| {
            conn.query("SELECT ?", (value,)).await.unwrap();
        })
        .await,
        keeps_memory(Redis::from_url(&redis.url()).unwrap(), async |mut conn, value| {
            let () = conn.set("large", value).await.unwrap();
            let _: Vec<u8> = conn.get("large").await.unwrap();
        })
        .await,
    ];
    assert_eq!(Vec::from_iter(kept.into_iter().flatten()), [""; 0]);
}
