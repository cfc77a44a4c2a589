//! A read sees the writes before it, whatever hides them and whoever made them.

use crate::client::Client;
use crate::cluster::*;
use crate::{on_each, until};
use futures::StreamExt;
use scopepool::postgres::Postgres;
use scopepool::{ErrorKind, Pool, scope};
use server_tests::pgbouncer::PgBouncer;

on_each!(
    a_write_outside_a_scope_is_seen,
    a_write_that_no_text_shows_is_seen_or_refused,
    a_read_of_the_primary_is_no_write,
    a_standby_that_has_just_been_promoted_takes_no_write,
);

const HIDING_PLACES: &str = "SET ROLE app;
    CREATE VIEW noting AS SELECT add_note() AS it;
    CREATE FUNCTION stable_note() RETURNS bigint STABLE LANGUAGE plpgsql AS 'BEGIN RETURN add_note(); END';
    CREATE FUNCTION plus(bigint, text) RETURNS bigint LANGUAGE sql AS 'SELECT add_note()';
    CREATE OPERATOR ### (LEFTARG = bigint, RIGHTARG = text, FUNCTION = plus);
    CREATE TABLE guarded AS SELECT 1::bigint AS it;
    ALTER TABLE guarded ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
    CREATE POLICY audited ON guarded USING (add_note() > 0)";
const HIDDEN: [&str; 4] = [
    "SELECT it FROM noting",
    "SELECT stable_note() AS it",
    "SELECT 1 ### 'x' AS it",
    "TABLE guarded",
];

fn with_hiding_places() -> Cluster {
    let cluster = Cluster::start();
    cluster.primary.psql(HIDING_PLACES);
    let has_them = "SELECT count(*) FROM pg_policy";
    for standby in &cluster.standbys {
        assert!(server_tests::wait::eventually(|| standby.psql(has_them) == "1"));
    }
    cluster
}

async fn a_write_outside_a_scope_is_seen<D: Client>() {
    let cluster = Cluster::start();
    (0..2).for_each(|standby| cluster.pause_replay(standby));
    let mut rows = 0;
    for (way, reader) in (0..5).flat_map(|way| (0..4).map(move |reader| (way, reader))) {
        // A scope waits for no other scope, and for no other task.
        if reader == 3 && matches!(way, 2 | 3) || (way, reader) == (3, 1) || (way, reader) == (3, 2)
        {
            continue;
        }
        let db = &serving(cluster.builder::<D>().max_replica_lag(None)).await;
        let other = db.clone();
        match way {
            0 => D::batch(db, INSERT).await,
            1 => db.transaction(|| D::batch(db, INSERT)).await,
            2 => tokio::spawn(async move { D::batch(&other, INSERT).await }).await.unwrap(),
            3 => scope(D::batch(db, INSERT)).await,
            _ => {
                let by_hand = db.transaction_with().begin().await.unwrap();
                by_hand.run(D::batch(db, INSERT)).await.and(by_hand.commit().await)
            }
        }
        .unwrap();
        rows += 1;
        let (other, read_only) = (db.clone(), db.transaction_with().read_only());
        let seen = match reader {
            0 => read(db, ROWS).await,
            1 => db.on_replica(read_only.run(|| D::it(db, ROWS))).await.unwrap(),
            2 => tokio::spawn(async move { read(&other, ROWS).await }).await.unwrap(),
            _ => scope(read(db, ROWS)).await,
        };
        assert_eq!(seen, rows, "written in way {way}, and read in way {reader}");
        let other = db.clone();
        let bystander = tokio::spawn(scope(async move { read(&other, PORT).await }));
        assert!(cluster.is_standby(bystander.await.unwrap()));
    }
    let db = &serving(cluster.builder::<D>().max_replica_lag(None)).await;
    D::batch(db, INSERT).await.unwrap();
    cluster.resume_replay(0);
    until(async || read(db, PORT).await == port(&cluster.standbys[0])).await;
}

async fn a_write_that_no_text_shows_is_seen_or_refused<D: Client>() {
    let cluster = with_hiding_places();
    let db = &serving(cluster.builder::<D>().max_replica_lag(None)).await;
    (0..2).for_each(|standby| cluster.pause_replay(standby));
    let mut rows = 0;
    for (sql, way) in HIDDEN.into_iter().flat_map(|sql| (0..4).map(move |way| (sql, way))) {
        scope(async {
            match way {
                0 => D::it(db, sql).await.map(drop),
                1 => D::batch(db, sql).await,
                2 => D::all(db, sql).await.map(drop),
                _ => db.transaction(|| D::it(db, sql)).await.map(drop),
            }
            .unwrap();
            rows += 1;
            assert_eq!(read(db, ROWS).await, rows, "{sql} in way {way}");
            let lone = db.on_replica(D::it(db, sql)).await;
            for refused in [lone, db.transaction(|| db.on_replica(D::it(db, sql))).await] {
                assert_eq!(refused.unwrap_err().kind(), ErrorKind::Misuse, "{sql}");
            }
        })
        .await;
    }
}

async fn a_read_of_the_primary_is_no_write<D: Client>() {
    let cluster = Cluster::start();
    let db = &serving(cluster.builder::<D>().max_replica_lag(None)).await;
    (0..2).for_each(|standby| cluster.pause_replay(standby));
    cluster.primary.psql(INSERT);
    scope(async {
        assert_eq!(D::it(db, ROWS).await.unwrap(), 1);
        assert_eq!(D::all(db, ROWS).await.unwrap(), [1]);
        assert_eq!(db.transaction(|| D::it(db, ROWS)).await.unwrap(), 1);
        assert_eq!((read(db, ROWS).await, db.position().await.unwrap()), (0, None));
    })
    .await;
}

async fn a_standby_that_has_just_been_promoted_takes_no_write<D: Client>() {
    let cluster = with_hiding_places();
    let standby = &cluster.standbys[0];
    let builder = builder::<D>(&url(cluster.primary.port())).replica(D::at(&url(standby.port())));
    // No probe finds out.
    let seldom = std::time::Duration::from_secs(3600);
    let db = &serving(builder.max_size(1).replica_check_every(seldom)).await;
    assert_eq!(read(db, PORT).await, port(standby));
    standby.promote();
    for sql in HIDDEN {
        assert_eq!(db.on_replica(D::it(db, sql)).await.unwrap_err().kind(), ErrorKind::Misuse);
    }
    assert_eq!(standby.psql(ROWS), "0");
}

#[tokio::test]
async fn a_hidden_write_is_seen_after_a_dropped_stream_and_behind_a_pooler() {
    let cluster = with_hiding_places();
    let pooler = PgBouncer::start(&cluster.primary, 2);
    let behind = builder::<Postgres>(&format!("{}?pgbouncer=true", pooler.url()));
    let replica = Postgres::at(&url(cluster.standbys[0].port()));
    let (direct, behind): (Pool<Postgres>, _) =
        (cluster.pool().await, serving(behind.replica(replica)).await);
    (0..2).for_each(|standby| cluster.pause_replay(standby));
    scope(async {
        let mut rows = direct.query_stream(HIDDEN[0], &[]).await.unwrap();
        rows.next().await.unwrap().unwrap();
        drop(rows);
        assert_eq!(read(&direct, ROWS).await, 1);
    })
    .await;
    // The second time, the statement's types are known.
    for rows in [2, 3] {
        scope(async {
            Postgres::it(&behind, HIDDEN[0]).await.unwrap();
            assert_eq!(read(&behind, ROWS).await, rows);
        })
        .await;
    }
}
