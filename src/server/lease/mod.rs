//! A connection while it is lent: taking turns on it, and mending what a turn leaves behind.
//!
//! A lease is one `State` behind one lock, which only this module takes. Having the turn is having
//! the connection: a [`Turn`] or a guard takes it out of the lease, and puts it back afterwards.
//! Whoever asks meanwhile waits in order, unless it can board a flight. When the owner ends, the
//! connection goes back to the pool, at once or as soon as it is put back.

mod conclude;
mod declare;
mod flight;
pub(crate) mod frame;
mod glance;
mod handle;
mod landing;
mod outcome;
mod place;
mod prepare;
mod read_only;
mod replace;
mod sandbox;
mod second;
mod siblings;
mod state;
pub(crate) mod statement;
mod supervise;
mod turn;
mod unwind;
mod wait;
mod waiters;
mod witness;

pub(crate) use frame::{Frame, Hooks};
pub(crate) use glance::{Callers, Glance, Verdict};
pub(crate) use handle::{AnyHandle, Handle, Reporter};
pub(crate) use landing::Landed;
pub(crate) use place::Place;
pub(crate) use prepare::Needs;
pub(crate) use read_only::Access;
pub(crate) use siblings::{Act, Marks, User};
pub(crate) use state::{AfterRollback, Level};
pub(crate) use turn::Turn;
pub(crate) use wait::Passage;
pub(crate) use witness::Witness;

use crate::base::{Error, ErrorKind, ReportKind, Site, shielded};
use crate::contract::{Driver, Effect, Occasion};
use crate::rt::{AtomicBool, AtomicU32, Mutex};
use crate::server::pool::Stamp;
use crate::server::{Link, ServerPool};
use outcome::Sent;
use state::{Ended, Loss, State};
use std::ops::ControlFlow::Continue;
use std::sync::Arc;
use supervise::{Call, End, Trouble};
use tokio::task;

/// Who has a turn or asks for one.
#[derive(Clone, Copy)]
pub(crate) struct Hold {
    pub(crate) site: Site,
    pub(crate) task: Option<task::Id>,
    pub(crate) purpose: Purpose,
    /// How many transactions and savepoints the caller is inside.
    pub(crate) depth: u8,
    /// The number of the handle that it is on, or zero for a call on the pool.
    pub(crate) user: u64,
    /// It would board a flight, and need not wait for its end.
    pub(crate) shares: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Lock,
    /// A lock that a task gives back, a moment after its user is done.
    Loan,
    Stream,
    Statement,
    /// Beginning or ending a transaction.
    Transaction,
    /// Beginning one whose caller goes on beside it, and ends it by hand.
    ByHand,
    /// The pool's own work, which has its own deadline.
    Cleanup,
}

impl Purpose {
    /// Whether its caller goes on while it has the turn.
    fn is_open_ended(self) -> bool {
        matches!(self, Self::Lock | Self::Loan | Self::Stream)
    }

    fn is_step(self) -> bool {
        matches!(self, Self::Transaction | Self::ByHand)
    }
}

impl Hold {
    const CLEANUP: Self = Self {
        site: Site::caller(),
        task: None,
        purpose: Purpose::Cleanup,
        depth: 0,
        user: 0,
        shares: false,
    };
}

/// What the choice of a server must know of a lease.
#[derive(Clone, Copy)]
pub(crate) struct Condition {
    pub(crate) is_lost: bool,
    /// The owner would miss its state on another server.
    pub(crate) has_state: bool,
}

/// Why there will be no turn.
#[derive(Clone, Copy, PartialEq)]
enum Ending {
    ScopeEnded,
    Released,
    Detached,
    Reclaimed(ReportKind),
    /// The lease goes on, but the caller's transaction has ended.
    FrameEnded,
}

/// One owner's right to a connection. It is reused for the next owner only if no handle is left.
#[repr(align(128))]
pub(crate) struct Lease<D: Driver> {
    pub(crate) pool: Arc<ServerPool<D>>,
    state: Mutex<State<D>>,
    /// The thread that is polling the statement, or zero. Only the turn's holder writes these two.
    polled_on: AtomicU32,
    /// The statement that is being polled has lost its caller.
    is_abandoned: AtomicBool,
    /// The watchdog has left a verdict.
    is_interrupted: AtomicBool,
}

impl<D: Driver> Lease<D> {
    /// Runs one event, then wakes whom it concerns with the lock released.
    fn update<R>(&self, event: impl FnOnce(&mut State<D>) -> R) -> R {
        let mut state = self.state.lock();
        let result = event(&mut state);
        let woken = std::mem::take(&mut state.woken);
        drop(state);
        for waker in woken {
            waker.wake();
        }
        result
    }

    /// Takes the turn if it is free, no transaction is open and the connection needs no care.
    #[inline(always)]
    pub(crate) fn try_take(self: &Arc<Self>, hold: Hold, next: Effect) -> Option<Box<Link<D>>> {
        if self.pool.prepares_each_turn() {
            return None;
        }
        let mut link = self.state.lock().take_at_once(hold)?;
        let is_raw = next == Effect::Unknown;
        if link.needs_flush
            || self.pool.is_closed(&link)
            || (is_raw && self.needs_preparing(&mut link, Occasion::Lock))
        {
            self.put_back(Some(link));
            return None;
        }
        Some(link)
    }

    fn needs_preparing(&self, link: &mut Link<D>, occasion: Occasion) -> bool {
        let ask = || self.pool.driver.prepare(&mut link.connection, occasion).is_some();
        shielded(ask) != Some(false)
    }

    /// Ends a turn. There is no `link` if the connection was lost in it.
    #[inline]
    pub(crate) fn put_back(self: &Arc<Self>, link: Option<Box<Link<D>>>) {
        match self.state.try_lock().filter(|state| state.is_simple()) {
            Some(mut state) => state.store(link),
            None => self.hand_on(link),
        }
    }

    fn hand_on(self: &Arc<Self>, link: Option<Box<Link<D>>>) {
        let mut replies = Vec::new();
        let Continue(mut link) = self.pass_to_followers(link, &mut replies) else { return };
        self.tell_witnesses(link.as_deref_mut());
        drop(replies);
        let (returned, unwinding, _unwound) = self.update(|state| {
            (state.put_back(link), state.unwind(Hold::CLEANUP), state.take_unwound())
        });
        match (returned, unwinding) {
            (Some(link), _) => self.pool.recycle(link),
            (_, Some((link, depth))) => {
                Turn::new(self, link, None, Hold::CLEANUP).clean_up(Some(depth));
            }
            (None, None) => {}
        }
    }

    /// The guard that has the turn may outlive the lease.
    pub(crate) fn expect_late_return(&self) {
        if let Some(holder) = &mut self.state.lock().holder {
            holder.purpose = Purpose::Loan;
        }
    }

    pub(crate) fn condition(&self) -> Condition {
        let state = self.state.lock();
        let is_lost = state.loss.as_ref().is_some_and(|loss| loss.stamp == state.stamp);
        Condition { is_lost, has_state: state.has_state_under == Some(state.stamp) }
    }

    /// Its owner has been cancelled, or has dropped a call.
    fn note_giving_up(&self) {
        self.pool.borrower_gave_up(self.stamp());
    }

    pub(crate) fn stamp(&self) -> Stamp {
        self.state.lock().stamp
    }

    /// If nobody is using it: a number that changes with each use, and whether its session is plain.
    pub(crate) fn rest(&self) -> Option<(u64, bool)> {
        let state = self.state.lock();
        let link = state.link.as_ref().filter(|_| state.is_quiet())?;
        Some((state.progress, link.session.is_plain()))
    }

    /// Ends the lease that the reaper saw, unless it has ended or been used since its `rest`.
    /// Returns whether there is something to report now.
    pub(crate) fn revoke(&self, stamp: Stamp, why: ReportKind, rest: Option<u64>) -> bool {
        let ended = self.update(|state| {
            let is_used = rest.is_some_and(|rest| rest != state.progress);
            let is_same = state.stamp == stamp && !is_used;
            is_same.then(|| state.end(Ending::Reclaimed(why))).flatten()
        });
        let is_excused = why == ReportKind::TaskFinished;
        ended.is_some_and(|ended| {
            let is_news = !is_excused || ended.loan().is_none();
            self.wind_up(ended);
            is_news
        })
    }

    /// Gives back the connection of a lease that has ended, or starts the grace for its turn.
    fn wind_up(&self, ended: Ended<D>) {
        let loan = ended.loan();
        if let Some(link) = ended.link {
            self.pool.recycle(link);
        } else if ended.holder.is_some_and(|hold| hold.purpose != Purpose::Cleanup) {
            self.pool.start_grace(ended.stamp, loan);
        }
    }

    fn refusal(&self, ending: Ending, site: Site) -> Error {
        let why = match ending {
            Ending::FrameEnded => "the transaction that it belongs to has ended",
            Ending::ScopeEnded => {
                "the scope that owned it has ended. Keep the pool instead, and ask it for a handle when one is needed"
            }
            Ending::Released => "its scope gave it back early. Ask the pool again",
            Ending::Detached => "it was detached from the pool",
            Ending::Reclaimed(ReportKind::Unused) => {
                "the reaper reclaimed it, because it lay unused while others waited"
            }
            Ending::Reclaimed(ReportKind::LongHold) => {
                "the reaper reclaimed it, because it was held for longer than max_hold"
            }
            Ending::Reclaimed(_) => {
                "the reaper reclaimed it, because the task that checked it out has finished"
            }
        };
        let name = &self.pool.config.name;
        let message = format!("the connection of pool {name:?} cannot be used at {site}: {why}");
        Error::new(ErrorKind::Revoked, message)
    }
}
