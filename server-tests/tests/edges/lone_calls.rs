//! Outside a scope each call has a connection of its own, so none may depend on another's state.

use crate::client::Client;
use crate::{on_each, pool};
use scopepool::{ErrorKind, scope};
use server_tests::postgres::database;

on_each!(a_call_that_needs_another_is_refused, a_call_that_is_whole_runs);

const THINGS: &str = "CREATE TABLE things (id serial, n int)";

async fn a_call_that_needs_another_is_refused<D: Client>() {
    let database = database();
    database.psql(THINGS);
    let pool = pool::<D>(&database.url());
    for sql in [
        "SET ROLE pg_monitor",
        "/* a */ set session \"app.tenant\" to 'a';",
        "SET LOCAL app.tenant = 'a'",
        "RESET ROLE",
        "SELECT set_config('app.tenant', 'a', false)",
        "SELECT set_config('app.tenant', 'a', true)",
        "SELECT set_config('app.tenant', n::text, false) FROM things",
        "WITH a AS (SELECT set_config('app.tenant', 'a', false)) SELECT 1 FROM a",
        "UPDATE pg_settings SET setting = '77MB' WHERE name = 'work_mem'",
        "INSERT INTO things (n) VALUES (1); SET ROLE pg_monitor",
        "SET work_mem = 777; INSERT INTO things (n) VALUES (1); SET ROLE pg_monitor",
        "BEGIN",
        "START TRANSACTION; INSERT INTO things (n) VALUES (1)",
        "BEGIN; INSERT INTO things (n) VALUES (1); COMMIT AND CHAIN",
        "BEGIN; SET ROLE pg_monitor; COMMIT",
        "ROLLBACK",
        "COMMIT",
        "CREATE TEMP TABLE things (n int)",
        "CREATE TABLE pg_temp.things (n int)",
        "SELECT 1 INTO TEMP things",
        "SELECT pg_advisory_lock(1)",
        "SELECT pg_catalog.pg_try_advisory_lock(id) FROM things",
        "SELECT pg_advisory_unlock(1)",
        "PREPARE mine AS SELECT 1",
        "DECLARE mine CURSOR WITH HOLD FOR SELECT 1",
        "LISTEN news",
        "SELECT setseed(0.5)",
        "SELECT lastval()",
        "BEGIN; INSERT INTO things (n) VALUES (lastval()); COMMIT",
    ] {
        let refusal = D::batch(&pool, sql).await.expect_err(sql);
        assert_eq!(refusal.kind, Some(ErrorKind::Misuse), "{sql}: {refusal:?}");
        assert!(refusal.words.contains("scope()"), "{sql}: {refusal:?}");
    }
    let prepared = D::it(&pool, "SELECT set_config('app.tenant', 'a', false) AS it").await;
    assert_eq!(prepared.unwrap_err().kind, Some(ErrorKind::Misuse));
    scope(async {
        for sql in ["BEGIN", "INSERT INTO things (n) VALUES (1)", "ROLLBACK"] {
            D::batch(&pool, sql).await.unwrap();
        }
    })
    .await;
    assert_eq!(database.psql("SELECT count(*) FROM things"), "0");
}

async fn a_call_that_is_whole_runs<D: Client>() {
    let database = database();
    database.psql(THINGS);
    let pool = pool::<D>(&database.url());
    for sql in [
        "BEGIN; SET LOCAL work_mem = 777; INSERT INTO things (n) VALUES (1); COMMIT",
        "BEGIN; INSERT INTO things (n) VALUES (0); ROLLBACK",
        "SET app.n = 2; INSERT INTO things (n) VALUES (current_setting('app.n')::int)",
        "SET ROLE pg_monitor; SELECT 1; RESET ROLE",
        "SET search_path = pg_catalog; SELECT 1; SET search_path TO public",
        "CREATE TEMP TABLE a AS SELECT 3 AS n; INSERT INTO things (n) TABLE a",
        "SELECT pg_advisory_lock(1); INSERT INTO things (n) VALUES (4); SELECT pg_advisory_unlock(1)",
        "INSERT INTO things (n) VALUES (5); SELECT lastval()",
        "SELECT set_config('app.n', '1', false), current_setting('app.n')",
        "WITH a AS (SELECT set_config('app.n', '1', true)) SELECT * FROM a, things",
        "SELECT setseed(0.5), random()",
        "SELECT pg_advisory_xact_lock(1)",
        "CREATE FUNCTION take() RETURNS void BEGIN ATOMIC SELECT pg_advisory_lock(1); END",
        "GRANT EXECUTE ON FUNCTION pg_advisory_lock(bigint) TO pg_monitor",
        "ALTER FUNCTION take() SET search_path = pg_temp",
        "NOTIFY news",
    ] {
        D::batch(&pool, sql).await.expect(sql);
    }
    assert_eq!(database.psql("SELECT string_agg(n::text, '' ORDER BY n) FROM things"), "12345");
}
