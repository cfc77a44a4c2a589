//! The one way to a turn, for statements, guards and transactions alike.
//!
//! 1. The declared session, and whether the caller may only read.
//! 2. The server, for such a read.
//! 3. The checkout, unless the caller or its scope has a connection.
//! 4. The transaction that the call belongs to.
//! 5. The pin, if it may leave state in an elastic scope.
//! 6. The turn, with the connection made ready.
//! 7. The route's last look.

use super::read::Reading;
use super::{Caller, Conn, Facts, Source, StateUse};
use crate::base::{Error, Session, Site};
use crate::contract::{Driver, Effect, Writes};
use crate::route::{Intent, Servers, is_read};
use crate::rt;
use crate::scope::{Asker, Asking, Taker, ambient, context, held, layers, sessions, take_idle};
use crate::server::{Access, Frame, Hold, Needs, Purpose, ServerPool, Turn};
use std::sync::Arc;

/// What a turn is wanted for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Work {
    /// Only the connection, for turns that come later.
    Handle,
    Statement,
    Lock,
    Detach,
    Begin {
        attempt: u32,
        /// Only the primary has what it asks for, even if it only reads.
        needs_primary: bool,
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
            *source = if conn.ticket.is_alone() { Source::Own(conn) } else { Source::Conn(conn) };
        }
        let Some(conn) = source.conn() else { continue };
        if kept.is_none() {
            ask.label(conn);
            if let Some(turn) = ask.take_free_turn(conn) {
                return Ok(turn);
            }
        }
        ask.frame = conn.ticket.frame(ask.site)?;
        match Box::pin(ask.take_turn(conn, &ask.frame, kept.take())).await {
            Err(error) if ask.moves_on(source, &error) => source.start_over(),
            turn => return turn,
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
        Ok(Conn { ticket, route: None })
    }
}

async fn conn_with_declarations<D: Driver>(
    servers: &Servers<D>,
    site: Site,
) -> Result<Conn<D>, Error> {
    let mut ask = Ask::new(site, Work::Handle, Effect::Plain, Writes::No);
    ask.read_declarations(&Source::Pool(servers.clone()))?;
    ask.check_out(servers).await
}

impl<D: Driver> Ask<D> {
    pub(super) fn new(site: Site, work: Work, effect: Effect, writes: Writes) -> Self {
        let facts = Facts::new(effect, writes);
        Self { site, work, facts, frame: None, session: None, reading: None }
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
        let is_library = self.facts.caller == Caller::Library;
        let asker = Asker { site: self.site, taker: self.taker(), is_library };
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
        Ok(Conn { ticket, route: servers.route(self.work != Work::Statement) })
    }

    /// A writer waits for as long as the driver says, unless it has its connection already.
    fn is_held_back(&self, pool: &ServerPool<D>) -> bool {
        self.facts.is_writer
            && self.frame.is_none()
            && pool.sandbox.is_none()
            && !held::has_connection(pool)
    }

    fn taker(&self) -> Taker {
        match self.work {
            Work::Handle | Work::Lock | Work::Detach => Taker::User,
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

    fn hold(&self, frame: Option<&Frame>) -> Hold {
        let purpose = match self.work {
            Work::Statement => Purpose::Statement,
            Work::Handle | Work::Lock | Work::Detach => Purpose::Lock,
            Work::Begin { .. } | Work::Commit => Purpose::Transaction,
        };
        let depth = frame.map_or(0, |frame| frame.depth);
        Hold { site: self.site, task: rt::task_id(), purpose, depth }
    }

    /// The last four steps, where none has anything to do.
    #[inline]
    fn take_free_turn(&mut self, conn: &Conn<D>) -> Option<Turn<D>> {
        let hold = self.hold(None);
        let link =
            conn.ticket.is_simple().then(|| conn.lease().try_take(hold, self.facts.effect))??;
        self.frame = None;
        Some(Turn::new(conn.lease(), Some(link), None, hold))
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
        if leaves_state {
            conn.ticket.pin_for_good(frame, self.site)?;
        }
        let needs = self.needs(&lease.pool, frame.as_deref());
        let kept = match kept {
            Some(turn) => turn.prepare(&needs).await?,
            None => None,
        };
        let mut turn = match kept {
            Some(turn) => turn,
            None => lease.take_turn(frame, self.hold(frame.as_deref()), &needs).await?,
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

    fn needs(&self, pool: &ServerPool<D>, frame: Option<&Frame>) -> Needs {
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
        };
        if let Some(reading) = &self.reading {
            reading.forbid_writes(&mut needs, self.facts.writes, pool, frame.is_some());
        }
        needs
    }
}
