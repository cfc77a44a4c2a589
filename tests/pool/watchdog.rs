//! The watchdog's rules, on a server whose word and wire the test sets.

use crate::support::{
    Duration, ErrorKind, Instant, Log, Pool, assert_fails, assert_says, here, millis, scope, secs,
    sleep,
};
use futures::FutureExt;
use futures::future::join_all;
use scopepool::driver::{
    Activity, BoxFuture, Effect, Finding, Opened, Remote, Side, Step, Traffic, Transactional,
};
use scopepool::{BoxError, Driver, Error, HolderState, PoolGroup, ReportKind, isolated, lend};
use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard};
use tokio::sync::Notify;

#[derive(Default)]
struct World {
    backends: Vec<Arc<Backend>>,
    /// What the server says of other clients' backends.
    strangers: BTreeMap<u64, Finding>,
    refuses_sides: bool,
    open_sides: usize,
    most_sides: usize,
    sides: usize,
}

#[derive(Clone, Default)]
struct Server(Arc<Mutex<World>>);

struct Backend {
    server: Server,
    id: u64,
    /// While a request is under way: what the server says of it, and its size.
    request: Mutex<Option<(Finding, u64)>>,
    stop: Notify,
}

impl Server {
    fn world(&self) -> MutexGuard<'_, World> {
        self.0.lock().unwrap()
    }
}

impl Backend {
    async fn request(&self, finding: Finding, size: u64, takes: Duration) -> io::Result<u64> {
        *self.request.lock().unwrap() = Some((finding, size));
        let stopped = tokio::time::timeout(takes, self.stop.notified()).await;
        *self.request.lock().unwrap() = None;
        stopped.map_or(Ok(self.id), |()| Err(io::Error::other("stopped")))
    }
}

impl Driver for Server {
    type Connection = Arc<Backend>;
    type Error = io::Error;

    async fn connect(&self) -> io::Result<Arc<Backend>> {
        let mut world = self.world();
        let id = world.backends.len() as u64;
        let backend =
            Backend { server: self.clone(), id, request: Mutex::default(), stop: Notify::new() };
        Ok(world.backends.push_mut(Arc::new(backend)).clone())
    }

    fn opened(&self, backend: &Arc<Backend>) -> Opened {
        let mut opened = Opened::default();
        opened.remote = Some(backend.clone());
        opened
    }
}

impl Transactional for Server {
    async fn step(&self, _: &mut Arc<Backend>, _: Step) -> io::Result<()> {
        Ok(())
    }
}

impl Remote for Backend {
    fn cancel(&self) -> BoxFuture<'_, Result<(), BoxError>> {
        self.stop.notify_waiters();
        async { Ok(()) }.boxed()
    }

    fn cut(&self) -> BoxFuture<'_, ()> {
        self.cancel().map(drop).boxed()
    }

    fn activity(&self) -> Activity {
        let (mut activity, request) = (Activity::default(), self.request.lock().unwrap());
        activity.traffic = if request.is_some() { Traffic::Awaiting } else { Traffic::Quiet };
        activity.in_flight = request.as_ref().map_or(0, |(_, size)| *size);
        activity.backend = Some(self.id);
        activity
    }

    fn open_side(&self) -> BoxFuture<'_, Result<Box<dyn Side>, BoxError>> {
        Box::pin(async {
            if self.server.world().refuses_sides {
                return Err("too many connections".into());
            }
            {
                let mut world = self.server.world();
                world.sides += 1;
                world.open_sides += 1;
                world.most_sides = world.most_sides.max(world.open_sides);
            }
            sleep(millis(20)).await;
            Ok(Box::new(self.server.clone()) as _)
        })
    }
}

impl Side for Server {
    fn find(&mut self, id: u64) -> BoxFuture<'_, Result<Finding, BoxError>> {
        let world = self.world();
        let own = world.backends.get(id as usize).and_then(|it| it.request.lock().unwrap().clone());
        let finding = own.map(|(finding, _)| finding).or(world.strangers.get(&id).cloned());
        async { Ok(finding.unwrap_or(Finding::Idle)) }.boxed()
    }

    fn close(self: Box<Self>, _: Vec<u64>) -> BoxFuture<'static, ()> {
        self.world().open_sides -= 1;
        async {}.boxed()
    }
}

type Db = Pool<Server>;
const FOR_EVER: Duration = secs(1_000_000);
const STRANGER: u64 = 1000;

fn pool() -> Db {
    Pool::builder(Server::default()).max_size(10).build().unwrap()
}

/// Answers with its backend's id.
#[track_caller]
fn statement(db: &Db, finding: Finding, takes: Duration) -> BoxFuture<'static, Result<u64, Error>> {
    sized_statement(db, finding, 0, takes)
}

#[track_caller]
fn sized_statement(
    db: &Db,
    finding: Finding,
    size: u64,
    takes: Duration,
) -> BoxFuture<'static, Result<u64, Error>> {
    let mut operation = db.operation(Effect::Plain);
    async move { operation.send(move |it| it.request(finding, size, takes).boxed()).await }.boxed()
}

#[track_caller]
fn quick(db: &Db) -> BoxFuture<'static, Result<u64, Error>> {
    statement(db, Finding::Working, Duration::ZERO)
}

#[track_caller]
fn behind(db: &Db, backend: u64) -> BoxFuture<'static, Result<u64, Error>> {
    statement(db, Finding::Blocked(vec![backend]), FOR_EVER)
}

#[tokio::test(start_paused = true)]
async fn statements_that_the_network_has_lost_end_and_the_pool_serves_and_closes() {
    let (db, began) = (pool(), Instant::now());
    for lost in join_all((0..10).map(|_| statement(&db, Finding::Idle, FOR_EVER))).await {
        assert_says(&assert_fails(lost, ErrorKind::OutcomeUnknown), &["idle or gone"]);
    }
    assert!(began.elapsed() < secs(6), "{:?}", began.elapsed());
    assert_eq!(db.driver().world().most_sides, 1);
    quick(&db).await.unwrap();

    let lost = tokio::spawn(statement(&db, Finding::Idle, FOR_EVER));
    sleep(millis(10)).await;
    tokio::time::timeout(secs(6), db.close()).await.unwrap();
    lost.await.unwrap().unwrap_err();
}

#[tokio::test(start_paused = true)]
async fn a_transaction_whose_statement_is_lost_runs_again() {
    let (db, mut takes) = (pool(), [FOR_EVER, Duration::ZERO].into_iter());
    assert_eq!(
        db.transaction(|| statement(&db, Finding::Idle, takes.next().unwrap())).await.unwrap(),
        1
    );
}

#[tokio::test(start_paused = true)]
async fn an_honest_wait_is_never_broken_off_and_a_fast_statement_is_not_looked_into() {
    let db = pool();
    for _ in 0..100 {
        statement(&db, Finding::Idle, millis(1500)).await.unwrap();
    }
    assert_eq!(db.driver().world().sides, 0);
    let slow = statement(&db, Finding::Working, secs(600));
    let blocked = statement(&db, Finding::Blocked(vec![STRANGER]), secs(600));
    // Its answer is on its way at the first look, and the other's megabyte at the first thirty.
    let late = statement(&db, Finding::Idle, secs(3));
    let large = sized_statement(&db, Finding::Idle, 1 << 20, secs(60));
    tokio::try_join!(slow, blocked, late, large).unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_server_that_cannot_be_asked_ends_nothing() {
    let db = pool();
    db.driver().world().refuses_sides = true;
    statement(&db, Finding::Idle, secs(60)).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_group_has_one_side_connection() {
    let server = Server::default();
    let shared = server.clone();
    let group = PoolGroup::new(10, move |_: &u32| Ok(Pool::builder(shared.clone()))).unwrap();
    let lost = (0..10).map(|key| statement(&group.pool(&key).unwrap(), Finding::Idle, FOR_EVER));
    assert!(join_all(lost).await.iter().all(Result::is_err));
    assert_eq!(server.world().most_sides, 1);
}

#[tokio::test(start_paused = true)]
async fn an_isolated_statement_behind_its_callers_lock_fails_with_both_lines() {
    for is_direct in [true, false] {
        let (db, began, inner) = (pool(), Instant::now(), Log::default());
        let body = || async {
            let own = quick(&db).await?;
            db.driver().world().strangers.insert(STRANGER, Finding::Blocked(vec![own]));
            let (blocked, line) = (behind(&db, if is_direct { own } else { STRANGER }), here());
            inner.push(line);
            isolated(blocked).await
        };
        let (ended, outer) = (db.transaction(body).await, here());
        assert_says(
            &assert_fails(ended, ErrorKind::Misuse),
            &[&inner.take()[0], &outer, "deadlock"],
        );
        assert!(began.elapsed() < secs(3));
    }
}

#[tokio::test(start_paused = true)]
async fn so_does_one_beside_a_transaction_by_hand_but_only_after_lock_timeout() {
    let db = pool();
    scope(async {
        let (transaction, line) = (db.transaction_with().begin().await.unwrap(), here());
        let own = transaction.run(quick(&db)).await.unwrap();
        statement(&db, Finding::Blocked(vec![own]), millis(4500)).await.unwrap();
        assert_says(&assert_fails(behind(&db, own).await, ErrorKind::Misuse), &[&line]);
        transaction.commit().await.unwrap();
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_wait_for_another_owners_transaction_goes_on() {
    let db = pool();
    let holder = db.transaction(|| async {
        // A loan is no reason to think that it waits for the other.
        let lent = lend();
        sleep(secs(60)).await;
        lent.run(quick(&db)).await
    });
    let waiter = async {
        sleep(millis(10)).await;
        db.transaction(|| statement(&db, Finding::Blocked(vec![0]), secs(60))).await
    };
    tokio::try_join!(holder, waiter).unwrap();
    assert_eq!(db.status().retries, 0);
}

#[tokio::test(start_paused = true)]
async fn a_guard_that_waits_in_vain_is_cut_and_reported() {
    let reports = Log::default();
    let sink = reports.clone();
    let db =
        Pool::builder(Server::default()).on_report(move |it| sink.push(it.kind)).build().unwrap();
    let guard = db.lock_owned().await.unwrap();
    sleep(secs(20)).await;
    assert_eq!(db.driver().world().sides, 0);
    guard.request(Finding::Idle, 0, FOR_EVER).await.unwrap_err();
    assert_eq!(reports.take(), [ReportKind::Stuck]);
}

#[tokio::test(start_paused = true)]
async fn a_snapshot_says_what_each_holder_is_doing() {
    let db = pool();
    let _idle = db.conn().await.unwrap();
    let _open = db.transaction_with().begin().await.unwrap();
    for finding in [Finding::Working, Finding::Blocked(vec![STRANGER])] {
        tokio::spawn(statement(&db, finding, secs(10)));
    }
    sleep(secs(3)).await;
    let snapshot = db.snapshot();
    let mut states =
        Vec::from_iter(snapshot.holders.iter().map(|it| (it.backend.unwrap(), it.state.unwrap())));
    states.sort_by_key(|(backend, _)| *backend);
    use HolderState::{Idle, IdleInTransaction, Running, WaitingForLock};
    assert_eq!(states, [(0, Idle), (1, IdleInTransaction), (2, Running), (3, WaitingForLock)]);
    assert_says(&snapshot, &["waiting for a lock, backend 3"]);
}
