//! A driver whose server the test scripts and inspects.

use futures::FutureExt;
use scopepool::driver::Sessions;
use scopepool::driver::{
    BoxFuture, Effect, Fault, Opened, Operation, Remote, Step, Transactional, Usage,
};
use scopepool::{BoxError, Conn, Driver, Error, Pool};
use std::future::pending;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;
use std::{fmt, thread};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Call {
    Connect,
    Ping,
    Reset,
    Close,
    Cancel,
    Cut,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Failure {
    Refused,
    WrongPassword,
    Lost,
    Cancelled,
    Syntax,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the server said {self:?}")
    }
}

impl std::error::Error for Failure {}

/// How the server behaves from now on.
#[derive(Default)]
pub struct Script {
    pub connect_takes: Duration,
    pub connect_fails: Option<Failure>,
    pub never_answers: Option<Call>,
    pub panics_in: Option<Call>,
    pub idle_limit: Option<Duration>,
    pub has_no_remote: bool,
}

#[derive(Default)]
struct Server {
    script: Mutex<Script>,
    calls: Mutex<Vec<(Call, Instant)>>,
    sockets: Mutex<Sockets>,
}

/// Connections are numbered from 0, so a bound stands for all that were open at some moment.
#[derive(Default)]
struct Sockets {
    opened: usize,
    dropped: usize,
    dead_below: usize,
    closed_below: usize,
}

#[derive(Clone, Default)]
pub struct Fake(Arc<Server>);

pub struct Session {
    pub id: usize,
    /// What a reset wipes.
    pub settings: Vec<&'static str>,
    pub opened_on: thread::Thread,
    server: Fake,
    cancel: Arc<Notify>,
}

/// Reaches one session from outside.
struct Outside {
    server: Fake,
    cancel: Arc<Notify>,
}

impl Drop for Session {
    fn drop(&mut self) {
        self.server.sockets().dropped += 1;
    }
}

impl Fake {
    pub fn script(&self) -> MutexGuard<'_, Script> {
        self.0.script.lock().unwrap()
    }

    pub fn times_of(&self, call: Call) -> Vec<Instant> {
        let calls = self.0.calls.lock().unwrap();
        calls.iter().filter(|(made, _)| *made == call).map(|(_, time)| *time).collect()
    }

    pub fn count(&self, call: Call) -> usize {
        self.times_of(call).len()
    }

    pub fn open_connections(&self) -> usize {
        let sockets = self.sockets();
        sockets.opened - sockets.dropped
    }

    /// Kills every connection. The driver finds out only by using one.
    pub fn kill_silently(&self) {
        let mut sockets = self.sockets();
        sockets.dead_below = sockets.opened;
    }

    /// Kills every connection, and the driver knows at once.
    pub fn hang_up(&self) {
        let mut sockets = self.sockets();
        (sockets.dead_below, sockets.closed_below) = (sockets.opened, sockets.opened);
    }

    fn sockets(&self) -> MutexGuard<'_, Sockets> {
        self.0.sockets.lock().unwrap()
    }

    async fn answer(&self, call: Call) {
        self.0.calls.lock().unwrap().push((call, Instant::now()));
        if self.script().panics_in == Some(call) {
            std::panic::resume_unwind(Box::new("a scripted panic"));
        }
        if self.script().never_answers == Some(call) {
            pending().await
        }
    }
}

impl Session {
    /// A statement that selects the connection's number.
    pub async fn work(&mut self, takes: Duration) -> Result<usize, Failure> {
        if !takes.is_zero() {
            tokio::select! {
                () = sleep(takes) => {}
                () = self.cancel.notified() => return Err(Failure::Cancelled),
            }
        }
        self.check_alive().map(|()| self.id)
    }

    fn check_alive(&self) -> Result<(), Failure> {
        if self.id < self.server.sockets().dead_below { Err(Failure::Lost) } else { Ok(()) }
    }
}

impl Driver for Fake {
    type Connection = Session;
    type Error = Failure;

    async fn connect(&self) -> Result<Session, Failure> {
        self.answer(Call::Connect).await;
        let takes = self.script().connect_takes;
        if !takes.is_zero() {
            sleep(takes).await;
        }
        self.script().connect_fails.map_or(Ok(()), Err)?;
        let mut sockets = self.sockets();
        let id = sockets.opened;
        sockets.opened += 1;
        let (settings, cancel) = Default::default();
        Ok(Session { id, settings, opened_on: thread::current(), server: self.clone(), cancel })
    }

    fn ping(&self, session: &mut Session) -> Option<impl Future<Output = Result<(), Failure>>> {
        Some(async move {
            self.answer(Call::Ping).await;
            session.check_alive()
        })
    }

    fn reset(
        &self,
        session: &mut Session,
        _: Usage,
    ) -> Option<impl Future<Output = Result<(), Failure>>> {
        Some(async move {
            self.answer(Call::Reset).await;
            session.settings.clear();
            session.check_alive()
        })
    }

    async fn close(&self, _session: Session) {
        self.answer(Call::Close).await;
    }

    fn is_closed(&self, session: &Session) -> bool {
        session.id < self.sockets().closed_below
    }

    fn opened(&self, session: &Session) -> Opened {
        let outside = Outside { server: self.clone(), cancel: session.cancel.clone() };
        let mut opened = Opened::default();
        opened.remote = (!self.script().has_no_remote).then(|| Arc::new(outside) as _);
        opened.idle_limit = self.script().idle_limit;
        opened
    }

    fn classify(&self, failure: &Failure) -> Fault {
        match failure {
            Failure::WrongPassword => Fault::Rejected,
            Failure::Lost => Fault::Disconnected,
            Failure::Refused | Failure::Cancelled | Failure::Syntax => Fault::Other,
        }
    }
}

impl Sessions for Fake {
    async fn apply_session(
        &self,
        session: &mut Session,
        _: &scopepool::Session,
        _: Effect,
    ) -> Result<(), Failure> {
        session.check_alive()
    }
}

impl Transactional for Fake {
    async fn step(&self, session: &mut Session, _: Step) -> Result<(), Failure> {
        session.check_alive()
    }
}

impl Remote for Outside {
    fn cancel(&self) -> BoxFuture<'_, Result<(), BoxError>> {
        Box::pin(async {
            self.server.answer(Call::Cancel).await;
            self.cancel.notify_waiters();
            Ok(())
        })
    }

    fn cut(&self) -> BoxFuture<'_, ()> {
        self.server.answer(Call::Cut).boxed()
    }
}

pub type Answer = BoxFuture<'static, Result<usize, Error>>;

/// The fake's statement methods. Each answers with the number of the connection that ran it.
pub trait Statements {
    #[track_caller]
    fn start(&self, effect: Effect) -> Operation<Fake>;

    #[track_caller]
    fn query(&self) -> Answer {
        self.slow_query(Duration::ZERO)
    }

    #[track_caller]
    fn slow_query(&self, takes: Duration) -> Answer {
        let mut operation = self.start(Effect::Plain);
        async move { operation.send(move |session| session.work(takes).boxed()).await }.boxed()
    }

    /// Leaves state in the session, as `SET ROLE` would.
    #[track_caller]
    fn set(&self, setting: &'static str) -> Answer {
        let mut operation = self.start(Effect::Session);
        Box::pin(async move {
            let step = operation.send(move |session| {
                session.settings.push(setting);
                session.work(Duration::ZERO).boxed()
            });
            step.await
        })
    }
}

impl Statements for Pool<Fake> {
    fn start(&self, effect: Effect) -> Operation<Fake> {
        self.operation(effect)
    }
}

impl Statements for Conn<Fake> {
    fn start(&self, effect: Effect) -> Operation<Fake> {
        self.operation(effect)
    }
}
