//! Refusing the newcomers who would give up before they were served.
//!
//! Past capacity, a fair queue grows until each caller is served just as it gives up, and all that work is
//! wasted. The pool sees those callers leave at about the same age: from the queue, or just after it.
//! While that lasts, it admits only those whom it expects to serve within half that age.
//!
//! In a full group the pools share their evidence, and each counts on an equal part of what the group serves.

use super::patience::{LEAST_AGE, Pace, Patience, QUIET};
use super::returns::Returns;
use super::{Link, Member, ServerPool, Stamp, State, Use, Wait};
use crate::base::{Error, ErrorKind, Time};
use crate::contract::Driver;
use std::sync::Arc;
use std::time::Duration;

/// A queue of this length does not run empty by chance.
const LONG_QUEUE: usize = 10;

/// Only a pool that has had a long wait of late has one.
#[derive(Default)]
pub(super) struct Overload {
    patience: Patience,
    pub(super) returns: Returns,
    pace: Pace,
    /// How many were waiting at the latest refusal or giving up.
    queue: usize,
    /// When it last had a use.
    latest: Time,
}

impl<D: Driver> ServerPool<D> {
    /// The caller of a checkout has been cancelled while it had the connection.
    pub(crate) fn borrower_gave_up(self: &Arc<Self>, stamp: Stamp) {
        self.update_now(|state| {
            if let Some((age, _)) = state.take_ages(stamp) {
                state.gave_up(age, true);
            }
        });
    }
}

impl<D: Driver> State<D> {
    pub(super) fn overload(&mut self) -> &mut Overload {
        let overload = self.overload.get_or_insert_default();
        overload.latest = self.now;
        overload
    }

    /// A member leaves the queue because its caller has been cancelled.
    pub(super) fn waiter_gave_up(&mut self, member: Member) {
        let waiter = self.waiters.at(member.key);
        let is_last =
            waiter.members == 1 && matches!(waiter.state, Wait::Queued | Wait::Granted(_));
        if is_last && waiter.priority.is_ordinary() {
            let age = self.now.since(waiter.place.since);
            self.note_dropped_waiter(member.key, age);
            self.gave_up(age, false);
        }
        self.leave(member);
    }

    pub(super) fn gave_up(&mut self, age: Duration, was_served: bool) {
        if !self.config.shed_load || !self.is_saturated() {
            return;
        }
        let (served, now, queue) = (self.served, self.now, self.waiters.len());
        // Even one that is too young has the next waiters note the exact time.
        let overload = self.overload();
        if age >= LEAST_AGE {
            overload.queue = queue;
            overload.pace.wasted += u64::from(was_served);
            overload.patience.gave_up(age, served, now);
            self.tell_group_of_giving_up(age, was_served);
        }
    }

    /// A checkout has been claimed after a wait that may be most of its caller's patience.
    #[cold]
    pub(super) fn note_long_wait(&mut self, link: &mut Link<D>) {
        link.has_waited = self.config.shed_load;
        self.slots.at(link.stamp.key).set_asked(link.place.since);
    }

    /// Since a borrower asked and since it was served, if it has waited for most of that. It counts once.
    pub(super) fn take_ages(&mut self, stamp: Stamp) -> Option<(Duration, Duration)> {
        let slot = self.slots.find(stamp).filter(|slot| matches!(slot.using, Use::Lent(_)))?;
        let (age, held) = (self.now.since(slot.take_asked()?), self.now.since(slot.since));
        (held <= age / 2).then_some((age, held))
    }

    /// Whether it is for want of capacity that callers wait, and not for a server that is away.
    fn is_saturated(&self) -> bool {
        let is_full = || self.open_connections() >= self.ordinary_size() && self.in_use() > 0;
        let is_crowded = || self.is_contended() && !self.is_unanswered();
        self.connect_error.is_none() && !self.is_paused && (is_full() || is_crowded())
    }

    /// Whether an ordinary newcomer may join the queue. `now` must be exact.
    pub(super) fn admit(&mut self) -> Result<(), Error> {
        let (now, served, waiting) = (self.now, self.served, self.waiters.len());
        self.overload.take_if(|it| {
            let has_drained = waiting == 0 && it.queue >= LONG_QUEUE;
            has_drained || (it.patience.is_blank(now) && now.since(it.latest) > QUIET)
        });
        let own = self.overload.as_ref().and_then(|it| it.patience.age(now));
        let Some(age) = own.or_else(|| self.patience_of_group()).filter(|_| self.config.shed_load)
        else {
            return Ok(());
        };
        let alone = self.overload().pace.time_for(waiting + 1, served, age, now);
        // What other pools have seen says nothing of one that is held back by its own size.
        let alone = own.filter(|_| waiting > 0).map(|_| alone);
        let wait = self.wait_in_group(age).or(alone).unwrap_or_default();
        if wait <= age / 2 || !self.is_saturated() {
            return Ok(());
        }
        let overload = self.overload();
        overload.patience.refused(now);
        overload.queue = waiting;
        self.tell_group_of_refusal();
        Err(self.refusal(age, wait))
    }

    fn refusal(&self, age: Duration, wait: Duration) -> Error {
        let (name, in_use, waiting) = (&self.config.name, self.in_use(), self.waiters.len());
        let group = if self.is_contended() { ", and its group is full" } else { "" };
        let words = format!(
            "pool {name:?} is overloaded: its callers have been giving up after about {age:.1?}, and this one \
             would wait for about {wait:.1?} ({in_use} connections in use, {waiting} waiting{group})"
        );
        Error::new(ErrorKind::Overloaded, words)
    }
}
