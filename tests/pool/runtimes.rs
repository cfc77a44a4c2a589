//! Pools that outlive runtimes, and runtimes that outlive pools.

use crate::support::*;
use futures::poll;
use std::cell::RefCell;
use std::sync::{LazyLock, mpsc};
use std::thread::{self, Thread};
use tokio::runtime::{self, Handle, Runtime};

/// For tests that wait on real threads, so that a slow machine cannot fail them.
const PATIENT: Duration = secs(600);

fn paused_runtime() -> Runtime {
    runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap()
}

fn runtime_named(name: &str) -> Runtime {
    let mut builder = runtime::Builder::new_multi_thread();
    builder.worker_threads(1).thread_name(name).enable_time().build().unwrap()
}

async fn session_of(db: &Db) -> (usize, Thread) {
    db.run(async |session| Ok((session.id, session.opened_on.clone()))).await.unwrap()
}

#[test]
fn a_static_pool_works_in_full_on_one_runtime_after_another() {
    static DB: LazyLock<Db> = LazyLock::new(|| pool_of(2));
    for round in 0..3 {
        paused_runtime().block_on(async {
            let held = (DB.conn().await.unwrap(), DB.conn().await.unwrap());
            assert!(held.0.query().await.unwrap() >= 2 * round, "its socket died with a runtime");
            let started = Instant::now();
            assert_fails(DB.conn().await, ErrorKind::Busy);
            assert!((secs(5)..secs(6)).contains(&started.elapsed()));
            drop(held);

            scopepool::spawn(async { std::mem::forget(DB.conn().await) }).await.unwrap();
            sleep(secs(100)).await;
            assert_eq!(DB.status().leaks, round as u64 + 1);
            tokio::spawn(scope(DB.slow_query(secs(60))));
            settle().await;
        });
    }
}

#[test]
fn jobs_that_die_with_their_runtime_free_their_places() {
    for call in [Call::Connect, Call::Reset, Call::Close] {
        let db = builder(1).min_idle(1).build().unwrap();
        db.driver().script().never_answers = Some(call);
        paused_runtime().block_on(async {
            tokio::spawn(db.query());
            settle().await;
            db.retire_all();
            settle().await;
        });
        assert_eq!((db.driver().count(call), db.status().size), (1, 0));
        db.driver().script().never_answers = None;
        paused_runtime().block_on(db.query()).unwrap();
    }
}

#[test]
fn a_waiter_still_times_out_when_the_runtime_that_kept_time_ends() {
    let db = builder(1).checkout_timeout(millis(300)).build().unwrap();
    let first = runtime_named("first");
    let _held = first.block_on(db.conn()).unwrap();
    runtime_named("second").block_on(async {
        let waiter = tokio::spawn(db.query());
        settle().await;
        first.shutdown_background();
        let result = tokio::time::timeout(PATIENT, waiter).await;
        assert_fails(result.unwrap().unwrap(), ErrorKind::Busy);
    });
}

#[test]
fn a_waiter_is_served_when_the_runtime_that_held_its_connection_ends() {
    let db = pool_of(1);
    let first = paused_runtime();
    first.spawn(scope(db.slow_query(secs(60))));
    first.block_on(settle());
    paused_runtime().block_on(async {
        let mut waiter = db.query();
        assert!(poll!(&mut waiter).is_pending());
        thread::spawn(|| drop(first)).join().unwrap();
        assert_eq!(waiter.await.unwrap(), 1);
    });
}

#[test]
fn a_pool_on_its_own_thread_keeps_its_connection_across_overlapping_runtimes() {
    let db = builder(1).own_thread().checkout_timeout(PATIENT).build().unwrap();
    thread::scope(|threads| {
        for _ in 0..4 {
            threads.spawn(|| {
                for _ in 0..10 {
                    let (id, thread) = paused_runtime().block_on(scope(session_of(&db)));
                    assert_eq!((id, thread.name()), (0, Some("scopepool")));
                }
            });
        }
    });
}

#[test]
fn a_pool_on_its_own_thread_ignores_its_callers_paused_time() {
    let db = builder(1).own_thread().checkout_timeout(PATIENT).build().unwrap();
    paused_runtime().block_on(async {
        let _held = db.conn().await.unwrap();
        sleep(secs(86_400)).await;
        assert!(db.snapshot().holders[0].age < PATIENT);
    });
}

#[test]
fn a_timeout_on_a_runtime_far_ahead_in_time_does_not_age_other_pools() {
    let (bystander, home) = (pool_of(1), paused_runtime());
    home.block_on(async {
        bystander.ready().await.unwrap();
        sleep(secs(1)).await;
    });
    paused_runtime().block_on(async {
        let db = pool_of(1);
        sleep(secs(86_400)).await;
        let _held = db.conn().await.unwrap();
        assert_fails(db.conn().await, ErrorKind::Busy);
    });
    assert_eq!(home.block_on(bystander.query()).unwrap(), 0);
}

#[test]
fn a_pool_moves_from_its_named_runtime_to_a_thread_when_that_ends() {
    for is_used_first in [true, false] {
        let home = runtime_named("home");
        let db = builder(1).runtime(home.handle().clone()).checkout_timeout(PATIENT);
        let (db, caller) = (db.build().unwrap(), runtime_named("caller"));
        if is_used_first {
            assert_eq!(caller.block_on(session_of(&db)).1.name(), Some("home"));
        }
        drop(home);
        assert_eq!(caller.block_on(session_of(&db)).1.name(), Some("scopepool"));
    }
}

#[test]
fn a_runtime_without_timers_can_still_check_out() {
    let db = builder(1).checkout_timeout(PATIENT).build().unwrap();
    let runtime = runtime::Builder::new_current_thread().build().unwrap();
    assert_eq!(runtime.block_on(session_of(&db)).1.name(), Some("scopepool"));
}

#[tokio::test(start_paused = true)]
async fn dropping_the_last_pool_ends_its_tasks_and_closes_its_connections() {
    let db = builder(3).min_idle(2).keepalive(secs(1)).build().unwrap();
    let (server, clone) = (db.driver().clone(), db.clone());
    let held = db.conn().await.unwrap();
    drop(db);
    settle().await;
    assert_eq!(server.open_connections(), 3);
    drop(clone);
    settle().await;
    assert_eq!((server.open_connections(), held.query().await.unwrap()), (1, 0));
    drop(held);
    settle().await;
    assert_eq!(server.count(Call::Close), 3);
    assert_eq!(Handle::current().metrics().num_alive_tasks(), 0);
}

#[test]
fn dropping_the_last_pool_ends_its_thread() {
    thread_local!(static UNTIL_EXIT: RefCell<Option<mpsc::Sender<()>>> = const { RefCell::new(None) });
    let (alive, exited) = mpsc::channel();
    let db = builder(1).own_thread().checkout_timeout(PATIENT).on_connect(move |_| {
        UNTIL_EXIT.set(Some(alive.clone()));
        Box::pin(async { Ok(()) })
    });
    let db = db.build().unwrap();
    db.block_on(scope(db.query())).unwrap();
    drop(db);
    assert_eq!(exited.recv_timeout(PATIENT), Err(mpsc::RecvTimeoutError::Disconnected));
}

#[test]
fn a_runtime_without_timers_still_has_its_statements_timed_out() {
    let db = builder(1).checkout_timeout(PATIENT).statement_timeout(millis(10)).build().unwrap();
    let runtime = runtime::Builder::new_current_thread().build().unwrap();
    db.driver().script().has_no_remote = true;
    let endless = db.run(async |_| std::future::pending::<Result<(), Failure>>().await);
    assert_fails(runtime.block_on(endless), ErrorKind::OutcomeUnknown);
}

#[test]
fn lock_timeout_does_not_depend_on_the_last_owners_runtime() {
    let db = builder(1).reset(scopepool::Reset::Never).lock_timeout(millis(300));
    let db = db.checkout_timeout(PATIENT).build().unwrap();
    let resting = runtime::Builder::new_current_thread().enable_time().build().unwrap();
    resting.block_on(scope(async {
        futures::try_join!(db.slow_query(millis(1)), db.query()).unwrap();
    }));
    runtime_named("second").block_on(scope(async {
        let conn = db.conn().await.unwrap();
        let _guard = conn.lock().await.unwrap();
        let blocked = tokio::time::timeout(secs(60), db.query()).await.unwrap();
        assert_fails(blocked, ErrorKind::LockTimeout);
    }));
}

#[test]
fn a_blocking_task_that_changes_runtimes_takes_the_pool_along() {
    let change = || {
        let db = builder(1).checkout_timeout(PATIENT).build().unwrap();
        let runtimes =
            [(); 2].map(|()| runtime::Builder::new_current_thread().enable_time().build());
        runtimes.each_ref().map(|runtime| {
            let runtime = runtime.as_ref().unwrap();
            [(); 2].map(|()| runtime.block_on(scope(session_of(&db))).0)
        })
    };
    let outer = runtime_named("outer");
    assert_eq!(outer.block_on(outer.spawn_blocking(change)).unwrap(), [[0, 0], [1, 1]]);
}
