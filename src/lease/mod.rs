//! A connection while it is lent: taking turns on it, and mending what a turn leaves behind.

pub(crate) mod checkout;
mod conclude;
pub(crate) mod flight;
pub(crate) mod frame;
mod janitor;
mod outcome;
mod patience;
mod prepare;
mod supervise;
pub(crate) mod turn;

use crate::driver::Driver;
use crate::error::{Error, ErrorKind};
use crate::handoff::gate::{Gate, Shut};
use crate::handoff::queue::Host;
use crate::machine::slots::Stamp;
use crate::machine::turns::{Ended, Level, Returned, TurnParts, Turns};
use crate::report::{Line, Report, ReportKind, Site};
use crate::runtime::link::Link;
use crate::runtime::reaper::{Rest, Revocable};
use crate::runtime::shared::Shared;
use crate::runtime::who::Who;
use crate::sync::Mutex;
use flight::Flight;
use std::any::Any;
use std::marker::PhantomData;
use std::panic::Location;
use std::sync::Arc;
use tokio::task;

/// `None` after the connection was lost, until a turn fetches another.
pub(crate) type Token<D> = Option<Box<Link<D>>>;

pub(crate) struct LeaseParts<D>(PhantomData<D>);

impl<D: Driver> TurnParts for LeaseParts<D> {
    type Token = Token<D>;
    type Holder = Hold;
    type Ending = Ending;
}

/// Who has a turn or asks for one.
#[derive(Clone, Copy)]
pub(crate) struct Hold {
    pub(crate) site: Site,
    pub(crate) task: Option<task::Id>,
    pub(crate) purpose: Purpose,
    /// How many transactions and savepoints the caller is inside.
    pub(crate) depth: u8,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Lock,
    Stream,
    Statement,
    /// Beginning or ending a transaction.
    Transaction,
    /// The pool's own work, which has its own deadline.
    Upkeep,
}

impl Hold {
    const JANITOR: Self =
        Self { site: Location::caller(), task: None, purpose: Purpose::Upkeep, depth: 0 };
}

#[derive(Clone, Copy)]
pub(crate) enum Ending {
    ScopeEnded,
    Released,
    Detached,
    Reclaimed(ReportKind),
}

/// How a lease came to be without a connection.
#[derive(Clone)]
struct Loss {
    cause: Error,
    was_stateful: bool,
    who: Who,
}

/// One owner's right to a connection. It is reused for the next owner only if no handle is left.
pub(crate) struct Lease<D: Driver> {
    pub(crate) shared: Arc<Shared<D>>,
    pub(crate) gate: Gate<LeaseParts<D>>,
    loss: Mutex<Option<Loss>>,
    /// The latest operation, for waiters to check on.
    flight: Mutex<Option<Arc<Flight>>>,
}

impl<D: Driver> Lease<D> {
    /// Takes the turn if it is free, no transaction is open and the connection needs no care.
    #[inline]
    pub(crate) fn try_take(self: &Arc<Self>, hold: Hold) -> Option<Box<Link<D>>> {
        match self.gate.try_take(Level::BASE, hold)? {
            Some(link) if !self.shared.is_closed(&link) => Some(link),
            token => {
                self.put_back(token);
                None
            }
        }
    }

    #[inline]
    pub(crate) fn put_back(self: &Arc<Self>, token: Token<D>) {
        match self.gate.apply(|turns| turns.put_back(token, Hold::JANITOR)) {
            Returned::Kept => {}
            returned => self.pass_on(returned),
        }
    }

    #[cold]
    fn pass_on(self: &Arc<Self>, returned: Returned<LeaseParts<D>>) {
        match returned {
            Returned::Kept | Returned::Surrender(None) => {}
            Returned::Unwind(token, depth) => janitor::dispatch(
                turn::Turn::new(self.clone(), token, None, Hold::JANITOR),
                Some(depth),
            ),
            Returned::Surrender(Some(link)) => self.shared.recycle(link),
        }
    }

    pub(crate) fn shut_error(&self, shut: Shut<Ending>, site: Site) -> Error {
        let why = match shut {
            Shut::LevelEnded => "the transaction that it belongs to has ended",
            Shut::LoanEnded(Ending::ScopeEnded) => {
                "the scope that owned it has ended. Keep the pool instead, and ask it for a handle when one is needed"
            }
            Shut::LoanEnded(Ending::Released) => "its scope gave it back early. Ask the pool again",
            Shut::LoanEnded(Ending::Detached) => "it was detached from the pool",
            Shut::LoanEnded(Ending::Reclaimed(ReportKind::Unused)) => {
                "the reaper reclaimed it, because it lay unused while others waited"
            }
            Shut::LoanEnded(Ending::Reclaimed(ReportKind::LongHold)) => {
                "the reaper reclaimed it, because it was held for longer than max_hold"
            }
            Shut::LoanEnded(Ending::Reclaimed(_)) => {
                "the reaper reclaimed it, because the task that checked it out has finished"
            }
        };
        Error::new(
            ErrorKind::Revoked,
            format!(
                "the connection of pool {:?} cannot be used at {}: {why}",
                self.shared.config.name,
                Line(site)
            ),
        )
    }

    /// Starts the grace for a turn that is still out after its owner has gone.
    fn chase(&self, hold: Hold, stamp: Stamp) {
        if hold.purpose != Purpose::Upkeep {
            let grace = self.shared.config.guard_grace;
            self.shared.apply_now(|machine, effects| machine.mark_overdue(stamp, grace, effects));
        }
    }

    fn report(&self, kind: ReportKind, stamp: Stamp, taken_at: Option<Site>) -> Option<Report> {
        let holder = self.shared.apply_now(|machine, _| {
            machine.borrower(stamp).map(|(who, since)| who.holder(since, machine.now))
        })?;
        Some(Report { kind, holder, taken_at, revoked: true })
    }
}

fn rest_of<D: Driver>(turns: &Turns<LeaseParts<D>>) -> Option<Rest> {
    let link = turns.resting()?.as_ref()?;
    Some(Rest { progress: turns.progress(), is_plain: link.session.usage.is_plain() })
}

impl<D: Driver> Revocable for Lease<D> {
    fn rest(&self) -> Option<Rest> {
        self.gate.apply(|turns| rest_of(turns))
    }

    fn revoke(self: Arc<Self>, stamp: Stamp, why: ReportKind, rest: Option<Rest>) -> bool {
        let was_used =
            |turns: &Turns<_>| rest.is_some_and(|rest| rest.progress != turns.progress());
        match self.gate.revoke(stamp, Ending::Reclaimed(why), was_used) {
            Ended::Already => return false,
            Ended::Token(token) => token.into_iter().for_each(|link| self.shared.recycle(link)),
            Ended::Held(hold, stamp) => self.chase(hold, stamp),
        }
        true
    }
}

/// What handles point to. Only they and their scope do, so its count shows whether any is left.
pub(crate) struct Loan<D: Driver> {
    pub(crate) lease: Arc<Lease<D>>,
}

/// A loan of any pool, as a scope keeps it.
pub(crate) trait AnyLoan: Any + Send + Sync {
    /// Ends the loan with its scope. `last_handle` is where the latest `Conn` was taken.
    fn end(self: Arc<Self>, last_handle: Option<Site>);
    /// The scope is now polled by another task.
    fn moved_to(&self, task: Option<task::Id>);
}

impl<D: Driver> Loan<D> {
    #[inline]
    pub(crate) fn downcast(loan: Arc<dyn Any + Send + Sync>) -> Option<Arc<Self>> {
        loan.downcast().ok()
    }

    /// Gives the connection back now, unless someone has the turn or waits for it.
    pub(crate) fn release(&self) -> bool {
        let is_busy = |turns: &Turns<LeaseParts<D>>| {
            !turns.is_ended()
                && (!turns.is_quiet()
                    || turns.holder().is_some_and(|hold| hold.purpose != Purpose::Upkeep))
        };
        let ended =
            self.lease.gate.apply(|turns| (!is_busy(turns)).then(|| turns.end(Ending::Released)));
        let is_released = ended.is_some();
        if let Some(Ended::Token(Some(link))) = ended {
            self.lease.shared.recycle(link);
        }
        is_released
    }

    #[cold]
    fn end_untidily(
        &self,
        ended: Ended<LeaseParts<D>>,
        has_handles: bool,
        last_handle: Option<Site>,
    ) {
        let lease = &self.lease;
        let leaked_handle = |stamp| {
            has_handles
                .then(|| lease.report(ReportKind::HandleLeaked, stamp, last_handle))
                .flatten()
        };
        let report = match ended {
            Ended::Already | Ended::Token(None) => None,
            Ended::Token(Some(link)) => {
                let report = leaked_handle(link.stamp);
                lease.shared.recycle(link);
                report
            }
            Ended::Held(hold, stamp) => {
                lease.chase(hold, stamp);
                match hold.purpose {
                    Purpose::Lock | Purpose::Stream => {
                        lease.report(ReportKind::GuardLeaked, stamp, Some(hold.site))
                    }
                    _ => leaked_handle(stamp),
                }
            }
        };
        report.inspect(|report| lease.shared.events.report(report));
    }
}

impl<D: Driver> AnyLoan for Loan<D> {
    fn end(self: Arc<Self>, last_handle: Option<Site>) {
        // With no other handle left, nobody can make one.
        let has_handles = Arc::strong_count(&self) > 1;
        // Only the link leaves the lock, since copying a whole `Ended` out stalls the processor.
        let end_tidily = |turns: &mut Turns<LeaseParts<D>>| {
            turns.resting()?;
            match turns.end(Ending::ScopeEnded) {
                Ended::Token(link) => link,
                Ended::Held(..) | Ended::Already => None,
            }
        };
        if !has_handles && let Some(mut link) = self.lease.gate.apply(end_tidily) {
            // The lease's count and not the pool's, which all threads would fight over.
            let lease = self.lease.clone();
            link.spare_loan = Some(self);
            lease.shared.recycle(link);
        } else {
            let ended = self.lease.gate.apply(|turns| turns.end(Ending::ScopeEnded));
            self.end_untidily(ended, has_handles, last_handle);
        }
    }

    fn moved_to(&self, task: Option<task::Id>) {
        if let Some(loss) = &mut *self.lease.loss.lock() {
            loss.who.task = task;
        }
        let stamp = self.lease.gate.apply(|turns| turns.stamp());
        self.lease
            .shared
            .apply(|machine, _| machine.update_borrower(stamp, |who| Who { task, ..who }));
    }
}

/// An unscoped loan ends with its last handle. Any other has ended before.
impl<D: Driver> Drop for Loan<D> {
    fn drop(&mut self) {
        match self.lease.gate.apply(|turns| turns.end(Ending::ScopeEnded)) {
            Ended::Token(Some(mut link)) => {
                link.spare_loan = Some(Arc::new(Self { lease: self.lease.clone() }));
                self.lease.shared.recycle(link);
            }
            ended => self.end_untidily(ended, false, None),
        }
    }
}
