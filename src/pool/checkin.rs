//! Taking a connection back from its owner, alive or dead.

use super::{Link, Phase, SessionState, Shared, Timing};
use crate::driver::{Fault, Step, optional};
use crate::shield::shielded;
use crate::{Driver, ErrorKind, Reset};
use std::sync::Arc;
use std::time::Duration;

/// An unused connection that is found dead later than this tells nothing about new ones.
const SHORT_LIFE: Duration = Duration::from_secs(1);
pub(super) const HUNG_UP: &str = "the server closed the connection just after the login";

impl<D: Driver> Shared<D> {
    #[inline(always)]
    pub(crate) fn recycle(self: &Arc<Self>, mut link: Box<Link<D>>) {
        self.events.meter.time(Timing::Use, &link.lent);
        let life_left = shielded(|| self.driver.on_return(&mut link.connection));
        let next = if link.session.unsettled {
            Phase::Closing
        } else if link.session.depth > 0
            || self.sandbox.is_some()
            || (self.resets(&link.session) && !self.defer_reset(&mut link))
        {
            Phase::Resetting
        } else {
            link.session = SessionState::default();
            Phase::Ready
        };
        let mut state = self.lock();
        if let Some(life_left) = life_left.unwrap_or(Some(Duration::ZERO))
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
    pub(super) fn resets(&self, session: &SessionState) -> bool {
        if self.reset.is_none() && !optional::has_reset::<D>() {
            return false;
        }
        let driver_would = || shielded(|| self.driver.needs_reset(session.usage)) != Some(false);
        let is_wanted = match self.config.reset {
            Reset::Always => session.used,
            // A failure may be the connection's own, as when its login has been dropped.
            Reset::UnlessPlain => !session.is_plain() || session.failed,
            Reset::Never => false,
        };
        is_wanted && (self.reset.is_some() || driver_would())
    }

    /// Whether the driver's own reset is all that is done between owners.
    fn has_no_hooks(&self) -> bool {
        self.reset.is_none() && self.on_connect.is_none()
    }

    /// Lets the driver send its reset with the next owner's first statement. State that is known,
    /// such as a lock, must not wait for that.
    fn defer_reset(&self, link: &mut Link<D>) -> bool {
        let (usage, timeout) = (link.session.usage, self.config.cleanup_timeout);
        let has_left_none =
            || shielded(|| self.driver.may_have_state(&link.connection)) == Some(false);
        let is_offered = self.has_no_hooks()
            && (!link.session.is_surely_stateful() || (link.session.opaque && has_left_none()));
        let defer = || {
            let is_deferred = self.driver.defer_reset(&mut link.connection, usage, timeout);
            if let Some(control) = self.control.get().filter(|_| is_deferred) {
                link.needs_flush =
                    !(control.defer_step)(&self.driver, &mut link.connection, Step::Flush);
            }
            link.has_declared &= !is_deferred;
            is_deferred
        };
        is_offered && shielded(defer) == Some(true)
    }

    /// Lets the driver send its reset with the owner's last statement.
    pub(crate) fn announce_last_use(&self, link: &mut Link<D>) {
        if self.has_no_hooks() && self.resets(&link.session) && self.sandbox.is_none() {
            shielded(|| self.driver.expect_reset(&mut link.connection, link.session.usage));
        }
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
        self.tell_of_loss();
        self.update(|state| state.suspect_all(self.has_ping));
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
