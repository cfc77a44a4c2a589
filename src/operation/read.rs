//! An operation inside `on_replica`: finding its server, and another if that one fails.

use super::{Operation, Source};
use crate::driver::Writes;
use crate::lease::Turn;
use crate::replica::{self, NO_WRITES, Read};
use crate::scope::ambient;
use crate::{Driver, Error};
use std::sync::Arc;

pub(super) struct Route<D: Driver> {
    pub(super) read: Read<D>,
    /// A handle to the primary's connection means that very one.
    may_move: bool,
}

impl<D: Driver> Operation<D> {
    /// Says whether the steps from now on write. The default is [`Perhaps`](Writes::Perhaps).
    pub fn mark_writes(&mut self, writes: Writes) {
        self.is_prepared &= writes <= self.writes;
        self.writes = writes;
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
            *self.route = Some(Box::new(Route { read, may_move }));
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
        let (site, taker, is_bound) =
            (self.site, self.taker(), self.turn.is_some() || self.frame.is_some());
        let Some(Route { read, may_move }) = self.route.as_deref_mut() else { return Ok(()) };
        if let Source::Conn(conn) = &self.source
            && (is_bound || !*may_move || read.may_use(conn.lease()))
        {
            return Ok(());
        }
        self.source = Source::Pool(read.primary.clone());
        let conn = read.conn(site, taker, self.is_for_library).await?;
        self.is_last = Arc::strong_count(&conn.handle) == 1;
        self.trace.iter_mut().for_each(|trace| trace.runs_on(&conn.lease().pool));
        self.report_if_setting_is_lost(&conn);
        self.source = Source::Conn(conn);
        Ok(())
    }
}
