//! Callers that wait for the pool without a place in its queue.

use super::jobs::bounded;
use super::{Priority, ServerPool, State};
use crate::base::{Config, Error, ErrorKind};
use crate::contract::{Driver, Fault};
use futures::future::{Either, poll_immediate, select};
use scopeguard::defer;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::oneshot;

/// A pool that is meant for a standby must not log in for every write that is sent to it by mistake.
const LOOK_EVERY: Duration = Duration::from_secs(1);
const LOOKS_AT_ONCE: u32 = 3;

impl<D: Driver> ServerPool<D> {
    /// Opens the first connections, for `Pool::ready`.
    pub(crate) async fn warm_up(self: &Arc<Self>) -> Result<(), Error> {
        // What an earlier call was told may have been mended since.
        let (old, connects) = self.update_now(|state| {
            state.warming_up += 1;
            state.note_use();
            state.keep_ticking();
            state.settle();
            (state.connect_error.clone(), state.connects)
        });
        defer!(self.update(|state| state.warming_up -= 1));
        let is_new_rejection = |it: &&Error| {
            it.kind() == ErrorKind::Rejected && old.as_ref().is_none_or(|old| !old.is_clone_of(it))
        };
        let Config { checkout_timeout, connect_timeout, min_idle, .. } = self.config;
        let limit = if checkout_timeout.is_zero() { connect_timeout } else { checkout_timeout };
        for (wanted, what) in [(1, "a connection"), (min_idle, "min_idle connections")] {
            let settled = self.until(|state| match &state.closed {
                Some(closed) => Some(Err(closed.clone())),
                None if state.open_connections() >= wanted => Some(Ok(())),
                // A group may have closed it already, and may have no room for more.
                None if self.group.is_some() && state.connects >= connects + wanted as u64 => {
                    Some(Ok(()))
                }
                None if wanted > 1 && state.is_short_of_room() => Some(Ok(())),
                None if wanted > 1 => None,
                None => state.connect_error.as_ref().filter(is_new_rejection).cloned().map(Err),
            });
            self.executor.timeout(limit, settled).await.ok_or_else(|| self.not_ready(what))??;
        }
        Ok(())
    }

    fn not_ready(self: &Arc<Self>, what: &str) -> Error {
        let (status, cause) = self.update(|it| (self.status_of(it), it.connect_error.clone()));
        let words = format!("pool {:?} could not open {what} in time ({status})", self.config.name);
        match cause {
            _ if status.paused => Error::new(ErrorKind::Paused, words + ": the pool is paused"),
            Some(cause) => cause.leads_to(cause.kind(), words),
            None => Error::new(ErrorKind::Unreachable, words + ": the server has not answered yet"),
        }
    }

    /// A writer's wait for `Driver::wait_to_write`, which counts like a wait in the pool's queue.
    pub(crate) async fn hold_back(self: &Arc<Self>, is_urgent: bool) -> Result<(), Error> {
        let mut wait = pin!(self.driver.wait_to_write());
        let result = match poll_immediate(&mut wait).await {
            Some(result) => result,
            // With one connection no reader could go by, so the pool's own queue does as well.
            None if self.lock().config.max_size == 1 => Ok(()),
            None => {
                let held = self.update_now(|state| state.hold_back(is_urgent));
                held.inspect_err(|error| self.events.note_refusal(error))?;
                defer!(self.update_now(|state| state.held_back -= 1));
                match select(wait, pin!(self.closed())).await {
                    Either::Left((result, _)) => result,
                    // The checkout says that the pool has closed.
                    Either::Right(_) => Ok(()),
                }
            }
        };
        result.map_err(|error| match self.classify(&error) {
            Fault::Conflict => self.driver_error(ErrorKind::Conflict, "", error),
            _ => self.driver_error(ErrorKind::Statement, "", error),
        })
    }

    /// Finds out whether a pool that has only seen read-only sessions could now get a writable one.
    ///
    /// An open session cannot tell: the role's settings may have changed since its login, or the
    /// address may lead to another server. Only a new one can, and the driver takes note as it opens.
    pub(crate) async fn look_for_primary(self: &Arc<Self>) {
        let may_look = self.update_now(|state| {
            let next = state.now.max(state.looked_until) + LOOK_EVERY;
            (next <= state.now + LOOK_EVERY * LOOKS_AT_ONCE).then(|| state.looked_until = next)
        });
        let Some(()) = may_look else { return };
        // A group's cap has no room for one more, so the next write finds out instead.
        if self.group.is_some() {
            return self.retire_all();
        }
        let (done, is_done) = oneshot::channel::<()>();
        let pool = self.clone();
        self.executor.spawn(async move {
            let opened = bounded(pool.config.connect_timeout, pool.driver.connect()).await;
            if let Some(Ok(connection)) = opened {
                bounded(pool.config.cleanup_timeout, pool.driver.close(connection)).await;
            }
            drop(done);
        });
        self.executor.timeout(self.config.ping_timeout, is_done).await;
    }
}

impl<D: Driver> State<D> {
    fn hold_back(&mut self, is_urgent: bool) -> Result<(), Error> {
        self.check_room(self.waiting(), Priority::new(is_urgent))?;
        self.held_back += 1;
        self.count_waiter(true);
        self.keep_ticking();
        self.settle();
        Ok(())
    }
}
