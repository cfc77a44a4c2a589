use std::time::Duration;

use scopepool::{Builder, Driver, Pool};
use server_tests::postgres::{Database, database};

/// Generous, for a machine that is busy with other tests.
pub const PATIENCE: Duration = Duration::from_secs(30);

pub fn builder<D: Driver>(driver: D, size: usize) -> Builder<D> {
    Pool::builder(driver).max_size(size).checkout_timeout(PATIENCE)
}

pub fn pool<D: Driver>(driver: D, size: usize) -> Pool<D> {
    builder(driver, size).build().unwrap()
}

/// A database with an empty table `items`.
pub fn shop() -> Database {
    let db = database();
    db.psql("create table items (id bigint primary key, name text not null default '')");
    db
}

pub fn ids(db: &Database) -> String {
    db.psql("select string_agg(id::text, ',' order by id) from items")
}

/// A statement that fails with this SQLSTATE.
pub fn raise(sqlstate: &str) -> String {
    format!("do $$ begin raise exception 'on purpose' using errcode = '{sqlstate}'; end $$")
}

/// Waits for something on a server that sends no notice.
pub async fn until(mut condition: impl FnMut() -> bool) {
    let waiting = async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::time::timeout(PATIENCE, waiting).await.expect("it never happened");
}

pub async fn until_sleepers_are(count: usize, db: &Database) {
    let sleepers = "select count(*) from pg_stat_activity where datname = current_database() and wait_event = 'PgSleep'";
    until(|| db.psql(sleepers) == count.to_string()).await;
}

/// Drops `work` once `event` has happened.
pub async fn drop_at(event: impl Future<Output = ()>, work: impl Future) {
    tokio::select! {
        _ = work => panic!("it ended before it could be dropped"),
        () = event => {}
    }
}
