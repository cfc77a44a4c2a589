//! Statements that share a turn, and how one more boards.
//!
//! A *leader* takes the turn, sends its statement, and leaves the connection in the flight while it
//! waits. A *follower* borrows the connection from there, just to send its own. Each then has the turn
//! in order, as the flight's *head*, to take its answer (`landing.rs`).
//!
//! A lone leader is polled by its caller. Once another has boarded, tasks of the pool's take all the
//! answers, so a caller that stops polling holds nobody up.

use super::landing::Follower;
use super::statement::TakenOver;
use super::{Hold, Lease, Level, Needs, Place, Purpose, State, Turn, frame};
use crate::base::Error;
use crate::contract::Driver;
use crate::server::Link;
use std::collections::VecDeque;
use std::task::Waker;

/// What the followers may add up to. That fits a socket's buffers while the server is busy with the head.
const MOST_BYTES: usize = 64 << 10;
/// What each counts for at least, which bounds the depth.
const LEAST_BYTES: usize = 256;

/// How many may board one after another. What their turn keeps of each is freed only at its end.
const MOST_BOARDERS: u32 = 1024;

/// The latest leader's.
pub(super) struct Flight<D: Driver> {
    /// The connection, while the head waits for its answer and nobody is boarding.
    pub(super) link: Option<Box<Link<D>>>,
    level: Level,
    /// What the leader has readied the connection for.
    needs: Needs,
    pub(super) followers: VecDeque<Follower<D>>,
    pub(super) bytes: usize,
    /// Who is boarding, after the name of its turn.
    pub(super) boarder: Option<(u64, Hold)>,
    /// The leader's statement, on its way to a task.
    leader: Option<TakenOver>,
    /// The head has its answer, and waits for a boarder to bring the connection back.
    pub(super) is_recalled: bool,
    pub(super) head: Option<Waker>,
    /// How many have come to board.
    pub(super) boarders: u32,
    /// Nobody else may.
    pub(super) is_closed: bool,
    /// A cancel may hit any of those aboard.
    pub(super) is_cancelled: bool,
    /// The head was dropped while a boarder had the connection.
    pub(super) is_orphaned: bool,
    /// The reset in front of it has failed, so none of it has run.
    pub(super) is_unused: bool,
    /// Why the connection is given up once the followers have had their answers.
    pub(super) loss: Option<Error>,
}

impl<D: Driver> Flight<D> {
    fn new(level: Level, needs: Needs) -> Self {
        Self {
            link: None,
            level,
            needs,
            followers: VecDeque::new(),
            bytes: 0,
            boarder: None,
            leader: None,
            is_recalled: false,
            head: None,
            boarders: 0,
            is_closed: false,
            is_cancelled: false,
            is_orphaned: false,
            is_unused: false,
            loss: None,
        }
    }

    /// Whether any follower still has a caller.
    pub(super) fn is_awaited(&self) -> bool {
        self.followers.iter().any(|it| it.hold.purpose != Purpose::Cleanup)
    }
}

impl<D: Driver> State<D> {
    /// Whether a statement at the innermost level could board now.
    pub(super) fn is_boardable(&self) -> bool {
        let Some(flight) = self.flight.as_ref().filter(|it| it.link.is_some()) else {
            return false;
        };
        let can_move = self.parked.as_ref().is_some_and(|it| it.work.is_some());
        !flight.is_closed
            && !flight.is_recalled
            && flight.level == self.top()
            && self.holder.is_some_and(|it| it.purpose != Purpose::Cleanup)
            && (can_move || self.last_taken_over == self.turn)
    }

    /// Takes the turn that [`may_take`](Self::may_take) has allowed, or borrows the flight's connection.
    pub(super) fn take_or_board(&mut self, hold: Hold) -> Option<Box<Link<D>>> {
        if self.holder.is_none() {
            return self.take(hold);
        }
        // With a list of waiters, the leader's turn cannot end by the short path.
        self.waiters.get_or_insert_default();
        let (turn, leader) = (self.number_turn(hold), self.take_over());
        let flight = self.flight.as_mut()?;
        flight.boarder = Some((turn, hold));
        flight.leader = leader;
        flight.boarders += 1;
        flight.is_closed |= flight.boarders == MOST_BOARDERS;
        flight.link.take()
    }

    /// Leaves the connection where the next may board.
    pub(super) fn open_flight(&mut self, link: Option<Box<Link<D>>>) {
        if let Some(flight) = &mut self.flight {
            flight.link = link;
            self.woken.extend(flight.head.take());
        }
        self.offer();
    }

    /// The calls that have been sent behind the one that has the turn.
    pub(super) fn followers(&self) -> impl Iterator<Item = Hold> {
        self.flight.iter().flat_map(|flight| &flight.followers).map(|it| it.hold)
    }
}

impl<D: Driver> Lease<D> {
    /// The call that has the turn is about to be stopped.
    pub(super) fn expect_cancel(&self) {
        if let Some(flight) = &mut self.state.lock().flight {
            flight.is_closed = true;
            flight.is_cancelled = true;
        }
    }

    /// The caller of the follower whose turn has this name is gone.
    pub(crate) fn drop_follower(&self, turn: u64) {
        self.update(|state| {
            let is_head = state.turn == turn && state.holder.is_some();
            let Some(flight) = &mut state.flight else { return };
            let index = flight.followers.binary_search_by_key(&turn, |it| it.turn);
            // It may have to be cancelled, which nobody else need be exposed to.
            flight.is_closed |= is_head || index.is_ok();
            if let Ok(index) = index {
                flight.followers[index].hold = Hold::CLEANUP;
            } else if is_head {
                state.set_holder(Hold::CLEANUP);
            }
        });
    }
}

impl<D: Driver> Turn<D> {
    /// Whether it has only borrowed a flight's connection, and so can do no I/O.
    pub(crate) fn is_boarding(&self) -> bool {
        self.link.as_ref().is_some_and(|link| link.is_in_flight)
    }

    pub(super) fn boarder(&self) -> (u64, Hold) {
        let boarder = self.lease.state.lock().flight.as_ref().and_then(|flight| flight.boarder);
        boarder.unwrap_or((0, Hold::CLEANUP))
    }

    /// Lets others follow the call that it is about to wait for.
    pub(super) fn begin_flight(&self, needs: Needs) {
        let mut flight = Flight::new(Level::of(&self.frame), needs);
        let mut state = self.lease.state.lock();
        match &mut state.flight {
            Some(earlier) => std::mem::swap(&mut **earlier, &mut flight),
            None => return state.flight = Some(Box::new(flight)),
        }
        drop(state);
    }

    /// Whether a boarder's statement can follow with no step in between.
    pub(super) fn can_follow(&mut self, needs: &Needs) -> bool {
        let pool = &self.lease.pool;
        let is_alike = self.lease.state.lock().flight.as_ref().is_some_and(|flight| {
            flight.needs.session == needs.session && flight.needs.access == needs.access
        });
        // In a sandbox, each lone statement has a savepoint.
        let is_sound =
            self.frame.as_ref().map_or(pool.sandbox.is_none(), |it| it.failure().is_none());
        needs.shares
            && is_alike
            && is_sound
            && self.link.as_ref().is_some_and(|link| !pool.is_closed(link))
            && !self.must_change_level(needs)
            && self.declare_by_deferring(needs)
    }

    /// What a statement of this size would count for, unless the flight has no room for it.
    pub(crate) fn room_for(&self, size: usize) -> Option<usize> {
        let used = self.lease.state.lock().flight.as_ref()?.bytes;
        Some(size.max(LEAST_BYTES)).filter(|size| *size <= MOST_BYTES - used)
    }

    /// Has a boarder wait for a turn of its own, which comes as soon as the flight is over.
    pub(crate) fn step_back(self) -> Box<Place<D>> {
        let (turn, hold) = self.boarder();
        Place::new(&self.lease, self.frame.clone(), hold, turn, false)
    }

    /// Gives the flight its connection back. `false` if the head is gone, and the turn is now this one's.
    pub(super) fn end_boarding(&mut self) -> bool {
        if self.call.must_finish {
            // After a panic in the driver, nobody knows what it has sent.
            self.postpone_loss(&frame::dropped(self.site));
        }
        let leader = self.lease.update(|state| {
            let flight = state.flight.as_mut()?;
            flight.boarder = None;
            let leader = flight.leader.take();
            if !flight.is_orphaned {
                state.open_flight(self.link.take());
            }
            leader
        });
        if let Some(leader) = leader {
            self.lease.finish_elsewhere(leader);
        }
        let Some(link) = &mut self.link else { return true };
        link.is_in_flight = false;
        self.call.must_finish = true;
        false
    }

    /// Keeps the connection until the followers have had their answers, and then gives it up.
    pub(super) fn postpone_loss(&self, cause: &Error) {
        let mut loss = Some(cause.clone());
        if let Some(flight) = &mut self.lease.state.lock().flight {
            flight.is_closed = true;
            std::mem::swap(&mut flight.loss, &mut loss);
        }
    }
}
