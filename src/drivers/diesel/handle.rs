//! A stand-in for a Diesel connection, whose transactions are the pool's.

use super::Diesel;
use super::statement::Source;
use crate::driver::{Effect, Operation};
use crate::{Error, ErrorKind, Pool};
use diesel::connection::{CacheSize, Instrumentation, TransactionManagerStatus};
use diesel::result::Error as QueryError;
use diesel::{ConnectionError, ConnectionResult, QueryResult};
use diesel_async::{AsyncConnection, TransactionManager};
use std::fmt;

/// What code that was written for an `AsyncPgConnection` takes in its place. It comes from
/// [`Pool::handle`].
///
/// It holds no connection: each query runs on the current scope's, or outside a scope on a checkout
/// of its own. Diesel's `transaction` on it is one of the pool's that runs once, and a savepoint
/// inside another. Cancelling that rolls it back, unless COMMIT has been sent.
pub struct Handle {
    pool: Pool<Diesel>,
    may_cache: bool,
    instrumentation: Option<Box<dyn Instrumentation>>,
    /// Diesel asks to borrow one. The pool keeps the real count.
    status: TransactionManagerStatus,
}

impl Pool<Diesel> {
    /// Something to run Diesel's queries and transactions on. It does no I/O.
    pub fn handle(&self) -> Handle {
        let (instrumentation, status) = Default::default();
        Handle { pool: self.clone(), may_cache: true, instrumentation, status }
    }
}

impl Source for Handle {
    fn start(&self, effect: Effect) -> Operation<Diesel> {
        self.pool.operation(effect)
    }

    fn may_cache(&self) -> bool {
        self.may_cache
    }

    fn observer(&mut self) -> Option<&mut dyn Instrumentation> {
        self.instrumentation.as_deref_mut()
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

    fn transaction_state(&mut self) -> &mut TransactionManagerStatus {
        &mut self.status
    }

    fn instrumentation(&mut self) -> &mut dyn Instrumentation {
        &mut self.instrumentation
    }

    /// It is told when each of this handle's queries starts and finishes, without the parameters.
    fn set_instrumentation(&mut self, instrumentation: impl Instrumentation) {
        self.instrumentation = Some(Box::new(instrumentation));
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

/// Runs Diesel's transactions as the pool's.
#[derive(Debug)]
pub struct PoolTransactions;

/// Diesel's callers promise a conversion from its error, and the pool needs one from its own.
struct FromPool<E>(E);

impl<E: From<QueryError>> From<Error> for FromPool<E> {
    fn from(error: Error) -> Self {
        Self(QueryError::from(error).into())
    }
}

impl TransactionManager<Handle> for PoolTransactions {
    type TransactionStateData = TransactionManagerStatus;

    async fn begin_transaction(_: &mut Handle) -> QueryResult<()> {
        let advice = "a transaction on a pool's handle cannot be begun by hand. \
                      Use transaction(), or pool.sandbox() in a test";
        Err(Error::new(ErrorKind::Misuse, advice).into())
    }

    async fn rollback_transaction(_: &mut Handle) -> QueryResult<()> {
        Err(QueryError::NotInTransaction)
    }

    async fn commit_transaction(_: &mut Handle) -> QueryResult<()> {
        Err(QueryError::NotInTransaction)
    }

    fn transaction_manager_status_mut(handle: &mut Handle) -> &mut TransactionManagerStatus {
        &mut handle.status
    }

    #[expect(clippy::manual_async_fn, reason = "an async fn cannot state the trait's `'conn`")]
    fn transaction<'a, 'conn, F, R, E>(
        handle: &'conn mut Handle,
        body: F,
    ) -> impl Future<Output = Result<R, E>> + Send + 'conn
    where
        for<'r> F: AsyncFnOnce(&'r mut Handle) -> Result<R, E>
            + FnOnceSend<&'r mut Handle, Result<R, E>>
            + Send
            + 'a,
        E: From<QueryError> + Send,
        R: Send,
        'a: 'conn,
    {
        async move {
            let pool = handle.pool.clone();
            let body = async move { body.start(handle).await.map_err(FromPool) };
            pool.transaction_with().run_once(body).await.map_err(|FromPool(error)| error)
        }
    }
}

/// A closure whose future is `Send`. diesel-async has such a bound and does not export it.
pub trait FnOnceSend<A, R> {
    fn start(self, argument: A) -> impl Future<Output = R> + Send;
}

impl<A, R, F, Fut> FnOnceSend<A, R> for F
where
    F: FnOnce(A) -> Fut,
    Fut: Future<Output = R> + Send,
{
    fn start(self, argument: A) -> impl Future<Output = R> + Send {
        self(argument)
    }
}
