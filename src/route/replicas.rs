//! The replicas' and the probes' pools, and what they tell the tracker.

use super::callers::Callers;
use super::news::News;
use super::tracker::Tracker;
use super::watch::Gauges;
use crate::base::{Config, Error, ErrorKind, ReplicaState, Reset, Status, Time};
use crate::contract::{BoxFuture, Driver, Progress, Replicated};
use crate::rt::Mutex;
use crate::server::{Duty, Observer, ServerPool, Setup};
use futures::future::try_join_all;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Weak};
use tokio::sync::Notify;

type Answer<'a, D> = BoxFuture<'a, Result<Option<Progress>, <D as Driver>::Error>>;
/// Asks a pool's server how far it has come, as a statement does.
type Probe<D> = fn(Arc<ServerPool<D>>) -> BoxFuture<'static, Result<Progress, Error>>;

/// The methods of [`Replicated`], for code that knows the driver only as a [`Driver`].
pub(super) struct Calls<D: Driver> {
    progress: for<'a> fn(&'a D, &'a mut D::Connection) -> Answer<'a, D>,
    pub(super) watch_for_writes: fn(&D, &mut D::Connection),
    pub(super) has_written: fn(&D, &mut D::Connection) -> bool,
    pub(super) probe: Probe<D>,
}

/// What a builder has been given.
pub(crate) struct ReplicaDrivers<D: Driver> {
    drivers: Vec<D>,
    calls: Calls<D>,
}

impl<D: Replicated> ReplicaDrivers<D> {
    pub(crate) fn new(probe: Probe<D>) -> Self {
        let calls = Calls {
            progress: |driver: &D, connection| Box::pin(driver.progress(connection)),
            watch_for_writes: D::watch_for_writes,
            has_written: D::has_written,
            probe,
        };
        Self { drivers: Vec::new(), calls }
    }

    pub(crate) fn add(&mut self, mut driver: D) {
        driver.make_replica();
        self.drivers.push(driver);
    }
}

pub(super) struct Replica<D: Driver> {
    pub(super) pool: Arc<ServerPool<D>>,
    pub(super) probe: Arc<ServerPool<D>>,
    /// Why its server has refused the latest probe.
    pub(super) refusal: Mutex<Option<Error>>,
    pub(super) gauges: Gauges,
}

impl<D: Driver> Replica<D> {
    fn trouble(&self) -> Option<Error> {
        let refusal = self.refusal.lock().clone();
        refusal.or_else(|| self.probe.connect_error())
    }
}

pub(super) struct Replicas<D: Driver> {
    pub(super) calls: Calls<D>,
    pub(super) all: Vec<Replica<D>>,
    pub(super) primary_probe: Arc<ServerPool<D>>,
    pub(super) tracker: Mutex<Tracker>,
    pub(super) samples_begun: Arc<AtomicU64>,
    pub(super) callers: Callers,
    pub(super) rotation: AtomicUsize,
    pub(super) is_watched: AtomicBool,
    pub(super) is_used: AtomicBool,
    pub(super) on_sample: Notify,
    pub(super) news: News,
    /// How many samples had begun when it was last used.
    pub(super) used_at: AtomicU64,
}

fn for_probe(server: &Config) -> Config {
    Config {
        name: format!("{}/probe", server.name),
        max_size: 1,
        checkout_timeout: server.ping_timeout,
        statement_timeout: Some(server.ping_timeout),
        ping_timeout: server.ping_timeout,
        connect_timeout: server.connect_timeout,
        cleanup_timeout: server.cleanup_timeout,
        max_lifetime: server.max_lifetime,
        ping_after: None,
        reset: Reset::Never,
        report_wait_after: None,
        ..Config::default()
    }
}

impl<D: Driver> Replicas<D> {
    /// `primary` is what the primary's own pool is made from.
    pub(super) fn new(
        primary: &Setup<D>,
        ReplicaDrivers { drivers, calls }: ReplicaDrivers<D>,
    ) -> Arc<Self> {
        Arc::new_cyclic(|replicas| {
            let pool = |setup, duty, member| {
                let observer = Arc::new(Reporter { replicas: replicas.clone(), member });
                ServerPool::new(setup, duty, Some(observer), None, None)
            };
            let probe = |server: &Setup<D>, replica| {
                let config = for_probe(&server.config);
                let setup = Setup { config, on_connect: None, reset: None, ..server.clone() };
                pool(setup, Duty::Probes, Member::Probe(replica))
            };
            let replica = |(index, driver): (usize, D)| {
                let name = format!("{}/replica-{}", primary.config.name, index + 1);
                let gauges = Gauges::new(&name);
                let config = Config { name, ..primary.config.clone() };
                let setup = Setup { driver: Arc::new(driver), config, ..primary.clone() };
                let probe = probe(&setup, Some(index));
                let pool = pool(setup, Duty::Reads, Member::Replica(index));
                Replica { pool, probe, refusal: Mutex::new(None), gauges }
            };
            let all = Vec::from_iter(drivers.into_iter().enumerate().map(replica));
            let Config { max_replica_lag, replica_check_every, .. } = primary.config;
            let samples_begun = Arc::<AtomicU64>::default();
            Self {
                calls,
                tracker: Mutex::new(Tracker::new(all.len(), max_replica_lag, replica_check_every)),
                all,
                primary_probe: probe(primary, None),
                callers: Callers::new(samples_begun.clone()),
                samples_begun,
                rotation: AtomicUsize::new(0),
                is_watched: AtomicBool::new(false),
                is_used: AtomicBool::new(false),
                on_sample: Notify::new(),
                news: News::new(),
                used_at: AtomicU64::new(0),
            }
        })
    }

    /// The tracker's time. Each pool has a clock of its own, so all go by this one.
    pub(super) fn now(&self) -> Time {
        self.primary_probe.clock.now()
    }

    pub(super) fn probes(&self) -> impl Iterator<Item = &Arc<ServerPool<D>>> {
        self.all.iter().map(|replica| &replica.probe).chain([&self.primary_probe])
    }

    /// `None` for the primary's pool.
    pub(super) fn index_of(&self, pool: &ServerPool<D>) -> Option<usize> {
        self.all.iter().position(|replica| replica.pool.id == pool.id)
    }

    pub(super) fn status(&self, index: usize) -> Status {
        self.with_state(index, self.all[index].pool.status())
    }

    pub(super) fn with_state(&self, index: usize, status: Status) -> Status {
        let now = self.now();
        let (state, lag) = self.tracker.lock().state(index, now);
        Status { replica: Some(state), lag, ..status }
    }

    /// For `Pool::ready`. A replica that is down is no error, but one that refuses the login or the
    /// probe is.
    pub(super) async fn warm_up(&self, primary: &ServerPool<D>) -> Result<(), Error> {
        let warm_up = async |index: usize| {
            let replica = &self.all[index];
            let first_news = async {
                loop {
                    let change = self.news.on_change.notified();
                    match self.status(index).replica {
                        Some(ReplicaState::Unknown) => change.await,
                        known => return known,
                    }
                }
            };
            let state = primary.executor.timeout(primary.config.ping_timeout, first_news).await;
            let error = match state.flatten() {
                Some(ReplicaState::Serving) => replica.pool.warm_up().await.err(),
                _ => replica.trouble(),
            };
            error.filter(|error| error.kind() == ErrorKind::Rejected).map_or(Ok(()), Err)
        };
        try_join_all((0..self.all.len()).map(warm_up)).await.map(drop)
    }

    pub(super) fn none_left(&self, primary: &ServerPool<D>) -> Error {
        let Config { checkout_timeout, name, .. } = &primary.config;
        let mut words = format!(
            "timed out after {checkout_timeout:?} waiting for a replica of pool {name:?}: none is serving, and replica_fallback is off"
        );
        for (index, replica) in self.all.iter().enumerate() {
            words += &format!("\n  {:?}: {}", replica.pool.config.name, self.status(index));
            words.extend(replica.trouble().map(|cause| format!(": {cause}")));
        }
        primary.events.timed_out();
        Error::new(ErrorKind::Unreachable, words)
    }
}

/// A group forgets a primary without closing it.
impl<D: Driver> Drop for Replicas<D> {
    fn drop(&mut self) {
        for pool in self.all.iter().map(|it| &it.pool).chain(self.probes()) {
            pool.close(true);
        }
    }
}

/// They observe the primary's pool.
impl<D: Driver> Observer<D> for Replicas<D> {
    fn connected<'a>(&'a self, driver: &'a D, connection: &'a mut D::Connection) -> Answer<'a, D> {
        Box::pin(async move {
            // Writes must go on, even if the server will not tell.
            let progress = (self.calls.progress)(driver, connection).await.ok().flatten();
            // After a failover, samples of the old primary would not cover the writes to the new.
            if progress.is_some_and(|it| self.tracker.lock().probes_elsewhere(it)) {
                self.primary_probe.retire_all();
            }
            Ok(progress)
        })
    }
}

/// Observes one of the other pools.
struct Reporter<D: Driver> {
    replicas: Weak<Replicas<D>>,
    member: Member,
}

#[derive(Clone, Copy)]
enum Member {
    Replica(usize),
    /// Of a replica, or else of the primary.
    Probe(Option<usize>),
}

impl<D: Driver> Reporter<D> {
    fn report(&self, change: impl FnOnce(&mut Tracker, Time)) {
        if let Some(replicas) = self.replicas.upgrade() {
            let now = replicas.now();
            change(&mut replicas.tracker.lock(), now);
            replicas.announce();
        }
    }
}

impl<D: Driver> Observer<D> for Reporter<D> {
    fn connected<'a>(&'a self, driver: &'a D, connection: &'a mut D::Connection) -> Answer<'a, D> {
        Box::pin(async move {
            let (Member::Replica(index), Some(replicas)) = (self.member, self.replicas.upgrade())
            else {
                return Ok(None);
            };
            let progress = (replicas.calls.progress)(driver, connection).await?;
            if let Some(progress) = progress {
                replicas.tracker.lock().connected(index, progress);
            }
            Ok(progress)
        })
    }

    /// Reads go elsewhere until a probe is answered.
    fn lost(&self) {
        self.report(|tracker, _| match self.member {
            Member::Replica(index) => tracker.lost(Some(index)),
            Member::Probe(replica) => tracker.lost(replica),
        });
    }

    fn refused(&self) {
        self.report(|tracker, now| match self.member {
            Member::Replica(index) => tracker.rest(index, now),
            Member::Probe(replica) => tracker.lost(replica),
        });
    }
}
