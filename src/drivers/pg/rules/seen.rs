//! What a connection's statements have asked for, as far as their text shows.

use crate::driver::{Effect, Step};
use crate::drivers::sql::Reading;
use std::mem;

/// A cancel ends the wait for a synchronous standby, and the commit then reports success.
pub(crate) const UNCONFIRMED: &str = "the server has committed, but was cancelled and may not have waited for its synchronous standby";

#[derive(Clone, Copy, Default)]
pub(crate) struct Seen {
    pub(crate) asked_read_only: bool,
    /// The owner has changed what names or literals mean, as with a temporary table or a search path.
    changed_names: bool,
    /// That meaning has changed again, or changed back, since the caches were last emptied.
    is_outdated: bool,
    /// The call under way commits nothing.
    only_reads: bool,
}

impl Seen {
    /// Takes note of a statement that is about to be sent.
    pub(crate) fn note(&mut self, reading: Reading) {
        self.asked_read_only |= reading.asks_read_only;
        self.changed_names |= reading.changes_names;
        // A raw COMMIT or ROLLBACK may undo an earlier change.
        let may_undo = matches!(reading.effect, Effect::Local | Effect::TransactionControl);
        self.is_outdated |= reading.changes_names || (self.changed_names && may_undo);
        self.only_reads = reading.only_reads;
    }

    /// Takes note of a statement that has just ended, after which others may have been sent.
    pub(crate) fn note_end(&mut self, reading: Reading) {
        self.only_reads = reading.only_reads;
    }

    /// Takes note of a step that is about to be run. One that is deferred undoes nothing.
    pub(crate) fn note_step(&mut self, step: Step) {
        let may_undo = matches!(step, Step::Commit | Step::Rollback | Step::RollbackTo { .. });
        self.is_outdated |= self.changed_names && may_undo;
        self.only_reads = step != Step::Commit;
    }

    /// The call under way only prepares a statement, or opens a stream whose end is reviewed too.
    pub(crate) fn note_opening(&mut self) {
        self.only_reads = true;
    }

    #[cfg(any(feature = "diesel", feature = "sqlx"))]
    pub(crate) fn note_stale(&mut self) {
        self.is_outdated = true;
    }

    pub(crate) fn note_reset(&mut self) {
        *self = Self { is_outdated: self.is_outdated || self.changed_names, ..Self::default() };
    }

    /// Whether the caches must be emptied before the next statement.
    pub(crate) fn take_outdated(&mut self) -> bool {
        mem::take(&mut self.is_outdated)
    }

    /// Whether the call that has just ended could have committed anything.
    pub(crate) fn take_may_commit(&mut self) -> bool {
        !mem::take(&mut self.only_reads)
    }
}
