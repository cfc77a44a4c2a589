//! The local socket through which sqlx connects.

use crate::HEAP;
use futures::TryStreamExt;
use scopepool::Pool;
use scopepool::sqlx::Sqlx;
use server_tests::postgres::{PostgresServer, database};
use sqlx::Row;
use std::time::Duration;

const ROW: usize = 64 << 10;
const GIGABYTE: usize = 1 << 30;
const ALLOWED: usize = 8 << 20;

pub async fn a_gigabyte_passes_to_a_slow_reader() {
    let database = database();
    let pool = Pool::builder(Sqlx::from_url(&database.url()).unwrap()).build().unwrap();
    let rows =
        sqlx::query("SELECT convert_to(repeat('x', $1), 'UTF8') FROM generate_series(1, $2)");
    let mut rows = rows.bind(ROW as i32).bind((GIGABYTE / ROW) as i32).fetch(&pool);
    let (before, mut read) = (HEAP.allocated(), 0);
    while let Some(row) = rows.try_next().await.unwrap() {
        // Time enough for the server to send far more than is allowed.
        if read % (GIGABYTE / 4) == 0 {
            tokio::time::sleep(Duration::from_millis(300)).await;
        }
        read += row.get::<&[u8], _>(0).len();
        let held = HEAP.allocated().saturating_sub(before);
        assert!(held < ALLOWED, "{} MiB are held after {} MiB", held >> 20, read >> 20);
    }
    assert_eq!(read, GIGABYTE);
}

/// Most are cancelled, each after one more poll than the last, since a whole one takes milliseconds.
#[cfg(target_os = "linux")]
pub async fn ten_thousand_connects_leave_nothing_behind() {
    use scopepool::Driver;
    let server = PostgresServer::start();
    let url =
        format!("host={} port={} user=postgres", server.socket_dir().display(), server.port());
    let (driver, absent) = (Sqlx::from_url(&url).unwrap(), Sqlx::from_url("host=/absent").unwrap());
    let held = || {
        let tasks = tokio::runtime::Handle::current().metrics().num_alive_tasks();
        (std::fs::read_dir("/proc/self/fd").unwrap().count(), tasks)
    };
    let (before, mut connected) = (held(), 0);
    for n in 0..10_000 {
        // One in ten reaches the server.
        let (driver, mut polls_left) =
            if n % 10 == 0 { (&driver, n / 10 % 24) } else { (&absent, n % 7) };
        let mut connecting = std::pin::pin!(driver.connect());
        let cut_short = std::future::poll_fn(|cx| match connecting.as_mut().poll(cx) {
            std::task::Poll::Pending if polls_left == 0 => None.into(),
            poll => {
                polls_left -= usize::from(poll.is_pending());
                poll.map(Result::ok)
            }
        });
        if let Some(connection) = cut_short.await {
            connected += 1;
            // The others are only dropped.
            if connected % 2 == 0 {
                driver.close(connection).await;
            }
        }
    }
    assert!((50..950).contains(&connected), "{connected} were whole");
    let settled = async {
        while held().0 > before.0 || held().1 > before.1 {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    let is_settled = tokio::time::timeout(Duration::from_secs(30), settled).await.is_ok();
    assert!(is_settled, "descriptors and tasks: {before:?} before, {:?} after", held());
}
