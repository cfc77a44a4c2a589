use futures::{StreamExt, TryStreamExt, stream};
use scopepool::sqlx::{Sqlx, pool_error};
use scopepool::{ErrorKind, Pool, scope};
use server_tests::pgbouncer::PgBouncer;
use server_tests::postgres::{Database, PASSWORD, PostgresServer};
use sqlx::postgres::{PgConnectOptions, PgDatabaseError};
use sqlx::{Executor, Row, SqlSafeStr, Statement, query, query_as, query_scalar};

use crate::support::{drop_at, pool, shop, until, until_sleepers_are};

pub fn one(db: &Database) -> Pool<Sqlx> {
    pool(Sqlx::from_url(&db.url()).unwrap(), 1)
}

async fn pid(pool: &Pool<Sqlx>) -> i32 {
    query_scalar("select pg_backend_pid()").fetch_one(pool).await.unwrap()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn every_kind_of_query_runs_under_spawn() {
    let db = shop();
    let pool = one(&db);
    let task = tokio::spawn(scope(async move {
        let (conn, name) = (pool.conn().await?, String::from("o'clock"));
        let insert = query("insert into items values (1, $1), (2, '')").bind(&name);
        assert_eq!(insert.execute(&pool).await?.rows_affected(), 2);
        assert_eq!(query("table items").fetch_all(&conn).await?.len(), 2);
        let rows: Vec<(i64, String)> = query_as("table items order by id").fetch_all(&pool).await?;
        assert_eq!(rows[0], (1, name));
        assert!(query("select where false").fetch_optional(&pool).await?.is_none());
        assert_eq!(sqlx::raw_sql("select 1; select 2").fetch_all(&pool).await?.len(), 2);
        let prepared = pool.prepare("select $1::int + 1".into_sql_str()).await?;
        assert_eq!(prepared.query().bind(1).fetch_one(&conn).await?.get::<i32, _>(0), 2);
        assert_eq!(pool.describe("table items".into_sql_str()).await?.columns.len(), 2);
        Ok::<_, sqlx::Error>(())
    }));
    task.await.unwrap().unwrap();
}

#[tokio::test]
async fn errors_are_sqlx_s_own() {
    let db = shop();
    let pool = one(&db);
    let error = query("insert into items values (1), (1)").execute(&pool).await.unwrap_err();
    let sqlx::Error::Database(error) = error else { panic!("{error:?}") };
    assert!(error.is_unique_violation());
    assert_eq!(error.downcast::<PgDatabaseError>().table(), Some("items"));
    let missing = query("select where false").fetch_one(&pool).await;
    assert!(matches!(missing, Err(sqlx::Error::RowNotFound)));
}

#[tokio::test]
async fn the_pool_s_errors_keep_their_kind() {
    let db = shop();
    let pool = one(&db);
    pool.close().await;
    let error = query("select 1").execute(&pool).await.unwrap_err();
    assert_eq!(pool_error(&error).map(scopepool::Error::kind), Some(ErrorKind::Closed));
}

#[tokio::test]
async fn buffered_queries_do_not_block_the_loop_s_body() {
    let db = shop();
    let pool = one(&db);
    let series = "select generate_series(1, $1)";
    scope(async {
        let mut untyped = stream::iter([1, 20_000, 3, 20_000])
            .map(|n| query(series).bind(n).fetch_all(&pool))
            .buffered(2);
        let mut typed = stream::iter([1, 20_000, 3, 20_000])
            .map(|n| query_scalar::<_, i32>(series).bind(n).fetch_all(&pool))
            .buffered(2);
        for n in [1, 20_000, 3, 20_000] {
            assert_eq!(untyped.try_next().await.unwrap().unwrap().len(), n as usize);
            pid(&pool).await;
            assert_eq!(typed.try_next().await.unwrap().unwrap(), Vec::from_iter(1..=n));
            pid(&pool).await;
        }
    })
    .await;
}

#[tokio::test]
async fn fetch_gives_rows_before_the_query_ends_and_dropping_it_stops_the_query() {
    let db = shop();
    let pool = one(&db);
    let before = pid(&pool).await;
    let slow_end = "select n, pg_sleep(case n when 5000 then 70 else 0 end)::text from generate_series(1, 5000) n";
    let mut rows = query(slow_end).fetch(&pool);
    assert_eq!(rows.try_next().await.unwrap().unwrap().get::<i32, _>(0), 1);
    drop(rows);
    assert_eq!(pid(&pool).await, before);
    until_sleepers_are(0, &db).await;
}

#[tokio::test]
async fn a_query_may_run_inside_the_loop_over_a_stream() {
    let db = shop();
    let pool = one(&db);
    scope(async {
        let mut rows = query_scalar::<_, i32>("select generate_series(1, 20000)").fetch(&pool);
        assert_eq!(rows.try_next().await.unwrap(), Some(1));
        pid(&pool).await;
        assert_eq!(rows.try_collect::<Vec<_>>().await.unwrap(), Vec::from_iter(2..=20_000));
    })
    .await;
}

#[tokio::test]
async fn a_stream_gives_its_rows_and_then_its_error() {
    let db = shop();
    let pool = one(&db);
    let rows = query("select 1 / (3 - n) from generate_series(1, 3) n").fetch(&pool);
    let rows: Vec<_> = rows.collect().await;
    assert!(matches!(rows[..], [Ok(_), Ok(_), Err(sqlx::Error::Database(_))]), "{rows:?}");
}

#[tokio::test]
async fn an_abandoned_statement_keeps_its_connection_also_on_the_raw_one() {
    let db = shop();
    let pool = one(&db);
    let before = pid(&pool).await;
    drop_at(until_sleepers_are(1, &db), pool.execute("select pg_sleep(70)")).await;
    assert_eq!(pid(&pool).await, before);
    let raw = pool.run(async |raw| Ok(raw.execute("select pg_sleep(70)").await?));
    drop_at(until_sleepers_are(1, &db), raw).await;
    assert_eq!(pid(&pool).await, before);
}

#[tokio::test]
async fn behind_a_transaction_pooler_an_abandoned_statement_is_stopped() {
    let server = PostgresServer::start();
    let bouncer = PgBouncer::start(&server, 2);
    let pool = pool(Sqlx::from_config(bouncer.url().parse::<PgConnectOptions>().unwrap()), 1);
    let sleepers = "select count(*) from pg_stat_activity where wait_event = 'PgSleep'";
    drop_at(until(|| server.psql(sleepers) == "1"), pool.execute("select pg_sleep(70)")).await;
    pool.transaction(|| pool.execute("select 1")).await.unwrap();
    assert_eq!(server.psql(sleepers), "0");
}

#[tokio::test]
async fn a_bad_login_is_rejected_and_the_password_never_shows() {
    for url in [
        "postgres://u:hunter2@h:port/d",
        "mysql://u:hunter2@h/d",
        "postgres://u:hunter2@h?sslmode=x",
    ] {
        let error = Sqlx::from_url(url).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Config);
        assert!(!format!("{error:?}").contains("hunter2"), "{error:?}");
    }
    let server = PostgresServer::start();
    let driver = Sqlx::from_url(&server.url().replace(PASSWORD, "hunter2")).unwrap();
    assert!(!format!("{driver:?}").contains("hunter2"));
    let error = pool(driver, 1).ready().await.unwrap_err();
    assert_eq!((error.kind(), error.sqlstate()), (ErrorKind::Rejected, Some("28P01")));
    assert!(error.to_string().contains("password authentication failed"), "{error}");
}
