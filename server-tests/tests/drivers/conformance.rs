use scopepool::conformance::{Findings, check, check_transactions};
use scopepool::diesel::Diesel;
use scopepool::driver::Transactional;
use scopepool::mysql::MySql;
use scopepool::postgres::Postgres;
use scopepool::redis::Redis;
use scopepool::sqlx::Sqlx;
use server_tests::mysql::MySqlServer;
use server_tests::redis::RedisServer;

use crate::redis_probes::{Forgetful, RedisProbes};
use crate::sql_probes::{Speaks, SqlProbes};
use crate::sqlite_probes::SqliteProbes;
use crate::support::shop;

#[track_caller]
fn assert_passed_all(findings: Findings) {
    findings.assert_passed();
    assert!(findings.skipped().is_empty(), "{findings}");
}

async fn assert_conforms(driver: impl Speaks + Transactional) {
    let probes = SqlProbes(driver);
    assert_passed_all(check(&probes).await);
    assert_passed_all(check_transactions(&probes).await);
}

#[tokio::test]
async fn postgres_conforms() {
    let db = shop();
    assert_conforms(Postgres::from_url(&db.url()).unwrap()).await;
}

#[tokio::test]
async fn sqlx_conforms() {
    let db = shop();
    assert_conforms(Sqlx::from_url(&db.url()).unwrap()).await;
}

#[tokio::test]
async fn diesel_conforms() {
    let db = shop();
    assert_conforms(Diesel::from_url(&db.url()).unwrap()).await;
}

#[tokio::test]
async fn mysql_conforms() {
    let server = MySqlServer::start();
    server.sql("create table items (id bigint primary key)");
    assert_conforms(MySql::from_url(&server.url()).unwrap()).await;
}

#[tokio::test]
async fn sqlite_conforms_and_has_no_server_to_kill_it() {
    let dir = tempfile::tempdir().unwrap();
    let probes = SqliteProbes::new(dir.path().join("shop.db"));
    let findings = check(&probes).await;
    findings.assert_passed();
    assert_eq!(
        findings.skipped(),
        ["a_killed_connection_is_replaced", "a_lost_session_is_not_silent"]
    );
    assert_passed_all(check_transactions(&probes).await);
}

#[tokio::test]
async fn redis_conforms() {
    let server = RedisServer::start();
    for query in ["", "/2?protocol=resp3"] {
        let driver = Redis::from_url(&(server.url() + query)).unwrap();
        assert_passed_all(check(&RedisProbes(driver)).await);
    }
}

#[tokio::test]
async fn a_driver_that_neither_resets_nor_sees_a_loss_fails_for_just_that() {
    let server = RedisServer::start();
    let findings = check(&RedisProbes(Forgetful(Redis::from_url(&server.url()).unwrap()))).await;
    assert_eq!(
        findings.failed(),
        ["the_next_owner_gets_a_clean_session", "a_killed_connection_is_replaced"],
        "{findings}"
    );
    assert!(findings.to_string().contains("the next owner saw the last one's state"));
    let asserted = std::panic::AssertUnwindSafe(|| findings.assert_passed());
    assert!(std::panic::catch_unwind(asserted).is_err());
}
