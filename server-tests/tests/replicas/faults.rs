//! 32 tasks write and read back, and 32 more transfer money, while the servers fail.

use crate::client::Client;
use crate::cluster::*;
use crate::transfers::{Transfers, create_tables};
use crate::{on_each, soon, until};
use scopepool::ReplicaState::Serving;
use scopepool::{Error, Pool, Position, elastic, scope};
use server_tests::postgres::{PostgresServer, Shutdown};
use server_tests::proxy::Proxy;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::task::JoinSet;

on_each!(
    paused_replay_and_restarts_lose_no_read,
    recovery_conflicts_lose_no_read,
    a_promotion_loses_no_read,
    a_read_that_dies_runs_again_elsewhere,
);
on_each!(a_restarted_standby_is_not_trusted_with_what_it_had: postgres Postgres);
on_each!(a_standby_on_the_old_timeline_is_not_taken_for_up_to_date: postgres Postgres);

/// Bounds the load if a test never stops it.
const MOST_REQUESTS: i64 = 100_000;

#[derive(Default)]
struct Tally {
    is_stopped: AtomicBool,
    /// Reads linger on a standby, so that replay meets them.
    is_slow: AtomicBool,
    /// How many reads that had to see a write were served by each port.
    served: Mutex<BTreeMap<i64, usize>>,
    /// The first thing that went wrong.
    failure: Mutex<Option<String>>,
}

struct Load {
    tally: Arc<Tally>,
    tasks: JoinSet<()>,
    transfers: Transfers,
}

impl Tally {
    async fn read_back<D: Client>(&self, db: &Pool<D>, id: i64, kind: u8) -> Result<(), Error> {
        let mut sql =
            format!("SELECT count(*) * inet_server_port() AS it FROM notes WHERE id = {id}");
        if self.is_slow.load(Ordering::Relaxed) {
            sql += " AND pg_sleep(0.3 * pg_is_in_recovery()::int) IS NOT NULL";
        }
        let port = match kind {
            0 => db.on_replica(D::it(db, &sql)).await?,
            1 => db.on_replica(D::all(db, &sql)).await?[0],
            _ => db.on_replica(db.transaction_with().read_only().run(|| D::it(db, &sql))).await?,
        };
        if port == 0 {
            self.failure.lock().unwrap().get_or_insert(format!("a read missed note {id}"));
        }
        *self.served.lock().unwrap().entry(port).or_default() += 1;
        Ok(())
    }

    /// Writes and reads back in one scope, and then in another that is given the position.
    async fn request<D: Client>(&self, db: &Pool<D>, id: i64, seed: u64) -> Result<(), Error> {
        let mut random = fastrand::Rng::with_seed(seed);
        let (kinds, pauses) =
            ([(); 3].map(|()| random.u8(..3)), [(); 2].map(|()| random.u64(..250)));
        // The caller's own time, in which a replica may or may not catch up.
        let think = |which: usize| tokio::time::sleep(Duration::from_millis(pauses[which]));
        let insert = format!("INSERT INTO notes VALUES ({id})");
        let first = async {
            db.transaction_with().exactly_once().run(|| D::batch(db, &insert)).await?;
            self.read_back(db, id, kinds[0]).await?;
            db.release()?;
            think(0).await;
            self.read_back(db, id, kinds[1]).await?;
            db.idempotent(|| db.position()).await
        };
        let first = Box::pin(first);
        let position = if random.bool() { scope(first).await } else { elastic(first).await }?;
        let position: Position = position.unwrap().to_string().parse()?;
        think(1).await;
        db.with_position(position, self.read_back(db, id, kinds[2])).await
    }
}

impl Load {
    async fn start<D: Client>(db: &Pool<D>) -> Self {
        create_tables(db).await;
        let (tally, mut tasks) = (Arc::<Tally>::default(), JoinSet::new());
        for task in 0..32 {
            let (db, tally) = (db.clone(), tally.clone());
            tasks.spawn(async move {
                for id in task * MOST_REQUESTS..(task + 1) * MOST_REQUESTS {
                    if tally.is_stopped.load(Ordering::Relaxed) {
                        break;
                    } else if let Err(error) = Box::pin(tally.request(&db, id, id as u64)).await {
                        tally.failure.lock().unwrap().get_or_insert(format!("{error:?}"));
                    }
                }
            });
        }
        Self { tally, tasks, transfers: Transfers::start(db, true) }
    }

    /// Waits until each of these has served more reads.
    async fn served_by(&self, servers: &[&PostgresServer]) {
        self.tally.served.lock().unwrap().clear();
        until(async || {
            assert_eq!(*self.tally.failure.lock().unwrap(), None);
            let served = self.tally.served.lock().unwrap();
            servers.iter().all(|it| served.get(&port(it)).is_some_and(|count| *count >= 20))
        })
        .await;
        self.transfers.progress(20).await;
    }

    async fn audit<D: Client>(self, db: &Pool<D>) {
        self.tally.is_stopped.store(true, Ordering::Relaxed);
        soon(self.tasks.join_all()).await;
        assert_eq!(*self.tally.failure.lock().unwrap(), None);
        self.transfers.audit(db).await;
    }
}

async fn paused_replay_and_restarts_lose_no_read<D: Client>() {
    let mut cluster = Cluster::start();
    let db = serving(cluster.builder::<D>().max_size(8)).await;
    let load = Load::start(&db).await;
    load.served_by(&cluster.standbys.each_ref()).await;
    cluster.pause_replay(0);
    load.served_by(&[&cluster.standbys[1]]).await;
    cluster.pause_replay(1);
    for _ in 0..5 {
        load.served_by(&[&cluster.primary]).await;
    }
    (0..2).for_each(|standby| cluster.resume_replay(standby));
    for (standby, shutdown) in [(0, Shutdown::Immediate), (1, Shutdown::Fast)] {
        load.served_by(&cluster.standbys.each_ref()).await;
        cluster.standbys[standby].restart(shutdown);
    }
    load.served_by(&cluster.standbys.each_ref()).await;
    load.audit(&db).await;
}

async fn recovery_conflicts_lose_no_read<D: Client>() {
    let cluster = Cluster::start();
    cluster.standbys.iter().for_each(|it| it.set("max_standby_streaming_delay", "0"));
    let db = serving(cluster.builder::<D>().max_size(8)).await;
    let load = Load::start(&db).await;
    load.served_by(&cluster.standbys.each_ref()).await;
    load.tally.is_slow.store(true, Ordering::Relaxed);
    for standby in &cluster.standbys {
        until(async || {
            // Replay takes the same lock, and cancels every read that is in its way.
            cluster.primary.psql("BEGIN; LOCK notes; COMMIT; SELECT txid_current()");
            assert_eq!(*load.tally.failure.lock().unwrap(), None);
            standby.log().matches("due to conflict with recovery").count() >= 40
        })
        .await;
    }
    load.tally.is_slow.store(false, Ordering::Relaxed);
    load.served_by(&cluster.standbys.each_ref()).await;
    load.audit(&db).await;
}

async fn a_promotion_loses_no_read<D: Client>() {
    let mut cluster = Cluster::start();
    // With this right, a standby shows its timeline at once.
    cluster.primary.psql("GRANT pg_read_all_stats TO app");
    let address = Proxy::start(cluster.primary.port());
    let replicas = cluster.standbys.each_ref().map(|it| D::at(&url(it.port())));
    let builder = replicas
        .into_iter()
        .fold(builder::<D>(&url(address.port())), |it, replica| it.replica(replica));
    let db = serving(builder.max_size(8)).await;
    let load = Load::start(&db).await;
    load.served_by(&cluster.standbys.each_ref()).await;

    // An orderly stop sends the standbys all that was acknowledged.
    cluster.primary.stop(Shutdown::Fast);
    let [promoted, other] = &cluster.standbys;
    assert!(cluster.is_standby(read(&db, PORT).await));
    promoted.promote();
    assert!(cluster.is_standby(read(&db, PORT).await));
    address.set_upstream(promoted.port());
    load.served_by(&[promoted]).await;
    other.follow(promoted);
    load.served_by(&[promoted, other]).await;
    load.audit(&db).await;
}

/// Resolves once a statement with `pg_sleep` runs on the server.
async fn asleep_on(server: &PostgresServer) {
    let count = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'";
    until(async || server.psql(count) != "0").await;
}

async fn a_read_that_dies_runs_again_elsewhere<D: Client>() {
    let mut cluster = Cluster::start();
    cluster.standbys[0].set("max_standby_streaming_delay", "0");
    cluster.primary.psql(INSERT);
    let replica = D::at(&url(cluster.standbys[0].port()));
    let db = serving(builder::<D>(&url(cluster.primary.port())).replica(replica)).await;
    // A standby sends a row, and then sleeps until something stops it.
    let slow = "SELECT inet_server_port()::bigint AS it FROM notes, generate_series(0, 1) n
                WHERE pg_sleep(600 * n * pg_is_in_recovery()::int) IS NOT NULL";
    for fault in ["conflict", "kill", "crash"] {
        for kind in 0..4 {
            until(async || states(&db) == [Serving] && read(&db, ROWS).await == 1).await;
            let db = db.clone();
            let reader = tokio::spawn(scope(async move {
                let last = format!("SELECT max(it) AS it FROM ({slow}) slow");
                let read_only = db.transaction_with().read_only();
                match kind {
                    0 => db.on_replica(D::it(&db, &last)).await,
                    1 => db.on_replica(D::batch(&db, slow)).await.and(D::it(&db, PORT).await),
                    2 => db
                        .on_replica(D::all(&db, slow))
                        .await
                        .map(|all| all.iter().sum::<i64>() / 2),
                    _ => db.on_replica(read_only.run(|| D::it(&db, &last))).await,
                }
            }));
            // A transaction is tried on a replica twice, and so may have to be stopped twice.
            while !reader.is_finished() {
                tokio::select! {
                    () = asleep_on(&cluster.standbys[0]) => {}
                    () = until(async || reader.is_finished()) => break,
                }
                match fault {
                    "conflict" => drop(cluster.primary.psql("BEGIN; LOCK notes; COMMIT; SELECT txid_current()")),
                    "kill" => drop(cluster.standbys[0].psql(
                        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE wait_event = 'PgSleep'",
                    )),
                    _ => cluster.standbys[0].restart(Shutdown::Immediate),
                }
            }
            let port =
                reader.await.unwrap().unwrap_or_else(|error| panic!("{fault} {kind}: {error:?}"));
            assert_eq!(port, i64::from(cluster.primary.port()), "{fault} {kind}");
        }
    }
    assert!(db.status().retries >= 12);
}

async fn a_restarted_standby_is_not_trusted_with_what_it_had<D: Client>() {
    let cluster = Cluster::start();
    // Behind one address, a server that has less takes the place of one that had more.
    let address = Proxy::start(cluster.standbys[0].port());
    cluster.pause_replay(1);
    cluster.primary.psql(INSERT);
    let plain = builder::<D>(&url(cluster.primary.port())).build().unwrap();
    let position = plain.position().await.unwrap();
    until(async || cluster.standbys[0].psql(ROWS) == "1").await;
    let builder = builder::<D>(&url(cluster.primary.port())).replica(D::at(&url(address.port())));
    let db = &serving(builder).await;
    until(async || db.with_position(position, read(db, PORT)).await == port(&cluster.standbys[0]))
        .await;

    // The probe's connection stays where it is, and goes on telling of the first.
    address.set_upstream(cluster.standbys[1].port());
    let reads = || (0..4).map(|_| read(db, "SELECT count(*) AS it FROM notes, pg_sleep(0.02)"));
    for _ in 0..20 {
        assert_eq!(db.with_position(position, futures::future::join_all(reads())).await, [1; 4]);
    }
    assert!(address.accepted() > 2);
}

async fn a_standby_on_the_old_timeline_is_not_taken_for_up_to_date<D: Client>() {
    let mut cluster = Cluster::start();
    cluster.standbys[0].promote();
    // The old primary takes the other standby far beyond where the timelines part.
    cluster.primary.psql("CREATE TABLE filler AS SELECT generate_series(1, 50000)");
    cluster.primary.stop(Shutdown::Fast);
    let [promoted, left_behind] = &cluster.standbys;
    let builder = builder::<D>(&url(promoted.port())).replica(D::at(&url(left_behind.port())));
    let db = &serving(builder.max_replica_lag(None)).await;
    scope(async {
        D::batch(db, INSERT).await.unwrap();
        let lag = || db.replica_status()[0].lag.unwrap();
        let before = lag();
        until(async || {
            assert_eq!(read(db, ROWS).await, 1);
            lag() > before + Duration::from_millis(500)
        })
        .await;
    })
    .await;
}
