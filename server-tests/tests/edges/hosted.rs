//! The URLs that hosted services hand out, and servers that are reached through a tunnel.

use crate::client::Client;
use crate::{on_each, pool, until};
use scopepool::diesel::Diesel;
use scopepool::listen::Event;
use scopepool::postgres::Postgres;
use scopepool::sqlx::Sqlx;
use scopepool::{Config, ErrorKind, Pool};
use server_tests::pgbouncer::PgBouncer;
use server_tests::postgres::{PASSWORD, PostgresServer, Shutdown, Tls};
use server_tests::proxy::Proxy;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::io::BufStream;
use tokio::net::TcpStream;

on_each!(other_tools_parameters_have_their_meaning, a_primary_and_a_standby_are_told_by_recovery,);

const SLEEP: &str = "SELECT pg_sleep(90)::text AS it";

async fn other_tools_parameters_have_their_meaning<D: Client>() {
    let server = PostgresServer::start_with_tls(Tls::Offered);
    let url = |parameters: &str| format!("{}?{parameters}", server.url());
    let name = "SELECT current_setting('application_name') AS it";
    let tls = "SELECT ssl::text AS it FROM pg_stat_ssl WHERE pid = pg_backend_pid()";
    for (parameters, sql, expected) in [
        ("gssencmode=disable&client_encoding=UTF8&fallback_application_name=spare", name, "spare"),
        ("ApplicationName=shop&fallback_application_name=spare", name, "shop"),
        ("sslmode=no-verify", tls, "true"),
        ("ssl=require&pool_timeout=0&statement_cache_size=0", tls, "true"),
        ("statement_timeout=7000", "SELECT current_setting('statement_timeout') AS it", "7s"),
        ("currentSchema=a,public", "SELECT current_setting('search_path') AS it", "a,public"),
    ] {
        let pool = Pool::builder(D::at(&url(parameters)).unwrap()).build().unwrap();
        pool.ready().await.unwrap();
        // The second owner shows that a reset keeps it.
        for _ in 0..2 {
            assert_eq!(D::it(&pool, sql).await.unwrap(), expected, "{parameters}");
        }
    }
    let strict = format!("sslaccept=strict&sslrootcert={}", server.ca_path().display());
    let error = pool::<D>(&url(&strict)).ready().await.unwrap_err();
    assert!(error.kind() == ErrorKind::Rejected && error.to_string().contains("name"), "{error}");

    let limited = || Pool::builder(D::at(&url("connection_limit=3")).unwrap());
    let builders = [limited(), limited().config(Config::default()), limited().max_size(2)];
    assert_eq!(builders.map(|it| it.build().unwrap().status().max_size), [3, 3, 2]);
}

#[tokio::test]
async fn behind_a_pooler_the_pool_keeps_the_urls_statement_timeout() {
    let server = PostgresServer::start();
    let bouncer = PgBouncer::start(&server, 2);
    let pool = pool::<Postgres>(&format!("{}?pgbouncer=true&statement_timeout=300", bouncer.url()));
    assert_eq!(
        Postgres::it(&pool, SLEEP).await.unwrap_err().kind,
        Some(ErrorKind::StatementTimeout)
    );
}

async fn a_primary_and_a_standby_are_told_by_recovery<D: Client>() {
    let primary = PostgresServer::start();
    let mut standby = primary.start_replica();
    // It is still a primary, though `read-write` would pass it by.
    primary.set("default_transaction_read_only", "on");
    let [first, second] = [primary.port(), standby.port()];
    let reached = async |[one, other]: [u16; 2], wanted| {
        let hosts = format!("127.0.0.1:{one},127.0.0.1:{other}");
        let url = format!(
            "postgres://postgres:{PASSWORD}@{hosts}/postgres?target_session_attrs={wanted}"
        );
        let port = D::it(&pool(&url), "SELECT inet_server_port()::text AS it").await;
        port.unwrap().parse::<u16>().unwrap()
    };
    assert_eq!(reached([second, first], "primary").await, first);
    assert_eq!(reached([first, second], "standby").await, second);
    assert_eq!(reached([first, second], "prefer-standby").await, second);
    standby.stop(Shutdown::Fast);
    assert_eq!(reached([first, second], "prefer-standby").await, first);
}

#[tokio::test]
async fn a_silent_standby_leaves_time_for_the_primary() {
    let primary = PostgresServer::start();
    let silent = Proxy::start(primary.port());
    silent.go_silent();
    let hosts = format!("127.0.0.1:{},127.0.0.1:{}", primary.port(), silent.port());
    let wanted = "target_session_attrs=prefer-standby&connect_timeout=600";
    let pool =
        pool::<Postgres>(&format!("postgres://postgres:{PASSWORD}@{hosts}/postgres?{wanted}"));
    pool.ready().await.unwrap();
}

macro_rules! through_a_hook {
    ($($name:ident $driver:ident),*) => {mod a_hook_supplies_every_stream { use super::*; $(
        #[tokio::test]
        async fn $name() {
            let server = PostgresServer::start_with_tls(Tls::Required);
            let (port, asked) = (server.port(), Arc::new(Mutex::new(Vec::new())));
            let tunnel = |host: &str, parameters: &str| {
                let url = format!("postgres://postgres:{PASSWORD}@{host}:1/postgres?{parameters}");
                let asked = asked.clone();
                let driver = $driver::from_url(&url).unwrap().dial_with(move |host, named_port| {
                    asked.lock().unwrap().push((host.clone(), named_port));
                    async move {
                        if host == "closed.invalid" {
                            return Err("the tunnel is down".into());
                        }
                        // It sends nothing until it is flushed, as an SSH channel may not.
                        Ok(BufStream::new(TcpStream::connect(("127.0.0.1", port)).await?))
                    }
                });
                Pool::builder(driver).max_size(1).checkout_timeout(crate::PATIENCE)
            };
            let pool = tunnel("db.invalid", "sslmode=require").build().unwrap();
            let mut listener = pool.listener().listen(["a"]).await.unwrap();
            $driver::batch(&pool, "NOTIFY a").await.unwrap();
            assert!(matches!(listener.recv().await, Some(Event::Notification(_))));

            let (url, sleepers) = (server.url(), "(SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep')");
            let (sleeps, has_stopped) = (format!("{sleepers} = 1"), format!("{sleepers} = 0"));
            tokio::select! {
                _ = $driver::it(&pool, SLEEP) => panic!("it ended"),
                () = until(&url, &sleeps) => {}
            }
            until(&url, &has_stopped).await;
            let all = std::mem::take(&mut *asked.lock().unwrap());
            assert!(all.len() >= 3 && all.iter().all(|it| *it == ("db.invalid".to_owned(), 1)), "{all:?}");

            // The certificate is checked against the URL's name, wherever the stream leads.
            let verify = format!("sslmode=verify-full&sslrootcert={}", server.ca_path().display());
            tunnel("localhost", &verify).build().unwrap().ready().await.unwrap();
            for (builder, kind, words) in [
                (tunnel("db.invalid", &verify), ErrorKind::Rejected, "name"),
                (tunnel("%2Fcloud", "sslmode=require"), ErrorKind::Rejected, "needs a host's name"),
                (tunnel("closed.invalid", "").checkout_timeout(Duration::from_secs(1)), ErrorKind::Unreachable, "tunnel is down"),
            ] {
                let error = builder.build().unwrap().ready().await.unwrap_err();
                assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
            }
        }
    )*}};
}
through_a_hook!(postgres Postgres, sqlx Sqlx, diesel Diesel);
