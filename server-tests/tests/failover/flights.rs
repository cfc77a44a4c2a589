//! A connection that is cut inside the flight of a reset, a BEGIN and a statement.

use crate::transfers::{Transfers, create_tables};
use scopepool::Pool;
use scopepool::diesel::Diesel;
use scopepool::driver::SqlDriver;
use scopepool::postgres::Postgres;
use server_tests::postgres::PostgresServer;
use server_tests::proxy::{Fault, Moment, Proxy};
use std::time::Duration;

/// The end of the reset, and the start of the Bind that follows it in a transaction.
const COMBINED: &[u8] = b"end\0\0\0\0\0\0\0E\0\0\0\x09\0\0\0\0\0B";

async fn cut_at_each_byte<D: SqlDriver>(driver: fn(&str) -> D) {
    let server = PostgresServer::start();
    // Hundreds of logins with a password would take most of the time.
    server.write("pg_hba.conf", "local all all trust\nhost all all 127.0.0.1/32 trust\n");
    server.psql("SELECT pg_reload_conf()");
    let proxy = Proxy::start(server.port());
    let builder = Pool::builder(driver(&server.url_via(proxy.port()))).max_size(4);
    let pool = builder.checkout_timeout(Duration::from_secs(90)).build().unwrap();
    create_tables(&pool).await;
    let transfers = Transfers::start(&pool, false);
    for (moment, at_least) in [(Moment::InRequest as fn(_) -> _, 400), (Moment::InReply, 150)] {
        for spared in 0.. {
            let trap = proxy.trap(COMBINED, moment(spared), Fault::Cut);
            for waited in (0..).take_while(|_| trap.whole_length().is_none()) {
                assert!(waited < 10_000, "no flight has the bytes that the trap waits for");
                transfers.progress(1).await;
            }
            if trap.whole_length() <= Some(spared) {
                assert!(spared > at_least, "{:?} is past the end", moment(spared));
                break;
            }
        }
    }
    assert_eq!(transfers.counts().1, 0, "no COMMIT was cut, so no outcome is unknown");
    transfers.audit(&pool).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_cut_at_each_byte_loses_and_doubles_nothing() {
    cut_at_each_byte(|url| Postgres::from_url(url).unwrap()).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn nor_does_it_on_diesel() {
    cut_at_each_byte(|url| Diesel::from_url(url).unwrap()).await;
}
