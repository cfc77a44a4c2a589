//! Finding out what has become of the pool's transaction, after code that the driver could not read.
//!
//! The server's status says only whether a transaction is open, and not which. Its counts of the
//! session's commands show the rest, also for the commands inside a procedure.

use super::commands::never_commits;
use super::session::column;
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Row};
use std::collections::HashMap;

pub(super) const COUNTS: &str = "SHOW SESSION STATUS WHERE Value <> '0' \
    AND (LEFT(Variable_name, 4) = 'Com_' OR Variable_name = 'Handler_rollback')";
pub(super) const WARNINGS: &str = "SHOW WARNINGS";
pub(super) const BEGINS: &str = "Com_begin";
pub(super) const COMMITS: &str = "Com_commit";
pub(super) const ROLLBACKS: &str = "Com_rollback";
/// The warning that a rollback has left changes in tables that have no transactions.
const INCOMPLETE_ROLLBACK: u64 = 1196;

/// Names and numbers, as the server has shown them.
#[derive(Clone, Default)]
pub(super) struct Counts {
    numbers: HashMap<String, u64>,
    /// One of the rows was the warning of a rollback that could not undo everything.
    pub(super) has_kept_writes: bool,
}

pub(super) enum Fate {
    StillOpen,
    RolledBack,
    /// Some of its work may have been committed.
    Unknown,
}

impl Counts {
    /// Takes the rows of all the statements.
    pub(super) async fn read(raw: &mut Conn, sql: &str) -> mysql_async::Result<Self> {
        let (mut results, mut counts) = (raw.query_iter(sql).await?, Self::default());
        while !results.is_empty() {
            let rows = results.collect::<Row>().await?;
            for (name, number) in rows.iter().filter_map(|it| column(it, 0).zip(column(it, 1))) {
                counts.has_kept_writes |= name == "Warning" && number == INCOMPLETE_ROLLBACK;
                counts.numbers.insert(name, number);
            }
        }
        results.drop_result().await?;
        Ok(counts)
    }

    pub(super) fn get(&self, name: &str) -> u64 {
        self.numbers.get(name).copied().unwrap_or(0)
    }

    /// Counts one of the driver's own commands.
    pub(super) fn add(&mut self, name: &str) {
        *self.numbers.entry(name.to_owned()).or_default() += 1;
    }

    /// The commands that have run since the `earlier` counts, without `Com_`.
    pub(super) fn commands_since<'a>(&'a self, earlier: &'a Self) -> impl Iterator<Item = &'a str> {
        let changed = self.numbers.iter().filter(|(name, count)| earlier.get(name) != **count);
        changed.filter_map(|(name, _)| name.strip_prefix("Com_"))
    }

    /// `earlier` are the counts of a moment when the transaction was surely the pool's.
    pub(super) fn fate(&self, earlier: &Self, is_open: bool, is_autocommit: bool) -> Fate {
        let has_run = |name| self.get(name) != earlier.get(name);
        let may_have_committed = !self.commands_since(earlier).all(never_commits);
        // Without autocommit, any statement begins another.
        let may_be_another = [BEGINS, COMMITS, ROLLBACKS, "Com_xa_start"].into_iter().any(has_run)
            || (may_have_committed && !is_autocommit);
        let has_rolled_back = has_run(ROLLBACKS) || has_run("Handler_rollback");
        match is_open {
            true if !may_be_another => Fate::StillOpen,
            false if has_rolled_back && !may_have_committed => Fate::RolledBack,
            _ => Fate::Unknown,
        }
    }
}

impl FromIterator<(String, u64)> for Counts {
    fn from_iter<I: IntoIterator<Item = (String, u64)>>(numbers: I) -> Self {
        Self { numbers: numbers.into_iter().collect(), has_kept_writes: false }
    }
}
