//! Handing a declared session to the wire, for the `postgres` and `diesel` drivers.

use super::error::{Cause, PostgresError};
use super::io::Io;
use super::wire::Status;
use crate::Session;
use crate::driver::{Effect, Step};
use crate::drivers::postgres_rules::settings;
use crate::drivers::sql::Reading;

/// A query that runs nothing. Unlike an empty one, it carries a front.
pub(in crate::drivers) const NOTHING: &str = ";";

impl Io {
    /// `false` if the session is refused, or if an earlier use may have left a request in the
    /// client's queue, which must not run in this session.
    pub(in crate::drivers) fn defer_session(&mut self, session: &Session, next: Effect) -> bool {
        let mut wire = self.wire.lock();
        if wire.declared.is_current(session) {
            wire.declared.expect(next);
            return true;
        }
        drop(wire);
        self.is_settled() && !self.must_begin_first(session) && self.declare(session, next).is_ok()
    }

    /// Whether a deferred BEGIN must be sent in the session that it has, before this one shapes it.
    /// [`NOTHING`] carries it.
    pub(in crate::drivers) fn must_begin_first(&self, session: &Session) -> bool {
        let wire = self.wire.lock();
        wire.steps.has_begin() && wire.declared.differs_in(session, settings::shapes_transactions)
    }

    /// Whether the server has skipped a COMMIT over a setting in front of it. A ROLLBACK must follow.
    pub(in crate::drivers) fn has_skipped_commit(&self, step: Step) -> bool {
        let is_left = self.wire.lock().unanswered() == 0 && self.heard.status() == Status::Failed;
        step == Step::Commit && is_left && !self.heard.is_ended()
    }

    /// Call it on a connection that has settled.
    pub(in crate::drivers) fn declare(
        &mut self,
        session: &Session,
        next: Effect,
    ) -> Result<(), PostgresError> {
        let wire = &mut *self.wire.lock();
        if let Some(why) = settings::refusal(session, wire.is_behind_pooler) {
            return Err(Cause::Session(why).into());
        }
        wire.declared.declare(session, settings::gives_meaning);
        wire.declared.expect(next);
        self.has_session = true;
        Ok(())
    }

    /// The text to cache a statement under, if not its own.
    pub(in crate::drivers) fn cache_key(&self, sql: &str) -> Option<String> {
        self.has_session.then(|| self.wire.lock().declared.cache_key(sql))?
    }

    #[cfg(feature = "diesel")]
    pub(in crate::drivers) fn meaning(&self) -> u64 {
        if self.has_session { self.wire.lock().declared.meaning() } else { 0 }
    }

    /// Refuses a text that could go on without its session.
    pub(in crate::drivers) fn check_text(&self, reading: Reading) -> Result<(), PostgresError> {
        if !self.has_session || reading.effect == Effect::Plain {
            return Ok(());
        }
        let (wire, is_idle) = (self.wire.lock(), self.heard.status() == Status::Idle);
        let is_in_doubt = !is_idle && wire.declared.is_in_doubt();
        let is_local = wire.is_behind_pooler && wire.declared.has_settings();
        if (is_local || is_in_doubt)
            && settings::may_outlast_transaction(reading, self.in_transaction || !is_idle)
        {
            return Err(Cause::Session(settings::OUTLASTS_SESSION.to_owned()).into());
        }
        Ok(())
    }
}
