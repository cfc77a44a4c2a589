//! One connection, and its transactions.

use super::Sqlx;
use super::backend::Backend;
use super::error::{SqlxError, is_refusal};
use super::lendable::Lendable;
use super::parked::Parkable;
use crate::driver::Step;
use crate::drivers::declared::Declared;
use crate::drivers::orm::{Excused, Failure, Verdict};
use crate::drivers::postgres_rules::{
    COMMITTED_UNSEEN, LOGIN_SETTINGS, Seen, Unsent, reset_statements,
};
use sqlx_core::Error;
use sqlx_core::connection::Connection;
use sqlx_core::executor::Executor;
use sqlx_core::row::Row;
use sqlx_core::sql_str::{AssertSqlSafe, SqlSafeStr};
use sqlx_core::transaction::TransactionManager;
use sqlx_postgres::{PgConnection, PgRow, PgTransactionManager as Manager};
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

const NO_ACTIVE_TRANSACTION: &str = "25P01";

/// One connection. It dereferences to sqlx's [`PgConnection`].
pub struct SqlxConnection {
    pub(super) raw: Parkable,
    pub(super) rows: RowsRead,
    pub(super) backend: Option<Backend>,
    pub(super) is_behind_pooler: bool,
    pub(super) seen: Seen,
    pub(super) excused: Excused,
    pub(super) unsent: Unsent,
    /// Its owner has begun a transaction, so the next is likely to.
    pub(super) has_begun: bool,
    pub(super) reset_sql: Arc<str>,
    pub(super) declared: Declared,
    /// The latest use may have rolled something back.
    pub(super) may_have_rolled_back: bool,
    /// A statement has sent a BEGIN, which sqlx does not count, and none has ended it.
    pub(super) has_raw_transaction: bool,
    /// Code that the driver cannot see has had it, and may have done the same.
    pub(super) was_exposed: bool,
    /// What the names meant that sqlx's cache of types has. It has one OID for each name.
    pub(super) meaning_of_types: u64,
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
    pub(super) async fn open(mut raw: Lendable, driver: &Sqlx) -> Result<Self, Error> {
        let backend =
            if driver.transaction_pooling { None } else { Backend::of(&mut raw, driver).await? };
        let settings = match raw.fetch_all(LOGIN_SETTINGS).await {
            // A server that only speaks the protocol may lack the catalog.
            Err(error) if is_refusal(&error) => Vec::new(),
            settings => settings?,
        };
        let reset = reset_statements(settings.iter().filter_map(|row| row.try_get(0).ok()));
        let reset_sql = reset.join("; ").into();
        let (raw, (rows, seen, excused, unsent, has_begun)) =
            (Parkable::new(raw), Default::default());
        let is_behind_pooler = driver.transaction_pooling;
        Ok(Self {
            raw,
            rows,
            backend,
            is_behind_pooler,
            seen,
            excused,
            unsent,
            has_begun,
            reset_sql,
            declared: Declared::default(),
            may_have_rolled_back: false,
            has_raw_transaction: false,
            was_exposed: false,
            meaning_of_types: 0,
        })
    }

    /// sqlx's own connection, as after [`detach`](crate::Conn::detach).
    pub fn into_inner(self) -> PgConnection {
        self.raw.into()
    }

    pub(super) async fn is_writable(&mut self) -> Result<bool, Error> {
        let row = self.raw.fetch_one("SHOW transaction_read_only").await?;
        Ok(row.try_get::<&str, _>(0)? == "off")
    }

    pub(super) async fn empty_outdated_caches(&mut self) -> Result<(), Error> {
        if self.seen.take_outdated() { self.raw.clear_cached_statements().await } else { Ok(()) }
    }

    pub(super) async fn step(&mut self, step: Step) -> Result<(), SqlxError> {
        self.catch_up(step == Step::Flush).await?;
        if matches!(step, Step::Begin { .. } | Step::Flush) {
            self.empty_outdated_caches().await?;
        }
        // They have waited for the reset in vain, and must still come before the BEGIN.
        if step == Step::Flush
            && self.unsent.has_begin()
            && self.declared.is_due()
            && !self.is_behind_pooler
        {
            self.send_changes().await?;
        }
        self.seen.note_step(step);
        let result = self.send_step(step).await.map_err(|error| self.explain(error));
        if result.is_err() || matches!(step, Step::Rollback | Step::RollbackTo { .. }) {
            self.declared.note_rollback();
        }
        if matches!(step, Step::Commit | Step::Rollback) {
            self.declared.note_idle();
        }
        match result {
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
        let is_absorbed = self.unsent.absorb(step);
        match step {
            Step::Commit | Step::Rollback | Step::RollbackTo { .. } if is_absorbed => Ok(()),
            Step::Begin { .. } | Step::Flush => self.flush("").await,
            // The pool goes on after such a failure, so its rollback must reach the server.
            Step::Savepoint { .. } | Step::Release { .. } => {
                self.flush("").await.inspect_err(|_| self.unsent.0.clear())
            }
            Step::Commit if self.depth() == 1 => self.commit().await,
            Step::ResetSession => {
                self.forget_owner();
                self.raw.execute(AssertSqlSafe(self.reset_sql.clone())).await.map(drop)
            }
            Step::Commit => Err(Error::Protocol(
                "a transaction that sqlx began inside the pool's was leaked".to_owned(),
            )),
            Step::Rollback if self.depth() > 0 => self.unwind().await,
            _ => self.raw.execute(AssertSqlSafe(step.sql())).await.map(drop),
        }
    }

    pub(super) async fn commit(&mut self) -> Result<(), Error> {
        let result = Manager::commit(&mut self.raw).await;
        // sqlx still counts a transaction whose COMMIT has failed.
        Manager::start_rollback(&mut self.raw);
        result
    }

    /// Sends `first` and the deferred steps as one query. They stay if it fails, so that nothing
    /// tries to undo them.
    pub(super) async fn flush(&mut self, first: &str) -> Result<(), Error> {
        let steps: Vec<_> = self.unsent.0.iter().map(|step| step.sql()).collect();
        let sql = AssertSqlSafe(format!("{first}{}", steps.join("; "))).into_sql_str();
        if self.unsent.has_begin() {
            Manager::begin(&mut self.raw, Some(sql)).await?;
            self.has_begun = true;
        } else if !steps.is_empty() {
            self.raw.execute(sql).await?;
        }
        self.unsent.0.clear();
        Ok(())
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
        self.raw.connection.as_deref().map_or(0, Manager::get_transaction_depth)
    }

    pub(super) async fn unwind(&mut self) -> Result<(), Error> {
        while self.depth() > 0 {
            Manager::rollback(&mut self.raw).await?;
        }
        Ok(())
    }
}

/// Pings. sqlx gives a dropped statement's error to the next call, so those are skipped.
pub(super) async fn settle(connection: &mut PgConnection) -> Result<(), Error> {
    loop {
        match connection.ping().await {
            Err(error) if is_refusal(&error) => {}
            result => return result,
        }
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
        self.was_exposed = true;
        &mut self.raw
    }
}

impl fmt::Debug for SqlxConnection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SqlxConnection").finish_non_exhaustive()
    }
}
