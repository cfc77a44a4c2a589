//! A write inside `on_replica` is an error, whichever server would have served it.

use crate::client::Client;
use crate::cluster::*;
use crate::{on_each, until};
use scopepool::postgres::Postgres;
use scopepool::{Error, ErrorKind, Pool, ReplicaState, scope};
use server_tests::pgbouncer::PgBouncer;

on_each!(no_server_takes_one, nor_does_a_primary_behind_a_pooler,);

const WRITES: [&str; 10] = [
    INSERT,
    "/* why */ DELETE FROM notes",
    "CREATE TABLE more (id int)",
    "SELECT add_note()",
    "WITH it AS (INSERT INTO notes DEFAULT VALUES) SELECT 1",
    "SELECT nextval('notes_id_seq')",
    "SELECT * FROM notes FOR UPDATE",
    "SELECT * INTO more FROM notes",
    "SET LOCAL app.x = 1; SELECT add_note()",
    "CALL note()",
];

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T, Error>, case: &str) {
    let error = result.expect_err(case);
    assert!(
        error.kind() == ErrorKind::Misuse && error.to_string().contains("on_replica"),
        "{case}: {error:?}"
    );
}

async fn assert_all_refused<D: Client>(db: &Pool<D>) {
    for sql in WRITES {
        let write = || D::batch(db, sql);
        assert_refused(db.on_replica(write()).await, sql);
        assert_refused(db.on_replica(db.transaction(write)).await, sql);
        assert_refused(db.on_replica(db.transaction_with().read_only().run(write)).await, sql);
        assert_refused(db.transaction(|| db.on_replica(write())).await, sql);
        let swallowed = db.transaction(|| async { Ok::<_, Error>(db.on_replica(write()).await) });
        assert_eq!(swallowed.await.unwrap_err().kind(), ErrorKind::RolledBack, "{sql}");
    }
    let raw = || db.on_replica(db.run(async |raw| D::run_sql(raw, INSERT).await));
    assert_refused(db.transaction(raw).await, "run");

    // A function that might write, and does not, leaves the caller free to.
    let around = || async {
        let before = read(db, "SELECT count_notes() AS it").await;
        D::batch(db, INSERT).await?;
        assert_eq!(read(db, "SELECT count_notes() AS it").await, before + 1);
        db.transaction(|| D::batch(db, "DELETE FROM notes")).await?;
        db.on_replica(D::it(db, "SELECT count_notes() AS it")).await
    };
    assert_eq!(db.transaction(around).await.unwrap(), 0);
}

async fn no_server_takes_one<D: Client>() {
    let cluster = Cluster::start();
    let db = &serving(cluster.builder::<D>().max_size(1)).await;
    let logins = || {
        let pids = "SELECT array_agg(pid ORDER BY pid) FROM pg_stat_activity WHERE usename = 'app'";
        [&cluster.primary, &cluster.standbys[0], &cluster.standbys[1]].map(|it| it.psql(pids))
    };
    let raw = || db.on_replica(db.run(async |raw| D::run_sql(raw, INSERT).await));
    db.ready().await.unwrap();
    let before = logins();
    assert_all_refused(db).await;
    assert_refused(raw().await, "run on a replica");

    (0..2).for_each(|standby| cluster.pause_replay(standby));
    scope(async {
        D::batch(db, INSERT).await.unwrap();
        assert_eq!(read(db, PORT).await, port(&cluster.primary));
        assert_refused(raw().await, "run on the primary");
        assert_all_refused(db).await;
        D::batch(db, INSERT).await.unwrap();
    })
    .await;
    assert_eq!(logins(), before, "a connection was retired");
    assert_eq!(cluster.primary.psql(ROWS), "1");

    assert_all_refused(&builder::<D>(&url(cluster.primary.port())).build().unwrap()).await;
    let sandboxed = builder::<D>(&url(cluster.primary.port())).sandboxed().build().unwrap();
    assert_all_refused(&sandboxed).await;
    D::batch(&sandboxed, INSERT).await.unwrap();
    sandboxed.close().await;

    let promoted = &cluster.standbys[0];
    promoted.promote();
    let alone = builder::<D>(&url(cluster.primary.port())).replica(D::at(&url(promoted.port())));
    let alone = &serving(alone.max_replica_lag(None)).await;
    until(async || states(alone) == [ReplicaState::Serving]).await;
    assert_eq!(read(alone, PORT).await, port(promoted));
    assert_refused(alone.on_replica(D::batch(alone, WRITES[4])).await, "promoted");
}

async fn nor_does_a_primary_behind_a_pooler<D: Client>() {
    let cluster = Cluster::start();
    let poolers = [&cluster.primary, &cluster.standbys[0]].map(|it| PgBouncer::start(it, 2));
    let [primary, replica] = poolers.each_ref().map(|it| format!("{}?pgbouncer=true", it.url()));
    let db = &serving(builder::<D>(&primary).replica(D::at(&replica))).await;
    let fails_on_primary = "SELECT 1 / pg_is_in_recovery()::int";
    db.on_replica(D::batch(db, fails_on_primary)).await.unwrap();
    cluster.pause_replay(0);
    scope(async {
        D::batch(db, "SELECT add_note()").await.unwrap();
        assert!(db.on_replica(D::batch(db, fails_on_primary)).await.is_err());
        for sql in &WRITES[..9] {
            assert_refused(db.on_replica(D::batch(db, sql)).await, sql);
        }
        db.on_replica(D::batch(db, "SELECT count_notes()")).await.unwrap();
        D::batch(db, INSERT).await.unwrap();
    })
    .await;
    assert_eq!(cluster.primary.psql(ROWS), "2");
}

#[tokio::test]
async fn a_copy_is_refused_unsent() {
    let database = server_tests::postgres::database();
    let db = builder::<Postgres>(&database.url()).build().unwrap();
    assert_refused(db.on_replica(db.copy_in("COPY notes FROM STDIN")).await, "COPY");
    assert_eq!(db.status().size, 0);
}
