//! SeaORM 2 on PostgreSQL, over the [`sqlx`](crate::sqlx) driver.
//!
//! A `Pool<Sqlx>` and a `Conn<Sqlx>` are SeaORM connections, so `Cake::find().all(&pool)` runs on
//! the scope's connection and joins the ambient transaction. [`DbErr`] converts from the pool's
//! error, so a transaction's body can return it.
//!
//! A pool, a `Conn` and a `scopepool::Transaction` have `ConnectionTrait` and `StreamTrait`. A pool and a transaction also
//! have `TransactionTrait`. Each transaction is a savepoint inside another, and rolls back when it is dropped. On a pool, `db.transaction(..)` is always the
//! pool's own method, so SeaORM's needs its trait's name. Generic code that takes `impl TransactionTrait` needs no change.
//!
//! `AccessMode` and `IsolationLevel` become the transaction's options, so `ReadWrite` overrules
//! `default_transaction_read_only`. As everywhere in this pool, a statement that fails dooms its transaction or savepoint, and `commit` then says so.
//!
//! `sql_err()` works as before. An error for which no connection could be had is a `DbErr::Conn`, never `ConnectionAcquire`.
//! There is no MySQL or SQLite, and no metric callback: use the pool's spans.

pub use ::sea_orm;

use crate::driver::BoxFuture;
use crate::sqlx::Sqlx;
use crate::{Conn, Error, ErrorKind, Isolation, Pool, Transaction};
use ::sea_orm::{
    AccessMode, ConnectionTrait, DbBackend, DbErr, ExecResult, IsolationLevel, QueryResult,
    RuntimeErr, Statement, StreamTrait, TransactionError, TransactionOptions, TransactionSession,
    TransactionTrait, Values,
};
use async_trait::async_trait;
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt, TryFutureExt, TryStreamExt};
use sea_query_sqlx::SqlxValues;
use sqlx_core::executor::Executor;
use sqlx_core::query::{Query, query_with};
use sqlx_core::sql_str::AssertSqlSafe;
use sqlx_postgres::Postgres;
use std::fmt::{Debug, Display};

/// The error is one of sqlx's inside: the server's own, so that `sql_err` works, or else the one in
/// which [`pool_error`] finds the pool's.
impl From<Error> for DbErr {
    fn from(error: Error) -> Self {
        wrap(DbErr::Exec, error.into())
    }
}

/// The pool's own error inside one of SeaORM's, such as a checkout timeout or "outcome unknown".
pub fn pool_error(error: &DbErr) -> Option<&Error> {
    match error {
        DbErr::Conn(cause) | DbErr::Exec(cause) | DbErr::Query(cause) => match cause {
            RuntimeErr::SqlxError(error) => crate::sqlx::pool_error(error),
            _ => None,
        },
        _ => None,
    }
}

fn wrap(variant: fn(RuntimeErr) -> DbErr, error: sqlx_core::Error) -> DbErr {
    let is_unavailable = crate::sqlx::pool_error(&error)
        .is_some_and(|error| error.is_unavailable() || error.kind() == ErrorKind::Rejected);
    let cause = RuntimeErr::SqlxError(error.into());
    if is_unavailable { DbErr::Conn(cause) } else { variant(cause) }
}

fn query(Statement { sql, values, .. }: Statement) -> Query<'static, Postgres, SqlxValues> {
    query_with(AssertSqlSafe(sql), SqlxValues(values.unwrap_or(Values(Vec::new()))))
}

macro_rules! connection {
    ($(#[$doc:meta])* $owner:ty, $executor:expr) => {
        $(#[$doc])*
        ///
        /// Cancelling one stops it on the server, and fails the transaction or savepoint that it
        /// is in. Outside a transaction, it may have taken effect.
        #[async_trait]
        impl ConnectionTrait for $owner {
            fn get_database_backend(&self) -> DbBackend {
                DbBackend::Postgres
            }

            async fn execute_raw(&self, statement: Statement) -> Result<ExecResult, DbErr> {
                let result = query(statement).execute($executor(self)).await;
                result.map(Into::into).map_err(|error| wrap(DbErr::Exec, error))
            }

            async fn execute_unprepared(&self, sql: &str) -> Result<ExecResult, DbErr> {
                let result = Executor::execute($executor(self), AssertSqlSafe(sql)).await;
                result.map(Into::into).map_err(|error| wrap(DbErr::Exec, error))
            }

            async fn query_one_raw(&self, statement: Statement) -> Result<Option<QueryResult>, DbErr> {
                let row = query(statement).fetch_optional($executor(self)).await;
                Ok(row.map_err(|error| wrap(DbErr::Query, error))?.map(Into::into))
            }

            async fn query_all_raw(&self, statement: Statement) -> Result<Vec<QueryResult>, DbErr> {
                let rows = query(statement).fetch_all($executor(self)).await;
                Ok(rows.map_err(|error| wrap(DbErr::Query, error))?.into_iter().map(Into::into).collect())
            }
        }

        /// A stream that is dropped inside a transaction is read to its end, and the transaction goes on.
        impl StreamTrait for $owner {
            type Stream<'a> = BoxStream<'a, Result<QueryResult, DbErr>>;

            fn get_database_backend(&self) -> DbBackend {
                DbBackend::Postgres
            }

            fn stream_raw<'a>(&'a self, statement: Statement) -> BoxFuture<'a, Result<Self::Stream<'a>, DbErr>> {
                let rows = query(statement).fetch($executor(self));
                let rows = rows.map_ok(Into::into).map_err(|error| wrap(DbErr::Query, error));
                Box::pin(std::future::ready(Ok(rows.boxed())))
            }
        }
    };
}

connection! {
    /// Statements on the current scope's connection, or outside a scope on a checkout for each.
    Pool<Sqlx>, std::convert::identity
}

connection! {
    /// Statements on this connection.
    Conn<Sqlx>, std::convert::identity
}

connection! {
    /// Statements in this transaction.
    Transaction<Sqlx>, Transaction::conn
}

type Begun<'a> = BoxFuture<'a, Result<Transaction<Sqlx>, DbErr>>;

#[track_caller]
fn begin(pool: &Pool<Sqlx>, options: TransactionOptions) -> Begun<'static> {
    let mut builder = pool.transaction_with();
    if let Some(level) = options.isolation_level {
        builder = builder.isolation(match level {
            // PostgreSQL takes the one for the other.
            IsolationLevel::ReadUncommitted | IsolationLevel::ReadCommitted => {
                Isolation::ReadCommitted
            }
            IsolationLevel::RepeatableRead => Isolation::RepeatableRead,
            IsolationLevel::Serializable => Isolation::Serializable,
        });
    }
    builder = match options.access_mode {
        Some(AccessMode::ReadOnly) => builder.read_only(),
        Some(AccessMode::ReadWrite) => builder.read_write(),
        None => builder,
    };
    Box::pin(builder.begin().err_into())
}

#[track_caller]
fn begin_inside(outer: &Transaction<Sqlx>, options: TransactionOptions) -> Begun<'_> {
    Box::pin(outer.run(begin(outer.pool(), options)))
}

async fn transact<T, E>(
    begun: Begun<'_>,
    body: impl for<'c> FnOnce(&'c Transaction<Sqlx>) -> BoxFuture<'c, Result<T, E>>,
) -> Result<T, TransactionError<E>> {
    let transaction = begun.await.map_err(TransactionError::Connection)?;
    let result = transaction.run(async { body(&transaction).await }).await;
    let ended =
        if result.is_ok() { transaction.commit().await } else { transaction.rollback().await };
    ended.map_err(|error| TransactionError::Connection(error.into()))?;
    result.map_err(TransactionError::Transaction)
}

// Written without `async_trait`, which would hide the caller's line.
macro_rules! transactions {
    ($(#[$doc:meta])* $owner:ty, $begin:path) => {
        $(#[$doc])*
        ///
        /// None runs again after a conflict. `transaction` is ambient for its closure. Cancelling it
        /// rolls back, unless COMMIT has been sent.
        impl TransactionTrait for $owner {
            type Transaction = Transaction<Sqlx>;

            #[track_caller]
            fn begin<'a: 'f, 'f>(&'a self) -> Begun<'f> {
                $begin(self, TransactionOptions::default())
            }

            #[track_caller]
            fn begin_with_config<'a: 'f, 'f>(&'a self, isolation_level: Option<IsolationLevel>, access_mode: Option<AccessMode>) -> Begun<'f> {
                $begin(self, TransactionOptions { isolation_level, access_mode, ..Default::default() })
            }

            #[track_caller]
            fn begin_with_options<'a: 'f, 'f>(&'a self, options: TransactionOptions) -> Begun<'f> {
                $begin(self, options)
            }

            #[track_caller]
            fn transaction<'a: 'f, 'f, F, T, E>(&'a self, body: F) -> BoxFuture<'f, Result<T, TransactionError<E>>>
            where
                F: for<'c> FnOnce(&'c Transaction<Sqlx>) -> BoxFuture<'c, Result<T, E>> + Send + 'f,
                T: Send + 'f,
                E: Display + Debug + Send + 'f,
            {
                self.transaction_with_config(body, None, None)
            }

            #[track_caller]
            fn transaction_with_config<'a: 'f, 'f, F, T, E>(&'a self, body: F, isolation_level: Option<IsolationLevel>, access_mode: Option<AccessMode>) -> BoxFuture<'f, Result<T, TransactionError<E>>>
            where
                F: for<'c> FnOnce(&'c Transaction<Sqlx>) -> BoxFuture<'c, Result<T, E>> + Send + 'f,
                T: Send + 'f,
                E: Display + Debug + Send + 'f,
            {
                transact(self.begin_with_config(isolation_level, access_mode), body).boxed()
            }
        }
    };
}

transactions! {
    /// Transactions of the pool's, and savepoints inside an ambient one.
    Pool<Sqlx>, begin
}

transactions! {
    /// Savepoints inside this transaction.
    Transaction<Sqlx>, begin_inside
}

/// Cancelling either rolls back, unless COMMIT has been sent.
#[async_trait]
impl TransactionSession for Transaction<Sqlx> {
    async fn commit(self) -> Result<(), DbErr> {
        Ok(Transaction::commit(self).await?)
    }

    async fn rollback(self) -> Result<(), DbErr> {
        Ok(Transaction::rollback(self).await?)
    }
}
