//! `Ok` means committed, and nothing slips out.

use crate::sql::run;
use crate::{Backend, NONE, add, give_up, items, kind, on_both};
use futures::FutureExt;
use futures::future::{BoxFuture, join_all};
use scopepool::driver::Effect;
use scopepool::{Conn, Error, ErrorKind, Isolation, Pool, lend, scope};
use std::future::poll_fn;
use std::panic::AssertUnwindSafe;
use std::task::Poll;
use std::time::Duration;

on_both!(
    ok_commits_while_err_and_panic_roll_back,
    a_failed_savepoint_leaves_the_rest,
    a_swallowed_error_fails_the_transaction,
    a_dropped_write_fails_the_transaction,
    dropping_after_any_number_of_polls_leaves_no_transaction_open,
    a_handle_of_another_checkout_is_refused,
    a_handle_taken_earlier_joins,
    a_handle_dies_with_its_savepoint_even_in_another_task,
    joined_transactions_do_not_interleave,
    a_sibling_waits_outside,
    a_raw_commit_is_refused,
    none_begins_inside_a_raw_one,
    a_commit_under_a_lock_is_noticed,
    read_only_holds_and_ends,
    a_nested_one_may_not_ask_for_more,
    nesting_has_a_limit,
    release_and_require_know_the_transaction,
);

async fn add_through<D: Backend>(conn: &Conn<D>, id: i64) -> Result<(), Error> {
    let sql = format!("INSERT INTO items VALUES ({id})");
    conn.operation(Effect::Plain)
        .send(|raw| Box::pin(async move { D::run_sql(raw, &sql).await }))
        .await
}

async fn ok_commits_while_err_and_panic_roll_back<D: Backend>(pool: &Pool<D>) {
    pool.transaction(|| add(pool, 1)).await.unwrap();
    let failed = pool.transaction(|| async { add(pool, 2).await.and(give_up::<()>()) });
    assert_eq!(kind(failed.await), ErrorKind::Config);
    let panics = pool.transaction(|| async { add(pool, 3).await.map(|()| panic!("on purpose")) });
    assert!(AssertUnwindSafe(panics).catch_unwind().await.is_err());
    assert_eq!(items(pool).await, [1]);
}

async fn a_failed_savepoint_leaves_the_rest<D: Backend>(pool: &Pool<D>) {
    let outer = pool.transaction(|| async {
        add(pool, 1).await?;
        let duplicate = pool.transaction(|| async { add(pool, 2).await.and(add(pool, 1).await) });
        assert_eq!(kind(duplicate.await), ErrorKind::Statement);
        pool.transaction(|| add(pool, 3)).await
    });
    outer.await.unwrap();
    assert_eq!(items(pool).await, [1, 3]);
}

async fn a_swallowed_error_fails_the_transaction<D: Backend>(pool: &Pool<D>) {
    let result = pool.transaction(|| async {
        add(pool, 1).await?;
        assert_eq!(kind(add(pool, 1).await), ErrorKind::Statement);
        assert_eq!(kind(add(pool, 2).await), ErrorKind::RolledBack);
        Ok::<_, Error>(())
    });
    assert_eq!(kind(result.await), ErrorKind::RolledBack);
    assert_eq!(items(pool).await, NONE);
}

async fn a_dropped_write_fails_the_transaction<D: Backend>(pool: &Pool<D>) {
    let result = pool.transaction(|| async {
        add(pool, 1).await?;
        assert!(
            tokio::time::timeout(Duration::from_millis(30), run(pool, D::ENDLESS)).await.is_err()
        );
        assert_eq!(kind(add(pool, 2).await), ErrorKind::RolledBack);
        Ok::<_, Error>(())
    });
    assert_eq!(kind(result.await), ErrorKind::RolledBack);
    assert_eq!(items(pool).await, NONE);
}

async fn dropping_after_any_number_of_polls_leaves_no_transaction_open<D: Backend>(pool: &Pool<D>) {
    pool.resize(1).unwrap();
    for in_a_scope in [false, true] {
        for limit in 1.. {
            let attempt = async {
                let mut transaction = Box::pin(pool.transaction(|| async {
                    add(pool, 1).await?;
                    pool.transaction(|| add(pool, 2)).await
                }));
                let mut polls = 0;
                let finished = poll_fn(|cx| {
                    polls += 1;
                    let poll =
                        transaction.as_mut().poll(cx).map(|result| result.map(|()| true).unwrap());
                    if poll.is_pending() && polls == limit { Poll::Ready(false) } else { poll }
                });
                let finished = finished.await;
                drop(transaction);
                // Were a transaction left open, this row would go with it.
                add(pool, 3).await.unwrap();
                finished
            };
            let finished = if in_a_scope { scope(attempt).await } else { attempt.await };
            pool.retire_all();
            let found = items(pool).await;
            assert!(
                found == [1, 2, 3] || (found == [3] && !finished),
                "{found:?} after {limit} polls"
            );
            run(pool, "DELETE FROM items").await.unwrap();
            if finished {
                break;
            }
        }
    }
}

async fn a_handle_of_another_checkout_is_refused<D: Backend>(pool: &Pool<D>) {
    let unscoped = pool.conn().await.unwrap();
    let error = pool.transaction(|| add_through(&unscoped, 1)).await.unwrap_err();
    assert!(
        error.kind() == ErrorKind::Misuse && error.to_string().contains("Ask the pool"),
        "{error}"
    );
    assert_eq!(items(pool).await, NONE);
}

async fn a_handle_taken_earlier_joins<D: Backend>(pool: &Pool<D>) {
    scope(async {
        let conn = pool.conn().await.unwrap();
        pool.transaction(|| async { add_through(&conn, 1).await.and(give_up::<()>()) })
            .await
            .unwrap_err();
        pool.transaction(|| add_through(&conn, 2)).await.unwrap();
    })
    .await;
    assert_eq!(items(pool).await, [2]);
}

async fn a_handle_dies_with_its_savepoint_even_in_another_task<D: Backend>(pool: &Pool<D>) {
    let outer = pool.transaction(|| async {
        let inner = pool.transaction(|| async {
            let (conn, child) = (pool.conn().await?, pool.clone());
            tokio::spawn(lend().run(async move { add(&child, 1).await })).await.unwrap()?;
            Ok::<_, Error>((conn, lend()))
        });
        let (conn, lent) = inner.await?;
        assert_eq!(kind(add_through(&conn, 2).await), ErrorKind::Revoked);
        assert_eq!(
            kind(tokio::spawn(async move { add_through(&conn, 3).await }).await.unwrap()),
            ErrorKind::Revoked
        );
        assert_eq!(kind(lent.run(add(pool, 4)).await), ErrorKind::Revoked);
        Ok::<_, Error>(())
    });
    outer.await.unwrap();
    assert_eq!(items(pool).await, [1]);
}

async fn joined_transactions_do_not_interleave<D: Backend>(pool: &Pool<D>) {
    let one = |id| {
        pool.transaction(move || async move {
            add(pool, id).await?;
            tokio::task::yield_now().await;
            if id % 2 == 0 { give_up() } else { Ok(()) }
        })
    };
    let results = scope(join_all((1..=10).map(one))).await;
    assert_eq!(results.iter().filter(|result| result.is_ok()).count(), 5);
    pool.transaction(|| join_all((11..=14).map(one)).map(Ok::<_, Error>)).await.unwrap();
    assert_eq!(items(pool).await, [1, 3, 5, 7, 9, 11, 13]);
}

async fn a_sibling_waits_outside<D: Backend>(pool: &Pool<D>) {
    let begun = tokio::sync::Notify::new();
    let doomed = pool.transaction(|| async {
        begun.notify_one();
        add(pool, 1).await?;
        add(pool, 2).await.and(give_up::<()>())
    });
    let sibling = async {
        begun.notified().await;
        add(pool, 3).await
    };
    scope(async { tokio::join!(doomed, sibling) }).await.1.unwrap();
    assert_eq!(items(pool).await, [3]);
}

async fn a_raw_commit_is_refused<D: Backend>(pool: &Pool<D>) {
    let result =
        pool.transaction(|| async { D::batch(pool, "INSERT INTO items VALUES (1); COMMIT").await });
    assert_eq!(kind(result.await), ErrorKind::Misuse);
    assert_eq!(items(pool).await, NONE);
}

async fn none_begins_inside_a_raw_one<D: Backend>(pool: &Pool<D>) {
    scope(async {
        D::batch(pool, "BEGIN; INSERT INTO items VALUES (1)").await.unwrap();
        let error = pool.transaction(|| add(pool, 2)).await.unwrap_err();
        assert!(error.to_string().contains("a raw one is open"), "{error}");
        D::batch(pool, "COMMIT").await.unwrap();
        pool.transaction(|| add(pool, 3)).await.unwrap();
    })
    .await;
    assert_eq!(items(pool).await, [1, 3]);
}

async fn a_commit_under_a_lock_is_noticed<D: Backend>(pool: &Pool<D>) {
    let result = pool.transaction(|| async {
        D::run_sql(&mut *pool.conn().await?.lock().await?, "ROLLBACK").await.unwrap();
        add(pool, 1).await
    });
    assert_eq!(kind(result.await), ErrorKind::RolledBack);
    assert_eq!(items(pool).await, NONE, "it ran in autocommit");
}

async fn read_only_holds_and_ends<D: Backend>(pool: &Pool<D>) {
    scope(async {
        assert_eq!(
            kind(pool.transaction_with().read_only().run(|| add(pool, 1)).await),
            ErrorKind::Statement
        );
        let outer = pool.transaction(|| async {
            assert_eq!(
                kind(pool.transaction_with().read_only().run(|| add(pool, 2)).await),
                ErrorKind::Statement
            );
            pool.transaction_with().read_only().run(|| run(pool, "SELECT 1")).await?;
            add(pool, 3).await
        });
        outer.await.unwrap();
    })
    .await;
    assert_eq!((items(pool).await, pool.status().retries), (vec![3], 0));
}

async fn a_nested_one_may_not_ask_for_more<D: Backend>(pool: &Pool<D>) {
    let at = |level| pool.transaction_with().isolation(level);
    let outer = at(Isolation::RepeatableRead).run(|| async {
        assert_eq!(kind(at(Isolation::Serializable).run(|| add(pool, 1)).await), ErrorKind::Misuse);
        at(Isolation::ReadCommitted)
            .run(|| at(Isolation::RepeatableRead).run(|| add(pool, 2)))
            .await
    });
    outer.await.unwrap();
    assert_eq!(items(pool).await, [2]);
}

async fn nesting_has_a_limit<D: Backend>(pool: &Pool<D>) {
    fn nest<D: Backend>(pool: &Pool<D>, levels: i64, id: i64) -> BoxFuture<'_, Result<(), Error>> {
        if levels == 0 {
            add(pool, id).boxed()
        } else {
            pool.transaction(move || nest(pool, levels - 1, id)).boxed()
        }
    }
    nest(pool, 64, 1).await.unwrap();
    let error = nest(pool, 1000, 2).await.unwrap_err();
    assert!(error.to_string().contains("the limit is 64"), "{error}");
    assert_eq!(items(pool).await, [1]);
}

async fn release_and_require_know_the_transaction<D: Backend>(pool: &Pool<D>) {
    assert_eq!(kind(pool.require_transaction()), ErrorKind::Misuse);
    let inside = pool.transaction(|| async {
        assert_eq!(kind(pool.release()), ErrorKind::Misuse);
        assert!(!scopepool::isolated(async { pool.in_transaction() }).await);
        pool.require_transaction()
    });
    inside.await.unwrap();
}
