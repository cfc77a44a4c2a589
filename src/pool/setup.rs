//! Putting a pool together.

use super::events::{Events, Gauges};
use super::group::Share;
use super::{Group, History, Listing, ReportHook, Sandbox, Shared, State, tasks};
use crate::driver::BoxFuture;
use crate::replica::Role;
use crate::rt::{AtomicBool, Clock, Executor, Home, Mutex};
use crate::{Config, Driver};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use tokio::sync::Notify;

pub(crate) type ConnectionHook<D, C = <D as Driver>::Connection> =
    Arc<dyn Fn(&mut C) -> BoxFuture<'_, Result<(), <D as Driver>::Error>> + Send + Sync>;

/// Where background work runs. Several pools may share one.
#[derive(Clone)]
pub(crate) struct Host {
    executor: Arc<Executor>,
    keeps_real_time: bool,
}

impl Host {
    pub(crate) fn new(home: Home) -> Self {
        Self { keeps_real_time: home.keeps_real_time(), executor: Arc::new(Executor::new(home)) }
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
    /// `None` for the first of a family.
    pub(crate) family: Option<u64>,
    pub(crate) history: Arc<History>,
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

impl<D: Driver> Shared<D> {
    /// A pool that another owns.
    pub(crate) fn owned(setup: Setup<D>, role: Role<D>) -> Arc<Self> {
        Self::new(setup, None, None, |_, _| role)
    }

    pub(crate) fn new(
        mut setup: Setup<D>,
        sandbox: Option<Sandbox<D>>,
        listing: Option<Listing>,
        role: impl FnOnce(&Weak<Self>, &Setup<D>) -> Role<D>,
    ) -> Arc<Self> {
        static POOLS_MADE: AtomicU64 = AtomicU64::new(1);
        let id = POOLS_MADE.fetch_add(1, Ordering::Relaxed);
        let family = *setup.family.get_or_insert(id);
        let shared = Arc::new_cyclic(|pool| {
            let role = role(pool, &setup);
            let Setup { driver, mut config, on_connect, reset, on_report, host, group, .. } = setup;
            if sandbox.is_some() {
                Sandbox::<D>::restrict(&mut config);
            }
            let has_ping = driver.has_ping();
            if !has_ping {
                (config.ping_after, config.keepalive) = (None, None);
            }
            let (is_routed, gauges) = match role {
                Role::Alone => (false, Gauges::Pool),
                Role::Primary(_) => (true, Gauges::Pool),
                Role::Replica { .. } => (true, Gauges::Replica),
                Role::Probe { .. } => (false, Gauges::None),
            };
            let share = group.clone().map(|group| Share::new(group, pool.clone(), config.min_idle));
            Self {
                server: driver.server(),
                id,
                family,
                driver,
                has_ping,
                on_connect,
                reset,
                control: sandbox.as_ref().map_or_else(OnceLock::new, |it| (it.nested)().into()),
                always_prepares: is_routed
                    || sandbox.is_some()
                    || config.require_session == Some(true),
                history: setup.history,
                sandbox,
                role,
                state: Mutex::new(State::new(config.clone(), share)),
                group,
                _listing: listing,
                is_crowded: AtomicBool::new(false),
                clock: Clock::new(host.keeps_real_time),
                keeps_real_time: host.keeps_real_time,
                executor: host.executor,
                events: Events::new(&config.name, on_report, gauges),
                ledger_due: Mutex::new(None),
                on_change: Notify::new(),
                on_close: Notify::new(),
                keeper_alarm: Notify::new(),
                config,
            }
        });
        tasks::register(&shared);
        shared
    }
}
