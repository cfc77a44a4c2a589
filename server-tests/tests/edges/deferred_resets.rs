//! A reset that waits for the next owner's first statement.

use crate::client::{Client, Told};
use crate::events::Events;
use crate::{HASTY, builder, pool, until};
use futures::TryStreamExt;
use scopepool::postgres::Postgres;
use scopepool::sqlx::Sqlx;
use scopepool::{Error, ErrorKind, Pool, scope};
use server_tests::postgres::{Database, PostgresServer, database};
use server_tests::proxy::{Fault, Moment, Proxy};
use server_tests::wait::eventually;
use std::time::Duration;

crate::on_each!(
    a_first_statement_that_fails_brings_nothing_back,
    a_statement_behind_a_failed_reset_goes_to_another_connection,
    a_closure_behind_a_failed_reset_does_not_run,
    a_reset_that_fails_alone_costs_its_owner_nothing,
    a_reset_that_never_works_is_not_deferred,
    what_a_function_prepared_under_run_is_removed,
    a_reset_that_is_not_answered_closes_the_connection,
    a_functions_lock_is_freed_within_100_ms_if_no_statement_comes,
    a_reset_between_two_transactions_holds_or_costs_the_connection,
);

pub const HIDDEN: &str = "CREATE FUNCTION hidden(sql text) RETURNS void LANGUAGE plpgsql AS $$ BEGIN EXECUTE sql; END $$";
const STATE: &str = "SELECT concat_ws(' ', current_user, session_user, current_setting('work_mem'), \
    current_setting('transaction_isolation'), current_setting('transaction_read_only'), \
    to_regclass('scratch'), (SELECT count(*) FROM pg_listening_channels())) AS it";
const BACKEND: &str = "SELECT pg_backend_pid()::text AS it";
/// It takes the prepared reset away, unseen.
pub const SABOTAGE: &str = "SELECT hidden('SET work_mem = 77'), hidden('DEALLOCATE ALL')";
const RECORD: &str = "INSERT INTO seen VALUES (current_setting('work_mem'))";
const SEEN: &str = "SELECT string_agg(work_mem, ' ') FROM seen";

fn furnished() -> Database {
    let database = database();
    database.psql(&format!("{HIDDEN}; CREATE TABLE seen (work_mem text)"));
    database
}

async fn meddle<D: Client>(pool: &Pool<D>, change: &str) {
    scope(D::batch(pool, &format!("SELECT hidden($sql${change}$sql$)"))).await.unwrap();
}

async fn a_first_statement_that_fails_brings_nothing_back<D: Client>() {
    let database = furnished();
    let pool = builder::<D>(&database.url()).statement_timeout(HASTY * 2).build().unwrap();
    let (clean, backend) = (D::it(&pool, STATE).await, D::it(&pool, BACKEND).await);
    let changes = "SET work_mem = 77; CREATE TEMP TABLE scratch (id int); LISTEN news; \
        SET default_transaction_isolation = serializable; SET default_transaction_read_only = on";
    for who in ["ROLE pg_monitor", "SESSION AUTHORIZATION pg_monitor"] {
        for first in 0..6 {
            meddle(&pool, &format!("{changes}; SET {who}")).await;
            scope(async {
                let is_as_expected = match first {
                    0 => D::batch(&pool, "SELECT 1 / 0").await.is_err(),
                    1 => D::it(&pool, "SELECT (1 / (random() * 0))::text AS it").await.is_err(),
                    2 => D::batch(&pool, "SELECT pg_sleep(300)").await.is_err(),
                    3 => pool.transaction(|| D::batch(&pool, "not SQL")).await.is_err(),
                    4 => {
                        pool.run(async |raw| D::run_sql(raw, "BEGIN; ROLLBACK").await).await.is_ok()
                    }
                    // It cannot share a transaction with the reset.
                    _ => D::batch(&pool, "VACUUM seen").await.is_ok(),
                };
                assert!(is_as_expected, "{first}");
                assert_eq!(D::it(&pool, STATE).await, clean, "{who}, {first}");
            })
            .await;
        }
    }
    assert_eq!(D::it(&pool, BACKEND).await, backend);
}

async fn a_functions_lock_is_freed_within_100_ms_if_no_statement_comes<D: Client>() {
    let database = furnished();
    let pool = pool::<D>(&database.url());
    let is_freed = async || {
        tokio::time::pause();
        tokio::time::sleep(Duration::from_millis(99)).await;
        // This blocks the runtime, so the pool can send nothing more.
        assert!(eventually(|| database.psql("SELECT pg_try_advisory_lock(7)") == "t"));
        tokio::time::resume();
    };
    let lock = || D::batch(&pool, "SELECT hidden('SELECT pg_advisory_lock(7)')");
    for next_owner in ["none", "one that holds", "one in a transaction"] {
        pool.transaction(lock).await.unwrap();
        scope(async {
            if next_owner != "none" {
                pool.conn().await.unwrap();
            }
            if next_owner != "one in a transaction" {
                return is_freed().await;
            }
            let body = async {
                is_freed().await;
                D::batch(&pool, RECORD).await
            };
            pool.transaction_with().run_once(body).await.unwrap();
        })
        .await;
    }
    assert_eq!(database.psql(SEEN), "4MB");
}

async fn a_statement_behind_a_failed_reset_goes_to_another_connection<D: Client>() {
    let (database, (events, _capturing)) = (furnished(), Events::capture());
    let pool = pool::<D>(&database.url());
    let cached = "INSERT INTO seen VALUES (current_setting('work_mem')) RETURNING work_mem AS it";
    let undone = || async {
        D::batch(&pool, RECORD).await?;
        Err::<(), Told>(Error::new(ErrorKind::Config, "the body gives up").into())
    };
    for way in 0..4 {
        D::it(&pool, BACKEND).await.unwrap();
        D::batch(&pool, SABOTAGE).await.unwrap();
        let once = pool.transaction_with();
        match way {
            0 => D::batch(&pool, RECORD).await.unwrap(),
            1 => drop(scope(D::it(&pool, cached)).await.unwrap()),
            2 => once.run_once(D::batch(&pool, RECORD)).await.unwrap(),
            _ => {
                let body =
                    async { pool.transaction(undone).await.or(D::batch(&pool, RECORD).await) };
                once.run_once(body).await.unwrap();
            }
        }
    }
    assert_eq!((database.psql(SEEN).as_str(), pool.status().retries), ("4MB 4MB 4MB 4MB", 0));
    assert!(events.text().contains("reset failed"), "{}", events.text());
}

async fn a_closure_behind_a_failed_reset_does_not_run<D: Client>() {
    let database = furnished();
    let pool = pool::<D>(&database.url());
    let run = || pool.run(async |raw| D::run_sql(raw, RECORD).await);
    let lock = || async {
        let result = D::run_sql(&mut *pool.conn().await?.lock().await?, RECORD).await;
        result.map_err(|error| Error::new(ErrorKind::Config, error.to_string()))
    };
    D::batch(&pool, SABOTAGE).await.unwrap();
    scope(async {
        // It works if the reset has failed alone by now.
        if let Err(error) = run().await {
            assert_eq!((error.kind(), error.sqlstate()), (ErrorKind::Disconnected, Some("26000")));
            assert!(error.to_string().contains("nothing was run"), "{error}");
            run().await.unwrap();
        }
    })
    .await;
    assert_eq!(database.psql(SEEN), "4MB");

    D::batch(&pool, SABOTAGE).await.unwrap();
    pool.transaction(run).await.unwrap();
    D::batch(&pool, SABOTAGE).await.unwrap();
    pool.transaction(lock).await.unwrap();
    D::batch(&pool, SABOTAGE).await.unwrap();
    pool.transaction(|| async { lock().await.or(Ok::<_, Error>(())) }).await.unwrap();
    assert_eq!(database.psql(SEEN), "4MB 4MB 4MB 4MB");
}

async fn a_reset_that_fails_alone_costs_its_owner_nothing<D: Client>() {
    let database = furnished();
    let pool = pool::<D>(&database.url());
    let backend = D::it(&pool, BACKEND).await.unwrap();
    D::batch(&pool, SABOTAGE).await.unwrap();
    let body = async {
        until(
            &database.url(),
            &format!("NOT EXISTS (SELECT FROM pg_stat_activity WHERE pid = {backend})"),
        )
        .await;
        pool.run(async |raw| D::run_sql(raw, RECORD).await).await
    };
    pool.transaction_with().run_once(body).await.unwrap();
    assert_eq!(database.psql(SEEN), "4MB");
}

async fn a_reset_between_two_transactions_holds_or_costs_the_connection<D: Client>() {
    let server = PostgresServer::start();
    server
        .psql(&format!("{HIDDEN}; CREATE TABLE seen (work_mem text); GRANT ALL ON seen TO PUBLIC"));
    let url = server.url();
    let pool = pool::<D>(&format!("{url}?options=-c%20role%3Dpg_monitor"));
    let clean = D::it(&pool, STATE).await;
    let changes = "SELECT hidden('SET work_mem = 77; SET default_transaction_isolation = serializable'), \
                   hidden('SELECT pg_advisory_lock(7)')";
    let meddle = || async { pool.transaction(|| D::batch(&pool, changes)).await.unwrap() };
    for works in [true, false] {
        let backend = D::it(&pool, BACKEND).await.unwrap();
        meddle().await;
        pool.transaction(|| async { Ok::<_, Error>(()) }).await.unwrap();
        scope(async {
            pool.transaction(|| D::batch(&pool, "SELECT 1 / 0")).await.unwrap_err();
            assert_eq!(D::it(&pool, STATE).await, clean);
        })
        .await;
        meddle().await;
        assert_eq!(pool.transaction_with().run_once(D::it(&pool, STATE)).await, clean);
        meddle().await;
        D::batch(&pool, RECORD).await.unwrap();
        assert_eq!(D::it(&pool, BACKEND).await.unwrap() == backend, works);
        server.psql("REVOKE EXECUTE ON FUNCTION pg_advisory_unlock_all FROM PUBLIC");
    }
    assert_eq!((server.psql(SEEN).as_str(), pool.status().retries), ("4MB 4MB", 0));
    // Closing the connection frees what its reset could not.
    meddle().await;
    until(&url, "pg_try_advisory_lock(7)").await;
}

async fn a_reset_that_never_works_is_not_deferred<D: Client>() {
    let server = PostgresServer::start();
    server.psql("REVOKE EXECUTE ON FUNCTION pg_advisory_unlock_all FROM PUBLIC");
    let pool = pool::<D>(&format!("{}?options=-c%20role%3Dpg_monitor", server.url()));
    for _ in 0..3 {
        let backend = D::it(&pool, BACKEND).await.unwrap();
        let next =
            pool.run(async |raw| D::query_integer(raw, "SELECT pg_backend_pid()::bigint").await);
        assert_ne!(next.await.unwrap().unwrap().to_string(), backend);
    }
}

async fn what_a_function_prepared_under_run_is_removed<D: Client>() {
    let database = furnished();
    let pool = pool::<D>(&database.url());
    let left = "SELECT count(*)::text AS it FROM pg_prepared_statements WHERE from_sql";
    for (sql, gives_up) in [
        ("PREPARE mine AS SELECT 1", false),
        ("PREPARE mine AS SELECT 1", true),
        ("DEALLOCATE ALL", false),
    ] {
        let sql = format!("SELECT hidden('{sql}')");
        let body = || async {
            pool.run(async |raw| D::run_sql(raw, &sql).await).await?;
            if gives_up { Err(Error::new(ErrorKind::Config, "the body gives up")) } else { Ok(()) }
        };
        assert_eq!(scope(pool.transaction(body)).await.is_err(), gives_up);
        pool.run(async |raw| D::run_sql(raw, "SELECT 1").await)
            .await
            .unwrap_or_else(|error| panic!("{sql}: {error}"));
        assert_eq!(scope(pool.transaction(body)).await.is_err(), gives_up);
        assert_eq!(D::it(&pool, left).await.unwrap(), "0", "{sql}");
    }
}

async fn a_reset_that_is_not_answered_closes_the_connection<D: Client>() {
    let server = PostgresServer::start();
    let proxy = Proxy::start(server.port());
    let pool = builder::<D>(&server.url_via(proxy.port())).cleanup_timeout(HASTY).build().unwrap();
    let backend = D::it(&pool, BACKEND).await.unwrap();
    let silence = proxy.trap("RESET ALL", Moment::BeforeRequest, Fault::Silence);
    scope(async {
        pool.conn().await.unwrap();
        while !silence.has_sprung() {
            tokio::task::yield_now().await;
        }
        assert_ne!(D::it(&pool, BACKEND).await.unwrap(), backend);
    })
    .await;
}

#[test]
fn sqlx_serves_a_caller_that_has_no_runtime() {
    let database = furnished();
    let pool = builder::<Sqlx>(&database.url()).own_thread().build().unwrap();
    for _ in 0..20 {
        futures::executor::block_on(pool.transaction(|| Sqlx::batch(&pool, RECORD))).unwrap();
    }
    assert_eq!(database.psql("SELECT count(*) FROM seen"), "20");
}

#[tokio::test]
async fn streams_copies_and_large_messages_carry_it_too() {
    let database = furnished();
    let pool = pool::<Postgres>(&database.url());
    let large = "x".repeat(1 << 20);
    let noisy = "SELECT hidden('DO $$ BEGIN RAISE NOTICE ''hello''; END $$')::text, $1 || current_setting('work_mem')";
    for before in ["SELECT hidden('SET work_mem = 77')", SABOTAGE] {
        let meddle = || async { pool.batch_execute(before).await.unwrap() };
        for _ in 0..2 {
            meddle().await;
            let row = pool.query_one(noisy, &[&large]).await.unwrap();
            assert!(row.get::<_, &str>(1) == format!("{large}4MB"));
        }
        meddle().await;
        pool.batch_execute(&format!("{RECORD} /* {large} */")).await.unwrap();
        meddle().await;
        let rows = pool.query_stream("SHOW work_mem", &[]).await.unwrap();
        assert_eq!(
            rows.map_ok(|row| row.get(0)).try_collect::<Vec<String>>().await.unwrap(),
            ["4MB"]
        );
        meddle().await;
        let out = pool.copy_out("COPY (SELECT current_setting('work_mem')) TO STDOUT").await;
        assert_eq!(out.unwrap().try_collect::<Vec<_>>().await.unwrap().concat(), b"4MB\n");
        meddle().await;
        let sql = "COPY seen FROM STDIN WHERE current_setting('work_mem') = '4MB'";
        let mut copy = pool.copy_in(sql).await.unwrap();
        copy.write("4MB\n").await.unwrap();
        assert_eq!(copy.finish().await.unwrap(), 1);
    }
    assert_eq!(database.psql(SEEN), "4MB 4MB 4MB 4MB");
}

#[tokio::test]
async fn an_unfinished_copy_reaches_no_other_owner() {
    let database = furnished();
    let pool = pool::<Postgres>(&database.url());
    let raw_copy = || {
        pool.run(async |raw| {
            let statement = raw.prepare("COPY absent FROM STDIN").await?;
            Ok(raw.copy_in::<_, &[u8]>(&statement).await.map(drop)?)
        })
    };
    for _ in 0..3 {
        pool.batch_execute("COPY seen FROM STDIN").await.unwrap_err();
        pool.execute(RECORD, &[]).await.unwrap();
        pool.transaction_with()
            .run_once(pool.execute("COPY seen FROM STDIN", &[]))
            .await
            .unwrap_err();
        pool.execute(RECORD, &[]).await.unwrap();
        pool.transaction(raw_copy).await.unwrap_err();
        pool.execute(RECORD, &[]).await.unwrap();
    }
    assert_eq!(database.psql("SELECT count(*) FROM seen"), "9");
}
