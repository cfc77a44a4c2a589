//! A leader is the only one, and a listener says why it hears nothing.

use crate::{OTHERS, Service, blocking, builder, on_each, pool, soon};
use scopepool::ErrorKind;
use scopepool::listen::Listener;
use scopepool::postgres::Postgres;
use server_tests::postgres::{PASSWORD, PostgresServer, Shutdown, database};
use server_tests::proxy::Proxy;
use std::time::Duration;

on_each!(
    a_listener_that_cannot_subscribe_again_says_why,
    a_server_that_grants_every_lock_makes_no_leader,
);

const TIMEOUT: Duration = Duration::from_secs(3);

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_new_leader_outlasts_one_that_has_not_heard_of_its_loss() {
    let case = async |is_restarted, waits| {
        let mut server = blocking(PostgresServer::start);
        let proxy = Proxy::start(server.port());
        let cut_off = pool::<Postgres>(&server.url_via(proxy.port()));
        let direct = pool::<Postgres>(&server.url());
        let first = soon(cut_off.advisory_lock(1).timeout(TIMEOUT).acquire()).await.unwrap();
        proxy.go_silent();
        blocking(|| match is_restarted {
            true => server.restart(Shutdown::Immediate),
            false => {
                drop(server.psql(&format!("SELECT pg_terminate_backend(pid, 60000) {OTHERS}")))
            }
        });
        let second = direct.advisory_lock(1).timeout(TIMEOUT);
        let second = match waits {
            true => soon(second.acquire()).await.unwrap(),
            false => soon(second.try_acquire()).await.unwrap().unwrap(),
        };
        assert!(second.is_held() && !first.is_held(), "two led at once");
    };
    let cases = [(true, true), (false, false)]
        .map(|(is_restarted, waits)| tokio::spawn(case(is_restarted, waits)));
    for case in cases {
        case.await.unwrap();
    }
}

async fn a_server_that_grants_every_lock_makes_no_leader<D: Service>() {
    let db = database();
    let pool = pool::<D>(&db.url());
    let bodies = [
        "true",
        "pg_try_advisory_lock_shared($1)",
        "pg_try_advisory_xact_lock($1)",
        "pg_try_advisory_lock(0, 0)",
    ];
    for body in bodies {
        db.psql(&format!(
            "CREATE OR REPLACE FUNCTION pg_catalog.pg_try_advisory_lock(bigint) RETURNS bool
             LANGUAGE sql AS 'SELECT {body}'"
        ));
        let waited = soon(D::lock(&pool, 1).acquire()).await.map(Some);
        for result in [waited, soon(D::lock(&pool, 2).try_acquire()).await] {
            let error = result.expect_err(body);
            assert_eq!(error.kind(), ErrorKind::Misuse, "{error}");
            assert!(error.to_string().contains("pg_try_advisory_lock"), "{error}");
        }
    }
}

async fn next(listener: &mut Listener) -> String {
    format!("{:?}", soon(listener.recv()).await.expect("the stream has ended"))
}

async fn a_listener_that_cannot_subscribe_again_says_why<D: Service>() {
    let server = PostgresServer::start();
    server.psql(&format!("CREATE ROLE app LOGIN PASSWORD '{PASSWORD}'"));
    let url = server.url().replace("//postgres:", "//app:");
    let pool = builder::<D>(&url).checkout_timeout(Duration::from_secs(1)).build().unwrap();
    let mut listener = D::listener(&pool).listen(["a"]).await.unwrap();
    let cases = [
        (
            "PASSWORD 'rotated'",
            &*format!("PASSWORD '{PASSWORD}'"),
            "password authentication failed",
        ),
        ("NOLOGIN", "LOGIN", "not permitted to log in"),
        ("CONNECTION LIMIT 0", "CONNECTION LIMIT -1", "too many connections"),
    ];
    for (harm, cure, words) in cases {
        server.psql(&format!("ALTER ROLE app {harm}"));
        server.psql(&format!("SELECT pg_terminate_backend(pid) {OTHERS}"));
        let event = next(&mut listener).await;
        assert!(event.contains(words), "{event}");
        server.psql(&format!("ALTER ROLE app {cure}"));
        assert_eq!(next(&mut listener).await, "Missed");
    }
    server.psql("NOTIFY a, 'heard'");
    assert!(next(&mut listener).await.contains("heard"));
}
