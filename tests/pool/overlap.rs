//! A second runtime uses a pool, while nobody drives the first.

use crate::replicas::{cluster, read, run};
use crate::support::*;
use scopepool::PoolGroup;
use scopepool::driver::Writes;
use scopepool::sqlite::Sqlite;
use tokio::runtime::{self, Runtime};

fn runtime() -> Runtime {
    runtime::Builder::new_current_thread().enable_time().build().unwrap()
}

/// The name of the thread that has the connection's socket.
async fn host(db: &Db) -> Option<String> {
    let ask = db.run(async |session| Ok(session.opened_on.name().map(str::to_owned)));
    tokio::time::timeout(secs(20), ask).await.expect("it hangs").unwrap()
}

fn assert_moved(host: Option<String>) {
    assert_eq!(host.as_deref(), Some("scopepool"));
}

#[test]
fn a_job_that_is_stuck_on_the_first_frees_its_place() {
    let (db, first) = (pool_of(1), runtime());
    first.block_on(db.query()).unwrap();
    assert_moved(runtime().block_on(host(&db)));
    assert_moved(first.block_on(host(&db)));
}

#[test]
fn a_thread_without_a_runtime_counts_as_a_second() {
    let (db, first) = (pool_of(1), runtime());
    first.block_on(db.ready()).unwrap();
    assert_moved(db.block_on(host(&db)));
}

#[test]
fn every_pool_of_a_group_moves() {
    let (group, first) = (PoolGroup::new(2, |_: &u8| Ok(builder(1))).unwrap(), runtime());
    for key in 0..2 {
        first.block_on(group.pool(&key).unwrap().ready()).unwrap();
    }
    for key in 0..3 {
        assert_moved(runtime().block_on(host(&group.pool(&key).unwrap())));
    }
}

#[test]
fn waits_end_and_the_pool_closes() {
    let (db, first) = (builder(1).checkout_timeout(millis(300)).build().unwrap(), runtime());
    let held = first.block_on(db.conn()).unwrap();
    let waited = runtime().block_on(async { tokio::time::timeout(secs(20), db.conn()).await });
    assert_fails(waited.expect("it hangs"), ErrorKind::Busy);
    drop(held);

    let db = pool_of(1);
    first.block_on(db.query()).unwrap();
    let closed = runtime().block_on(async { tokio::time::timeout(secs(20), db.close()).await });
    closed.expect("it hangs");
}

#[test]
fn a_runtime_that_is_always_driven_gets_no_socket_from_one_that_is_not() {
    let db = pool_of(2);
    let first = runtime::Builder::new_multi_thread().worker_threads(1).enable_time().build();
    let (first, second) = (first.unwrap(), runtime());
    let _held = first.block_on(db.conn()).unwrap();
    assert_moved(second.block_on(host(&db)));
}

#[test]
fn the_watch_on_the_replicas_moves() {
    let (builder, primary, replica) = cluster();
    let (db, first) = (builder.build().unwrap(), runtime());
    first.block_on(db.ready()).unwrap();
    let catch_up = scope(async {
        run(&db, Writes::Yes).await.unwrap();
        [primary, replica].iter().for_each(|server| server.reach(1, 200));
        while read(&db).await != "replica" {
            settle().await;
        }
    });
    runtime().block_on(async { tokio::time::timeout(secs(20), catch_up).await }).expect("it hangs");
}

#[test]
fn a_database_in_memory_outlasts_the_move() {
    let (db, first) = (Pool::builder(Sqlite::memory()).max_size(1).build().unwrap(), runtime());
    first.block_on(db.batch_execute("CREATE TABLE items (id)")).unwrap();
    let write = db.execute("INSERT INTO items VALUES (1)", &[]);
    let written = runtime().block_on(async { tokio::time::timeout(secs(20), write).await });
    assert_eq!(written.expect("it hangs").unwrap(), 1);
}
