//! What only looks like state or DDL costs nothing, and is not refused.

use crate::client::Client;
use crate::session_costs::round_trips;
use crate::{builder, on_each, pool};
use futures::future::join_all;
use scopepool::elastic;
use server_tests::pgbouncer::PgBouncer;
use server_tests::postgres::{PostgresServer, database};
use server_tests::proxy::Proxy;

on_each!(
    names_and_keywords_are_no_calls,
    a_backlog_reads_the_catalog_once_for_each_connection,
    ddl_in_a_trigger_empties_no_cache,
    what_is_local_passes_a_pooler,
);

const SCHEMA: &str = "
    CREATE TABLE users (id serial, login text DEFAULT 'a'); INSERT INTO users DEFAULT VALUES;
    CREATE FUNCTION login() RETURNS text LANGUAGE sql AS $$ SELECT set_config('app.user', 'a', false) $$;
    CREATE FUNCTION \"cast\"() RETURNS text LANGUAGE sql AS $$ SELECT login() $$;
    CREATE FUNCTION delete() RETURNS text LANGUAGE sql AS $$ SELECT login() $$";
const HARMLESS: [&str; 4] = [
    "SELECT login FROM users",
    "SELECT CAST(id AS text) FROM users",
    "DELETE FROM users WHERE id < 0",
    "INSERT INTO users DEFAULT VALUES RETURNING currval('users_id_seq')",
];

async fn names_and_keywords_are_no_calls<D: Client>() {
    let database = database();
    database.psql(SCHEMA);
    // As PostGIS's topology has.
    database.psql(
        "CREATE FUNCTION count_of(users) RETURNS int STABLE LANGUAGE plpgsql AS $$ BEGIN EXECUTE 'SELECT'; RETURN 1; END $$;
         CREATE CAST (users AS int) WITH FUNCTION count_of; ALTER EXTENSION plpgsql ADD FUNCTION count_of",
    );
    let pool = pool::<D>(&database.url());
    for sql in HARMLESS {
        let held = elastic(async { D::batch(&pool, sql).await.map(|()| pool.status().in_use) });
        assert_eq!(held.await, Ok(0), "{sql}");
    }
}

async fn a_backlog_reads_the_catalog_once_for_each_connection<D: Client>() {
    let server = PostgresServer::start();
    server.set("log_statement", "all");
    let pool = builder::<D>(&server.url()).max_size(2).build().unwrap();
    let answers = join_all((0..50).map(|_| D::it(&pool, "SELECT 'a' AS it"))).await;
    assert!(answers.iter().all(Result::is_ok));
    let looks = server.log().matches("has_table_privilege").count();
    assert!((1..=2).contains(&looks), "{looks}");
}

async fn ddl_in_a_trigger_empties_no_cache<D: Client>() {
    let server = PostgresServer::start();
    server.psql(
        "CREATE TABLE events (at timestamp CHECK (at IS NULL));
         CREATE FUNCTION route() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
             IF NEW.at IS NOT NULL THEN EXECUTE format('ALTER TABLE %I OWNER TO postgres', 'events'); END IF;
             RETURN NEW; END $$;
         CREATE TRIGGER route BEFORE INSERT ON events FOR EACH ROW EXECUTE FUNCTION route();
         CREATE FUNCTION year(at timestamp) RETURNS int IMMUTABLE RETURN extract(year FROM at)",
    );
    let proxy = Proxy::start(server.port());
    let pool = pool::<D>(&format!("{}?sslmode=disable", server.url_via(proxy.port())));
    let insert = "INSERT INTO events DEFAULT VALUES RETURNING 'a' AS it";
    assert_eq!(round_trips(&pool, &proxy, async || D::it(&pool, insert).await.map(drop)).await, 1);

    let year = || D::it(&pool, "SELECT year('2030-01-01')::text AS it");
    year().await.unwrap();
    server.set("log_statement", "all");
    year().await.unwrap();
    assert!(server.log().contains("year(") && !server.log().contains("DISCARD PLANS"));
}

async fn what_is_local_passes_a_pooler<D: Client>() {
    let server = PostgresServer::start();
    server.psql(SCHEMA);
    let bouncer = PgBouncer::start(&server, 2);
    let pool = pool::<D>(&bouncer.url());
    for sql in HARMLESS.into_iter().chain([
        "DO $$ BEGIN EXECUTE format('SET LOCAL %I = %L', 'app.x', 'a'); END $$",
        "DO $$ BEGIN EXECUTE 'SET LOCAL ' || 'app.x = 1'; END $$",
        "DO $$ BEGIN EXECUTE 'CREATE TEMP TABLE ' || 't ()'; EXECUTE 'DROP TABLE ' || 't'; END $$",
    ]) {
        assert_eq!(D::batch(&pool, sql).await, Ok(()), "{sql}");
    }
}
