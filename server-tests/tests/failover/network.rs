//! A network that cuts connections or goes silent.

use crate::builder;
use crate::transfers::{Transfers, create_tables};
use futures::future::join_all;
use scopepool::{Error, ErrorKind};
use server_tests::postgres::PostgresServer;
use server_tests::proxy::{Fault, Moment, Proxy};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

fn behind_a_proxy() -> (PostgresServer, Proxy, String) {
    let server = PostgresServer::start();
    server.psql("CREATE TABLE items (id int)");
    let proxy = Proxy::start(server.port());
    let url = server.url_via(proxy.port());
    (server, proxy, url)
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_cut_at_each_step_loses_and_doubles_nothing() {
    let (_server, proxy, url) = behind_a_proxy();
    for exactly_once in [false, true] {
        let pool = builder(&url).build().unwrap();
        create_tables(&pool).await;
        let transfers = Transfers::start(&pool, exactly_once);
        let ledger = exactly_once.then_some("INSERT INTO scopepool_ledger_v1");
        for step in
            ["BEGIN", "cents - ", "cents + ", "INSERT INTO transfers", "COMMIT", "RESET ALL"]
                .into_iter()
                .chain(ledger)
        {
            for moment in [Moment::BeforeRequest, Moment::BeforeReply] {
                let trap = proxy.trap(step, moment, Fault::Cut);
                while !trap.has_sprung() {
                    transfers.progress(20).await;
                }
            }
        }
        transfers.progress(50).await;
        transfers.audit(&pool).await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_silent_spell_loses_and_doubles_nothing() {
    let (_server, proxy, url) = behind_a_proxy();
    // The server never hears that its clients have gone, so it must free their locks by itself.
    let url = format!("{url}?options=-c%20idle_in_transaction_session_timeout%3D2s");
    for exactly_once in [false, true] {
        let deadline = Duration::from_secs(4);
        let pool =
            builder(&url).statement_timeout(deadline).connect_timeout(deadline).build().unwrap();
        create_tables(&pool).await;
        let transfers = Transfers::start(&pool, exactly_once);
        transfers.progress(200).await;
        proxy.go_silent();
        while pool.status().connecting == 0 {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        proxy.come_back();
        transfers.progress(200).await;
        transfers.audit(&pool).await;
    }
}

#[tokio::test]
async fn in_silence_every_caller_gets_an_answer_and_the_pool_refills() {
    let (_server, proxy, url) = behind_a_proxy();
    let deadline = Duration::from_secs(2);
    let pool = builder(&url)
        .max_size(2)
        .min_idle(2)
        .checkout_timeout(deadline)
        .statement_timeout(deadline)
        .connect_timeout(deadline)
        .build()
        .unwrap();
    while pool.ready().await.is_err() {}
    proxy.go_silent();
    let answers = tokio::time::timeout(
        Duration::from_secs(60),
        join_all((0..6).map(|_| pool.batch_execute("SELECT 1"))),
    );
    for error in answers.await.unwrap().into_iter().map(Result::unwrap_err) {
        assert!(error.is_unavailable() || error.kind() == ErrorKind::OutcomeUnknown, "{error:?}");
    }
    proxy.come_back();
    let refilled =
        async { while pool.batch_execute("SELECT 1").await.is_err() || pool.status().size < 2 {} };
    tokio::time::timeout(Duration::from_secs(60), refilled).await.unwrap();
}

#[tokio::test]
async fn a_lost_reply_to_commit_is_an_unknown_outcome() {
    let (server, proxy, url) = behind_a_proxy();
    let pool = builder(&url).build().unwrap();
    proxy.trap("COMMIT", Moment::BeforeReply, Fault::Cut);
    let error =
        pool.transaction(|| pool.execute("INSERT INTO items VALUES (1)", &[])).await.unwrap_err();
    assert!(
        error.kind() == ErrorKind::OutcomeUnknown && error.to_string().contains("outcome unknown"),
        "{error:?}"
    );
    assert!(server_tests::wait::eventually(|| server.psql("SELECT count(*) FROM items") == "1"));
    assert_eq!(pool.status().retries, 0);
}

#[tokio::test]
async fn exactly_once_is_right_while_the_first_commit_is_still_in_flight() {
    let (server, proxy, url) = behind_a_proxy();
    // COMMIT runs this, which holds it up until the pool's check is waiting for it.
    server.psql(
        "CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
             WHILE NEW.id = 1 AND NOT EXISTS (SELECT FROM pg_locks WHERE NOT granted) LOOP PERFORM pg_sleep(0.01); END LOOP;
             IF NEW.id = 1 AND current_setting('test.commit') = 'fails' THEN RAISE 'too late'; END IF;
             RETURN NULL;
         END $$;
         CREATE CONSTRAINT TRIGGER stall AFTER INSERT ON items INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION stall()",
    );
    for (commit, winner) in [("works", 1), ("fails", 2)] {
        let pool = builder(&format!("{url}?options=-c%20test.commit%3D{commit}")).build().unwrap();
        let attempts = AtomicUsize::new(0);
        let transaction = pool.transaction_with().exactly_once().run(|| async {
            let attempt = attempts.fetch_add(1, Relaxed) as i32 + 1;
            pool.execute("INSERT INTO items VALUES ($1)", &[&attempt]).await?;
            Ok::<_, Error>(attempt)
        });
        let cut_during_commit = async {
            while server.psql("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'")
                == "0"
            {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
            proxy.cut_all();
        };
        assert_eq!(tokio::join!(transaction, cut_during_commit).0.unwrap(), winner);
        assert_eq!(
            server.psql("WITH gone AS (DELETE FROM items RETURNING id) SELECT id FROM gone"),
            winner.to_string()
        );
    }
}

#[tokio::test]
async fn a_lone_statement_is_repeated_only_if_it_is_marked_safe() {
    let (_server, proxy, url) = behind_a_proxy();
    let pool = builder(&url).build().unwrap();
    proxy.trap("marker", Moment::BeforeReply, Fault::Cut);
    assert_eq!(
        pool.batch_execute("SELECT 'marker'").await.unwrap_err().kind(),
        ErrorKind::OutcomeUnknown
    );
    proxy.trap("marker", Moment::BeforeReply, Fault::Cut);
    pool.idempotent(|| pool.batch_execute("SELECT 'marker'")).await.unwrap();
    assert_eq!(pool.status().retries, 1);
}
