//! Exclusive access to a driver's connection.

use super::Conn;
use crate::base::Site;
use crate::contract::Driver;
use crate::server::{Lease, Link};
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

const HELD: &str = "a guard has its connection until it is dropped";

/// Exclusive access to a driver's connection, from [`Conn::lock`].
#[must_use = "the lock is released as soon as the guard is dropped"]
pub struct Guard<'a, D: Driver> {
    pub(super) lease: &'a Arc<Lease<D>>,
    /// `None` only during `drop`.
    pub(super) link: Option<Box<Link<D>>>,
}

/// A [`Guard`] that keeps its own handle, from [`Conn::lock_owned`]. It can be returned, stored or
/// sent to a task.
///
/// One that outlives its scope is a leak: the pool reports it, and cuts the connection after
/// `guard_grace`. Outside a scope, the checkout lasts as long as the guard.
#[must_use = "the lock is released as soon as the guard is dropped"]
pub struct OwnedGuard<D: Driver> {
    pub(super) conn: Conn<D>,
    /// `None` only during `drop`, and once a [`Guard`] has it.
    pub(super) link: Option<Box<Link<D>>>,
}

impl<D: Driver> OwnedGuard<D> {
    /// Says that a task will drop the guard a moment after its user is done, so that it may outlive
    /// its scope. The pool then reports it only if `guard_grace` runs out. For authors of drivers.
    pub fn expect_late_drop(guard: &Self) {
        guard.conn.lease().expect_late_return();
    }

    /// A call for when that user is done, after which nobody takes a second checkout for its sake.
    #[cfg(feature = "sqlx")]
    pub(crate) fn when_done(guard: &Self) -> impl FnOnce() + use<D> {
        let lease = guard.conn.lease().clone();
        move || lease.expect_return_soon()
    }
}

impl<D: Driver> Drop for Guard<'_, D> {
    #[inline]
    fn drop(&mut self) {
        if let Some(link) = self.link.take() {
            self.lease.put_back(Some(link));
        }
    }
}

impl<D: Driver> Drop for OwnedGuard<D> {
    fn drop(&mut self) {
        let Some(link) = self.link.take() else { return };
        let (lease, ticket) = (self.conn.lease(), &self.conn.ticket);
        if ticket.tie.is_some() && link.may_have_state(&lease.pool) {
            // It can fail only in a transaction, where the guard was pinned at once.
            drop(ticket.pin_for_good(&None, Site::caller()));
        }
        lease.put_back(Some(link));
    }
}

impl<D: Driver> Deref for Guard<'_, D> {
    type Target = D::Connection;

    fn deref(&self) -> &D::Connection {
        &self.link.as_ref().expect(HELD).connection
    }
}

impl<D: Driver> DerefMut for Guard<'_, D> {
    fn deref_mut(&mut self) -> &mut D::Connection {
        &mut self.link.as_mut().expect(HELD).connection
    }
}

impl<D: Driver> Deref for OwnedGuard<D> {
    type Target = D::Connection;

    fn deref(&self) -> &D::Connection {
        &self.link.as_ref().expect(HELD).connection
    }
}

impl<D: Driver> DerefMut for OwnedGuard<D> {
    fn deref_mut(&mut self) -> &mut D::Connection {
        &mut self.link.as_mut().expect(HELD).connection
    }
}

impl<D: Driver> fmt::Debug for Guard<'_, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Guard").field("pool", &self.lease.pool.config.name).finish_non_exhaustive()
    }
}

impl<D: Driver> fmt::Debug for OwnedGuard<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OwnedGuard").field("conn", &self.conn).finish_non_exhaustive()
    }
}
