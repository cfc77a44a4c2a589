//! A connection together with what the pool knows of its session.

use super::{Place, Shared, Stamp, Stopwatch};
use crate::driver::{BoxFuture, Effect, Remote, Step, Transactional, Usage};
use crate::lease::Handle;
use crate::shield::shielded;
use crate::time::Time;
use crate::{Driver, Position};
use std::sync::Arc;
use std::time::Duration;

// Aligned like its slot and its lease, so that no two connections share a cache line.
#[repr(align(128))]
pub(crate) struct Link<D: Driver> {
    pub(crate) connection: D::Connection,
    pub(crate) remote: Option<Arc<dyn Remote>>,
    pub(crate) stamp: Stamp,
    /// Which server it leads to, in a pool with replicas.
    pub(crate) instance: u64,
    /// As of its login.
    pub(crate) is_on_standby: bool,
    /// The furthest position that its server has been found to have.
    pub(crate) replayed: Option<Position>,
    pub(crate) session: SessionState,
    /// The driver may have steps or a reset that wait for [`Step::Flush`].
    pub(crate) needs_flush: bool,
    /// It has been given a declared session since its last reset.
    pub(crate) has_declared: bool,
    /// The last owner's handle and lease, kept so that the next checkout allocates nothing.
    pub(crate) spare: Option<Arc<Handle<D>>>,
    pub(super) life: Life,
    /// The place in the queue of the checkout that got it.
    pub(super) place: Place,
    pub(super) lent: Stopwatch,
}

/// What decides whether a connection may be lent.
#[derive(Default)]
pub(super) struct Life {
    /// The pool's serials when its connect began, its last check ended, and it was last found fit.
    pub(super) opened: u64,
    pub(super) checked: u64,
    pub(super) examined: u64,
    /// The same, but zero in a pool with limits, which examines it each time that it comes back.
    pub(super) usual: u64,
    /// Its socket is on a runtime that runs only while someone blocks on it.
    pub(super) may_stall: bool,
    /// When it was opened, until the server has answered a call on it.
    pub(super) untried_since: Option<Time>,
    /// When it last showed that it was alive.
    pub(super) verified: Time,
    pub(super) unused_since: Time,
    /// When it last came back, in the order of service. Only a pool with limits keeps it.
    pub(super) idle_order: u64,
    pub(super) retire_at: Time,
    /// How long the server lets it lie idle.
    pub(super) idle_limit: Option<Duration>,
    /// For how many nanoseconds it may lie idle, and be lent with no further look.
    pub(super) fresh_for: u64,
}

impl Life {
    pub(super) fn end(&self) -> Time {
        self.retire_at.min(self.verified.after(self.idle_limit))
    }

    pub(super) fn is_fresh(&self, now: Time) -> bool {
        now.0 - self.verified.0 < self.fresh_for && now < self.retire_at
    }
}

/// Starts afresh with each owner.
#[derive(Clone, Copy, Default)]
pub(crate) struct SessionState {
    pub(crate) used: bool,
    pub(crate) usage: Usage,
    /// A statement or a guard has had it.
    has_run: bool,
    /// The owner's use before the first attempt of its latest transaction.
    usage_before_transaction: Option<Usage>,
    stateful: bool,
    /// State made in the open transaction. If that is lost, running it again makes the state again.
    stateful_in_transaction: bool,
    /// That transaction's COMMIT is under way, and so the state may outlast it.
    is_committing: bool,
    /// A statement may have left state that its text does not show.
    has_hidden_state: bool,
    /// The open transaction is a retry, and has generated no id yet.
    pub(crate) lacks_own_id: bool,
    /// A declared setting may have made it read-only.
    pub(crate) is_declared_read_only: bool,
    /// The latest turn was inside `on_replica`.
    pub(crate) forbids_writes: bool,
    /// The innermost level, if it is no frame's, is the read-only savepoint of such a turn.
    pub(crate) has_read_only_level: bool,
    /// The open transaction may have written.
    pub(crate) has_uncommitted: bool,
    /// It may have left state.
    pub(crate) has_uncommitted_state: bool,
    /// The driver is finding out whether the turn writes.
    pub(crate) is_watched: bool,
    /// In a sandboxed pool: the one open level is the savepoint of a lone statement.
    pub(crate) has_lone_savepoint: bool,
    /// It was used in ways that the pool cannot see, so a statement may still be running.
    pub(crate) opaque: bool,
    /// Such use happened in the open transaction, and it has not been verified since.
    pub(crate) unverified: bool,
    /// An operation has started and has not been seen to end.
    pub(crate) unsettled: bool,
    /// The last operation failed or was dropped.
    pub(crate) failed: bool,
    /// How many of the pool's transactions and savepoints the server may have open.
    pub(crate) depth: usize,
}

impl SessionState {
    pub(crate) fn record(&mut self, effect: Effect) {
        (self.used, self.has_run) = (true, true);
        if effect != Effect::Plain {
            let in_transaction = self.in_transaction();
            self.usage.changed = true;
            self.stateful |= !in_transaction;
            self.stateful_in_transaction |= effect == Effect::Session;
            self.opaque |= effect == Effect::Unknown;
            self.lacks_own_id &= effect != Effect::Unknown;
            self.unverified |= effect == Effect::Unknown && self.depth > 0;
        }
    }

    pub(crate) fn record_hidden_state(&mut self) {
        (self.has_hidden_state, self.stateful_in_transaction) = (true, true);
        self.stateful |= !self.in_transaction();
    }

    fn in_transaction(&self) -> bool {
        self.depth > usize::from(self.has_lone_savepoint)
    }

    /// Whether the owner ran only ordinary reads and writes.
    pub(crate) fn is_plain(&self) -> bool {
        self.usage.is_plain() && !self.has_hidden_state
    }

    /// Whether it holds state that its owner would miss on another connection.
    pub(crate) fn is_stateful(&self) -> bool {
        let outlasts = !self.in_transaction() || self.is_committing;
        self.stateful || (self.stateful_in_transaction && outlasts)
    }

    /// The same, where the latest transaction runs again and so makes its own state again.
    pub(crate) fn is_stateful_on_retry(&self) -> bool {
        self.stateful
    }

    /// The owner's use that will not be repeated on another connection, if there was any.
    pub(crate) fn unrepeated_usage(&self, is_retry: bool) -> Option<Usage> {
        match is_retry && self.depth > 0 {
            true => self.usage_before_transaction,
            false => self.has_run.then_some(self.usage),
        }
    }

    /// Whether the text of its statements has shown state, which is more than a function's maybe.
    pub(crate) fn is_surely_stateful(&self) -> bool {
        self.is_stateful() && !self.usage.is_plain()
    }

    pub(crate) fn begin_commit(&mut self) {
        self.is_committing = true;
    }

    pub(crate) fn keep_transaction_state(&mut self) {
        self.stateful |= self.stateful_in_transaction;
    }

    pub(crate) fn open_level(&mut self, is_retry: bool) {
        self.stateful |= self.is_stateful() && !is_retry;
        if !self.in_transaction() || is_retry {
            self.lacks_own_id = is_retry;
        }
        if self.depth == 0 && !is_retry {
            self.usage_before_transaction = self.has_run.then_some(self.usage);
        }
        (self.unverified, self.is_committing, self.has_read_only_level) = (false, false, false);
        self.depth += 1;
    }

    /// The step that leaves `depth` levels open, if more are.
    pub(crate) fn unwinding_step(&self, depth: usize) -> Option<Step> {
        (self.depth > depth).then_some(if depth == 0 {
            Step::Rollback
        } else {
            Step::RollbackTo { depth: depth + 1 }
        })
    }
}

type StepFn<D> = for<'a> fn(
    &'a D,
    &'a mut <D as Driver>::Connection,
    Step,
) -> BoxFuture<'a, Result<(), <D as Driver>::Error>>;

/// A driver's [`Transactional`] methods, for code that knows it only as a [`Driver`].
pub(crate) struct Control<D: Driver> {
    pub(crate) step: StepFn<D>,
    pub(crate) defer_step: fn(&D, &mut D::Connection, Step) -> bool,
    pub(super) in_transaction: fn(&D, &D::Connection) -> Option<bool>,
}

impl<D: Transactional> Control<D> {
    pub(crate) fn new() -> Self {
        Self {
            step: |driver, connection, step| Box::pin(driver.step(connection, step)),
            defer_step: D::defer_step,
            in_transaction: D::in_transaction,
        }
    }
}

impl<D: Driver> Link<D> {
    /// Notices a transaction that the server has ended by itself.
    pub(crate) fn refresh_depth(&mut self, pool: &Shared<D>) {
        if self.has_no_transaction(pool) {
            self.session.depth = 0;
        }
    }

    pub(crate) fn has_no_transaction(&self, Shared { driver, control, .. }: &Shared<D>) -> bool {
        control.get().is_some_and(|control| {
            shielded(|| (control.in_transaction)(driver, &self.connection)) == Some(Some(false))
        })
    }
}
