//! Handing a declared session to the wire.

use super::error::{Cause, PostgresError};
use super::io::Io;
use super::wire::Status;
use crate::Session;
use crate::driver::Step;
use crate::drivers::declared;
use crate::drivers::pg::rules::settings;
use crate::drivers::sql::gives_meaning;

/// A query that runs nothing. Unlike an empty one, it carries a front.
pub(super) const NOTHING: &str = ";";

impl Io {
    /// `false` if the session is refused, or if an earlier use may have left a request in the
    /// client's queue, which must not run in this session.
    pub(super) fn defer_session(&mut self, session: &Session) -> bool {
        let is_current = self.wire.lock().declared.wanted() == session;
        is_current
            || (self.is_settled()
                && !self.must_begin_first(session)
                && self.declare(session).is_ok())
    }

    /// Whether a deferred BEGIN must be sent in the session that it has, before this one shapes it.
    /// [`NOTHING`] carries it.
    pub(super) fn must_begin_first(&self, session: &Session) -> bool {
        let wire = self.wire.lock();
        wire.steps.has_begin() && wire.declared.differs_in(session, settings::shapes_transactions)
    }

    /// Whether the server has skipped a COMMIT over a setting in front of it. A ROLLBACK must follow.
    pub(super) fn has_skipped_commit(&self, step: Step) -> bool {
        let is_left = self.wire.lock().unanswered() == 0 && self.heard.status() == Status::Failed;
        step == Step::Commit && is_left && !self.heard.is_ended()
    }

    /// Call it on a connection that has settled.
    pub(super) fn declare(&mut self, session: &Session) -> Result<(), PostgresError> {
        let wire = &mut *self.wire.lock();
        // The wire makes up for that one default, on which `on_replica` counts.
        let comes_too_late = |name: &str| wire.pooler.is_some() && name != settings::READ_ONLY;
        if let Some(why) = settings::refusal(session, comes_too_late) {
            let is_poolers = why.ends_with(settings::TOO_LATE);
            return Err(
                Cause::Session(if is_poolers { wire.behind_pooler(&why) } else { why }).into()
            );
        }
        wire.declared.declare(session, gives_meaning);
        Ok(())
    }

    /// The text to cache a statement under, if not its own.
    pub(super) fn cache_key(&self, sql: &str) -> Option<String> {
        declared::cache_key(sql, self.meaning())
    }

    pub(super) fn meaning(&self) -> u64 {
        self.wire.lock().meaning()
    }
}
