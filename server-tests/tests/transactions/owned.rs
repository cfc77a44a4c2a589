//! Transactions that are begun and ended by hand.

use crate::hooks::Log;
use crate::{Backend, NONE, add, items, kind, on_both};
use scopepool::postgres::Postgres;
use scopepool::{Error, ErrorKind, Isolation, Pool, scope};

on_both!(
    it_commits_in_another_task_and_runs_its_hooks,
    rolling_back_and_dropping_undo_it,
    a_failed_statement_fails_the_commit,
    savepoints_nest_in_both_kinds,
    it_is_revoked_with_its_scope,
);

async fn it_commits_in_another_task_and_runs_its_hooks<D: Backend>(pool: &Pool<D>) {
    let (log, transaction) =
        (Log::new(), pool.transaction_with().exactly_once().begin().await.unwrap());
    transaction.run(async { add(pool, 1).await.and(log.hook(pool, "own")) }).await.unwrap();
    assert!(!pool.in_transaction());
    assert_eq!(items(pool).await, NONE);
    let handle = transaction.conn().clone();
    tokio::spawn(transaction.commit()).await.unwrap().unwrap();
    assert_eq!(kind(handle.run(async |_| Ok(())).await), ErrorKind::Revoked);
    assert_eq!((items(pool).await, log.lines().await), (vec![1], vec!["own committed".to_owned()]));
}

async fn rolling_back_and_dropping_undo_it<D: Backend>(pool: &Pool<D>) {
    let log = Log::new();
    let begin = async |name| {
        let transaction = pool.transaction_with().begin().await.unwrap();
        transaction.run(async { add(pool, 1).await.and(log.hook(pool, name)) }).await.unwrap();
        transaction
    };
    scope(async {
        begin("asked").await.rollback().await.unwrap();
        drop(begin("dropped").await);
        assert_eq!(items(pool).await, NONE);
    })
    .await;
    assert_eq!(log.lines().await, ["asked undone", "dropped undone"]);
    assert_eq!(pool.status().leaks, 0);
}

async fn a_failed_statement_fails_the_commit<D: Backend>(pool: &Pool<D>) {
    let transaction = pool.transaction_with().begin().await.unwrap();
    transaction.run(async { add(pool, 1).await.and(add(pool, 1).await) }).await.unwrap_err();
    assert_eq!(kind(transaction.commit().await), ErrorKind::RolledBack);
    assert_eq!(items(pool).await, NONE);
}

async fn savepoints_nest_in_both_kinds<D: Backend>(pool: &Pool<D>) {
    let outer = pool.transaction(|| async {
        let middle = pool.transaction_with().begin().await?;
        let undone = middle.begin().await?;
        undone.run(add(pool, 1)).await?;
        undone.rollback().await?;
        middle.run(pool.transaction(|| middle.run(add(pool, 2)))).await?;
        middle.commit().await?;
        add(pool, 3).await
    });
    outer.await.unwrap();
    assert_eq!(items(pool).await, [2, 3]);
}

async fn it_is_revoked_with_its_scope<D: Backend>(pool: &Pool<D>) {
    let leaked = scope(async {
        let transaction = pool.transaction_with().begin().await?;
        transaction.run(add(pool, 1)).await.map(|()| transaction)
    });
    assert_eq!(kind(leaked.await.unwrap().commit().await), ErrorKind::Revoked);
    assert_eq!((items(pool).await, pool.status().leaks), (vec![], 1));
}

#[scopepool::transactional(pool, isolation = serializable, read_only, deferrable)]
async fn is_deferrable(pool: &Pool<Postgres>) -> Result<String, Error> {
    Ok(pool.query_one("SHOW transaction_deferrable", &[]).await?.get(0))
}

#[tokio::test]
async fn deferrable_reaches_postgres_and_is_ignored_elsewhere() {
    crate::with_pool::<Postgres>(async |pool| {
        // The second BEGIN travels with a reset.
        assert_eq!(
            [is_deferrable(pool).await.unwrap(), is_deferrable(pool).await.unwrap()],
            ["on", "on"]
        );
        let show = || pool.query_one("SHOW transaction_deferrable", &[]);
        assert_eq!(
            pool.transaction_with().deferrable().run(show).await.unwrap().get::<_, &str>(0),
            "on"
        );
        let outer = pool.transaction_with().isolation(Isolation::Serializable);
        assert_eq!(outer.run(|| is_deferrable(pool)).await.unwrap(), "off");
    })
    .await;
    crate::with_pool::<crate::Sqlite>(async |pool| {
        pool.transaction_with().deferrable().run(|| add(pool, 1)).await.unwrap();
        assert_eq!(items(pool).await, [1]);
    })
    .await;
}
