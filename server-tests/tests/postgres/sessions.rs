//! Each owner gets a clean session.

use crate::{ADVISORY_LOCKS, backend, builder, fresh, text, until};
use scopepool::{Reset, scope};
use server_tests::postgres::{PostgresServer, database};

const FINGERPRINT: &str = "concat_ws(' ', current_user, session_user, current_setting('statement_timeout'), \
    current_setting('search_path'), to_regclass('scratch'), (SELECT count(*) FROM pg_listening_channels()), \
    (SELECT count(*) FROM pg_cursors WHERE name <> ''), (SELECT count(*) FROM pg_prepared_statements WHERE from_sql), \
    (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()), \
    current_setting('transaction_isolation'), pg_backend_pid())";

#[tokio::test]
async fn nothing_that_an_owner_did_reaches_the_next() {
    let (pool, database) = fresh();
    let clean = text(&pool, FINGERPRINT).await;
    let changes = [
        "SET statement_timeout = '77s'",
        "SET ROLE pg_monitor",
        "SET SESSION AUTHORIZATION pg_monitor",
        "SET search_path = elsewhere",
        "CREATE TEMP TABLE scratch (id int)",
        "SELECT pg_advisory_lock(1)",
        "LISTEN news",
        "DECLARE held CURSOR WITH HOLD FOR SELECT 1",
        "PREPARE \"odd \"\" name\" AS SELECT 1",
        "BEGIN ISOLATION LEVEL SERIALIZABLE",
        // These read as plain, and so get the short reset that travels with the statement.
        "SELECT hidden('SET search_path = elsewhere')",
        "SELECT hidden('SET ROLE pg_monitor')",
        "SELECT hidden('CREATE TEMP TABLE scratch (id int)')",
        "SELECT hidden('SELECT pg_advisory_lock(1)')",
        "SELECT hidden('LISTEN news')",
        "SELECT hidden('DECLARE held CURSOR WITH HOLD FOR SELECT 1')",
    ];
    database.psql("CREATE FUNCTION hidden(sql text) RETURNS void LANGUAGE plpgsql AS $$ BEGIN EXECUTE sql; END $$");
    for change in changes {
        scope(async {
            pool.batch_execute(change).await.unwrap();
            assert_ne!(text(&pool, FINGERPRINT).await, clean, "{change} shows no trace");
        })
        .await;
        assert_eq!(text(&pool, FINGERPRINT).await, clean, "after {change}");
        scope(pool.execute(change, &[])).await.unwrap();
        assert_eq!(text(&pool, FINGERPRINT).await, clean, "after {change} as the last statement");
        pool.conn().await.unwrap().lock().await.unwrap().batch_execute(change).await.unwrap();
        assert_eq!(text(&pool, FINGERPRINT).await, clean, "after {change} under a lock");
    }
}

#[tokio::test]
async fn a_lock_is_freed_without_waiting_for_the_next_owner() {
    let (pool, database) = fresh();
    scope(async {
        pool.execute("SELECT pg_advisory_lock(1)", &[]).await.unwrap();
        until(&database, &format!("{ADVISORY_LOCKS} = 1")).await;
    })
    .await;
    until(&database, &format!("{ADVISORY_LOCKS} = 0")).await;
}

#[tokio::test]
async fn an_aborted_owners_raw_transaction_is_rolled_back() {
    let (pool, database) = fresh();
    database.psql("CREATE TABLE items (id int)");
    for sql in
        ["BEGIN; INSERT INTO items VALUES (1)", "BEGIN; INSERT INTO items VALUES (1); SELECT 1/0"]
    {
        let (owner, (written, is_written)) = (pool.clone(), tokio::sync::oneshot::channel());
        let task = tokio::spawn(scope(async move {
            drop(owner.batch_execute(sql).await);
            written.send(()).unwrap();
            std::future::pending::<()>().await;
        }));
        is_written.await.unwrap();
        task.abort();
        pool.execute("INSERT INTO items VALUES (2)", &[]).await.unwrap();
    }
    assert_eq!(database.psql("SELECT string_agg(id::text, ' ') FROM items"), "2 2");
}

#[tokio::test]
async fn cached_statements_and_new_types_work_after_a_reset() {
    let (pool, database) = fresh();
    let prepared_at = "SELECT prepare_time::text FROM pg_prepared_statements WHERE statement LIKE 'SELECT prepare_time%'";
    let first: String = pool.query_one(prepared_at, &[]).await.unwrap().get(0);
    for (name, wipe) in
        [("a", "SET ROLE NONE"), ("b", "DISCARD ALL"), ("c", "DEALLOCATE ALL"), ("d", "SELECT 1")]
    {
        database.psql(&format!("CREATE TYPE {name} AS ENUM ('x')"));
        assert_eq!(
            pool.query_one(&format!("SELECT 'x'::{name}"), &[]).await.unwrap().columns()[0]
                .type_()
                .name(),
            name
        );
        let again: String = pool.query_one(prepared_at, &[]).await.unwrap().get(0);
        assert_eq!(again == first, ["a", "b"].contains(&name), "only a wipe costs the cache");
        scope(pool.batch_execute(wipe)).await.unwrap();
    }
}

#[tokio::test]
async fn on_connect_holds_for_the_first_owner_and_the_hundredth() {
    let database = database();
    let url = format!("{}?options=-c%20role%3Dpg_monitor", database.url());
    let pool = builder(&url)
        .on_connect(|raw| Box::pin(async { Ok(raw.batch_execute("SET search_path = app").await?) }))
        .build()
        .unwrap();
    let pid = backend(&pool).await;
    for _ in 0..100 {
        scope(async {
            assert_eq!(
                text(&pool, "current_setting('search_path') || ' ' || current_user").await,
                "app pg_monitor"
            );
            pool.batch_execute("SET search_path = other; SET ROLE NONE").await.unwrap();
        })
        .await;
    }
    assert_eq!(backend(&pool).await, pid);
}

#[tokio::test]
async fn each_policy_does_what_it_says() {
    let database = database();
    database.psql("CREATE FUNCTION hidden() RETURNS text LANGUAGE sql AS $$ SELECT set_config('work_mem', '77kB', false) $$");
    database.psql("CREATE VIEW indirect AS SELECT hidden()");
    let new = || builder(&database.url());
    for (builder, keeps_set, keeps_called) in [
        (new(), false, false),
        (new().reset(Reset::UnlessPlain), false, false),
        (new().reset(Reset::Never), true, true),
        (new().reset_sql("RESET lock_timeout"), false, true),
    ] {
        let pool = builder.build().unwrap();
        pool.transaction(|| pool.batch_execute("SET lock_timeout = '77s'")).await.unwrap();
        assert_eq!(text(&pool, "current_setting('lock_timeout')").await == "77s", keeps_set);
        pool.execute("SELECT hidden()", &[]).await.unwrap();
        assert_eq!(text(&pool, "current_setting('work_mem')").await == "77kB", keeps_called);
        pool.execute("SELECT * FROM indirect", &[]).await.unwrap();
        assert_eq!(text(&pool, "current_setting('work_mem')").await == "77kB", keeps_called);
    }
}

#[tokio::test]
async fn a_connection_whose_reset_failed_is_never_lent() {
    let database = database();
    let pool = builder(&database.url()).reset_sql("SELECT 1/0").build().unwrap();
    assert_ne!(backend(&pool).await, backend(&pool).await);
}

#[tokio::test]
async fn resets_write_nothing_to_the_log_and_skip_an_unused_connection() {
    let server = PostgresServer::start();
    let pool = builder(&server.url()).build().unwrap();
    pool.ready().await.unwrap();
    let log = server.log();
    drop(pool.conn().await.unwrap());
    assert_eq!(pool.status().idle, 1, "it went straight back");

    pool.execute("SELECT 1", &[]).await.unwrap();
    scope(pool.batch_execute("SET work_mem = '77kB'")).await.unwrap();
    pool.transaction(|| async { pool.conn().await?.lock().await.map(drop) }).await.unwrap();
    pool.transaction(|| pool.query_one("SELECT 1 WHERE false", &[])).await.unwrap_err();
    pool.execute("SELECT 1", &[]).await.unwrap();
    pool.close().await;
    assert_eq!(server.log(), log);
}
