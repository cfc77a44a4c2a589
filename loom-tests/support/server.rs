//! A driver whose server the model scripts and inspects. Connections are numbered from 1.

use super::violate;
use crate::base::BoxError;
use crate::contract::{
    BoxFuture, Driver, Fault, Opened, Remote, Return, Role, Step, Transactional, Usage,
};
use crate::rt::assert_unlocked;
use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, Waker};

thread_local! {
    static SERVER: RefCell<Server> = RefCell::default();
}

pub(super) fn reset() {
    let Server { stalled, reader, .. } = SERVER.take();
    std::mem::forget((stalled, reader));
}

pub(crate) fn server<R>(f: impl FnOnce(&mut Server) -> R) -> R {
    SERVER.with_borrow_mut(f)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Failure {
    Refused,
    WrongPassword,
    Lost,
    Cancelled,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self:?}")
    }
}

impl std::error::Error for Failure {}

#[derive(Default)]
pub(crate) struct Server {
    /// The next connect or statement waits for [`Failure::answer`].
    pub(crate) stalls_next: bool,
    pub(crate) needs_reset: bool,
    pub(crate) has_no_remote: bool,
    /// The connections that the driver knows to be dead.
    pub(crate) dead: BTreeSet<usize>,
    /// Who got a connection, and which statements ran, in order.
    pub(crate) served: Vec<&'static str>,
    pub(crate) statements: Vec<&'static str>,
    pub(crate) followers: usize,
    pub(crate) has_rolled_back: bool,
    pub(super) open: BTreeSet<usize>,
    /// The latest connect failed or died, so the pool may hold back.
    pub(super) has_failed: bool,
    opened: usize,
    answer: Option<Result<(), Failure>>,
    stalled: Option<Waker>,
    /// The answers so far to the statements that were queued, and how many those were.
    answers: Vec<Result<(), Failure>>,
    queued: usize,
    reader: Option<Waker>,
}

impl Failure {
    /// Ends the call that has stalled, or will.
    pub(crate) fn answer(answer: Result<(), Self>) {
        let waker = server(|server| {
            server.answer.get_or_insert(answer);
            server.stalled.take()
        });
        waker.into_iter().for_each(Waker::wake);
    }
}

impl Server {
    /// Answers the next statements that are queued, or will be.
    pub(crate) fn answer_queued(answers: &[Result<(), Failure>]) {
        let waker = server(|server| {
            server.answers.extend(answers);
            server.reader.take()
        });
        waker.into_iter().for_each(Waker::wake);
    }

    fn is_flying(&self) -> bool {
        self.answers.len() < self.queued
    }
}

async fn round_trip() -> Result<(), Failure> {
    if !server(|server| std::mem::take(&mut server.stalls_next)) {
        return Ok(());
    }
    poll_fn(|cx| {
        let waker = cx.waker().clone();
        let (answer, _old) = server(|it| (it.answer.take(), it.stalled.replace(waker)));
        answer.map_or(Poll::Pending, Poll::Ready)
    })
    .await
}

pub(crate) struct Fake;

pub(crate) struct Connection {
    pub(crate) id: usize,
    /// How many transactions and savepoints are open.
    depth: usize,
    /// A statement has begun and has not ended.
    is_busy: bool,
    needs_reset: bool,
}

impl Connection {
    /// `depth` is how many levels the statement belongs in.
    pub(crate) async fn run(&mut self, name: &'static str, depth: usize) -> Result<usize, Failure> {
        if std::mem::replace(&mut self.is_busy, true) || server(|it| it.is_flying()) {
            violate(format!("{name} began while another statement ran"));
        } else if self.depth != depth {
            violate(format!("{name} ran {} levels deep, and not {depth}", self.depth));
        }
        server(|server| server.statements.push(name));
        let answer = round_trip().await;
        self.is_busy = false;
        answer.map(|()| self.id)
    }

    /// Sends a statement that others may follow. It waits for [`Server::answer_queued`].
    pub(crate) fn queue(
        &mut self,
        name: &'static str,
        role: Role,
    ) -> impl Future<Output = Result<usize, Failure>> + use<> {
        if self.is_busy || (role != Role::Follower && server(|it| it.is_flying())) {
            violate(format!("{name} was sent as {role:?} while another statement ran"));
        }
        let (id, number) = server(|server| {
            server.statements.push(name);
            server.followers += usize::from(role == Role::Follower);
            server.queued += 1;
            (self.id, server.queued - 1)
        });
        poll_fn(move |cx| {
            let waker = cx.waker().clone();
            let (answer, _old) =
                server(|it| (it.answers.get(number).copied(), it.reader.replace(waker)));
            answer.map_or(Poll::Pending, |answer| Poll::Ready(answer.map(|()| id)))
        })
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        assert_unlocked("a connection was dropped");
        server(|server| server.open.remove(&self.id));
    }
}

impl Driver for Fake {
    type Connection = Connection;
    type Error = Failure;

    async fn connect(&self) -> Result<Connection, Failure> {
        round_trip().await.inspect_err(|_| server(|server| server.has_failed = true))?;
        server(|server| {
            server.opened += 1;
            server.open.insert(server.opened);
            Ok(Connection { id: server.opened, depth: 0, is_busy: false, needs_reset: false })
        })
    }

    fn reset(
        &self,
        connection: &mut Connection,
        _: Usage,
    ) -> Option<impl Future<Output = Result<(), Failure>>> {
        server(|server| server.needs_reset).then_some(async move {
            connection.needs_reset = false;
            Ok(())
        })
    }

    fn on_return(&self, connection: &mut Connection, _: &mut Return) {
        assert_unlocked("the driver was called");
        connection.needs_reset = server(|server| server.needs_reset);
    }

    fn is_closed(&self, connection: &Connection) -> bool {
        assert_unlocked("the driver was called");
        if connection.needs_reset {
            violate("a connection was lent before its reset".to_owned());
        }
        server(|server| server.dead.contains(&connection.id))
    }

    fn opened(&self, _: &Connection) -> Opened {
        let remote = server(|server| !server.has_no_remote).then(|| Arc::new(Self) as _);
        Opened { remote, idle_limit: None }
    }

    fn sqlstate(&self, failure: &Failure) -> Option<String> {
        (*failure == Failure::Cancelled).then(|| "57014".to_owned())
    }

    fn classify(&self, failure: &Failure) -> Fault {
        match failure {
            Failure::WrongPassword => Fault::Rejected,
            Failure::Lost => Fault::Disconnected,
            Failure::Refused | Failure::Cancelled => Fault::Other,
        }
    }
}

impl Transactional for Fake {
    async fn step(&self, connection: &mut Connection, step: Step) -> Result<(), Failure> {
        let (allowed, depth) = match step {
            Step::Begin { .. } => (connection.depth == 0, 1),
            Step::Savepoint { depth, .. } => (connection.depth == depth - 1, depth),
            Step::Commit => (connection.depth == 1, 0),
            Step::Release { depth } => (connection.depth == depth, depth - 1),
            Step::RollbackTo { depth } => (connection.depth >= depth, depth - 1),
            Step::Rollback => (true, 0),
            Step::Verify | Step::Flush | Step::ResetSession => (true, connection.depth),
        };
        if !allowed || connection.is_busy || server(|it| it.is_flying()) {
            violate(format!("{step:?} was sent {} levels deep", connection.depth));
        }
        connection.depth = depth;
        server(|server| server.has_rolled_back |= step == Step::Rollback);
        Ok(())
    }
}

impl Remote for Fake {
    fn cancel(&self) -> BoxFuture<'_, Result<(), BoxError>> {
        Box::pin(async {
            match server(|it| it.is_flying()) {
                true => Server::answer_queued(&[Err(Failure::Cancelled)]),
                false => Failure::answer(Err(Failure::Cancelled)),
            }
            Ok(())
        })
    }

    fn cut(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {})
    }
}
