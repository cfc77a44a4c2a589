//! Spans for statements and transactions, and the slow-statement event.

use crate::events::Events;
use crate::support::{builder, drop_at, raise, shop, until_sleepers_are};
use diesel::sql_types::Text;
use futures::StreamExt;
use scopepool::diesel::Diesel;
use scopepool::mysql::MySql;
use scopepool::postgres::Postgres;
use scopepool::redis::{Redis, redis};
use scopepool::sqlite::Sqlite;
use scopepool::sqlx::Sqlx;
use scopepool::{Driver, Error, Pool};
use server_tests::mysql::MySqlServer;
use server_tests::redis::RedisServer;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;
use tracing::{Instrument, info_span};

fn traced<D: Driver>(driver: D) -> Pool<D> {
    builder(driver, 1).name("orders").trace_statements(true).build().unwrap()
}

/// The line of each span of ours that has closed, and of each of our events.
fn lines(events: &Events) -> Vec<String> {
    let text = events.text();
    let ours = text.lines().filter(|line| line.contains("scopepool::statement"));
    Vec::from_iter(ours.map(str::to_owned))
}

#[track_caller]
fn assert_has(line: &str, parts: &[&str]) {
    for part in parts {
        assert!(line.contains(part), "{part:?} is not in {line}");
    }
    assert!(!line.contains("hunter2") && !line.contains("4242"), "a value is in {line}");
}

#[tokio::test]
async fn each_postgres_driver_has_a_span_with_the_attributes_and_no_value() {
    let (db, (events, _guard)) = (shop(), Events::capture_spans());
    let sql = "select $1::text, 'hunter2' /* hunter2 */, $$hunter2$$ from items where id = 4242";
    let postgres = traced(Postgres::from_url(&db.url()).unwrap());
    let (sqlx, diesel) =
        (traced(Sqlx::from_url(&db.url()).unwrap()), traced(Diesel::from_url(&db.url()).unwrap()));
    postgres.query(sql, &[&"hunter2"]).instrument(info_span!("request")).await.unwrap();
    sqlx::query(sql)
        .bind("hunter2")
        .fetch_all(&sqlx)
        .instrument(info_span!("request"))
        .await
        .unwrap();
    let (query, mut handle) = (diesel::sql_query(sql).bind::<Text, _>("hunter2"), diesel.handle());
    diesel_async::RunQueryDsl::execute(query, &mut handle)
        .instrument(info_span!("request"))
        .await
        .unwrap();

    let port = db.psql("show port");
    let lines = lines(&events);
    assert_eq!(lines.len(), 3, "{lines:#?}");
    for line in &lines {
        let expected = [
            "request:statement{",
            &format!(r#"otel.name="SELECT {}" otel.kind="client""#, db.name()),
            &format!(r#"db.system.name="postgresql" db.namespace="{}""#, db.name()),
            r#"db.operation.name="SELECT" db.client.connection.pool.name="orders""#,
            &format!(r#"server.address="127.0.0.1" server.port={port}"#),
            r#"db.query.text="select $1::text, ? , ? from items where id = ?""#,
        ];
        assert_has(line, &expected);
        assert!(!line.contains("error.type"), "{line}");
    }
}

#[tokio::test]
async fn so_have_mysql_sqlite_and_redis() {
    let (mysql, cache) = (MySqlServer::start(), RedisServer::start());
    let (events, _guard) = Events::capture_spans();
    let sql = "select ?, \"hunter2\", 4242";
    traced(MySql::from_url(&mysql.url()).unwrap()).query(sql, ("hunter2",)).await.unwrap();
    traced(Sqlite::memory()).query("select ?1, 'hunter2'", &[&"hunter2"]).await.unwrap();
    let cache = traced(Redis::from_url(&cache.url()).unwrap());
    redis::pipe()
        .set("hunter2", 4242)
        .get("hunter2")
        .exec_async(&mut cache.conn().await.unwrap())
        .await
        .unwrap();

    let lines = lines(&events);
    let port = format!("server.port={}", mysql.port());
    assert_has(&lines[0], &[r#"system.name="mysql""#, r#"text="select ?, ?, ?""#, &port]);
    assert_has(&lines[1], &[r#"system.name="sqlite""#, r#"text="select ?1, ?""#]);
    assert_has(&lines[2], &[r#"system.name="redis" db.namespace="0""#, r#"text="SET; GET""#]);
}

#[tokio::test]
async fn each_system_has_its_own_status_codes_and_names() {
    let (mysql, cache) = (MySqlServer::start(), RedisServer::start());
    let (events, _guard) = Events::capture_spans();
    traced(MySql::from_url(&mysql.url()).unwrap())
        .query("select * from absent", ())
        .await
        .unwrap_err();
    let twice = "create table t (n unique); insert into t values (1), (1)";
    traced(Sqlite::memory()).batch_execute(twice).await.unwrap_err();
    let cache = traced(Redis::from_url(&cache.url()).unwrap());
    let mut conn = cache.conn().await.unwrap();
    redis::pipe().set("a", 1).get("a").exec_async(&mut conn).await.unwrap();
    redis::pipe().atomic().get("a").exec_async(&mut conn).await.unwrap();
    redis::cmd("LLEN").arg("a").exec_async(&mut conn).await.unwrap_err();

    let lines = lines(&events);
    assert_has(&lines[0], &[r#"status_code="1146""#, r#"error.type="1146""#]);
    assert_has(&lines[1], &[r#"status_code="2067""#]);
    assert_has(&lines[2], &[r#"otel.name="PIPELINE" "#]);
    assert_has(&lines[3], &[r#"otel.name="MULTI" "#]);
    assert_has(&lines[4], &[r#"otel.name="LLEN" "#, r#"status_code="WRONGTYPE""#]);
}

#[tokio::test]
async fn a_failure_has_its_code_and_not_its_words() {
    let (db, (events, _guard)) = (shop(), Events::capture_spans());
    let pool = traced(Postgres::from_url(&db.url()).unwrap());
    let error = pool.query("select $1::text::int", &[&"hunter2"]).await.unwrap_err();
    assert!(error.to_string().contains("hunter2"));
    drop_at(until_sleepers_are(1, &db), pool.batch_execute("select pg_sleep(300)")).await;
    let late = "select 1 / (50000 - n) from generate_series(1, 50000) n";
    pool.query_stream(late, &[]).await.unwrap().count().await;
    pool.close().await;
    pool.run(async |_| Ok(())).await.unwrap_err();

    let lines = lines(&events);
    let failed = r#"otel.status_code="ERROR""#;
    assert_has(&lines[0], &[failed, r#"db.response.status_code="22P02""#, r#"error.type="22P02""#]);
    assert_has(&lines[1], &[failed, r#"error.type="Cancelled""#]);
    assert_has(&lines[2], &[failed, r#"error.type="22012""#]);
    assert_has(&lines[3], &[failed, r#"error.type="Closed""#]);
}

#[tokio::test]
async fn each_attempt_is_a_span_around_its_statements() {
    let (db, (events, _guard)) = (shop(), Events::capture_spans());
    let (pool, attempts) = (traced(Postgres::from_url(&db.url()).unwrap()), AtomicU32::new(0));
    let body = || async {
        if attempts.fetch_add(1, Relaxed) == 0 {
            pool.batch_execute(&raise("40001")).await?;
        }
        pool.transaction(|| async { Ok::<_, Error>(()) }).await
    };
    pool.transaction(body).await.unwrap();
    drop(pool.transaction_with().begin().await.unwrap());

    let lines = lines(&events);
    assert_eq!(lines.len(), 5, "{lines:#?}");
    assert_has(&lines[0], &["attempt=1}:statement{", r#"text="do ?""#]);
    assert_has(&lines[1], &[r#""TRANSACTION""#, r#"outcome="rolled back""#, r#"type="40001""#]);
    assert_has(&lines[2], &["attempt=2}:transaction{", r#""SAVEPOINT""#, r#"outcome="committed""#]);
    assert_has(&lines[3], &[r#"attempt=2 outcome="committed""#]);
    assert_has(&lines[4], &[r#"attempt=1 outcome="rolled back""#]);
}

#[tokio::test]
async fn only_a_slow_statement_is_logged_and_nothing_by_default() {
    let (db, (events, _guard)) = (shop(), Events::capture_spans());
    let plain = || builder(Postgres::from_url(&db.url()).unwrap(), 1);
    let quiet = plain().build().unwrap();
    quiet.transaction(|| quiet.batch_execute("select 1")).await.unwrap();
    let patient = plain().report_statement_after(Duration::from_secs(600)).build().unwrap();
    patient.batch_execute("select 1").await.unwrap();
    assert_eq!(lines(&events), [""; 0]);

    let pool = plain().report_statement_after(Duration::from_millis(20)).build().unwrap();
    let (slow, line) = (pool.batch_execute("select pg_sleep(0.03), 'hunter2'"), line!());
    slow.await.unwrap();
    let (lines, words) = (lines(&events), format!("slow statement: {}:{line} took", file!()));
    assert_eq!(lines.len(), 1, "{lines:#?}");
    assert_has(&lines[0], &["WARN", &words, r#"db.query.text="select pg_sleep(?.?), ?""#]);
}
