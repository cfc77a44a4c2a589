//! The pool's public face.

use crate::builder::Builder;
use crate::conn::{Conn, Taker};
use crate::driver::{Driver, Effect};
use crate::error::Error;
use crate::handoff::queue::Host;
use crate::operation::Operation;
use crate::runtime::blocking;
use crate::runtime::shared::Shared;
use crate::runtime::warm_up::warm_up;
use crate::scope::checkout;
use crate::status::{Snapshot, Status};
use crate::sync::Ordering;
use std::fmt;
use std::panic::Location;
use std::sync::Arc;

/// A pool of connections. Clones are cheap and share it.
///
/// Dropping the last clone closes the idle connections and ends the background work. Those that
/// are checked out stay usable, and close when they come back.
pub struct Pool<D: Driver> {
    owner: Arc<Owner<D>>,
}

/// Counts the user's handles apart from the pool's own references.
struct Owner<D: Driver>(Arc<Shared<D>>);

impl<D: Driver> Drop for Owner<D> {
    fn drop(&mut self) {
        self.0.is_abandoned.store(true, Ordering::Release);
        self.0.shut_down();
    }
}

impl<D: Driver> Pool<D> {
    /// Starts to set a pool up.
    pub fn builder(driver: D) -> Builder<D> {
        Builder::new(driver)
    }

    pub(crate) fn new(shared: Arc<Shared<D>>) -> Self {
        Self { owner: Arc::new(Owner(shared)) }
    }

    #[inline]
    pub(crate) fn shared(&self) -> &Arc<Shared<D>> {
        &self.owner.0
    }

    /// A handle to the current scope's connection, which is checked out if this is its first use.
    ///
    /// Outside any scope, each call is a checkout of its own. Waiters are served strictly in the
    /// order in which they asked, and fail after `checkout_timeout`.
    ///
    /// Cancelling gives up the place in the queue, and passes on any connection that was granted.
    #[track_caller]
    #[inline]
    pub fn conn(&self) -> impl Future<Output = Result<Conn<D>, Error>> + Send {
        Conn::check_out(self.shared(), Location::caller(), Taker::User)
    }

    /// [`Conn::run`] on the current scope's connection, or on a checkout for this call alone.
    #[track_caller]
    pub fn run<T, F>(&self, operation: F) -> impl Future<Output = Result<T, Error>> + use<D, T, F>
    where
        F: AsyncFnOnce(&mut D::Connection) -> Result<T, D::Error>,
    {
        let mut steps = self.operation(Effect::Unknown);
        async move { steps.run(operation).await }
    }

    /// Starts a statement on the current scope's connection, or on a checkout for it alone. For
    /// authors of drivers.
    #[track_caller]
    pub fn operation(&self, effect: Effect) -> Operation<D> {
        Operation::on_pool(self.shared(), effect, Location::caller())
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
        checkout::release(self.shared(), Location::caller())
    }

    /// Opens the first connections, `min_idle` of them or at least one, and reports a bad URL or
    /// password. It waits for at most `checkout_timeout` for the first, and as long for the rest.
    /// If that is zero, `connect_timeout` takes its place.
    ///
    /// Cancelling it does not stop the connects.
    pub fn ready(&self) -> impl Future<Output = Result<(), Error>> + Send {
        warm_up(self.shared())
    }

    /// Changes `max_size`. Idle connections above it close now, and others when they come back.
    ///
    /// # Errors
    ///
    /// [`Config`](crate::ErrorKind::Config) for zero, or for less than `min_idle`.
    pub fn resize(&self, max_size: usize) -> Result<(), Error> {
        self.shared().config.validate_size(max_size)?;
        self.shared().apply(|machine, effects| machine.resize(max_size, effects));
        self.shared().refresh_gauges();
        Ok(())
    }

    /// Replaces every connection: the idle ones now, and the others when they come back.
    pub fn retire_all(&self) {
        self.shared().apply(|machine, effects| machine.retire_all(effects));
    }

    /// Stops lending and retires every connection, as for a planned switchover.
    ///
    /// New checkouts wait for [`resume`](Self::resume), up to `checkout_timeout`. The pause starts
    /// at the call. The future resolves when the last connection has closed or the pool is resumed,
    /// and cancelling it does not end the pause. The calling scope's own connection is released
    /// first, if it can be.
    pub fn pause(&self) -> impl Future<Output = ()> + Send {
        drop(self.release());
        self.shared().apply(|machine, effects| machine.set_paused(true, effects));
        self.shared().until(|machine| !machine.paused || machine.slots.total() == 0)
    }

    /// Ends a [`pause`](Self::pause). Those who waited are served in order, on new connections.
    pub fn resume(&self) {
        self.shared().apply(|machine, effects| machine.set_paused(false, effects));
    }

    /// Closes the pool. Waiters and later checkouts fail at once; owners keep what they have.
    ///
    /// The pool closes at the call. The future resolves when the last connection has closed, and
    /// cancelling it only stops the wait. The calling scope's own connection is released first, if
    /// it can be.
    pub fn close(&self) -> impl Future<Output = ()> + Send {
        self.shared().shut_down();
        drop(self.release());
        self.shared().until(|machine| machine.slots.total() == 0)
    }

    /// Runs a future to its end on a thread that may block: a plain one, or in `spawn_blocking`.
    ///
    /// Its checkouts wait in the same queue as everyone's. It sees the scope that the thread has
    /// [entered](crate::Lent::enter). In async code it would stall the executor: await instead.
    pub fn block_on<F: Future>(&self, future: F) -> F::Output {
        let runtime = self.shared().executor.handle();
        let _context = runtime.as_ref().map(tokio::runtime::Handle::enter);
        blocking::block_on(tokio::task::coop::unconstrained(future))
    }

    /// The pool's counts.
    pub fn status(&self) -> Status {
        self.shared().apply(|machine, _| self.shared().status_of(machine))
    }

    /// Who holds and who waits. It takes time in proportion to their number.
    pub fn snapshot(&self) -> Snapshot {
        self.shared().snapshot()
    }

    /// The driver that the pool was built with.
    pub fn driver(&self) -> &D {
        &self.shared().driver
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
            .field("name", &self.shared().config.name)
            .field("status", &self.status())
            .finish()
    }
}
