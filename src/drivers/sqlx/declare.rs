//! Applying a declared session, in one round trip.

use super::SqlxConnection;
use super::error::{SqlxError, is_refusal};
use crate::Session;
use crate::driver::{Effect, Fault};
use crate::drivers::declared::{self, Change};
use crate::drivers::orm::Verdict;
use crate::drivers::postgres_rules::{literal, settings};
use crate::drivers::sql::{Reading, gives_meaning};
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
    SELECT pg_catalog.current_setting(name, true), pg_catalog.set_config(name, value, is_local) IS NULL \
    FROM ROWS FROM (pg_catalog.unnest($1), pg_catalog.unnest($2), pg_catalog.unnest($3)) \
    AS changes (name, value, is_local)";
const IN_FAILED_TRANSACTION: &str = "25P02";
const NEEDS_TRANSACTION: &str = "behind a transaction pooler, a declared session cannot cover a raw transaction, \
    nor lock() or run() outside a transaction. Use transaction()";

fn refuse(why: impl Into<String>) -> SqlxError {
    let mut error = SqlxError::from(Error::InvalidArgument(why.into()));
    error.0.verdict = Verdict::Known(Fault::Other);
    error
}

impl SqlxConnection {
    /// Takes the session of the next use, and says whether it must be sent before that.
    pub(super) fn declare(&mut self, session: &Session, next: Effect) -> Result<bool, SqlxError> {
        if let Some(why) = settings::refusal(session, |_| self.is_behind_pooler) {
            return Err(refuse(why));
        }
        // Only the driver's own statements show a rollback.
        if std::mem::take(&mut self.may_have_rolled_back) {
            self.declared.note_rollback();
        }
        if self.depth() == 0 {
            self.declared.forget_local();
        }
        self.declared.declare(session, gives_meaning);
        if self.is_behind_pooler && self.depth() == 0 {
            // A lone statement brings its own transaction.
            let is_raw = next == Effect::Unknown && self.declared.has_settings();
            return if is_raw { Err(refuse(NEEDS_TRANSACTION)) } else { Ok(false) };
        }
        // Only a BEGIN finds it parked, and the settings then go in one query with that and the reset.
        // One that the reset itself sets would not be replacing its default.
        let is_the_logins =
            |name: &str| self.reset_sql.to_lowercase().contains(&format!("('{name}',"));
        let may_wait = self.raw.connection.is_none()
            && !session.settings().any(|(name, _)| is_the_logins(name));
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

    pub(super) async fn send_changes(&mut self) -> Result<(), SqlxError> {
        let changes = self.declared.changes(self.depth() > 0);
        // The server would refuse the whole array, and not say for which of them.
        let has_nul =
            |it: &&Change| it.value.iter().chain([&it.name]).any(|text| text.contains('\0'));
        if let Some(change) = changes.iter().find(has_nul) {
            return Err(refuse(declared::explain(&change.name, None, "it has a NUL character")));
        }
        let is_tentative = self.depth() > 0 || self.has_raw_transaction || self.was_exposed;
        let set = query(SET)
            .bind(Vec::from_iter(changes.iter().map(|change| change.name.as_str())))
            .bind(Vec::from_iter(changes.iter().map(|change| change.value.as_deref())))
            .bind(Vec::from_iter(changes.iter().map(|change| change.is_local)));
        let (mut rows, mut changes) = (self.raw.fetch(set), changes.iter());
        let error = loop {
            match rows.try_next().await {
                Ok(Some(row)) => {
                    let earlier = row.try_get(0)?;
                    changes.next().inspect(|change| self.declared.note_earlier(change, earlier));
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
        let Some((cause, change)) = cause.zip(changes.next()) else { return Err(error) };
        let mut error = refuse(settings::explain(change, &cause));
        error.0.server = Some(cause);
        Err(error)
    }

    /// The changes that are due, as SQL to go in front of a BEGIN, whose text sqlx does not log.
    pub(super) fn changes_as_sql(&self, is_local: bool) -> String {
        let set = |Change { name, value, .. }| {
            let (name, value) = (literal(&name), literal(&value.unwrap_or_default()));
            format!("SELECT pg_catalog.set_config({name}, {value}, {is_local}); ")
        };
        self.declared.changes(is_local).into_iter().map(set).collect()
    }

    /// That SQL has run just after a reset, so each setting has replaced its default.
    pub(super) fn note_sent_after_reset(&mut self) {
        self.declared.changes(false).iter().for_each(|it| self.declared.note_earlier(it, None));
        self.declared.note_applied(false);
    }

    /// Whether a statement needs a transaction of its own, to have its session behind a pooler.
    /// Fails for a text that could go on without its session.
    pub(super) fn is_lone(&self, reading: Reading) -> Result<bool, SqlxError> {
        let is_in_doubt =
            (self.depth() > 0 || self.has_raw_transaction) && self.declared.is_in_doubt();
        let is_lone = self.is_behind_pooler && self.depth() == 0 && self.declared.has_settings();
        if is_lone && (self.has_raw_transaction || reading.effect == Effect::TransactionControl) {
            return Err(refuse(NEEDS_TRANSACTION));
        } else if is_in_doubt && settings::may_outlast_transaction(reading) {
            return Err(refuse(format!("not run, because {}", settings::OUTLASTS_SESSION)));
        }
        Ok(is_lone)
    }

    pub(super) async fn begin_lone(&mut self) -> Result<(), SqlxError> {
        let begin = AssertSqlSafe(format!("BEGIN; {}", self.changes_as_sql(true))).into_sql_str();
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
        self.declared.note_idle();
        match result {
            Err(error) if error.0.fault(false) != Fault::Harmless => Err(error),
            result => ended.map_err(|error| self.explain(error)).and(result),
        }
    }
}
