//! A call that finds its scope's connection held by hand, and may take a second checkout instead.

use super::{Ask, Conn, Source, StateUse, Work};
use crate::base::Error;
use crate::contract::{Driver, Writes};
use crate::scope::{Second, adopt, held};
use crate::server::{Passage, Turn, User};

impl<D: Driver> Ask<D> {
    /// Whether another connection would do, given that the scope has no state on this one.
    pub(super) fn may_pass(&self, conn: &Conn<D>) -> bool {
        let facts = &self.facts;
        let is_free_to = match self.work {
            Work::Statement if self.is_on_handle => {
                facts.state == StateUse::Independent && !facts.leaves_state()
            }
            Work::Statement => facts.state != StateUse::Reads,
            Work::OwnedLock => !self.is_on_handle,
            Work::Handle | Work::Begin { .. } => true,
            Work::Lock | Work::Detach | Work::Commit => false,
        };
        is_free_to && self.frame.is_none() && held::is_scopes(&conn.ticket.handle)
    }

    /// The turn, unprepared, if that comes first. Otherwise `source` has changed.
    pub(super) async fn turn_or_second(
        &mut self,
        source: &mut Source<D>,
    ) -> Result<Option<Turn<D>>, Error> {
        let Some(first) = source.conn() else { return Ok(None) };
        let (lease, hold, asker) = (first.lease(), self.hold(first, None), self.asker());
        let passage = lease.turn_or_second(hold, || Second::new(&lease.pool, asker)).await?;
        // A sibling may have left state on a second checkout, which is then the scope's connection.
        let is_outdated = !self.is_on_handle && !held::is_scopes(&first.ticket.handle);
        let must_adopt = self.work == Work::Statement && self.facts.leaves_state();
        match passage {
            Passage::Turn(turn) if !is_outdated => return Ok(Some(turn)),
            Passage::Past(ticket) if !is_outdated && (!must_adopt || adopt(&ticket.handle)) => {
                if self.may_replace_leftovers() {
                    lease.note_statement_elsewhere(hold);
                }
                self.waited_from = u64::MAX;
                let user = first.user.map(|user| User::first(user.site));
                *source = Source::of(Conn::new(ticket, first.route.clone(), user));
            }
            passage => {
                drop(passage);
                source.start_over();
            }
        }
        Ok(None)
    }

    /// Whether a later `lastval()` could be meant for it.
    fn may_replace_leftovers(&self) -> bool {
        match self.work {
            Work::Statement => {
                self.facts.writes >= Writes::Perhaps || self.facts.leftovers.is_any()
            }
            work => matches!(work, Work::Begin { .. }),
        }
    }
}
