use std::io::Write;
use std::sync::mpsc;

use diesel::connection::{CacheSize, InstrumentationEvent};
use diesel::dsl::sql;
use diesel::pg::Pg;
use diesel::prelude::*;
use diesel::query_builder::QueryId;
use diesel::result::{DatabaseErrorKind, Error};
use diesel::serialize::{self, IsNull, Output, ToSql};
use diesel::sql_types::{Array, BigInt, SqlType, Text};
use futures::{StreamExt, TryStreamExt, stream};
use scopepool::diesel::diesel_async::{
    AsyncConnection, RunQueryDsl, SaveChangesDsl, SimpleAsyncConnection,
};
use scopepool::diesel::{Diesel, Handle, pool_error};
use scopepool::{ErrorKind, Pool, scope};
use server_tests::postgres::{Database, PASSWORD, PostgresServer};

use crate::support::{pool, shop};

diesel::table! {
    items {
        id -> BigInt,
        name -> Text,
    }
}

#[derive(Debug, PartialEq, Queryable, Insertable, Identifiable, AsChangeset)]
struct Item {
    id: i64,
    name: String,
}

pub fn one(db: &Database) -> Pool<Diesel> {
    pool(Diesel::from_url(&db.url()).unwrap(), 1)
}

async fn text(handle: &mut Handle, expression: &str) -> String {
    diesel::select(sql::<Text>(expression)).get_result(handle).await.unwrap()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn every_kind_of_query_runs_under_spawn() {
    let db = shop();
    let pool = one(&db);
    let task = tokio::spawn(scope(async move {
        let mut conn = pool.conn().await?;
        let mut item = Item { id: 1, name: "o'clock".to_owned() };
        assert_eq!(diesel::insert_into(items::table).values(&item).execute(&mut conn).await?, 1);
        let named = items::table.filter(items::name.eq(item.name.as_str())).into_boxed();
        assert_eq!(named.first::<Item>(&mut conn).await?, item);
        item.name = "noon".to_owned();
        assert_eq!(item.save_changes::<Item>(&mut conn).await?, item);
        assert_eq!(items::table.load::<Item>(&mut pool.handle()).await?, [item]);
        assert_eq!(items::table.find(2).first::<Item>(&mut conn).await.optional()?, None);
        Ok::<_, Error>(())
    }));
    task.await.unwrap().unwrap();
}

#[derive(SqlType, QueryId)]
#[diesel(postgres_type(name = "mood"))]
struct MoodType;

#[derive(SqlType, QueryId)]
#[diesel(postgres_type(name = "size", schema = "public"))]
struct SizeType;

#[derive(Debug)]
struct Label(&'static str);

macro_rules! label_of {
    ($($type:ty),*) => {$(
        impl ToSql<$type, Pg> for Label {
            fn to_sql(&self, out: &mut Output<'_, '_, Pg>) -> serialize::Result {
                out.write_all(self.0.as_bytes())?;
                Ok(IsNull::No)
            }
        }
    )*};
}
label_of!(MoodType, SizeType);

#[derive(QueryableByName)]
struct Answer {
    #[diesel(sql_type = Text)]
    answer: String,
}

#[tokio::test]
async fn user_defined_types_and_their_arrays_are_bound() {
    let db = shop();
    db.psql("create type mood as enum ('sad', 'glad'); create type size as enum ('big')");
    let pool = one(&db);
    for _ in 0..2 {
        let query = diesel::sql_query("select concat($1, $2, $3, $4, pg_typeof($4)) as answer")
            .bind::<MoodType, _>(Label("sad"))
            .bind::<BigInt, _>(0)
            .bind::<Array<MoodType>, _>(vec![Label("glad"), Label("sad")])
            .bind::<Array<SizeType>, _>(vec![Label("big")]);
        let row: Answer = query.get_result(&mut pool.handle()).await.unwrap();
        assert_eq!(row.answer, "sad0{glad,sad}{big}size[]");
    }
}

#[tokio::test]
async fn errors_are_diesel_s_own_and_the_pool_s_keep_their_kind() {
    let db = shop();
    let pool = one(&db);
    let error = pool.handle().batch_execute("insert into items values (1), (1)").await.unwrap_err();
    let Error::DatabaseError(DatabaseErrorKind::UniqueViolation, details) = error else {
        panic!("{error:?}")
    };
    assert_eq!(details.constraint_name(), Some("items_pkey"));
    pool.close().await;
    let error = pool.handle().batch_execute("select 1").await.unwrap_err();
    assert_eq!(pool_error(&error).map(scopepool::Error::kind), Some(ErrorKind::Closed));
}

#[tokio::test]
async fn buffered_queries_do_not_block_the_loop_s_body() {
    let db = shop();
    db.psql("insert into items select generate_series(1, 20000)");
    let pool = &one(&db);
    scope(async {
        let load = async |n| items::table.limit(n).load::<Item>(&mut pool.handle()).await;
        let mut results = stream::iter([1, 20_000, 3, 20_000]).map(load).buffered(2);
        for n in [1, 20_000, 3, 20_000] {
            assert_eq!(results.try_next().await.unwrap().unwrap().len(), n);
            assert_eq!(text(&mut pool.handle(), "'body'").await, "body");
        }
    })
    .await;
}

#[tokio::test]
async fn every_owner_has_diesel_s_time_zone() {
    let db = shop();
    db.psql(&format!("alter database {} set timezone = 'Asia/Tokyo'", db.name()));
    let mut handle = one(&db).handle();
    for _ in 0..2 {
        assert_eq!(text(&mut handle, "current_setting('timezone')").await, "UTC");
    }
}

#[tokio::test]
async fn a_stale_or_deallocated_statement_does_not_outlast_its_owner() {
    let db = shop();
    let mut handle = one(&db).handle();
    let names = items::table.select(items::name);
    names.load::<String>(&mut handle).await.unwrap();
    db.psql("alter table items alter name type varchar(9)");
    assert!(names.load::<String>(&mut handle).await.is_ok());
    names.load::<String>(&mut handle).await.unwrap();
    handle.batch_execute("deallocate all").await.unwrap();
    names.load::<String>(&mut handle).await.unwrap();
}

#[tokio::test]
async fn a_handle_honours_its_instrumentation_and_cache_size() {
    let db = shop();
    let mut handle = one(&db).handle();
    let cached = "(select count(*)::text from pg_prepared_statements where statement like 'SELECT \"items%')";
    for (size, count) in [(CacheSize::Disabled, "0"), (CacheSize::Unbounded, "1")] {
        handle.set_prepared_statement_cache_size(size);
        items::table.load::<Item>(&mut handle).await.unwrap();
        assert_eq!(text(&mut handle, cached).await, count);
    }
    let (sender, finished) = mpsc::channel();
    handle.set_instrumentation(move |event: InstrumentationEvent<'_>| {
        if let InstrumentationEvent::FinishQuery { query, error, .. } = event {
            sender.send((query.to_string(), error.is_some())).unwrap();
        }
    });
    handle.batch_execute("nonsense").await.unwrap_err();
    assert_eq!(finished.try_recv().unwrap(), ("nonsense".to_owned(), true));
}

#[tokio::test]
async fn a_bad_login_is_rejected_and_the_password_never_shows() {
    let error = Diesel::from_url("postgres://u:hunter2@h:port/d").unwrap_err();
    assert!(error.kind() == ErrorKind::Config && !format!("{error:?}").contains("hunter2"));
    let server = PostgresServer::start();
    let driver = Diesel::from_url(&server.url().replace(PASSWORD, "hunter2")).unwrap();
    assert!(!format!("{driver:?}").contains("hunter2"));
    let error = pool(driver.clone(), 1).ready().await.unwrap_err();
    assert_eq!((error.kind(), error.sqlstate()), (ErrorKind::Rejected, Some("28P01")));
    assert_eq!(text(&mut Handle::establish(&server.url()).await.unwrap(), "'in'").await, "in");
    let login = || async { Ok(scopepool::diesel::Credentials::password(PASSWORD)) };
    pool(driver.credentials(login), 1).ready().await.unwrap();
}
