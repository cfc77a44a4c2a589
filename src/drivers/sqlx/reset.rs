//! Resetting a session in as few round trips as sqlx allows.

use super::SqlxConnection;
use super::connection::settle;
use super::error::{SqlxError, is_refusal};
use super::parked::lost;
use crate::driver::{Fault, Usage};
use crate::drivers::orm::Verdict;
use sqlx_core::Error;
use sqlx_core::connection::Connection;
use sqlx_core::executor::Executor;
use sqlx_core::row::Row;
use sqlx_core::sql_str::AssertSqlSafe;
use sqlx_postgres::PgRow;
use std::time::Duration;

/// Ends a transaction that has not failed. A bare ROLLBACK would write a warning to the server's log
/// whenever there is none.
const END_ANY_TRANSACTION: &str = "BEGIN; ROLLBACK";
/// Counts sqlx's prepared statements, and makes the SQL that removes the owner's.
const LIST_PREPARED: &str = "\
    SELECT pg_catalog.count(*) FILTER (WHERE NOT from_sql), \
           pg_catalog.string_agg('DEALLOCATE ' || pg_catalog.quote_ident(name), '; ') FILTER (WHERE from_sql) \
    FROM pg_catalog.pg_prepared_statements";

impl SqlxConnection {
    pub(super) fn defer_reset(&mut self, usage: Usage, timeout: Duration) -> bool {
        let is_simple = usage.is_plain() && self.depth() == 0 && !self.is_behind_pooler;
        let is_deferred = std::mem::take(&mut self.has_begun) && is_simple;
        if is_deferred {
            self.forget_owner();
            self.raw.park(self.reset_sql.clone(), timeout);
        }
        is_deferred
    }

    pub(super) fn forget_owner(&mut self) {
        self.seen.note_reset();
        (self.declared, self.has_raw_transaction, self.was_exposed) = Default::default();
    }

    /// Finishes any deferred reset. If it `may_begin`, a deferred BEGIN goes in the same query.
    pub(super) async fn catch_up(&mut self, may_begin: bool) -> Result<(), SqlxError> {
        if self.raw.is_lost() {
            return Err(lost().into());
        }
        let reset = async {
            let Some(limit) = self.raw.recall().await? else { return Ok(()) };
            let sql = self.reset_sql.clone();
            if !may_begin || !self.unsent.has_begin() {
                return limit.on(self.raw.execute(AssertSqlSafe(sql))).await;
            }
            // In a transaction of its own, or a rollback of the owner's would undo it.
            let first = format!("BEGIN; {sql}; {}COMMIT; ", self.changes_as_sql(false));
            match limit.on(self.flush(&first)).await {
                // Alone, it shows whether the error was its own.
                Err(error) if is_refusal(&error) => {
                    limit.on(self.after_any_transaction(&sql)).await
                }
                result => result.map(|()| self.note_sent_after_reset()),
            }
        };
        reset.await.map_err(|error| {
            let mut error = SqlxError::from(error);
            error.0.verdict = Verdict::Known(Fault::NotReset);
            error
        })
    }

    pub(super) async fn reset(&mut self, usage: Usage) -> Result<(), Error> {
        self.unsent.0.clear();
        (self.has_begun, self.declared, self.has_raw_transaction) = Default::default();
        match (usage.is_plain(), self.is_behind_pooler) {
            (true, true) => return Ok(()),
            (false, true) => return self.after_any_transaction("").await.map(drop),
            (true, false) => _ = self.raw.execute(AssertSqlSafe(self.reset_sql.clone())).await?,
            (false, false) => self.reset_thoroughly().await?,
        }
        self.forget_owner();
        self.empty_outdated_caches().await
    }

    async fn reset_thoroughly(&mut self) -> Result<(), Error> {
        let rows =
            self.after_any_transaction(&format!("{}; {LIST_PREPARED}", self.reset_sql)).await?;
        let listed = rows.last().ok_or(Error::RowNotFound)?;
        if listed.try_get::<i64, _>(0)? < self.raw.cached_statements_size() as i64 {
            return Err(Error::Protocol("the owner has deallocated sqlx's statements".to_owned()));
        }
        if let Some(deallocate) = listed.try_get::<Option<String>, _>(1)? {
            self.raw.execute(AssertSqlSafe(deallocate)).await?;
        }
        Ok(())
    }

    /// Ends any transaction and runs `sql`, in one round trip unless the owner has left trouble.
    async fn after_any_transaction(&mut self, sql: &str) -> Result<Vec<PgRow>, Error> {
        if self.depth() == 0 {
            match self.raw.fetch_all(AssertSqlSafe(format!("{END_ANY_TRANSACTION}; {sql}"))).await {
                // The error is a dropped statement's, or a failed transaction's.
                Err(error) if is_refusal(&error) => {}
                result => return result,
            }
        }
        settle(&mut self.raw).await?;
        self.unwind().await?;
        drop(self.raw.execute("BEGIN").await);
        self.raw.fetch_all(AssertSqlSafe(format!("ROLLBACK; {sql}"))).await
    }
}
