//! What a driver needs of a pool for work that goes on beside it.

use crate::base::{Config, Error, ErrorKind};
use crate::contract::Driver;
use crate::server::ServerPool;
use std::fmt;
use std::sync::Arc;

/// A pool, as seen by background work that has a connection of its own, such as a listener.
///
/// Unlike a clone of the [`Pool`](crate::Pool), it does not keep the pool open.
pub struct Companion<D: Driver>(pub(super) Arc<ServerPool<D>>);

impl<D: Driver> Companion<D> {
    /// The pool's driver.
    pub fn driver(&self) -> &D {
        &self.0.driver
    }

    /// The settings that the pool was built with.
    pub fn config(&self) -> &Config {
        &self.0.config
    }

    /// Whether the pool is [`sandboxed`](crate::Builder::sandboxed).
    pub fn is_sandboxed(&self) -> bool {
        self.0.sandbox.is_some()
    }

    /// Resolves once the pool has been closed or dropped. Cancelling it only stops the wait.
    pub fn closed(&self) -> impl Future<Output = ()> + Send {
        self.0.closed()
    }

    /// Starts a task where the pool runs its own, outside any scope.
    pub fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.0.executor.spawn(work);
    }

    /// Wraps an error of the driver's, with its SQLSTATE. The pool's connections are not affected.
    pub fn error(&self, kind: ErrorKind, context: &str, error: D::Error) -> Error {
        self.0.driver_error(kind, context, error)
    }
}

impl<D: Driver> Clone for Companion<D> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<D: Driver> fmt::Debug for Companion<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Companion").field("name", &self.0.config.name).finish_non_exhaustive()
    }
}
