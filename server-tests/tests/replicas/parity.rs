//! What works with no replica works with one, or fails loudly.

use crate::client::Client;
use crate::cluster::*;
use crate::{on_each, until};
use scopepool::{Error, ErrorKind, elastic, scope};
use server_tests::wait::eventually;

on_each!(
    state_never_goes_missing_on_another_server,
    an_advisory_lock_is_the_primarys,
    what_a_standby_cannot_read_is_read_on_the_primary,
    a_serializable_default_leaves_the_replicas_serving,
    raw_code_gets_no_advisory_lock_from_a_replica,
);

const TENANT: &str =
    "SELECT coalesce(nullif(current_setting('app.tenant', true), ''), '0')::bigint AS it";
const SET: &str = "SET app.tenant = 7";

/// Runs SQL on the primary, and waits until both standbys have it.
fn prepare(cluster: &Cluster, sql: &str) {
    cluster.primary.psql(&format!("SET ROLE app; {sql}; CREATE TABLE prepared ()"));
    for standby in &cluster.standbys {
        assert!(eventually(|| standby.psql("SELECT to_regclass('prepared')") == "prepared"));
    }
}

#[track_caller]
fn assert_names_the_fix(result: Result<i64, Error>, case: usize) {
    let error = result.expect_err(&format!("case {case}"));
    assert!(error.to_string().contains("release()"), "case {case}: {error}");
}

async fn state_never_goes_missing_on_another_server<D: Client>() {
    let cluster = Cluster::start();
    prepare(
        &cluster,
        "CREATE FUNCTION enter() RETURNS bigint LANGUAGE sql
             AS $$SELECT set_config('app.tenant', '7', false)::bigint$$",
    );
    let db = &serving(cluster.builder::<D>().max_replica_lag(None)).await;
    let enter = || D::batch(db, "SELECT enter()");
    let raw = || db.run(async |raw| D::run_sql(raw, SET).await);
    let read_only = || db.transaction_with().read_only();
    (0..2).for_each(|standby| cluster.pause_replay(standby));

    for case in 0..4 {
        let request = Box::pin(async {
            match case / 2 {
                0 => db.on_replica(enter()).await.unwrap(),
                _ => db.on_replica(read_only().run(enter)).await.unwrap(),
            }
            assert_eq!(D::it(db, TENANT).await.unwrap(), 7, "case {case}");
            D::batch(db, INSERT).await.unwrap();
            assert_eq!(read(db, TENANT).await, 7, "case {case}");
        });
        if case % 2 == 0 { scope(request).await } else { elastic(request).await }
    }

    for case in 0..4 {
        scope(async {
            match case {
                0 => db.on_replica(D::batch(db, SET)).await,
                1 => db.on_replica(raw()).await,
                2 => db.on_replica(read_only().run(|| D::batch(db, SET))).await,
                _ => db.on_replica(read_only().run(raw)).await,
            }
            .unwrap();
            assert_eq!(read(db, TENANT).await, 7, "case {case}");
            assert_names_the_fix(D::it(db, TENANT).await, case);
            assert_names_the_fix(db.transaction(|| D::it(db, TENANT)).await, case);
            assert!(db.release().unwrap());
            D::batch(db, INSERT).await.unwrap();
        })
        .await;
    }

    (0..2).for_each(|standby| cluster.resume_replay(standby));
    scope(async {
        let mut earlier = db.on_replica(db.conn()).await.unwrap();
        D::batch(db, SET).await.unwrap();
        assert_eq!(D::it_on(&mut earlier, TENANT).await.unwrap(), 7);
        assert_names_the_fix(earlier.lock().await.map(|_| 0), 0);
    })
    .await;
    scope(async {
        read_only().run(raw).await.unwrap();
        let (position, other) = (db.position().await.unwrap(), db.clone());
        let is_replayed = "SELECT pg_is_in_recovery()::int::bigint AS it";
        while tokio::spawn({
            let db = other.clone();
            async move { db.with_position(position, scope(read(&db, is_replayed))).await }
        })
        .await
        .unwrap()
            == 0
        {
            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
        }
        assert_eq!(read(db, TENANT).await, 7);
    })
    .await;
}

async fn an_advisory_lock_is_the_primarys<D: Client>() {
    let cluster = Cluster::start();
    prepare(
        &cluster,
        "CREATE FUNCTION try_it() RETURNS bool LANGUAGE sql AS 'SELECT pg_try_advisory_lock(77)';
         CREATE FUNCTION try_once() RETURNS bool STABLE LANGUAGE sql AS 'SELECT pg_try_advisory_xact_lock(77)';
         CREATE VIEW tried AS SELECT pg_try_advisory_xact_lock_shared(77)",
    );
    let (db, leader) = (&cluster.pool::<D>().await, builder::<D>(&url(cluster.primary.port())));
    let leader = leader.build().unwrap();
    let mut held = leader.conn().await.unwrap();
    D::it_on(&mut held, "SELECT 1::bigint AS it FROM pg_advisory_lock(77)").await.unwrap();
    let calls = [
        "pg_try_advisory_lock(77)",
        "pg_catalog.PG_TRY_ADVISORY_XACT_LOCK(77)",
        "\"pg_try_advisory_lock_shared\" (77)",
        "try_it()",
        "try_once()",
        "(TABLE tried)",
    ];
    for call in calls {
        let sql = &format!("SELECT {call}::int::bigint AS it");
        assert_eq!(scope(read(db, sql)).await, 0, "{call}");
        let in_transaction = db.transaction_with().read_only().run(|| D::it(db, sql));
        assert_eq!(scope(db.on_replica(in_transaction)).await.unwrap(), 0, "{call}");
        // With no scope to keep the primary's connection, the lock would end with the statement.
        until(async || cluster.is_standby(read(db, PORT).await)).await;
        let mut own = db.on_replica(db.conn()).await.unwrap();
        assert_eq!(D::it_on(&mut own, sql).await.unwrap_err().kind(), ErrorKind::Misuse, "{call}");
    }
}

async fn what_a_standby_cannot_read_is_read_on_the_primary<D: Client>() {
    let cluster = Cluster::start();
    prepare(
        &cluster,
        "CREATE UNLOGGED TABLE cache AS SELECT 7::bigint AS it; CREATE VIEW cached AS TABLE cache;
         CREATE UNLOGGED TABLE scratch (id bigint); INSERT INTO scratch VALUES (7)",
    );
    let db = &serving(cluster.builder::<D>().replica_fallback(false)).await;
    let with_fallback = &cluster.pool::<D>().await;
    let reads = [
        "SELECT it FROM cache",
        "TABLE cached",
        "SELECT (SELECT max(id) FROM scratch) AS it",
        "SELECT 7::bigint AS it WHERE pg_current_wal_lsn() IS NOT NULL",
    ];
    for sql in reads {
        assert_eq!(read(db, sql).await, 7, "{sql}");
        assert_eq!(scope(db.on_replica(D::all(db, sql))).await.unwrap(), [7], "{sql}");
        let db = with_fallback;
        let in_transaction = db.transaction_with().read_only().run(|| D::it(db, sql));
        assert_eq!(db.on_replica(in_transaction).await.unwrap(), 7, "{sql}");
    }
    assert!(cluster.is_standby(read(db, PORT).await));
}

async fn a_serializable_default_leaves_the_replicas_serving<D: Client>() {
    let cluster = Cluster::start();
    prepare(&cluster, "ALTER ROLE app SET default_transaction_isolation = serializable");
    let db = &cluster.builder::<D>().max_size(1).build().unwrap();
    db.ready().await.unwrap();
    let is_serializable =
        "SELECT (current_setting('transaction_isolation') = 'serializable')::int::bigint AS it";
    // Each owner but the first follows a reset.
    for _ in 0..4 {
        assert!(cluster.is_standby(read(db, PORT).await));
        let in_transaction = db.transaction_with().read_only().run(|| D::it(db, PORT));
        assert!(cluster.is_standby(db.on_replica(in_transaction).await.unwrap()));
    }
    let declared = scopepool::Session::new().set("default_transaction_isolation", "serializable");
    assert_eq!(db.with_session(declared, read(db, is_serializable)).await, 1);
    assert_eq!(D::it(db, is_serializable).await.unwrap(), 1);
}

async fn raw_code_gets_no_advisory_lock_from_a_replica<D: Client>() {
    let cluster = Cluster::start();
    let db = &cluster.pool::<D>().await;
    for call in ["pg_try_advisory_lock(77)", "pg_advisory_xact_lock(77)"] {
        let raw = db.run(async |raw| D::run_sql(raw, &format!("SELECT {call}")).await);
        assert_eq!(db.on_replica(raw).await.unwrap_err().kind(), ErrorKind::Misuse, "{call}");
    }
}
