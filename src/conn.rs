//! The handle to a checked-out connection, and the guard that locks it.

use crate::driver::{BoxFuture, Driver, Effect};
use crate::error::{Error, ErrorKind};
use crate::handoff::gate::Shut;
use crate::handoff::queue::Host;
use crate::lease::checkout::{alone, open_loan};
use crate::lease::frame::Frame;
use crate::lease::turn::Turn;
use crate::lease::{AnyLoan, Ending, Hold, Lease, Loan, Purpose};
use crate::machine::turns::Ended;
use crate::report::{Line, Site};
use crate::runtime::link::Link;
use crate::runtime::shared::Shared;
use crate::runtime::who::Who;
use crate::scope::budget;
use crate::scope::checkout::{self, Found};
use crate::scope::context;
use crate::scope::eager::eager;
use std::fmt;
use std::ops::ControlFlow::{Break, Continue};
use std::ops::{Deref, DerefMut};
use std::panic::Location;
use std::sync::Arc;
use tokio::task;

/// A revocable handle to a checked-out connection.
///
/// Clones share the connection and take turns on it, also from other tasks. A handle that came
/// from a scope or a transaction fails with [`ErrorKind::Revoked`] once that has ended. Outside any
/// scope, the connection goes back when the last clone is dropped.
///
/// Reach the connection through a driver's statement methods, [`run`](Self::run) or
/// [`lock`](Self::lock).
pub struct Conn<D: Driver> {
    pub(crate) loan: Arc<Loan<D>>,
    /// The transaction that it was issued in.
    frame: Option<Arc<Frame>>,
}

/// Who will hold the `Conn`.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Taker {
    User,
    /// One statement or one transaction, which cannot leak it.
    Library,
}

impl<D: Driver> Conn<D> {
    #[inline]
    pub(crate) fn check_out(
        shared: &Arc<Shared<D>>,
        site: Site,
        taker: Taker,
    ) -> impl Future<Output = Result<Self, Error>> + Send {
        eager(move || {
            match (!budget::is_due()).then(|| checkout::find(shared, site, taker == Taker::User)) {
                Some(Found::Loan(loan)) => Break(Ok(Self { loan, frame: None })),
                found => Continue(Self::wait_for_loan(shared, site, taker, found)),
            }
        })
    }

    /// `found` is `None` if the caller must yield before it looks.
    async fn wait_for_loan(
        shared: &Arc<Shared<D>>,
        site: Site,
        taker: Taker,
        found: Option<Found<D>>,
    ) -> Result<Self, Error> {
        let mut found = match found {
            Some(found) => found,
            None => {
                budget::cooperate().await;
                checkout::find(shared, site, taker == Taker::User)
            }
        };
        let loan = match found {
            Found::Loan(loan) => loan,
            Found::Frame(frame) => return Self::inside(frame),
            Found::Nothing(ref mut unserved) => checkout::wait(shared, unserved).await?,
            Found::NoScope if shared.config.require_scope && taker == Taker::User => {
                return Err(no_scope(shared, site));
            }
            Found::NoScope => {
                let who = Who::unscoped(site);
                let loan = open_loan(shared, alone(shared, who).await?);
                // This future may have moved to another task while it waited.
                if task::try_id() != who.task {
                    loan.moved_to(task::try_id());
                }
                loan
            }
        };
        Ok(Self { loan, frame: None })
    }

    fn inside(frame: Arc<Frame>) -> Result<Self, Error> {
        let loan = Loan::downcast(frame.loan()?).ok_or_else(|| frame.ended())?;
        Ok(Self { loan, frame: Some(frame) })
    }

    /// Waits for a turn, and gives exclusive access to the driver's connection.
    ///
    /// The pool cannot see what is done under a guard. It does not retry on errors there, and the
    /// session no longer counts as plain. Other calls on this connection wait until the guard is
    /// dropped, and fail after `lock_timeout`.
    ///
    /// Cancelling gives up the place in line, and nothing else.
    #[track_caller]
    #[inline]
    pub fn lock(&self) -> impl Future<Output = Result<Guard<'_, D>, Error>> + Send {
        let site = Location::caller();
        eager(move || {
            let is_due = budget::is_due();
            if !is_due && let Some(link) = self.try_lock(site) {
                return Break(Ok(self.guard(link)));
            }
            Continue(async move {
                if is_due {
                    budget::cooperate().await;
                    if let Some(link) = self.try_lock(site) {
                        return Ok(self.guard(link));
                    }
                }
                Ok(self.guard(self.wait_for_lock(site).await?))
            })
        })
    }

    #[inline]
    fn guard(&self, mut link: Box<Link<D>>) -> Guard<'_, D> {
        link.session.record(Effect::Unknown);
        Guard { lease: &self.loan.lease, link: Some(link) }
    }

    #[inline]
    fn try_lock(&self, site: Site) -> Option<Box<Link<D>>> {
        if self.frame.is_some() || context::has_frames() {
            return None;
        }
        self.loan.lease.try_take(Hold { site, task: None, purpose: Purpose::Lock, depth: 0 })
    }

    #[cold]
    fn wait_for_lock(&self, site: Site) -> BoxFuture<'_, Result<Box<Link<D>>, Error>> {
        Box::pin(async move {
            self.take_turn(self.frame(site)?, site, Purpose::Lock).await?.into_link()
        })
    }

    /// Takes the connection out of the pool for good, as for `LISTEN`, and frees its place.
    ///
    /// Other handles to it are revoked. It is an error inside a transaction. Cancelling leaves the
    /// connection where it was.
    #[track_caller]
    pub fn detach(self) -> impl Future<Output = Result<D::Connection, Error>> + Send {
        let site = Location::caller();
        async move {
            if self.frame(site)?.is_some() {
                return Err(Error::new(
                    ErrorKind::Misuse,
                    format!("{} detaches a connection inside a transaction", Line(site)),
                ));
            }
            let lease = &self.loan.lease;
            let turn = self.take_turn(None, site, Purpose::Lock).await?;
            if matches!(lease.gate.apply(|turns| turns.end(Ending::Detached)), Ended::Already) {
                return Err(lease.shut_error(Shut::LoanEnded(Ending::ScopeEnded), site));
            }
            let Link { connection, stamp, .. } = *turn.into_link()?;
            checkout::forget(&self.loan);
            lease.shared.apply(|machine, effects| machine.free(stamp, effects));
            Ok(connection)
        }
    }

    pub(crate) async fn take_turn(
        &self,
        frame: Option<Arc<Frame>>,
        site: Site,
        purpose: Purpose,
    ) -> Result<Turn<D>, Error> {
        self.loan.lease.take_turn(frame.as_ref(), hold(site, purpose, frame.as_deref())).await
    }

    /// The transaction that a call through this handle belongs to.
    #[inline]
    pub(crate) fn frame(&self, site: Site) -> Result<Option<Arc<Frame>>, Error> {
        match (context::frame(self.loan.lease.shared.id), &self.frame) {
            (None, None) => Ok(None),
            (ambient, _) => self.inner_frame(ambient, site),
        }
    }

    fn inner_frame(
        &self,
        ambient: Option<Arc<Frame>>,
        site: Site,
    ) -> Result<Option<Arc<Frame>>, Error> {
        let frames = || self.frame.iter().chain(&ambient);
        frames().try_for_each(|frame| frame.check_open())?;
        if let Some(frame) =
            ambient.as_ref().filter(|frame| frame.lease != Arc::as_ptr(&self.loan.lease).addr())
        {
            let (here, there) = (Line(site), Line(frame.site));
            let message = format!(
                "{here} uses a handle of another checkout inside the transaction begun at {there}, and would run outside it. \
                 Ask the pool for a handle inside the transaction, or put both in one scope"
            );
            return Err(Error::new(ErrorKind::Misuse, message));
        }
        Ok(frames().max_by_key(|frame| frame.depth).cloned())
    }
}

#[inline]
fn hold(site: Site, purpose: Purpose, frame: Option<&Frame>) -> Hold {
    Hold { site, task: task::try_id(), purpose, depth: frame.map_or(0, |frame| frame.depth) }
}

fn no_scope<D: Driver>(shared: &Shared<D>, site: Site) -> Error {
    let message = format!(
        "{} asks pool {:?} for a connection outside any scope, and require_scope is on. \
         Mark the function #[scopepool::scoped], or wrap the future in scopepool::scope()",
        Line(site),
        shared.config.name
    );
    Error::new(ErrorKind::Misuse, message)
}

impl<D: Driver> Clone for Conn<D> {
    fn clone(&self) -> Self {
        Self { loan: self.loan.clone(), frame: self.frame.clone() }
    }
}

impl<D: Driver> fmt::Debug for Conn<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Conn")
            .field("pool", &self.loan.lease.shared.config.name)
            .finish_non_exhaustive()
    }
}

/// Exclusive access to a driver's connection, from [`Conn::lock`].
#[must_use = "the lock is released as soon as the guard is dropped"]
pub struct Guard<'a, D: Driver> {
    lease: &'a Arc<Lease<D>>,
    /// `None` only during `drop`.
    link: Option<Box<Link<D>>>,
}

const HELD: &str = "a guard has its connection until it is dropped";

impl<D: Driver> Deref for Guard<'_, D> {
    type Target = D::Connection;

    #[inline]
    fn deref(&self) -> &D::Connection {
        &self.link.as_ref().expect(HELD).connection
    }
}

impl<D: Driver> DerefMut for Guard<'_, D> {
    #[inline]
    fn deref_mut(&mut self) -> &mut D::Connection {
        &mut self.link.as_mut().expect(HELD).connection
    }
}

impl<D: Driver> Drop for Guard<'_, D> {
    #[inline]
    fn drop(&mut self) {
        self.lease.put_back(self.link.take());
    }
}

impl<D: Driver> fmt::Debug for Guard<'_, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Guard")
            .field("pool", &self.lease.shared.config.name)
            .finish_non_exhaustive()
    }
}
