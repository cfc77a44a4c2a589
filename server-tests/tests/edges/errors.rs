//! Each error is in its right class, and keeps its cause.

use crate::client::{Client, Told};
use crate::events::Events;
use crate::{builder, on_each, pool, until};
use diesel::Connection;
use diesel::connection::SimpleConnection;
use diesel_async::async_connection_wrapper::AsyncConnectionWrapper;
use futures::future::join_all;
use scopepool::diesel::Handle;
use scopepool::sqlx::Sqlx;
use scopepool::{ErrorKind, Pool};
use server_tests::pgbouncer::PgBouncer;
use server_tests::postgres::{PASSWORD, PostgresServer, USER, VERIFIER, database};
use server_tests::proxy::Proxy;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

on_each!(
    a_transaction_that_breaks_a_time_limit_runs_once_and_names_it,
    the_servers_last_words_reach_the_caller,
    a_login_that_the_pooler_refuses_is_rejected,
    a_pool_that_began_read_only_finds_out_when_it_may_write,
    a_pool_for_a_standby_keeps_its_connections,
    a_warning_is_logged,
    ready_opens_min_idle_connections_even_with_no_time_for_a_checkout,
);

const BACKEND: &str = "SELECT pg_backend_pid()::text AS it";
const INSERT: &str = "INSERT INTO items VALUES (1)";

async fn until_gone(url: &str, backend: &str) {
    until(url, &format!("NOT EXISTS (SELECT FROM pg_stat_activity WHERE pid = {backend})")).await;
}

async fn a_transaction_that_breaks_a_time_limit_runs_once_and_names_it<D: Client>() {
    let database = database();
    let mut limits = vec![("idle_in_transaction_session_timeout", "25P03")];
    if database.psql("SELECT current_setting('server_version_num')::int >= 170000") == "t" {
        limits.push(("transaction_timeout", "25P04"));
    }
    for ((limit, code), goes_on) in limits.into_iter().flat_map(|it| [(it, true), (it, false)]) {
        let pool = pool::<D>(&format!("{}?options=-c%20{limit}%3D1s", database.url()));
        let runs = AtomicU32::new(0);
        let dawdles = pool.transaction_with().exactly_once();
        let dawdles = if goes_on { dawdles } else { pool.transaction_with() }.run(|| async {
            assert_eq!(runs.fetch_add(1, Relaxed), 0, "it ran again after {limit}");
            until_gone(&database.url(), &D::it(&pool, BACKEND).await?).await;
            if goes_on { D::batch(&pool, "SELECT 1").await } else { Ok(()) }
        });
        let Told { kind, sqlstate, words } = dawdles.await.unwrap_err();
        assert!(
            sqlstate.as_deref() == Some(code) && words.contains("timeout"),
            "{sqlstate:?} {words}"
        );
        assert!(kind != Some(ErrorKind::OutcomeUnknown) || code == "25P04", "{words}");
    }
}

async fn the_servers_last_words_reach_the_caller<D: Client>() {
    let database = database();
    let pool = pool::<D>(&database.url());
    scopepool::scope(async {
        let backend = D::it(&pool, BACKEND).await.unwrap();
        database.psql(&format!("SELECT pg_terminate_backend({backend})"));
        until_gone(&database.url(), &backend).await;
        tokio::task::yield_now().await;
        assert_eq!(
            D::batch(&pool, "SELECT 1").await.unwrap_err().sqlstate.as_deref(),
            Some("57P01")
        );
    })
    .await;
}

async fn a_login_that_the_pooler_refuses_is_rejected<D: Client>() {
    let server = PostgresServer::start();
    let bouncer = PgBouncer::start_with(&server, "ignore_startup_parameters = extra_float_digits");
    let at = format!("127.0.0.1:{}", bouncer.port());
    for (url, words) in [
        (format!("{USER}:wrong@{at}/postgres"), "authentication failed"),
        (format!("nobody:wrong@{at}/postgres"), "authentication failed"),
        (format!("{USER}:{PASSWORD}@{at}/absent"), "no such database"),
        // PgBouncer knows it, and the server does not.
        (format!("{USER}:{PASSWORD}@{at}/shop"), "does not exist"),
        (
            format!("{USER}:{PASSWORD}@{at}/postgres?options=-c%20work_mem%3D1MB"),
            "startup parameter",
        ),
    ] {
        let pool =
            builder::<D>(&format!("postgres://{url}")).checkout_timeout(Duration::from_secs(10));
        let error = pool.build().unwrap().ready().await.unwrap_err();
        assert!(
            error.kind() == ErrorKind::Rejected && error.to_string().contains(words),
            "{url}: {error:?}"
        );
    }
}

async fn a_pool_that_began_read_only_finds_out_when_it_may_write<D: Client>() {
    let database = database();
    database.psql("CREATE TABLE items (id int)");
    let name = database.name();
    for in_transaction in [false, true] {
        database.psql(&format!("ALTER DATABASE {name} SET default_transaction_read_only = on"));
        let pool = builder::<D>(&database.url()).max_size(3).min_idle(3).build().unwrap();
        pool.ready().await.unwrap();
        D::batch(&pool, INSERT).await.unwrap_err();
        database.psql(&format!("BEGIN READ WRITE; ALTER DATABASE {name} RESET ALL; COMMIT"));
        if in_transaction {
            pool.transaction(|| D::batch(&pool, INSERT)).await.unwrap();
        } else {
            assert_eq!(
                D::batch(&pool, INSERT).await.unwrap_err().sqlstate.as_deref(),
                Some("25006")
            );
        }
        assert!(
            join_all([INSERT; 6].map(|sql| D::batch(&pool, sql))).await.iter().all(Result::is_ok)
        );
        // A login that is left half done would hold up DROP DATABASE for a minute.
        pool.close().await;
    }
}

async fn a_pool_for_a_standby_keeps_its_connections<D: Client>() {
    let primary = PostgresServer::start();
    primary.psql("CREATE TABLE items (id int)");
    let standby = primary.start_standby();
    let proxy = Proxy::start(standby.port());
    let (pool, began) = (pool::<D>(&standby.url_via(proxy.port())), Instant::now());
    let backend = D::it(&pool, BACKEND).await.unwrap();
    for _ in 0..50 {
        let error = pool.transaction(|| D::batch(&pool, INSERT)).await.unwrap_err();
        assert_eq!(error.sqlstate.as_deref(), Some("25006"));
    }
    assert_eq!((D::it(&pool, BACKEND).await.unwrap(), pool.status().retries), (backend, 0));
    assert!(
        proxy.accepted() as u64 <= 5 + began.elapsed().as_secs(),
        "{} logins",
        proxy.accepted()
    );

    // Its allowance for logins is used up by now.
    proxy.set_upstream(primary.port());
    let recovers = async { while D::batch(&pool, INSERT).await.is_err() {} };
    tokio::time::timeout(Duration::from_secs(20), recovers).await.unwrap();
}

async fn a_warning_is_logged<D: Client>() {
    let (database, (events, _guard)) = (database(), Events::capture());
    let pool = pool::<D>(&database.url());
    D::batch(&pool, "DO $$ BEGIN RAISE WARNING 'mind % gap', 'the'; END $$").await.unwrap();
    let log = events.text();
    assert!(
        log.lines().any(|line| line.contains("WARN") && line.contains("mind the gap")),
        "{log}"
    );
}

async fn ready_opens_min_idle_connections_even_with_no_time_for_a_checkout<D: Client>() {
    let database = database();
    for (min_idle, limit) in [(0, Duration::ZERO), (3, Duration::ZERO), (3, crate::PATIENCE)] {
        let pool =
            builder::<D>(&database.url()).max_size(9).min_idle(min_idle).checkout_timeout(limit);
        let pool = pool.build().unwrap();
        pool.ready().await.unwrap();
        assert_eq!((pool.status().size, pool.status().idle), (min_idle.max(1), min_idle.max(1)));
    }
}

#[tokio::test]
async fn a_server_that_hangs_up_after_each_login_is_not_hammered() {
    let server = PostgresServer::start();
    let proxy = Proxy::start(server.port());
    let hangs_up = builder::<scopepool::postgres::Postgres>(&server.url_via(proxy.port()))
        .on_connect(|raw| {
            Box::pin(async {
                drop(raw.batch_execute("SELECT pg_terminate_backend(pg_backend_pid())").await);
                while !raw.is_closed() {
                    tokio::task::yield_now().await;
                }
                Ok(())
            })
        });
    let pool = hangs_up.checkout_timeout(Duration::from_secs(2)).build().unwrap();
    let error = pool.conn().await.unwrap_err();
    assert!(error.to_string().contains("just after the login"), "{error}");
    assert_eq!((error.kind(), error.sqlstate()), (ErrorKind::Unreachable, Some("57P01")));
    assert!(proxy.accepted() <= 20, "{} logins", proxy.accepted());
}

#[tokio::test]
async fn many_abandoned_statements_need_one_connection_more() {
    let server = PostgresServer::start();
    // The second spare is for one that the server has not finished closing.
    server.psql(&format!("CREATE ROLE app LOGIN PASSWORD '{VERIFIER}' CONNECTION LIMIT 22"));
    let url = server.url().replace(&format!("//{USER}"), "//app");
    let pool: Pool<Sqlx> = builder(&url).max_size(20).build().unwrap();
    let sleepers = "(SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep')";
    let (admin, all_sleep) = (server.url(), format!("{sleepers} = 20"));
    tokio::select! {
        _ = join_all(["SELECT pg_sleep(300)"; 20].map(|sql| Sqlx::batch(&pool, sql))) => panic!("they ended"),
        () = until(&admin, &all_sleep) => {}
    }
    until(&admin, &format!("{sleepers} = 0")).await;
    assert!(!server.log().contains("too many connections"));
}

#[test]
fn diesels_blocking_wrapper_works_on_its_runtime_without_timers() {
    let database = database();
    let mut wrapper = AsyncConnectionWrapper::<Handle>::establish(&database.url()).unwrap();
    wrapper.batch_execute("CREATE TABLE items (id int)").unwrap();

    let pool = builder(&database.url()).statement_timeout(crate::HASTY).build().unwrap();
    let mut wrapper = AsyncConnectionWrapper::<Handle>::from(pool.handle());
    wrapper.batch_execute(INSERT).unwrap();
    let slow = Told::from(wrapper.batch_execute("SELECT pg_sleep(300)").unwrap_err());
    assert_eq!(slow.kind, Some(ErrorKind::StatementTimeout));
}
