//! A pool whose one connection is inside a transaction that never commits.
//!
//! Its owners take turns as in any pool of one. Their transactions are savepoints, and between
//! them the session is reset as far as that can be done in a transaction. An owner that has left no
//! state lends the connection out while it is idle, so that an isolated scope or a spawned task
//! does not wait for it for ever.

use super::{Link, Phase, ServerPool};
use crate::base::{Config, Error, ErrorKind};
use crate::contract::{Driver, Step, Transactional};
use crate::rt::{self, AtomicBool, Ordering};
use crate::server::{ExtraLevel, StepCalls};
use std::sync::Arc;
use std::time::Duration;

/// How long an owner's connection lies idle, while others wait, before they get it.
const IDLE_FOR: Duration = Duration::from_millis(10);
pub(crate) const LOST: &str = "the sandbox has lost its transaction, and with it the test's data";

pub(crate) struct Sandbox<D: Driver> {
    /// The driver's own steps, which reach the real transaction.
    real: StepCalls<D>,
    /// The same one level down, for the owners.
    pub(super) nested: fn() -> StepCalls<D>,
    resets_to_begin: fn(&D) -> bool,
    was_opened: AtomicBool,
}

fn one_level_down(step: Step) -> Step {
    match step {
        Step::Begin { read_only, .. } => Step::Savepoint { depth: 1, read_only },
        Step::Commit => Step::Release { depth: 1 },
        Step::Rollback => Step::RollbackTo { depth: 1 },
        other => other,
    }
}

impl<D: Transactional> Sandbox<D> {
    pub(crate) fn new() -> Self {
        let nested = || StepCalls {
            step: |driver: &D, connection, step| {
                Box::pin(driver.step(connection, one_level_down(step)))
            },
            defer_step: |_, _, _| false,
            in_transaction: D::in_transaction,
        };
        let real = StepCalls::new();
        let resets_to_begin = D::resets_to_begin;
        Self { real, nested, resets_to_begin, was_opened: AtomicBool::new(false) }
    }
}

impl<D: Driver> Sandbox<D> {
    /// Leaves one connection, which nothing retires.
    pub(crate) fn restrict(config: &mut Config) {
        config.max_size = 1;
        config.min_idle = 0;
        config.reserve = 0;
        config.max_lifetime = None;
        config.idle_timeout = None;
    }

    /// A second connection would show the test a database without its data.
    pub(super) fn may_connect(&self) -> Result<(), Error> {
        match self.was_opened.load(Ordering::Relaxed) {
            true => Err(Error::new(ErrorKind::Rejected, LOST)),
            false => Ok(()),
        }
    }

    pub(super) async fn open(
        &self,
        pool: &Arc<ServerPool<D>>,
        link: &mut Link<D>,
    ) -> Result<(), Error> {
        let begin = Step::BEGIN;
        let begun = (self.real.step)(&pool.driver, &mut link.connection, begin).await;
        let words = "the sandbox could not be opened";
        begun.map_err(|error| pool.driver_error(ErrorKind::Rejected, words, error))?;
        // A rehearsal, while a set-up that commits has nothing of the test's to commit.
        let words = "the sandbox could not be opened, since the session cannot be set up inside a transaction";
        let cleaned = self.clean(pool, link).await;
        cleaned.map_err(|error| pool.driver_error(ErrorKind::Rejected, words, error))?;
        self.was_opened.store(true, Ordering::Relaxed);
        pool.executor.spawn(lend_out_when_idle(pool.clone()));
        Ok(())
    }

    /// Takes the place of a reset, which would end the transaction.
    pub(super) async fn clean(
        &self,
        pool: &ServerPool<D>,
        link: &mut Link<D>,
    ) -> Result<(), D::Error> {
        let driver = &pool.driver;
        let connection = &mut link.connection;
        let session = link.session;
        let step = self.real.step;
        if session.depth() > 0 {
            let is_good = session.extra_level() == Some(ExtraLevel::Lone)
                && !session.has_failed()
                && step(driver, connection, Step::Verify).await.is_ok();
            let end = if is_good { Step::Commit } else { Step::Rollback };
            step(driver, connection, one_level_down(end)).await?;
        }
        link.has_declared = false;
        step(driver, connection, Step::ResetSession).await?;
        if let Some(hook) = pool.on_connect.as_ref().filter(|_| !(self.resets_to_begin)(driver)) {
            hook(connection).await?;
        }
        step(driver, connection, Step::Verify).await
    }
}

async fn lend_out_when_idle<D: Driver>(pool: Arc<ServerPool<D>>) {
    let mut seen = None;
    while rt::timeout(IDLE_FOR, pool.closed()).await.is_err() {
        let held = pool.update(|state| {
            let (stamp, who, slot) = state.slots.lent(Phase::Ready).next()?;
            Some((stamp, who, slot.lease.clone().filter(|_| state.waiters.len() > 0)?))
        });
        let rest = held.as_ref().and_then(|(stamp, _, lease)| Some((*stamp, lease.rest()?.0)));
        if let Some(((stamp, who, lease), (_, progress))) = held.zip(rest).filter(|_| rest == seen)
        {
            lease.lend_out(stamp, who, progress);
        }
        seen = rest;
    }
}
