//! Replicas on paused time: lag, timelines and positions. Real servers have the rest.

use crate::support::*;
use futures::FutureExt;
use scopepool::ReplicaState::{Down, Lagging, Serving};
use scopepool::driver::{
    Effect, Fault, Progress, Replicated, Sessions, Step, Transactional, Writes,
};
use scopepool::{Driver, Error, PoolGroup, Position, Session};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use tokio::runtime::Handle;

/// A server whose progress the test sets. `None` while it is down.
#[derive(Clone)]
pub struct Server(&'static str, Arc<Mutex<Option<Progress>>>, Arc<AtomicUsize>);

impl Server {
    pub fn new(name: &'static str) -> Self {
        let server = Self(name, Arc::default(), Arc::default());
        server.reach(1, 100);
        server
    }

    pub fn reach(&self, timeline: u32, offset: u64) {
        let mut progress = Progress::new(Position::new(timeline, offset));
        progress.is_standby = self.0 != "primary";
        *self.1.lock().unwrap() = Some(progress);
    }

    pub fn logins(&self) -> usize {
        self.2.load(Ordering::Relaxed)
    }

    pub fn stop(&self) {
        self.1.lock().unwrap().take();
    }

    fn answer(&self) -> Result<Progress, Failure> {
        self.1.lock().unwrap().ok_or(Failure::Lost)
    }
}

impl Driver for Server {
    type Connection = Self;
    type Error = Failure;

    async fn connect(&self) -> Result<Self, Failure> {
        self.2.fetch_add(1, Ordering::Relaxed);
        self.answer().map(|_| self.clone())
    }

    fn classify(&self, _: &Failure) -> Fault {
        Fault::Disconnected
    }
}

impl Sessions for Server {
    async fn apply_session(&self, _: &mut Self, _: &Session, _: Effect) -> Result<(), Failure> {
        Ok(())
    }
}

impl Replicated for Server {
    async fn progress(&self, _: &mut Self) -> Result<Option<Progress>, Failure> {
        self.answer().map(Some)
    }
}

impl Transactional for Server {
    async fn step(&self, _: &mut Self, _: Step) -> Result<(), Failure> {
        Ok(())
    }
}

pub fn cluster() -> (Builder<Server>, Server, Server) {
    let [primary, replica] = ["primary", "replica"].map(Server::new);
    (Pool::builder(primary.clone()).replica(replica.clone()), primary, replica)
}

/// Answers with the name of the server that ran it.
pub async fn run(db: &Pool<Server>, writes: Writes) -> Result<&'static str, Error> {
    let mut operation = db.operation(Effect::Plain);
    operation.mark_writes(writes);
    loop {
        match operation.send(|it| async { it.answer().map(|_| it.0) }.boxed()).await {
            Err(error) if operation.run_again(&error) => {}
            answer => return answer,
        }
    }
}

pub async fn read(db: &Pool<Server>) -> &'static str {
    db.on_replica(run(db, Writes::No)).await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_write_keeps_reads_on_the_primary_until_a_later_sample_is_replayed() {
    let (builder, primary, replica) = cluster();
    let db = &builder.build().unwrap();
    scope(async {
        assert_eq!(read(db).await, "replica");
        run(db, Writes::Yes).await.unwrap();
        primary.reach(1, 200);
        let started = Instant::now();
        assert_eq!((read(db).await, started.elapsed()), ("primary", Duration::ZERO));
        replica.reach(1, 199);
        sleep(secs(1)).await;
        assert_eq!(read(db).await, "primary");
        // What others write later is not waited for.
        primary.reach(1, 900);
        replica.reach(1, 200);
        sleep(millis(101)).await;
        assert_eq!(read(db).await, "replica");
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn another_tasks_write_is_no_reason_to_wait_for_a_primary_that_is_down() {
    let (builder, primary, _replica) = cluster();
    let (db, other) = builder.build().map(|db| (db.clone(), db)).unwrap();
    db.ready().await.unwrap();
    primary.reach(1, 200);
    tokio::spawn(async move { run(&other, Writes::Yes).await }).await.unwrap().unwrap();
    assert_eq!((read(&db).await, scope(read(&db)).await), ("primary", "replica"));
    primary.stop();
    assert_eq!(read(&db).await, "replica");
}

#[tokio::test(start_paused = true)]
async fn a_write_outlasts_the_record_of_its_task() {
    let (builder, primary, _replica) = cluster();
    let db = builder.build().unwrap();
    db.ready().await.unwrap();
    primary.reach(1, 200);
    run(&db, Writes::Yes).await.unwrap();
    for db in std::iter::repeat_n(db.clone(), 4200) {
        tokio::spawn(scope(async move { run(&db, Writes::Yes).await })).await.unwrap().unwrap();
    }
    assert_eq!((read(&db).await, scope(read(&db)).await), ("primary", "primary"));
}

#[tokio::test(start_paused = true)]
async fn a_scope_sees_what_it_wrote_in_a_transaction_that_another_task_commits() {
    let (builder, primary, _replica) = cluster();
    let db = &builder.build().unwrap();
    db.ready().await.unwrap();
    let transaction = db.transaction_with().begin().await.unwrap();
    scope(async {
        transaction.run(run(db, Writes::Yes)).await.unwrap();
        primary.reach(1, 200);
        tokio::spawn(transaction.commit()).await.unwrap().unwrap();
        assert_eq!(read(db).await, "primary");
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_group_remembers_a_write_until_the_replicas_have_it() {
    let (primary, replica) = (Server::new("primary"), Server::new("replica"));
    let servers = (primary.clone(), replica.clone());
    let builder = move |_: &u8| Ok(Pool::builder(servers.0.clone()).replica(servers.1.clone()));
    let group =
        PoolGroup::new(8, move |key| builder(key).map(|it| it.max_replica_lag(None))).unwrap();
    primary.reach(1, 200);
    run(&group.pool(&0).unwrap(), Writes::Yes).await.unwrap();
    sleep(secs(900)).await;
    assert_eq!(read(&group.pool(&0).unwrap()).await, "primary");
    replica.reach(1, 200);
    sleep(secs(3600)).await;
    assert_eq!(group.status().pools, 0);
}

#[tokio::test(start_paused = true)]
async fn lag_is_the_age_of_what_is_missing_however_long_that_is() {
    let (builder, primary, replica) = cluster();
    let db = &builder.max_replica_lag(secs(600)).build().unwrap();
    let status = || db.replica_status()[0];
    db.ready().await.unwrap();
    sleep(secs(60)).await;
    assert_eq!((status().replica, status().lag), (Some(Serving), Some(Duration::ZERO)));
    for second in 1..=800 {
        primary.reach(1, 100 + second);
        sleep(secs(1)).await;
        let lag = status().lag.unwrap().as_secs_f64();
        assert!((0.8 * second as f64 - 0.3..=second as f64).contains(&lag), "{lag} at {second}");
    }
    assert_eq!((status().replica, read(db).await), (Some(Lagging), "primary"));
    replica.reach(1, 895);
    sleep(millis(101)).await;
    assert_eq!((status().replica, read(db).await), (Some(Serving), "replica"));

    // It falls no further behind a primary that is down, so it goes on serving.
    primary.stop();
    sleep(secs(3600)).await;
    assert_eq!(read(db).await, "replica");
}

#[tokio::test(start_paused = true)]
async fn a_position_counts_only_on_a_timeline_that_has_it() {
    let (builder, primary, replica) = cluster();
    let db = &builder.max_replica_lag(None).build().unwrap();
    let at = async |timeline, offset| {
        sleep(millis(201)).await;
        db.with_position(Position::new(timeline, offset), read(db)).await
    };
    db.ready().await.unwrap();
    assert_eq!(
        [at(1, 100).await, at(1, 101).await, at(2, 1).await],
        ["replica", "primary", "primary"]
    );
    // Promoted beside a primary that goes on, it has only what it had by then.
    replica.reach(2, 500);
    assert_eq!([at(1, 100).await, at(1, 101).await], ["replica", "primary"]);
    primary.reach(2, 500);
    assert_eq!([at(1, 101).await, at(2, 500).await], ["replica", "replica"]);
}

#[tokio::test(start_paused = true)]
async fn a_read_that_waits_for_a_replica_leaves_when_that_goes_down() {
    let (builder, _primary, replica) = cluster();
    let db = builder.max_size(1).build().unwrap();
    let _held = db.on_replica(db.conn()).await.unwrap();
    let waiter = tokio::spawn({
        let db = db.clone();
        async move { read(&db).await }
    });
    sleep(secs(1)).await;
    assert_eq!(db.replica_status()[0].waiting, 1);
    replica.stop();
    let stopped = Instant::now();
    assert_eq!(waiter.await.unwrap(), "primary");
    assert!(stopped.elapsed() <= millis(200));
    assert_eq!((db.replica_status()[0].replica, db.replica_status()[0].waiting), (Some(Down), 0));
}

#[tokio::test(start_paused = true)]
async fn a_waiter_moves_to_a_replica_that_has_become_free() {
    let db = cluster().0.replica(Server::new("other")).max_size(1).build().unwrap();
    db.ready().await.unwrap();
    let mut held = Vec::from([
        db.on_replica(db.conn()).await.unwrap(),
        db.on_replica(db.conn()).await.unwrap(),
    ]);
    let frees_one = sleep(secs(1)).map(|()| drop(held.pop()));
    let (first, second, ()) = tokio::join!(read(&db), read(&db), frees_one);
    assert!(first == second && first != "primary");
}

#[tokio::test(start_paused = true)]
async fn a_scope_that_has_lost_the_primary_takes_a_replica_that_catches_up() {
    let (builder, primary, replica) = cluster();
    let db = &builder.build().unwrap();
    scope(async {
        primary.reach(1, 200);
        run(db, Writes::Yes).await.unwrap();
        sleep(secs(1)).await;
        primary.stop();
        sleep(secs(1)).await;
        let catches_up = sleep(secs(1)).map(|()| replica.reach(1, 200));
        assert_eq!(tokio::join!(read(db), catches_up).0, "replica");
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_standby_in_the_primarys_place_serves_no_read_that_must_see_a_write() {
    let db = Pool::builder(Server::new("standby")).replica(Server::new("replica")).build().unwrap();
    let read = db.with_position(Position::new(1, 200), db.on_replica(run(&db, Writes::No)));
    assert_says(&read.await.unwrap_err(), &["leads to a standby"]);
    assert_fails(db.position().await, ErrorKind::ReadOnly);
}

#[tokio::test(start_paused = true)]
async fn without_fallback_a_read_waits_for_a_replica_to_return() {
    let (builder, _primary, replica) = cluster();
    let db = &builder.replica_fallback(false).build().unwrap();
    scope(async {
        assert_eq!(read(db).await, "replica");
        replica.stop();
        let returns = sleep(secs(2)).map(|()| replica.reach(1, 100));
        assert_eq!(tokio::join!(read(db), returns).0, "replica");
    })
    .await;
    replica.stop();
    assert_fails(db.on_replica(run(db, Writes::No)).await, ErrorKind::Unreachable);
}

#[tokio::test(start_paused = true)]
async fn in_a_group_an_idle_pools_watch_ends() {
    let group = PoolGroup::new(8, |_: &u8| Ok(cluster().0)).unwrap();
    for _ in 0..2 {
        let db = group.pool(&0).unwrap();
        assert_eq!(read(&db).await, "replica");
        sleep(secs(10)).await;
        assert_eq!(Handle::current().metrics().num_alive_tasks(), 1);
    }
    sleep(secs(3600)).await;
    assert_eq!((group.status().size, group.status().pools), (0, 0));
}

#[test]
fn a_position_is_read_as_people_pass_it_on_or_refused_by_name() {
    let position = Position::new(u32::MAX, u64::MAX);
    for text in [position.to_string(), format!(" {position}\r\n").to_lowercase()] {
        assert_eq!(text.parse::<Position>().unwrap(), position);
    }
    let long = "é".repeat(1 << 20);
    for text in ["", "1", "0/16B3748", "1-", "-1", "1-+2", "1-2-3", "1-é", "100000000-1", &long] {
        let error = assert_fails(text.parse::<Position>(), ErrorKind::Config);
        assert_says(&error, &["position", "malformed"]);
        assert!(error.to_string().len() < 200);
    }
}
