//! Servers that do not say how far they have come, or whose answer means nothing.

use crate::client::Client;
use crate::cluster::*;
use crate::{on_each, until};
use scopepool::ReplicaState::{Down, Lagging, Serving};
use scopepool::postgres::Postgres;
use scopepool::{ErrorKind, scope};
use server_tests::postgres::Shutdown;
use server_tests::wait::eventually;
use std::time::Duration;

on_each!(a_quiet_primary_is_made_to_send_what_another_has_not_committed);

async fn a_quiet_primary_is_made_to_send_what_another_has_not_committed<D: Client>() {
    let cluster = Cluster::start();
    let db = &cluster.pool::<D>().await;
    let other = builder::<Postgres>(&url(cluster.primary.port())).build().unwrap();
    let other = other.conn().await.unwrap();
    let last_ended = || cluster.primary.psql("SELECT txid_snapshot_xmax(txid_current_snapshot())");
    scope(async {
        D::batch(db, INSERT).await.unwrap();
        other.batch_execute(&format!("BEGIN; {INSERT}")).await.unwrap();
        let (before, began) = (last_ended(), std::time::Instant::now());
        // It commits nothing, and puts the scope's position past what the primary has sent.
        D::batch(db, "DELETE FROM notes WHERE false").await.unwrap();
        until(async || cluster.is_standby(read(db, PORT).await)).await;
        println!("On a standby after {:?}", began.elapsed());
        assert_ne!(last_ended(), before, "the server was left to flush its log by itself");
        assert_eq!(read(db, ROWS).await, 1);
    })
    .await;
}

#[tokio::test]
async fn a_lag_that_a_living_primary_hides_is_too_much() {
    let cluster = Cluster::start();
    let builder = || cluster.builder::<Postgres>().max_replica_lag(Duration::from_secs(1));
    let probes = "SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity
                  WHERE usename = 'app' AND query ~ 'pg_postmaster_start_time' AND query_start > backend_start + '50ms'";
    let function = "FUNCTION pg_current_wal_insert_lsn()";
    let ways = [
        (
            format!("REVOKE ALL ON {function} FROM public"),
            format!("GRANT ALL ON {function} TO public"),
        ),
        // Only the probe has to log in again.
        ("ALTER ROLE app CONNECTION LIMIT 0".into(), "ALTER ROLE app CONNECTION LIMIT -1".into()),
    ];
    for (blind, cure) in ways {
        let db = &serving(builder()).await;
        let writer = db.conn().await.unwrap();
        writer.execute(ROWS, &[]).await.unwrap();
        (0..2).for_each(|standby| cluster.pause_replay(standby));
        cluster.primary.psql(&blind);
        until(async || cluster.primary.psql(probes) != "0").await;
        until(async || {
            writer.execute(INSERT, &[]).await.unwrap();
            states(db) == [Lagging; 2]
        })
        .await;
        drop(writer);
        let other = db.clone();
        let reader = tokio::spawn(scope(async move { read(&other, PORT).await }));
        assert_eq!(reader.await.unwrap(), port(&cluster.primary));
        if blind.starts_with("REVOKE") {
            assert_eq!(read(&builder().build().unwrap(), PORT).await, port(&cluster.primary));
        }
        cluster.primary.psql(&cure);
        (0..2).for_each(|standby| cluster.resume_replay(standby));
        until(async || states(db) == [Serving; 2]).await;
        db.close().await;
    }
}

#[tokio::test]
async fn a_standby_that_has_started_as_a_primary_gets_no_reads() {
    let mut cluster = Cluster::start();
    let builder = builder::<Postgres>(&url(cluster.primary.port())).max_replica_lag(None);
    let db = &serving(builder.replica(Postgres::at(&url(cluster.standbys[0].port())))).await;
    let stray = &mut cluster.standbys[0];
    let signal = stray.psql("SHOW data_directory") + "/standby.signal";
    stray.stop(Shutdown::Fast);
    std::fs::remove_file(signal).unwrap();
    stray.start_again();
    // Its log is now further than the primary's, on the same timeline.
    stray.psql("CREATE TABLE filler AS SELECT generate_series(1, 50000)");
    let probes = "SELECT count(*) FROM pg_stat_activity WHERE usename = 'app' AND query_start > backend_start + '300ms'";
    until(async || stray.psql(probes) != "0").await;
    assert_eq!(states(db), [Down]);
    assert_eq!(read(db, PORT).await, port(&cluster.primary));

    // The primary itself may be named as a replica.
    let own = || url(cluster.primary.port());
    serving(crate::cluster::builder::<Postgres>(&own()).replica(Postgres::at(&own()))).await;
}

/// Aurora has none of these functions.
#[tokio::test]
async fn a_replica_that_cannot_tell_its_progress_is_named_with_the_cause() {
    let cluster = Cluster::start();
    for name in ["pg_stat_get_wal_receiver", "pg_last_wal_replay_lsn", "pg_control_recovery"] {
        cluster.primary.psql(&format!("REVOKE ALL ON FUNCTION {name}() FROM public"));
        let may_call = format!("SELECT has_function_privilege('app', '{name}()', 'execute')");
        assert!(cluster.standbys.iter().all(|it| eventually(|| it.psql(&may_call) == "f")));
        let builder = cluster.builder::<Postgres>().replica_fallback(false);
        let strict = builder.checkout_timeout(Duration::from_secs(1)).build().unwrap();
        let db = &cluster.builder::<Postgres>().build().unwrap();
        let error = db.ready().await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Rejected);
        assert!(
            error.to_string().contains(name) && error.to_string().contains("replica-"),
            "{error}"
        );
        assert_eq!(read(db, PORT).await, port(&cluster.primary));
        drop(strict.ready().await);
        let error = strict.on_replica(Postgres::it(&strict, PORT)).await.unwrap_err();
        assert!(error.to_string().contains(name), "{error}");
        cluster.primary.psql(&format!("GRANT ALL ON FUNCTION {name}() TO public"));
    }
}
