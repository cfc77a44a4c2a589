//! What all handles to one pool share.

use super::clock::Clock;
use super::events::Events;
use super::executor::{Executor, Home};
use super::link::{Link, Session};
use super::reaper::Tether;
use super::who::Who;
use super::{jobs, keeper, registry, shielded};
use crate::config::{Config, Reset};
use crate::driver::{BoxFuture, Driver, Fault, optional};
use crate::error::{Error, ErrorKind};
use crate::handoff::queue::{Host, Queue, Refusal};
use crate::machine::lending::{Condition, Limits};
use crate::machine::slots::Stamp;
use crate::machine::time::Time;
use crate::machine::{Job, Parts};
use crate::report::Report;
use crate::sync::{AtomicBool, Mutex, Ordering};
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::Notify;

pub(crate) type ConnectionHook<D> = Box<
    dyn for<'c> Fn(
            &'c mut <D as Driver>::Connection,
        ) -> BoxFuture<'c, Result<(), <D as Driver>::Error>>
        + Send
        + Sync,
>;
pub(crate) type ReportHook = Box<dyn Fn(&Report) + Send + Sync>;

pub(crate) struct Hooks<D: Driver> {
    pub(crate) on_connect: Option<ConnectionHook<D>>,
    pub(crate) reset: Option<ConnectionHook<D>>,
}

pub(crate) struct PoolParts<D>(PhantomData<D>);

impl<D: Driver> Parts for PoolParts<D> {
    type Item = Box<Link<D>>;
    type Tether = Tether;
    type Who = Who;
    type Failure = Error;
}

pub(crate) struct Shared<D: Driver> {
    pub(crate) id: u64,
    pub(crate) driver: D,
    pub(crate) has_ping: bool,
    pub(crate) config: Config,
    pub(crate) hooks: Hooks<D>,
    queue: Queue<PoolParts<D>>,
    pub(crate) clock: Clock,
    pub(crate) executor: Executor,
    pub(crate) events: Events,
    /// Why the latest connect failed, until one succeeds.
    pub(crate) connect_error: Mutex<Option<Error>>,
    /// When the exactly-once ledger is next pruned. `None` until its table is known to exist.
    pub(crate) ledger_due: Mutex<Option<Time>>,
    /// Until when the looks at a standby so far have used up their allowance.
    pub(super) standby_checks: Mutex<Time>,
    /// Notified on each [`Host::changed`].
    pub(crate) changes: Notify,
    pub(super) keeper_alarm: Notify,
    pub(super) has_keeper: AtomicBool,
    /// The last `Pool` has been dropped.
    pub(crate) is_abandoned: AtomicBool,
}

impl<D: Driver> Shared<D> {
    pub(crate) fn new(
        driver: D,
        config: Config,
        hooks: Hooks<D>,
        on_report: Option<ReportHook>,
        home: Home,
    ) -> Arc<Self> {
        let has_ping = driver.has_ping();
        let limits = Limits {
            max_size: config.max_size,
            min_idle: config.min_idle,
            max_waiters: config.max_waiters,
            checkout_timeout: config.checkout_timeout,
            idle_timeout: config.idle_timeout,
            has_ping,
            ping_after: config.ping_after.filter(|_| has_ping),
            keepalive: config.keepalive.filter(|_| has_ping),
        };
        let shared = Arc::new(Self {
            id: registry::new_id(),
            driver,
            has_ping,
            hooks,
            standby_checks: Mutex::new(Time(0)),
            ledger_due: Mutex::new(None),
            queue: Queue::new(limits),
            clock: Clock::new(home.keeps_real_time()),
            executor: Executor::new(home),
            events: Events::new(&config.name, on_report),
            connect_error: Mutex::new(None),
            changes: Notify::new(),
            keeper_alarm: Notify::new(),
            has_keeper: AtomicBool::new(false),
            is_abandoned: AtomicBool::new(false),
            config,
        });
        registry::register(&shared);
        shared
    }

    #[inline]
    pub(crate) fn is_closed(&self, link: &Link<D>) -> bool {
        shielded(|| self.driver.is_closed(&link.connection)).unwrap_or(true)
    }

    pub(crate) fn classify(&self, error: &D::Error) -> Fault {
        shielded(|| self.driver.classify(error)).unwrap_or(Fault::Disconnected)
    }

    pub(crate) fn driver_error(&self, kind: ErrorKind, context: &str, error: D::Error) -> Error {
        let code = shielded(|| self.driver.sqlstate(&error)).flatten();
        let will_recur = matches!(self.classify(&error), Fault::OverLimit | Fault::IdleTooLong);
        Error::from_driver(kind, context, code, Box::new(error), will_recur)
    }

    /// The server's last words on a connection that is gone, and which kind of loss they tell of.
    pub(crate) fn close_reason(&self, link: &Link<D>) -> Option<(D::Error, Fault)> {
        let reason = shielded(|| self.driver.close_reason(&link.connection))??;
        let fault = match self.classify(&reason) {
            fault @ (Fault::OutcomeUnknown | Fault::OverLimit | Fault::IdleTooLong) => fault,
            _ => Fault::Disconnected,
        };
        Some((reason, fault))
    }

    pub(crate) fn refusal(&self, refusal: Refusal<Error>) -> Error {
        match refusal {
            Refusal::Failed(error) => error,
            Refusal::Full => {
                let (name, cap) = (&self.config.name, self.config.max_waiters.unwrap_or_default());
                Error::new(
                    ErrorKind::QueueFull,
                    format!("the queue of pool {name:?} is full: max_waiters is {cap}"),
                )
            }
        }
    }

    /// Whether the session is cleaned before the next owner gets it.
    #[inline]
    pub(crate) fn resets(&self, session: &Session) -> bool {
        let wanted = match self.config.reset {
            Reset::Always => session.used,
            Reset::UnlessPlain => !session.usage.is_plain(),
            Reset::Never => false,
        };
        let driver_would = || {
            optional::has_reset::<D>()
                && shielded(|| self.driver.needs_reset(session.usage)) != Some(false)
        };
        wanted && (self.hooks.reset.is_some() || driver_would())
    }

    /// Lets the driver send its reset with the owner's last statement, if that reset is all there is.
    pub(crate) fn announce_last_use(&self, link: &mut Link<D>) {
        if self.hooks.reset.is_none()
            && self.hooks.on_connect.is_none()
            && self.resets(&link.session)
        {
            shielded(|| self.driver.expect_reset(&mut link.connection, link.session.usage));
        }
    }

    /// Takes a connection back from its owner.
    #[inline]
    pub(crate) fn recycle(self: &Arc<Self>, mut link: Box<Link<D>>) {
        self.events.meter.used(&link.lent);
        let life_left = shielded(|| self.driver.on_return(&mut link.connection));
        if let Some(life_left) = life_left.unwrap_or(Some(Duration::ZERO)) {
            self.apply(|machine, _| machine.retire_within(link.stamp, life_left));
        }
        let condition = if link.session.unsettled {
            Condition::Broken
        } else if link.session.depth > 0 || self.resets(&link.session) {
            Condition::Dirty
        } else {
            link.session = Session::default();
            Condition::Clean
        };
        self.give_back(link.stamp, link, condition);
    }

    /// Has the keeper publish a change that would not wake it otherwise.
    pub(crate) fn refresh_gauges(&self) {
        if cfg!(feature = "metrics") {
            self.keeper_alarm.notify_one();
        }
    }

    pub(crate) fn shut_down(self: &Arc<Self>) {
        let closed =
            Error::new(ErrorKind::Closed, format!("pool {:?} is closed", self.config.name));
        self.apply(|machine, effects| machine.close(&closed, effects));
        self.keeper_alarm.notify_one();
    }
}

impl<D: Driver> Host for Arc<Shared<D>> {
    type Parts = PoolParts<D>;

    #[inline]
    fn queue(&self) -> &Queue<Self::Parts> {
        &self.queue
    }

    fn now(&self) -> Time {
        self.clock.now()
    }

    #[inline]
    fn is_keeper_late(&self) -> bool {
        self.clock.is_tick_late()
    }

    fn start(&self, stamp: Stamp, job: Job<Self::Parts>) {
        jobs::start(self, stamp, job);
    }

    fn rouse_keeper(&self) {
        if self.has_keeper.swap(true, Ordering::AcqRel) {
            self.keeper_alarm.notify_one();
        } else if !self.is_abandoned.load(Ordering::Acquire) {
            keeper::start(self);
        }
    }

    fn changed(&self) {
        self.changes.notify_waiters();
        self.refresh_gauges();
    }
}
