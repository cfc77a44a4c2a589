//! Commits whose answer nobody hears: the caller has gone, or the reply was lost.

use crate::client::{Client, Told};
use crate::{on_each, pool, until};
use scopepool::{ErrorKind, Pool, scope};
use server_tests::postgres::{Database, PostgresServer, database, psql};
use server_tests::proxy::{Fault, Moment, Proxy};
use std::pin::pin;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

on_each!(
    the_hooks_run_though_the_caller_is_dropped_during_commit,
    a_lone_statement_whose_reply_is_lost_has_an_unknown_outcome,
);

/// A COMMIT waits for advisory lock 1, and then fails if a negative number was written.
fn with_gate() -> Database {
    let database = database();
    database.psql(
        "CREATE TABLE items (id int);
         CREATE FUNCTION gate() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
             PERFORM pg_advisory_xact_lock(1);
             IF new.id < 0 THEN RAISE 'negative'; END IF;
             RETURN NULL;
         END $$;
         CREATE CONSTRAINT TRIGGER gate AFTER INSERT ON items INITIALLY DEFERRED
             FOR EACH ROW EXECUTE FUNCTION gate()",
    );
    database
}

async fn write<D: Client>(
    pool: &Pool<D>,
    id: i32,
    log: UnboundedSender<&'static str>,
) -> Result<(), Told> {
    let note = |words| {
        let log = log.clone();
        async move { log.send(words).unwrap() }
    };
    pool.after_commit(note("committed"))?;
    pool.after_undo(note("undone"))?;
    D::batch(pool, &format!("INSERT INTO items VALUES ({id})")).await
}

async fn the_hooks_run_though_the_caller_is_dropped_during_commit<D: Client>() {
    const AT_THE_GATE: &str = "count(*) = 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'advisory'";
    let database = with_gate();
    let url = database.url();
    let (pool, porter) = (pool::<D>(&url), pool::<D>(&url));
    for id in [1, -1, 2, -2, 3, -3] {
        let (log, mut lines) = unbounded_channel();
        let caller = async {
            let (body, with) = (write(&pool, id, log), pool.transaction_with());
            match id.abs() {
                1 => with.run_once(body).await,
                2 => scope(with.exactly_once().run_once(body)).await,
                _ => {
                    let transaction = with.begin().await?;
                    transaction.run(body).await?;
                    Ok(transaction.commit().await?)
                }
            }
        };
        scope(async {
            D::batch(&porter, "SELECT pg_advisory_lock(1)").await.unwrap();
            tokio::select! {
                ended = Box::pin(caller) => panic!("it passed the gate: {ended:?}"),
                () = pin!(until(&url, AT_THE_GATE)) => {}
            }
        })
        .await;
        let mut ran = Vec::new();
        while lines.recv_many(&mut ran, 3).await > 0 {}
        assert_eq!(ran, if id > 0 { ["committed"] } else { ["undone"] });
    }
    assert_eq!(database.psql("SELECT array_agg(id ORDER BY id) FROM items"), "{1,2,3}");
}

async fn a_lone_statement_whose_reply_is_lost_has_an_unknown_outcome<D: Client>() {
    let server = PostgresServer::start();
    let (url, proxy) = (server.url(), Proxy::start(server.port()));
    psql(&url, "CREATE TABLE items (id int)");
    let pool = pool::<D>(&url.replace(&server.port().to_string(), &proxy.port().to_string()));
    let lose_reply = |needle| proxy.trap(needle, Moment::BeforeReply, Fault::Cut);

    lose_reply("VALUES (1)");
    let lone = D::batch(&pool, "INSERT INTO items VALUES (1)").await;
    lose_reply("VALUES (2)");
    let scoped = scope(D::batch(&pool, "INSERT INTO items VALUES (2)")).await;
    lose_reply("VALUES (3)");
    let raw = pool.run(async |raw| D::run_sql(raw, "INSERT INTO items VALUES (3)").await).await;
    for result in [lone, scoped, raw.map_err(Told::from)] {
        assert_eq!(result.unwrap_err().kind, Some(ErrorKind::OutcomeUnknown));
    }
    until(&url, "count(*) = 3 FROM items").await;

    let trap = lose_reply("SELECT 4");
    pool.idempotent(|| D::batch(&pool, "SELECT 4")).await.unwrap();
    assert!(trap.has_sprung());

    // The ledger's look at its table comes before BEGIN, so the transaction simply runs again.
    let trap = lose_reply("WHERE token = ''");
    let once = pool.transaction_with().exactly_once();
    once.run(|| D::batch(&pool, "INSERT INTO items VALUES (5)")).await.unwrap();
    assert!(trap.has_sprung());
}
