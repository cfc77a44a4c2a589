//! Any manager that was written for [`bb8`] 0.9, as a driver.
//!
//! Its pools have scopes, the queue, timeouts and the reaper. They have no transactions, no
//! declared sessions and no way to stop a call on the server, and session state passes from one
//! owner to the next. Reach a connection with [`run`](crate::Pool::run) or
//! [`lock`](crate::Conn::lock).
#![doc = include_str!("managers/rules.md")]

pub use super::managers::ManagerError;
pub use ::bb8;

use super::managers::{Convert, Custody};
use crate::driver::{Return, Usage};
use crate::{BoxError, Driver};
use bb8::ManageConnection;
use std::any::type_name;
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::time::Duration;

/// The driver for a bb8 [`ManageConnection`].
///
/// It asks `has_broken` as a connection comes back. `is_valid` stands in for the reset, and is its
/// ping of an idle connection. A connection whose `run` is cancelled is closed, and the call may run
/// on at the server.
pub struct Bb8<M: ManageConnection> {
    manager: M,
    convert: Convert<M::Error>,
}

impl<M: ManageConnection> Bb8<M> {
    /// Takes a manager whose error is a standard one, an `anyhow::Error` or a string.
    pub fn new(manager: M) -> Self
    where
        M::Error: Into<BoxError>,
    {
        Self::with_errors(manager, |error| error)
    }

    /// Takes any manager. `convert` gets each error of `connect` and `is_valid`, and the pool shows
    /// and keeps only what it returns.
    pub fn with_errors<E: Into<BoxError>>(
        manager: M,
        convert: impl Fn(M::Error) -> E + Send + Sync + 'static,
    ) -> Self {
        Self { manager, convert: Box::new(move |error| convert(error).into()) }
    }

    /// The manager.
    pub fn manager(&self) -> &M {
        &self.manager
    }

    async fn validate(
        &self,
        connection: &mut Bb8Connection<M>,
    ) -> Result<(), ManagerError<M::Error>> {
        let checked = self.manager.is_valid(&mut connection.raw).await;
        checked.map_err(|error| ManagerError::new((self.convert)(error)))?;
        connection.custody.note_passed_check();
        Ok(())
    }
}

impl<M: ManageConnection> Driver for Bb8<M> {
    type Connection = Bb8Connection<M>;
    type Error = ManagerError<M::Error>;

    async fn connect(&self) -> Result<Self::Connection, Self::Error> {
        let connected = self.manager.connect().await;
        let raw = connected.map_err(|error| ManagerError::new((self.convert)(error)))?;
        Ok(Bb8Connection { raw, custody: Custody::default() })
    }

    fn ping(
        &self,
        connection: &mut Self::Connection,
    ) -> Option<impl Future<Output = Result<(), Self::Error>> + Send> {
        Some(async move {
            connection.custody.refuse_if_in_use()?;
            self.validate(connection).await
        })
    }

    fn reset(
        &self,
        connection: &mut Self::Connection,
        _: Usage,
    ) -> Option<impl Future<Output = Result<(), Self::Error>> + Send> {
        Some(self.validate(connection))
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

    // `has_broken` is asked only here, since a manager may say it of any open transaction.
    fn on_return(&self, connection: &mut Self::Connection, returned: &mut Return) {
        connection.custody.note_return();
        if self.manager.has_broken(&mut connection.raw) {
            returned.retire_within(Duration::ZERO);
        }
    }
}

/// It names only the manager's type, since the manager may hold a password.
impl<M: ManageConnection> fmt::Debug for Bb8<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Bb8").field("manager", &type_name::<M>()).finish_non_exhaustive()
    }
}

/// One connection. It dereferences to the manager's own.
pub struct Bb8Connection<M: ManageConnection> {
    raw: M::Connection,
    custody: Custody,
}

impl<M: ManageConnection> Bb8Connection<M> {
    /// The manager's connection, after [`Conn::detach`](crate::Conn::detach).
    pub fn into_inner(self) -> M::Connection {
        self.raw
    }
}

impl<M: ManageConnection> Deref for Bb8Connection<M> {
    type Target = M::Connection;

    fn deref(&self) -> &M::Connection {
        self.custody.note_access();
        &self.raw
    }
}

impl<M: ManageConnection> DerefMut for Bb8Connection<M> {
    fn deref_mut(&mut self) -> &mut M::Connection {
        self.custody.note_access();
        &mut self.raw
    }
}

impl<M: ManageConnection> fmt::Debug for Bb8Connection<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Bb8Connection").finish_non_exhaustive()
    }
}
