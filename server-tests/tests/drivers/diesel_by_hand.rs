//! Transactions on a handle that are begun and ended in separate calls.

use diesel::prelude::*;
use diesel::result::{DatabaseErrorKind, Error};
use scopepool::diesel::diesel_async::{
    AsyncConnection, RunQueryDsl, SimpleAsyncConnection, TransactionManager,
};
use scopepool::diesel::{Handle, pool_error};
use scopepool::{ErrorKind, scope};

use crate::diesel_queries::{items, one};
use crate::diesel_transactions::insert;
use crate::support::{drop_at, ids, shop, until_sleepers_are};

type Manager = <Handle as AsyncConnection>::TransactionManager;

pub async fn begin(handle: &mut Handle) {
    Manager::begin_transaction(handle).await.unwrap();
}

pub async fn commit(handle: &mut Handle) -> QueryResult<()> {
    Manager::commit_transaction(handle).await
}

pub async fn roll_back(handle: &mut Handle) -> QueryResult<()> {
    Manager::rollback_transaction(handle).await
}

fn kind(result: QueryResult<()>) -> ErrorKind {
    pool_error(&result.unwrap_err()).unwrap().kind()
}

#[tokio::test]
async fn it_nests_with_savepoints_and_closures_under_spawn() {
    let db = shop();
    let mut handle = one(&db).handle();
    let task = tokio::spawn(async move {
        begin(&mut handle).await;
        insert(&mut handle, 1).await?;
        begin(&mut handle).await;
        insert(&mut handle, 1).await.unwrap_err();
        roll_back(&mut handle).await?;
        let undone = handle.transaction(async |conn| {
            insert(conn, 2).await?;
            Err::<(), _>(Error::RollbackTransaction)
        });
        undone.await.unwrap_err();
        let kept = handle.transaction(async |conn| {
            begin(conn).await;
            insert(conn, 3).await?;
            roll_back(conn).await?;
            insert(conn, 4).await
        });
        kept.await.map(|()| handle)
    });
    let mut handle = task.await.unwrap().unwrap();
    assert_eq!(ids(&db), "");
    commit(&mut handle).await.unwrap();
    assert_eq!(ids(&db), "1,4");
    assert!(matches!(commit(&mut handle).await, Err(Error::NotInTransaction)));
    assert!(matches!(roll_back(&mut handle).await, Err(Error::NotInTransaction)));
}

#[tokio::test]
async fn dropping_the_handle_rolls_back_and_frees_the_connection() {
    let db = shop();
    let pool = one(&db);
    let abandon_then_insert = async |id| {
        let mut handle = pool.handle();
        for id in [1, 2] {
            begin(&mut handle).await;
            insert(&mut handle, id).await.unwrap();
        }
        drop(handle);
        insert(&mut pool.handle(), id).await.unwrap();
    };
    abandon_then_insert(3).await;
    scope(abandon_then_insert(4)).await;
    assert_eq!((&*ids(&db), pool.status().leaks), ("3,4", 0));
}

#[tokio::test]
async fn a_commit_after_a_failed_or_cancelled_query_fails_and_ends_it() {
    let db = shop();
    let mut handle = one(&db).handle();
    begin(&mut handle).await;
    insert(&mut handle, 1).await.unwrap();
    insert(&mut handle, 1).await.unwrap_err();
    assert_eq!(kind(commit(&mut handle).await), ErrorKind::RolledBack);
    begin(&mut handle).await;
    insert(&mut handle, 2).await.unwrap();
    drop_at(until_sleepers_are(1, &db), handle.batch_execute("select pg_sleep(600)")).await;
    assert_eq!(kind(commit(&mut handle).await), ErrorKind::RolledBack);
    insert(&mut handle, 3).await.unwrap();
    assert_eq!(ids(&db), "3");
}

#[tokio::test]
async fn a_refused_commit_gives_diesel_s_own_error() {
    let db = shop();
    db.psql("alter table items add unique (name) deferrable initially deferred");
    let mut handle = one(&db).handle();
    begin(&mut handle).await;
    for id in [1, 2] {
        insert(&mut handle, id).await.unwrap();
    }
    let refused = commit(&mut handle).await;
    assert!(matches!(refused, Err(Error::DatabaseError(DatabaseErrorKind::UniqueViolation, _))));
    assert!(!Manager::is_broken_transaction_manager(&mut handle));
}

#[tokio::test]
async fn queries_do_not_escape_a_transaction_whose_scope_has_ended() {
    let db = shop();
    let mut handle = one(&db).handle();
    scope(begin(&mut handle)).await;
    assert_eq!(kind(insert(&mut handle, 1).await), ErrorKind::Revoked);
    commit(&mut handle).await.unwrap_err();
    insert(&mut handle, 2).await.unwrap();
    assert_eq!(ids(&db), "2");
}

#[tokio::test]
async fn a_closure_can_neither_end_its_own_level_nor_leave_one_open() {
    let db = shop();
    let mut handle = one(&db).handle();
    let unbalanced = handle.transaction(async |conn| {
        insert(conn, 1).await?;
        assert_eq!(kind(commit(conn).await), ErrorKind::Misuse);
        begin(conn).await;
        insert(conn, 2).await
    });
    assert_eq!(kind(unbalanced.await), ErrorKind::Misuse);
    insert(&mut handle, 3).await.unwrap();
    assert_eq!(ids(&db), "3");
}

#[tokio::test]
async fn a_test_transaction_keeps_everything_until_the_handle_is_dropped() {
    let db = shop();
    let pool = one(&db);
    let mut handle = pool.handle();
    handle.begin_test_transaction().await.unwrap();
    assert_eq!(handle.begin_test_transaction().await, Err(Error::AlreadyInTransaction));
    assert!(!Manager::is_broken_transaction_manager(&mut handle));
    insert(&mut handle, 1).await.unwrap();
    handle.transaction(async |conn| insert(conn, 2).await).await.unwrap();
    assert_eq!(items::table.count().get_result(&mut handle).await, Ok(2_i64));
    drop(handle);
    assert_eq!(items::table.count().get_result(&mut pool.handle()).await, Ok(0_i64));
}
