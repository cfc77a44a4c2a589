//! One connection: its transactions and its reset.

use super::Sqlx;
use super::backend::Backend;
use super::error::{SqlxError, is_refusal};
use crate::driver::{Step, Usage};
use crate::drivers::orm::Seen;
use crate::drivers::postgres_rules::{END_ANY_TRANSACTION, FIND_PREPARED, RESET};
use sqlx_core::Error;
use sqlx_core::connection::Connection;
use sqlx_core::executor::Executor;
use sqlx_core::query_scalar::query_scalar;
use sqlx_core::row::Row;
use sqlx_core::sql_str::{AssertSqlSafe, SqlSafeStr};
use sqlx_core::transaction::TransactionManager;
use sqlx_postgres::{PgConnection, PgTransactionManager as Manager};
use std::ops::{Deref, DerefMut};
use std::{fmt, mem};

/// One connection. It dereferences to sqlx's [`PgConnection`].
pub struct SqlxConnection {
    raw: PgConnection,
    pub(super) backend: Option<Backend>,
    pub(super) seen: Seen,
}

impl SqlxConnection {
    pub(super) async fn open(mut raw: PgConnection, driver: &Sqlx) -> Result<Self, Error> {
        let backend = if driver.transaction_pooling { None } else { Backend::of(&mut raw).await? };
        Ok(Self { raw, backend, seen: Seen::default() })
    }

    /// sqlx's own connection, as after [`detach`](crate::Conn::detach).
    pub fn into_inner(self) -> PgConnection {
        self.raw
    }

    pub(super) async fn is_writable(&mut self) -> Result<bool, Error> {
        let row = self.raw.fetch_one("SHOW transaction_read_only").await?;
        Ok(row.try_get::<&str, _>(0)? == "off")
    }

    /// Pings. sqlx gives a dropped statement's error to the next call, so those are skipped.
    pub(super) async fn settle(&mut self) -> Result<(), Error> {
        loop {
            match self.raw.ping().await {
                Err(error) if is_refusal(&error) => {}
                result => return result,
            }
        }
    }

    /// Goes through sqlx's own count, so that its `begin()` on this connection makes a savepoint
    /// and cannot commit the pool's transaction.
    pub(super) async fn step(&mut self, step: Step) -> Result<(), Error> {
        let sql = AssertSqlSafe(step.sql()).into_sql_str();
        match step {
            Step::Begin { .. } => Manager::begin(&mut self.raw, Some(sql)).await,
            Step::Commit if self.depth() == 1 => {
                let result = Manager::commit(&mut self.raw).await;
                // sqlx still counts a transaction whose COMMIT has failed.
                Manager::start_rollback(&mut self.raw);
                result
            }
            Step::Commit => Err(Error::Protocol(
                "a transaction that sqlx began inside the pool's was leaked".to_owned(),
            )),
            Step::Rollback if self.depth() > 0 => self.unwind().await,
            _ => self.raw.execute(sql).await.map(drop),
        }
    }

    pub(super) async fn end_any_transaction(&mut self) -> Result<(), Error> {
        self.settle().await?;
        self.unwind().await?;
        let [begin, rollback] = END_ANY_TRANSACTION;
        drop(self.raw.execute(begin).await);
        self.raw.execute(rollback).await.map(drop)
    }

    pub(super) async fn reset(&mut self, usage: Usage) -> Result<(), Error> {
        self.raw.execute(RESET).await?;
        if !usage.is_plain() {
            let leftovers: Vec<String> =
                query_scalar(FIND_PREPARED).fetch_all(&mut self.raw).await?;
            for deallocate in leftovers {
                self.raw.execute(AssertSqlSafe(deallocate)).await?;
            }
        }
        if mem::take(&mut self.seen).changed_names {
            self.raw.clear_cached_statements().await?;
        }
        Ok(())
    }

    pub(super) fn explain(&self, error: Error) -> SqlxError {
        SqlxError(self.seen.explain(SqlxError::from(error).0))
    }

    fn depth(&self) -> usize {
        Manager::get_transaction_depth(&self.raw)
    }

    async fn unwind(&mut self) -> Result<(), Error> {
        while self.depth() > 0 {
            Manager::rollback(&mut self.raw).await?;
        }
        Ok(())
    }
}

impl Deref for SqlxConnection {
    type Target = PgConnection;

    fn deref(&self) -> &PgConnection {
        &self.raw
    }
}

impl DerefMut for SqlxConnection {
    fn deref_mut(&mut self) -> &mut PgConnection {
        &mut self.raw
    }
}

impl fmt::Debug for SqlxConnection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SqlxConnection").finish_non_exhaustive()
    }
}
