//! The steps of a transaction, as MySQL spells them, and what the driver knows of the open one.

use super::commands;
use super::connection::MySqlConnection;
use super::ending::{BEGINS, COMMITS, COUNTS, Counts, Fate, ROLLBACKS, WARNINGS};
use super::error::{Cause, MySqlError};
use super::session::{SetUp, status_has};
use crate::driver::Step;
use mysql_async::consts::StatusFlags;
use mysql_async::prelude::Queryable;

// In full, so that the server's `completion_type` cannot change what they mean.
const COMMIT: &str = "COMMIT AND NO CHAIN NO RELEASE";
const ROLLBACK: &str = "ROLLBACK AND NO CHAIN NO RELEASE";

/// One of the pool's transactions, from its BEGIN until it is known to have ended as the pool thinks.
#[derive(Default)]
pub(super) struct Open {
    /// Code that may commit has been sent, and the server has yet to show that it did not.
    pub(super) is_in_doubt: bool,
    /// It may have written to a table that has no transactions.
    pub(super) may_keep_writes: bool,
    /// The server refuses its writes.
    is_read_only: bool,
    /// The outermost savepoint that is read-only, which the server cannot make one, and the counts at
    /// its start.
    pub(super) read_only_savepoint: Option<(usize, Counts)>,
}

impl MySqlConnection {
    pub(super) async fn step(&mut self, step: Step, set_up: &SetUp) -> Result<(), MySqlError> {
        self.settle().await?;
        match (step, self.in_transaction()) {
            // The server would commit the open one without a word.
            (Step::Begin { .. }, Some(true)) => Err(Cause::RawTransactionOpen.into()),
            (Step::Begin { .. }, _) if self.owner.has_set_next_mode => {
                Err(Cause::ModeSetByHand.into())
            }
            (Step::Begin { isolation, read_only, read_write, .. }, _) => {
                let level = isolation.map(|it| format!("SET TRANSACTION ISOLATION LEVEL {it}; "));
                let mode = match (read_only, read_write) {
                    (true, _) => " READ ONLY",
                    (false, true) => " READ WRITE",
                    (false, false) => "",
                };
                self.begin(format!("{}START TRANSACTION{mode}", level.unwrap_or_default())).await?;
                self.open = Some(Open { is_read_only: read_only, ..Open::default() });
                Ok(())
            }
            (Step::Commit, _) => {
                let result = self.run_counted(COMMIT, COMMITS).await;
                self.open = None;
                result.map_err(MySqlError::while_committing)
            }
            (Step::Rollback, _) => self.roll_back().await,
            (Step::Savepoint { depth, read_only, .. }, _) => {
                self.open_savepoint(depth, read_only).await
            }
            (Step::Release { depth, .. }, _) => {
                if let Some(before) = self.leave_read_only(depth) {
                    let now = self.read_counts(COUNTS).await?;
                    if now.commands_since(&before).any(commands::writes) {
                        return Err(Cause::WriteInReadOnly.into());
                    }
                }
                self.run_text(&step.sql()).await
            }
            // The server has rolled back more already, which the pool learns from `in_transaction`.
            (Step::RollbackTo { .. }, Some(false)) => Ok(()),
            (Step::RollbackTo { depth, .. }, _) => {
                self.leave_read_only(depth);
                self.run_text(&step.sql()).await
            }
            (Step::ResetSession, _) => self.reset_in_transaction(set_up).await,
            (Step::Verify, Some(true)) | (Step::Flush, _) => Ok(()),
            (Step::Verify, _) => Err(Cause::TransactionEnded.into()),
        }
    }

    async fn begin(&mut self, sql: String) -> Result<(), MySqlError> {
        self.open = None;
        self.read_catalog_if_unused().await?;
        // Behind a proxy that shares sessions, the counts are another's each time.
        if self.baseline.has_counts && (self.are_counts_stale || self.killer.is_none()) {
            self.counts = self.read_counts(&format!("{sql}; {COUNTS}")).await?;
            self.are_counts_stale = false;
            return Ok(());
        }
        self.run_counted(&sql, BEGINS).await
    }

    async fn roll_back(&mut self) -> Result<(), MySqlError> {
        // The engines count it too, and a later doubt must not take it for a rollback of its own.
        self.are_counts_stale = true;
        match self.run_counted(ROLLBACK, ROLLBACKS).await {
            // Galera reports a transaction that it has aborted at the next statement, whatever that is.
            Err(_) if !self.is_unusable() && self.in_transaction() == Some(false) => {
                self.open = None
            }
            Err(error) => return Err(error),
            Ok(()) if self.get_warnings() > 0 => self.check_rollback().await?,
            Ok(()) => self.open = None,
        }
        Ok(())
    }

    /// Fails if the rollback that has just ended the transaction could not undo all of it.
    pub(super) async fn check_rollback(&mut self) -> Result<(), MySqlError> {
        let warnings = self.read_counts(WARNINGS).await?;
        self.open = None;
        if warnings.has_kept_writes { Err(Cause::NotUndone.into()) } else { Ok(()) }
    }

    async fn open_savepoint(&mut self, depth: usize, read_only: bool) -> Result<(), MySqlError> {
        let sql = format!("SAVEPOINT scopepool_{depth}");
        let takes_writes = |open: &Open| !open.is_read_only && open.read_only_savepoint.is_none();
        if !(read_only && self.open.as_ref().is_some_and(takes_writes)) {
            return self.run_text(&sql).await;
        }
        let counts = self.read_counts(&format!("{sql}; {COUNTS}")).await?;
        self.open
            .iter_mut()
            .zip([counts])
            .for_each(|(it, counts)| it.read_only_savepoint = Some((depth, counts)));
        Ok(())
    }

    /// If the read-only savepoint ends with the one at `depth`, returns the counts at its start.
    fn leave_read_only(&mut self, depth: usize) -> Option<Counts> {
        let savepoint = &mut self.open.as_mut()?.read_only_savepoint;
        savepoint.take_if(|(from, _)| *from >= depth).map(|(_, counts)| counts)
    }

    /// Makes sure that the open transaction, if there is one, is still the pool's. Fails if it may
    /// have been committed.
    pub(super) async fn settle(&mut self) -> Result<(), MySqlError> {
        self.reclaim().await?;
        if self.is_in_doubt() {
            let counts = self.read_counts(&self.questions("DO 0")).await?;
            self.judge(counts)?;
        }
        Ok(())
    }

    pub(super) fn is_in_doubt(&self) -> bool {
        self.open.as_ref().is_some_and(|open| open.is_in_doubt)
    }

    /// What settles a doubt, around another statement. The warnings come before anything clears them.
    pub(super) fn questions(&self, other: &str) -> String {
        match self.baseline.has_counts {
            true => format!("{WARNINGS}; {other}; {COUNTS}"),
            false => other.to_owned(),
        }
    }

    pub(super) fn judge(&mut self, now: Counts) -> Result<(), MySqlError> {
        let is_open = self.in_transaction() == Some(true);
        let is_autocommit = status_has(self, StatusFlags::SERVER_STATUS_AUTOCOMMIT) == Some(true);
        match now.fate(&self.counts, is_open, is_autocommit) {
            Fate::StillOpen => {
                if let Some(open) = &mut self.open {
                    open.is_in_doubt = false;
                }
            }
            Fate::RolledBack if now.has_kept_writes => return Err(Cause::NotUndone.into()),
            Fate::RolledBack => self.open = None,
            Fate::Unknown => return Err(Cause::CommittedEarly.into()),
        }
        self.counts = now;
        self.are_counts_stale = false;
        Ok(())
    }

    async fn run_counted(&mut self, sql: &str, counter: &str) -> Result<(), MySqlError> {
        self.counts.add(counter);
        let result = self.run_text(sql).await;
        self.are_counts_stale |= result.is_err();
        result
    }

    async fn run_text(&mut self, sql: &str) -> Result<(), MySqlError> {
        self.exchange(async |raw| raw.query_drop(sql).await).await
    }

    async fn read_counts(&mut self, sql: &str) -> Result<Counts, MySqlError> {
        self.owner.has_lost_diagnostics = true;
        self.exchange(async |raw| Counts::read(raw, sql).await).await
    }
}
