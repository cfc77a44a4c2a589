//! The pool of one server: its slots, its queue, and the background work that keeps them in order.
//!
//! All of its state is one `State` behind one lock, which only this module takes. A checkout takes an
//! idle connection or queues. A connection that comes back goes to the oldest waiter under that same
//! lock. Jobs open, check, reset and close connections, and the keeper acts on every deadline.
//!
//! ```text
//!                       ┌────────── never used, or reset deferred ───────────┐
//!                       ▼                                                    │
//!  Connecting ────► (a waiter?) ── yes ──► Granted ── claimed ──► Lent ──────┤
//!                    ▲  ▲  │ no               │ unclaimed          ▲ │       ▼
//!                    │  │  ▼                  └─► next waiter      │ │   Resetting ──► (a waiter?)
//!                    │  │ Idle ────────── nobody is waiting ───────┘ │
//!                    │  │  │ stale, keepalive or suspect             │ owner gone, guard still out
//!                    │  └ Checking                                   ▼
//!                    │                              cut ─► Closing, or WrittenOff if the driver cannot cut
//!  failed, timed out, retired or surplus, from any state ─► Closing ─► gone
//! ```

mod actions;
mod backoff;
mod census;
mod checkin;
mod checkout;
mod control;
mod cycles;
mod deadlock;
mod demand;
mod diagnosis;
mod events;
mod group;
mod history;
mod jobs;
mod keeper;
mod label;
mod limits;
mod link;
#[cfg_attr(not(feature = "metrics"), path = "no_meter.rs")]
mod meter;
mod observer;
mod overload;
mod patience;
mod reaper;
mod reserve;
mod returns;
pub(super) mod sandbox;
mod setup;
mod slots;
mod stalls;
mod state;
mod stop;
mod supply;
mod tally;
pub(crate) mod tasks;
pub(super) mod trace;
mod upkeep;
mod waiters;
mod watchdog;
mod who;

pub(crate) use checkout::Checkout;
pub(crate) use cycles::Blocked;
pub(crate) use events::{Events, ReportHook};
pub(crate) use group::{Group, Listing};
pub(crate) use history::{History, Seen};
pub(crate) use label::Label;
pub(crate) use link::Link;
pub(crate) use observer::{Duty, Observer};
pub(crate) use sandbox::Sandbox;
pub(crate) use setup::{ConnectionHook, Host, Setup, next_id};
pub(super) use slots::Stamp;
pub(super) use stop::{BRIEF, stop};
pub(crate) use tasks::Remembered;
#[cfg(any(feature = "actix", feature = "kameo", feature = "ractor"))]
pub(crate) use watchdog::Serving;
pub(crate) use watchdog::Undelivered;
pub(crate) use who::{Origin, Priority, Request, Who};

use crate::base::{Config, Error, ErrorKind, Holder, Site, Time, shielded};
use crate::contract::{Driver, Fault, Server};
use crate::rt::{AtomicBool, Clock, Executor, Mutex, Ordering};
use crate::server::{Lease, StepCalls};
use actions::{Action, Job};
use events::{Timing, Total};
use meter::Stopwatch;
use slots::{Phase, Slot, Use};
use state::State;
use std::ops::DerefMut;
use std::sync::{Arc, OnceLock};
use std::task::Waker;
use tokio::sync::Notify;
use waiters::{Member, Place, Wait};
use who::Party;

/// Keeps a group from forgetting a pool.
pub(crate) type KeepAlive = Arc<dyn Send + Sync>;

#[repr(C, align(128))]
pub(crate) struct ServerPool<D: Driver> {
    state: Mutex<State<D>>,
    pub(crate) id: u64,
    /// The id for sessions and transactions. The servers of one `Pool` have it in common, and so do
    /// a group's closed pool and its successor.
    pub(crate) family: u64,
    pub(crate) driver: Arc<D>,
    pub(crate) config: Config,
    on_connect: Option<ConnectionHook<D>>,
    reset: Option<ConnectionHook<D>>,
    /// Set by the first transaction.
    pub(crate) step_calls: OnceLock<StepCalls<D>>,
    pub(crate) sandbox: Option<Sandbox<D>>,
    pub(crate) duty: Duty,
    observer: Option<Arc<dyn Observer<D>>>,
    /// It is sandboxed, shares its work with other servers, or requires a session.
    always_prepares: bool,
    pub(crate) history: Arc<History<D>>,
    /// Whether the last caller had to wait.
    is_crowded: AtomicBool,
    pub(crate) clock: Clock,
    keeps_real_time: bool,
    pub(crate) executor: Arc<Executor>,
    /// Its holder may have the one connection that the watchdog opens beside a `Pool` or a group.
    side_gate: Arc<tokio::sync::Mutex<()>>,
    pub(crate) group: Option<Arc<Group<D>>>,
    _listing: Option<Listing>,
    pub(crate) events: Events,
    server: Server,
    /// When the exactly-once ledger is next pruned. `None` until its table is known to exist.
    pub(crate) ledger_due: Mutex<Option<Time>>,
    on_change: Notify,
    /// Apart from `on_change`, since every connect waits for it.
    on_close: Notify,
    keeper_alarm: Notify,
}

impl<D: Driver> ServerPool<D> {
    /// Locks the state, with its time brought up to date. If there may be actions, the caller must `unlock`.
    #[inline]
    fn lock(&self) -> impl DerefMut<Target = State<D>> {
        let mut state = self.state.lock();
        if state.is_dozing() {
            state.advance(self.clock.now());
        }
        state
    }

    /// Runs one event, then carries out its actions with the lock released.
    #[inline]
    fn update<R>(self: &Arc<Self>, event: impl FnOnce(&mut State<D>) -> R) -> R {
        let mut state = self.lock();
        let result = event(&mut state);
        self.unlock(state);
        result
    }

    #[inline]
    fn unlock(self: &Arc<Self>, mut state: impl DerefMut<Target = State<D>>) {
        if state.share.is_some() {
            state.share_out();
        }
        let waker = state.actions.waker.take();
        if state.actions.others.is_empty() {
            drop(state);
            if let Some(waker) = waker {
                waker.wake();
            }
        } else {
            let others = std::mem::take(&mut state.actions.others);
            drop(state);
            self.perform(waker, others);
        }
    }

    /// Like [`update`](Self::update), for an event that needs the exact time.
    fn update_now<R>(self: &Arc<Self>, event: impl FnOnce(&mut State<D>) -> R) -> R {
        let now = self.clock.now();
        self.update(|state| {
            state.advance(now);
            event(state)
        })
    }

    fn perform(self: &Arc<Self>, waker: Option<Waker>, actions: Vec<Action<D>>) {
        for effect in waker.map(Action::Wake).into_iter().chain(actions) {
            match effect {
                Action::Wake(waker) => waker.wake(),
                Action::Start(stamp, job) => jobs::start(self, stamp, job),
                Action::StartKeeper => keeper::start(self),
                Action::WakeKeeper => keeper::wake(self),
                Action::Nudge(other) => Self::nudge(other),
                Action::Changed => {
                    self.on_change.notify_waiters();
                    self.refresh_gauges();
                }
                Action::Report(report) => self.events.report(&report),
                Action::Drop(value) => drop(value),
            }
        }
    }

    /// Whether no turn may skip the look at its connection.
    #[inline]
    pub(crate) fn prepares_each_turn(&self) -> bool {
        self.always_prepares | self.history.has(Seen::Declaration)
    }

    /// Only a hint, to spare a caller an attempt that will fail.
    pub(crate) fn may_have_idle(&self) -> bool {
        !self.is_crowded.load(Ordering::Relaxed)
    }

    /// Has the keeper publish a change that would not wake it otherwise.
    fn refresh_gauges(self: &Arc<Self>) {
        if cfg!(feature = "metrics") {
            keeper::wake(self);
        }
    }

    pub(crate) fn keep_alive(self: &Arc<Self>) -> Option<KeepAlive> {
        self.group.is_some().then(|| self.clone() as _)
    }

    /// Tells the reaper which lease has a connection.
    pub(crate) fn attach(&self, stamp: Stamp, lease: &Arc<Lease<D>>) {
        let earlier = self.lock().slots.find(stamp).and_then(|it| it.lease.replace(lease.clone()));
        drop(earlier);
    }

    /// Frees the slot of a connection that is no longer the pool's.
    pub(crate) fn detach(self: &Arc<Self>, stamp: Stamp) {
        self.update_now(|state| state.free(stamp));
    }

    /// Has a connection cut unless it comes back within `guard_grace`. `unreported` is where a guard
    /// was taken that is to be reported only then.
    pub(crate) fn start_grace(self: &Arc<Self>, stamp: Stamp, unreported: Option<Site>) {
        self.update_now(|state| state.start_grace(stamp, unreported));
    }

    pub(crate) fn borrower(self: &Arc<Self>, stamp: Stamp) -> Option<(Who, Holder)> {
        self.update_now(|state| {
            let slot = state.slots.find(stamp)?;
            let Use::Lent(who) = slot.using else { return None };
            Some((who, who.holder(slot.since, slot.label(), state.now)))
        })
    }

    pub(crate) fn borrower_moved(&self, stamp: Stamp, task: Option<tokio::task::Id>) {
        if let Some(Slot { using: Use::Lent(who), .. }) = self.lock().slots.find(stamp) {
            who.task = task;
        }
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

    /// The error for a connection that is gone, with the server's last words if there are any.
    pub(crate) fn loss_error(&self, link: &Link<D>, kind: ErrorKind, words: &str) -> Error {
        let quote = |(reason, _)| self.driver_error(kind, words, reason);
        self.close_reason(link).map_or_else(|| Error::new(kind, words), quote)
    }

    /// The server's last words on a connection that is gone, and which kind of loss they tell of.
    pub(crate) fn close_reason(&self, link: &Link<D>) -> Option<(D::Error, Fault)> {
        let reason = shielded(|| self.driver.close_reason(&link.connection))??;
        let fault = match self.classify(&reason) {
            fault @ (Fault::OutcomeUnknown
            | Fault::OverLimit
            | Fault::IdleTooLong
            | Fault::NotReset) => fault,
            _ => Fault::Disconnected,
        };
        Some((reason, fault))
    }
}
