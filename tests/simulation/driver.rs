//! A driver in which every call may be slow, hang, fail or panic.

use crate::chance::{self, maybe_hang, maybe_panic};
use crate::deferred::Defers;
use crate::network::{Connection, Network};
use crate::server::{DbError, Declared, Reply, Request, SETTINGS, SessionId};
use crate::verdict::{ensure, trace};
use scopepool::driver::{
    BoxFuture, Effect, Fault, Opened, Remote, Return, Sessions, SqlDriver, Step, Transactional,
    Usage,
};
use scopepool::{BoxError, Driver, Session};
use std::sync::Arc;
use std::time::Duration;

#[derive(Clone, Copy, Debug)]
pub struct Abilities {
    pub has_remote: bool,
    pub tracks_transactions: bool,
    pub idle_limit: Option<Duration>,
}

pub struct Faulty {
    pub network: Network,
    pub abilities: Abilities,
}

/// A request that the pool makes under a deadline, so that it may hang for ever.
pub async fn upkeep(connection: &mut Connection, request: Request) -> Result<(), DbError> {
    maybe_hang("upkeep").await;
    connection.call(request).await.map(drop)
}

impl Driver for Faulty {
    type Connection = Connection;
    type Error = DbError;

    async fn connect(&self) -> Result<Connection, DbError> {
        let connection = self.network.dial();
        chance::wait(chance::latency()).await;
        maybe_hang("connect").await;
        maybe_panic("connect");
        if self.network.state().is_down || chance::is_faulty() {
            return Err(chance::pick(&[DbError::Lost, DbError::Lost, DbError::WrongPassword]));
        }
        Ok(connection)
    }

    fn ping(
        &self,
        connection: &mut Connection,
    ) -> Option<impl Future<Output = Result<(), DbError>>> {
        Some(upkeep(connection, Request::Ping))
    }

    fn reset(
        &self,
        connection: &mut Connection,
        _: Usage,
    ) -> Option<impl Future<Output = Result<(), DbError>>> {
        maybe_panic("reset");
        Some(upkeep(connection, Request::Reset))
    }

    async fn close(&self, connection: Connection) {
        chance::wait(chance::latency()).await;
        maybe_hang("close").await;
        maybe_panic("close");
        drop(connection);
    }

    fn is_closed(&self, connection: &Connection) -> bool {
        maybe_panic("is_closed");
        self.network.state().wires[connection.id].is_known_dead
    }

    fn review(
        &self,
        connection: &mut Connection,
        error: Option<&DbError>,
        was_cancelled: bool,
    ) -> Option<DbError> {
        maybe_panic("review");
        let server = &self.network.state().server;
        let may_have_committed = server.rules.has_standby && !server.in_transaction(connection.id);
        (was_cancelled && error.is_none() && may_have_committed).then_some(DbError::Unconfirmed)
    }

    fn close_reason(&self, connection: &Connection) -> Option<DbError> {
        maybe_panic("close_reason");
        if self.network.state().wires[connection.id].deferred.has_reset_failed {
            return Some(DbError::NotReset);
        }
        chance::one_in(2).then_some(DbError::Lost)
    }

    fn on_return(&self, connection: &mut Connection, returned: &mut Return) {
        maybe_panic("on_return");
        returned.retire_within(chance::is_faulty().then(|| chance::millis(&[0, 200])));
        returned.defer_reset(true, |_, _| self.defer_reset(connection));
    }

    fn opened(&self, connection: &Connection) -> Opened {
        maybe_panic("opened");
        let is_deaf = self.network.state().refuses_cancels;
        let remote = SideChannel { network: self.network.clone(), id: connection.id, is_deaf };
        let mut opened = Opened::default();
        opened.remote = self.abilities.has_remote.then(|| Arc::new(remote) as _);
        opened.idle_limit = self.abilities.idle_limit;
        opened
    }

    fn classify(&self, error: &DbError) -> Fault {
        maybe_panic("classify");
        match error {
            DbError::Failed | DbError::Cancelled | DbError::GaveUp => Fault::Other,
            DbError::Unconfirmed => Fault::OutcomeUnknown,
            DbError::NotReset => Fault::NotReset,
            DbError::NoRows => Fault::Harmless,
            DbError::Conflict => Fault::Conflict,
            DbError::ReadOnly => Fault::ReadOnly,
            DbError::Lost => Fault::Disconnected,
            DbError::WrongPassword => Fault::Rejected,
        }
    }

    fn sqlstate(&self, error: &DbError) -> Option<String> {
        maybe_panic("sqlstate");
        (*error == DbError::Cancelled).then(|| "57014".to_owned())
    }
}

impl Faulty {
    fn defer_reset(&self, connection: &Connection) -> bool {
        maybe_panic("defer_reset");
        let (state, id) = (&mut *self.network.state(), connection.id);
        ensure!(
            !state.server.has_lasting_state(id),
            "session {id} has state that should go at once"
        );
        let is_deferred = (state.defers == Some(Defers::UntilRequest)
            || state.wires[id].deferred.has_had_step)
            && state.wires[id].is_idle()
            && !state.server.in_transaction(id);
        if is_deferred {
            state.wires[id].deferred.reset = true;
            tokio::spawn(self.network.clone().reset_alone(id));
        }
        is_deferred
    }
}

impl Sessions for Faulty {
    async fn apply_session(
        &self,
        connection: &mut Connection,
        session: &Session,
        _: Effect,
    ) -> Result<(), DbError> {
        connection.call(Request::Declare(declared(session))).await.map(drop)
    }

    fn defer_session(&self, connection: &mut Connection, session: &Session, _: Effect) -> bool {
        maybe_panic("defer_session");
        let (state, id) = (self.network.state(), connection.id);
        let is_known = state.wires[id].has_only_a_flight() && !state.wires[id].deferred.reset;
        is_known && state.server.declared(id) == declared(session)
    }
}

impl Transactional for Faulty {
    async fn step(&self, connection: &mut Connection, step: Step) -> Result<(), DbError> {
        connection.call(Request::Step(step)).await.map(drop)
    }

    fn defer_step(&self, connection: &mut Connection, step: Step) -> bool {
        maybe_panic("defer_step");
        let state = &mut *self.network.state();
        let wire = &mut state.wires[connection.id];
        match (state.defers, step) {
            (defers, Step::Flush) => defers == Some(Defers::UntilRequest),
            (defers, _) => defers.is_some() && wire.is_idle() && wire.deferred.take_step(step),
        }
    }

    fn in_transaction(&self, connection: &Connection) -> Option<bool> {
        maybe_panic("in_transaction");
        let state = self.network.state();
        let wire = &state.wires[connection.id];
        let knows = self.abilities.tracks_transactions && wire.is_idle() && !wire.is_dead;
        let has_begun = matches!(wire.deferred.steps.first(), Some(Step::Begin { .. }));
        knows.then(|| has_begun || state.server.in_transaction(connection.id))
    }
}

impl SqlDriver for Faulty {
    const UNIX_TIME: &'static str = "now()";

    async fn run_sql(connection: &mut Connection, sql: &str) -> Result<(), DbError> {
        connection.call(parse_ledger_sql(sql)).await.map(drop)
    }

    async fn query_integer(connection: &mut Connection, sql: &str) -> Reply {
        connection.call(parse_ledger_sql(sql)).await
    }
}

fn declared(session: &Session) -> Declared {
    SETTINGS.map(|name| session.get(name)?.parse().ok())
}

fn parse_ledger_sql(sql: &str) -> Request {
    let token = sql.split('\'').nth(1).unwrap_or_default().to_owned();
    match sql.split(' ').next() {
        Some("CREATE") => Request::CreateLedger,
        Some("DELETE") => Request::PruneLedger,
        Some("SELECT") => Request::SelectToken(token),
        Some("INSERT") => Request::InsertToken { token, committed: sql.contains("', 1,").into() },
        _ => panic!("the model does not know {sql:?}"),
    }
}

struct SideChannel {
    network: Network,
    id: SessionId,
    is_deaf: bool,
}

impl Remote for SideChannel {
    fn cancel(&self) -> BoxFuture<'_, Result<(), BoxError>> {
        maybe_panic("cancel");
        Box::pin(async {
            if self.is_deaf || chance::is_faulty() {
                return Err("the cancel could not be delivered".into());
            }
            let arrival = self.network.send_cancel(self.id);
            maybe_panic("a cancel that is on its way");
            maybe_hang("cancel").await;
            if chance::is_faulty() {
                return Err("the cancel was not acknowledged".into());
            }
            Ok(arrival.await?)
        })
    }

    fn cut(&self) -> BoxFuture<'_, ()> {
        trace!("session {}: cut", self.id);
        // If the cut fails, there is no more that the pool could do.
        self.network.state().wires[self.id].counts = false;
        maybe_panic("cut");
        Box::pin(async {
            chance::wait(chance::latency()).await;
            self.network.kill(self.id);
            maybe_hang("cut").await;
        })
    }
}
