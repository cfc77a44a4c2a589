//! A loan behind a gate, and the duties that the gate leaves to its caller.

use super::parts::Name;
use super::pool::{GRACE, Loan, Pool};
use super::task::Task;
use crate::handoff::gate::{Arrival, Gate, Shut};
use crate::handoff::queue::Host;
use crate::machine::slots::Stamp;
use crate::machine::turns::{Ended, Level, Obstacle, Returned, Seat, TurnParts};
use std::cell::RefCell;
use std::future::poll_fn;
use std::rc::Rc;

const JANITOR: Name = "janitor";

struct LeaseParts;

impl TurnParts for LeaseParts {
    type Token = Loan;
    type Holder = Name;
    type Ending = Ending;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Ending {
    ScopeEnded,
    Reclaimed,
}

/// Why there was no turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Refused {
    LoanEnded(Ending),
    LevelEnded,
}

#[derive(Clone)]
pub(crate) struct Lease(Rc<Inner>);

struct Inner {
    pool: Pool,
    gate: Gate<LeaseParts>,
    seats: RefCell<Vec<(Name, Seat)>>,
    statements: RefCell<Vec<Name>>,
}

impl Lease {
    pub(crate) fn new(loan: Loan) -> Self {
        let lease = Self(Rc::new(Inner {
            pool: loan.pool.clone(),
            gate: Gate::new(JANITOR, Ending::ScopeEnded),
            seats: RefCell::default(),
            statements: RefCell::default(),
        }));
        lease.open(loan);
        lease
    }

    /// Reuses the gate for the connection's next owner.
    pub(crate) fn open(&self, loan: Loan) {
        let stamp = loan.stamp;
        self.0.gate.apply(|turns| turns.open(loan, stamp));
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.0, &other.0)
    }

    pub(crate) fn try_turn(&self, who: Name) -> Option<Loan> {
        self.0.gate.try_take(Level::BASE, who)
    }

    pub(crate) fn turn(&self, level: Level, who: Name) -> Task<Result<Loan, Refused>> {
        let lease = self.0.clone();
        Task::new(async move {
            let turn = match lease.gate.arrive(level, who) {
                Ok(Arrival::Admitted(loan)) => Ok(loan),
                Ok(Arrival::Waiting(waiting)) => {
                    lease.seats.borrow_mut().push((who, waiting.seat));
                    poll_fn(|cx| waiting.poll(cx)).await
                }
                Err(shut) => Err(shut),
            };
            turn.map_err(|shut| match shut {
                Shut::LoanEnded(ending) => Refused::LoanEnded(ending),
                Shut::LevelEnded => Refused::LevelEnded,
            })
        })
    }

    /// Runs a statement that belongs inside `depth` levels, and passes the turn on.
    pub(crate) fn run(&self, turn: Loan, depth: usize, statement: Name) {
        assert_eq!(turn.connection.depth, depth, "{statement} ran in the wrong transaction");
        self.0.statements.borrow_mut().push(statement);
        self.put_back(turn);
    }

    /// A thread's work: waits for a turn outside any transaction, and runs a statement in it.
    pub(crate) fn run_when_ready(
        &self,
        turn: Task<Result<Loan, Refused>>,
        statement: Name,
    ) -> impl FnOnce() -> Result<(), Refused> + use<> {
        let lease = self.clone();
        move || turn.finish().map(|turn| lease.run(turn, 0, statement))
    }

    pub(crate) fn statements(&self) -> Vec<Name> {
        self.0.statements.borrow().clone()
    }

    pub(crate) fn put_back(&self, turn: Loan) {
        self.dispose(self.0.gate.apply(|turns| turns.put_back(turn, JANITOR)));
    }

    /// Passes over whichever waiter has been offered the turn ahead of `who`.
    pub(crate) fn skip_for(&self, who: Name) {
        let seat = self.0.seats.borrow().iter().find(|(name, _)| *name == who).unwrap().1;
        if let Some(Obstacle::Offered(ahead, _)) = self.0.gate.apply(|turns| turns.obstacle(seat)) {
            self.0.gate.apply(|turns| turns.skip(ahead));
        }
    }

    pub(crate) fn begin(&self, turn: &mut Loan, parent: Level) -> Option<Level> {
        let level = self.0.gate.apply(|turns| turns.push_level(parent, "transaction"))?;
        turn.connection.depth += 1;
        Some(level)
    }

    /// Returns whether the level was still there to commit.
    pub(crate) fn commit(&self, turn: &mut Loan, level: Level) -> bool {
        let is_open = self.0.gate.apply(|turns| turns.pop_level(level));
        turn.connection.depth -= usize::from(is_open);
        is_open
    }

    pub(crate) fn abandon(&self, level: Level) {
        self.dispose(self.0.gate.apply(|turns| turns.abandon_level(level, JANITOR)));
    }

    /// Returns whether it was this call that ended the loan.
    pub(crate) fn end(&self, ending: Ending) -> bool {
        self.wind_up(self.0.gate.apply(|turns| turns.end(ending)))
    }

    pub(crate) fn progress(&self) -> u64 {
        self.0.gate.apply(|turns| turns.progress())
    }

    /// Ends the loan with this stamp, unless it has been used since `unused_at`.
    pub(crate) fn revoke(&self, stamp: Stamp, unused_at: Option<u64>) -> bool {
        self.wind_up(self.0.gate.revoke(stamp, Ending::Reclaimed, |turns| {
            unused_at.is_some_and(|progress| progress != turns.progress())
        }))
    }

    /// Ends a loan that everyone has left, which must find the turn free.
    pub(crate) fn end_at_rest(&self) {
        let is_resting = self.0.gate.apply(|turns| turns.resting().is_some());
        assert!(is_resting, "a turn, a seat or a level was left behind");
        self.run(self.try_turn("last").expect("the turn is offered to nobody"), 0, "last");
        self.end(Ending::ScopeEnded);
    }

    fn dispose(&self, returned: Returned<LeaseParts>) {
        match returned {
            Returned::Kept => {}
            Returned::Unwind(mut turn, depth) => {
                turn.connection.depth = turn.connection.depth.min(depth);
                self.put_back(turn);
            }
            Returned::Surrender(loan) => _ = loan.release(),
        }
    }

    fn wind_up(&self, ended: Ended<LeaseParts>) -> bool {
        match ended {
            Ended::Already => return false,
            Ended::Token(loan) => _ = loan.release(),
            Ended::Held(_, stamp) => self
                .0
                .pool
                .apply_now(|machine, effects| machine.mark_overdue(stamp, GRACE, effects)),
        }
        true
    }
}
