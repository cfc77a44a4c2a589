//! What the pool's rules leave to be done once its lock is released.

use super::{Link, Phase, ServerPool, Stamp};
use crate::base::Report;
use crate::contract::{Driver, Remote};
use std::sync::{Arc, Weak};
use std::task::Waker;

/// Background work on one slot. Whoever runs it must report back under the same stamp.
pub(super) enum Job<D: Driver> {
    Connect,
    /// Checks, resets or closes a connection, as its phase says.
    Tend(Box<Link<D>>, Phase),
    /// The borrower's grace ran out.
    Cut(Arc<dyn Remote>),
}

pub(super) enum Action<D: Driver> {
    Wake(Waker),
    Start(Stamp, Job<D>),
    StartKeeper,
    /// The keeper must tick sooner than it planned to.
    WakeKeeper,
    /// Another pool of the group has a connection to open or to close.
    Nudge(Weak<ServerPool<D>>),
    /// A connection opened, closed or failed to open.
    Changed,
    Report(Box<Report>),
    /// Its destructor may be a driver's or an executor's.
    Drop(Box<dyn Send>),
}

pub(super) struct Actions<D: Driver> {
    /// A hand-off wakes one waiter, and should not allocate for it.
    pub(super) waker: Option<Waker>,
    pub(super) others: Vec<Action<D>>,
}

impl<D: Driver> Actions<D> {
    pub(super) fn wake(&mut self, waker: Waker) {
        match self.waker {
            None => self.waker = Some(waker),
            Some(_) => self.push(Action::Wake(waker)),
        }
    }

    #[cold]
    pub(super) fn push(&mut self, effect: Action<D>) {
        self.others.push(effect);
    }

    pub(super) fn drop_later(&mut self, value: Option<impl Send + 'static>) {
        self.others.extend(value.map(|value| Action::Drop(Box::new(value))));
    }
}
