//! Applying a declared session, in one round trip.

use super::SqlxConnection;
use super::error::{SqlxError, is_refusal};
use crate::Session;
use crate::driver::{Effect, Fault};
use crate::drivers::declared;
use crate::drivers::orm::Verdict;
use crate::drivers::postgres_rules::{literal, settings};
use crate::drivers::sql::Reading;
use futures::TryStreamExt;
use sqlx_core::Error;
use sqlx_core::executor::Executor;
use sqlx_core::query::query;
use sqlx_core::row::Row;
use sqlx_core::sql_str::{AssertSqlSafe, SqlSafeStr};
use sqlx_core::transaction::TransactionManager;
use sqlx_postgres::PgTransactionManager as Manager;

/// Has a row for each change, with the value that it replaced. The values are bound, since sqlx
/// logs the text.
const SET: &str = "\
    SELECT pg_catalog.current_setting(name, true), pg_catalog.set_config(name, value, $3) IS NULL \
    FROM ROWS FROM (pg_catalog.unnest($1), pg_catalog.unnest($2)) AS changes (name, value)";
const IN_FAILED_TRANSACTION: &str = "25P02";
const NEEDS_TRANSACTION: &str = "behind a transaction pooler, a declared session covers lock() and run() only inside transaction()";

fn refuse(why: impl Into<String>) -> SqlxError {
    let mut error = SqlxError::from(Error::InvalidArgument(why.into()));
    error.0.verdict = Verdict::Known(Fault::Other);
    error
}

impl SqlxConnection {
    /// Takes the session of the next use, and says whether it must be sent before that.
    pub(super) fn declare(&mut self, session: &Session, next: Effect) -> Result<bool, SqlxError> {
        if let Some(why) = settings::refusal(session, self.is_behind_pooler) {
            return Err(refuse(why));
        }
        // Only the driver's own statements show a rollback.
        if std::mem::take(&mut self.may_have_rolled_back) {
            self.declared.note_rollback();
        }
        self.declared.declare(session, settings::gives_meaning);
        if self.is_behind_pooler && self.depth() == 0 {
            // A lone statement brings its own transaction.
            let is_raw = next == Effect::Unknown && self.declared.has_settings();
            return if is_raw { Err(refuse(NEEDS_TRANSACTION)) } else { Ok(false) };
        }
        // Only a BEGIN finds it parked, and that goes in one query with the reset.
        let may_wait = self.raw.connection.is_none()
            && !session.settings().any(|(name, _)| settings::shapes_transactions(name));
        Ok(self.declared.is_due() && !may_wait)
    }

    /// Takes note of the use that has been given its session.
    pub(super) fn expect(&mut self, next: Effect) {
        self.declared.expect(next);
        self.may_have_rolled_back = !matches!(next, Effect::Plain | Effect::Session);
    }

    pub(super) async fn send_session(&mut self, next: Effect) -> Result<(), SqlxError> {
        self.catch_up(false).await?;
        self.empty_outdated_caches().await?;
        match self.send_changes().await {
            // Only a rollback can run in a raw transaction that has failed, and it must be let through.
            Err(error)
                if error.0.sqlstate() == Some(IN_FAILED_TRANSACTION)
                    && (next != Effect::Unknown || !self.declared.has_changed()) =>
            {
                Ok(())
            }
            result => result,
        }
    }

    async fn send_changes(&mut self) -> Result<(), SqlxError> {
        let (names, values): (Vec<_>, Vec<_>) = self.declared.changes().into_iter().unzip();
        // The server would refuse the whole array, and not say for which of them.
        let has_nul = |text: &str| text.contains('\0');
        let mut changes = names.iter().zip(&values);
        if let Some((name, _)) =
            changes.find(|(name, value)| has_nul(name) || value.as_deref().is_some_and(has_nul))
        {
            return Err(refuse(declared::explain(name, None, "it has a NUL character")));
        }
        let is_tentative = self.depth() > 0 || self.may_have_raw_transaction;
        let set = query(SET).bind(&names).bind(&values).bind(self.is_behind_pooler);
        let (mut rows, mut changes) = (self.raw.fetch(set), names.iter().zip(&values));
        let error = loop {
            match rows.try_next().await {
                Ok(Some(row)) => {
                    let earlier = row.try_get(0)?;
                    changes.next().inspect(|(name, _)| self.declared.note_earlier(name, earlier));
                }
                Ok(None) => {
                    self.declared.note_applied(is_tentative);
                    return Ok(());
                }
                Err(error) => break error,
            }
        };
        let error = SqlxError::from(error);
        let cause = error.0.server.clone().filter(|_| error.0.fault(false) == Fault::Other);
        let Some((cause, (name, value))) = cause.zip(changes.next()) else { return Err(error) };
        let mut error = refuse(declared::explain(name, value.as_deref(), &cause.message));
        error.0.server = Some(cause);
        Err(error)
    }

    /// Whether a statement needs a transaction of its own, to have its session behind a pooler.
    /// Fails for a text that could go on without its session.
    pub(super) fn is_lone(&self, reading: Reading) -> Result<bool, SqlxError> {
        let is_raw = self.may_have_raw_transaction && self.declared.is_in_doubt();
        let is_lone = self.is_behind_pooler && self.depth() == 0 && self.declared.has_settings();
        if (is_lone && reading.effect == Effect::TransactionControl)
            || (is_raw && settings::may_outlast_transaction(reading, true))
        {
            return Err(refuse(settings::OUTLASTS_SESSION));
        }
        Ok(is_lone)
    }

    pub(super) async fn begin_lone(&mut self) -> Result<(), SqlxError> {
        let set = |(name, value): declared::Change| {
            let (name, value) = (literal(&name), literal(&value.unwrap_or_default()));
            format!("pg_catalog.set_config({name}, {value}, true)")
        };
        let sets = Vec::from_iter(self.declared.changes().into_iter().map(set)).join(", ");
        // sqlx does not log the text of a BEGIN.
        let begin = AssertSqlSafe(format!("BEGIN; SELECT {sets}")).into_sql_str();
        match Manager::begin(&mut self.raw, Some(begin)).await {
            Err(error) if is_refusal(&error) => {}
            begun => return Ok(begun?),
        }
        // One at a time, they show which of them is to blame.
        self.raw.execute("ROLLBACK").await?;
        Manager::begin(&mut self.raw, None).await?;
        match self.send_changes().await {
            Ok(()) => Ok(()),
            failed => self.end_lone(failed).await,
        }
    }

    pub(super) async fn end_lone<T>(
        &mut self,
        result: Result<T, SqlxError>,
    ) -> Result<T, SqlxError> {
        let ended = match &result {
            // As in autocommit, a row that the client cannot use undoes nothing.
            Err(error) if error.0.fault(false) != Fault::Harmless => self.unwind().await,
            _ => self.commit().await,
        };
        self.declared.note_idle(true);
        match result {
            Err(error) if error.0.fault(false) != Fault::Harmless => Err(error),
            result => ended.map_err(|error| self.explain(error)).and(result),
        }
    }
}
