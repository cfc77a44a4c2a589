//! What lies between a connection and the server: queues, delays, losses and cancels.
//!
//! Each session is a task of its own, so a request goes on after its future is dropped.

use crate::chance::{self, STALL};
use crate::deferred::{Deferred, Defers};
use crate::server::{DbError, Reply, Request, Server, SessionId};
use crate::verdict::{ensure, trace};
use scopepool::driver::{Role, Step};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;
use tokio::sync::{Notify, mpsc, oneshot};
use tokio::time::timeout;

/// What becomes of one request.
#[derive(Clone, Copy, Debug)]
pub enum Fate {
    Answered(Duration),
    Refused(DbError),
    LostOnTheWay,
    /// The client sees the loss at once, and the server still runs the request after this long.
    ReplyLost(Duration),
    /// The client gets an error at once and the close only later, while the server runs a COMMIT.
    /// For any other request it is like `ReplyLost`.
    GivenUp(Duration),
    Panics,
    PanicsAfter(Duration),
}

impl Fate {
    pub fn draw() -> Self {
        if !chance::is_faulty() {
            return Self::Answered(chance::latency());
        }
        chance::pick(&[
            Self::Answered(STALL),
            Self::Answered(Duration::from_millis(300)),
            Self::Refused(DbError::Failed),
            Self::Refused(DbError::Conflict),
            Self::Refused(DbError::Conflict),
            Self::Refused(DbError::ReadOnly),
            Self::LostOnTheWay,
            Self::ReplyLost(Duration::ZERO),
            Self::ReplyLost(Duration::from_millis(200)),
            Self::GivenUp(Duration::from_millis(20)),
            Self::GivenUp(Duration::from_millis(700)),
            Self::Panics,
            Self::PanicsAfter(chance::latency()),
        ])
    }
}

/// Decides fates in place of chance, for tests of one sequence of events.
pub type Script = Box<dyn FnMut(&Request) -> Option<Fate> + Send>;

#[derive(Default)]
pub struct Wire {
    /// The pool answers for it: it has not been dropped, cut or detached.
    pub counts: bool,
    pub is_dead: bool,
    pub is_known_dead: bool,
    pub deferred: Deferred,
    sent: u64,
    answered: u64,
    /// How many had been sent up to the latest that was no part of a flight.
    sent_in_turn: u64,
    /// The request that is running is one that only its own cancel may stop.
    is_running_for_user: bool,
    is_cancelled: bool,
    interrupt: Arc<Notify>,
}

impl Wire {
    pub fn is_idle(&self) -> bool {
        self.sent == self.answered
    }

    pub fn has_only_a_flight(&self) -> bool {
        self.answered >= self.sent_in_turn
    }

    pub fn kill(&mut self) {
        self.is_dead = true;
        self.interrupt.notify_waiters();
    }
}

#[derive(Default)]
pub struct State {
    pub server: Server,
    pub wires: Vec<Wire>,
    pub is_down: bool,
    /// As for a login that may open no more connections.
    pub refuses_cancels: bool,
    pub defers: Option<Defers>,
    pub script: Option<Script>,
    pub cancel_latency: Option<Duration>,
}

#[derive(Clone, Default)]
pub struct Network(Arc<Mutex<State>>);

type Packet = (Request, Fate, oneshot::Sender<Reply>);

pub struct Connection {
    pub id: SessionId,
    pub network: Network,
    outbox: mpsc::UnboundedSender<Packet>,
}

impl Network {
    pub fn new(server: Server) -> Self {
        Self(Arc::new(Mutex::new(State { server, ..State::default() })))
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    pub fn live_connections(&self) -> usize {
        self.state().wires.iter().filter(|wire| wire.counts).count()
    }

    pub fn dial(&self) -> Connection {
        let mut state = self.state();
        let id = state.wires.len();
        state.wires.push(Wire { counts: true, ..Wire::default() });
        let (outbox, inbox) = mpsc::unbounded_channel();
        tokio::spawn(self.clone().serve(id, inbox));
        Connection { id, network: self.clone(), outbox }
    }

    pub fn kill(&self, id: SessionId) {
        let mut state = self.state();
        state.wires[id].kill();
        state.server.end_session(id);
    }

    /// The cancel arrives even if nobody waits for it, and stops whatever is running then.
    pub fn send_cancel(&self, id: SessionId) -> tokio::task::JoinHandle<()> {
        let (network, state) = (self.clone(), self.state());
        let sent_before = state.wires[id].sent;
        let latency = state.cancel_latency.unwrap_or_else(|| chance::millis(&[0, 1, 10, 80]));
        tokio::spawn(async move {
            chance::wait(latency).await;
            trace!("session {id}: a cancel arrives");
            let wire = &mut network.state().wires[id];
            ensure!(
                !wire.is_running_for_user || wire.answered < sent_before,
                "a cancel hits a later statement of session {id}"
            );
            wire.is_cancelled = true;
            wire.interrupt.notify_waiters();
        })
    }

    async fn serve(self, id: SessionId, mut inbox: mpsc::UnboundedReceiver<Packet>) {
        while let Some((request, fate, reply_to)) = inbox.recv().await {
            let reply_to = match (fate, &request) {
                (Fate::GivenUp(_), Request::Step(Step::Commit)) => {
                    _ = reply_to.send(Err(DbError::GaveUp));
                    None
                }
                (Fate::GivenUp(_) | Fate::ReplyLost(_), _) => {
                    drop(reply_to);
                    None
                }
                _ => Some(reply_to),
            };
            let reply = match self.run_front(id, &request).await {
                Ok(()) if matches!(request, Request::Step(Step::Flush)) => Ok(None),
                Ok(()) => self.run(id, &request, fate).await,
                Err(error) => Err(error),
            };
            self.state().wires[id].answered += u64::from(reply != Err(DbError::Lost));
            trace!("session {id}: {request:?} is {fate:?}, and gives {reply:?}");
            match reply_to.filter(|_| reply != Err(DbError::Lost)) {
                Some(reply_to) => _ = reply_to.send(reply),
                None => break,
            }
        }
        self.kill(id);
    }

    pub async fn run(&self, id: SessionId, request: &Request, fate: Fate) -> Reply {
        let mut delay = match fate {
            Fate::LostOnTheWay => return Err(DbError::Lost),
            Fate::Answered(delay)
            | Fate::ReplyLost(delay)
            | Fate::GivenUp(delay)
            | Fate::PanicsAfter(delay) => delay,
            Fate::Refused(_) | Fate::Panics => Duration::ZERO,
        };
        let interrupt = {
            let wire = &mut self.state().wires[id];
            wire.is_cancelled = false;
            wire.is_running_for_user = match request {
                Request::Step(step) => *step != Step::Rollback,
                request => matches!(request, Request::Statement(_)),
            };
            wire.interrupt.clone()
        };
        loop {
            if !delay.is_zero() {
                _ = timeout(delay, interrupt.notified()).await;
            }
            let State { server, wires, .. } = &mut *self.state();
            let wire = &mut wires[id];
            if !wire.is_dead && !wire.is_cancelled && server.is_blocked(request) {
                delay = Duration::from_millis(50);
                continue;
            }
            wire.is_running_for_user = false;
            if wire.is_dead {
                return Err(DbError::Lost);
            }
            if let Request::Statement(statement) = request {
                server.check_session(id, *statement);
            }
            return match fate {
                // An insert that still waits for a key has not reached its commit.
                _ if wire.is_cancelled
                    && !server.is_blocked(request)
                    && server.waits_for_standby(id, request)
                    && fastrand::bool() =>
                {
                    server.execute_unconfirmed(id, request)
                }
                _ if wire.is_cancelled => Err(server.fail(id, request, DbError::Cancelled)),
                Fate::Refused(error) => Err(server.fail(id, request, error)),
                _ => server.execute(id, request),
            };
        }
    }
}

impl Connection {
    pub async fn call(&mut self, request: Request) -> Reply {
        self.queue(request, Role::Alone).await
    }

    pub fn queue(&mut self, request: Request, role: Role) -> impl Future<Output = Reply> + use<> {
        let scripted = self.network.state().script.as_mut().and_then(|script| script(&request));
        let fate = scripted.unwrap_or_else(Fate::draw);
        if matches!(fate, Fate::Panics) {
            chance::plant_panic(&format!("{request:?}"));
        }
        trace!("session {}: sends {request:?} as {role:?}", self.id);
        if let Request::Statement(statement) = request {
            self.network.state().server.check_owner(self.id, statement);
        }
        let (network, id) = (self.network.clone(), self.id);
        let wire = &mut self.network.state().wires[id];
        ensure!(
            role != Role::Follower || wire.sent > wire.sent_in_turn,
            "{request:?} follows no flight"
        );
        wire.sent += 1;
        if role == Role::Alone {
            wire.sent_in_turn = wire.sent;
        }
        let (reply_to, reply) = oneshot::channel();
        _ = self.outbox.send((request, fate, reply_to));
        async move {
            let reply = reply.await.unwrap_or(Err(DbError::Lost));
            network.state().wires[id].is_known_dead |= reply == Err(DbError::Lost);
            if matches!(fate, Fate::PanicsAfter(_)) {
                chance::plant_panic("reading a reply");
            }
            reply
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        trace!("session {}: its connection is dropped", self.id);
        self.network.state().wires[self.id].counts = false;
    }
}
