//! Hooks that run when the work at their level is undone.

use crate::{Backend, add, give_up, items, kind, on_both, sql};
use futures::FutureExt;
use futures::channel::oneshot;
use scopepool::{Error, ErrorKind, Pool};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use tokio::sync::{Notify, mpsc};

on_both!(
    a_savepoints_run_as_it_rolls_back,
    a_released_savepoints_share_the_outer_fate,
    each_retried_attempt_runs_its_own,
    a_cancellation_runs_every_levels,
    none_runs_for_work_that_raw_code_has_committed,
    a_sandbox_keeps_them_inside,
    an_owned_savepoints_run_in_the_transaction_around_it,
);

/// Stands for files that were uploaded, and records their removal.
#[derive(Clone, Default)]
struct Removed(Arc<Mutex<Vec<&'static str>>>);

impl Removed {
    fn upload<D: Backend>(&self, pool: &Pool<D>, name: &'static str) -> Result<(), Error> {
        pool.after_undo(self.note(name))
    }

    fn note(&self, name: &'static str) -> impl Future<Output = ()> + use<> {
        let removed = self.clone();
        async move { removed.0.lock().unwrap().push(name) }
    }

    fn take(&self) -> Vec<&'static str> {
        std::mem::take(&mut self.0.lock().unwrap())
    }
}

async fn a_savepoints_run_as_it_rolls_back<D: Backend>(pool: &Pool<D>) {
    let removed = Removed::default();
    assert_eq!(kind(removed.upload(pool, "outside")), ErrorKind::Misuse);
    let failing = || async {
        removed.upload(pool, "first")?;
        removed.upload(pool, "second")?;
        give_up::<()>()
    };
    let outer = pool.transaction(|| async {
        removed.upload(pool, "outer")?;
        pool.transaction(failing).await.unwrap_err();
        assert_eq!(removed.take(), ["second", "first"]);
        add(pool, 1).await
    });
    outer.await.unwrap();
    assert_eq!((removed.take(), items(pool).await), (vec![], vec![1]));
    pool.transaction(failing).await.unwrap_err();
    assert_eq!(removed.take(), ["second", "first"]);
}

async fn a_released_savepoints_share_the_outer_fate<D: Backend>(pool: &Pool<D>) {
    let removed = Removed::default();
    let work = || async {
        removed.upload(pool, "a")?;
        pool.transaction(|| async { removed.upload(pool, "b").and(removed.upload(pool, "c")) })
            .await?;
        removed.upload(pool, "d")
    };
    pool.transaction(work).await.unwrap();
    assert_eq!(removed.take(), [""; 0]);
    pool.transaction(|| async { work().await.and(give_up::<()>()) }).await.unwrap_err();
    assert_eq!(removed.take(), ["d", "c", "b", "a"]);
}

async fn each_retried_attempt_runs_its_own<D: Backend>(pool: &Pool<D>) {
    let (removed, attempts) = (Removed::default(), AtomicU32::new(0));
    let outer = pool.transaction(|| async {
        let number = attempts.fetch_add(1, Relaxed);
        assert_eq!(removed.take(), if number == 0 { vec![] } else { vec!["inner", "outer"] });
        removed.upload(pool, "outer")?;
        pool.transaction(|| async {
            removed.upload(pool, "inner")?;
            if number < 2 { D::conflict(pool).await } else { Ok(()) }
        })
        .await
    });
    outer.await.unwrap();
    assert_eq!((removed.take(), attempts.into_inner()), (vec![], 3));
}

async fn a_cancellation_runs_every_levels<D: Backend>(pool: &Pool<D>) {
    let (begun, (sender, mut ran)) = (Notify::new(), mpsc::unbounded_channel());
    let hook = |level: u8| {
        let sender = sender.clone();
        pool.after_undo(async move { sender.send(level).unwrap() })
    };
    let endless = pool.transaction(|| async {
        hook(1)?;
        pool.transaction(|| async {
            hook(2)?;
            begun.notify_one();
            std::future::pending::<Result<(), Error>>().await
        })
        .await
    });
    futures::future::select(endless.boxed(), begun.notified().boxed()).await;
    drop(sender);
    let mut levels = vec![];
    while ran.recv_many(&mut levels, 10).await > 0 {}
    levels.sort();
    assert_eq!(levels, [1, 2]);
}

async fn a_sandbox_keeps_them_inside<D: Backend>(real: &Pool<D>) {
    let pool = &crate::sandboxed(real);
    let test = async {
        let ((done, is_done), later) = (tokio::sync::oneshot::channel(), pool.clone());
        let outer = pool.transaction_with().begin().await?;
        let inner = outer.begin().await?;
        let hook = async move { drop(done.send(add(&later, 1).await)) };
        inner.run(async { pool.after_undo(hook) }).await?;
        drop((inner, outer));
        is_done.await.unwrap()?;
        Ok::<_, Error>(items(pool).await)
    };
    assert_eq!(test.await.unwrap(), [1]);
    pool.close().await;
    assert_eq!(items(real).await, crate::NONE);
}

async fn an_owned_savepoints_run_in_the_transaction_around_it<D: Backend>(pool: &Pool<D>) {
    let (outer, later) = (pool.transaction_with().begin().await.unwrap(), pool.clone());
    let inner = outer.begin().await.unwrap();
    let hook = async move { add(&later, 1).await.unwrap() };
    inner.run(async { pool.after_undo(hook) }).await.unwrap();
    inner.rollback().await.unwrap();
    assert_eq!((outer.run(items(pool)).await, items(pool).await), (vec![1], vec![]));
}

#[tokio::test]
async fn none_runs_if_the_work_may_have_been_committed() {
    crate::with_pool::<crate::Postgres>(async |pool| {
        let (sender, ran) = tokio::sync::oneshot::channel();
        let transaction = pool.transaction_with().begin().await.unwrap();
        let work = async {
            pool.after_undo(async move { sender.send(()).unwrap() })?;
            add(pool, 1).await?;
            pool.run(async |raw| Ok(raw.batch_execute("COMMIT").await?)).await?;
            add(pool, 2).await
        };
        assert_eq!(kind(transaction.run(work).await), ErrorKind::OutcomeUnknown);
        drop(transaction);
        assert!(ran.await.is_err());
        assert_eq!(items(pool).await, [1]);
    })
    .await;
}

/// How a body stops, after its raw code has sent a text.
#[derive(Clone, Copy, Debug)]
enum Stop {
    Cancelled,
    CancelledInSavepoint,
    CancelledInRawCode,
    FailsAfterDroppingRawCode,
}

async fn none_runs_for_work_that_raw_code_has_committed<D: Backend>(pool: &Pool<D>) {
    use Stop::*;
    for stop in [Cancelled, CancelledInSavepoint, CancelledInRawCode, FailsAfterDroppingRawCode] {
        for (text, is_kept) in [("COMMIT", true), ("COMMIT; BEGIN", true), ("SELECT 1", false)] {
            let ((undone, heard), has_sent) = (oneshot::channel(), Notify::new());
            let raw = || {
                pool.run(async |raw| {
                    D::run_sql(raw, text).await?;
                    if matches!(stop, CancelledInRawCode | FailsAfterDroppingRawCode) {
                        has_sent.notify_one();
                        std::future::pending::<()>().await;
                    }
                    Ok(())
                })
            };
            let then_wait = || async {
                raw().await?;
                has_sent.notify_one();
                std::future::pending().await
            };
            let work = pool.transaction_with().run_once(async {
                add(pool, 1).await?;
                pool.after_undo(async move { undone.send(()).unwrap() })?;
                match stop {
                    CancelledInSavepoint => pool.transaction(then_wait).await,
                    FailsAfterDroppingRawCode => tokio::select! {
                        _ = raw() => unreachable!(),
                        () = has_sent.notified() => give_up::<()>(),
                    },
                    _ => then_wait().await,
                }
            });
            tokio::select! {
                ended = work => assert!(ended.is_err()),
                () = has_sent.notified(), if !matches!(stop, FailsAfterDroppingRawCode) => {}
            }
            // A hook that is dropped closes its channel.
            let has_run = heard.await.is_ok();
            assert_eq!(
                (has_run, items(pool).await.len()),
                (!is_kept, is_kept.into()),
                "{stop:?}, {text}"
            );
            sql::run(pool, "DELETE FROM items").await.unwrap();
        }
    }
}

#[tokio::test]
async fn none_runs_if_the_connection_is_taken_away_after_raw_code() {
    crate::with_pool::<crate::Sqlite>(async |pool| {
        for is_raw in [false, true] {
            let (undone, heard) = oneshot::channel();
            let outlives_its_scope = scopepool::scope(async {
                let transaction = pool.transaction_with().begin().await.unwrap();
                let work = async {
                    pool.after_undo(async move { undone.send(()).unwrap() })?;
                    let commit = pool.call(|raw| raw.execute_batch("COMMIT"));
                    if is_raw { commit.await } else { add(pool, 1).await }
                };
                transaction.run(work).await.map(|()| transaction)
            });
            drop(outlives_its_scope.await.unwrap());
            assert_eq!(heard.await.is_ok(), !is_raw);
        }
    })
    .await;
}
