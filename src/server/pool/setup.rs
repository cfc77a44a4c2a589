//! Putting a pool together.

use super::group::Share;
use super::{
    Duty, Events, Group, History, Listing, Observer, ReportHook, Sandbox, ServerPool, State, tasks,
};
use crate::base::Config;
use crate::contract::{BoxFuture, Driver};
use crate::rt::{AtomicBool, Clock, Executor, Home, Mutex};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use tokio::sync::Notify;

pub(crate) type ConnectionHook<D, C = <D as Driver>::Connection> =
    Arc<dyn Fn(&mut C) -> BoxFuture<'_, Result<(), <D as Driver>::Error>> + Send + Sync>;

/// Where background work runs. Several pools may share one.
#[derive(Clone)]
pub(crate) struct Host {
    executor: Arc<Executor>,
    keeps_real_time: bool,
    side_gate: Arc<tokio::sync::Mutex<()>>,
}

impl Host {
    pub(crate) fn new(home: Home) -> Self {
        let keeps_real_time = home.keeps_real_time();
        Self { keeps_real_time, executor: Arc::new(Executor::new(home)), side_gate: Arc::default() }
    }
}

pub(crate) struct Setup<D: Driver> {
    pub(crate) driver: Arc<D>,
    pub(crate) config: Config,
    pub(crate) on_connect: Option<ConnectionHook<D>>,
    pub(crate) reset: Option<ConnectionHook<D>>,
    pub(crate) on_report: Option<ReportHook>,
    pub(crate) host: Host,
    pub(crate) group: Option<Arc<Group<D>>>,
    pub(crate) family: u64,
    pub(crate) history: Arc<History<D>>,
}

impl<D: Driver> Clone for Setup<D> {
    fn clone(&self) -> Self {
        Self {
            driver: self.driver.clone(),
            config: self.config.clone(),
            on_connect: self.on_connect.clone(),
            reset: self.reset.clone(),
            on_report: self.on_report.clone(),
            host: self.host.clone(),
            group: self.group.clone(),
            family: self.family,
            history: self.history.clone(),
        }
    }
}

/// Names a pool or a family. Never zero.
pub(crate) fn next_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl<D: Driver> ServerPool<D> {
    pub(crate) fn new(
        setup: Setup<D>,
        duty: Duty,
        observer: Option<Arc<dyn Observer<D>>>,
        sandbox: Option<Sandbox<D>>,
        listing: Option<Listing>,
    ) -> Arc<Self> {
        let Setup {
            driver,
            mut config,
            on_connect,
            reset,
            on_report,
            host,
            group,
            family,
            history,
        } = setup;
        if sandbox.is_some() {
            Sandbox::<D>::restrict(&mut config);
        }
        let always_prepares =
            duty.is_shared() || sandbox.is_some() || config.require_session == Some(true);
        let pool = Arc::new_cyclic(|pool| {
            let share = group.clone().map(|group| {
                Share::new(group, pool.clone(), config.min_idle, host.keeps_real_time)
            });
            Self {
                server: driver.server(),
                id: next_id(),
                family,
                driver,
                on_connect,
                reset,
                step_calls: sandbox.as_ref().map_or_else(OnceLock::new, |it| (it.nested)().into()),
                always_prepares,
                history,
                sandbox,
                duty,
                observer,
                state: Mutex::new(State::new(config.clone(), share)),
                group,
                _listing: listing,
                is_crowded: AtomicBool::new(false),
                clock: Clock::new(host.keeps_real_time),
                keeps_real_time: host.keeps_real_time,
                executor: host.executor,
                side_gate: host.side_gate,
                events: Events::new(&config.name, on_report, duty != Duty::Probes),
                ledger_due: Mutex::new(None),
                on_change: Notify::new(),
                on_close: Notify::new(),
                keeper_alarm: Notify::new(),
                config,
            }
        });
        tasks::register(&pool);
        pool
    }
}
