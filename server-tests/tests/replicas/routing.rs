//! Which server a read goes to.

use crate::client::Client;
use crate::cluster::*;
use crate::{on_each, soon, until};
use futures::future::join_all;
use scopepool::ReplicaState::{Down, Lagging, Serving};
use scopepool::{
    Error, ErrorKind, Isolation, Pool, Position, Session, elastic, isolated, lend, scope,
};
use server_tests::postgres::{PostgresServer, Shutdown};
use std::collections::BTreeSet;
use std::time::Duration;
use tokio::sync::Barrier;

on_each!(
    reads_go_to_a_replica_in_every_wrapper,
    a_scope_sees_each_kind_of_its_own_writes,
    a_position_is_carried_to_another_pool,
    neither_order_of_primary_and_replica_deadlocks,
    a_replica_that_lags_or_is_down_gets_no_reads,
);
on_each!(state_keeps_a_scope_on_its_server: postgres Postgres);
on_each!(a_wrong_replica_is_named: postgres Postgres);
on_each!(the_pools_controls_reach_every_server: postgres Postgres);

async fn reads_go_to_a_replica_in_every_wrapper<D: Client>() {
    let cluster = Cluster::start();
    let db = &cluster.builder::<D>().require_session(false).build().unwrap();
    let primary = port(&cluster.primary);
    let here = || D::it(db, PORT);
    let read_only = || db.transaction_with().read_only();
    let tenant = || Session::new().set("app.tenant", "7");
    let with_tenant =
        "SELECT (current_setting('app.tenant') = '7')::int * inet_server_port()::bigint AS it";
    let lent = async {
        let db = db.clone();
        tokio::spawn(lend().run(async move { D::it(&db, PORT).await })).await.unwrap()
    };
    let on_replica = [
        db.on_replica(here()).await,
        db.on_replica(scope(here())).await,
        elastic(db.on_replica(here())).await,
        scope(db.on_replica(isolated(here()))).await,
        db.on_replica(read_only().run(|| db.transaction(here))).await,
        db.on_replica(db.with_session(tenant(), D::it(db, with_tenant))).await,
        db.with_session(tenant(), db.on_replica(D::it(db, with_tenant))).await,
        db.on_replica(async { D::it_on(&mut db.conn().await?, PORT).await }).await,
        db.on_replica(db.run(async |raw| Ok(D::query_integer(raw, PORT).await?.unwrap()))).await,
        db.on_replica(D::all(db, PORT)).await.map(|ports| ports[0]),
        scope(db.on_replica(lent)).await,
    ];
    for (case, port) in on_replica.into_iter().enumerate() {
        assert!(cluster.is_standby(port.unwrap()), "case {case}");
    }
    let sandboxed = cluster.builder::<D>().sandboxed().build().unwrap();
    let on_primary = [
        here().await,
        read_only().run(here).await,
        db.transaction(|| db.on_replica(here())).await,
        db.transaction(|| db.on_replica(read_only().run(here))).await,
        db.on_replica(db.transaction(here)).await,
        db.on_replica(read_only().isolation(Isolation::Serializable).run(here)).await,
        sandboxed.on_replica(D::it(&sandboxed, PORT)).await,
        scope(async { db.on_replica(here()).await.and(here().await) }).await,
    ];
    assert_eq!(on_primary.map(Result::unwrap), [primary; 8]);

    let db = &cluster.pool::<D>().await;
    let mut busy = db.on_replica(db.conn()).await.unwrap();
    let busy_port = D::it_on(&mut busy, PORT).await.unwrap();
    for _ in 0..10 {
        let port = read(db, PORT).await;
        assert!(cluster.is_standby(port) && port != busy_port);
    }
}

async fn a_scope_sees_each_kind_of_its_own_writes<D: Client>() {
    let cluster = Cluster::start();
    let db = &cluster.pool::<D>().await;
    (0..2).for_each(|standby| cluster.pause_replay(standby));
    let raw = || db.run(async |raw| D::run_sql(raw, INSERT).await);
    let (unflushed, mut rows) = (format!("SET LOCAL synchronous_commit = off; {INSERT}"), 0);
    for case in 0..26 {
        let write = async {
            match case / 2 {
                0 => D::batch(db, INSERT).await,
                1 => D::it(db, "SELECT add_note() AS it").await.map(drop),
                2 => D::batch(db, &format!("WITH it AS ({INSERT}) SELECT 1")).await,
                3 => D::batch(db, "CALL note()").await,
                4 => db.transaction(|| D::batch(db, INSERT)).await,
                5 => db.transaction(|| db.transaction(raw)).await,
                6 => db.transaction_with().exactly_once().run(raw).await,
                7 => raw().await,
                8 => D::run_sql(&mut *db.lock_owned().await?, INSERT)
                    .await
                    .map_err(|it| panic!("{it}")),
                9 => isolated(D::batch(db, INSERT)).await,
                10 => D::batch(db, INSERT).await.and(db.release()).map(drop),
                11 => {
                    let owned = db.transaction_with().begin().await?;
                    owned.run(D::batch(db, INSERT)).await?;
                    tokio::spawn(owned.commit()).await.unwrap()
                }
                _ => db.transaction(|| D::batch(db, &unflushed)).await,
            }
        };
        let request = async {
            assert_eq!(read(db, ROWS).await, 0, "case {case} begins on a replica");
            write.await.unwrap();
            rows += 1;
            assert_eq!(read(db, ROWS).await, rows, "case {case}");
            let in_transaction = db.transaction_with().read_only().run(|| D::it(db, ROWS));
            assert_eq!(db.on_replica(in_transaction).await.unwrap(), rows, "case {case}");
            assert_eq!(isolated(read(db, ROWS)).await, rows, "case {case}");
        };
        let request = Box::pin(request);
        if case % 2 == 0 { scope(request).await } else { elastic(request).await }
    }

    scope(async {
        let mut earlier = db.on_replica(db.conn()).await.unwrap();
        let clone = db.conn().await.unwrap();
        let elsewhere = clone.operation(scopepool::driver::Effect::Plain);
        let write =
            async move { { elsewhere }.send(|raw| Box::pin(D::run_sql(raw, INSERT))).await };
        tokio::spawn(write).await.unwrap().unwrap();
        assert_eq!(D::it_on(&mut earlier, ROWS).await.unwrap(), rows + 1);
        let outside = earlier.clone();
        let outside = tokio::spawn(async move { outside.lock().await.map(drop) });
        assert_eq!(outside.await.unwrap().unwrap_err().kind(), ErrorKind::Conflict);
        assert_eq!(earlier.lock().await.err().unwrap().kind(), ErrorKind::Conflict);

        cluster.resume_replay(1);
        until(async || read(db, PORT).await == port(&cluster.standbys[1])).await;
        assert_eq!(read(db, ROWS).await, rows + 1);
    })
    .await;
}

async fn a_position_is_carried_to_another_pool<D: Client>() {
    let cluster = Cluster::start();
    let (writer, reader) = (&cluster.pool::<D>().await, &cluster.pool::<D>().await);
    let plain = &builder::<D>(&url(cluster.primary.port())).build().unwrap();
    (0..2).for_each(|standby| cluster.pause_replay(standby));
    assert_eq!(
        scope(async { (read(writer, ROWS).await, writer.position().await.unwrap()) }).await,
        (0, None)
    );

    let mut latest = None;
    for (rows, db) in [(1, writer), (2, plain)] {
        let write = async { D::batch(db, INSERT).await.and(db.position().await) };
        let cookie = format!("{}\n", scope(write).await.unwrap().unwrap());
        latest = Some(cookie.parse::<Position>().unwrap());
        assert_eq!(read(reader, ROWS).await, 0);
        assert_eq!(reader.with_position(latest, read(reader, ROWS)).await, rows);
        assert_eq!(
            reader.on_replica(reader.with_position(latest, D::it(reader, ROWS))).await.unwrap(),
            rows
        );
    }
    let given_inside = || reader.with_position(latest, D::it(reader, ROWS));
    assert_eq!(
        reader.on_replica(reader.transaction_with().read_only().run(given_inside)).await.unwrap(),
        2
    );
    assert_eq!(scope(reader.with_position(latest, reader.position())).await.unwrap(), latest);
    let too_early = writer.transaction(|| writer.position()).await.unwrap_err();
    assert_eq!(too_early.kind(), ErrorKind::Misuse);

    cluster.resume_replay(0);
    reader
        .with_position(latest, async {
            until(async || read(reader, PORT).await == port(&cluster.standbys[0])).await;
            assert_eq!(read(reader, ROWS).await, 2);
        })
        .await;
}

async fn neither_order_of_primary_and_replica_deadlocks<D: Client>() {
    let cluster = Cluster::start();
    let replica = D::at(&url(cluster.standbys[0].port()));
    let builder = builder::<D>(&url(cluster.primary.port())).replica(replica).max_size(2);
    let db = &serving(builder).await;
    let step = |on_replica| async move {
        let answer = D::it(db, "SELECT 1::bigint AS it FROM pg_sleep(0.005)");
        if on_replica { db.on_replica(answer).await } else { answer.await }.unwrap()
    };
    let requests = (0..60).map(|number| {
        isolated(async move {
            match number % 3 {
                0 => step(true).await + step(false).await,
                1 => step(false).await + step(true).await,
                _ => join_all([step(true), step(false)]).await.into_iter().sum(),
            }
        })
    });
    assert_eq!(soon(join_all(requests)).await, [2; 60]);

    // Here every connection is surely held before the second is asked for.
    let all_hold = &Barrier::new(4);
    let requests = [true, true, false, false].map(|first| {
        isolated(async move {
            step(first).await;
            all_hold.wait().await;
            step(!first).await
        })
    });
    assert_eq!(soon(join_all(requests)).await, [1; 4]);
    assert_eq!(db.status().timeouts + db.replica_status()[0].timeouts, 0);
}

async fn ports_of_reads<D: Client>(db: &Pool<D>) -> BTreeSet<i64> {
    join_all((0..8).map(|_| read(db, PORT))).await.into_iter().collect()
}

async fn a_replica_that_lags_or_is_down_gets_no_reads<D: Client>() {
    let mut cluster = Cluster::start();
    let most = Duration::from_secs(1);
    let db = &serving(cluster.builder::<D>().max_replica_lag(most)).await;
    let strict = cluster.builder::<D>().max_replica_lag(most).replica_fallback(false);
    let strict = &serving(strict.checkout_timeout(Duration::from_secs(3))).await;
    let [primary, first, second] =
        [&cluster.primary, &cluster.standbys[0], &cluster.standbys[1]].map(port);
    let reach =
        async |wanted| until(async || states(db) == wanted && states(strict) == wanted).await;
    assert_eq!(ports_of_reads(db).await, [first, second].into());

    cluster.pause_replay(0);
    D::batch(db, INSERT).await.unwrap();
    reach([Lagging, Serving]).await;
    assert_eq!(ports_of_reads(db).await, [second].into());
    assert!(db.replica_status()[0].lag.unwrap() > most);
    let snapshot = db.snapshot().to_string();
    assert!(snapshot.contains("pool \"default/replica-1\": lagging, lag "), "{snapshot}");

    cluster.standbys[1].stop(Shutdown::Immediate);
    assert_eq!(ports_of_reads(db).await, [primary].into());
    reach([Lagging, Down]).await;
    let error = strict.on_replica(D::it(strict, PORT)).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unreachable);
    for words in ["replica_fallback", "replica-1\": lagging", "replica-2\": down"] {
        assert!(error.to_string().contains(words), "{error}");
    }
    // A new pool has not seen it fall behind.
    let late = cluster.builder::<D>().max_replica_lag(most).build().unwrap();
    assert_eq!(read(&late, PORT).await, primary);

    cluster.resume_replay(0);
    cluster.standbys[1].start_again();
    reach([Serving, Serving]).await;
    until(async || ports_of_reads(strict).await == [first, second].into()).await;
}

async fn state_keeps_a_scope_on_its_server<D: Client>() {
    let cluster = Cluster::start();
    let db = &cluster.pool::<D>().await;
    let (set, setting) =
        ("SET app.tenant = 7", "SELECT current_setting('app.tenant')::bigint AS it");
    scope(async {
        for way in 0..3 {
            let hidden = || db.run(async |raw| D::run_sql(raw, set).await);
            let in_transaction = || db.transaction(|| D::batch(db, set));
            match way {
                0 => D::batch(db, set).await.unwrap(),
                1 => hidden().await.unwrap(),
                _ => in_transaction().await.unwrap(),
            }
            // By then only its state keeps it from a replica.
            let position = db.position().await.unwrap();
            let elsewhere = db.clone();
            let is_replayed = async move {
                let port = || {
                    elsewhere.with_position(
                        position,
                        read(&elsewhere, "SELECT pg_is_in_recovery()::int::bigint AS it"),
                    )
                };
                until(async || port().await == 1).await;
            };
            tokio::task::LocalSet::new()
                .run_until(async { tokio::task::spawn_local(is_replayed).await })
                .await
                .unwrap();
            assert_eq!(
                (read(db, setting).await, read(db, PORT).await),
                (7, port(&cluster.primary)),
                "{way}"
            );
            assert!(db.release().unwrap());
        }
        until(async || cluster.is_standby(read(db, PORT).await)).await;
    })
    .await;

    (0..2).for_each(|standby| cluster.pause_replay(standby));
    scope(async {
        db.on_replica(D::batch(db, set)).await.unwrap();
        assert_eq!(read(db, setting).await, 7);
        assert!(cluster.is_standby(read(db, PORT).await));
        isolated(D::batch(db, INSERT)).await.unwrap();
        // It can have its setting or its write, and is not given one in silence.
        let error: Error = db.on_replica(D::it(db, ROWS)).await.unwrap_err();
        assert!(error.to_string().contains("release()"), "{error}");
        assert_eq!(D::batch(db, set).await.unwrap_err().kind(), ErrorKind::Misuse);
        assert!(db.release().unwrap());
        assert_eq!(read(db, ROWS).await, 1);
    })
    .await;

    // A cursor ends with its transaction, and binds nothing.
    scope(async {
        let cursor = || D::batch(db, "DECLARE it CURSOR FOR SELECT 1");
        db.on_replica(db.transaction_with().read_only().run(cursor)).await.unwrap();
        D::batch(db, INSERT).await.unwrap();
        assert_eq!(read(db, ROWS).await, 2);
    })
    .await;
}

async fn a_wrong_replica_is_named<D: Client>() {
    let (cluster, stranger) = (Cluster::start(), PostgresServer::start());
    let primary = || builder::<D>(&url(cluster.primary.port()));
    let db = primary().replica(D::at(&stranger.url())).build().unwrap();
    db.ready().await.unwrap();
    until(async || states(&db) == [Down]).await;
    assert_eq!(read(&db, PORT).await, port(&cluster.primary));

    let wrong_password = url(cluster.standbys[0].port()).replace("app@", "postgres:hunter2@");
    let db = primary().replica(D::at(&wrong_password)).build().unwrap();
    let error = db.ready().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Rejected);
    assert!(error.to_string().contains("replica-1") && !format!("{error:?}").contains("hunter2"));
    assert_eq!(read(&db, PORT).await, port(&cluster.primary));
}

async fn the_pools_controls_reach_every_server<D: Client>() {
    let cluster = Cluster::start();
    let sessions = || {
        let count = "SELECT count(*) FROM pg_stat_activity WHERE usename = 'app'";
        [&cluster.primary, &cluster.standbys[0], &cluster.standbys[1]].map(|it| it.psql(count))
    };
    let hooked =
        cluster.builder::<D>().on_connect(|raw| Box::pin(D::run_sql(raw, "SET app.hook = 7")));
    let db = &serving(hooked).await;
    assert_eq!(read(db, "SELECT current_setting('app.hook')::bigint AS it").await, 7);
    db.resize(1).unwrap();
    ports_of_reads(db).await;
    until(async || sessions() == ["2"; 3]).await;
    db.pause().await;
    assert_eq!(sessions(), ["0"; 3]);
    db.resume();
    until(async || cluster.is_standby(read(db, PORT).await)).await;
    db.close().await;
    assert_eq!(sessions(), ["0"; 3]);
    assert_eq!(db.on_replica(D::it(db, PORT)).await.unwrap_err().kind(), ErrorKind::Closed);

    drop(cluster.pool::<D>().await);
    until(async || sessions() == ["0"; 3]).await;
}
