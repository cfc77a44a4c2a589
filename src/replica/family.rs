//! A primary's pool, the pools that it owns, and what they tell each other.

use super::Written;
use super::callers::Callers;
use super::tracker::{Need, Tracker};
use crate::driver::Progress;
use crate::pool::{Setup, Shared};
use crate::rt::Mutex;
use crate::time::Time;
use crate::{Config, Driver, Error, ErrorKind, ReplicaState, Reset, Session};
use futures::future::try_join_all;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Weak};
use std::time::Duration;
use tokio::sync::Notify;

pub(crate) enum Role<D: Driver> {
    Alone,
    Primary(Box<Replicas<D>>),
    Replica {
        primary: Weak<Shared<D>>,
        primary_driver: Arc<D>,
        index: usize,
    },
    /// The connection on which a replica is watched, or else the primary.
    Probe {
        primary: Weak<Shared<D>>,
        replica: Option<usize>,
    },
}

pub(super) struct Replica<D: Driver> {
    pub(super) pool: Arc<Shared<D>>,
    pub(super) probe: Arc<Shared<D>>,
    /// Why its server has refused the latest probe.
    pub(super) refusal: Mutex<Option<Error>>,
}

impl<D: Driver> Replica<D> {
    fn trouble(&self) -> Option<Error> {
        let refusal = self.refusal.lock().clone();
        refusal.or_else(|| self.probe.connect_error())
    }
}

pub(crate) struct Replicas<D: Driver> {
    pub(super) all: Vec<Replica<D>>,
    pub(super) primary_probe: Arc<Shared<D>>,
    pub(super) tracker: Mutex<Tracker>,
    pub(super) samples_begun: Arc<AtomicU64>,
    pub(super) callers: Callers,
    pub(super) rotation: AtomicUsize,
    pub(super) is_watched: AtomicBool,
    pub(super) is_used: AtomicBool,
    pub(super) on_sample: Notify,
    /// A replica's state has changed.
    pub(super) on_change: Notify,
}

impl<D: Driver> Role<D> {
    /// The role of a pool that is being made from `setup`.
    pub(crate) fn new(primary: &Weak<Shared<D>>, setup: &Setup<D>, drivers: Vec<D>) -> Self {
        if drivers.is_empty() {
            return Self::Alone;
        }
        let probe = |server: &Setup<D>, replica| {
            let (config, primary) = (for_probe(&server.config), primary.clone());
            let setup = Setup { config, on_connect: None, reset: None, ..server.clone() };
            Shared::owned(setup, Self::Probe { primary, replica })
        };
        let replica = |(index, mut driver): (usize, D)| {
            driver.make_replica();
            let name = format!("{}/replica-{}", setup.config.name, index + 1);
            let config = Config { name, ..setup.config.clone() };
            let own = Setup { driver: Arc::new(driver), config, ..setup.clone() };
            let (primary, primary_driver) = (primary.clone(), setup.driver.clone());
            let probe = probe(&own, Some(index));
            let pool = Shared::owned(own, Self::Replica { primary, primary_driver, index });
            Replica { pool, probe, refusal: Mutex::new(None) }
        };
        let all = Vec::from_iter(drivers.into_iter().enumerate().map(replica));
        let Config { max_replica_lag, replica_check_every, .. } = setup.config;
        let samples_begun = Arc::<AtomicU64>::default();
        Self::Primary(Box::new(Replicas {
            tracker: Mutex::new(Tracker::new(all.len(), max_replica_lag, replica_check_every)),
            all,
            primary_probe: probe(setup, None),
            callers: Callers::new(samples_begun.clone()),
            samples_begun,
            rotation: AtomicUsize::new(0),
            is_watched: AtomicBool::new(false),
            is_used: AtomicBool::new(false),
            on_sample: Notify::new(),
            on_change: Notify::new(),
        }))
    }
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
    fn probes(&self) -> impl Iterator<Item = &Arc<Shared<D>>> {
        self.all.iter().map(|replica| &replica.probe).chain([&self.primary_probe])
    }

    /// The records in which a write of the caller's is noted.
    pub(crate) fn records(&self, primary: &Arc<Shared<D>>) -> Vec<Arc<Written>> {
        self.keep_watching(primary);
        self.callers.records(primary)
    }

    /// The primary has answered a statement, whatever its probe gets.
    pub(crate) fn note_life(&self, now: Time) {
        self.tracker.lock().alive(now);
    }

    /// For `Pool::ready`. A replica that is down is no error, but one that refuses the login or the
    /// probe is.
    pub(crate) async fn warm_up(&self, primary: &Arc<Shared<D>>) -> Result<(), Error> {
        self.keep_watching(primary);
        let warm_up = async |replica: &Replica<D>| {
            let first_news = async {
                loop {
                    let change = self.on_change.notified();
                    match replica.pool.replica_state() {
                        Some((ReplicaState::Unknown, _)) => change.await,
                        known => return known,
                    }
                }
            };
            let state = primary.executor.timeout(primary.config.ping_timeout, first_news).await;
            let error = match state.flatten() {
                Some((ReplicaState::Serving, _)) => replica.pool.warm_up().await.err(),
                _ => replica.trouble(),
            };
            error.filter(|error| error.kind() == ErrorKind::Rejected).map_or(Ok(()), Err)
        };
        try_join_all(self.all.iter().map(warm_up)).await.map(drop)
    }

    pub(super) fn none_left(&self, primary: &Shared<D>) -> Error {
        let Config { checkout_timeout, name, .. } = &primary.config;
        let mut words = format!(
            "timed out after {checkout_timeout:?} waiting for a replica of pool {name:?}: none is serving, and replica_fallback is off"
        );
        for replica @ Replica { pool, .. } in &self.all {
            words += &format!("\n  {:?}: {}", pool.config.name, pool.full_status());
            words.extend(replica.trouble().map(|cause| format!(": {cause}")));
        }
        primary.events.timed_out();
        Error::new(ErrorKind::Unreachable, words)
    }
}

/// A group forgets a primary without closing it.
impl<D: Driver> Drop for Replicas<D> {
    fn drop(&mut self) {
        self.all.iter().map(|it| &it.pool).chain(self.probes()).for_each(|pool| pool.close(true));
    }
}

impl<D: Driver> Shared<D> {
    #[inline]
    pub(crate) fn replicas(&self) -> Option<&Replicas<D>> {
        if let Role::Primary(replicas) = &self.role { Some(replicas) } else { None }
    }

    pub(crate) fn replica_index(&self) -> Option<usize> {
        if let Role::Replica { index, .. } = self.role { Some(index) } else { None }
    }

    pub(crate) fn primary(&self) -> Option<Arc<Self>> {
        match &self.role {
            Role::Replica { primary, .. } | Role::Probe { primary, .. } => primary.upgrade(),
            Role::Alone | Role::Primary(_) => None,
        }
    }

    /// The driver that the user's pool was built with.
    pub(crate) fn primary_driver(&self) -> &D {
        if let Role::Replica { primary_driver, .. } = &self.role {
            primary_driver
        } else {
            &self.driver
        }
    }

    /// This pool, and then its replicas'.
    pub(crate) fn servers(self: &Arc<Self>) -> impl Iterator<Item = &Arc<Self>> {
        let replicas = self.replicas().map_or(&[][..], |it| &it.all);
        (0..=replicas.len()).map(move |at| at.checked_sub(1).map_or(self, |it| &replicas[it].pool))
    }

    /// The same, with the probes' pools.
    pub(crate) fn relatives(self: &Arc<Self>) -> Vec<&Arc<Self>> {
        self.servers().chain(self.replicas().into_iter().flat_map(Replicas::probes)).collect()
    }

    /// Runs `f` on the tracker of the primary that owns this pool.
    fn track<R>(&self, f: impl FnOnce(&mut Tracker, Time) -> R) -> Option<R> {
        let primary = self.primary()?;
        let now = primary.clock.now();
        Some(f(&mut primary.replicas()?.tracker.lock(), now))
    }

    pub(crate) fn replica_state(&self) -> Option<(ReplicaState, Option<Duration>)> {
        let index = self.replica_index()?;
        self.track(|tracker, now| tracker.state(index, now))
    }

    /// Whether a read may run on a connection to `instance`.
    pub(crate) fn has_replayed(&self, instance: u64, need: Need) -> bool {
        self.replica_index().is_none_or(|index| {
            need == Need::default()
                || self.track(|tracker, _| tracker.covers_on(index, instance, need)) == Some(true)
        })
    }

    /// What makes its server refuse writes, unless that does so by itself.
    pub(crate) fn read_only_session(&self) -> Option<Session> {
        let is_standby = |index| self.track(|tracker, _| tracker.is_standby(index));
        let is_standby = self.replica_index().and_then(is_standby) == Some(true);
        (!is_standby && self.sandbox.is_none()).then(|| self.driver.read_only_session())?
    }

    /// Finds out which server a new connection leads to, before anyone can use it.
    pub(crate) async fn identify(
        &self,
        connection: &mut D::Connection,
    ) -> Result<Option<Progress>, D::Error> {
        let progress = match &self.role {
            Role::Alone | Role::Probe { .. } => None,
            // Writes must go on, even if the server will not tell.
            Role::Primary(_) => self.driver.progress(connection).await.ok().flatten(),
            Role::Replica { .. } => self.driver.progress(connection).await?,
        };
        Ok(progress.inspect(|progress| self.connected_to(*progress)))
    }

    fn connected_to(&self, progress: Progress) {
        if let Some(index) = self.replica_index() {
            self.track(|tracker, _| tracker.connected(index, progress));
        } else if let Some(Replicas { tracker, primary_probe, .. }) = self.replicas() {
            // After a failover, samples of the old primary would not cover the writes to the new.
            let is_elsewhere = tracker.lock().probes_elsewhere(progress);
            is_elsewhere.then(|| primary_probe.retire_all());
        }
    }

    /// A connection has lost its server, so reads go elsewhere until a probe is answered.
    pub(crate) fn tell_of_loss(&self) {
        match self.role {
            Role::Replica { index, .. } => _ = self.track(|tracker, _| tracker.lost(Some(index))),
            Role::Probe { replica, .. } => _ = self.track(|tracker, _| tracker.lost(replica)),
            Role::Alone | Role::Primary(_) => return,
        }
        self.announce_change();
    }

    /// A connect has failed, and the pool has no other connection.
    pub(crate) fn tell_of_refusal(&self) {
        let Some(index) = self.replica_index() else { return self.tell_of_loss() };
        self.track(|tracker, now| tracker.rest(index, now));
        self.announce_change();
    }

    fn announce_change(&self) {
        let primary = self.primary();
        primary.as_deref().and_then(Self::replicas).inspect(|it| it.on_change.notify_waiters());
    }
}
