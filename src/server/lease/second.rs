//! Whether a scope's connection is held by hand, so that the scope's other calls may go past it.
//!
//! A guard, a stream and a transaction by hand keep the connection while their caller goes on, and
//! that caller may ask again. Such a call can take a second checkout, unless the scope had state on the
//! connection before.

use super::siblings::User;
use super::{Hold, Lease, Level, Purpose, State};
use crate::base::{Error, Site, shielded};
use crate::contract::Driver;
use crate::server::{Link, ServerPool};
use std::sync::Arc;

impl<D: Driver> State<D> {
    /// Who holds the connection by hand, if anyone does and the scope had no state there before.
    pub(super) fn held_by_hand(&self) -> Option<Hold> {
        let hold = match self.levels.first() {
            Some((_, opener)) => Some(*opener).filter(|it| it.purpose == Purpose::ByHand),
            None => self.holder.filter(|it| it.purpose.is_open_ended()),
        };
        hold.filter(|_| self.was_stateless)
    }

    /// The first turn that a caller who asks now has to wait for.
    pub(super) fn first_turn_ahead(&self) -> u64 {
        // The callers of these two are done with them.
        let is_ahead = |it: Hold| !matches!(it.purpose, Purpose::Loan | Purpose::Cleanup);
        if self.holder.is_some_and(is_ahead) { self.turn } else { self.time + 1 }
    }
}

impl Hold {
    /// A handle and its clones mean one connection.
    pub(super) fn lets_past(self, waiter: Self) -> bool {
        waiter.user == 0 || self.user != waiter.user
    }
}

impl<D: Driver> Link<D> {
    /// Whether its owner would miss something on another connection.
    pub(crate) fn may_have_state(&self, pool: &Arc<ServerPool<D>>) -> bool {
        let ask = || shielded(|| pool.driver.may_have_state(&self.connection)) != Some(false);
        let has_begun = || pool.activity(self.stamp).in_transaction == Some(true);
        self.session.has_left_state() || (self.session.has_run_raw_code() && (ask() || has_begun()))
    }
}

impl<D: Driver> Lease<D> {
    /// Numbers a new handle to a connection that was checked out before. It `has_waited` for that
    /// checkout, together with others. Also says whether the connection is held by hand.
    pub(crate) fn admit(&self, site: Site, has_waited: bool) -> (User, bool) {
        let mut state = self.state.lock();
        let waiter = state.waiters.as_ref().and_then(|it| Some(it.next(state.top())?.1.hold));
        let pending = state
            .holder
            .filter(|it| it.purpose != Purpose::Loan)
            .into_iter()
            .chain(waiter)
            .chain(state.followers());
        let oldest = pending.filter(|it| it.user != 0).map(|it| it.user).min();
        let siblings_from =
            if has_waited { User::FIRST } else { oldest.unwrap_or(User::NO_SIBLINGS) };
        state.time += 1;
        state.youngest = state.time;
        (User { number: state.time, siblings_from, site }, state.held_by_hand().is_some())
    }

    /// Counts an older handle as a sibling of `user` if it has had a turn since that was taken.
    pub(crate) fn with_siblings_so_far(&self, user: User) -> User {
        let (turn, other) = self.state.lock().overlap;
        let is_sibling = turn > user.number && other < user.number;
        User {
            siblings_from: user.siblings_from.min(if is_sibling { other } else { u64::MAX }),
            ..user
        }
    }

    /// Who holds the connection by hand, if `waiter` may go past that.
    pub(crate) fn passable(&self, waiter: Hold) -> Option<Hold> {
        let state = self.state.lock();
        let hold = state.held_by_hand().filter(|it| it.lets_past(waiter))?;
        let stamp = state.stamp;
        drop(state);
        // A loan whose transaction is over is on its way back.
        let is_over = || self.pool.activity(stamp).in_transaction == Some(false);
        (hold.purpose != Purpose::Loan || !is_over()).then_some(hold)
    }

    /// Asks the driver whether raw code has really left state, for one who is about to keep the turn.
    pub(crate) fn reconsider_state(&self, link: &Link<D>) {
        let is_stateless = !link.may_have_state(&self.pool);
        let mut state = self.state.lock();
        if state.top() == Level::BASE {
            state.was_stateless = is_stateless;
        }
    }

    /// The name of the turn that the caller has.
    pub(crate) fn turn(&self) -> u64 {
        let state = self.state.lock();
        let boarder = state.flight.as_ref().and_then(|flight| flight.boarder);
        boarder.map_or(state.turn, |(turn, _)| turn)
    }

    /// The name of the latest turn, unless a call in it is sure to end by itself.
    pub(crate) fn idle_turn(&self) -> Option<u64> {
        let state = self.state.lock();
        let is_owned = state.parked.as_ref().is_some_and(|it| it.work.is_some());
        let is_idle =
            |it: Hold| (it.purpose.is_open_ended() && !is_owned) || state.has_idle_closure();
        state.holder.is_none_or(is_idle).then_some(state.turn)
    }

    /// Says that the guard which has the turn is about to be dropped, so that nobody need go past it.
    #[cfg(feature = "sqlx")]
    pub(crate) fn expect_return_soon(&self) {
        self.state.lock().was_stateless = false;
    }

    /// Whether the scope may have state here, apart from what a holder by hand is leaving.
    pub(crate) fn may_have_state(self: &Arc<Self>) -> bool {
        let mut state = self.state.lock();
        let is_free = state.holder.is_none() && state.is_quiet() && state.link.is_some();
        if !is_free {
            return state.held_by_hand().is_none();
        }
        let link = state.take(Hold::CLEANUP);
        drop(state);
        let may_have = link.as_ref().is_none_or(|link| link.may_have_state(&self.pool));
        self.put_back(link);
        may_have
    }

    /// A call of the scope that may write is to run on a second checkout.
    pub(crate) fn note_statement_elsewhere(&self, call: Hold) {
        let mut state = self.state.lock();
        state.time += 1;
        state.rare().elsewhere = Some((state.time, call));
    }

    /// Fails if `reader` would read an id or a count from before such a statement.
    /// `made_in` is the turn that left the value.
    pub(crate) fn check_nothing_elsewhere(&self, reader: Hold, made_in: u64) -> Result<(), Error> {
        let elsewhere = self.state.lock().rare.as_ref().and_then(|it| it.elsewhere);
        let is_meant = |call: Hold| reader.user == 0 || call.user == reader.user;
        let later = elsewhere.filter(|(time, call)| *time > made_in && is_meant(*call));
        let Some((_, Hold { site: there, .. })) = later else { return Ok(()) };
        let site = reader.site;
        Err(Error::misuse(format!(
            "the statement at {site} reads what an earlier one left on its connection, but the one at {there} ran on a second checkout, \
             since a guard or a transaction had the scope's. Have that one return the value"
        )))
    }
}
