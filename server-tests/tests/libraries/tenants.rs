//! The libraries' own caches, which guards and their transactions use, serve no other tenant.

use crate::support::pool;
use crate::{builder, of_diesel, one};
use diesel::sql_types::{Integer, Text};
use diesel_async::{RunQueryDsl, SimpleAsyncConnection};
use scopepool::diesel::Diesel;
use scopepool::sqlx::Sqlx;
use scopepool::{Session, scope};
use sea_orm::{ConnectionTrait, DbBackend, Statement};
use server_tests::pgbouncer::PgBouncer;
use server_tests::postgres::{PostgresServer, database};
use sqlx::{Acquire, Executor, Row, query, query_scalar};

const SCHEMAS: &str = "
    create schema a; create type a.mood as enum ('fine'); create table a.people (mood a.mood);
    create schema b; create type b.mood as enum ('ill', 'fine'); create table b.people (mood b.mood)";
const COUNTS: &str = "select (select count(*) from a.people), (select count(*) from b.people)";
const HOUR: &str = "extract(hour from '2030-01-01 12:00'::timestamptz)::int";

#[derive(Debug, PartialEq, sqlx::Type)]
#[sqlx(type_name = "mood", rename_all = "lowercase")]
enum Mood {
    Fine,
}

fn tenants() -> Vec<Session> {
    let of = |(schema, zone)| Session::new().set("search_path", schema).set("TimeZone", zone);
    [("a", "UTC"), ("b", "Asia/Tokyo")].repeat(3).into_iter().map(of).collect()
}

async fn work(raw: &mut sqlx::PgConnection) -> sqlx::Result<()> {
    let insert = query_scalar("insert into people values ($1) returning mood").bind(Mood::Fine);
    assert_eq!(Mood::Fine, insert.fetch_one(&mut *raw).await?);
    let hour = query_scalar(sqlx::AssertSqlSafe(format!("select {HOUR}")));
    assert_eq!(Some(12), hour.fetch_optional(raw).await?);
    Ok(())
}

#[tokio::test]
async fn sqlx_has_each_tenants_types_and_times_under_begin_a_guard_and_run() {
    let db = database();
    db.psql(SCHEMAS);
    let pool = one(&db);
    for way in 0..3 {
        for tenant in tenants() {
            let request = async {
                match way {
                    0 => {
                        let mut transaction = pool.begin().await?;
                        work(&mut transaction).await?;
                        transaction.commit().await
                    }
                    1 => work(&mut *pool.acquire().await?).await,
                    _ => Ok(pool.run(async |raw| Ok(work(raw).await?)).await?),
                }
            };
            pool.with_session(tenant, request).await.unwrap();
        }
    }
    assert_eq!(db.psql(COUNTS), "9|9");
}

#[tokio::test]
async fn diesel_has_them_under_a_guard() {
    let db = database();
    db.psql(SCHEMAS);
    let pool = pool(Diesel::from_url(&db.url()).unwrap(), 1);
    for tenant in tenants() {
        let request = async {
            let mut guard = pool.lock_owned().await.unwrap();
            let insert = diesel::sql_query("insert into people values ($1)");
            insert.bind::<of_diesel::Mood, _>(of_diesel::Fine).execute(&mut **guard).await?;
            diesel::select(of_diesel::Cached(HOUR, Integer)).get_result(&mut **guard).await
        };
        assert_eq!(pool.with_session(tenant, request).await, Ok(12));
    }
    assert_eq!(db.psql(COUNTS), "3|3");
}

#[tokio::test]
async fn the_check_of_diesels_types_takes_no_snapshot() {
    let db = database();
    db.psql(SCHEMAS);
    let pool = pool(Diesel::from_url(&db.url()).unwrap(), 1);
    let request = || {
        pool.run(async |raw| {
            raw.batch_execute("set transaction isolation level serializable").await?;
            let insert = diesel::sql_query("insert into people values ($1)");
            Ok(insert.bind::<of_diesel::Mood, _>(of_diesel::Fine).execute(&mut **raw).await?)
        })
    };
    for _ in 0..2 {
        pool.with_session(tenants().remove(0), pool.transaction(request)).await.unwrap();
        pool.with_session(
            Session::new(),
            pool.handle().batch_execute("create table t (); drop table t"),
        )
        .await
        .unwrap();
    }
}

/// The server keeps a statement as it was first scanned, whatever becomes of its plan.
#[tokio::test]
async fn a_literal_that_one_owner_read_in_the_old_way_is_not_kept_for_the_next() {
    const OLD_WAY: &str = "set standard_conforming_strings = off";
    let db = database();
    let (sqlx, diesel) = (one(&db), pool(Diesel::from_url(&db.url()).unwrap(), 1));
    for (first, expected) in [(OLD_WAY, "A"), ("select 1", r"\101")] {
        let of_sqlx = sqlx.run(async |raw| {
            raw.execute(first).await?;
            Ok(query_scalar::<_, String>(r"select '\101'").fetch_one(&mut **raw).await?)
        });
        assert_eq!(scope(of_sqlx).await.unwrap(), expected);
        let of_diesel = diesel.run(async |raw| {
            let raw = &mut **raw;
            raw.batch_execute(first).await?;
            let literal = diesel::select(of_diesel::Cached(r"'\101'::text", Text));
            Ok(literal.get_result::<String>(raw).await?)
        });
        assert_eq!(scope(of_diesel).await.unwrap(), expected);
    }
}

#[tokio::test]
async fn a_cached_statement_works_after_deallocate_all_in_a_transaction() {
    let db = database();
    let pool = builder(&db, 1).build().unwrap();
    let body = async {
        query("select 1").execute(&pool).await?;
        pool.run(async |raw| Ok(raw.execute("deallocate all").await?)).await?;
        query("select 1").execute(&pool).await
    };
    pool.transaction_with().run_once(body).await.unwrap();
}

#[tokio::test]
async fn sea_orm_keeps_tenants_apart_behind_a_pooler_that_the_url_does_not_mention() {
    let server = PostgresServer::start();
    server.psql(SCHEMAS);
    let bouncer = PgBouncer::start(&server, 3);
    let pool = &pool(Sqlx::from_url(&bouncer.url()).unwrap(), 6);
    let add = || {
        let sql = "insert into people values (cast($1 as mood))";
        Statement::from_sql_and_values(DbBackend::Postgres, sql, ["fine".into()])
    };
    let request = async |tenant| {
        let writes = async {
            pool.execute_raw(add()).await?;
            let transaction = sea_orm::TransactionTrait::begin(pool).await?;
            transaction.execute_raw(add()).await?;
            transaction.commit().await?;
            pool.execute_unprepared("set work_mem = 77").await
        };
        let refusal = scope(pool.with_session(tenant, writes)).await.unwrap_err();
        let kind = scopepool::sea_orm::pool_error(&refusal).map(scopepool::Error::kind);
        assert_eq!(kind, Some(scopepool::ErrorKind::Misuse), "{refusal}");
    };
    futures::future::join_all((0..10).flat_map(|_| tenants()).map(request)).await;
    assert_eq!(server.psql(COUNTS), "60|60");
}

#[tokio::test]
async fn statements_of_one_name_do_not_meet_behind_a_pooler() {
    let server = PostgresServer::start();
    server.psql("create table items (id bigint primary key)");
    let bouncer = PgBouncer::start(&server, 2);
    server.psql("insert into items values (1)");
    let [reader, writer] = [(); 2].map(|()| pool(Sqlx::from_url(&bouncer.url()).unwrap(), 1));
    for _ in 0..5 {
        let count = query_scalar::<_, i64>("select count(*) from items where id = $1").bind(1);
        assert_eq!(count.fetch_one(&reader).await.unwrap(), 1);
        sqlx::query("delete from items where id = $1").bind(2).execute(&writer).await.unwrap();
    }
}

#[tokio::test]
async fn behind_a_pooler_a_cached_statement_follows_another_clients_migration() {
    let server = PostgresServer::start();
    server.psql("create table prices (old text, cents int8)");
    let bouncer = PgBouncer::start(&server, 2);
    let pool = pool(Sqlx::from_url(&bouncer.url()).unwrap(), 1);
    let insert = || query("insert into prices (cents) values (7) returning *").fetch_one(&pool);
    assert_eq!(insert().await.unwrap().get::<i64, _>("cents"), 7);
    server.psql("alter table prices drop old, alter cents type float8");
    for _ in 0..2 {
        assert_eq!(insert().await.unwrap().get::<f64, _>("cents"), 7.0);
    }
    assert_eq!(server.psql("select count(*) from prices"), "3");
}

#[tokio::test]
async fn a_changed_composite_is_read_anew_in_the_transaction_that_has_changed_it() {
    let db = database();
    db.psql("create type price as (net int4, gross int4)");
    let pool = one(&db);
    let body = async {
        let read = || query_scalar("select (1, 2)::price");
        assert_eq!(
            (1_i32, 2_i32),
            read().fetch_one(&pool).await.map(|it: Before| (it.net, it.gross))?
        );
        query("alter type price alter attribute gross type int8").execute(&pool).await?;
        let mut savepoint = pool.begin().await?;
        let after: After = query_scalar("select (1, 2)::price").fetch_one(&mut *savepoint).await?;
        savepoint.commit().await.map(|()| (after.net, after.gross))
    };
    assert_eq!(pool.transaction_with().run_once(body).await.unwrap(), (1, 2));
}

#[derive(sqlx::Type)]
#[sqlx(type_name = "price")]
struct Before {
    net: i32,
    gross: i32,
}

#[derive(sqlx::Type)]
#[sqlx(type_name = "price")]
struct After {
    net: i32,
    gross: i64,
}

#[tokio::test]
async fn a_time_in_a_literal_is_read_anew_under_a_guard_and_after_it() {
    let db = database();
    let pool = one(&db);
    let now = || query_scalar::<_, bool>("select 'now'::timestamptz = now()");
    for _ in 0..2 {
        let mut transaction = pool.begin().await.unwrap();
        assert!(now().fetch_one(&mut *transaction).await.unwrap());
        transaction.commit().await.unwrap();
        assert!(pool.transaction(|| now().fetch_one(&pool)).await.unwrap());
    }
}

#[tokio::test]
async fn diesels_hook_gets_no_statement_that_a_tenant_has_cached() {
    let db = database();
    let literal = || diesel::select(of_diesel::Cached(r"'\101'::text", Text));
    let seen = std::sync::Arc::new(std::sync::Mutex::new(Vec::<String>::new()));
    let kept = seen.clone();
    let pool =
        crate::support::builder(Diesel::from_url(&db.url()).unwrap(), 1).on_connect(move |raw| {
            let kept = kept.clone();
            Box::pin(async move {
                let found = literal().get_result(&mut **raw).await?;
                kept.lock().unwrap().push(found);
                Ok(())
            })
        });
    let pool = pool.build().unwrap();
    for _ in 0..2 {
        let read = pool.run(async |raw| Ok(literal().get_result::<String>(&mut **raw).await?));
        let old_way = Session::new().set("standard_conforming_strings", "off");
        assert_eq!(pool.with_session(old_way, read).await.unwrap(), "A");
    }
    assert_eq!(seen.lock().unwrap()[..2], [r"\101"; 2]);
}
