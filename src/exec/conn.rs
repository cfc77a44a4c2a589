//! The handle to a checked-out connection.

use super::{Ask, Guard, Operation, OwnedGuard, Source, Work, acquire};
use crate::base::{Error, Site, shielded};
use crate::contract::{Driver, Effect, Writes};
use crate::route::Route;
use crate::scope::{Arrived, Ticket, held, order};
use crate::server::{Hold, Lease, Link, Purpose, User, frame};
use std::fmt;
use std::future::poll_fn;
use std::sync::{Arc, OnceLock};

/// A revocable handle to a checked-out connection.
///
/// Clones share the connection and take turns on it, also from other tasks. A handle that came
/// from a scope or a transaction fails with [`Revoked`](crate::ErrorKind::Revoked) once that has ended. Outside any
/// scope, the connection goes back when the last clone is dropped.
///
/// Two handles from one scope share a connection too. If they are used side by side, as in `join!`, and what
/// one has set, begun, locked or inserted could change the other's result, a call fails with
/// [`Misuse`](crate::ErrorKind::Misuse).
///
/// Reach the connection through a driver's statement methods or [`run`](Self::run), where the pool
/// sees errors and can retry. [`lock`](Self::lock) is for what neither fits.
pub struct Conn<D: Driver> {
    pub(crate) ticket: Ticket<D>,
    /// Only in a pool of several servers.
    pub(crate) route: Option<Arc<Route<D>>>,
    /// `None` in those that the pool makes for itself.
    pub(super) user: Option<User>,
    /// Made when it is cloned or first leaves state, so that the connection's marks can tell when it has gone.
    pub(super) life: OnceLock<Arc<()>>,
}

impl<D: Driver> Conn<D> {
    #[inline]
    pub(crate) fn new(ticket: Ticket<D>, route: Option<Arc<Route<D>>>, user: Option<User>) -> Self {
        Self { ticket, route, user, life: OnceLock::new() }
    }

    /// A user's handle. Also says whether another holds its connection by hand.
    pub(super) fn admit(
        ticket: Ticket<D>,
        route: Option<Arc<Route<D>>>,
        site: Site,
    ) -> (Self, bool) {
        let (user, is_held) = match ticket.arrival {
            Arrived::First => (User::first(site), false),
            arrival => ticket.lease().admit(site, arrival == Arrived::Together),
        };
        (Self::new(ticket, route, Some(user)), is_held)
    }

    #[inline]
    pub(super) fn number(&self) -> u64 {
        self.user.map_or(0, |user| user.number)
    }

    /// Runs one operation on the driver's connection: `conn.run(async |raw| ..)`.
    ///
    /// Unlike under [`lock`](Self::lock), the pool sees the error, so a transaction can be retried.
    /// It cannot see what was run, so the session no longer counts as plain. The closure must not
    /// ask the pool for this connection again.
    ///
    /// Cancelling stops the operation on the server, and fails the transaction that it is in.
    #[track_caller]
    pub fn run<T, F>(&self, operation: F) -> impl Future<Output = Result<T, Error>> + use<D, T, F>
    where
        F: AsyncFnOnce(&mut D::Connection) -> Result<T, D::Error>,
    {
        let mut steps = self.operation(Effect::Unknown).traced(String::new);
        async move { steps.run(operation).await }
    }

    /// Starts a statement on this connection. For authors of drivers.
    #[track_caller]
    pub fn operation(&self, effect: Effect) -> Operation<D> {
        if effect != Effect::Plain {
            self.life.get_or_init(Arc::default);
        }
        Operation::new(Source::Conn(self.for_call()), effect, Site::caller())
    }

    /// Waits for a turn, and gives exclusive access to the driver's connection.
    ///
    /// The pool cannot see what is done under a guard. It does not retry on errors there, and the
    /// session no longer counts as plain. Calls on this handle and its clones wait until the guard is
    /// dropped, and fail after `lock_timeout`. The scope's other calls may take a second checkout.
    ///
    /// Cancelling gives up the place in line, and nothing else.
    #[track_caller]
    pub fn lock(&self) -> impl Future<Output = Result<Guard<'_, D>, Error>> + Send {
        self.lock_at(Site::caller())
    }

    /// [`lock`](Self::lock) for a guard that borrows nothing: `pool.conn().await?.lock_owned().await?`.
    ///
    /// Cancelling gives up the place in line, and drops the handle.
    #[track_caller]
    pub fn lock_owned(self) -> impl Future<Output = Result<OwnedGuard<D>, Error>> + Send {
        self.into_guard(Site::caller(), true)
    }

    /// Unless it `is_users`, the guard may be of another connection.
    pub(crate) async fn into_guard(
        self,
        site: Site,
        is_users: bool,
    ) -> Result<OwnedGuard<D>, Error> {
        let mut arrival = None;
        poll_fn(move |cx| order::poll_budget(&mut arrival, cx)).await;
        match self.try_lock(site) {
            Some(link) => Ok(OwnedGuard { conn: self, link: Some(link) }),
            None => Box::pin(self.wait_for_lock(site, Work::OwnedLock, is_users)).await,
        }
    }

    #[expect(clippy::manual_async_fn, reason = "an async fn's body cannot be marked inline")]
    fn lock_at(&self, site: Site) -> impl Future<Output = Result<Guard<'_, D>, Error>> + Send {
        #[inline(always)]
        async move {
            let mut arrival = None;
            poll_fn(move |cx| order::poll_budget(&mut arrival, cx)).await;
            let link = match self.try_lock(site) {
                Some(link) => Some(link),
                None => Box::pin(self.for_call().wait_for_lock(site, Work::Lock, true))
                    .await?
                    .link
                    .take(),
            };
            Ok(Guard { lease: self.lease(), link })
        }
    }

    /// Takes the connection if it is free, and nothing that another call has left needs a look.
    #[inline(always)]
    fn try_lock(&self, site: Site) -> Option<Box<Link<D>>> {
        let lease = self.lease();
        let hold = Hold {
            site,
            task: None,
            purpose: Purpose::Lock,
            depth: 0,
            user: self.number(),
            shares: false,
        };
        if !self.ticket.is_simple() {
            return None;
        }
        let mut link = lease.try_take(hold, Effect::Unknown)?;
        let is_counted = || lease.pool.driver.state_changes(&link.connection).is_some();
        if link.session.has_marks() || shielded(is_counted) != Some(false) {
            lease.put_back(Some(link));
            return None;
        } else if link.session.has_run_raw_code() {
            lease.reconsider_state(&link);
        }
        link.session.record(Effect::Unknown);
        Some(link)
    }

    async fn wait_for_lock(
        self,
        site: Site,
        work: Work,
        is_users: bool,
    ) -> Result<OwnedGuard<D>, Error> {
        let mut ask = Ask::new(site, work, Effect::Unknown, Writes::Perhaps);
        ask.is_on_handle = is_users;
        let mut source = Source::Conn(self);
        let mut turn = acquire(&mut source, &mut ask, None).await?;
        turn.reconsider_state();
        let link = turn.link()?;
        source.conn().map_or(Ok(()), |conn| ask.meet_siblings(conn, link, &mut 0))?;
        link.session.record(Effect::Unknown);
        let conn = source.into_conn().ok_or_else(|| frame::dropped(site))?;
        Ok(OwnedGuard { link: Some(turn.into_link()?), conn })
    }

    /// Takes the connection out of the pool for good, as for `LISTEN`, and frees its place.
    ///
    /// Other handles to it are revoked. It is an error inside a transaction. Cancelling leaves the
    /// connection where it was.
    #[track_caller]
    pub fn detach(self) -> impl Future<Output = Result<D::Connection, Error>> + Send {
        let site = Site::caller();
        async move {
            if self.ticket.frame(site)?.is_some() || self.lease().pool.sandbox.is_some() {
                let message = format!("{site} detaches a connection inside a transaction");
                return Err(Error::misuse(message));
            }
            let mut ask = Ask::new(site, Work::Detach, Effect::Unknown, Writes::No);
            let connection =
                acquire(&mut Source::Conn(self.clone()), &mut ask, None).await?.detach()?;
            held::forget(&self.ticket.handle);
            Ok(connection)
        }
    }

    /// A clone that allocates nothing, for one call.
    fn for_call(&self) -> Self {
        let Self { ticket, route, user, life } = self;
        Self { ticket: ticket.clone(), route: route.clone(), user: *user, life: life.clone() }
    }

    pub(crate) fn lease(&self) -> &Arc<Lease<D>> {
        self.ticket.lease()
    }
}

impl<D: Driver> Clone for Conn<D> {
    fn clone(&self) -> Self {
        self.life.get_or_init(Arc::default);
        self.for_call()
    }
}

impl<D: Driver> fmt::Debug for Conn<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Conn").field("pool", &self.lease().pool.config.name).finish_non_exhaustive()
    }
}
