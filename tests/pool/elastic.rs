//! Elastic scopes: what holds a connection, and for how long.

use crate::support::*;
use futures::{FutureExt, StreamExt, future, stream};
use scopepool::driver::Effect;
use scopepool::{Error, ReportKind, Retry, elastic, isolated, lend};
use std::sync::atomic::{AtomicUsize, Ordering};
use tokio::join;

fn in_use(db: &Db) -> usize {
    db.status().in_use
}

/// A statement like `lastval()`.
async fn last_id(db: &Db) -> Result<usize, Error> {
    let mut operation = db.operation(Effect::Plain).reading_state();
    operation.send(|session| session.work(Duration::ZERO).boxed()).await
}

async fn settings(db: &Db) -> Vec<&'static str> {
    db.operation(Effect::Plain).connection().await.unwrap().settings.clone()
}

#[tokio::test(start_paused = true)]
async fn requests_hold_nothing_through_a_slow_call() {
    let (db, started) = (pool_of(4), Instant::now());
    let request = || async {
        db.slow_query(millis(1)).await?;
        sleep(millis(500)).await;
        db.slow_query(millis(1)).await
    };
    future::try_join_all((0..100).map(|_| elastic(request()))).await.unwrap();
    assert!(started.elapsed() < millis(600), "{:?}", started.elapsed());
}

#[tokio::test(start_paused = true)]
async fn statements_and_transactions_run_side_by_side() {
    let (db, started) = (pool_of(4), Instant::now());
    let query = || db.slow_query(millis(100));
    let ids =
        elastic(async { join!(query(), query(), db.transaction(query), db.transaction(query)) });
    let (a, b, c, d) = ids.await;
    let mut ids = [a, b, c, d].map(Result::unwrap);
    ids.sort();
    assert_eq!((ids, started.elapsed()), ([0, 1, 2, 3], millis(100)));
}

#[tokio::test(start_paused = true)]
async fn a_transaction_holds_one_until_it_ends() {
    let db = pool_of(3);
    elastic(async {
        let body = || async {
            let (first, second) = join!(db.query(), scope(db.query()));
            assert_eq!((first?, last_id(&db).await?, in_use(&db)), (second?, 0, 1));
            Ok::<_, Error>(())
        };
        db.transaction(body).await.unwrap();
        assert_eq!(in_use(&db), 0);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_handle_pins_until_its_last_clone_is_dropped() {
    let db = pool_of(1);
    elastic(async {
        let conn = db.conn().await.unwrap();
        let clone = conn.clone();
        drop(conn);
        db.query().await.unwrap();
        db.transaction(|| clone.query()).await.unwrap();
        last_id(&db).await.unwrap();
        assert_eq!(in_use(&db), 1);
        drop(clone);
        assert_eq!(in_use(&db), 0);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_nested_scope_pins_for_as_long_as_it_runs() {
    let db = pool_of(1);
    elastic(async {
        let nested = scope(async {
            db.query().await.unwrap();
            sleep(secs(60)).await;
            elastic(last_id(&db)).await
        });
        // On a pool of one, it would time out unless it shared that connection.
        let sibling = sleep(secs(1)).then(|()| db.query());
        let (nested, sibling) = join!(nested, sibling);
        assert_eq!((nested.unwrap(), sibling.unwrap(), in_use(&db)), (0, 0, 0));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn state_pins_until_the_scope_ends() {
    let db = pool_of(3);
    let lock = async |conn: scopepool::Conn<Fake>| conn.lock().await.unwrap().settings.push("x");
    let ways: [future::LocalBoxFuture<'_, ()>; 6] = [
        Box::pin(async { _ = db.set("x").await.unwrap() }),
        Box::pin(async { _ = scope(db.set("x")).await.unwrap() }),
        Box::pin(async { _ = db.transaction(|| db.set("x")).await.unwrap() }),
        Box::pin(async { _ = db.conn().await.unwrap().set("x").await.unwrap() }),
        Box::pin(async { lock(db.conn().await.unwrap()).await }),
        Box::pin(async {
            let conn = db.conn().await.unwrap();
            tokio::spawn(async move { conn.set("x").await }).await.unwrap().unwrap();
        }),
    ];
    for (way, leave_state) in ways.into_iter().enumerate() {
        elastic(async {
            leave_state.await;
            assert_eq!(in_use(&db), 1, "way {way}");
            assert_eq!(join!(settings(&db), settings(&db)), (vec!["x"], vec!["x"]), "way {way}");
        })
        .await;
        assert_eq!((in_use(&db), settings(&db).await), (0, vec![]), "way {way}");
    }
}

#[tokio::test(start_paused = true)]
async fn state_that_the_text_does_not_show_pins_too() {
    let db = pool_of(2);
    elastic(async {
        let mut operation = db.operation(Effect::Plain);
        operation.connection().await.unwrap();
        operation.mark_hidden_state();
        operation.connection().await.unwrap().settings.push("x");
        drop(operation);
        assert_eq!(settings(&db).await, ["x"]);
        db.driver().hang_up();
        assert_fails(db.query().await, ErrorKind::Disconnected);
        assert_fails(db.query().await, ErrorKind::SessionLost);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn reading_what_an_earlier_statement_left_is_refused_even_on_an_idle_pool() {
    let db = pool_of(1);
    let refused = elastic(db.query().then(|_| last_id(&db))).await;
    let error = assert_fails(refused, ErrorKind::Misuse);
    assert_says(&error, &["elastic", "in a transaction or in scopepool::scope()"]);
    assert_says(&assert_fails(last_id(&db).await, ErrorKind::Misuse), &["outside a scope"]);
    scope(last_id(&db)).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_waiting_branch_moves_to_the_connection_that_a_sibling_pins() {
    let db = pool_of(1);
    elastic(async {
        let pins = db.transaction(|| sleep(secs(1)).then(|()| db.set("x")));
        let (pinned, statement, transaction) =
            join!(pins, settings(&db), db.transaction(|| db.query()));
        assert_eq!((pinned.unwrap(), statement, transaction.unwrap()), (0, vec!["x"], 0));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn the_second_transaction_to_leave_state_runs_again_on_the_pinned_connection() {
    let (db, runs) = (pool_of(2), AtomicUsize::new(0));
    let body = |setting| {
        runs.fetch_add(1, Ordering::Relaxed);
        sleep(secs(1)).then({
            let db = db.clone();
            move |()| db.set(setting)
        })
    };
    elastic(async {
        let (a, b) = join!(db.transaction(|| body("a")), db.transaction(|| body("b")));
        assert_eq!(a.unwrap(), b.unwrap());
        let mut found = settings(&db).await;
        found.sort();
        assert_eq!((found, runs.load(Ordering::Relaxed), in_use(&db)), (vec!["a", "b"], 3, 1));
    })
    .await;
    let once = || db.transaction_with().retry(Retry::never()).run(|| body("c"));
    let (a, b) = elastic(async { join!(once(), once()) }).await;
    assert_says(&assert_fails(a.and(b), ErrorKind::Conflict), &["scopepool::scope()"]);
}

#[tokio::test(start_paused = true)]
async fn statements_that_overlap_do_not_keep_it_pinned() {
    let db = pool_of(3);
    elastic(async {
        let conn = db.conn().await.unwrap();
        let mut early = db.slow_query(secs(1));
        assert!((&mut early).now_or_never().is_none());
        drop(conn);
        let (early, late) = join!(early, db.query());
        assert_eq!((early.unwrap(), late.unwrap(), in_use(&db)), (0, 1, 0));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn isolated_branches_after_a_query_do_not_deadlock() {
    let db = pool_of(2);
    let request = || async {
        db.query().await?;
        let branch = || isolated(db.slow_query(millis(10)));
        tokio::try_join!(branch(), branch())
    };
    future::try_join_all((0..10).map(|_| elastic(request()))).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn the_body_of_a_buffered_loop_gets_a_connection() {
    let db = pool_of(2);
    elastic(async {
        let mut rows = stream::iter(0..20).map(|_| db.slow_query(millis(5))).buffered(8);
        while let Some(row) = rows.next().await {
            row.and(db.query().await).unwrap();
        }
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn inside_an_ordinary_scope_it_joins() {
    let db = pool_of(2);
    scope(async {
        elastic(db.query()).await.unwrap();
        assert_eq!((in_use(&db), elastic(last_id(&db)).await.unwrap()), (1, 0));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn release_unpins() {
    let db = pool_of(2);
    elastic(async {
        let conn = db.conn().await.unwrap();
        conn.set("x").await.unwrap();
        assert!(db.release().unwrap());
        assert_fails(conn.set("y").await, ErrorKind::Revoked);
        assert_eq!((settings(&db).await, in_use(&db)), (vec![], 0));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn handles_are_revoked_and_reported() {
    let (db, reports) = reporting(builder(1));
    let leaked = elastic(db.conn()).await.unwrap();
    assert_fails(leaked.query().await, ErrorKind::Revoked);
    elastic(async {
        let leaked = db.transaction(|| db.conn()).await.unwrap();
        assert_fails(leaked.query().await, ErrorKind::Revoked);
        assert_eq!(in_use(&db), 0);
    })
    .await;
    let kinds = Vec::from_iter(reports.take().iter().map(|report| report.kind));
    assert_eq!(kinds, [ReportKind::HandleLeaked; 2]);
}

#[tokio::test(start_paused = true)]
async fn its_end_stops_a_guests_transaction_and_wait() {
    let db = pool_of(1);
    let guests = elastic(async {
        let (first, second) = (db.clone(), db.clone());
        let body = async move {
            first
                .transaction(|| async {
                    sleep(secs(2)).await;
                    first.query().await
                })
                .await
        };
        let transaction = tokio::spawn(lend().run(body));
        settle().await;
        let waiter = tokio::spawn(lend().run(second.query()));
        settle().await;
        (transaction, waiter)
    });
    let (transaction, waiter) = guests.await;
    assert_fails(waiter.await.unwrap(), ErrorKind::Revoked);
    assert_fails(transaction.await.unwrap(), ErrorKind::Revoked);
    db.query().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn each_pool_is_pinned_by_itself() {
    let (one, other) = (pool_of(1), pool_of(1));
    elastic(async {
        one.set("x").await.unwrap();
        other.query().await.unwrap();
        assert_eq!((in_use(&one), in_use(&other)), (1, 0));
    })
    .await;
}

#[cfg(feature = "macros")]
#[tokio::test(start_paused = true)]
async fn the_attribute_makes_one() {
    #[scopepool::scoped(elastic)]
    async fn joining(db: &Db) -> usize {
        db.query().await.map(|_| in_use(db)).unwrap()
    }

    #[scopepool::scoped(isolated, elastic)]
    async fn apart(db: &Db) -> usize {
        db.query().await.map(|_| in_use(db)).unwrap()
    }

    let db = pool_of(2);
    let counts = (joining(&db).await, scope(joining(&db)).await, scope(apart(&db)).await);
    assert_eq!(counts, (0, 1, 0));
}

#[tokio::test(start_paused = true)]
async fn a_nested_scope_holds_its_connection_between_plain_statements() {
    let db = pool_of(2);
    let nested = scope(async {
        db.query().await.unwrap();
        in_use(&db)
    });
    assert_eq!(elastic(async { (nested.await, in_use(&db)) }).await, (1, 0));
}
