//! An operation inside `on_replica`: finding its server, and another if that one fails.

use super::{Operation, Source};
use crate::driver::Writes;
use crate::lease::Turn;
use crate::replica::{self, NO_WRITES, Read};
use crate::scope::{ambient, context};
use crate::{Conn, Driver, Error, ErrorKind};
use std::sync::Arc;

pub(super) struct Route<D: Driver> {
    pub(super) read: Read<D>,
    /// A handle to the primary's connection means that very one.
    may_move: bool,
    /// It was started on a handle, and not on the pool.
    has_handle: bool,
}

const NOT_FOR_REPLICAS: &str =
    "needs the primary, since it takes an advisory lock or calls a function that may leave state";

fn is_replicas<D: Driver>(conn: &Conn<D>) -> bool {
    conn.lease().pool.replica_index().is_some()
}

impl<D: Driver> Operation<D> {
    /// Says whether the steps from now on write. The default is [`Perhaps`](Writes::Perhaps).
    pub fn mark_writes(&mut self, writes: Writes) {
        self.is_prepared &= writes <= self.writes;
        self.writes = writes;
    }

    /// Says that no replica may serve the steps from now on, as for a lock that all clients must take on one server.
    pub fn mark_for_primary(&mut self) {
        self.is_prepared &= self.route.is_none();
        self.needs_primary = true;
    }

    /// Whether it may go to a replica, and so to another server if that one fails.
    pub fn may_use_replica(&self) -> bool {
        let pool = self.pool();
        let has_replicas = pool.replicas().is_some() || pool.replica_index().is_some();
        has_replicas && (self.route.is_some() || replica::is_read(pool))
    }

    /// Says whether a statement that has failed should be sent again, from its first step. That is
    /// so for a read inside [`on_replica`](crate::Pool::on_replica) that died with its server or met
    /// a conflict there. The next step then goes to another.
    ///
    /// Do not ask once the caller has had any of its rows.
    pub fn run_again(&mut self, error: &Error) -> bool {
        let (Some(route), Source::Conn(conn), None) = (&mut *self.route, &self.source, &self.frame)
        else {
            return false;
        };
        let (read, lease) = (&mut route.read, conn.lease());
        if !route.may_move || lease.standing().has_state || !read.moves_on(&lease.pool, error) {
            return false;
        }
        read.primary.events.retrying(self.site, read.failures, error);
        (self.turn, self.source) = (None, Source::Pool(read.primary.clone()));
        true
    }

    /// Decided at its first step.
    pub(super) fn is_read(&mut self) -> bool {
        if self.route.is_none() && replica::is_read(self.pool()) {
            let (read, may_move) = match &self.source {
                Source::Pool(pool) => (Read::new(pool), true),
                Source::Conn(conn) => {
                    (Read::on(conn.lease()), self.pool().replica_index().is_some())
                }
            };
            let has_handle = matches!(self.source, Source::Conn(_));
            *self.route = Some(Box::new(Route { read, may_move, has_handle }));
            self.is_special = true;
        }
        self.route.is_some()
    }

    pub(super) async fn take_read_turn(&mut self) -> Result<Turn<D>, Error> {
        loop {
            self.is_in_step = true;
            self.find_server().await.map_err(|error| self.refused(error))?;
            match self.take_turn().await {
                Err(error) if self.run_again(&error) => {}
                turn => return self.record(turn?),
            }
        }
    }

    async fn find_server(&mut self) -> Result<(), Error> {
        self.frame = match &self.source {
            Source::Pool(pool) => ambient::frame(pool.family),
            Source::Conn(conn) => conn.frame(self.site)?,
        };
        if self.writes == Writes::Yes {
            let error =
                Error::misuse(format!("the statement at {} was not sent: {NO_WRITES}", self.site));
            self.frame.iter().for_each(|frame| frame.fail(&error));
            return Err(error);
        }
        let needs_primary = self.needs_primary || self.may_leave_state;
        self.choose_server(needs_primary).await?;
        match (&self.source, &self.frame) {
            // As a conflict the transaction runs again, and so comes to the primary.
            (Source::Conn(conn), Some(frame)) if needs_primary && is_replicas(conn) => {
                let words = format!(
                    "the statement at {} {NOT_FOR_REPLICAS}, and its transaction is on a replica",
                    self.site
                );
                let error = Error::new(ErrorKind::Conflict, words);
                frame.fail_transaction(&error);
                Err(error)
            }
            _ => Ok(()),
        }
    }

    async fn choose_server(&mut self, needs_primary: bool) -> Result<(), Error> {
        let (site, taker) = (self.site, self.taker());
        let Some(Route { read, may_move, has_handle }) = self.route.as_deref_mut() else {
            return Ok(());
        };
        read.needs_primary |= needs_primary;
        if let Source::Conn(conn) = &self.source {
            let must_move = needs_primary && is_replicas(conn);
            let may_stay = || self.turn.is_some() || !*may_move || read.may_use(conn.lease());
            if self.frame.is_some() || (!must_move && may_stay()) {
                return Ok(());
            } else if must_move && *has_handle && !context::is_scoped() {
                // Nothing would keep the primary's connection for the handle's next statement.
                return Err(Error::misuse(format!(
                    "the statement at {site} {NOT_FOR_REPLICAS}, and its handle is a replica's. \
                     Take the handle outside on_replica, or inside scopepool::scope()"
                )));
            }
        }
        self.turn = None;
        self.source = Source::Pool(read.primary.clone());
        let conn = read.conn(site, taker, self.is_for_library).await?;
        self.is_last = Arc::strong_count(&conn.handle) == 1;
        self.trace.iter_mut().for_each(|trace| trace.runs_on(&conn.lease().pool));
        self.source = Source::Conn(conn);
        Ok(())
    }
}
