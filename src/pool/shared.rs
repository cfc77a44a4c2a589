//! What all handles to one pool share: the driver, the settings, and the state behind its lock.

use super::effects::Effect;
use super::events::Events;
use super::{ConnectionHook, Control, Group, Link, Listing, Sandbox, Slot, Stamp, State, Use, Who};
use super::{History, Seen, jobs, keeper};
use crate::driver::{Fault, Server};
use crate::lease::Lease;
use crate::replica::Role;
use crate::report::Site;
use crate::rt::{AtomicBool, Clock, Executor, Mutex};
use crate::shield::shielded;
use crate::time::Time;
use crate::{Config, Driver, Error, ErrorKind, Holder};
use std::ops::DerefMut;
use std::panic::AssertUnwindSafe;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};
use std::task::Waker;
use tokio::sync::Notify;

/// Keeps a group from forgetting a pool. Nothing is ever read through it.
pub(crate) type KeepAlive = Arc<AssertUnwindSafe<Arc<dyn Send + Sync>>>;

#[repr(C, align(128))]
pub(crate) struct Shared<D: Driver> {
    pub(super) state: Mutex<State<D>>,
    pub(crate) id: u64,
    /// The id for sessions and transactions. A primary and its replicas have it in common, and so
    /// do a group's closed pool and its successor.
    pub(crate) family: u64,
    pub(crate) driver: Arc<D>,
    pub(crate) has_ping: bool,
    pub(crate) config: Config,
    pub(super) on_connect: Option<ConnectionHook<D>>,
    pub(super) reset: Option<ConnectionHook<D>>,
    /// Set by the first transaction.
    pub(crate) control: OnceLock<Control<D>>,
    pub(crate) sandbox: Option<Sandbox<D>>,
    pub(crate) role: Role<D>,
    /// It is sandboxed or has replicas, or requires a session.
    pub(super) always_prepares: bool,
    pub(crate) history: Arc<History>,
    /// Whether the last caller had to wait.
    pub(super) is_crowded: AtomicBool,
    pub(crate) clock: Clock,
    pub(super) keeps_real_time: bool,
    pub(crate) executor: Arc<Executor>,
    pub(crate) group: Option<Arc<Group<D>>>,
    pub(super) _listing: Option<Listing>,
    pub(crate) events: Events,
    pub(super) server: Server,
    /// When the exactly-once ledger is next pruned. `None` until its table is known to exist.
    pub(crate) ledger_due: Mutex<Option<Time>>,
    pub(super) on_change: Notify,
    /// Apart from `on_change`, since every connect waits for it.
    pub(super) on_close: Notify,
    pub(super) keeper_alarm: Notify,
}

impl<D: Driver> Shared<D> {
    /// Locks the state, with its time brought up to date. If there may be effects, the caller must `unlock`.
    #[inline(always)]
    pub(super) fn lock(&self) -> impl DerefMut<Target = State<D>> {
        let mut state = self.state.lock();
        if state.is_dozing() {
            state.advance(self.clock.now());
        }
        state
    }

    /// Runs one event, then carries out its effects with the lock released.
    #[inline(always)]
    pub(super) fn update<R>(self: &Arc<Self>, event: impl FnOnce(&mut State<D>) -> R) -> R {
        let mut state = self.lock();
        let result = event(&mut state);
        self.unlock(state);
        result
    }

    #[inline(always)]
    pub(super) fn unlock(self: &Arc<Self>, mut state: impl DerefMut<Target = State<D>>) {
        if state.share.is_some() {
            state.share_out();
        }
        let waker = state.effects.waker.take();
        if state.effects.others.is_empty() {
            drop(state);
            waker.into_iter().for_each(Waker::wake);
        } else {
            let others = std::mem::take(&mut state.effects.others);
            drop(state);
            self.perform(waker, others);
        }
    }

    /// Like [`update`](Self::update), for an event that needs the exact time.
    pub(super) fn update_now<R>(self: &Arc<Self>, event: impl FnOnce(&mut State<D>) -> R) -> R {
        let now = self.clock.now();
        self.update(|state| {
            state.advance(now);
            event(state)
        })
    }

    fn perform(self: &Arc<Self>, waker: Option<Waker>, effects: Vec<Effect<D>>) {
        for effect in waker.map(Effect::Wake).into_iter().chain(effects) {
            match effect {
                Effect::Wake(waker) => waker.wake(),
                Effect::Start(stamp, job) => jobs::start(self, stamp, job),
                Effect::StartKeeper => keeper::start(self),
                Effect::WakeKeeper => keeper::wake(self),
                Effect::Nudge(other) => Self::nudge(other),
                Effect::Changed => {
                    self.on_change.notify_waiters();
                    self.refresh_gauges();
                }
                Effect::Report(report) => self.events.report(&report),
                Effect::Drop(value) => drop(value),
            }
        }
    }

    /// Whether no turn may skip the look at its connection.
    #[inline(always)]
    pub(crate) fn prepares_each_turn(&self) -> bool {
        self.always_prepares | self.history.has(Seen::Declaration)
    }

    pub(crate) fn expect_declarations(&self) {
        self.history.note(Seen::Declaration);
    }

    /// Only a hint, to spare a caller an attempt that will fail.
    pub(crate) fn may_have_idle(&self) -> bool {
        !self.is_crowded.load(Ordering::Relaxed)
    }

    /// Has the keeper publish a change that would not wake it otherwise.
    pub(super) fn refresh_gauges(self: &Arc<Self>) {
        if cfg!(feature = "metrics") {
            keeper::wake(self);
        }
    }

    pub(crate) fn keep_alive(self: &Arc<Self>) -> Option<KeepAlive> {
        self.group.is_some().then(|| Arc::new(AssertUnwindSafe(self.clone() as _)))
    }

    pub(crate) fn close(self: &Arc<Self>, is_abandoned: bool) {
        for pool in self.relatives() {
            pool.update(|state| {
                state.is_abandoned |= is_abandoned;
                state.close();
            });
            pool.on_close.notify_waiters();
        }
    }

    /// Resolves once the pool has been closed.
    pub(crate) async fn closed(&self) {
        let closed = self.on_close.notified();
        if self.state.lock().closed.is_none() {
            closed.await;
        }
    }

    pub(crate) fn retire_all(self: &Arc<Self>) {
        self.update(State::retire_all);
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
