//! Putting a turn's declared session on its connection.

use super::{Needs, Sent, Turn};
use crate::driver::optional;
use crate::shield::shielded;
use crate::{Driver, Error, Session};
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
        let (driver, session) = (&self.lease.pool.driver, needs.session());
        // The server's refusal of a write is then no sign of a failover.
        link.session.is_declared_read_only &= self.frame.is_some();
        link.session.is_declared_read_only |= session.settings().any(asks_for_read_only);
        let defer = || driver.defer_session(&mut link.connection, session, next);
        let is_deferred = shielded(defer) == Some(true);
        link.has_declared |= is_deferred;
        is_deferred
    }

    pub(super) async fn declare(&mut self, needs: &Needs) -> Result<(), Error> {
        let Some(next) = needs.next.filter(|_| !self.declare_by_deferring(needs)) else {
            return Ok(());
        };
        let (pool, link) = (self.lease.pool.clone(), self.link()?);
        let had_declared = std::mem::replace(&mut link.has_declared, true);
        link.session.used = true;
        // After a panic in it, nobody knows which settings the server has.
        self.call.must_finish = true;
        let (connection, supervisor) = self.start()?;
        let apply = optional::is_real(pool.driver.apply_session(connection, needs.session(), next));
        let end = supervisor.run(apply, false).await;
        if self.conclude(Sent::Uncommitted, end).await? {
            return Ok(());
        }
        self.link()?.has_declared = had_declared;
        let (site, session, driver) = (self.site, needs.session(), std::any::type_name::<D>());
        let error = Error::misuse(format!(
            "{site} was not run: it is in {session:?}, and the driver {driver} cannot apply a declared session"
        ));
        self.frame.iter().for_each(|frame| frame.fail(&error));
        Err(error)
    }
}
