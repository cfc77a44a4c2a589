//! sqlx's `Acquire` on the pool.

use crate::support::{PATIENCE, drop_at, ids, shop, until, until_sleepers_are};
use crate::{builder, insert, one};
use scopepool::sqlx::{Sqlx, pool_error};
use scopepool::{ErrorKind, Pool, ReportKind, Session, elastic, scope};
use server_tests::postgres::{PostgresServer, Shutdown};
use sqlx::{Acquire, Executor, Postgres, query_scalar};
use std::future::poll_fn;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::Poll;
use std::time::Duration;
use tokio::sync::mpsc;

#[expect(clippy::manual_async_fn, reason = "sqlx asks for this form")]
fn add_pair<'a, 'c>(
    db: impl Acquire<'c, Database = Postgres> + Send + 'a,
    id: i64,
    is_kept: bool,
) -> impl Future<Output = sqlx::Result<()>> + Send + 'a {
    async move {
        let mut transaction = db.begin().await?;
        insert(&mut *transaction, id).await?;
        insert(&mut *transaction, id + 1).await?;
        if is_kept { transaction.commit().await } else { Ok(()) }
    }
}

async fn count<'c>(db: impl Acquire<'c, Database = Postgres>) -> sqlx::Result<i64> {
    query_scalar("select count(*) from items").fetch_one(&mut *db.acquire().await?).await
}

#[tokio::test]
async fn migrations_run_in_a_spawned_task() {
    let db = shop();
    let pool = one(&db);
    for _ in 0..2 {
        let pool = pool.clone();
        let migrate = async move { sqlx::migrate!("tests/libraries/migrations").run(&pool).await };
        tokio::spawn(migrate).await.unwrap().unwrap();
    }
    assert_eq!(db.psql("select count(*) from _sqlx_migrations"), "2");
    assert_eq!(db.psql("select 'authors_descending'::regclass"), "authors_descending");
}

#[tokio::test]
async fn a_transaction_commits_or_is_dropped_on_one_connection() {
    let db = shop();
    let pool = one(&db);
    let pid = || query_scalar::<_, i32>("select pg_backend_pid()").fetch_one(&pool);
    let before = pid().await.unwrap();
    let task = pool.clone();
    let work = async move {
        add_pair(&task, 1, true).await?;
        add_pair(&task, 3, false).await?;
        add_pair(&task.conn().await?, 5, true).await?;
        add_pair(&mut task.acquire().await?, 7, true).await?;
        count(&task).await
    };
    assert_eq!(tokio::spawn(work).await.unwrap().unwrap(), 6);
    assert_eq!((ids(&db).as_str(), pid().await.unwrap()), ("1,2,5,6,7,8", before));
}

#[tokio::test]
async fn inside_an_ambient_transaction_it_is_a_savepoint() {
    let db = shop();
    let pool = one(&db);
    let body = async |first: i64| {
        add_pair(&pool, first, true).await?;
        add_pair(&pool, first + 2, false).await?;
        add_pair(&pool, first - 1, true).await.unwrap_err();
        insert(&pool, first + 4).await
    };
    pool.transaction(|| body(1)).await.unwrap();
    let undone = || async { body(11).await.and(Err::<(), _>(sqlx::Error::RowNotFound)) };
    assert!(matches!(pool.transaction(undone).await, Err(sqlx::Error::RowNotFound)));
    assert_eq!(ids(&db), "1,2,5");
}

#[tokio::test]
async fn a_statement_that_fails_after_its_caller_has_gone_harms_only_its_savepoint() {
    let db = shop();
    let pool = one(&db);
    let body = || async {
        let mut savepoint = pool.begin().await?;
        drop_at(until_sleepers_are(1, &db), savepoint.execute("select pg_sleep(300)")).await;
        drop(savepoint);
        insert(&pool, 1).await
    };
    pool.transaction(body).await.unwrap();
    assert_eq!((ids(&db).as_str(), pool.status().retries), ("1", 0));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_scope_that_ends_with_the_commit_has_leaked_nothing() {
    let db = shop();
    let pool = builder(&db, 3).build().unwrap();
    let tasks = (0..60).map(|index| {
        let (pool, id) = (pool.clone(), 2 * index);
        scopepool::spawn(async move {
            match index % 3 {
                0 => scope(add_pair(&pool, id, true)).await,
                1 => elastic(add_pair(&pool, id, true)).await,
                _ => add_pair(&pool, id, true).await,
            }
        })
    });
    for task in Vec::from_iter(tasks) {
        task.await.unwrap().unwrap();
    }
    assert_eq!((count(&pool).await.unwrap(), pool.status().leaks), (120, 0));
}

#[tokio::test]
async fn one_that_outlives_its_scope_is_reported_and_cut() {
    let db = shop();
    let (sink, mut reports) = mpsc::unbounded_channel();
    let pool = builder(&db, 1).guard_grace(Duration::from_millis(50));
    let pool = pool.on_report(move |report| drop(sink.send(report.clone()))).build().unwrap();
    let (mut leaked, line) = (scope(pool.begin()).await.unwrap(), line!());
    drop(insert(&mut *leaked, 1).await);
    let report = tokio::time::timeout(PATIENCE, reports.recv()).await.unwrap().unwrap();
    assert_eq!((report.kind, report.taken_at.unwrap().line()), (ReportKind::GuardLeaked, line));
    insert(&pool, 1).await.unwrap();
    assert!(leaked.commit().await.is_err());
}

#[tokio::test]
async fn it_joins_the_declared_session_and_the_sandbox() {
    let db = shop();
    let pool = builder(&db, 1).sandboxed().require_session(false).build().unwrap();
    let tenant = async {
        add_pair(&pool, 1, true).await?;
        let mut transaction = pool.begin().await?;
        let read = query_scalar::<_, String>("select current_setting('app.tenant')");
        read.fetch_one(&mut *transaction).await
    };
    let session = Session::new().set("app.tenant", "acme");
    assert_eq!(pool.with_session(session, tenant).await.unwrap(), "acme");
    assert_eq!((count(&pool).await.unwrap(), ids(&db).as_str()), (2, ""));
}

#[tokio::test]
async fn a_connection_that_dies_in_it_is_replaced_by_the_pool_alone() {
    let db = shop();
    let pool = one(&db);
    let die = || async {
        let mut transaction = pool.begin().await.unwrap();
        transaction.execute("select pg_terminate_backend(pg_backend_pid())").await.unwrap_err();
    };
    scope(async {
        die().await;
        let error = insert(&pool, 1).await.unwrap_err();
        assert_eq!(pool_error(&error).unwrap().kind(), ErrorKind::Disconnected);
    })
    .await;
    die().await;
    add_pair(&pool, 1, true).await.unwrap();
    let others = "select count(*) - 1 from pg_stat_activity where datname = current_database() and backend_type = 'client backend'";
    until(|| db.psql(others) == "1").await;
}

#[tokio::test]
async fn a_server_that_is_down_is_still_named_as_the_cause() {
    let mut server = PostgresServer::start();
    let pool = Pool::builder(Sqlx::from_url(&server.url()).unwrap());
    let pool = pool.checkout_timeout(Duration::from_secs(2)).build().unwrap();
    server.stop(Shutdown::Fast);
    let error = pool.begin().await.unwrap_err();
    assert!(error.to_string().contains("refused"), "{error}");
}

#[tokio::test]
async fn cancelling_begin_at_any_point_leaves_the_outer_transaction_whole() {
    let db = shop();
    let pool = one(&db);
    for polls in 1..6 {
        let body = || async {
            insert(&pool, polls).await?;
            let (mut begin, mut left) = (pool.begin(), polls);
            poll_fn(|cx| {
                left -= 1;
                let is_over = begin.as_mut().poll(cx).is_ready() || left == 0;
                if is_over { Poll::Ready(()) } else { Poll::Pending }
            })
            .await;
            Ok::<_, sqlx::Error>(())
        };
        pool.transaction(body).await.unwrap();
    }
    assert_eq!(ids(&db), "1,2,3,4,5");
}

#[tokio::test]
async fn a_query_that_is_dropped_with_it_is_stopped() {
    let db = shop();
    let pool = builder(&db, 1).guard_grace(PATIENCE).build().unwrap();
    let endless = || async {
        let mut transaction = pool.begin().await?;
        insert(&mut *transaction, 1).await?;
        transaction.execute("select pg_sleep(300)").await
    };
    drop_at(until_sleepers_are(1, &db), endless()).await;
    until_sleepers_are(0, &db).await;
    drop_at(until_sleepers_are(1, &db), scope(endless())).await;
    insert(&pool, 1).await.unwrap();
    assert_eq!(pool.status().leaks, 0);
}

#[tokio::test]
async fn a_session_that_dies_in_a_savepoint_is_not_replaced_in_silence() {
    let db = shop();
    let hook_runs = std::sync::Arc::new(AtomicBool::new(false));
    let seen = hook_runs.clone();
    let pool = builder(&db, 1).reset_with(move |_| {
        seen.store(true, Relaxed);
        Box::pin(async { Ok(()) })
    });
    let pool = pool.build().unwrap();
    let die = || async {
        pool.begin().await?.execute("select pg_terminate_backend(pg_backend_pid())").await
    };
    die().await.unwrap_err();
    until(|| pool.status().size == 0).await;
    assert!(!hook_runs.load(Relaxed), "the hook was given a connection that is gone");
    scope(async {
        pool.execute("select pg_advisory_lock(1)").await.unwrap();
        // The body goes on until the connection is back, and so is there for the rollback.
        let body = async {
            let died = die().await;
            let others = "select count(*) - 1 from pg_stat_activity where datname = current_database() and backend_type = 'client backend'";
            until(|| db.psql(others) == "0").await;
            tokio::task::yield_now().await;
            died
        };
        pool.transaction_with().run_once(body).await.unwrap_err();
        let error = insert(&pool, 1).await.unwrap_err();
        assert!(error.to_string().contains("lost"), "{error}");
        insert(&pool, 1).await.unwrap_err();
    })
    .await;
}
