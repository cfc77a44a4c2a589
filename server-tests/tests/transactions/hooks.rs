//! After-commit and undo hooks.

use crate::{Backend, add, give_up, items, kind, on_both};
use futures::FutureExt;
use scopepool::{Error, ErrorKind, Pool};
use tokio::sync::mpsc;

on_both!(commit_hooks_run_in_order_outside, undo_hooks_run_on_error_and_cancellation);

/// Adds a hook of each kind, and records which ran.
pub struct Log(mpsc::UnboundedSender<String>, std::sync::Mutex<mpsc::UnboundedReceiver<String>>);

impl Log {
    pub fn new() -> Self {
        let (sender, receiver) = mpsc::unbounded_channel();
        Self(sender, receiver.into())
    }

    pub fn hook<D: Backend>(&self, pool: &Pool<D>, name: &str) -> Result<(), Error> {
        let note = |outcome| {
            let (sender, line) = (self.0.clone(), format!("{name} {outcome}"));
            async move { sender.send(line).unwrap() }
        };
        pool.after_commit(note("committed"))?;
        pool.after_undo(note("undone"))
    }

    /// What ran, once every hook has run or been dropped.
    pub async fn lines(self) -> Vec<String> {
        let Self(sender, receiver) = self;
        drop(sender);
        let (mut receiver, mut lines) = (receiver.into_inner().unwrap(), vec![]);
        while receiver.recv_many(&mut lines, 10).await > 0 {}
        lines
    }
}

async fn commit_hooks_run_in_order_outside<D: Backend>(pool: &Pool<D>) {
    let log = Log::new();
    assert_eq!(kind(log.hook(pool, "outside")), ErrorKind::Misuse);
    let outer = pool.transaction(|| async {
        log.hook(pool, "first")?;
        pool.transaction(|| async { log.hook(pool, "savepoint").and(give_up::<()>()) })
            .await
            .unwrap_err();
        pool.transaction(|| async { log.hook(pool, "kept") }).await?;
        let later = pool.clone();
        pool.after_commit(async move {
            add(&later, 1 + i64::from(later.in_transaction())).await.unwrap()
        })
    });
    outer.await.unwrap();
    assert_eq!(items(pool).await, [1]);
    assert_eq!(log.lines().await, ["savepoint undone", "first committed", "kept committed"]);
}

async fn undo_hooks_run_on_error_and_cancellation<D: Backend>(pool: &Pool<D>) {
    let (log, begun) = (Log::new(), tokio::sync::Notify::new());
    pool.transaction(|| async { log.hook(pool, "failed").and(give_up::<()>()) }).await.unwrap_err();
    let endless = pool.transaction(|| async {
        log.hook(pool, "cancelled")?;
        begun.notify_one();
        std::future::pending::<Result<(), Error>>().await
    });
    futures::future::select(endless.boxed(), begun.notified().boxed()).await;
    assert_eq!(log.lines().await, ["failed undone", "cancelled undone"]);
}
