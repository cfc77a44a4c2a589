//! Sharing a scope with other tasks, and moving one between them.

use crate::support::*;
use futures::poll;
use scopepool::driver::Effect;
use scopepool::{Lent, Scope, lend};

#[tokio::test(start_paused = true)]
async fn a_borrower_uses_the_owners_connection_and_cannot_release_it() {
    let db = pool_of(2);
    scope(async {
        let pool = db.clone();
        let child = lend().run(async move { (pool.query().await, pool.release()) });
        let (id, released) = tokio::spawn(child).await.unwrap();
        assert!(!released.unwrap());
        assert_eq!(db.status().in_use, 1);
        assert_eq!(db.query().await.unwrap(), id.unwrap());
    })
    .await;
    assert_eq!((db.status().in_use, db.status().size), (0, 1));
}

#[tokio::test(start_paused = true)]
async fn borrowers_that_all_ask_first_share_one_checkout() {
    let db = pool_of(4);
    let ids = scope(async {
        futures::future::join_all((0..4).map(|_| tokio::spawn(lend().run(db.query())))).await
    });
    assert!(ids.await.into_iter().all(|id| id.unwrap().unwrap() == 0));
    assert_eq!(db.driver().count(Call::Connect), 1);
}

#[tokio::test(start_paused = true)]
async fn a_loan_ends_with_its_owner() {
    let db = pool_of(1);
    let lent = scope(async { db.query().await.map(|_| lend()) }).await.unwrap();
    assert_eq!(db.status().in_use, 0);
    assert_says(&assert_fails(lent.run(db.query()).await, ErrorKind::Revoked), &["has ended"]);
    settle().await;
    assert_fails(lent.run(db.query()).await, ErrorKind::Revoked);
    assert_eq!(db.query().await.unwrap(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_borrower_that_waits_when_its_owner_ends_takes_nothing() {
    let db = pool_of(1);
    let held = db.conn().await.unwrap();
    let mut owner = Scope::new();
    let child = tokio::spawn(owner.lend().run(db.query()));
    settle().await;
    drop((owner, held));
    assert_fails(child.await.unwrap(), ErrorKind::Revoked);
    assert_eq!(db.query().await.unwrap(), 0);
}

#[tokio::test(start_paused = true)]
async fn lending_nothing_leaves_the_borrower_unscoped() {
    let db = builder(1).require_scope(true).build().unwrap();
    for lent in [lend(), Lent::default()] {
        assert_fails(lent.run(db.conn()).await, ErrorKind::Misuse);
    }
}

#[tokio::test(start_paused = true)]
async fn the_owner_goes_on_after_a_borrower_is_aborted_idle_or_mid_query() {
    let db = pool_of(2);
    scope(async {
        db.set("role").await.unwrap();
        let conn = db.conn().await.unwrap();
        let idle = db.query();
        let mut borrowed = conn.operation(Effect::Plain);
        let children = [
            tokio::spawn(lend().run(async { idle.await.and(std::future::pending().await) })),
            tokio::spawn(lend().run(db.slow_query(secs(60)))),
            tokio::spawn(conn.slow_query(secs(60))),
            tokio::spawn(async move { borrowed.run(async |raw| raw.work(secs(60)).await).await }),
        ];
        let started = Instant::now();
        for child in children {
            sleep(millis(100)).await;
            child.abort();
            assert!(child.await.unwrap_err().is_cancelled());
        }
        let session = conn.lock().await.unwrap();
        assert_eq!((session.id, &session.settings[..]), (0, &["role"][..]));
        assert!(started.elapsed() < secs(1));
    })
    .await;
    assert_eq!(db.driver().count(Call::Cancel), 2);
}

#[tokio::test(start_paused = true)]
async fn the_owner_is_told_when_an_aborted_borrower_costs_it_the_session() {
    let db = pool_of(2);
    db.driver().script().has_no_remote = true;
    scope(async {
        db.set("role").await.unwrap();
        let child = tokio::spawn(lend().run(db.slow_query(secs(60))));
        settle().await;
        child.abort();
        assert_fails(db.query().await, ErrorKind::SessionLost);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_borrowers_end_does_not_look_like_a_leak() {
    let db = pool_of(1);
    scope(async {
        scopepool::spawn(lend().run(db.query())).await.unwrap().unwrap();
        sleep(secs(5)).await;
        assert_eq!(db.query().await.unwrap(), 0);
    })
    .await;
    assert_eq!(db.status().leaks, 0);
}

/// Polls `future` for a while in a watched task, which ends and hands it on.
async fn start_elsewhere<F: Future + Send + 'static>(
    future: F,
) -> (impl Future<Output = F::Output>,) {
    let mut future = Box::pin(future);
    let task = scopepool::spawn(async {
        for _ in 0..4 {
            assert!(poll!(&mut future).is_pending());
            settle().await;
        }
        (future,)
    });
    task.await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_scope_that_moves_to_another_task_keeps_its_connection() {
    let db = pool_of(2);
    let (moved,) = start_elsewhere(scope(async move {
        let first = db.query().await.unwrap();
        sleep(secs(5)).await;
        db.query().await.map(|second| first == second)
    }))
    .await;
    assert!(moved.await.unwrap());
}

#[tokio::test(start_paused = true)]
async fn a_checkout_that_moves_while_it_waits_belongs_to_its_new_task() {
    for is_scoped in [true, false] {
        let db = pool_of(1);
        let held = db.conn().await.unwrap();
        let work = async move {
            let conn = db.conn().await?;
            sleep(secs(5)).await;
            conn.query().await
        };
        let work: crate::fake::Answer =
            if is_scoped { Box::pin(scope(work)) } else { Box::pin(work) };
        let (moved,) = start_elsewhere(work).await;
        drop(held);
        assert_eq!(moved.await.unwrap(), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_scope_that_moves_after_losing_its_connection_keeps_the_next_one() {
    let db = pool_of(1);
    let (moved,) = start_elsewhere(scope(async move {
        db.query().await.unwrap();
        db.driver().kill_silently();
        assert_fails(db.query().await, ErrorKind::OutcomeUnknown);
        sleep(secs(1)).await;
        db.query().await.unwrap();
        sleep(secs(5)).await;
        db.query().await
    }))
    .await;
    assert_eq!(moved.await.unwrap(), 1);
}
