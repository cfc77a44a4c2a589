//! Which scope owns which connection, and when it gives it back.

use crate::support::*;
use futures::future::join_all;
use futures::{FutureExt, StreamExt, poll, stream};
use scopepool::{Scope, isolated};
use std::rc::Rc;
use tokio::task::{LocalSet, spawn_local, yield_now};

#[tokio::test(start_paused = true)]
async fn sixteen_tasks_that_ask_twice_finish_on_four_connections() {
    let db = pool_of(4);
    let tasks = (0..16).map(|_| {
        let db = db.clone();
        tokio::spawn(scope(async move {
            let outer = db.conn().await.unwrap();
            sleep(millis(10)).await;
            let inner = scope(async { db.conn().await.unwrap().query().await }).await;
            inner.unwrap() == outer.query().await.unwrap()
        }))
    });
    assert!(join_all(tasks).await.into_iter().all(Result::unwrap));
    assert_eq!(db.driver().count(Call::Connect), 4);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn no_connection_has_two_owners_across_threads() {
    let db = builder(3).checkout_timeout(secs(600)).build().unwrap();
    let tasks = (0..500).map(|_| {
        let db = db.clone();
        tokio::spawn(scope(async move {
            let first = db.set("mine").await.unwrap();
            yield_now().await;
            let conn = db.conn().await.unwrap();
            let session = conn.lock().await.unwrap();
            assert_eq!((session.id, session.settings.len()), (first, 1));
        }))
    });
    join_all(tasks).await.into_iter().for_each(Result::unwrap);
    assert_eq!(db.driver().count(Call::Connect), 3);
}

#[tokio::test(start_paused = true)]
async fn interleaved_scopes_keep_their_connections_when_one_changes_thread() {
    let db = pool_of(2);
    let ids = Log::default();
    let worker = |name, moved: tokio::sync::oneshot::Receiver<()>| {
        let (db, ids) = (db.clone(), ids.clone());
        Box::pin(scope(async move {
            let first = db.query().await.unwrap();
            ids.push((name, first));
            moved.await.unwrap();
            db.query().await.unwrap() == first
        }))
    };
    let [(go_a, a), (go_b, b)] = [(); 2].map(|()| tokio::sync::oneshot::channel());
    let (mut a, mut b) = (worker("a", a), worker("b", b));
    for _ in 0..2 {
        assert!(poll!(&mut a).is_pending() && poll!(&mut b).is_pending());
        settle().await;
    }
    assert_eq!(ids.take(), [("a", 0), ("b", 1)]);
    assert!(go_a.send(()).is_ok() && go_b.send(()).is_ok());
    assert!(std::thread::spawn(|| futures::executor::block_on(a)).join().unwrap());
    assert!(b.await);
}

#[tokio::test(start_paused = true)]
async fn a_scope_that_uses_no_pool_checks_nothing_out() {
    let db = pool_of(1);
    scope(async { drop(db.conn()) }).await;
    settle().await;
    assert_eq!(db.driver().count(Call::Connect), 0);
}

#[tokio::test(start_paused = true)]
async fn a_scope_gives_back_on_return_error_panic_and_cancellation() {
    let db = pool_of(1);
    for ending in ["return", "error", "panic", "cancellation"] {
        let pool = db.clone();
        let task = tokio::spawn(scope(async move {
            let conn = pool.conn().await.unwrap();
            let _guard = conn.lock().await.unwrap();
            sleep(secs(1)).await;
            match ending {
                "error" => Err(()),
                "panic" => std::panic::resume_unwind(Box::new(())),
                _ => Ok(()),
            }
        }));
        settle().await;
        assert_eq!(db.status().in_use, 1);
        if ending == "cancellation" {
            task.abort();
        }
        drop(task.await);
        assert_eq!((db.status().in_use, db.status().leaks), (0, 0), "{ending}");
    }
    assert_eq!(db.query().await.unwrap(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_finished_scope_gives_back_before_it_is_dropped() {
    let db = pool_of(1);
    let mut future = Box::pin(scope(db.query()));
    (&mut future).await.unwrap();
    assert_eq!(db.status().in_use, 0);
}

#[tokio::test(start_paused = true)]
async fn a_nested_scope_leaves_its_checkout_to_the_outer_one() {
    let db = pool_of(2);
    scope(async {
        let conn = scope(db.conn()).await.unwrap();
        assert_eq!(conn.query().await.unwrap(), db.query().await.unwrap());
        assert_eq!(db.status().size, 1);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn an_isolated_scope_has_a_connection_of_its_own() {
    let db = pool_of(2);
    scope(async {
        assert_eq!(db.query().await.unwrap(), 0);
        assert_eq!(isolated(scope(db.query())).await.unwrap(), 1);
        assert_eq!(db.status().in_use, 1);
        assert_eq!(db.query().await.unwrap(), 0);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_scope_owns_one_connection_of_each_pool() {
    let pools: Vec<_> = (0..70).map(|_| pool_of(2)).collect();
    let in_use = || pools.iter().map(|db| db.status().in_use).collect::<Vec<_>>();
    scope(async {
        for db in pools.iter().chain(&pools) {
            assert_eq!(db.query().await.unwrap(), 0);
        }
        assert_eq!(in_use(), [1; 70]);
        assert!(pools[69].release().unwrap());
        assert_eq!(in_use()[68..], [1, 0]);
    })
    .await;
    assert_eq!(in_use(), [0; 70]);
}

#[tokio::test(start_paused = true)]
async fn another_task_uses_a_connection_that_was_given_back_early() {
    let db = pool_of(1);
    scope(async {
        let stale = db.conn().await.unwrap();
        stale.set("role").await.unwrap();
        assert!(db.release().unwrap());
        assert_eq!(tokio::spawn(db.query()).await.unwrap().unwrap(), 0);
        let fresh = db.conn().await.unwrap();
        assert!(fresh.lock().await.unwrap().settings.is_empty());
        assert_says(&assert_fails(stale.query().await, ErrorKind::Revoked), &["gave it back"]);
    })
    .await;
    assert_eq!(db.status().leaks, 0);
}

#[tokio::test(start_paused = true)]
async fn releasing_nothing_does_nothing() {
    let db = pool_of(1);
    let conn = db.conn().await.unwrap();
    assert!(!db.release().unwrap());
    assert!(!scope(async { db.release() }).await.unwrap());
    assert_eq!(conn.query().await.unwrap(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_nested_scope_releases_only_what_it_alone_has_used() {
    let db = pool_of(1);
    let use_and_release = || {
        scope(async {
            db.query().await.unwrap();
            settle().await;
            db.release().unwrap()
        })
    };
    scope(async {
        assert!(use_and_release().await);
        db.query().await.unwrap();
        assert!(!use_and_release().await);
        assert!(!scope(use_and_release()).await);
        assert!(db.release().unwrap());
        assert!(scope(use_and_release()).await);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_nested_scope_cannot_release_what_a_sibling_used_meanwhile() {
    let db = pool_of(1);
    let nested = scope(async {
        db.query().await.unwrap();
        sleep(secs(2)).await;
        db.release().unwrap()
    });
    let sibling = async {
        sleep(secs(1)).await;
        db.set("role").await.unwrap();
    };
    assert!(!scope(async { tokio::join!(nested, sibling) }).await.0);
}

#[tokio::test(start_paused = true)]
async fn a_locked_connection_cannot_be_released() {
    let db = pool_of(1);
    scope(async {
        let conn = db.conn().await.unwrap();
        let guard = conn.lock().await.unwrap();
        let (result, site) = (db.release(), here());
        assert_says(&assert_fails(result, ErrorKind::Misuse), &[&site]);
        drop(guard);
        assert!(db.release().unwrap());
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_spawned_task_inherits_no_scope() {
    let db = pool_of(2);
    scope(async {
        assert_eq!(db.query().await.unwrap(), 0);
        assert_eq!(tokio::spawn(db.query()).await.unwrap().unwrap(), 1);
        settle().await;
        assert_eq!(scopepool::spawn(db.query()).await.unwrap().unwrap(), 1);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_local_task_has_no_scope_though_one_drives_its_set() {
    let db = builder(2).require_scope(true).build().unwrap();
    scope(LocalSet::new().run_until(async {
        assert_eq!(db.query().await.unwrap(), 0);
        let pool = db.clone();
        let child = spawn_local(async move { pool.conn().await });
        assert_fails(child.await.unwrap(), ErrorKind::Misuse);
        assert_eq!(spawn_local(scope(db.query())).await.unwrap().unwrap(), 1);
        assert_eq!(db.query().await.unwrap(), 0);
    }))
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_future_that_is_not_send_runs_in_a_scope() {
    let db = pool_of(1);
    let local = scope(async move {
        let (_held, offset) = (db.conn().await.unwrap(), Rc::new(7));
        db.run(async |session| Ok(session.work(millis(1)).await? + *offset)).await
    });
    let answer = LocalSet::new().run_until(async { spawn_local(local).await }).await;
    assert_eq!(answer.unwrap().unwrap(), 7);
}

#[tokio::test(start_paused = true)]
async fn a_scoped_stream_keeps_its_connection_until_it_ends() {
    let db = pool_of(2);
    let mut rows = Box::pin(scope(stream::iter(0..2).then(|_| db.query())));
    for _ in 0..2 {
        assert_eq!(rows.next().await.unwrap().unwrap(), 0);
        assert_eq!(db.query().await.unwrap(), 1);
        settle().await;
    }
    assert!(rows.next().await.is_none() && rows.next().await.is_none());
    assert_eq!(db.status().in_use, 0);
}

#[tokio::test(start_paused = true)]
async fn a_scoped_stream_that_is_dropped_gives_back() {
    let db = pool_of(1);
    let mut rows = Box::pin(scope(stream::repeat(()).then(|()| db.query())));
    rows.next().await.unwrap().unwrap();
    assert_eq!(db.status().in_use, 1);
    drop(rows);
    assert_eq!(db.status().in_use, 0);
}

#[tokio::test(start_paused = true)]
async fn an_entered_scope_keeps_its_connection_between_entries() {
    let db = pool_of(1);
    db.ready().await.unwrap();
    let mut owner = Scope::new();
    for _ in 0..2 {
        assert_eq!(owner.enter(|| db.query().now_or_never()).unwrap().unwrap(), 0);
        assert!(db.query().now_or_never().is_none());
    }
    drop(owner);
    assert_eq!(db.status().in_use, 0);
}

#[tokio::test(start_paused = true)]
async fn an_unscoped_checkout_ends_with_its_last_clone() {
    let db = pool_of(2);
    let (first, second) = (db.conn().await.unwrap(), db.conn().await.unwrap());
    assert_ne!(first.query().await.unwrap(), second.query().await.unwrap());
    let clone = first.clone();
    drop((first, second));
    assert_eq!((db.status().in_use, clone.query().await.unwrap()), (1, 0));
    drop(clone);
    assert_eq!((db.status().in_use, db.status().leaks), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn require_scope_refuses_bare_handles_and_allows_statements() {
    let db = builder(1).require_scope(true).build().unwrap();
    let (result, site) = (db.conn().await, here());
    assert_says(&assert_fails(result, ErrorKind::Misuse), &[&site, "scopepool::scope"]);
    db.query().await.unwrap();
    assert_eq!(db.status().in_use, 0);
    scope(async { db.conn().await.map(drop) }).await.unwrap();
}
