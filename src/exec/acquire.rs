//! The one way to a turn, for statements, guards and transactions alike.
//!
//! 1. The declared session, and whether the caller may only read.
//! 2. The server, for such a read.
//! 3. The checkout, unless the caller or its scope has a connection.
//! 4. The transaction that the call belongs to.
//! 5. A second checkout instead, if the scope's connection is held by hand and that comes first.
//! 6. The pin, if it may leave state in an elastic scope.
//! 7. The turn, with the connection made ready.
//! 8. The route's last look.

use super::read::Reading;
use super::{Caller, Conn, Facts, Source, StateUse};
use crate::base::{Error, Session, Site};
use crate::contract::{Driver, Effect, Writes};
use crate::route::{Intent, Servers, is_read};
use crate::rt;
use crate::scope::{
    Arrived, Asker, Asking, Second, Taker, adopt, ambient, context, held, layers, sessions,
    take_idle,
};
use crate::server::{Access, Frame, Hold, Needs, Purpose, ServerPool, Turn, User};
use std::sync::Arc;

/// What a turn is wanted for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Work {
    /// Only the connection, for turns that come later.
    Handle,
    Statement,
    Lock,
    /// A guard that has a handle of its own, and looks for state as it is dropped.
    OwnedLock,
    Detach,
    Begin {
        attempt: u32,
        /// Only the primary has what it asks for, even if it only reads.
        needs_primary: bool,
        is_by_hand: bool,
    },
    Commit,
}

impl Work {
    #[inline]
    pub(crate) fn is_retry(self) -> bool {
        matches!(self, Self::Begin { attempt: 2.., .. })
    }
}

/// What a caller asks for, and what has been found for it so far.
pub(crate) struct Ask<D: Driver> {
    pub(super) site: Site,
    pub(crate) work: Work,
    pub(super) facts: Facts,
    /// Known before the first await, in case the caller is dropped there.
    pub(crate) frame: Option<Arc<Frame>>,
    /// As of its first turn.
    session: Option<Session>,
    pub(super) reading: Option<Box<Reading<D>>>,
    /// It was started on a user's handle, and means that connection.
    pub(super) is_on_handle: bool,
    /// It has had to wait for the lease's turns from this one on.
    pub(super) waited_from: u64,
    /// Its next step may board a flight.
    pub(super) shares: bool,
}

/// Gets a turn, with the connection ready for use. It uses the one that was `kept`, if it can.
pub(crate) async fn acquire<D: Driver>(
    source: &mut Source<D>,
    ask: &mut Ask<D>,
    mut kept: Option<Turn<D>>,
) -> Result<Turn<D>, Error> {
    ask.read_declarations(source)?;
    loop {
        if ask.must_change_server(source, kept.is_some())? {
            kept = None;
            source.start_over();
        }
        if let Source::Pool(servers) = source {
            let conn = ask.check_out(servers).await?;
            *source = Source::of(conn);
        }
        let Some(conn) = source.conn() else { continue };
        if ask.facts.leaves_state() && ask.work == Work::Statement {
            // If the scope has state elsewhere, this stays with its handle or its transaction.
            adopt(&conn.ticket.handle);
        }
        if kept.is_none() {
            ask.label(conn);
            if let Some(turn) = ask.take_free_turn(conn) {
                return Ok(turn);
            }
        }
        ask.frame = conn.ticket.frame(ask.site)?;
        match Box::pin(ask.wait(source, kept.take())).await {
            Ok(Some(turn)) => return Ok(turn),
            Ok(None) => {}
            Err(error) if ask.moves_on(source, &error) => source.start_over(),
            Err(error) => return Err(error),
        }
    }
}

/// The first three steps, for a user who will take the turns.
#[expect(clippy::manual_async_fn, reason = "an async fn's body cannot be marked inline")]
pub(crate) fn conn<D: Driver>(
    servers: &Servers<D>,
    site: Site,
) -> impl Future<Output = Result<Conn<D>, Error>> + Send {
    #[inline(always)]
    async move {
        if servers.primary.prepares_each_turn() {
            return Box::pin(conn_with_declarations(servers, site)).await;
        }
        let asker = Asker { site, taker: Taker::User, is_library: false };
        let ticket = match take_idle(&servers.primary, asker) {
            Some(ticket) => ticket,
            None => Asking::new(&servers.primary, asker).await?,
        };
        if ticket.arrival == Arrived::First {
            return Ok(Conn::new(ticket, None, Some(User::first(site))));
        }
        let (conn, is_held) = Conn::admit(ticket, None, site);
        if is_held { Box::pin(conn_beside(servers, site, conn)).await } else { Ok(conn) }
    }
}

async fn conn_with_declarations<D: Driver>(
    servers: &Servers<D>,
    site: Site,
) -> Result<Conn<D>, Error> {
    let mut ask = Ask::new(site, Work::Handle, Effect::Plain, Writes::No);
    ask.read_declarations(&Source::Pool(servers.clone()))?;
    let Conn { ticket, route, .. } = ask.check_out(servers).await?;
    let (conn, is_held) = Conn::admit(ticket, route, site);
    if is_held { Box::pin(conn_beside(servers, site, conn)).await } else { Ok(conn) }
}

/// The same connection once it is free, or else a second checkout.
async fn conn_beside<D: Driver>(
    servers: &Servers<D>,
    site: Site,
    conn: Conn<D>,
) -> Result<Conn<D>, Error> {
    let mut ask = Ask::new(site, Work::Handle, Effect::Plain, Writes::No);
    ask.frame = conn.ticket.frame.clone();
    // With no second checkout to be had, it is the handle's calls that wait.
    if !ask.may_pass(&conn) || Second::new(&conn.lease().pool, ask.asker()).is_none() {
        return Ok(conn);
    }
    let mut source = Source::Conn(conn);
    drop(ask.turn_or_second(&mut source).await?);
    match source.into_conn() {
        Some(conn) => Ok(conn),
        None => Box::pin(conn_with_declarations(servers, site)).await,
    }
}

impl<D: Driver> Ask<D> {
    pub(super) fn new(site: Site, work: Work, effect: Effect, writes: Writes) -> Self {
        let facts = Facts::new(effect, writes);
        Self {
            site,
            work,
            facts,
            frame: None,
            session: None,
            reading: None,
            is_on_handle: false,
            waited_from: u64::MAX,
            shares: false,
        }
    }

    /// For the BEGIN of a transaction, which `is_writer` unless it is read-only.
    pub(crate) fn begin(site: Site, work: Work, is_writer: bool) -> Self {
        let mut ask = Self::new(site, work, Effect::Plain, Writes::No);
        ask.facts.is_writer = is_writer;
        ask
    }

    #[inline]
    fn read_declarations(&mut self, source: &Source<D>) -> Result<(), Error> {
        let needs_scope = self.facts.state != StateUse::Independent && source.conn().is_none();
        if needs_scope && !context::is_scoped() {
            return Err(self.facts.needs_scope(self.site));
        }
        let pool = source.pool();
        if !pool.prepares_each_turn() || self.facts.caller == Caller::Pool {
            return Ok(());
        }
        if self.session.is_none() {
            self.session = sessions::for_use(pool, self.site)?;
        }
        if self.reading.is_none() && self.work != Work::Detach && is_read(pool) {
            self.reading = Some(Reading::new(source, self.work));
        }
        Ok(())
    }

    async fn check_out(&mut self, servers: &Servers<D>) -> Result<Conn<D>, Error> {
        let primary = &servers.primary;
        self.frame = ambient::frame(primary.family);
        self.waited_from = u64::MAX;
        let asker = self.asker();
        let ticket = match &self.reading {
            Some(reading) => Box::pin(reading.read.ticket(asker)).await?,
            None => {
                if self.is_held_back(primary) {
                    Box::pin(primary.hold_back(layers::is_urgent())).await?;
                }
                match take_idle(primary, asker) {
                    Some(ticket) => ticket,
                    None => Asking::new(primary, asker).await?,
                }
            }
        };
        if ticket.arrival != Arrived::Later {
            servers.note_checkout();
        }
        Ok(Conn::new(ticket, servers.route(self.work != Work::Statement), None))
    }

    /// A writer waits for as long as the driver says, unless it has its connection already.
    fn is_held_back(&self, pool: &ServerPool<D>) -> bool {
        self.facts.is_writer
            && self.frame.is_none()
            && pool.sandbox.is_none()
            && !held::has_connection(pool)
    }

    #[inline]
    pub(super) fn asker(&self) -> Asker {
        Asker {
            site: self.site,
            taker: self.taker(),
            is_library: self.facts.caller == Caller::Library,
        }
    }

    fn taker(&self) -> Taker {
        match self.work {
            Work::Handle | Work::Lock | Work::OwnedLock | Work::Detach => Taker::User,
            Work::Begin { is_by_hand: true, .. } => Taker::ByHand,
            Work::Begin { .. } | Work::Commit => Taker::Transaction,
            Work::Statement if self.facts.state == StateUse::Reads => Taker::ReadsState,
            Work::Statement if self.facts.leaves_state() => Taker::LeavesState,
            Work::Statement => Taker::Statement,
        }
    }

    fn label(&self, conn: &Conn<D>) {
        if self.facts.caller == Caller::Library
            && let Some(label) = context::library_label()
        {
            conn.lease().pool.label_holder(conn.lease().stamp(), label);
        }
    }

    pub(super) fn hold(&self, conn: &Conn<D>, frame: Option<&Frame>) -> Hold {
        let purpose = match self.work {
            Work::Handle | Work::Statement => Purpose::Statement,
            Work::Lock | Work::OwnedLock | Work::Detach => Purpose::Lock,
            Work::Begin { is_by_hand: true, .. } => Purpose::ByHand,
            Work::Begin { .. } | Work::Commit => Purpose::Transaction,
        };
        let depth = frame.map_or(0, |frame| frame.depth);
        Hold {
            site: self.site,
            task: rt::task_id(),
            purpose,
            depth,
            user: conn.number(),
            shares: self.shares,
        }
    }

    /// The last five steps, where none has anything to do.
    #[inline]
    fn take_free_turn(&mut self, conn: &Conn<D>) -> Option<Turn<D>> {
        let hold = self.hold(conn, None);
        let link =
            conn.ticket.is_simple().then(|| conn.lease().try_take(hold, self.facts.effect))??;
        self.frame = None;
        Some(Turn::new(conn.lease(), Some(link), None, hold))
    }

    /// The last four steps. `None` if `source` has changed, and the caller must go on with that.
    async fn wait(
        &mut self,
        source: &mut Source<D>,
        mut kept: Option<Turn<D>>,
    ) -> Result<Option<Turn<D>>, Error> {
        if let (None, Some(conn)) = (&kept, source.conn()) {
            let hold = self.hold(conn, self.frame.as_deref());
            kept = conn.lease().free_turn(&self.frame, hold, &mut self.waited_from);
            if kept.is_none() && self.may_pass(conn) {
                let Some(turn) = self.turn_or_second(source).await? else { return Ok(None) };
                kept = Some(turn);
            }
        }
        let Some(conn) = source.conn() else { return Ok(None) };
        self.take_turn(conn, &self.frame, kept).await.map(Some)
    }

    /// The last three steps.
    pub(crate) async fn take_turn(
        &self,
        conn: &Conn<D>,
        frame: &Option<Arc<Frame>>,
        kept: Option<Turn<D>>,
    ) -> Result<Turn<D>, Error> {
        let lease = conn.lease();
        let facts = self.facts;
        self.check_server(&lease.pool, frame)?;
        self.check_transaction_control(&lease.pool, frame)?;
        let leaves_state = facts.leaves_state() && self.work != Work::Detach;
        if leaves_state && (self.work != Work::OwnedLock || frame.is_some()) {
            conn.ticket.pin_for_good(frame, self.site)?;
        }
        let needs = self.needs(&lease.pool, frame.as_deref());
        let kept = match kept {
            Some(turn) => turn.prepare(&needs).await?,
            None => None,
        };
        let mut turn = match kept {
            Some(turn) => turn,
            None => lease.take_turn(frame, self.hold(conn, frame.as_deref()), &needs).await?,
        };
        if let Some(route) = &conn.route {
            let read = self.reading.as_ref().map(|reading| &reading.read);
            let is_internal = facts.caller == Caller::Pool;
            route.admit(
                &mut turn,
                Intent { read, writes: facts.writes, leaves_state, is_internal },
            )?;
        }
        Ok(turn)
    }

    fn check_transaction_control(
        &self,
        pool: &ServerPool<D>,
        frame: &Option<Arc<Frame>>,
    ) -> Result<(), Error> {
        let why = match frame {
            _ if self.facts.effect != Effect::TransactionControl => return Ok(()),
            Some(frame) => format!(
                "inside the one begun at {}. Nest transaction() instead, and return Err to roll back",
                frame.site
            ),
            None if pool.sandbox.is_some() => {
                "in a sandbox, which is one itself. Use transaction()".to_owned()
            }
            None => return Ok(()),
        };
        let site = self.site;
        Err(Error::misuse(format!(
            "the statement at {site} would begin or end a transaction {why}"
        )))
    }

    pub(super) fn needs(&self, pool: &ServerPool<D>, frame: Option<&Frame>) -> Needs {
        let next = match self.work {
            // Any session will do for a savepoint's step.
            Work::Begin { .. } if frame.is_some() || pool.sandbox.is_some() => None,
            // Deferred triggers run at the COMMIT, so that needs its own.
            Work::Commit if frame.is_some_and(|frame| frame.depth > 1) => None,
            _ if self.facts.has_hidden_state => Some(self.facts.effect.max(Effect::Session)),
            _ => Some(self.facts.effect),
        };
        let mut needs = Needs {
            next,
            session: self.session.clone(),
            is_retry: self.work.is_retry(),
            is_urgent: layers::is_urgent(),
            access: Access::ReadWrite,
            shares: self.shares,
        };
        if let Some(reading) = &self.reading {
            reading.forbid_writes(&mut needs, self.facts.writes, pool, frame.is_some());
        }
        needs
    }
}
