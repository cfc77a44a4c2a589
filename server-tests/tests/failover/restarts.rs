//! Servers that go away, come back or change roles.

use crate::builder;
use crate::transfers::{Transfers, create_tables};
use scopepool::{ErrorKind, scope};
use server_tests::postgres::{PASSWORD, PostgresServer, Shutdown, USER};
use server_tests::proxy::Proxy;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn restarts_cost_callers_nothing_but_unknown_outcomes() {
    let mut server = PostgresServer::start();
    for exactly_once in [false, true] {
        let proxy = Proxy::start(server.port());
        let pool = builder(&server.url_via(proxy.port())).build().unwrap();
        create_tables(&pool).await;
        let transfers = Transfers::start(&pool, exactly_once);
        for shutdown in [Shutdown::Fast, Shutdown::Immediate, Shutdown::Fast, Shutdown::Immediate] {
            transfers.progress(150).await;
            let (dials, began) = (proxy.accepted(), Instant::now());
            server.restart(shutdown);
            transfers.progress(50).await;
            // Two poolfuls, and a probe for each pause, of which only the first few are under 150 ms.
            let allowed = 16 + 6 + began.elapsed().as_millis() as usize / 150;
            assert!(
                proxy.accepted() - dials <= allowed,
                "{} connects, {allowed} allowed",
                proxy.accepted() - dials
            );
        }
        transfers.audit(&pool).await;
        assert!(pool.status().retries > 0);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn writes_move_to_a_promoted_synchronous_standby() {
    for (exactly_once, shutdown, is_planned) in [
        (false, Shutdown::Immediate, false),
        (true, Shutdown::Immediate, false),
        (true, Shutdown::Fast, true),
    ] {
        let mut primary = PostgresServer::start();
        let standby = primary.start_standby();
        let hosts = format!("127.0.0.1:{},127.0.0.1:{}", standby.port(), primary.port());
        let pool = builder(&format!(
            "postgres://{USER}:{PASSWORD}@{hosts}/postgres?target_session_attrs=read-write"
        ))
        .build()
        .unwrap();
        create_tables(&pool).await;
        let transfers = Transfers::start(&pool, exactly_once);
        transfers.progress(200).await;
        if is_planned {
            pool.pause().await;
        }
        primary.stop(shutdown);
        standby.promote();
        pool.resume();
        transfers.progress(200).await;
        transfers.audit(&pool).await;
        let port: i32 = pool.query_one("SELECT inet_server_port()", &[]).await.unwrap().get(0);
        assert_eq!(port, i32::from(standby.port()));
    }
}

#[tokio::test]
async fn a_demoted_primarys_connections_are_all_retired() {
    let (old, new) = (PostgresServer::start(), PostgresServer::start());
    for server in [&old, &new] {
        server.psql("CREATE TABLE items (id int)");
    }
    let (proxy, connects) = (Proxy::start(old.port()), Arc::new(AtomicUsize::new(0)));
    let counter = connects.clone();
    let driver = scopepool::postgres::Postgres::from_url(&old.url_via(proxy.port()))
        .unwrap()
        .credentials(move || {
            counter.fetch_add(1, Relaxed);
            std::future::ready(Ok(scopepool::postgres::Credentials::password(PASSWORD)))
        });
    let pool = scopepool::Pool::builder(driver).max_size(4).min_idle(4).build().unwrap();
    pool.ready().await.unwrap();
    let insert = || pool.execute("INSERT INTO items VALUES (1)", &[]);

    let deliberate = pool.transaction_with().read_only().run(insert).await.unwrap_err();
    let by_hand = pool
        .transaction(|| async {
            pool.batch_execute("SET TRANSACTION READ ONLY").await.and(insert().await)
        })
        .await
        .unwrap_err();
    assert_eq!(
        (deliberate.kind(), by_hand.kind(), connects.load(Relaxed)),
        (ErrorKind::Statement, ErrorKind::Statement, 4)
    );

    old.psql("ALTER SYSTEM SET default_transaction_read_only = on");
    old.psql("SELECT pg_reload_conf()");
    assert!(server_tests::wait::eventually(|| old.psql("SHOW transaction_read_only") == "on"));
    proxy.set_upstream(new.port());
    for _ in 0..8 {
        pool.transaction(insert).await.unwrap();
    }
    assert_eq!((new.psql("SELECT count(*) FROM items").as_str(), pool.status().retries), ("8", 1));

    let reader = builder(&old.url()).build().unwrap();
    let refused = reader.execute("INSERT INTO items VALUES (1)", &[]).await.unwrap_err();
    assert_eq!((refused.kind(), refused.sqlstate()), (ErrorKind::Statement, Some("25006")));
}

#[tokio::test]
async fn nothing_runs_under_the_default_role_after_a_loss() {
    let database = server_tests::postgres::database();
    let (pool, runs) = (builder(&database.url()).build().unwrap(), AtomicUsize::new(0));
    let error = scope(async {
        pool.batch_execute("SET ROLE pg_monitor").await.unwrap();
        let dies = pool.transaction(|| async {
            runs.fetch_add(1, Relaxed);
            let pid: i32 = pool.query_one("SELECT pg_backend_pid()", &[]).await?.get(0);
            database.psql(&format!("SELECT pg_terminate_backend({pid}, 60000)"));
            pool.batch_execute("SELECT 1").await
        });
        dies.await.unwrap_err()
    })
    .await;
    assert_eq!((error.kind(), runs.into_inner()), (ErrorKind::SessionLost, 1));
}
