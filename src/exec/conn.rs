//! The handle to a checked-out connection.

use super::{Ask, Guard, Operation, OwnedGuard, Source, Work, acquire};
use crate::base::{Error, Site};
use crate::contract::{Driver, Effect, Writes};
use crate::route::Route;
use crate::scope::{Ticket, held, order};
use crate::server::{Hold, Lease, Purpose, Turn};
use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;

/// A revocable handle to a checked-out connection.
///
/// Clones share the connection and take turns on it, also from other tasks. A handle that came
/// from a scope or a transaction fails with [`Revoked`](crate::ErrorKind::Revoked) once that has ended. Outside any
/// scope, the connection goes back when the last clone is dropped.
///
/// Reach the connection through a driver's statement methods or [`run`](Self::run), where the pool
/// sees errors and can retry. [`lock`](Self::lock) is for what neither fits.
pub struct Conn<D: Driver> {
    pub(crate) ticket: Ticket<D>,
    /// Only in a pool of several servers.
    pub(crate) route: Option<Arc<Route<D>>>,
}

impl<D: Driver> Conn<D> {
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
        Operation::new(Source::Conn(self.clone()), effect, Site::caller())
    }

    /// Waits for a turn, and gives exclusive access to the driver's connection.
    ///
    /// The pool cannot see what is done under a guard. It does not retry on errors there, and the
    /// session no longer counts as plain. Other calls on this connection wait until the guard is
    /// dropped, and fail after `lock_timeout`.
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
        self.into_guard(Site::caller())
    }

    pub(crate) async fn into_guard(self, site: Site) -> Result<OwnedGuard<D>, Error> {
        let link = self.lock_at(site).await?.link.take();
        Ok(OwnedGuard { conn: self, link })
    }

    #[expect(clippy::manual_async_fn, reason = "an async fn's body cannot be marked inline")]
    fn lock_at(&self, site: Site) -> impl Future<Output = Result<Guard<'_, D>, Error>> + Send {
        #[inline(always)]
        async move {
            let mut arrival = None;
            poll_fn(move |cx| order::poll_budget(&mut arrival, cx)).await;
            let lease = self.lease();
            let hold = Hold { site, task: None, purpose: Purpose::Lock, depth: 0 };
            let free =
                if self.ticket.is_simple() { lease.try_take(hold, Effect::Unknown) } else { None };
            let mut link = match free {
                Some(link) => link,
                None => {
                    Box::pin(self.turn(site, Work::Lock, Writes::Perhaps)).await?.into_link()?
                }
            };
            link.session.record(Effect::Unknown);
            Ok(Guard { lease: self.lease(), link: Some(link) })
        }
    }

    async fn turn(&self, site: Site, work: Work, writes: Writes) -> Result<Turn<D>, Error> {
        let mut ask = Ask::new(site, work, Effect::Unknown, writes);
        acquire(&mut Source::Conn(self.clone()), &mut ask, None).await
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
            let connection = self.turn(site, Work::Detach, Writes::No).await?.detach()?;
            held::forget(&self.ticket.handle);
            Ok(connection)
        }
    }

    pub(crate) fn lease(&self) -> &Arc<Lease<D>> {
        self.ticket.lease()
    }
}

impl<D: Driver> Clone for Conn<D> {
    fn clone(&self) -> Self {
        Self { ticket: self.ticket.clone(), route: self.route.clone() }
    }
}

impl<D: Driver> fmt::Debug for Conn<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Conn").field("pool", &self.lease().pool.config.name).finish_non_exhaustive()
    }
}
