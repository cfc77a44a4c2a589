//! Any manager that was written for [`deadpool`] 0.13, as a driver.
//!
//! Its pools have scopes, the queue, timeouts and the reaper. They have no transactions, no
//! declared sessions and no way to stop a call on the server. Reach a connection with
//! [`run`](crate::Pool::run) or [`lock`](crate::Conn::lock).
#![doc = include_str!("managers/rules.md")]

pub use super::managers::ManagerError;
pub use ::deadpool;

use super::managers::{Convert, Custody};
use crate::driver::{Return, Usage};
use crate::{BoxError, Driver};
use deadpool::managed::{Manager, Metrics, RecycleError};
use scopeguard::ScopeGuard;
use std::any::type_name;
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::Instant;

/// The driver for a deadpool [`Manager`].
///
/// `recycle` is its reset, and also its ping of an idle connection. A connection whose `run` is
/// cancelled is closed, and the call may run on at the server.
pub struct Deadpool<M: Manager> {
    manager: Arc<M>,
    convert: Convert<M::Error>,
}

impl<M: Manager<Error: 'static>> Deadpool<M> {
    /// Takes a manager whose error is a standard one, an `anyhow::Error` or a string.
    pub fn new(manager: M) -> Self
    where
        M::Error: Into<BoxError>,
    {
        Self::with_errors(manager, |error| error)
    }

    /// Takes any manager. `convert` gets each error of `create` and `recycle`, and the pool shows
    /// and keeps only what it returns.
    pub fn with_errors<E: Into<BoxError>>(
        manager: M,
        convert: impl Fn(M::Error) -> E + Send + Sync + 'static,
    ) -> Self {
        Self { manager: Arc::new(manager), convert: Box::new(move |error| convert(error).into()) }
    }

    /// The manager.
    pub fn manager(&self) -> &M {
        &self.manager
    }

    async fn recycle(
        &self,
        connection: &mut DeadpoolConnection<M>,
    ) -> Result<(), ManagerError<M::Error>> {
        let recycled = self.manager.recycle(&mut connection.attached.0, &connection.metrics).await;
        recycled.map_err(|error| match error {
            RecycleError::Message(words) => ManagerError::new(words),
            RecycleError::Backend(error) => ManagerError::new((self.convert)(error)),
        })?;
        connection.custody.note_passed_check();
        Ok(())
    }
}

impl<M: Manager + 'static> Driver for Deadpool<M> {
    type Connection = DeadpoolConnection<M>;
    type Error = ManagerError<M::Error>;

    async fn connect(&self) -> Result<Self::Connection, Self::Error> {
        let created = self.manager.create().await;
        let object = created.map_err(|error| ManagerError::new((self.convert)(error)))?;
        let attached: Attached<M> =
            scopeguard::guard((object, self.manager.clone()), |both| drop(detach(both)));
        Ok(DeadpoolConnection {
            attached,
            metrics: Metrics::default(),
            custody: Custody::default(),
        })
    }

    fn ping(
        &self,
        connection: &mut Self::Connection,
    ) -> Option<impl Future<Output = Result<(), Self::Error>> + Send> {
        Some(async move {
            connection.custody.refuse_if_in_use()?;
            // `recycle` may wipe what `on_connect` has set, and no hook follows a ping.
            if connection.custody.is_set_up() {
                return Ok(());
            }
            // This is no use of the connection, so the metrics go on showing how long it has lain idle.
            self.recycle(connection).await
        })
    }

    fn reset(
        &self,
        connection: &mut Self::Connection,
        _: Usage,
    ) -> Option<impl Future<Output = Result<(), Self::Error>> + Send> {
        Some(async move {
            self.recycle(connection).await?;
            let metrics = &mut connection.metrics;
            metrics.recycle_count = metrics.recycle_count.saturating_add(1);
            metrics.recycled = Some(Instant::now());
            Ok(())
        })
    }

    fn is_closed(&self, connection: &Self::Connection) -> bool {
        !connection.custody.lend()
    }

    fn review(
        &self,
        connection: &mut Self::Connection,
        error: Option<&Self::Error>,
        _: bool,
    ) -> Option<Self::Error> {
        connection.custody.note_call(error.is_some());
        None
    }

    fn on_return(&self, connection: &mut Self::Connection, _: &mut Return) {
        connection.custody.note_return();
    }
}

/// It names only the manager's type, since the manager may hold a password.
impl<M: Manager> fmt::Debug for Deadpool<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Deadpool").field("manager", &type_name::<M>()).finish_non_exhaustive()
    }
}

type WithManager<M> = (<M as Manager>::Type, Arc<M>);
/// Detaches on drop, since the pool does not call [`Driver::close`] on every way out.
type Attached<M> = ScopeGuard<WithManager<M>, fn(WithManager<M>)>;

fn detach<M: Manager>((mut object, manager): WithManager<M>) -> M::Type {
    manager.detach(&mut object);
    object
}

/// One connection. It dereferences to the manager's own, and dropping it calls the manager's `detach`.
pub struct DeadpoolConnection<M: Manager> {
    attached: Attached<M>,
    metrics: Metrics,
    custody: Custody,
}

impl<M: Manager> DeadpoolConnection<M> {
    /// Calls the manager's `detach` and gives its connection, after [`Conn::detach`](crate::Conn::detach).
    pub fn into_inner(self) -> M::Type {
        detach(ScopeGuard::into_inner(self.attached))
    }
}

impl<M: Manager> Deref for DeadpoolConnection<M> {
    type Target = M::Type;

    fn deref(&self) -> &M::Type {
        self.custody.note_access();
        &self.attached.0
    }
}

impl<M: Manager> DerefMut for DeadpoolConnection<M> {
    fn deref_mut(&mut self) -> &mut M::Type {
        self.custody.note_access();
        &mut self.attached.0
    }
}

impl<M: Manager> fmt::Debug for DeadpoolConnection<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeadpoolConnection").field("metrics", &self.metrics).finish_non_exhaustive()
    }
}
