//! URLs, sockets, TLS and logins.

use crate::{builder, text};
use scopepool::postgres::{Credentials, Postgres};
use scopepool::{ErrorKind, Pool};
use server_tests::postgres::{PASSWORD, PostgresServer, Tls, USER};
use std::sync::{Arc, Mutex};

/// "tls", "plain", or the error's words.
async fn outcome(url: &str) -> String {
    let pool = builder(url).build().unwrap();
    match pool.ready().await {
        Ok(()) => text(&pool, "SELECT CASE WHEN ssl THEN 'tls' ELSE 'plain' END FROM pg_stat_ssl WHERE pid = pg_backend_pid()").await,
        Err(error) => format!("{error:?}"),
    }
}

#[tokio::test]
async fn every_way_to_write_the_address_works() {
    let server = PostgresServer::start();
    server.psql("CREATE ROLE odd LOGIN PASSWORD 'p@ss /w''d'");
    let (port, dir) = (server.port(), server.socket_dir().display());
    for url in [
        format!("postgres://odd:p%40ss%20%2Fw'd@127.0.0.1:{port}/postgres"),
        format!(" postgresql://{USER}:{PASSWORD}@localhost:{port}/postgres\r\n"),
        format!("host=127.0.0.1 port={port} user=odd password='p@ss /w\\'d' dbname=postgres\n"),
        format!("host={dir} port={port} user={USER} password={PASSWORD}"),
        format!("postgres://{USER}:{PASSWORD}@/postgres?host={dir}&port={port}"),
    ] {
        assert_eq!(outcome(&url).await, "plain", "{url}");
    }
}

#[tokio::test]
async fn a_wrong_password_or_database_is_rejected_in_the_servers_words() {
    let server = PostgresServer::start();
    let at = format!("127.0.0.1:{}", server.port());
    for (url, words, code) in [
        (
            format!("postgres://{USER}:hunter2@{at}/postgres"),
            "password authentication failed",
            "28P01",
        ),
        (format!("postgres://{USER}:{PASSWORD}@{at}/absent"), "\"absent\" does not exist", "3D000"),
    ] {
        let pool = builder(&url).build().unwrap();
        let error = pool.conn().await.unwrap_err();
        assert_eq!((error.kind(), error.sqlstate()), (ErrorKind::Rejected, Some(code)));
        assert!(error.to_string().contains(words), "{error}");
        assert!(!format!("{error:?} {pool:?} {:?}", pool.driver()).contains("hunter2"));
    }
}

#[tokio::test]
async fn each_sslmode_means_what_it_does_in_libpq() {
    let (offered, required, none) = (
        PostgresServer::start_with_tls(Tls::Offered),
        PostgresServer::start_with_tls(Tls::Required),
        PostgresServer::start(),
    );
    let ca = format!("sslrootcert={}", offered.ca_path().display());
    let wrong_ca = format!("sslrootcert={}", required.ca_path().display());
    for (server, host, options, expected) in [
        (&offered, "127.0.0.1", "sslmode=disable".to_owned(), "plain"),
        (&offered, "127.0.0.1", "sslmode=allow".to_owned(), "plain"),
        (&required, "127.0.0.1", "sslmode=allow".to_owned(), "tls"),
        (&required, "127.0.0.1", "sslmode=disable".to_owned(), "Rejected"),
        (&offered, "127.0.0.1", "sslmode=prefer".to_owned(), "tls"),
        (&none, "127.0.0.1", "sslmode=prefer".to_owned(), "plain"),
        (&offered, "127.0.0.1", "sslmode=require".to_owned(), "tls"),
        (&none, "127.0.0.1", "sslmode=require".to_owned(), "Rejected"),
        (&offered, "127.0.0.1", format!("sslmode=require&{wrong_ca}"), "Rejected"),
        (&offered, "127.0.0.1", format!("sslmode=verify-ca&{ca}"), "tls"),
        (&offered, "localhost", format!("sslmode=verify-ca&{wrong_ca}"), "Rejected"),
        (&offered, "localhost", format!("sslmode=verify-full&{ca}"), "tls"),
        (&offered, "127.0.0.1", format!("sslmode=verify-full&{ca}"), "Rejected"),
        (&none, "localhost", format!("sslmode=verify-full&{ca}"), "Rejected"),
    ] {
        let found = outcome(&format!(
            "postgres://{USER}:{PASSWORD}@{host}:{}/postgres?hostaddr=127.0.0.1&{options}",
            server.port()
        ))
        .await;
        assert!(found.starts_with(expected), "{host} {options}: {found}");
    }

    let limit = std::time::Duration::from_millis(500);
    let pool = builder(&format!("{}?sslmode=require", required.url()))
        .statement_timeout(limit)
        .build()
        .unwrap();
    let cancelled_over_tls = pool.batch_execute("SELECT pg_sleep(300)").await.unwrap_err();
    assert_eq!(
        (cancelled_over_tls.kind(), cancelled_over_tls.sqlstate()),
        (ErrorKind::StatementTimeout, Some("57014"))
    );
}

#[tokio::test]
async fn new_connections_use_a_rotated_password() {
    let server = PostgresServer::start();
    server.psql("CREATE ROLE app LOGIN");
    let password = Arc::new(Mutex::new(""));
    let vault = password.clone();
    let fetch =
        move || std::future::ready(Ok(Credentials::password(*vault.lock().unwrap()).user("app")));
    let pool = Pool::builder(Postgres::from_url(&server.url()).unwrap().credentials(fetch))
        .build()
        .unwrap();
    for next in ["first", "second"] {
        server.psql(&format!("ALTER ROLE app PASSWORD '{next}'"));
        *password.lock().unwrap() = next;
        pool.pause().await;
        pool.resume();
        assert_eq!(text(&pool, "current_user").await, "app");
    }
}
