//! `Ok` means done and durable, a definite error means not done, and all else is unknown.

use crate::client::{Client, Told};
use crate::{HASTY, builder, on_each, pool, until};
use futures::TryStreamExt;
use scopepool::postgres::Postgres;
use scopepool::{Error, ErrorKind, Session, scope};
use server_tests::pgbouncer::PgBouncer;
use server_tests::postgres::{PostgresServer, database};
use server_tests::proxy::Proxy;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

on_each!(
    a_commit_that_the_pooler_gives_up_on_is_not_a_failure,
    a_commit_that_a_timeout_stopped_has_timed_out,
    a_commit_that_no_standby_has_is_not_ok,
    a_timeout_whose_cancel_cannot_be_sent_is_an_unknown_outcome,
    a_commit_under_a_lock_is_an_unknown_outcome_however_the_body_ends,
    a_strangers_cancel_of_the_wait_for_a_standby_is_seen,
    a_commit_under_run_is_not_retried_whatever_follows,
    a_warning_for_a_dropped_call_fails_no_later_one,
    a_strangers_cancel_is_seen_where_warnings_are_off,
    a_transaction_that_run_replaces_does_not_commit,
);

const INSERT: &str = "INSERT INTO items VALUES (1)";
const COUNT: &str = "SELECT count(*) FROM items";

/// A table `items`, where each insert makes COMMIT sleep.
fn slow_commit(seconds: f32) -> String {
    format!(
        "CREATE TABLE items (id int);
         CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN PERFORM pg_sleep({seconds}); RETURN NULL; END $$;
         CREATE CONSTRAINT TRIGGER stall AFTER INSERT ON items INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION stall()"
    )
}

fn without_its_standby() -> PostgresServer {
    let server = PostgresServer::start();
    server.psql(
        "CREATE TABLE items (id int); \
         CREATE TABLE scopepool_ledger_v1 (token CHAR(32) NOT NULL PRIMARY KEY, committed BIGINT NOT NULL, written_at BIGINT NOT NULL)",
    );
    server.set("synchronous_standby_names", "absent");
    // The checkpointer takes the setting up a little later, and commits wait only from then on.
    server.psql("CHECKPOINT");
    server
}

async fn a_commit_that_the_pooler_gives_up_on_is_not_a_failure<D: Client>() {
    let server = PostgresServer::start();
    server.psql(&slow_commit(2.0));
    let bouncer = PgBouncer::start_with(
        &server,
        "query_timeout = 1\nignore_startup_parameters = extra_float_digits",
    );
    // The proxy delays the close behind PgBouncer's error, so the error is seen first.
    let proxy = Proxy::start(bouncer.port());
    proxy.delay_closes(HASTY);
    let pool = pool::<D>(&server.url_via(proxy.port()));
    let error = pool.transaction(|| D::batch(&pool, INSERT)).await.unwrap_err();
    assert_eq!(error.kind, Some(ErrorKind::OutcomeUnknown), "{error:?}");
    assert!(error.words.contains("timeout"), "{error:?}");

    pool.transaction_with().exactly_once().run(|| D::batch(&pool, INSERT)).await.unwrap();
    until(&server.url(), &format!("({COUNT}) = 2")).await;
    assert_eq!(pool.status().retries, 0);
}

async fn a_commit_that_a_timeout_stopped_has_timed_out<D: Client>() {
    let database = database();
    database.psql(&slow_commit(300.0));
    let pool = builder::<D>(&database.url()).statement_timeout(HASTY).build().unwrap();
    let error = pool.transaction(|| D::batch(&pool, INSERT)).await.unwrap_err();
    assert_eq!(
        (error.kind, database.psql(COUNT).as_str()),
        (Some(ErrorKind::StatementTimeout), "0")
    );
}

async fn a_commit_that_no_standby_has_is_not_ok<D: Client>() {
    let server = without_its_standby();
    // The warning that the server would send is held back.
    let url = format!("{}?options=-c%20client_min_messages%3Derror", server.url());
    let pool = builder::<D>(&url).statement_timeout(HASTY).build().unwrap();
    let in_transaction = pool.transaction(|| D::batch(&pool, INSERT)).await;
    let by_hand = D::batch(&pool, &format!("BEGIN; {INSERT}; COMMIT")).await;
    for result in [in_transaction, by_hand, D::batch(&pool, INSERT).await] {
        assert_eq!(result.unwrap_err().kind, Some(ErrorKind::OutcomeUnknown));
    }

    let mut settled =
        Box::pin(pool.transaction_with().exactly_once().run(|| D::batch(&pool, INSERT)));
    let has_asked_twice = "(SELECT count(*) FROM scopepool_ledger_v1 WHERE committed = 0) > 1";
    tokio::select! {
        result = &mut settled => panic!("no standby has it, yet {result:?}"),
        () = until(&url, has_asked_twice) => server.set("synchronous_standby_names", ""),
    }
    settled.await.unwrap();
    assert_eq!(server.psql(COUNT), "4");
}

async fn a_strangers_cancel_of_the_wait_for_a_standby_is_seen<D: Client>() {
    let server = without_its_standby();
    let (url, pool) = (server.url(), pool::<D>(&server.url()));
    for signal in ["pg_cancel_backend", "pg_terminate_backend"] {
        let stop = format!(
            "(SELECT bool_or({signal}(pid)) FROM pg_stat_activity WHERE wait_event = 'SyncRep')"
        );
        let (result, ()) =
            tokio::join!(pool.transaction(|| D::batch(&pool, INSERT)), until(&url, &stop));
        assert_eq!(result.unwrap_err().kind, Some(ErrorKind::OutcomeUnknown), "{signal}");
    }
}

async fn a_strangers_cancel_is_seen_where_warnings_are_off<D: Client>() {
    const STOP: &str = "(SELECT bool_or(pg_cancel_backend(pid)) FROM pg_stat_activity WHERE wait_event = 'SyncRep')";
    let server = without_its_standby();
    let (url, plain) = (server.url(), pool::<D>(&server.url()));
    let quiet = pool::<D>(&format!("{url}?options=-c%20client_min_messages%3Derror"));
    let is_unknown = async |work: &dyn Fn() -> futures::future::LocalBoxFuture<'static, _>, why| {
        let (result, ()): (Result<(), Told>, ()) = tokio::join!(work(), until(&url, STOP));
        assert_eq!(result.map_err(|told| told.kind), Err(Some(ErrorKind::OutcomeUnknown)), "{why}");
    };
    for way in ["login", "lone", "set", "local", "declared"] {
        let pool = if matches!(way, "login" | "lone") { &quiet } else { &plain };
        let work = || {
            let pool = pool.clone();
            Box::pin(scope(async move {
                let insert = || D::batch(&pool, INSERT);
                match way {
                    "login" => pool.transaction(insert).await,
                    "lone" => insert().await,
                    "set" => {
                        D::batch(&pool, "SET client_min_messages = error").await.and(insert().await)
                    }
                    "local" => {
                        let sql = format!("{INSERT}; SET LOCAL client_min_messages = error");
                        pool.transaction(|| D::batch(&pool, &sql)).await
                    }
                    _ => {
                        let session = Session::new().set("client_min_messages", "error");
                        pool.with_session(session, insert()).await
                    }
                }
            })) as _
        };
        is_unknown(&work, way).await;
    }
}

async fn a_transaction_that_run_replaces_does_not_commit<D: Client>() {
    let database = database();
    database.psql("CREATE TABLE items (id int)");
    let pool = pool::<D>(&database.url());
    let ways: [&[&str]; 4] = [
        &["ROLLBACK; BEGIN"],
        &["abort", "start transaction"],
        &["ROLLBACK AND CHAIN"],
        &["SAVEPOINT s; ROLLBACK; BEGIN; SAVEPOINT s"],
    ];
    for texts in ways {
        let result = pool.transaction(|| async {
            D::batch(&pool, INSERT).await?;
            let run = pool.run(async |raw| {
                for sql in texts {
                    D::run_sql(raw, sql).await?;
                }
                Ok(())
            });
            run.await?;
            D::batch(&pool, INSERT).await
        });
        let told = result.await.unwrap_err();
        assert_eq!(database.psql("SELECT count(*) FROM items"), "0", "{texts:?}");
        assert!(told.words.contains("rolled back under lock() or run()"), "{texts:?}: {told:?}");
    }
    let run = || pool.run(async |raw| D::run_sql(raw, &format!("ROLLBACK; {INSERT}")).await);
    assert_eq!(pool.transaction(run).await.unwrap_err().kind(), ErrorKind::OutcomeUnknown);
    let savepoint = || pool.run(async |raw| D::run_sql(raw, "SAVEPOINT s; ROLLBACK TO s").await);
    pool.transaction(savepoint).await.unwrap();
}

async fn a_timeout_whose_cancel_cannot_be_sent_is_an_unknown_outcome<D: Client>() {
    let server = PostgresServer::start();
    server.psql("CREATE TABLE items (id int)");
    let proxy = Proxy::start(server.port());
    let pool =
        builder::<D>(&server.url_via(proxy.port())).statement_timeout(HASTY).build().unwrap();
    pool.ready().await.unwrap();
    proxy.refuse_new();
    let error = D::batch(&pool, "INSERT INTO items SELECT 1 FROM pg_sleep(2)").await.unwrap_err();
    assert_eq!(error.kind, Some(ErrorKind::OutcomeUnknown), "{error:?}");
    until(&server.url(), &format!("({COUNT}) = 1")).await;
}

async fn a_commit_under_a_lock_is_an_unknown_outcome_however_the_body_ends<D: Client>() {
    let database = database();
    database.psql("CREATE TABLE items (id int)");
    let (pool, runs) = (pool::<D>(&database.url()), AtomicU32::new(0));
    for end in [Ok(()), Err(Error::new(ErrorKind::Config, "the body gives up"))] {
        let result = pool.transaction(|| async {
            runs.fetch_add(1, Relaxed);
            D::batch(&pool, INSERT).await?;
            let conn = pool.conn().await?;
            D::run_sql(&mut *conn.lock().await?, "COMMIT").await.unwrap();
            Ok::<_, Told>(end.clone()?)
        });
        assert_eq!(result.await.unwrap_err().kind, Some(ErrorKind::OutcomeUnknown));
    }
    assert_eq!((database.psql(COUNT).as_str(), runs.into_inner()), ("2", 2));
}

async fn a_commit_under_run_is_not_retried_whatever_follows<D: Client>() {
    let database = database();
    database.psql("CREATE TABLE items (id int)");
    let pool = pool::<D>(&database.url());
    for next in [
        "DO $$ BEGIN RAISE serialization_failure; END $$",
        "SELECT pg_terminate_backend(pg_backend_pid())",
    ] {
        let result = pool.transaction(|| async {
            D::batch(&pool, INSERT).await?;
            let raw = pool
                .run(async |raw| D::run_sql(raw, "COMMIT").await.and(D::run_sql(raw, next).await));
            Ok::<_, Told>(raw.await?)
        });
        assert_eq!(result.await.unwrap_err().kind, Some(ErrorKind::OutcomeUnknown), "{next}");
    }
    assert_eq!(database.psql(COUNT), "2");
}

async fn a_warning_for_a_dropped_call_fails_no_later_one<D: Client>() {
    let server = without_its_standby();
    let (url, pool) = (server.url(), pool::<D>(&server.url()));
    let conn = pool.conn().await.unwrap();
    tokio::select! {
        _ = conn.run(async |raw| D::run_sql(raw, INSERT).await) => panic!("no standby has it"),
        () = until(&url, "EXISTS (SELECT FROM pg_stat_activity WHERE wait_event = 'SyncRep')") => {}
    }
    conn.run(async |raw| D::run_sql(raw, COUNT).await).await.unwrap();
}

#[tokio::test]
async fn a_stream_or_a_copy_that_is_slow_to_open_has_timed_out() {
    let database = database();
    database.psql("CREATE TABLE items (id int)");
    let pool = builder::<Postgres>(&database.url()).statement_timeout(HASTY).build().unwrap();
    let rows = async {
        pool.query_stream("SELECT pg_sleep(300)", &[]).await?.try_collect::<Vec<_>>().await
    };
    assert_eq!(rows.await.unwrap_err().kind(), ErrorKind::StatementTimeout);

    let blocker = crate::pool::<Postgres>(&database.url()).conn().await.unwrap();
    blocker.batch_execute("BEGIN; LOCK items").await.unwrap();
    for _ in 0..3 {
        let copy_in = async { pool.copy_in("COPY items FROM STDIN").await?.finish().await };
        assert_eq!(copy_in.await.unwrap_err().kind(), ErrorKind::StatementTimeout);
        let copy_out =
            async { pool.copy_out("COPY items TO STDOUT").await?.try_collect::<Vec<_>>().await };
        assert_eq!(copy_out.await.unwrap_err().kind(), ErrorKind::StatementTimeout);
    }
}

#[tokio::test]
async fn a_copy_that_is_slow_to_finish_has_timed_out() {
    let database = database();
    database.psql(&slow_commit(20.0));
    let pool = builder::<Postgres>(&database.url()).statement_timeout(HASTY).build().unwrap();
    let mut copy = pool.copy_in("COPY items FROM STDIN").await.unwrap();
    copy.write("1\n").await.unwrap();
    assert_eq!(copy.finish().await.unwrap_err().kind(), ErrorKind::StatementTimeout);
    assert_eq!(database.psql(COUNT), "0");
}

#[tokio::test]
async fn a_copy_that_fails_at_its_commit_or_its_start_leaves_replies_in_step() {
    let database = database();
    database.psql("CREATE TABLE items (id int UNIQUE DEFERRABLE INITIALLY DEFERRED)");
    let pool = pool::<Postgres>(&database.url());
    let mut copy = pool.copy_in("COPY items FROM STDIN").await.unwrap();
    copy.write("1\n1\n").await.unwrap();
    assert_eq!(copy.finish().await.unwrap_err().sqlstate(), Some("23505"));
    let out =
        pool.copy_out("COPY (INSERT INTO items VALUES (1), (1) RETURNING id) TO STDOUT").await;
    assert_eq!(out.unwrap().try_collect::<Vec<_>>().await.unwrap_err().sqlstate(), Some("23505"));

    database.psql(
        "CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'no'; END $$;
         CREATE TRIGGER refuse BEFORE INSERT ON items EXECUTE FUNCTION refuse()",
    );
    scopepool::scope(async {
        pool.batch_execute("SET application_name = kept").await.unwrap();
        for (table, code) in [("absent", "42P01"), ("items", "P0001")].repeat(10) {
            let sql = format!("COPY {table} FROM STDIN");
            let error = async { pool.copy_in(&sql).await?.finish().await }.await.unwrap_err();
            assert_eq!((error.kind(), error.sqlstate()), (ErrorKind::Statement, Some(code)));
            assert_eq!(
                pool.batch_execute("SELECT 1 / 0").await.unwrap_err().sqlstate(),
                Some("22012")
            );
            assert_eq!(
                Postgres::it(&pool, "SELECT current_setting('application_name') AS it")
                    .await
                    .unwrap(),
                "kept"
            );
        }
    })
    .await;
}
