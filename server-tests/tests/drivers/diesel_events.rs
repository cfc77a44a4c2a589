//! What Diesel's instrumentation hears of a handle's transactions.

use std::cell::{Cell, RefCell};
use std::future::pending;

use diesel::QueryResult;
use diesel::connection::{InstrumentationEvent, set_default_instrumentation};
use diesel::result::Error;
use scopepool::Pool;
use scopepool::diesel::diesel_async::{AsyncConnection, SimpleAsyncConnection};
use scopepool::diesel::{Diesel, Handle};
use tokio::sync::Notify;

use crate::diesel_by_hand::{begin, commit, roll_back};
use crate::diesel_queries::one;
use crate::support::{drop_at, shop};

const QUERY: &str = "select 'watched'";

thread_local! {
    /// The default instrumentation is for the whole process, so it is made only where this is set.
    static WANTS_DEFAULT: Cell<bool> = const { Cell::new(false) };
    static HEARD: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

fn record(event: InstrumentationEvent<'_>) {
    let words = match event {
        InstrumentationEvent::BeginTransaction { depth, .. } => format!("begin {depth}"),
        InstrumentationEvent::CommitTransaction { depth, .. } => format!("commit {depth}"),
        InstrumentationEvent::RollbackTransaction { depth, .. } => format!("rollback {depth}"),
        InstrumentationEvent::StartQuery { query, .. } if query.to_string() == QUERY => {
            "query".to_owned()
        }
        _ => return,
    };
    HEARD.with_borrow_mut(|heard| heard.push(words));
}

fn heard() -> String {
    HEARD.take().join(", ")
}

fn watched(pool: &Pool<Diesel>) -> Handle {
    let mut handle = pool.handle();
    handle.set_instrumentation(record);
    handle
}

#[tokio::test]
async fn closures_and_calls_by_hand_share_one_count() {
    let db = shop();
    let mut handle = watched(&one(&db));
    let outer = handle.transaction(async |conn| {
        begin(conn).await;
        let inner = conn.transaction(async |_| Err::<(), _>(Error::RollbackTransaction));
        inner.await.unwrap_err();
        conn.batch_execute(QUERY).await?;
        commit(conn).await
    });
    outer.await.unwrap();
    assert_eq!(heard(), "begin 1, begin 2, begin 3, rollback 3, query, commit 2, commit 1");
    begin(&mut handle).await;
    roll_back(&mut handle).await.unwrap();
    assert_eq!(heard(), "begin 1, rollback 1");
}

#[tokio::test]
async fn a_savepoint_in_the_pool_s_transaction_is_not_called_the_outermost() {
    let db = shop();
    let pool = one(&db);
    let body = || async { watched(&pool).transaction(async |_| QueryResult::Ok(())).await };
    pool.transaction(body).await.unwrap();
    assert_eq!(heard(), "begin 2, commit 2");
}

#[tokio::test]
async fn a_cancelled_transaction_is_heard_to_roll_back() {
    let db = shop();
    let (mut handle, begun) = (watched(&one(&db)), Notify::new());
    let stuck = handle.transaction(async |conn| {
        begin(conn).await;
        begun.notify_one();
        pending::<QueryResult<()>>().await
    });
    drop_at(begun.notified(), stuck).await;
    handle.transaction(async |conn| conn.batch_execute(QUERY).await).await.unwrap();
    assert_eq!(heard(), "begin 1, begin 2, rollback 2, rollback 1, begin 1, query, commit 1");
}

#[tokio::test]
async fn the_default_instrumentation_hears_of_each_thing_once() {
    WANTS_DEFAULT.set(true);
    set_default_instrumentation(|| WANTS_DEFAULT.get().then(|| Box::new(record) as _)).unwrap();
    let db = shop();
    let mut handle = one(&db).handle();
    handle.transaction(async |conn| conn.batch_execute(QUERY).await).await.unwrap();
    assert_eq!(heard(), "begin 1, query, commit 1");
}
