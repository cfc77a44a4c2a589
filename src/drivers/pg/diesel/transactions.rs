//! Diesel's transactions on a handle, as the pool's.

use super::Handle;
use crate::{Error, ErrorKind};
use diesel::QueryResult;
use diesel::connection::{InstrumentationEvent, TransactionManagerStatus};
use diesel::result::Error as QueryError;
use diesel_async::{AsyncConnection, TransactionManager};
use scopeguard::{ScopeGuard, guard};
use std::num::NonZeroU32;
use std::panic::Location;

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

// As on Diesel's own connections, each event comes before its step, and also if that then fails.
impl Handle {
    fn announce(&mut self, event: InstrumentationEvent<'_>) {
        self.instrumentation().on_connection_event(event);
    }

    /// Returns the depth of the level that is about to open.
    fn announce_begin(&mut self) -> NonZeroU32 {
        let depth = self.levels.next_depth(self.pool.in_transaction());
        self.announce(InstrumentationEvent::begin_transaction(depth));
        depth
    }

    /// Gives up each level but the outermost `count`, which rolls it back.
    fn abandon_levels(&mut self, count: usize) {
        while let Some(depth) = self.levels.pop_above(count) {
            // A second panic would abort the process.
            if !std::thread::panicking() {
                self.announce(InstrumentationEvent::rollback_transaction(depth));
            }
        }
    }
}

impl TransactionManager<Handle> for PoolTransactions {
    type TransactionStateData = TransactionManagerStatus;

    async fn begin_transaction(handle: &mut Handle) -> QueryResult<()> {
        let depth = handle.announce_begin();
        let transaction = match handle.levels.owned() {
            Some(outer) => outer.begin().await?,
            None => handle.pool.transaction_with().begin().await?,
        };
        handle.levels.push(depth, Some(transaction))
    }

    async fn rollback_transaction(handle: &mut Handle) -> QueryResult<()> {
        let (depth, transaction) = handle.levels.pop_owned()?;
        handle.announce(InstrumentationEvent::rollback_transaction(depth));
        Ok(transaction.rollback().await?)
    }

    async fn commit_transaction(handle: &mut Handle) -> QueryResult<()> {
        let (depth, transaction) = handle.levels.pop_owned()?;
        handle.announce(InstrumentationEvent::commit_transaction(depth));
        Ok(transaction.commit().await?)
    }

    fn transaction_manager_status_mut(handle: &mut Handle) -> &mut TransactionManagerStatus {
        &mut handle.levels.status
    }

    #[track_caller]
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
        let site = Location::caller();
        // The block hides `R` and `E`, which the trait does not have outlive `'conn`.
        async move { transact(handle, body, site).await }
    }
}

pub(super) async fn transact<F, R, E>(
    handle: &mut Handle,
    body: F,
    site: &'static Location<'static>,
) -> Result<R, E>
where
    F: for<'r> FnOnceSend<&'r mut Handle, Result<R, E>>,
    E: From<QueryError>,
{
    let (pool, outer) = (handle.pool.clone(), handle.levels.owned().cloned());
    let (count, depth) = (handle.levels.count(), handle.announce_begin());
    let body = async move {
        handle.levels.push(depth, None).map_err(|error| FromPool(error.into()))?;
        // This covers an error, a cancellation and a panic.
        let mut handle = guard(handle, move |handle| handle.abandon_levels(count));
        let value = body.start(&mut **handle).await.map_err(FromPool)?;
        if handle.levels.count() != count + 1 {
            let words =
                "the closure of transaction() has left open a transaction that it began by hand";
            return Err(Error::new(ErrorKind::Misuse, words).into());
        }
        let handle = ScopeGuard::into_inner(handle);
        handle.levels.pop_above(count);
        handle.announce(InstrumentationEvent::commit_transaction(depth));
        Ok(value)
    };
    let transaction = pool.transaction_with().opened_at(site).run_once(body);
    let result = match outer {
        Some(outer) => Box::pin(outer.run(transaction)).await,
        None => transaction.await,
    };
    result.map_err(|FromPool(error)| error)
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
