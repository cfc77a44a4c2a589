//! A connection together with what the pool knows of its session.

use super::{Place, ServerPool, Stamp, Stopwatch};
use crate::base::{Time, shielded};
use crate::contract::{Driver, Position, Progress, Remote};
use crate::server::{Handle, Marks, SessionState};
use std::any::Any;
use std::sync::{Arc, Weak};
use std::time::Duration;

// Aligned like its slot and its lease, so that no two connections share a cache line.
#[repr(align(128))]
pub(crate) struct Link<D: Driver> {
    pub(crate) connection: D::Connection,
    pub(crate) remote: Option<Arc<dyn Remote>>,
    pub(crate) stamp: Stamp,
    /// What the pool's observer found as it opened.
    pub(crate) login: Option<Progress>,
    /// The furthest position that its server has been found to have.
    pub(crate) reached: Option<Position>,
    /// Those who have written in the open transaction, for whoever must tell them of its COMMIT.
    pub(crate) writers: Vec<Weak<dyn Any + Send + Sync>>,
    pub(crate) session: SessionState,
    /// The driver may have steps or a reset that wait for [`Step::Flush`].
    pub(crate) needs_flush: bool,
    /// It has been given a declared session since its last reset.
    pub(crate) has_declared: bool,
    /// It has statements under way, and whoever has it is only adding one.
    pub(crate) is_in_flight: bool,
    /// The last owner's handle and lease, kept so that the next checkout allocates nothing.
    pub(crate) spare: Option<Arc<Handle<D>>>,
    /// They are an earlier owner's, unless the session says otherwise.
    pub(crate) marks: Option<Box<Marks>>,
    pub(super) life: Life,
    /// The place in the queue of the checkout that got it.
    pub(super) place: Place,
    /// That checkout has waited for long, so its end may tell of overload.
    pub(crate) has_waited: bool,
    pub(super) lent: Stopwatch,
}

/// What decides whether a connection may be lent.
#[derive(Default)]
pub(super) struct Life {
    /// The pool's serials when its connect began, its last check ended, and it was last found fit.
    pub(super) opened: u64,
    pub(super) checked: u64,
    pub(super) examined: u64,
    /// The same, but zero in a pool with limits, which examines it each time that it comes back.
    pub(super) usual: u64,
    /// Its socket is on a runtime that runs only while someone blocks on it.
    pub(super) may_stall: bool,
    /// When it was opened, until the server has answered a call on it.
    pub(super) untried_since: Option<Time>,
    /// When it last showed that it was alive.
    pub(super) verified: Time,
    pub(super) unused_since: Time,
    /// When it last came back, in the order of service. Only a pool with limits keeps it.
    pub(super) idle_order: u64,
    pub(super) retire_at: Time,
    /// In a group, until when it is not closed for another pool while its own has waiters.
    pub(super) tenure: Time,
    /// How long the server lets it lie idle.
    pub(super) idle_limit: Option<Duration>,
    /// For how many nanoseconds it may lie idle, and be lent with no further look.
    pub(super) fresh_for: u64,
}

impl Life {
    pub(super) fn end(&self) -> Time {
        self.retire_at.min(self.verified.after(self.idle_limit))
    }

    pub(super) fn is_fresh(&self, now: Time) -> bool {
        now.0 - self.verified.0 < self.fresh_for && now < self.retire_at
    }
}

impl<D: Driver> Link<D> {
    /// Notices a transaction that the server has ended by itself.
    pub(crate) fn refresh_depth(&mut self, pool: &ServerPool<D>) {
        if self.has_no_transaction(pool) {
            self.session.close_levels(0);
        }
    }

    pub(crate) fn has_no_transaction(
        &self,
        ServerPool { driver, step_calls, .. }: &ServerPool<D>,
    ) -> bool {
        step_calls.get().is_some_and(|calls| {
            shielded(|| (calls.in_transaction)(driver, &self.connection)) == Some(Some(false))
        })
    }
}
