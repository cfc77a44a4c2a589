//! A caller inside `on_replica`: staying on its server or leaving it, and having its writes refused.

use super::{Ask, Source, Work};
use crate::base::{Error, ErrorKind};
use crate::contract::{Driver, NO_WRITES, Writes};
use crate::route::Read;
use crate::scope::{ambient, context};
use crate::server::{Access, Duty, Frame, Needs, ServerPool};
use std::sync::Arc;

const NOT_FOR_REPLICAS: &str =
    "needs the primary, since it takes an advisory lock or calls a function that may leave state";

pub(super) struct Reading<D: Driver> {
    pub(super) read: Read<D>,
    /// Only a statement may. And a handle to the primary's connection means that very one.
    may_move: bool,
    /// It was started on a handle, and not on the pool.
    has_handle: bool,
}

impl<D: Driver> Reading<D> {
    pub(super) fn new(source: &Source<D>, work: Work) -> Box<Self> {
        let mut read = Read::new(source.servers(), source.route());
        match work {
            Work::Begin { needs_primary: true, .. } => read.keep_to_primary(),
            Work::Begin { attempt, .. } => read.set_attempt(attempt),
            _ => {}
        }
        let has_handle = source.conn().is_some();
        let may_move =
            work == Work::Statement && (!has_handle || source.pool().duty == Duty::Reads);
        Box::new(Self { read, may_move, has_handle })
    }

    /// Outside a transaction, a declared session has the server refuse what must not write. Inside
    /// one, and in a sandbox, the lease opens a read-only savepoint.
    pub(super) fn forbid_writes(
        &self,
        needs: &mut Needs,
        writes: Writes,
        pool: &ServerPool<D>,
        is_in_frame: bool,
    ) {
        needs.access = Access::ReadOnly;
        let calls = pool.history.calls().filter(|_| writes > Writes::No);
        let Some(read_only) = calls.and_then(|it| (it.read_only_session)(&pool.driver)) else {
            return;
        };
        needs.access = Access::Enforced;
        if !is_in_frame && pool.sandbox.is_none() && !self.read.is_standby(pool) {
            needs.session = Some(needs.session.take().unwrap_or_default().under(&read_only));
        }
    }
}

impl<D: Driver> Ask<D> {
    fn needs_primary(&self) -> bool {
        self.facts.needs_primary || self.facts.has_hidden_state
    }

    /// Whether a read must let go of the connection that it has. A write is refused here.
    #[inline]
    pub(super) fn must_change_server(
        &mut self,
        source: &Source<D>,
        has_turn: bool,
    ) -> Result<bool, Error> {
        let site = self.site;
        let needs_primary = self.needs_primary();
        let Some(Reading { read, may_move, has_handle }) = self.reading.as_deref_mut() else {
            return Ok(false);
        };
        self.frame = match source.conn() {
            Some(conn) => conn.ticket.frame(site)?,
            None => ambient::frame(source.pool().family),
        };
        if self.facts.writes == Writes::Yes {
            let error = Error::misuse(format!("the statement at {site} was not sent: {NO_WRITES}"));
            if let Some(frame) = &self.frame {
                frame.fail(&error);
            }
            return Err(error);
        }
        if needs_primary {
            read.keep_to_primary();
        }
        let Some(conn) = source.conn().filter(|_| self.frame.is_none()) else { return Ok(false) };
        if !needs_primary || conn.lease().pool.duty != Duty::Reads {
            return Ok(*may_move && !has_turn && !read.may_use(conn.lease()));
        } else if *has_handle && !context::is_scoped() {
            // Nothing would keep the primary's connection for the handle's next statement.
            return Err(Error::misuse(format!(
                "the statement at {site} {NOT_FOR_REPLICAS}, and its handle is a replica's. \
                 Take the handle outside on_replica, or inside scopepool::scope()"
            )));
        }
        Ok(true)
    }

    /// A transaction cannot change its server. As a conflict it runs again, and so comes to the primary.
    pub(super) fn check_server(
        &self,
        pool: &ServerPool<D>,
        frame: &Option<Arc<Frame>>,
    ) -> Result<(), Error> {
        let is_misplaced =
            self.reading.is_some() && self.needs_primary() && pool.duty == Duty::Reads;
        let Some(frame) = frame.as_ref().filter(|_| is_misplaced) else { return Ok(()) };
        let words = format!(
            "the statement at {} {NOT_FOR_REPLICAS}, and its transaction is on a replica",
            self.site
        );
        let error = Error::new(ErrorKind::Conflict, words);
        frame.fail_all(&error);
        Err(error)
    }

    /// Whether a read that has failed on its connection is to start over, on another server.
    pub(super) fn moves_on(&mut self, source: &Source<D>, error: &Error) -> bool {
        let (Some(reading), Some(conn), None) = (&mut self.reading, source.conn(), &self.frame)
        else {
            return false;
        };
        let lease = conn.lease();
        reading.may_move
            && !lease.condition().has_state
            && reading.read.moves_on(&lease.pool, self.site, error)
    }
}
