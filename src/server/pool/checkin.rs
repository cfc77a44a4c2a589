//! Taking a connection back from its owner, alive or dead.

use super::{Link, Phase, ServerPool, State, Timing};
use crate::base::{ErrorKind, Reset, shielded};
use crate::contract::{Deferral, Driver, Fault, Return, Step};
use crate::server::SessionState;
use std::sync::Arc;
use std::time::Duration;

/// An unused connection that is found dead later than this tells nothing about new ones.
const SHORT_LIFE: Duration = Duration::from_secs(1);
pub(super) const HUNG_UP: &str = "the server closed the connection just after the login";

impl<D: Driver> ServerPool<D> {
    #[inline(always)]
    pub(crate) fn recycle(self: &Arc<Self>, mut link: Box<Link<D>>) {
        self.events.meter.time(Timing::Use, &link.lent);
        let mut next = if link.session.is_unsettled() {
            Phase::Closing
        } else if link.session.depth() > 0 || self.sandbox.is_some() || self.needs_reset(&mut link)
        {
            Phase::Resetting
        } else {
            Phase::Ready
        };
        let offer = if next == Phase::Resetting { self.deferral(&link.session) } else { None };
        let mut returned = Return::new(offer);
        let tell_driver = || {
            self.driver.on_return(&mut link.connection, &mut returned);
            if returned.is_reset_deferred {
                self.note_deferred_reset(&mut link);
                next = Phase::Ready;
            }
            returned.life_left
        };
        let life_left = shielded(tell_driver).unwrap_or(Some(Duration::ZERO));
        if next == Phase::Ready {
            link.session = SessionState::default();
        }
        let now = link.has_waited.then(|| self.clock.now());
        let mut state = self.lock();
        if let Some(now) = now {
            state.note_return(&mut link, now);
        } else if state.is_timing_waits() {
            state.advance(self.clock.now());
        }
        if let Some(life_left) = life_left
            && self.sandbox.is_none()
        {
            link.life.retire_at = link.life.retire_at.min(state.now + life_left);
        }
        state.give_back(link, next);
        self.unlock(state);
    }

    /// Closes a connection that is of no more use.
    pub(crate) fn discard(self: &Arc<Self>, link: Box<Link<D>>) {
        self.update(|state| state.give_back(link, Phase::Closing));
    }

    /// Whether the session is cleaned before the next owner gets it.
    pub(super) fn needs_reset(&self, link: &mut Link<D>) -> bool {
        let Link { connection, session, .. } = link;
        let is_wanted = match self.config.reset {
            Reset::Always => session.is_used(),
            // A failure may be the connection's own, as when its login has been dropped.
            Reset::UnlessPlain => !session.is_plain() || session.has_failed(),
            Reset::Never => false,
        };
        let driver_has_one = || self.driver.reset(connection, session.usage()).is_some();
        is_wanted && (self.reset.is_some() || shielded(driver_has_one) != Some(false))
    }

    /// Whether the driver may send its reset with the next owner's first statement. That must be all
    /// there is to do between owners. And state that is known, such as a lock, must not wait for it.
    fn deferral(&self, session: &SessionState) -> Option<Deferral> {
        let has_more_to_do = session.depth() > 0
            || self.sandbox.is_some()
            || self.reset.is_some()
            || self.on_connect.is_some();
        let is_conditional = session.is_surely_stateful();
        let is_offered = !has_more_to_do && (!is_conditional || session.has_run_raw_code());
        let timeout = self.config.cleanup_timeout;
        is_offered.then(|| Deferral { usage: session.usage(), timeout, is_conditional })
    }

    fn note_deferred_reset(&self, link: &mut Link<D>) {
        if let Some(calls) = self.step_calls.get() {
            link.needs_flush = !(calls.defer_step)(&self.driver, &mut link.connection, Step::Flush);
        }
        link.has_declared = false;
    }

    pub(crate) fn has_answered(&self, link: &mut Link<D>) {
        if link.life.untried_since.is_some() {
            link.life.untried_since = None;
            self.lock().backoff.deaths = None;
        }
    }

    /// A connection has lost its server, so the others are checked before anyone gets them.
    pub(crate) fn lost_server(self: &Arc<Self>, link: &Link<D>) {
        self.found_dead(link);
        if let Some(observer) = &self.observer {
            observer.lost();
        }
        self.update(State::suspect_all);
    }

    /// A connection that dies before its first answer counts as a connect that failed. This must
    /// come before it is given back, which would have it replaced at once.
    pub(super) fn found_dead(self: &Arc<Self>, link: &Link<D>) {
        if let Some((reason, Fault::NotReset)) = self.close_reason(link) {
            return self.events.reset_failed(self.driver_error(ErrorKind::Statement, "", reason));
        }
        let is_young = |opened| self.clock.now().since(opened) <= SHORT_LIFE;
        if link.life.untried_since.is_some_and(is_young)
            && self.update_now(|state| state.backoff.died_young(state.now))
        {
            let error = self.loss_error(link, ErrorKind::Unreachable, HUNG_UP);
            self.events.connect_failed(&error);
            drop(self.update(|state| state.connect_error.replace(error)));
        }
    }
}
