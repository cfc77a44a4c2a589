//! Declared sessions, under real row-level security.

use crate::client::{Client, Told};
use crate::on_each;
use scopepool::{Builder, Error, ErrorKind, Pool, Reset, Session, elastic, isolated, scope};
use server_tests::postgres::{Database, database};
use std::sync::atomic::{AtomicUsize, Ordering};

on_each!(
    every_use_inside_has_it_and_the_next_owner_does_not,
    it_changes_within_a_transaction_and_survives_its_rollbacks,
    a_reconnect_and_a_retry_have_it,
    a_setting_goes_back_to_what_it_replaced,
    a_setting_that_fails_is_named_and_nothing_runs,
    a_failure_stays_inside_its_savepoint,
    names_and_values_are_data,
    it_shapes_the_transaction_and_its_deferred_triggers,
    the_ledger_is_not_in_it,
    a_failed_raw_transaction_can_be_rolled_back_in_it,
    a_reset_of_the_users_own_does_not_bring_it_back,
    a_local_value_that_it_replaced_stays_local,
    only_the_session_around_a_transaction_shapes_it,
    a_setting_that_fails_before_commit_rolls_back,
    a_batch_may_not_go_on_after_rolling_it_back,
);

/// A role that every server has, and that row-level security applies to.
pub const TENANT_ROLE: &str = "pg_monitor";
pub const NOTES: &str = "SELECT coalesce(string_agg(body, ',' ORDER BY body), '') AS it FROM notes";
pub const WHO: &str =
    "SELECT current_user || '/' || coalesce(current_setting('app.tenant', true), '') AS it";
pub const SCHEMA: &str = "
    CREATE TABLE notes (tenant text DEFAULT current_setting('app.tenant'), body text);
    INSERT INTO notes VALUES ('a', 'a1'), ('b', 'b1');
    ALTER TABLE notes ENABLE ROW LEVEL SECURITY;
    CREATE POLICY own ON notes USING (tenant = current_setting('app.tenant', true));
    GRANT ALL ON notes TO pg_monitor";

/// These pools allow a use outside any session, which shows what a session has left behind.
pub fn builder<D: Client>(url: &str) -> Builder<D> {
    crate::builder(url).require_session(false)
}

pub fn pool<D: Client>(url: &str) -> Pool<D> {
    builder(url).build().unwrap()
}

pub fn with_notes() -> Database {
    let database = database();
    database.psql(SCHEMA);
    database
}

pub fn tenant(name: &str) -> Session {
    Session::new().set("app.tenant", name).role(TENANT_ROLE)
}

pub async fn notes_of<D: Client>(pool: &Pool<D>, name: &str) -> Result<String, Told> {
    pool.with_session(tenant(name), D::it(pool, NOTES)).await
}

async fn who<D: Client>(pool: &Pool<D>) -> String {
    D::it(pool, WHO).await.unwrap()
}

async fn every_use_inside_has_it_and_the_next_owner_does_not<D: Client>() {
    const COUNT: &str = "SELECT count(*) FROM notes";
    let database = with_notes();
    for reset in [Reset::Always, Reset::UnlessPlain, Reset::Never] {
        let pool = builder::<D>(&database.url()).reset(reset).build().unwrap();
        let uses = async || {
            let mut counts = vec![pool.run(async |raw| D::query_integer(raw, COUNT).await).await?];
            let conn = pool.conn().await?;
            counts.push(D::query_integer(&mut *conn.lock().await?, COUNT).await.unwrap());
            drop(conn);
            pool.release()?;
            let notes = [
                isolated(D::it(&pool, NOTES)).await?,
                elastic(D::it(&pool, NOTES)).await?,
                pool.transaction(|| D::it(&pool, NOTES)).await?,
                D::it(&pool, NOTES).await?,
            ];
            Ok::<_, Told>((counts, notes))
        };
        let both = async || {
            let (counts, notes) = pool.with_session(tenant("a"), uses()).await.unwrap();
            assert_eq!((counts, notes), (vec![Some(1); 2], ["a1"; 4].map(Into::into)), "{reset:?}");
            assert_eq!(who(&pool).await, "postgres/", "{reset:?}");
            assert_eq!(notes_of(&pool, "b").await.unwrap(), "b1", "{reset:?}");
            assert_eq!(uses().await.unwrap().0, [Some(2); 2], "{reset:?}");
        };
        both().await;
        scope(both()).await;
    }
}

async fn it_changes_within_a_transaction_and_survives_its_rollbacks<D: Client>() {
    let database = with_notes();
    let pool = pool::<D>(&database.url());
    let fails = || D::batch(&pool, "SELECT 1 / 0");
    let body = async |ends_well: bool| {
        assert_eq!(notes_of(&pool, "b").await?, "b1");
        assert_eq!(who(&pool).await, "pg_monitor/a");
        let in_b = async {
            pool.transaction(fails).await.unwrap_err();
            who(&pool).await
        };
        assert_eq!(pool.with_session(tenant("b"), in_b).await, "pg_monitor/b");
        let savepoint = || async { notes_of(&pool, "a").await.map(|_| fails())?.await };
        pool.transaction(savepoint).await.unwrap_err();
        assert_eq!(who(&pool).await, "pg_monitor/a");
        notes_of(&pool, "b").await?;
        if ends_well { Ok(()) } else { pool.with_session(tenant("b"), fails()).await }
    };
    scope(async {
        for ends_well in [true, false] {
            let outcome =
                pool.with_session(tenant("a"), pool.transaction(|| body(ends_well))).await;
            assert_eq!(outcome.is_ok(), ends_well);
            assert_eq!(notes_of(&pool, "b").await.unwrap(), "b1");
            assert_eq!(who(&pool).await, "postgres/");
        }
        // The rollback brings the tenant back, after the transaction had got rid of it.
        pool.with_session(tenant("a"), D::batch(&pool, "SELECT 1")).await.unwrap();
        let leaves = || async {
            D::batch(&pool, "SELECT 1").await?;
            notes_of(&pool, "a").await?;
            assert_eq!(who(&pool).await, "postgres/");
            fails().await
        };
        pool.transaction(leaves).await.unwrap_err();
        assert_eq!(who(&pool).await, "postgres/");
        pool.with_session(tenant("a"), fails()).await.unwrap_err();
        assert_eq!(notes_of(&pool, "a").await.unwrap(), "a1");
    })
    .await;
}

pub fn kill_backends(database: &Database) {
    database.psql(
        "SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity \
         WHERE datname = current_database() AND pid <> pg_backend_pid()",
    );
}

async fn a_reconnect_and_a_retry_have_it<D: Client>() {
    let (database, runs) = (with_notes(), AtomicUsize::new(0));
    let pool = pool::<D>(&database.url());
    let request = async {
        D::it(&pool, NOTES).await.unwrap();
        kill_backends(&database);
        D::it(&pool, NOTES).await.unwrap_err();
        assert_eq!(D::it(&pool, NOTES).await.unwrap(), "a1");
        let body = || async {
            D::it(&pool, NOTES).await?;
            if runs.fetch_add(1, Ordering::Relaxed) == 0 {
                kill_backends(&database);
            }
            D::it(&pool, NOTES).await
        };
        pool.transaction(body).await.unwrap()
    };
    assert_eq!(scope(pool.with_session(tenant("a"), request)).await, "a1");
    assert_eq!(runs.into_inner(), 2);
}

async fn a_setting_goes_back_to_what_it_replaced<D: Client>() {
    let database = with_notes();
    let set_up = "SET ROLE pg_read_all_stats; SET app.tenant = 'hook'";
    for reset in [Reset::Always, Reset::Never] {
        let pool = builder::<D>(&database.url()).reset(reset);
        let pool = pool.on_connect(|raw| Box::pin(D::run_sql(raw, set_up))).build().unwrap();
        notes_of(&pool, "a").await.unwrap();
        scope(async {
            assert_eq!(who(&pool).await, "pg_read_all_stats/hook");
            pool.with_session(tenant("a"), D::batch(&pool, "RESET ALL")).await.unwrap_err();
            assert_eq!(who(&pool).await, "pg_read_all_stats/hook");
            D::batch(&pool, "SET app.tenant = 'own'").await.unwrap();
            assert_eq!(notes_of(&pool, "b").await.unwrap(), "b1");
            assert_eq!(who(&pool).await, "pg_read_all_stats/own");
        })
        .await;
    }
}

pub fn bad_sessions() -> [(Session, &'static str); 8] {
    let with = |name: &str, value: &str| tenant("a").set(name, value);
    [
        (with("work_mem", "hunter2"), "\"work_mem\""),
        (
            with("lock_timeout", "-777"),
            "\"lock_timeout\" could not be applied, so nothing was run: the server does not",
        ),
        (with("no_such_setting", "hunter2"), "\"no_such_setting\""),
        (with("app.x", "hunter2\0"), "\"app.x\""),
        (with("transaction_read_only", "on"), "\"transaction_read_only\""),
        (with("role", "no_such_role"), "\"role\""),
        (with("role", "none"), "\"role\""),
        (with("a; DROP TABLE notes", "hunter2"), "\"a; drop table notes\""),
    ]
}

async fn a_setting_that_fails_is_named_and_nothing_runs<D: Client>() {
    const INSERT: &str = "INSERT INTO notes VALUES ('a', 'never') RETURNING body AS it";
    let database = with_notes();
    let pool = pool::<D>(&database.url());
    let tries = async || {
        for (session, name) in bad_sessions() {
            let uses = async {
                [
                    D::it(&pool, INSERT).await.map(drop),
                    D::batch(&pool, INSERT).await,
                    pool.transaction(|| D::batch(&pool, INSERT)).await,
                    pool.run(async |raw| D::run_sql(raw, INSERT).await).await.map_err(Told::from),
                ]
            };
            for told in pool.with_session(session, uses).await.map(Result::unwrap_err) {
                assert!(told.words.contains(name) && !told.words.contains("hunter2"), "{told:?}");
            }
            assert_eq!(who(&pool).await, "postgres/");
            assert_eq!(pool.transaction(|| notes_of(&pool, "a")).await.unwrap(), "a1");
        }
    };
    tries().await;
    scope(tries()).await;
}

async fn a_failure_stays_inside_its_savepoint<D: Client>() {
    let database = with_notes();
    let body = async |pool: &Pool<D>| {
        let bad = || {
            let session = tenant("a").role("no_such_role");
            pool.with_session(session, pool.transaction(|| D::it(pool, NOTES)))
        };
        bad().await.unwrap_err();
        D::batch(pool, "INSERT INTO notes VALUES ('a', 'a2')").await?;
        bad().await.unwrap_err();
        notes_of(pool, "a").await
    };
    let sandboxed = builder::<D>(&database.url()).sandboxed().build().unwrap();
    assert_eq!(body(&sandboxed).await.unwrap(), "a1,a2");
    sandboxed.close().await;
    let pool = pool::<D>(&database.url());
    assert_eq!(pool.transaction(|| body(&pool)).await.unwrap(), "a1,a2");
    assert_eq!(database.psql("SELECT count(*) FROM notes"), "3");
}

pub const AWKWARD: [&str; 5] = ["", "'; RESET ROLE; --", "\\'\\", "\"é\"\n$$ $1 ", "NULL"];

async fn names_and_values_are_data<D: Client>() {
    let database = with_notes();
    let pool = pool::<D>(&database.url());
    let long = "x".repeat(100_000);
    scope(async {
        for value in AWKWARD.into_iter().chain([long.as_str()]) {
            let inner = pool.with_session(tenant("a"), who(&pool));
            let shown = pool.with_session(tenant(value), async {
                [who(&pool).await, inner.await, who(&pool).await]
            });
            let expected = format!("pg_monitor/{value}");
            assert_eq!(shown.await, [&expected, "pg_monitor/a", &expected]);
        }
    })
    .await;
}

async fn it_shapes_the_transaction_and_its_deferred_triggers<D: Client>() {
    let database = with_notes();
    database.psql(
        "CREATE TABLE audit (who text); GRANT ALL ON audit TO pg_monitor;
         CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS
             $$ BEGIN INSERT INTO audit VALUES (current_setting('app.tenant')); RETURN NULL; END $$;
         CREATE CONSTRAINT TRIGGER audit AFTER INSERT ON notes INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION audit()",
    );
    let pool = pool::<D>(&database.url());
    let insert = || D::batch(&pool, "INSERT INTO notes (body) VALUES ('new')");
    let body = || pool.with_session(tenant("b"), insert());
    pool.with_session(tenant("a"), pool.transaction(body)).await.unwrap();
    assert_eq!(database.psql("SELECT * FROM audit"), "a");

    let (backend, runs) = ("SELECT pg_backend_pid()::text AS it", AtomicUsize::new(0));
    let before = pool.transaction(|| D::it(&pool, backend)).await.unwrap();
    let counted = || {
        runs.fetch_add(1, Ordering::Relaxed);
        insert()
    };
    let read_only = tenant("a").set("default_transaction_read_only", "on");
    let refused = pool.with_session(read_only, pool.transaction(counted)).await.unwrap_err();
    assert_eq!((refused.sqlstate.as_deref(), runs.into_inner()), (Some("25006"), 1));
    assert_eq!(D::it(&pool, backend).await.unwrap(), before, "it was taken for a failover");
}

async fn the_ledger_is_not_in_it<D: Client>() {
    let database = with_notes();
    let pool = builder::<D>(&database.url()).require_session(true).build().unwrap();
    let body = || D::batch(&pool, "INSERT INTO notes (body) VALUES ('a2')");
    pool.with_session(tenant("a"), pool.transaction_with().exactly_once().run(body)).await.unwrap();
    assert_eq!(database.psql("SELECT count(*) FROM scopepool_ledger_v1"), "1");
    assert_eq!(notes_of(&pool, "a").await.unwrap(), "a1,a2");
    assert_eq!(body().await.unwrap_err().kind, Some(ErrorKind::Misuse));
}

async fn a_failed_raw_transaction_can_be_rolled_back_in_it<D: Client>() {
    let database = with_notes();
    let pool = pool::<D>(&database.url());
    scope(async {
        D::batch(&pool, "BEGIN").await.unwrap();
        let request = async {
            assert_eq!(who(&pool).await, "pg_monitor/a");
            D::batch(&pool, "SELECT 1 / 0").await.unwrap_err();
            let sneaked = D::batch(&pool, "ROLLBACK; DELETE FROM notes").await.unwrap_err();
            assert!(sneaked.words.contains("one at a time"), "{sneaked:?}");
            D::batch(&pool, "ROLLBACK").await.unwrap();
            assert_eq!(who(&pool).await, "pg_monitor/a");
        };
        pool.with_session(tenant("a"), request).await;
        assert_eq!(D::it(&pool, NOTES).await.unwrap(), "a1,b1");
    })
    .await;
}

async fn a_reset_of_the_users_own_does_not_bring_it_back<D: Client>() {
    let database = with_notes();
    let pool = builder::<D>(&database.url()).reset_sql("ROLLBACK; RESET ALL").build().unwrap();
    for last in ["SELECT 1", "SELECT 1 / 0"] {
        let leaves_open = async { D::batch(&pool, "BEGIN").await.and(D::batch(&pool, last).await) };
        drop(scope(pool.with_session(tenant("a"), leaves_open)).await);
        assert_eq!(who(&pool).await, "postgres/", "{last}");
    }
}

async fn a_local_value_that_it_replaced_stays_local<D: Client>() {
    let database = with_notes();
    let pool = pool::<D>(&database.url());
    let body = async |last| {
        D::batch(&pool, "SET LOCAL ROLE pg_read_all_stats; SET LOCAL app.tenant = 'local'").await?;
        assert_eq!(notes_of(&pool, "a").await?, "a1");
        assert_eq!(who(&pool).await, "pg_read_all_stats/local");
        D::batch(&pool, last).await
    };
    scope(async {
        for last in ["SELECT 1", "SELECT 1 / 0"] {
            drop(pool.transaction(|| body(last)).await);
            assert_eq!(who(&pool).await, "postgres/", "{last}");
        }
    })
    .await;
}

async fn only_the_session_around_a_transaction_shapes_it<D: Client>() {
    const LEVEL: &str = "SELECT current_setting('transaction_isolation') AS it";
    let database = with_notes();
    let pool = pool::<D>(&database.url());
    let strict = || tenant("a").set("default_transaction_isolation", "serializable");
    // Several times, so that a reset is deferred in front of some.
    for _ in 0..5 {
        let inner = pool.transaction(|| pool.with_session(strict(), D::it(&pool, LEVEL)));
        assert_eq!(inner.await.unwrap(), "read committed");
        let first = || {
            pool.with_session(
                strict().set("default_transaction_isolation", "read committed"),
                D::it(&pool, LEVEL),
            )
        };
        assert_eq!(
            pool.with_session(strict(), pool.transaction(first)).await.unwrap(),
            "serializable"
        );
        let by_hand = || {
            D::batch(
                &pool,
                "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT date_trunc('day', now())",
            )
        };
        pool.with_session(tenant("a"), pool.transaction(by_hand)).await.unwrap();
        assert_eq!(pool.transaction(|| D::it(&pool, WHO)).await.unwrap(), "postgres/");
        scope(async {
            assert_eq!(
                pool.with_session(tenant("b"), pool.transaction(|| D::it(&pool, NOTES)))
                    .await
                    .unwrap(),
                "b1"
            );
            assert_eq!(who(&pool).await, "postgres/");
        })
        .await;
    }
}

async fn a_setting_that_fails_before_commit_rolls_back<D: Client>() {
    let database = with_notes();
    let pool = pool::<D>(&database.url());
    let insert = || {
        pool.with_session(tenant("a"), D::batch(&pool, "INSERT INTO notes (body) VALUES ('a2')"))
    };
    scope(async {
        let told = pool
            .with_session(tenant("a").role("no_such_role"), pool.transaction(insert))
            .await
            .unwrap_err();
        assert!(told.words.contains("\"role\""), "{told:?}");
        assert_eq!(pool.transaction(|| D::it(&pool, NOTES)).await.unwrap(), "a1,b1");
    })
    .await;
}

async fn a_batch_may_not_go_on_after_rolling_it_back<D: Client>() {
    let database = with_notes();
    let pool = pool::<D>(&database.url());
    let body = || async {
        D::batch(&pool, "SAVEPOINT s").await?;
        pool.with_session(tenant("b"), D::batch(&pool, "ROLLBACK TO s; DELETE FROM notes")).await
    };
    let told = pool.with_session(tenant("a"), pool.transaction(body)).await.unwrap_err();
    assert!(told.words.contains("one at a time"), "{told:?}");
    let whole = || D::batch(&pool, "BEGIN; INSERT INTO notes (body) VALUES ('a2'); COMMIT");
    scope(pool.with_session(tenant("a"), async { whole().await.and(whole().await) }))
        .await
        .unwrap();
    assert_eq!(database.psql(NOTES), "a1,a2,a2,b1");
}

#[tokio::test]
async fn streams_copies_and_pipelined_requests_have_it() -> Result<(), Error> {
    use futures::TryStreamExt;
    let database = with_notes();
    database.psql("CREATE TABLE copied (body text, who text DEFAULT current_user); GRANT ALL ON copied TO pg_monitor");
    let pool = pool::<scopepool::postgres::Postgres>(&database.url());
    let rows =
        pool.with_session(tenant("a"), pool.query_stream("SELECT * FROM notes", &[])).await?;
    assert_eq!(rows.try_collect::<Vec<_>>().await?.len(), 1);
    let data = pool.with_session(tenant("b"), pool.copy_out("COPY notes (body) TO STDOUT")).await?;
    assert_eq!(data.try_collect::<Vec<_>>().await?.concat(), b"b1\n");
    let mut copy =
        pool.with_session(tenant("a"), pool.copy_in("COPY copied (body) FROM STDIN")).await?;
    copy.write("x\n").await?;
    copy.finish().await?;
    assert_eq!(database.psql("SELECT who FROM copied"), TENANT_ROLE);

    let pipelined = || {
        pool.run(async |raw| {
            let (one, other) = (raw.query_typed(NOTES, &[]), raw.query_typed(NOTES, &[]));
            let (one, other) = tokio::try_join!(one, other)?;
            Ok([one, other].map(|rows| rows[0].get::<_, String>(0)))
        })
    };
    assert_eq!(pool.with_session(tenant("a"), pipelined()).await?, ["a1"; 2]);
    assert_eq!(pool.transaction(|| pool.with_session(tenant("b"), pipelined())).await?, ["b1"; 2]);
    Ok(())
}

#[tokio::test]
async fn a_request_that_a_guard_left_queued_does_not_get_the_next_session() -> Result<(), Error> {
    use futures::FutureExt;
    let database = with_notes();
    let pool = pool::<scopepool::postgres::Postgres>(&database.url());
    scope(async {
        let conn = pool.conn().await?;
        let guard = pool.with_session(tenant("a"), conn.lock()).await?;
        assert!(
            guard.batch_execute("INSERT INTO notes (body) VALUES ('a2')").now_or_never().is_none()
        );
        drop(guard);
        assert_eq!(notes_of(&pool, "b").await.unwrap(), "b1");
        assert_eq!(notes_of(&pool, "a").await.unwrap(), "a1,a2");
        Ok(())
    })
    .await
}
