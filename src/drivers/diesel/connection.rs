//! One connection: the task that does its I/O, its transactions and its reset.

use super::captured::Captured;
use super::error::DieselError;
use crate::driver::{Remote, Step, Usage};
use crate::drivers::orm::Seen;
use crate::drivers::postgres::connection::{AbortOnDrop, Outside};
use crate::drivers::postgres::dial::{Canceller, Dialled};
use crate::drivers::postgres_rules::{
    END_ANY_TRANSACTION, FEATURE_NOT_SUPPORTED, FIND_PREPARED, RESET,
};
use diesel::connection::{CacheSize, TransactionDepthChange, ValidTransactionManagerStatus};
use diesel::deserialize::{FromSql, FromSqlRow};
use diesel::pg::Pg;
use diesel::result::Error;
use diesel::sql_types::{SingleValue, Text};
use diesel::{ConnectionError, QueryResult};
use diesel_async::{
    AnsiTransactionManager, AsyncConnection, AsyncConnectionCore, AsyncPgConnection,
    SimpleAsyncConnection, TransactionManager,
};
use futures::TryStreamExt;
use futures::future::join;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::{fmt, mem};
use tokio::task::JoinHandle;

/// Diesel sets this after connecting, so the reset wipes it.
const SET_UP: &str = "SET TIME ZONE 'UTC'";

pub(super) type Row = <AsyncPgConnection as AsyncConnectionCore>::Row<'static, 'static>;

/// One connection. It dereferences to an [`AsyncPgConnection`].
pub struct DieselConnection {
    raw: AsyncPgConnection,
    io: JoinHandle<()>,
    canceller: Canceller,
    pub(super) seen: Seen,
}

impl DieselConnection {
    pub(super) async fn open(dialled: Dialled) -> QueryResult<Self> {
        let Dialled { client, connection, canceller, .. } = dialled;
        // The client sees an error as a closed connection.
        let io = tokio::spawn(async { drop(connection.await) });
        let abort = AbortOnDrop(Some(io.abort_handle()));
        let raw = AsyncPgConnection::try_from(client).await.map_err(|error| match error {
            ConnectionError::CouldntSetupConfiguration(error) => error,
            other => Error::QueryBuilderError(other.into()),
        })?;
        let mut connection = Self { raw, io, canceller, seen: Seen::default() };
        connection.deallocate_leftovers().await?;
        abort.defuse();
        Ok(connection)
    }

    pub(super) fn remote(&self) -> Arc<dyn Remote> {
        Arc::new(Outside { canceller: self.canceller.clone(), io: self.io.abort_handle() })
    }

    pub(super) fn is_closed(&self) -> bool {
        self.io.is_finished()
    }

    pub(super) async fn close(self) {
        drop(self.raw);
        // An error means that the task was aborted, which closed the socket as well.
        drop(self.io.await);
    }

    pub(super) async fn rows(&mut self, query: Captured) -> QueryResult<Vec<Row>> {
        self.raw.load(query).await?.try_collect().await
    }

    pub(super) async fn first_column<S, T>(&mut self, query: Captured) -> QueryResult<Vec<T>>
    where
        S: SingleValue,
        T: FromSql<S, Pg> + FromSqlRow<S, Pg>,
    {
        let rows = self.rows(query).await?;
        rows.iter().map(|row| T::build_from_row(row).map_err(Error::DeserializationError)).collect()
    }

    /// Diesel is told of the pool's transaction, so that its own `transaction` on this connection
    /// makes a savepoint and cannot commit the pool's.
    pub(super) async fn step(&mut self, step: Step) -> QueryResult<()> {
        let open = self.diesel_status().map(|status| status.transaction_depth().map(u32::from));
        match (step, open) {
            (Step::Rollback | Step::RollbackTo { .. }, _) | (Step::Begin { .. }, Ok(None)) => {}
            (Step::Begin { .. }, _) => return Err(Error::AlreadyInTransaction),
            (_, Ok(Some(1))) => {}
            // One of Diesel's was cancelled halfway, and half of its work must not be kept.
            _ => return Err(Error::BrokenTransactionManager),
        }
        let result = self.raw.batch_execute(&step.sql()).await;
        *self.raw.transaction_state() = AnsiTransactionManager::default();
        if !matches!(step, Step::Commit | Step::Rollback) {
            self.diesel_status()?
                .change_transaction_depth(TransactionDepthChange::IncreaseDepth)?;
        }
        result
    }

    pub(super) async fn reset(&mut self, usage: Usage) -> QueryResult<()> {
        if !usage.is_plain() {
            let [begin, rollback] = END_ANY_TRANSACTION;
            let (mut first, mut second) = (&self.raw, &self.raw);
            join(first.batch_execute(begin), second.batch_execute(rollback)).await.1?;
        }
        *self.raw.transaction_state() = AnsiTransactionManager::default();
        self.raw.batch_execute(&format!("{RESET}; {SET_UP}")).await?;
        if !usage.is_plain() {
            self.deallocate_leftovers().await?;
        }
        if mem::take(&mut self.seen).changed_names {
            // Changing its size is the only way to empty Diesel's cache.
            self.raw.set_prepared_statement_cache_size(CacheSize::Disabled);
            self.raw.set_prepared_statement_cache_size(CacheSize::Unbounded);
            self.deallocate_leftovers().await?;
        }
        Ok(())
    }

    pub(super) fn explain(&mut self, error: Error) -> DieselError {
        let error = DieselError::new(error, self.seen);
        // Diesel would keep a stale statement for good, and drops what tells one from its like.
        self.seen.changed_names |= error.sqlstate() == Some(FEATURE_NOT_SUPPORTED);
        error
    }

    /// The first call also prepares the query, as `FIND_PREPARED` asks.
    async fn deallocate_leftovers(&mut self) -> QueryResult<()> {
        let find = Captured::text(FIND_PREPARED, true);
        for deallocate in self.first_column::<Text, String>(find).await? {
            self.raw.batch_execute(&deallocate).await?;
        }
        Ok(())
    }

    fn diesel_status(&mut self) -> QueryResult<&mut ValidTransactionManagerStatus> {
        AnsiTransactionManager::transaction_manager_status_mut(&mut self.raw).transaction_state()
    }
}

impl Deref for DieselConnection {
    type Target = AsyncPgConnection;

    fn deref(&self) -> &AsyncPgConnection {
        &self.raw
    }
}

impl DerefMut for DieselConnection {
    fn deref_mut(&mut self) -> &mut AsyncPgConnection {
        &mut self.raw
    }
}

impl fmt::Debug for DieselConnection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DieselConnection").finish_non_exhaustive()
    }
}
