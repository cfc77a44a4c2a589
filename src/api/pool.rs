//! The pool, as its users hold it.

use super::{Builder, Companion};
use crate::base::{Error, Site, Snapshot, Status};
use crate::contract::{Driver, Effect};
use crate::exec::{Conn, Operation, OwnedGuard, Source};
use crate::route::Servers;
use crate::scope::held;
use crate::server::ServerPool;
use std::fmt;
use std::sync::Arc;

/// A pool of connections. Clones are cheap and share it.
///
/// Dropping the last clone closes the idle connections and ends the background work. Those that
/// are checked out stay usable, and close when they come back. A [`PoolGroup`](crate::PoolGroup)'s pools last as long as
/// it has a use for them.
pub struct Pool<D: Driver> {
    owner: Arc<Owner<D>>,
}

/// Counts the user's handles apart from the pool's own references.
struct Owner<D: Driver> {
    servers: Servers<D>,
    /// Keeps its group open, which alone decides when the pool ends.
    group: Option<Arc<dyn Send + Sync>>,
}

impl<D: Driver> Drop for Owner<D> {
    fn drop(&mut self) {
        if self.group.is_none() {
            self.servers.close(true);
        }
    }
}

impl<D: Driver> Pool<D> {
    /// Starts to set a pool up.
    pub fn builder(driver: D) -> Builder<D> {
        Builder::new(driver)
    }

    pub(super) fn new(servers: Servers<D>, group: Option<Arc<dyn Send + Sync>>) -> Self {
        Self { owner: Arc::new(Owner { servers, group }) }
    }

    pub(crate) fn servers(&self) -> &Servers<D> {
        &self.owner.servers
    }

    pub(crate) fn primary(&self) -> &Arc<ServerPool<D>> {
        &self.servers().primary
    }

    /// A handle to the current scope's connection, which is checked out if this is its first use.
    ///
    /// While a guard, a stream or a transaction by hand has that connection, this takes it once it is free
    /// or a second checkout, whichever comes first, unless the scope has state there.
    ///
    /// Outside any scope, each call is a checkout of its own. Waiters are served strictly in the
    /// order in which they asked, [`urgent`](crate::urgent) ones first, and fail after `checkout_timeout`.
    ///
    /// Cancelling gives up the place in the queue, and passes on any connection that was granted.
    ///
    /// # Beside a guard, a stream or a transaction by hand
    ///
    /// | Another call in that scope | Gets |
    /// |---|---|
    /// | Most calls | That connection once it is free, or a second checkout, whichever comes first |
    /// | Any, if the scope had state there before, such as a `SET`, or is inside `transaction(..)` | That connection. It fails after `lock_timeout`, or behind a stream at once |
    /// | One on the holder's own handle, or a guard from an earlier handle | The same |
    ///
    /// - Only PostgreSQL's drivers see what runs under a guard. On the others an earlier guard counts as state.
    /// - A statement that leaves state on a second checkout makes that the scope's connection, so later calls find the state.
    /// - What a holder sets stays with its connection, as on any pool.
    ///
    /// # Second checkouts
    ///
    /// - A second checkout goes ahead of first ones, and behind urgent ones. One scope has
    ///   at most two that do, so a job that fans out does not starve the rest.
    /// - A pool that has met one keeps one connection of `max_size` for them from then on. It lends that too while all the
    ///   others have been held for 2 s, as by actors. Callers that hold so long before they ask again need `reserve(1)`.
    /// - If every holder waits for a second and nothing has moved for 0.3 s, the youngest fails with `Busy`, and the rest go on.
    /// - Callers that hold two and ask for a third cost one more failure, and a pool of four or more then keeps two. Deeper
    ///   ones can time out, as on any pool.
    /// - A group keeps no such room across its pools. At `max_total` its holders fail one at a time.
    ///
    /// # Handles side by side
    ///
    /// | One handle has | The other gets `Misuse` if it |
    /// |---|---|
    /// | Changed a setting, begun a transaction, or left other state | Runs anything |
    /// | Taken a session's lock, or a Redis `WATCH` | Takes or ends one |
    /// | Written | Reads the last id or row count that it had made itself |
    ///
    /// - A helper still sees its caller's state, and may leave some for it. It may not change the very setting or lock that its
    ///   caller's live handle has. A lock whose name is a parameter counts as any lock.
    /// - A handle is no helper if it was taken while the other waited or ran a statement, or if the other has run one since.
    #[track_caller]
    pub fn conn(&self) -> impl Future<Output = Result<Conn<D>, Error>> + Send {
        crate::exec::conn(self.servers(), Site::caller())
    }

    /// [`Conn::run`] on the current scope's connection, or on a checkout for this call alone.
    #[track_caller]
    pub fn run<T, F>(&self, operation: F) -> impl Future<Output = Result<T, Error>> + use<D, T, F>
    where
        F: AsyncFnOnce(&mut D::Connection) -> Result<T, D::Error>,
    {
        let mut steps = self.operation(Effect::Unknown).traced(String::new);
        async move { steps.run(operation).await }
    }

    /// [`conn`](Self::conn) and [`Conn::lock_owned`] in one call.
    ///
    /// Cancelling gives up the place in the queue or in line.
    #[track_caller]
    pub fn lock_owned(&self) -> impl Future<Output = Result<OwnedGuard<D>, Error>> + Send + use<D> {
        let servers = self.servers().clone();
        let site = Site::caller();
        async move { crate::exec::conn(&servers, site).await?.into_guard(site, false).await }
    }

    /// Starts a statement on the current scope's connection, or on a checkout for it alone. For
    /// authors of drivers.
    #[track_caller]
    pub fn operation(&self, effect: Effect) -> Operation<D> {
        Operation::new(Source::Pool(self.servers().clone()), effect, Site::caller())
    }

    /// Gives the current scope's connection back early, as before a slow call to something else.
    ///
    /// Handles to it are revoked, and the scope's next use is a new checkout with a clean session.
    /// Returns `false`, and does nothing, if the scope has no connection, or if this is a nested or
    /// lent scope and code outside it has used the connection.
    ///
    /// # Errors
    ///
    /// [`Misuse`](crate::ErrorKind::Misuse) inside a transaction, or while the connection is in use.
    #[track_caller]
    pub fn release(&self) -> Result<bool, Error> {
        let site = Site::caller();
        self.servers()
            .each()
            .into_iter()
            .try_fold(false, |any, it| Ok(held::release(it, site)? || any))
    }

    /// Opens the first connections, `min_idle` of them or at least one, and reports a bad URL or
    /// password. It waits for at most `checkout_timeout` for the first, and as long for the rest.
    /// If that is zero, `connect_timeout` takes its place.
    ///
    /// It does the same for each replica that is up. One that is down is no error, but one that
    /// refuses the login, or cannot tell how far it has replayed, is [`Rejected`](crate::ErrorKind::Rejected).
    ///
    /// Cancelling it does not stop the connects.
    pub fn ready(&self) -> impl Future<Output = Result<(), Error>> + Send {
        self.servers().warm_up()
    }

    /// Changes `max_size`. Idle connections above it close now, and others when they come back.
    ///
    /// # Errors
    ///
    /// [`Config`](crate::ErrorKind::Config) for zero, for less than `min_idle`, or for no more than
    /// `reserve`.
    pub fn resize(&self, max_size: usize) -> Result<(), Error> {
        self.primary().config.validate_size(max_size)?;
        if self.primary().sandbox.is_none() {
            for pool in self.servers().each() {
                pool.resize(max_size);
            }
        }
        Ok(())
    }

    /// Replaces every connection: the idle ones now, and the others when they come back.
    pub fn retire_all(&self) {
        for pool in self.servers().each_with_probes() {
            pool.retire_all();
        }
    }

    /// Stops lending and retires every connection, as for a planned switchover.
    ///
    /// New checkouts wait for [`resume`](Self::resume), up to `checkout_timeout`. The pause starts
    /// at the call. The future resolves when the last connection has closed or the pool is resumed,
    /// and cancelling it does not end the pause. The calling scope's own connection is released
    /// first, if it can be.
    pub fn pause(&self) -> impl Future<Output = ()> + Send {
        drop(self.release());
        self.set_paused(true);
        async {
            for pool in self.servers().each_with_probes() {
                pool.emptied_or_resumed().await;
            }
        }
    }

    /// Ends a [`pause`](Self::pause). Those who waited are served in order, on new connections.
    pub fn resume(&self) {
        self.set_paused(false);
    }

    fn set_paused(&self, is_paused: bool) {
        for pool in self.servers().each_with_probes() {
            pool.set_paused(is_paused);
        }
    }

    /// Closes the pool. Waiters and later checkouts fail at once; owners keep what they have.
    ///
    /// The pool closes at the call. The future resolves when the last connection has closed, and
    /// cancelling it only stops the wait. The calling scope's own connection is released first, if
    /// it can be.
    pub fn close(&self) -> impl Future<Output = ()> + Send {
        self.servers().close(false);
        drop(self.release());
        async {
            for pool in self.servers().each_with_probes() {
                pool.emptied().await;
            }
        }
    }

    /// Runs a future to its end on a thread that may block: a plain one, or in `spawn_blocking`.
    ///
    /// Its checkouts wait in the same queue as everyone's. It sees the scope that the thread has
    /// [entered](crate::Lent::enter). In async code it would stall the executor: await instead.
    pub fn block_on<F: Future>(&self, future: F) -> F::Output {
        self.primary().executor.block_on(future)
    }

    /// The pool's counts. Those of its replicas are in [`replica_status`](Self::replica_status).
    pub fn status(&self) -> Status {
        self.primary().status()
    }

    /// Starts the peaks in [`status`](Self::status) afresh, as after a warm-up or each time they are read.
    pub fn reset_peaks(&self) {
        for pool in self.servers().each() {
            pool.reset_peaks();
        }
    }

    /// Who holds and who waits. It takes time in proportion to their number.
    pub fn snapshot(&self) -> Snapshot {
        self.servers().snapshot()
    }

    /// The driver that the pool was built with.
    pub fn driver(&self) -> &D {
        &self.primary().driver
    }

    /// A view of the pool for background work. For authors of drivers.
    pub fn companion(&self) -> Companion<D> {
        Companion(self.primary().clone())
    }
}

impl<D: Driver> Clone for Pool<D> {
    fn clone(&self) -> Self {
        Self { owner: self.owner.clone() }
    }
}

impl<D: Driver> fmt::Debug for Pool<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool")
            .field("name", &self.primary().config.name)
            .field("status", &self.status())
            .finish()
    }
}
