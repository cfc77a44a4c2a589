//! Flights of many statements.

use crate::HEAP;
use futures::{StreamExt, TryStreamExt, stream};
use scopepool::postgres::Postgres;
use scopepool::{Error, Pool};
use server_tests::postgres::database;

const STATEMENTS: i32 = 100_000;
/// More than may be aboard at once.
const AT_ONCE: usize = 400;
const ALLOWED: usize = 8 << 20;

/// Each answer lets another statement board, so the line is never empty.
pub async fn a_long_flight_keeps_little_of_each_statement() {
    let database = database();
    let pool = &Pool::builder(Postgres::from_url(&database.url()).unwrap()).build().unwrap();
    pool.ready().await.unwrap();
    let before = HEAP.allocated();
    let echo = async |number: i32| {
        let row = pool.query_one("SELECT $1::int", &[&number]).await?;
        let held = HEAP.allocated().saturating_sub(before);
        assert!(held < ALLOWED, "{} MiB are held after {number} statements", held >> 20);
        assert_eq!(row.get::<_, i32>(0), number);
        Ok::<_, Error>(())
    };
    let all = stream::iter(0..STATEMENTS).map(echo).buffered(AT_ONCE).try_collect::<()>();
    pool.transaction_with().run_once(all).await.unwrap();
}
