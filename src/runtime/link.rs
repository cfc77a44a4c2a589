//! A connection together with what the pool knows of its session.

use super::meter::Stopwatch;
use crate::driver::{BoxFuture, Driver, Effect, Remote, Step, Transactional, Usage};
use crate::machine::slots::Stamp;
use crate::machine::time::Time;
use std::any::Any;
use std::sync::Arc;

pub(crate) struct Link<D: Driver> {
    pub(crate) connection: D::Connection,
    pub(crate) remote: Option<Arc<dyn Remote>>,
    pub(crate) stamp: Stamp,
    pub(crate) session: Session,
    /// Set by the first transaction.
    pub(crate) control: Option<Control<D>>,
    /// The last owner's loan, kept so that the next checkout allocates nothing.
    pub(crate) spare_loan: Option<Arc<dyn Any + Send + Sync>>,
    pub(crate) lent: Stopwatch,
    /// When it was opened, until the server has answered a call on it.
    pub(crate) untried_since: Option<Time>,
}

/// Starts afresh with each owner.
#[derive(Clone, Copy, Default)]
pub(crate) struct Session {
    pub(crate) used: bool,
    pub(crate) usage: Usage,
    stateful: bool,
    /// State made in the open transaction. If that is lost, running it again makes the state again.
    stateful_in_transaction: bool,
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

impl Session {
    #[inline]
    pub(crate) fn record(&mut self, effect: Effect) {
        let in_transaction = self.depth > 0;
        self.used = true;
        self.usage.changed |= effect != Effect::Plain;
        self.stateful |= effect != Effect::Plain && !in_transaction;
        self.stateful_in_transaction |= effect == Effect::Session;
        self.opaque |= effect == Effect::Unknown;
        self.unverified |= effect == Effect::Unknown && in_transaction;
    }

    /// Whether it holds state that its owner would miss on another connection.
    pub(crate) fn is_stateful(&self) -> bool {
        self.stateful || (self.stateful_in_transaction && self.depth == 0)
    }

    pub(crate) fn keep_transaction_state(&mut self) {
        self.stateful |= self.stateful_in_transaction;
    }

    pub(crate) fn open_level(&mut self) {
        self.stateful = self.is_stateful();
        (self.used, self.unverified) = (true, false);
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
    in_transaction: fn(&D, &D::Connection) -> Option<bool>,
}

impl<D: Transactional> Control<D> {
    pub(crate) fn new() -> Self {
        Self {
            step: |driver, connection, step| Box::pin(driver.step(connection, step)),
            in_transaction: D::in_transaction,
        }
    }
}

impl<D: Driver> Link<D> {
    /// Notices a transaction that the server has ended by itself.
    pub(crate) fn refresh_depth(&mut self, driver: &D) {
        if let Some(control) = &self.control
            && super::shielded(|| (control.in_transaction)(driver, &self.connection))
                == Some(Some(false))
        {
            self.session.depth = 0;
        }
    }
}
