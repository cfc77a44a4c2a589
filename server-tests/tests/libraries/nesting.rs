//! sqlx rolls back two levels when a nested `begin` fails or is cancelled.

use crate::support::{ids, shop};
use crate::{insert, one};
use futures::FutureExt;
use sqlx::{Acquire, Executor, PgConnection};

#[derive(Clone, Copy, Debug)]
enum Mishap {
    Cancelled,
    /// In a transaction that a statement has failed.
    Failed,
}

async fn begin_in_vain(raw: &mut PgConnection, mishap: Mishap) {
    match mishap {
        Mishap::Cancelled => assert!(raw.begin().now_or_never().is_none()),
        Mishap::Failed => {
            raw.execute("select 1 / 0").await.unwrap_err();
            raw.begin().await.unwrap_err();
        }
    }
}

/// What is stored must be all that was reported, or nothing and an error.
fn assert_whole(
    stored: &str,
    second: &sqlx::Result<()>,
    is_committed: bool,
    case: impl std::fmt::Debug,
) {
    let expected = match (is_committed, second) {
        (true, Ok(())) => "1,2",
        (true, Err(_)) => "1",
        (false, _) => "",
    };
    assert_eq!(stored, expected, "{case:?}: {second:?}");
}

#[tokio::test]
async fn under_begin_nothing_is_kept_by_a_rollback_or_lost_by_a_commit() {
    for case in [Mishap::Cancelled, Mishap::Failed].map(|it| [(it, true), (it, false)]).concat() {
        let (db, (mishap, commits)) = (shop(), case);
        let pool = one(&db);
        let mut transaction = pool.begin().await.unwrap();
        insert(&mut *transaction, 1).await.unwrap();
        begin_in_vain(&mut transaction, mishap).await;
        let second = insert(&mut *transaction, 2).await;
        let ended = if commits { transaction.commit().await } else { transaction.rollback().await };
        pool.execute("select 1").await.unwrap();
        assert_whole(&ids(&db), &second, commits && ended.is_ok(), case);
    }
}

#[tokio::test]
async fn nor_under_run_in_the_pools_transaction() {
    for case in [Mishap::Cancelled, Mishap::Failed].map(|it| [(it, true), (it, false)]).concat() {
        let (db, (mishap, commits), mut second) = (shop(), case, Ok(()));
        let pool = one(&db);
        let body = async {
            insert(&pool, 1).await?;
            let work = pool.run(async |raw| {
                begin_in_vain(raw, mishap).await;
                second = insert(&mut **raw, 2).await;
                Ok(())
            });
            work.await?;
            if commits { Ok(()) } else { Err(sqlx::Error::RowNotFound) }
        };
        let ended = pool.transaction_with().run_once(body).await;
        pool.execute("select 1").await.unwrap();
        assert_whole(&ids(&db), &second, ended.is_ok(), case);
    }
}

#[tokio::test]
async fn nor_two_levels_down() {
    let db = shop();
    let pool = one(&db);
    let mut outer = pool.begin().await.unwrap();
    let mut inner = outer.begin().await.unwrap();
    insert(&mut *inner, 1).await.unwrap();
    begin_in_vain(&mut inner, Mishap::Cancelled).await;
    let second = insert(&mut *inner, 2).await;
    let released = inner.commit().await;
    let ended = outer.commit().await;
    assert_whole(&ids(&db), &second, released.and(ended).is_ok(), "two levels");
}

#[tokio::test]
async fn levels_that_are_dropped_together_are_no_mishap() {
    let db = shop();
    let pool = one(&db);
    let mut outer = pool.begin().await.unwrap();
    insert(&mut *outer, 1).await.unwrap();
    for sql in ["insert into items values ($1)", "insert into absent values ($1)"] {
        let mut middle = outer.begin().await.unwrap();
        let mut inner = middle.begin().await.unwrap();
        drop(sqlx::query(sql).bind(9).execute(&mut *inner).await);
    }
    insert(&mut *outer, 2).await.unwrap();
    outer.commit().await.unwrap();
    assert_eq!(ids(&db), "1,2");
}
