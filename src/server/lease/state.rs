//! Whose turn it is on one lent connection, as a plain state machine.
//!
//! Each open transaction or savepoint is a level, and only callers at the innermost get turns.

use super::flight::Flight;
use super::glance::{Callers, Verdict};
use super::statement::{Answer, Parked};
use super::waiters::Waiters;
use super::{Ending, Frame, Hold, Purpose, User, Witness};
use crate::base::{Error, Site};
use crate::contract::Driver;
use crate::server::pool::Stamp;
use crate::server::{Link, Remembered, SessionState, Who};
use std::sync::Arc;
use std::task::Waker;

/// Names a transaction or savepoint. Never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Level(u64);

impl Level {
    /// Outside any transaction.
    pub(super) const BASE: Self = Self(0);

    pub(super) fn of(frame: &Option<Arc<Frame>>) -> Self {
        frame.as_ref().map_or(Self::BASE, |frame| frame.level)
    }
}

/// What a lease had when it ended.
pub(super) struct Ended<D: Driver> {
    pub(super) link: Option<Box<Link<D>>>,
    /// Who has the turn, and will surrender the connection.
    pub(super) holder: Option<Hold>,
    pub(super) stamp: Stamp,
    /// To be dropped outside the lock.
    _loss: Option<Box<Loss>>,
    _rare: Option<Box<Rare>>,
}

impl<D: Driver> Ended<D> {
    /// Where the guard was taken that has the turn, if that is expected to come back late.
    pub(super) fn loan(&self) -> Option<Site> {
        self.holder.filter(|hold| hold.purpose == Purpose::Loan).map(|hold| hold.site)
    }
}

/// How a lease came to lose a connection.
pub(super) struct Loss {
    pub(super) cause: Error,
    /// As it was at the loss.
    pub(super) session: SessionState,
    pub(super) owner: Who,
    /// That of the connection which was lost.
    pub(super) stamp: Stamp,
    pub(super) _task: Option<Remembered>,
}

impl Loss {
    pub(super) fn new(cause: Error, session: SessionState, owner: Who, stamp: Stamp) -> Box<Self> {
        Box::new(Self { cause, session, owner, stamp, _task: owner.task.map(Remembered::new) })
    }
}

/// Something to drop once an abandoned level has been rolled back, or found committed.
pub(crate) type AfterRollback = Box<dyn Send>;

/// What few leases have, kept apart so that the others end quickly.
#[derive(Default)]
pub(super) struct Rare {
    /// When a call of its scope last went to a second checkout, and which.
    pub(super) elsewhere: Option<(u64, Hold)>,
    pub(super) callers: Callers,
    /// The latest turn whose closure has lent its scope.
    pub(super) lent_in: u64,
    /// The turn and the count of wake-ups at which a closure was found idle.
    pub(super) idle_closure: Option<(u64, u64)>,
    /// With the turn that it is for.
    pub(super) verdict: Option<(u64, Verdict)>,
}

pub(super) struct State<D: Driver> {
    /// `None` while someone has the turn, and after a loss until a turn fetches another.
    pub(super) link: Option<Box<Link<D>>>,
    pub(super) holder: Option<Hold>,
    pub(super) stamp: Stamp,
    pub(super) ending: Option<Ending>,
    /// Goes up whenever anything moves.
    pub(super) progress: u64,
    /// Numbers the turns and the handles, in one order.
    pub(super) time: u64,
    /// The number of the youngest handle.
    pub(super) youngest: u64,
    /// The latest turn of any older one, and that one's number.
    pub(super) overlap: (u64, u64),
    pub(super) wakes: u64,
    /// The scope had no state here when the outermost of the present turns and levels began.
    pub(super) was_stateless: bool,
    pub(super) rare: Option<Box<Rare>>,
    /// Names the latest turn.
    pub(super) turn: u64,
    pub(super) levels: Vec<(Level, Hold)>,
    /// A level has ended from outside, and nobody gets the turn until it has been rolled back.
    pub(super) must_unwind: bool,
    /// The frames of such levels, until the turn that rolls them back has ended.
    pub(super) abandoned: Vec<(Arc<Frame>, Option<AfterRollback>)>,
    /// It ended in a transaction that raw code may have committed, which nobody will ask about.
    pub(super) has_ended_in_doubt: bool,
    /// `None` until this owner has had someone wait.
    pub(super) waiters: Option<Box<Waiters>>,
    /// Names the waiters' timer while it runs. Each owner has its own, since runtimes may differ.
    pub(super) timer: Option<u64>,
    pub(super) loss: Option<Box<Loss>>,
    /// `None` until it has had a statement that others could follow.
    pub(super) flight: Option<Box<Flight<D>>>,
    /// The turn's statement, between two polls.
    pub(super) parked: Option<Parked>,
    /// The statement has been woken since its last poll began.
    pub(super) is_woken: bool,
    /// For each turn whose statement was taken over, where its caller will find the result.
    pub(super) taken_over: Vec<(u64, Answer)>,
    pub(super) last_taken_over: u64,
    /// The checkout, if any, in which a turn may have left state.
    pub(super) has_state_under: Option<Stamp>,
    /// They hear of the turn's end.
    pub(super) witnesses: Vec<Box<dyn Witness<D>>>,
    /// For the caller to wake once it has released the lock.
    pub(super) woken: Vec<Waker>,
}

impl<D: Driver> State<D> {
    pub(super) fn new() -> Self {
        Self {
            link: None,
            holder: None,
            stamp: Stamp::default(),
            ending: Some(Ending::ScopeEnded),
            progress: 0,
            time: User::FIRST,
            youngest: 0,
            overlap: (0, 0),
            wakes: 0,
            was_stateless: false,
            rare: None,
            turn: 0,
            levels: Vec::new(),
            must_unwind: false,
            abandoned: Vec::new(),
            has_ended_in_doubt: false,
            waiters: None,
            timer: None,
            loss: None,
            flight: None,
            parked: None,
            is_woken: false,
            taken_over: Vec::new(),
            last_taken_over: 0,
            has_state_under: None,
            witnesses: Vec::new(),
            woken: Vec::new(),
        }
    }

    #[inline]
    pub(super) fn open(&mut self, link: Box<Link<D>>) {
        self.stamp = link.stamp;
        self.ending = None;
        self.store(Some(link));
    }

    /// Whether a turn that ends has nothing to do but to leave the connection here.
    pub(super) fn is_simple(&self) -> bool {
        self.ending.is_none()
            && self.waiters.is_none()
            && self.abandoned.is_empty()
            && self.witnesses.is_empty()
    }

    /// Whether nobody waits, and no transaction is open.
    pub(super) fn is_quiet(&self) -> bool {
        self.waiters.as_ref().is_none_or(|waiters| waiters.is_empty())
            && self.levels.is_empty()
            && !self.flight.as_ref().is_some_and(|flight| flight.is_awaited())
    }

    pub(super) fn top(&self) -> Level {
        self.levels.last().map_or(Level::BASE, |(level, _)| *level)
    }

    /// Takes the connection if it is here and there is nobody to consider.
    pub(super) fn take_at_once(&mut self, hold: Hold) -> Option<Box<Link<D>>> {
        let is_free = self.link.is_some() && self.waiters.is_none() && self.levels.is_empty();
        if is_free { self.take(hold) } else { None }
    }

    /// Whether a caller that arrived as number `arrival` may have the turn now, or board its flight.
    pub(super) fn may_take(&self, level: Level, arrival: u64, hold: Hold) -> Result<bool, Ending> {
        self.ending.map_or(Ok(()), Err)?;
        if level != self.top() {
            let is_open = level == Level::BASE || self.levels.iter().any(|(it, _)| *it == level);
            return if is_open { Ok(false) } else { Err(Ending::FrameEnded) };
        }
        let next = self.waiters.as_ref().and_then(|waiters| waiters.next(level));
        let is_free = self.holder.is_none() || (hold.shares && self.is_boardable());
        Ok(is_free && next.is_none_or(|(seat, _)| seat.arrival >= arrival))
    }

    pub(super) fn take(&mut self, hold: Hold) -> Option<Box<Link<D>>> {
        self.set_holder(hold);
        self.turn = self.number_turn(hold);
        self.is_woken = false;
        if self.levels.is_empty() {
            self.was_stateless =
                self.link.as_ref().is_some_and(|it| it.session.is_surely_stateless());
        }
        self.link.take()
    }

    #[inline]
    pub(super) fn number_turn(&mut self, hold: Hold) -> u64 {
        self.time += 1;
        if (1..self.youngest).contains(&hold.user) {
            self.overlap = (self.time, hold.user);
        }
        self.time
    }

    pub(super) fn rare(&mut self) -> &mut Rare {
        self.rare.get_or_insert_default()
    }

    pub(super) fn set_holder(&mut self, hold: Hold) {
        self.holder = Some(hold);
        self.progress += 1;
    }

    #[inline]
    pub(super) fn store(&mut self, link: Option<Box<Link<D>>>) {
        self.link = link;
        self.holder = None;
        self.progress += 1;
    }

    /// Ends a turn. Returns the connection if the lease has ended, so that it goes back to the pool.
    pub(super) fn put_back(&mut self, link: Option<Box<Link<D>>>) -> Option<Box<Link<D>>> {
        if self.ending.is_some() && !self.must_unwind {
            self.holder = None;
            return link;
        }
        self.store(link);
        self.offer();
        None
    }

    /// Wakes whoever is next, if the turn is free or that one can board.
    pub(super) fn offer(&mut self) {
        let top = self.top();
        let is_free = self.holder.is_none() && !self.must_unwind;
        let is_boardable = self.is_boardable();
        match &mut self.waiters {
            Some(waiters) if is_free => {
                self.progress += 1;
                waiters.offer(top, &mut self.woken);
            }
            Some(waiters) if is_boardable => waiters.offer_boarding(top, &mut self.woken),
            _ => {}
        }
    }

    /// Opens a level inside `parent`, unless that has ended. Only the turn's holder may call it.
    pub(super) fn push_level(&mut self, parent: Level, hold: Hold) -> Option<Level> {
        (self.ending.is_none() && self.top() == parent).then(|| {
            self.progress += 1;
            self.levels.push((Level(self.progress), hold));
            Level(self.progress)
        })
    }

    /// Ends a level and those inside it, and returns whether it was open. The caller has the turn,
    /// and finishes the transaction itself.
    pub(super) fn pop_level(&mut self, level: Level) -> bool {
        let Some(index) = self.levels.iter().position(|(open, _)| *open == level) else {
            return false;
        };
        self.levels.truncate(index);
        self.wake_abandoned();
        if let Some(waiters) = &mut self.waiters {
            waiters.turn_away(level, &mut self.woken);
        }
        true
    }

    /// If a level was abandoned and the turn is free, takes it to roll back to the depth returned.
    /// Whatever frees the turn or abandons a level must call this before it releases the lock.
    pub(super) fn unwind(&mut self, hold: Hold) -> Option<(Option<Box<Link<D>>>, usize)> {
        let is_due = self.holder.is_none() && std::mem::take(&mut self.must_unwind);
        is_due.then(|| (self.take(hold), self.levels.len()))
    }

    /// Takes the abandoned frames, if no turn is left that could roll them back. Call it after
    /// [`unwind`](Self::unwind), and drop them outside the lock.
    pub(super) fn take_unwound(&mut self) -> Vec<(Arc<Frame>, Option<AfterRollback>)> {
        if self.holder.is_none() { std::mem::take(&mut self.abandoned) } else { Vec::new() }
    }

    /// Ends a lease that has nothing to clear away.
    pub(super) fn end_at_once(&mut self) -> Option<Box<Link<D>>> {
        if self.waiters.is_some()
            || !self.levels.is_empty()
            || self.loss.is_some()
            || self.rare.is_some()
        {
            return None;
        }
        let link = self.link.take()?;
        self.ending = Some(Ending::ScopeEnded);
        Some(link)
    }

    /// `None` if it has ended before.
    pub(super) fn end(&mut self, ending: Ending) -> Option<Ended<D>> {
        if self.ending.is_some() {
            return None;
        }
        self.ending = Some(ending);
        self.timer = None;
        // The reset rolls back too, but tells nobody what it has found.
        self.must_unwind &= self.abandoned.iter().any(|(_, then)| then.is_some());
        let is_locked =
            self.holder.is_some_and(|it| matches!(it.purpose, Purpose::Lock | Purpose::Loan));
        self.has_ended_in_doubt = !self.levels.is_empty()
            && self.link.as_ref().map_or(is_locked, |link| link.session.is_unverified());
        self.levels.clear();
        self.wake_abandoned();
        if let Some(mut waiters) = self.waiters.take() {
            waiters.turn_away(Level::BASE, &mut self.woken);
        }
        let link = self.link.take();
        let _loss = self.loss.take();
        Some(Ended { link, holder: self.holder, stamp: self.stamp, _loss, _rare: self.rare.take() })
    }
}
