use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use scopepool::sqlx::{Sqlx, pool_error};
use scopepool::{ErrorKind, Pool};
use sqlx::{AssertSqlSafe, Connection, Executor, query, query_scalar};

use crate::sqlx_queries::one;
use crate::support::{ids, raise, shop};

async fn insert(pool: &Pool<Sqlx>, id: i64) -> sqlx::Result<()> {
    query("insert into items values ($1)").bind(id).execute(pool).await.map(drop)
}

#[tokio::test]
async fn conflicts_and_a_lost_connection_are_retried_under_spawn() {
    let db = shop();
    let pool = one(&db);
    let task = tokio::spawn(async move {
        let attempts = AtomicU32::new(0);
        pool.transaction(|| async {
            insert(&pool, 1).await?;
            let trouble = match attempts.fetch_add(1, Relaxed) {
                0 => raise("40001"),
                1 => raise("40P01"),
                2 => "select pg_terminate_backend(pg_backend_pid())".to_owned(),
                _ => "select 1".to_owned(),
            };
            pool.execute(AssertSqlSafe(trouble)).await
        })
        .await
        .map(|_| attempts.into_inner())
    });
    assert_eq!(task.await.unwrap().unwrap(), 4);
    assert_eq!(ids(&db), "1");
}

#[tokio::test]
async fn a_failed_commit_is_a_database_error_and_the_scope_goes_on() {
    let db = shop();
    db.psql("alter table items add unique (name) deferrable initially deferred");
    let pool = one(&db);
    scopepool::scope(async {
        let both = || async { insert(&pool, 1).await.and(insert(&pool, 2).await) };
        let error = pool.transaction(both).await.unwrap_err();
        assert!(error.as_database_error().is_some_and(|error| error.is_unique_violation()));
        pool.transaction(|| insert(&pool, 3)).await.unwrap();
    })
    .await;
    assert_eq!(ids(&db), "3");
}

#[tokio::test]
async fn a_missing_row_does_not_fail_the_transaction_and_a_raw_commit_is_refused() {
    let db = shop();
    let pool = one(&db);
    let body = || async {
        assert!(query("select where false").fetch_one(&pool).await.is_err());
        let refused = pool.execute("commit").await.unwrap_err();
        assert_eq!(pool_error(&refused).unwrap().kind(), ErrorKind::Misuse);
        insert(&pool, 1).await
    };
    pool.transaction_with().exactly_once().run(body).await.unwrap();
    assert_eq!(ids(&db), "1");
}

#[tokio::test]
async fn sqlx_s_own_transaction_nests_and_a_leaked_one_is_rolled_back() {
    let db = shop();
    let pool = one(&db);
    let body = || async {
        let conn = pool.conn().await?;
        let mut raw = conn.lock().await?;
        let mut inner = raw.begin().await?;
        inner.execute("insert into items values (1)").await?;
        inner.commit().await?;
        Err::<(), _>(sqlx::Error::RowNotFound)
    };
    assert!(matches!(pool.transaction(body).await, Err(sqlx::Error::RowNotFound)));

    let conn = pool.conn().await.unwrap();
    let mut raw = conn.lock().await.unwrap();
    let mut leaked = raw.begin().await.unwrap();
    leaked.execute("insert into items values (2)").await.unwrap();
    std::mem::forget(leaked);
    drop(raw);
    drop(conn);
    pool.transaction(|| insert(&pool, 3)).await.unwrap();
    assert_eq!(ids(&db), "3");
}

#[tokio::test]
async fn a_statement_that_a_migration_made_stale_is_retried() {
    let db = shop();
    let pool = one(&db);
    let read = || query("table items").fetch_all(&pool);
    read().await.unwrap();
    db.psql("alter table items add price int");
    pool.transaction(read).await.unwrap();
    assert_eq!(pool.status().retries, 1);
}

#[tokio::test]
async fn a_transaction_that_made_itself_read_only_keeps_its_connection() {
    let db = shop();
    let pool = one(&db);
    let pid = || query_scalar::<_, i32>("select pg_backend_pid()").fetch_one(&pool);
    let before = pid().await.unwrap();
    let body = || async {
        pool.execute("set transaction read only").await?;
        insert(&pool, 1).await
    };
    let error = pool.transaction(body).await.unwrap_err();
    assert_eq!(error.as_database_error().unwrap().code().unwrap(), "25006");
    assert_eq!(pid().await.unwrap(), before);
}

#[tokio::test]
async fn a_commit_that_fails_gives_an_error_whatever_its_code() {
    let db = shop();
    db.psql(
        "create function refuse() returns trigger language plpgsql as $$ begin raise using errcode = new.name; end $$;
         create constraint trigger late after insert on items initially deferred for each row execute function refuse()",
    );
    let pool = one(&db);
    // sqlx takes the second for a stale statement.
    for code in ["23505", "26000"] {
        let insert = sqlx::query("insert into items values (1, $1)").bind(code);
        let body = pool.run(async |raw| Ok(insert.execute(&mut **raw).await?));
        let error = pool.transaction_with().run_once(body).await.unwrap_err();
        assert_eq!(error.sqlstate(), Some(code), "{error}");
    }
}
