//! A stand-in for a Diesel connection, whose transactions are the pool's.

use super::Diesel;
use super::levels::Levels;
use super::statement::{Observer, Source};
use super::transactions::{FnOnceSend, PoolTransactions, transact};
use crate::Pool;
use crate::driver::{Effect, Operation};
use diesel::connection::{
    CacheSize, Instrumentation, TransactionManagerStatus, get_default_instrumentation,
};
use diesel::result::Error as QueryError;
use diesel::{ConnectionError, ConnectionResult, QueryResult};
use diesel_async::{AsyncConnection, TransactionManager};
use std::fmt;
use std::panic::Location;

/// What code that was written for an `AsyncPgConnection` takes in its place. It comes from
/// [`Pool::handle`].
///
/// It holds no connection: each query runs on the current scope's, or outside a scope on a checkout
/// of its own. Diesel's `transaction` on it is one of the pool's that runs once, and a savepoint
/// inside another. Cancelling that rolls it back, unless COMMIT has been sent.
///
/// As with `&AsyncPgConnection`, queries also run on `&Handle`. Those that are awaited together in
/// a scope or a transaction are pipelined.
///
/// A transaction that is begun by hand, as by `AsyncMigrationHarness` or `begin_test_transaction`,
/// is a [`Transaction`](crate::Transaction) that the handle keeps, with its connection. Only this
/// handle's queries join it, and dropping the handle rolls it back. Cancelling its begin leaves
/// nothing open. Cancelling its commit rolls it back, unless COMMIT has been sent.
pub struct Handle {
    pub(super) pool: Pool<Diesel>,
    pub(super) levels: Levels,
    may_cache: bool,
    instrumentation: Option<Observer>,
    /// It was set on this handle. Diesel's default hears of queries from the connection itself.
    has_own_instrumentation: bool,
}

impl Pool<Diesel> {
    /// Something to run Diesel's queries and transactions on. It does no I/O.
    pub fn handle(&self) -> Handle {
        Handle {
            pool: self.clone(),
            levels: Levels::default(),
            may_cache: true,
            instrumentation: None,
            has_own_instrumentation: false,
        }
    }
}

impl Source for Handle {
    fn start(&self, effect: Effect) -> Operation<Diesel> {
        match self.levels.owned() {
            Some(transaction) => transaction.conn().operation(effect),
            None => self.pool.operation(effect),
        }
    }

    fn may_cache(&self) -> bool {
        self.may_cache
    }

    fn observer(&self) -> Option<Observer> {
        self.instrumentation.clone().filter(|_| self.has_own_instrumentation)
    }
}

impl AsyncConnection for Handle {
    type TransactionManager = PoolTransactions;

    /// Builds a pool with the default settings, and waits for its first connection.
    ///
    /// The pool has a thread of its own, since `AsyncConnectionWrapper` calls this on a runtime
    /// that has no timers and runs only during its calls.
    async fn establish(url: &str) -> ConnectionResult<Self> {
        let pool =
            Diesel::from_url(url).and_then(|driver| Pool::builder(driver).own_thread().build());
        let pool =
            pool.map_err(|error| ConnectionError::InvalidConnectionUrl(error.to_string()))?;
        pool.ready().await.map_err(|error| ConnectionError::BadConnection(error.to_string()))?;
        Ok(pool.handle())
    }

    // Diesel's own does the same, but would hide the caller's line.
    #[track_caller]
    fn transaction<'a, 'conn, R, E, F>(
        &'conn mut self,
        body: F,
    ) -> impl Future<Output = Result<R, E>> + Send + 'conn
    where
        for<'r> F: AsyncFnOnce(&'r mut Self) -> Result<R, E>
            + FnOnceSend<&'r mut Self, Result<R, E>>
            + Send
            + 'a,
        E: From<QueryError> + Send + 'a,
        R: Send + 'a,
        'a: 'conn,
    {
        transact(self, body, Location::caller())
    }

    /// Inside another of this handle's transactions it fails, where Diesel's own would panic.
    async fn begin_test_transaction(&mut self) -> QueryResult<()> {
        if self.levels.count() > 0 {
            return Err(QueryError::AlreadyInTransaction);
        }
        PoolTransactions::begin_transaction(self).await?;
        self.levels.status.set_test_transaction_flag();
        Ok(())
    }

    fn transaction_state(&mut self) -> &mut TransactionManagerStatus {
        &mut self.levels.status
    }

    fn instrumentation(&mut self) -> &mut dyn Instrumentation {
        // Made late, since most handles live for one query.
        if self.instrumentation.is_none() {
            self.instrumentation = get_default_instrumentation().map(Observer::new);
        }
        &mut self.instrumentation
    }

    /// It is told when each of this handle's queries starts and finishes, without the parameters,
    /// and when each of its transactions begins and ends.
    fn set_instrumentation(&mut self, instrumentation: impl Instrumentation) {
        self.instrumentation = Some(Observer::new(instrumentation));
        self.has_own_instrumentation = true;
    }

    /// It applies to this handle's queries.
    fn set_prepared_statement_cache_size(&mut self, size: CacheSize) {
        self.may_cache = size != CacheSize::Disabled;
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handle").field("pool", &self.pool).finish_non_exhaustive()
    }
}
