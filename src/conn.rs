//! The handle to a checked-out connection.

use crate::driver::{Effect, optional};
use crate::lease::{Access, AnyHandle, Frame, Handle, Hold, Lease, Needs, Purpose};
use crate::pool::Link;
use crate::replica::{self, Read};
use crate::report::Site;
use crate::scope::order::poll_budget;
use crate::scope::{Tie, ambient, context, held, sessions};
use crate::{Driver, Error, ErrorKind, Guard, OwnedGuard};
use std::fmt;
use std::future::poll_fn;
use std::mem::ManuallyDrop;
use std::sync::Arc;

/// A revocable handle to a checked-out connection.
///
/// Clones share the connection and take turns on it, also from other tasks. A handle that came
/// from a scope or a transaction fails with [`ErrorKind::Revoked`] once that has ended. Outside any
/// scope, the connection goes back when the last clone is dropped.
///
/// Reach the connection through a driver's statement methods or [`run`](Self::run), where the pool
/// sees errors and can retry. [`lock`](Self::lock) is for what neither fits.
pub struct Conn<D: Driver> {
    pub(crate) handle: Arc<Handle<D>>,
    /// The transaction that it was issued in.
    pub(crate) frame: Option<Arc<Frame>>,
    /// Only in an elastic scope. Last, so that the scope does not take `handle` for a leak.
    pub(crate) tie: Option<Arc<Tie>>,
}

impl<D: Driver> Conn<D> {
    pub(crate) fn new(handle: Arc<Handle<D>>) -> Self {
        Self { handle, frame: None, tie: None }
    }

    pub(crate) fn tied(self, tie: Arc<Tie>) -> Self {
        Self { tie: Some(tie), ..self }
    }

    /// From what a scope or a frame keeps under the id of this driver's pool.
    pub(crate) fn of(handle: Arc<dyn AnyHandle>, frame: Option<Arc<Frame>>) -> Result<Self, Error> {
        let mixed_up = || Error::new(ErrorKind::Misuse, "the handle belongs to another pool");
        let tie = frame.as_ref().and_then(|frame| frame.tie.clone());
        Ok(Self { handle: Handle::downcast(handle).ok_or_else(mixed_up)?, frame, tie })
    }

    pub(crate) fn lease(&self) -> &Arc<Lease<D>> {
        &self.handle.lease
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
        // Its drop would end the turn.
        let link = ManuallyDrop::new(self.lock_at(site).await?).link.take();
        Ok(OwnedGuard { conn: self, link })
    }

    #[inline(always)]
    #[expect(clippy::manual_async_fn, reason = "an async fn's body cannot be marked inline")]
    fn lock_at(&self, site: Site) -> impl Future<Output = Result<Guard<'_, D>, Error>> + Send {
        #[inline(always)]
        async move {
            let mut rank = None;
            poll_fn(move |cx| poll_budget(&mut rank, cx)).await;
            let hold = Hold { site, task: None, purpose: Purpose::Lock, depth: 0 };
            let is_simple = self.is_simple() && !optional::prepares_for_lock::<D>();
            let free = if is_simple { self.lease().try_take(hold) } else { None };
            let mut link = match free {
                Some(link) => link,
                None => Box::pin(self.wait_for_lock(site)).await?,
            };
            link.session.record(Effect::Unknown);
            Ok(Guard { lease: self.lease(), link: Some(link) })
        }
    }

    async fn wait_for_lock(&self, site: Site) -> Result<Box<Link<D>>, Error> {
        let frame = self.frame(site)?;
        let needs = self.raw_needs(site, frame.is_some())?;
        self.pin_for_good(&frame, site)?;
        self.lease().take_turn(&frame, site, Purpose::Lock, needs).await?.into_link()
    }

    fn raw_needs(&self, site: Site, is_in_frame: bool) -> Result<Needs, Error> {
        let pool = &self.lease().pool;
        let read = replica::is_read(pool).then(|| Read::on(self.lease()).need);
        let access = Access { read, may_write: true, leaves_state: true, ..Access::default() };
        Ok(Needs::of(Effect::Unknown, sessions::for_use(pool, site)?).with_access(
            access,
            pool,
            is_in_frame,
        ))
    }

    /// Whether it is surely in no transaction and no elastic scope.
    pub(crate) fn is_simple(&self) -> bool {
        self.frame.is_none() && self.tie.is_none() && !context::has_ambient()
    }

    /// Keeps the connection with its elastic scope, since `site` is about to leave state on it.
    pub(crate) fn pin_for_good(&self, frame: &Option<Arc<Frame>>, site: Site) -> Result<(), Error> {
        if self.tie.as_ref().is_none_or(|tie| tie.pin_for_good(|other| self.handle.is(other))) {
            return Ok(());
        }
        let message = format!(
            "{site} may leave state in its transaction's session, but another branch of the elastic scope has pinned another connection. \
             The transaction must run again on that one. Put the branches in scopepool::scope() to share one from the start"
        );
        let error = Error::new(ErrorKind::Conflict, message);
        frame.iter().for_each(|frame| frame.fail_transaction(&error));
        Err(error)
    }

    /// Takes the connection out of the pool for good, as for `LISTEN`, and frees its place.
    ///
    /// Other handles to it are revoked. It is an error inside a transaction. Cancelling leaves the
    /// connection where it was.
    #[track_caller]
    pub fn detach(self) -> impl Future<Output = Result<D::Connection, Error>> + Send {
        let site = Site::caller();
        async move {
            if self.frame(site)?.is_some() || self.lease().pool.sandbox.is_some() {
                let message = format!("{site} detaches a connection inside a transaction");
                return Err(Error::misuse(message));
            }
            let needs = Needs::of(Effect::Unknown, sessions::for_use(&self.lease().pool, site)?);
            let turn = self.lease().take_turn(&None, site, Purpose::Lock, needs);
            let connection = turn.await?.detach()?;
            held::forget(&self.handle);
            Ok(connection)
        }
    }

    /// The transaction that a call through this handle belongs to.
    pub(crate) fn frame(&self, site: Site) -> Result<Option<Arc<Frame>>, Error> {
        let ambient = ambient::frame(self.lease().pool.family);
        self.frame.iter().try_for_each(|frame| frame.handle().map(drop))?;
        if let Some(frame) = &ambient
            && !self.handle.is(&frame.handle()?)
        {
            let there = frame.site;
            return Err(Error::misuse(format!(
                "{site} uses a handle of another checkout inside the transaction begun at {there}, and would run outside it. \
                 Ask the pool for a handle inside the transaction, or put both in one scope"
            )));
        }
        Ok(self.frame.iter().chain(&ambient).max_by_key(|frame| frame.depth).cloned())
    }
}

impl<D: Driver> Clone for Conn<D> {
    fn clone(&self) -> Self {
        Self { handle: self.handle.clone(), frame: self.frame.clone(), tie: self.tie.clone() }
    }
}

impl<D: Driver> fmt::Debug for Conn<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Conn").field("pool", &self.lease().pool.config.name).finish_non_exhaustive()
    }
}
