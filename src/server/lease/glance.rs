//! What the watchdog sees of a lease, and how it ends a call there.

use super::{Frame, Hold, Lease, Purpose};
use crate::base::{Error, Site};
use crate::contract::Driver;
use crate::rt::Ordering;
use crate::server::Origin;
use crate::server::pool::Stamp;
use futures::task::ArcWake;
use std::sync::Arc;

/// Those who cannot go on until a checkout's caller has.
#[derive(Clone, Default)]
pub(crate) struct Callers {
    /// The scope that has asked twice, and those around it.
    pub(crate) scopes: Vec<Origin>,
    /// The transactions that an isolated scope has left.
    pub(crate) frames: Vec<Arc<Frame>>,
    /// What has let it go ahead of others, which is given back with the checkout.
    pub(crate) pass: Option<Arc<dyn Send + Sync>>,
}

/// Why the watchdog ends a call.
#[derive(Clone)]
pub(crate) enum Verdict {
    /// No answer will come.
    Lost(Error),
    Deadlock(Error),
}

/// A lease at one instant.
#[derive(Clone)]
pub(crate) struct Glance {
    pub(crate) turn: u64,
    /// How often its calls have been woken.
    pub(crate) wakes: u64,
    pub(crate) holder: Option<Hold>,
    /// Who began the outermost of the pool's transactions.
    pub(crate) transaction: Option<Hold>,
    /// A call has been woken, and its caller has yet to poll it.
    pub(crate) is_woken: bool,
    /// A call of the driver's own is under way, which waits for nothing but the server.
    pub(crate) is_in_call: bool,
    /// A call that borrows from its caller waits for something, which may not be the server.
    pub(crate) is_in_closure: bool,
    /// That call has lent its scope.
    pub(crate) has_lent: bool,
    pub(crate) callers: Callers,
}

impl Glance {
    /// The line at which it took what it keeps by hand, or else began its transaction.
    pub(crate) fn kept_at(&self) -> Option<Site> {
        self.transaction.or(self.holder).map(|hold| hold.site)
    }

    /// Whether what it has locked is kept by a guard, or by a transaction that ends by hand.
    pub(crate) fn is_held_by_hand(&self) -> bool {
        self.transaction.is_none_or(|opener| opener.purpose == Purpose::ByHand)
    }
}

impl<D: Driver> Lease<D> {
    /// `None` unless it has that checkout.
    pub(crate) fn glance(&self, stamp: Stamp) -> Option<Glance> {
        let state = self.state.lock();
        let parked = state.parked.as_ref();
        let is_statement = state.holder.is_some_and(|it| it.purpose == Purpose::Statement);
        let is_in_call =
            parked.is_some_and(|it| it.work.is_some() || state.last_taken_over == state.turn);
        (state.stamp == stamp).then(|| Glance {
            turn: state.turn,
            wakes: state.wakes,
            holder: state.holder,
            transaction: state.levels.first().map(|(_, opener)| *opener),
            is_woken: parked.is_some() && state.is_woken,
            is_in_call,
            is_in_closure: is_statement && parked.is_some() && !is_in_call,
            has_lent: state.rare.as_ref().is_some_and(|it| it.lent_in == state.turn),
            callers: state.rare.as_ref().map(|it| it.callers.clone()).unwrap_or_default(),
        })
    }

    pub(crate) fn set_callers(&self, mut callers: Callers) {
        std::mem::swap(&mut self.state.lock().rare().callers, &mut callers);
    }

    /// The scopes that wait for this checkout's caller.
    pub(super) fn calling_scopes(&self) -> Vec<Origin> {
        self.state.lock().rare.as_ref().map(|it| it.callers.scopes.clone()).unwrap_or_default()
    }

    /// Its scope is being lent, perhaps from inside a call on this connection.
    pub(super) fn note_loan(&self) {
        if self.polled_on.load(Ordering::Relaxed) == Origin::unscoped().thread() {
            let mut state = self.state.lock();
            state.rare().lent_in = state.turn;
        }
    }

    /// The closure that has the turn runs nothing on the server, so it counts as a guard until it is woken.
    pub(crate) fn note_idle_closure(&self, turn: u64) {
        let mut state = self.state.lock();
        if state.turn == turn {
            state.rare().idle_closure = Some((turn, state.wakes));
        }
    }

    /// Passes a verdict to the call that is under way, and says whether there is one that the pool
    /// polls. `None` if that turn is over.
    pub(crate) fn interrupt(
        self: &Arc<Self>,
        stamp: Stamp,
        turn: u64,
        verdict: Verdict,
    ) -> Option<bool> {
        let mut verdict = Some((turn, verdict));
        let mut state = self.state.lock();
        let holder = state.holder.filter(|_| state.stamp == stamp && state.turn == turn)?;
        if holder.purpose.is_open_ended() && state.parked.is_none() {
            return Some(false);
        }
        std::mem::swap(&mut state.rare().verdict, &mut verdict);
        self.is_interrupted.store(true, Ordering::Relaxed);
        drop(state);
        Self::wake_by_ref(self);
        Some(true)
    }

    /// The verdict on the call that has the turn, if there is one.
    #[cold]
    pub(super) fn verdict(&self) -> Option<Verdict> {
        let state = self.state.lock();
        self.is_interrupted.store(false, Ordering::Relaxed);
        let (turn, verdict) = state.rare.as_ref()?.verdict.as_ref()?;
        (*turn == state.turn).then(|| verdict.clone())
    }
}
