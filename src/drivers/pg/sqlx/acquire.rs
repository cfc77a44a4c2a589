//! sqlx's `Acquire`, for migrations and for code that is generic over pools and connections.

use super::Sqlx;
use super::loan::begin;
use crate::driver::BoxFuture;
use crate::{Conn, Guard, OwnedGuard, Pool};
use futures::FutureExt;
use sqlx_core::Error;
use sqlx_core::acquire::Acquire;
use sqlx_core::transaction::Transaction;
use sqlx_postgres::{PgConnection, Postgres};
use std::ops::{Deref, DerefMut};

/// What `acquire` gives: an [`OwnedGuard`] that dereferences straight to sqlx's [`PgConnection`].
#[derive(Debug)]
#[must_use = "the lock is released as soon as the guard is dropped"]
pub struct Acquired(OwnedGuard<Sqlx>);

impl Deref for Acquired {
    type Target = PgConnection;

    fn deref(&self) -> &PgConnection {
        &self.0
    }
}

impl DerefMut for Acquired {
    fn deref_mut(&mut self) -> &mut PgConnection {
        &mut self.0
    }
}

/// Lets a guard hold a `PgAdvisoryLock`.
macro_rules! as_connection {
    ($($guard:ty),*) => {$(
        impl AsMut<PgConnection> for $guard {
            fn as_mut(&mut self) -> &mut PgConnection {
                self
            }
        }
    )*};
}

as_connection!(Acquired, OwnedGuard<Sqlx>, Guard<'_, Sqlx>);

impl<'c> Acquire<'c> for &'c mut Acquired {
    type Database = Postgres;
    type Connection = &'c mut PgConnection;

    fn acquire(self) -> BoxFuture<'c, Result<&'c mut PgConnection, Error>> {
        self.as_mut().acquire()
    }

    fn begin(self) -> BoxFuture<'c, Result<Transaction<'c, Postgres>, Error>> {
        self.as_mut().begin()
    }
}

/// Locks the current scope's connection, or outside a scope a checkout of its own.
///
/// As under [`lock`](Conn::lock), the pool sees no error and so retries nothing, and the scope's
/// other calls wait for it or take a second checkout. Inside one of the pool's
/// transactions, `begin` makes a savepoint. Cancelling it, or dropping what it gives, rolls that back.
impl<'c> Acquire<'c> for &'_ Pool<Sqlx> {
    type Database = Postgres;
    type Connection = Acquired;

    #[track_caller]
    fn acquire(self) -> BoxFuture<'c, Result<Acquired, Error>> {
        Box::pin(self.lock_owned().map(|guard| Ok(Acquired(guard?))))
    }

    #[track_caller]
    fn begin(self) -> BoxFuture<'c, Result<Transaction<'c, Postgres>, Error>> {
        let guard = self.lock_owned();
        Box::pin(async move { begin(guard.await?).await })
    }
}

/// The same as on the pool, on this connection.
impl<'c> Acquire<'c> for &'_ Conn<Sqlx> {
    type Database = Postgres;
    type Connection = Acquired;

    #[track_caller]
    fn acquire(self) -> BoxFuture<'c, Result<Acquired, Error>> {
        Box::pin(self.clone().lock_owned().map(|guard| Ok(Acquired(guard?))))
    }

    #[track_caller]
    fn begin(self) -> BoxFuture<'c, Result<Transaction<'c, Postgres>, Error>> {
        let guard = self.clone().lock_owned();
        Box::pin(async move { begin(guard.await?).await })
    }
}
