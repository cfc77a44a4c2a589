//! Putting a turn's declared session on its connection.

use super::{Needs, Sent, Turn};
use crate::base::{Error, Session, shielded};
use crate::contract::Driver;
use std::sync::LazyLock;

static NOTHING_DECLARED: LazyLock<Session> = LazyLock::new(Session::new);

impl Needs {
    fn session(&self) -> &Session {
        self.session.as_ref().unwrap_or_else(|| &NOTHING_DECLARED)
    }
}

fn asks_for_read_only((name, value): (&str, &str)) -> bool {
    let is_off = ["off", "false", "no", "0"].iter().any(|off| value.eq_ignore_ascii_case(off));
    name.ends_with("read_only") && !name.contains('.') && !is_off
}

impl<D: Driver> Turn<D> {
    /// Whether the turn has its session, or will have, without a call.
    pub(super) fn declare_by_deferring(&mut self, needs: &Needs) -> bool {
        let (Some(next), Some(link)) = (needs.next, &mut self.link) else { return true };
        if !link.has_declared && needs.session.as_ref().is_none_or(Session::is_empty) {
            return true;
        }
        let pool = &self.lease.pool;
        let session = needs.session();
        // The server's refusal of a write is then no sign of a failover.
        let was_read_only = self.frame.is_some() && link.session.is_declared_read_only();
        let is_read_only = was_read_only || session.settings().any(asks_for_read_only);
        link.session.set_declared_read_only(is_read_only);
        let Some(calls) = pool.history.calls() else { return false };
        let defer = || (calls.defer)(&pool.driver, &mut link.connection, session, next);
        let is_deferred = shielded(defer) == Some(true);
        link.has_declared |= is_deferred;
        is_deferred
    }

    pub(super) async fn declare(&mut self, needs: &Needs) -> Result<(), Error> {
        let Some(next) = needs.next.filter(|_| !self.declare_by_deferring(needs)) else {
            return Ok(());
        };
        let pool = self.lease.pool.clone();
        let Some(calls) = pool.history.calls() else {
            return Err(Error::misuse(format!("{} is in a session of another pool", self.site)));
        };
        let link = self.link()?;
        link.has_declared = true;
        link.session.record_step();
        // After a panic in it, nobody knows which settings the server has.
        self.call.must_finish = true;
        let (connection, supervisor) = self.start()?;
        let apply = (calls.apply)(&pool.driver, connection, needs.session(), next);
        let end = supervisor.run(apply, false).await;
        self.conclude(Sent::Uncommitted, end).await
    }
}
