//! Code for sqlx's pool that asks twice, inside a scope.

use crate::support::{ids, shop};
use crate::{builder, insert};
use futures::TryStreamExt;
use futures::future::join_all;
use scopepool::sqlx::Sqlx;
use scopepool::{Pool, elastic, scope};
use sqlx::Acquire;
use tokio::sync::Barrier;

async fn count(on: impl sqlx::PgExecutor<'_>) -> sqlx::Result<i64> {
    sqlx::query_scalar("select count(*) from items").fetch_one(on).await
}

async fn begin_and_query(pool: &Pool<Sqlx>, id: i64) -> sqlx::Result<()> {
    let mut transaction = pool.begin().await?;
    insert(&mut *transaction, id).await?;
    let own = sqlx::query("select from items where id = $1").bind(id).fetch_optional(pool).await?;
    assert!(own.is_none(), "it has run inside the transaction");
    transaction.commit().await
}

#[tokio::test]
async fn a_query_beside_a_transaction_works_time_after_time() {
    let db = shop();
    // A new pool each time, since that knows nothing of the database's triggers yet.
    let body = async |first| {
        let pool = builder(&db, 2).build().unwrap();
        for id in first..first + 3 {
            begin_and_query(&pool, id).await.unwrap();
        }
    };
    scope(body(1)).await;
    elastic(body(4)).await;
    assert_eq!(ids(&db), "1,2,3,4,5,6");
}

#[tokio::test]
async fn so_do_two_guards_and_a_statement_beside_a_stream() {
    let db = shop();
    let pool = builder(&db, 2).build().unwrap();
    scope(async {
        insert(&mut *pool.acquire().await?, 1).await?;
        let (mut one, mut other) = (pool.acquire().await?, pool.acquire().await?);
        assert_eq!(count(&mut *one).await? + count(&mut *other).await?, 2);
        drop((one, other));
        let mut rows = sqlx::query_scalar("select generate_series(2, 4)::bigint").fetch(&pool);
        while let Some(id) = rows.try_next().await? {
            insert(&pool, id).await?;
        }
        sqlx::Result::<()>::Ok(())
    })
    .await
    .unwrap();
    assert_eq!(ids(&db), "1,2,3,4");
}

#[tokio::test]
async fn forty_requests_on_four_connections_see_at_most_one_failure() {
    for (reserve, most) in [(0, 1), (1, 0)] {
        let db = shop();
        let pool = builder(&db, 4).reserve(reserve).build().unwrap();
        let ended = join_all((0..40).map(|id| scope(begin_and_query(&pool, id)))).await;
        let failures = Vec::from_iter(ended.into_iter().filter_map(Result::err));
        assert!(failures.len() <= most, "{failures:?}");
        assert_eq!(count(&pool).await.unwrap(), 40 - failures.len() as i64);
    }
}

#[tokio::test]
async fn an_elastic_scope_lets_go_when_its_transaction_ends() {
    let db = shop();
    let (pool, all_have_committed) = (builder(&db, 4).build().unwrap(), Barrier::new(40));
    let request = async |id| {
        let mut transaction = pool.begin().await.unwrap();
        insert(&mut *transaction, id).await.unwrap();
        transaction.commit().await.unwrap();
        all_have_committed.wait().await;
    };
    join_all((0..40).map(|id| elastic(request(id)))).await;
}

#[tokio::test]
async fn it_keeps_a_connection_on_which_a_guard_has_left_state() {
    let db = shop();
    db.psql("create function switch() returns text language sql as $$ select set_config('app.tenant', 'acme', false) $$");
    for sql in ["set app.tenant = 'acme'", "select switch()"] {
        let pool = builder(&db, 2).build().unwrap();
        elastic(async {
            let mut transaction = pool.begin().await.unwrap();
            sqlx::query(sql).execute(&mut *transaction).await.unwrap();
            transaction.commit().await.unwrap();
            let tenant: String = sqlx::query_scalar("select current_setting('app.tenant')")
                .fetch_one(&pool)
                .await
                .unwrap();
            assert_eq!(tenant, "acme", "{sql}");
        })
        .await;
    }
}
