//! PgBouncer in session mode, which applies start-up parameters with SET.

use crate::client::Client;
use crate::{HASTY, builder, on_each, pool};
use scopepool::{ErrorKind, scope};
use server_tests::pgbouncer::PgBouncer;
use server_tests::postgres::{PostgresServer, psql};

on_each!(every_owner_gets_the_first_ones_settings, transactions_and_timeouts_work);

fn in_session_mode(server: &PostgresServer) -> PgBouncer {
    PgBouncer::start_with(
        server,
        "pool_mode = session\nignore_startup_parameters = extra_float_digits",
    )
}

async fn every_owner_gets_the_first_ones_settings<D: Client>() {
    let server = PostgresServer::start();
    server.psql("CREATE DATABASE shop ENCODING LATIN1 TEMPLATE template0");
    server.psql("ALTER DATABASE shop SET timezone = 'Asia/Tokyo'");
    let bouncer = in_session_mode(&server);
    let in_shop = |url: String| url.replace("/postgres?", "/shop?");
    let pool =
        pool::<D>(&in_shop(bouncer.url() + "?application_name=it%27s%20mine&pgbouncer=false"));
    let state = "SELECT concat_ws(' ', length('é'), current_setting('application_name'), \
                 current_setting('timezone'), current_setting('datestyle'), pg_backend_pid()) AS it";
    let first = D::it(&pool, state).await.unwrap();
    assert!(first.starts_with("1 it's mine"), "{first}");
    D::batch(&pool, "CREATE TABLE words (word text)").await.unwrap();
    for meddling in
        ["SELECT 1", "SET application_name = other; SET datestyle = German", "RESET ALL"]
    {
        scope(D::batch(&pool, meddling)).await.unwrap();
        D::batch(&pool, "INSERT INTO words VALUES ('é')").await.unwrap();
        assert_eq!(D::it(&pool, state).await.unwrap(), first, "after {meddling}");
    }
    assert_eq!(psql(&in_shop(server.url() + "?"), "SELECT max(length(word)) FROM words"), "1");
}

async fn transactions_and_timeouts_work<D: Client>() {
    let server = PostgresServer::start();
    server.psql("CREATE TABLE items (id int)");
    let bouncer = in_session_mode(&server);
    let pool = builder::<D>(&bouncer.url()).statement_timeout(HASTY * 4).build().unwrap();
    let backend = || D::it(&pool, "SELECT pg_backend_pid()::text AS it");
    let before = backend().await.unwrap();
    let insert = || pool.transaction(|| D::batch(&pool, "INSERT INTO items VALUES (1)"));
    pool.transaction_with().exactly_once().run(insert).await.unwrap();
    let slow = D::batch(&pool, "SELECT pg_sleep(300)").await.unwrap_err();
    assert_eq!((slow.kind, backend().await.unwrap()), (Some(ErrorKind::StatementTimeout), before));
    assert_eq!(server.psql("SELECT count(*) FROM items"), "1");
}
