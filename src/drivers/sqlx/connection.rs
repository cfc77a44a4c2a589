//! One connection: its transactions and its reset.

use super::Sqlx;
use super::backend::Backend;
use super::error::{SqlxError, is_refusal};
use crate::driver::{Step, Usage};
use crate::drivers::orm::{Excused, Failure, Verdict};
use crate::drivers::postgres_rules::{
    COMMITTED_UNSEEN, END_ANY_TRANSACTION, FIND_PREPARED, LOGIN_SETTINGS, Seen, reset_sql,
};
use sqlx_core::Error;
use sqlx_core::connection::Connection;
use sqlx_core::executor::Executor;
use sqlx_core::query_scalar::query_scalar;
use sqlx_core::row::Row;
use sqlx_core::sql_str::{AssertSqlSafe, SqlSafeStr, SqlStr};
use sqlx_core::transaction::TransactionManager;
use sqlx_postgres::{PgConnection, PgRow, PgTransactionManager as Manager};
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

const NO_ACTIVE_TRANSACTION: &str = "25P01";

/// One connection. It dereferences to sqlx's [`PgConnection`].
pub struct SqlxConnection {
    pub(super) raw: PgConnection,
    pub(super) rows: RowsRead,
    pub(super) backend: Option<Backend>,
    pub(super) is_behind_pooler: bool,
    pub(super) seen: Seen,
    pub(super) excused: Excused,
    reset_sql: SqlStr,
}

/// The rows that the driver's own methods have read.
#[derive(Default)]
pub(super) struct RowsRead {
    /// The current statement has had one, which its caller may have seen.
    pub(super) any: bool,
    pub(super) largest: usize,
}

impl RowsRead {
    pub(super) fn note(&mut self, row: &PgRow) {
        let size = |index| Some(row.try_get_raw(index).ok()?.as_bytes().ok()?.len());
        self.any = true;
        self.largest = self.largest.max((0..row.len()).filter_map(size).sum());
    }
}

impl SqlxConnection {
    pub(super) async fn open(mut raw: PgConnection, driver: &Sqlx) -> Result<Self, Error> {
        let backend = if driver.transaction_pooling { None } else { Backend::of(&mut raw).await? };
        let settings = match raw.fetch_all(LOGIN_SETTINGS).await {
            // A server that only speaks the protocol may lack the catalog.
            Err(error) if is_refusal(&error) => Vec::new(),
            settings => settings?,
        };
        let reset_sql = reset_sql(settings.iter().filter_map(|row| row.try_get(0).ok()));
        let reset_sql = AssertSqlSafe(Arc::<str>::from(reset_sql)).into_sql_str();
        let (rows, seen, excused) = Default::default();
        let is_behind_pooler = driver.transaction_pooling;
        Ok(Self { raw, rows, backend, is_behind_pooler, seen, excused, reset_sql })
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

    pub(super) async fn empty_outdated_caches(&mut self) -> Result<(), Error> {
        if self.seen.take_outdated() { self.raw.clear_cached_statements().await } else { Ok(()) }
    }

    pub(super) async fn step(&mut self, step: Step) -> Result<(), SqlxError> {
        if matches!(step, Step::Begin { .. }) {
            self.empty_outdated_caches().await?;
        }
        self.seen.note_step(step);
        match self.send_step(step).await.map_err(|error| self.explain(error)) {
            // sqlx does not show how it ended.
            Err(error)
                if step == Step::Verify && error.0.sqlstate() == Some(NO_ACTIVE_TRANSACTION) =>
            {
                Err(SqlxError(Failure::in_doubt(COMMITTED_UNSEEN)))
            }
            result => result,
        }
    }

    /// Goes through sqlx's own count, so that its `begin()` on this connection makes a savepoint
    /// and cannot commit the pool's transaction.
    async fn send_step(&mut self, step: Step) -> Result<(), Error> {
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
        self.raw.execute(self.reset_sql.clone()).await?;
        if !usage.is_plain() {
            let leftovers: Vec<String> =
                query_scalar(FIND_PREPARED).fetch_all(&mut self.raw).await?;
            for deallocate in leftovers {
                self.raw.execute(AssertSqlSafe(deallocate)).await?;
            }
        }
        self.seen.note_reset();
        self.empty_outdated_caches().await
    }

    /// It does not judge whether a cache is to blame.
    pub(super) fn explain(&self, error: Error) -> SqlxError {
        let mut error = SqlxError::from(error);
        if error.0.server.is_some() {
            error.0.verdict = Verdict::Server { asked_read_only: self.seen.asked_read_only };
        }
        error
    }

    pub(super) fn depth(&self) -> usize {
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
