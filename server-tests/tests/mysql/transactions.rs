use crate::{LONG_QUERY, abandon, add, builder, fresh, in_transaction, items, session_id, text};
use futures::future::join_all;
use scopepool::mysql::mysql_async::prelude::Queryable;
use scopepool::{Error, ErrorKind, Isolation, scope};
use std::future::poll_fn;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::task::Poll;
use tokio::sync::Barrier;

#[tokio::test]
async fn a_swallowed_error_still_rolls_back() {
    let (pool, _database) = fresh();
    let work = pool.transaction(|| async {
        add(&pool, 1).await?;
        add(&pool, 1).await.unwrap_err();
        Ok::<_, Error>(())
    });
    assert_eq!(work.await.unwrap_err().kind(), ErrorKind::RolledBack);
    assert_eq!(items(&pool).await, "");
}

#[tokio::test]
async fn a_failed_savepoint_undoes_only_its_own_work() {
    let (pool, _database) = fresh();
    let work = pool.transaction(|| async {
        add(&pool, 1).await?;
        let clash = pool.transaction(|| async { add(&pool, 2).await.and(add(&pool, 1).await) });
        assert_eq!(clash.await.unwrap_err().kind(), ErrorKind::Statement);
        pool.transaction(|| add(&pool, 3)).await
    });
    work.await.unwrap();
    assert_eq!(items(&pool).await, "1,3");
}

#[tokio::test]
async fn a_dropped_statement_fails_its_transaction() {
    let (pool, database) = fresh();
    let work = pool.transaction(|| async {
        add(&pool, 1).await?;
        abandon(&database.url(), pool.execute(LONG_QUERY, ())).await;
        add(&pool, 2).await
    });
    assert_eq!(work.await.unwrap_err().kind(), ErrorKind::RolledBack);
    assert_eq!(items(&pool).await, "");
}

#[tokio::test]
async fn a_transaction_dropped_after_any_number_of_polls_leaves_none_open() {
    let (pool, _database) = fresh();
    for polls in 1.. {
        pool.batch_execute("DELETE FROM items").await.unwrap();
        let both = || async { add(&pool, 1).await.and(pool.transaction(|| add(&pool, 2)).await) };
        let (mut work, mut left) = (Box::pin(pool.transaction(both)), polls);
        let outcome = poll_fn(|cx| {
            left -= 1;
            match work.as_mut().poll(cx) {
                Poll::Pending if left == 0 => Poll::Ready(None),
                poll => poll.map(Some),
            }
        })
        .await;
        drop(work);
        assert_eq!(text(&pool, in_transaction()).await, "0", "after {polls} polls");
        let stored = items(&pool).await;
        assert!(stored == "1,2" || (stored.is_empty() && outcome.is_none()), "{polls}: {stored}");
        if let Some(outcome) = outcome {
            return outcome.unwrap();
        }
    }
}

#[tokio::test]
async fn joined_transactions_commit_or_fail_each_by_itself() {
    let (pool, _database) = fresh();
    let pool = &pool;
    let odd_only = |id| {
        pool.transaction(move || async move {
            add(pool, id).await?;
            anyhow::ensure!(id % 2 == 1);
            Ok(())
        })
    };
    scope(join_all((1..=10).map(odd_only))).await;
    assert_eq!(items(pool).await, "1,3,5,7,9");
}

#[tokio::test]
async fn a_real_deadlock_in_a_savepoint_runs_the_whole_transaction_again() {
    let (_, database) = fresh();
    let pool = builder(&database.url()).max_size(2).build().unwrap();
    pool.batch_execute("INSERT INTO items (id) VALUES (1), (2)").await.unwrap();
    let (both_hold_a_row, runs) = (Barrier::new(2), AtomicU32::new(0));
    let bump = |id: i32| pool.execute("UPDATE items SET n = n + 1 WHERE id = ?", (id,));
    let cross = async |first, second| {
        let id = session_id(&pool).await;
        let work = pool.transaction(|| async {
            bump(first).await?;
            if runs.fetch_add(1, Relaxed) < 2 {
                both_hold_a_row.wait().await;
            }
            if let Err(error) = pool.transaction(|| bump(second)).await {
                assert_eq!((error.kind(), error.sqlstate()), (ErrorKind::Conflict, Some("40001")));
                // The server has rolled everything back, so this would run in autocommit.
                add(&pool, 3).await.unwrap_err();
            }
            Ok::<_, Error>(())
        });
        work.await.unwrap();
        assert_eq!(session_id(&pool).await, id);
    };
    tokio::join!(scope(cross(1, 2)), scope(cross(2, 1)));
    assert_eq!(runs.into_inner(), 3);
    assert_eq!(text(&pool, "SELECT GROUP_CONCAT(n) FROM items").await, "2,2");
}

#[tokio::test]
async fn a_lock_wait_timeout_undoes_the_earlier_statements_before_the_retry() {
    let (pool, database) = fresh();
    add(&pool, 1).await.unwrap();
    let rivals = builder(&database.url()).build().unwrap();
    let (rival, runs) = (rivals.conn().await.unwrap(), AtomicU32::new(0));
    rival.batch_execute("BEGIN; UPDATE items SET n = 1 WHERE id = 1").await.unwrap();
    let work = pool.transaction(|| async {
        if runs.fetch_add(1, Relaxed) == 2 {
            rival.batch_execute("ROLLBACK").await?;
        }
        add(&pool, -1).await?;
        pool.batch_execute("SET innodb_lock_wait_timeout = 1").await?;
        pool.query("SELECT n FROM items WHERE id = 1 FOR UPDATE", ()).await
    });
    work.await.unwrap();
    assert_eq!((runs.into_inner(), items(&pool).await.as_str()), (3, "-1,1"));
}

#[tokio::test]
async fn the_isolation_level_holds_for_one_transaction() {
    let (pool, database) = fresh();
    let rival = builder(&database.url()).build().unwrap();
    let sees_new_row = async |id| {
        let before = items(&pool).await;
        add(&rival, id).await?;
        Ok::<_, Error>(items(&pool).await != before)
    };
    scope(async {
        let read_committed = pool.transaction_with().isolation(Isolation::ReadCommitted);
        assert!(read_committed.run(|| sees_new_row(1)).await.unwrap());
        assert!(!pool.transaction(|| sees_new_row(2)).await.unwrap());
    })
    .await;
}

#[tokio::test]
async fn a_read_only_transaction_refuses_writes_and_keeps_its_connection() {
    let (pool, _database) = fresh();
    let id = session_id(&pool).await;
    let error = pool.transaction_with().read_only().run(|| add(&pool, 1)).await.unwrap_err();
    assert_eq!((error.kind(), error.sqlstate()), (ErrorKind::Statement, Some("25006")));
    assert_eq!(session_id(&pool).await, id);
}

#[tokio::test]
async fn nothing_commits_a_transaction_behind_the_pools_back() {
    let (pool, _database) = fresh();
    let implicit_commit = pool.transaction(|| async {
        add(&pool, 1).await?;
        pool.batch_execute("CREATE TABLE other (n INT)").await
    });
    assert_eq!(implicit_commit.await.unwrap_err().kind(), ErrorKind::Misuse);

    scope(async {
        let (conn, open) = (pool.conn().await.unwrap(), "BEGIN; INSERT INTO items (id) VALUES (2)");
        conn.lock().await.unwrap().query_drop(open).await.unwrap();
        let error = pool.transaction(|| add(&pool, 3)).await.unwrap_err();
        assert!(error.to_string().contains("raw transaction"), "{error}");
    })
    .await;
    assert_eq!(items(&pool).await, "");
}

#[tokio::test]
async fn nothing_runs_after_a_rollback_under_a_lock() {
    let (pool, _database) = fresh();
    let work = pool.transaction(|| async {
        add(&pool, 1).await?;
        pool.conn().await?.lock().await?.query_drop("ROLLBACK").await.unwrap();
        add(&pool, 2).await
    });
    assert_eq!(work.await.unwrap_err().kind(), ErrorKind::RolledBack);
    assert_eq!(items(&pool).await, "");
}

#[tokio::test]
async fn an_unscoped_handle_cannot_write_around_a_transaction() {
    let (_, database) = fresh();
    let pool = builder(&database.url()).max_size(2).build().unwrap();
    let conn = pool.conn().await.unwrap();
    let work = pool.transaction(|| conn.execute("INSERT INTO items (id) VALUES (1)", ()));
    assert_eq!(work.await.unwrap_err().kind(), ErrorKind::Misuse);
    assert_eq!(items(&pool).await, "");
}

#[tokio::test]
async fn parallel_sandboxes_see_their_own_rows_and_leave_none() {
    let (pool, database) = fresh();
    let both_have_committed = Barrier::new(2);
    let test = async |id| {
        let pool = builder(&database.url()).sandboxed().build().unwrap();
        pool.transaction(|| add(&pool, id)).await.unwrap();
        add(&pool, id).await.unwrap_err();
        both_have_committed.wait().await;
        items(&pool).await
    };
    let seen = tokio::join!(test(1), test(2));
    assert_eq!(seen, ("1".to_owned(), "2".to_owned()));
    assert_eq!(items(&pool).await, "");
}

#[tokio::test]
async fn read_write_overrules_a_read_only_default() {
    let (pool, _database) = fresh();
    scope(async {
        pool.batch_execute("SET SESSION TRANSACTION READ ONLY").await.unwrap();
        pool.transaction(|| add(&pool, 1)).await.unwrap_err();
        pool.transaction_with().read_write().run(|| add(&pool, 2)).await.unwrap();
    })
    .await;
    assert_eq!(items(&pool).await, "2");
}
