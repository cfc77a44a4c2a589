//! Showing a statement or a guard to its connection's marks, before it runs.

use super::{Ask, Conn, StateUse};
use crate::base::{Error, shielded};
use crate::contract::{Driver, Effect};
use crate::server::{Act, Link};
use std::sync::Arc;

impl<D: Driver> Ask<D> {
    /// Whether the connection has any marks, or this call could leave or read one.
    #[inline]
    pub(super) fn concerns_siblings(&self, link: &Link<D>) -> bool {
        let facts = &self.facts;
        link.session.has_marks()
            | facts.change.is_any()
            | facts.leftovers.is_any()
            | (facts.effect == Effect::Unknown)
            | (facts.state == StateUse::Reads)
    }

    /// Fails if the call would meet what a sibling has left, and otherwise notes what it leaves itself.
    /// `first_turn` names it, and is zero until it has had one.
    pub(super) fn meet_siblings(
        &self,
        conn: &Conn<D>,
        link: &mut Link<D>,
        first_turn: &mut u64,
    ) -> Result<(), Error> {
        let (lease, facts) = (conn.lease(), self.facts);
        let changes = shielded(|| lease.pool.driver.state_changes(&link.connection)).flatten();
        let is_raw = facts.effect == Effect::Unknown;
        if is_raw && changes.is_none() && !link.session.has_marks() && !facts.change.is_any() {
            return Ok(());
        } else if *first_turn == 0 {
            *first_turn = lease.turn();
        }
        let act = Act {
            user: conn.user.map(|user| lease.with_siblings_so_far(user)),
            site: self.site,
            turn: *first_turn,
            waited_from: self.waited_from,
            transaction: self.frame.as_ref().and_then(|it| Some(it.outward().last()?.level)),
        };
        let marks = link.marks();
        if let Some(changes) = changes {
            marks.count_changes(changes, is_raw.then_some(act));
        }
        marks.check(&act, facts.change, facts.leftovers).inspect_err(|error| {
            if let Some(frame) = &self.frame {
                frame.fail(error);
            }
        })?;
        if facts.state == StateUse::Reads && self.frame.is_none() {
            lease.check_nothing_elsewhere(self.hold(conn, None), marks.made_in(facts.leftovers))?;
        }
        marks.note_change(
            act,
            conn.life.get().map(Arc::downgrade).unwrap_or_default(),
            facts.change,
        );
        marks.note_leftovers(act, facts.leftovers);
        Ok(())
    }
}
