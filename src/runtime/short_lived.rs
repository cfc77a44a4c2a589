//! Connections that die before their first answer, which count as connects that failed.

use super::link::Link;
use super::shared::Shared;
use crate::driver::Driver;
use crate::error::{Error, ErrorKind};
use crate::handoff::queue::Host;
use std::sync::Arc;
use std::time::Duration;

/// An unused connection that is found dead later than this tells nothing about new ones.
const SHORT_LIFE: Duration = Duration::from_secs(1);

impl<D: Driver> Shared<D> {
    #[inline]
    pub(crate) fn has_answered(self: &Arc<Self>, link: &mut Link<D>) {
        if link.untried_since.is_some() {
            link.untried_since = None;
            self.apply(|machine, _| machine.backoff.survived());
        }
    }

    #[inline]
    pub(crate) fn is_dead_grant(self: &Arc<Self>, link: &Link<D>) -> bool {
        let is_dead = self.is_closed(link);
        if is_dead {
            self.found_dead(link);
        }
        is_dead
    }

    /// Must come before the connection is given back, which would have it replaced at once.
    #[cold]
    pub(crate) fn found_dead(self: &Arc<Self>, link: &Link<D>) {
        if link.untried_since.is_none_or(|opened| self.now().since(opened) > SHORT_LIFE) {
            return;
        }
        let jitter = fastrand::f64();
        if self.apply_now(|machine, _| machine.backoff.died_young(machine.now, jitter)) {
            let error = self.hung_up(link);
            self.events.connect_failed(&error);
            let earlier = self.connect_error.lock().replace(error);
            drop(earlier);
        }
    }

    pub(super) fn hung_up(&self, link: &Link<D>) -> Error {
        let words = "the server closed the connection just after the login";
        match self.close_reason(link) {
            Some((reason, _)) => self.driver_error(ErrorKind::Unreachable, words, reason),
            None => Error::new(ErrorKind::Unreachable, words),
        }
    }
}
