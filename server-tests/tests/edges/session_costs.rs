//! What a declared session costs, with a schema for each tenant and behind a transaction pooler.

use crate::client::{Client, Told};
use crate::on_each;
use crate::sessions::{AWKWARD, NOTES, SCHEMA, WHO, bad_sessions, notes_of, tenant};
use crate::sessions::{builder, pool};
use futures::future::join_all;
use scopepool::{Pool, Reset, Session, scope};
use server_tests::pgbouncer::PgBouncer;
use server_tests::postgres::{PostgresServer, psql};
use server_tests::proxy::Proxy;

on_each!(
    it_costs_no_round_trip,
    tenants_that_recur_prepare_nothing_again,
    behind_a_pooler_it_reaches_no_other_client,
    behind_a_pooler_it_fails_closed,
    behind_a_pooler_a_lone_batch_has_committed_when_it_returns,
);

/// The least of several tries, since the first prepares and a pause has the reset sent alone.
pub async fn round_trips<D: Client>(
    pool: &Pool<D>,
    proxy: &Proxy,
    request: impl AsyncFn() -> Result<(), Told>,
) -> usize {
    let mut least = usize::MAX;
    for _ in 0..20 {
        let before = proxy.round_trips();
        scope(request()).await.unwrap();
        // This waits for a reset that is not deferred, and sends nothing.
        drop(pool.conn().await.unwrap());
        least = least.min(proxy.round_trips() - before);
    }
    least
}

async fn it_costs_no_round_trip<D: Client>() {
    let server = PostgresServer::start();
    psql(&server.url(), SCHEMA);
    let proxy = Proxy::start(server.port());
    let pool = pool::<D>(&format!("{}?sslmode=disable", server.url_via(proxy.port())));
    let read = async || D::it(&pool, NOTES).await.map(drop);
    let three = async || read().await.and(read().await).and(read().await);
    let transactions = async || pool.transaction(&three).await.and(pool.transaction(&three).await);
    assert_eq!(extra_cost(&pool, &proxy, &three).await, 0);
    assert_eq!(extra_cost(&pool, &proxy, transactions).await, 0);
    let alternating =
        async || notes_of(&pool, "a").await.and(notes_of(&pool, "b").await).and(read().await);
    let undeclared = round_trips(&pool, &proxy, three).await;
    assert_eq!(round_trips(&pool, &proxy, alternating).await, undeclared);
}

async fn extra_cost<D: Client>(
    pool: &Pool<D>,
    proxy: &Proxy,
    request: impl AsyncFn() -> Result<(), Told>,
) -> usize {
    let declared = async || pool.with_session(tenant("a"), request()).await;
    round_trips(pool, proxy, declared).await - round_trips(pool, proxy, &request).await
}

async fn tenants_that_recur_prepare_nothing_again<D: Client>() {
    let server = PostgresServer::start();
    // The same names have other shapes and other types in each schema.
    psql(
        &server.url(),
        "CREATE SCHEMA a; CREATE TYPE a.mood AS ENUM ('fine'); CREATE TABLE a.t (it text, m a.mood);
         CREATE SCHEMA b; CREATE TYPE b.mood AS ENUM ('ill', 'fine'); CREATE TABLE b.t (m b.mood, n int, it text);
         INSERT INTO a.t (it) VALUES ('a'); INSERT INTO b.t (it) VALUES ('b')",
    );
    let proxy = Proxy::start(server.port());
    let pool = pool::<D>(&format!("{}?sslmode=disable", server.url_via(proxy.port())));
    let of = |schema| Session::new().set("search_path", schema);
    let reads = async |schema: &'static str| {
        for sql in ["SELECT * FROM t", "SELECT it FROM t", "SELECT *, 1 FROM t"] {
            assert_eq!(pool.with_session(of(schema), D::it(&pool, sql)).await?, schema);
        }
        Ok(())
    };
    let both = async || reads("a").await.and(reads("b").await);
    assert_eq!(round_trips(&pool, &proxy, both).await, 6);
    for schema in ["a", "b", "a", "b"] {
        // It runs once, so a stale statement or type would fail it.
        let update = pool.transaction_with().run_once(D::with_mood(&pool, "UPDATE t SET m = $1"));
        pool.with_session(of(schema), update).await.unwrap();
    }
    assert_eq!(psql(&server.url(), "SELECT a.t.m, b.t.m FROM a.t, b.t"), "fine|fine");
}

/// One backend for all clients, so that a stranger gets the pool's.
fn behind_pooler<D: Client>() -> (Pool<D>, PgBouncer, PostgresServer) {
    let server = PostgresServer::start();
    psql(&server.url(), SCHEMA);
    let bouncer = PgBouncer::start(&server, 1);
    let pool = builder::<D>(&format!("{}?pgbouncer=true", bouncer.url())).reset(Reset::Always);
    (pool.build().unwrap(), bouncer, server)
}

async fn behind_a_pooler_it_reaches_no_other_client<D: Client>() {
    let (pool, bouncer, _server) = behind_pooler::<D>();
    let stranger = || assert_eq!(psql(&bouncer.url(), WHO), "postgres/");
    let request = async |name: &'static str| {
        let own = format!("{name}1");
        assert_eq!(D::it(&pool, NOTES).await.unwrap(), own);
        stranger();
        D::batch(&pool, "SELECT 1 / (count(*) = 1)::int FROM notes").await.unwrap();
        D::batch(&pool, "SELECT 1 / 0").await.unwrap_err();
        stranger();
        let body = || async {
            assert_eq!(notes_of(&pool, "c").await?, "");
            pool.transaction(|| D::batch(&pool, "SELECT 1 / 0")).await.unwrap_err();
            let count =
                pool.run(async |raw| D::query_integer(raw, "SELECT count(*) FROM notes").await);
            assert_eq!(count.await?, Some(1));
            D::it(&pool, NOTES).await
        };
        for _ in 0..2 {
            assert_eq!(pool.transaction(body).await.unwrap(), own);
            stranger();
        }
        assert_eq!(D::it(&pool, NOTES).await.unwrap(), own);
    };
    join_all(["a", "b"].map(|name| scope(pool.with_session(tenant(name), request(name))))).await;
    let leaves = || async { notes_of(&pool, "a").await.map(|_| D::it(&pool, WHO))?.await };
    assert_eq!(pool.transaction(leaves).await.unwrap(), "postgres/");
    for value in AWKWARD {
        let shown = pool.with_session(tenant(value), D::it(&pool, WHO)).await.unwrap();
        assert_eq!(shown, format!("pg_monitor/{value}"));
    }
    stranger();
}

async fn behind_a_pooler_it_fails_closed<D: Client>() {
    let (pool, _bouncer, server) = behind_pooler::<D>();
    let isolation = tenant("a").set("default_transaction_isolation", "serializable");
    for (session, name) in bad_sessions().into_iter().chain([(isolation, "default_transaction")]) {
        let told =
            pool.with_session(session, D::batch(&pool, "DELETE FROM notes")).await.unwrap_err();
        assert!(told.words.contains(name) && !told.words.contains("hunter2"), "{told:?}");
    }
    for sql in ["COMMIT; DELETE FROM notes", "DO $$ BEGIN COMMIT; DELETE FROM notes; END $$"] {
        pool.with_session(tenant("a"), D::batch(&pool, sql)).await.unwrap_err();
    }
    scope(async {
        D::batch(&pool, "BEGIN; DELETE FROM notes").await.unwrap();
        drop(notes_of(&pool, "a").await);
        D::batch(&pool, "ROLLBACK").await.unwrap();
    })
    .await;
    let delete =
        pool.run(async |raw| D::run_sql(raw, "DELETE FROM notes WHERE tenant = 'b'").await);
    pool.with_session(tenant("a"), delete).await.unwrap();
    assert_eq!(psql(&server.url(), NOTES), "a1,b1");
}

async fn behind_a_pooler_a_lone_batch_has_committed_when_it_returns<D: Client>() {
    let (pool, _bouncer, server) = behind_pooler::<D>();
    server.psql("ALTER TABLE notes ADD UNIQUE (body) DEFERRABLE INITIALLY DEFERRED");
    let open = "SELECT count(*) FROM pg_stat_activity WHERE state LIKE 'idle in transaction%'";
    let batch = async |sql: &str| {
        let result = pool.with_session(tenant("a"), D::batch(&pool, sql)).await;
        assert_eq!(server.psql(open), "0", "{sql:.80}");
        result.map_err(|told| told.sqlstate)
    };
    let insert = |body: &str| format!("INSERT INTO notes (body) VALUES ('{body}')");
    batch(&insert("a2")).await.unwrap();
    assert_eq!(server.psql(NOTES), "a1,a2,b1");
    scope(async {
        batch(&format!("{} -- {}", insert("a3"), "x".repeat(1 << 20))).await.unwrap();
        batch(&format!("{}; {}", insert("a4"), insert("a5"))).await.unwrap();
        batch("-- nothing").await.unwrap();
        // Only the commit finds the duplicate.
        assert_eq!(batch(&insert("a1")).await, Err(Some("23505".into())));
        assert_eq!(batch("SELECT 1 / 0").await, Err(Some("22012".into())));
        assert_eq!(D::it(&pool, WHO).await.unwrap(), "postgres/");
        assert_eq!(server.psql(NOTES), "a1,a2,a3,a4,a5,b1");
    })
    .await;
}
