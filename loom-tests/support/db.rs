//! The real pool over the fake driver, audited after every change.

use super::server::{Connection, Failure, Fake, server};
use super::{Lent, Scope, Task, scope, urgent, violate};
use crate::contract::{BoxFuture, Effect};
use crate::exec::Operation;
use crate::rt::{self, advance, unseen};
use crate::{Builder, Conn, ErrorKind, Pool, Status};
use futures::FutureExt;
use std::cell::RefCell;
use std::ops::Deref;
use std::rc::Rc;
use std::time::Duration;
use tokio::task::Id;

pub(crate) const CHECKOUT_TIMEOUT: Duration = Duration::from_secs(5);
pub(crate) const CLAIM_WITHIN: Duration = Duration::from_millis(600);
pub(crate) const GRACE: Duration = Duration::from_secs(1);

pub(crate) type Handle = Conn<Fake>;

#[derive(Clone)]
pub(crate) struct Db {
    pool: Pool<Fake>,
    records: Rc<RefCell<Records>>,
}

#[derive(Default)]
struct Records {
    /// The checkouts that have begun, and that the pool has not yet heard of.
    asking: Vec<(Option<Id>, &'static str)>,
    /// The rest, in the order in which it did.
    arrivals: Vec<&'static str>,
    last: Option<Status>,
    /// How many connections the pool may learn to keep for second checkouts.
    room: usize,
}

impl Deref for Db {
    type Target = Pool<Fake>;

    fn deref(&self) -> &Pool<Fake> {
        &self.pool
    }
}

impl Db {
    pub(crate) fn new(max_size: usize) -> Self {
        Self::with(|builder| builder.max_size(max_size))
    }

    /// A pool of one, unless `settings` says otherwise.
    pub(crate) fn with(settings: impl FnOnce(Builder<Fake>) -> Builder<Fake>) -> Self {
        let builder = Pool::builder(Fake).max_size(1).checkout_timeout(CHECKOUT_TIMEOUT);
        let builder = builder.guard_grace(GRACE).report_wait_after(None).report_hold_after(None);
        let db = Self { pool: settings(builder).build().unwrap(), records: Rc::default() };
        db.records.borrow_mut().last = Some(db.status());
        let audited = db.clone();
        rt::on_unlock(Some(Rc::new(move || audited.audit())));
        db
    }

    pub(crate) fn exhausted() -> (Self, Handle) {
        let db = Self::new(1);
        let held = db.take("holder");
        (db, held)
    }

    pub(crate) fn with_idle_connections(count: usize) -> Self {
        let db = Self::new(count);
        drop((0..count).map(|_| db.take("opener")).collect::<Vec<_>>());
        server(|server| server.served.clear());
        db.records.borrow_mut().arrivals.clear();
        db
    }

    /// Two idle connections, of which it may keep one back once a caller has asked twice.
    pub(crate) fn asked_twice() -> Self {
        let db = Self::with_idle_connections(2);
        db.records.borrow_mut().room = 1;
        db
    }

    /// An unscoped handle that needs no other thread's help.
    pub(crate) fn take(&self, name: &'static str) -> Handle {
        self.hold(name).finish().unwrap()
    }

    pub(crate) fn hold(&self, name: &'static str) -> Task<Result<Handle, ErrorKind>> {
        Task::new(self.clone().ask(name))
    }

    /// A scope that checks out and ends. It gives the number of the connection that it had.
    pub(crate) fn checkout(&self, name: &'static str) -> Task<Result<usize, ErrorKind>> {
        Task::new(scope(self.clone().ask(name).map(|conn| Ok(id(&conn?)))))
    }

    pub(crate) fn urgent_checkout(&self, name: &'static str) -> Task<Result<usize, ErrorKind>> {
        Task::new(urgent(scope(self.clone().ask(name).map(|conn| Ok(id(&conn?))))))
    }

    /// A scope that has its connection, and a handle to that.
    pub(crate) fn owner(&self) -> (Scope, Handle) {
        let mut owner = Scope::new();
        let conn = owner.enter(|| self.conn().now_or_never());
        (owner, conn.expect("a connection must be idle").unwrap())
    }

    /// One branch of a lent scope, which asks for the scope's connection.
    pub(crate) fn branch(&self, lent: &Lent) -> Task<Result<Handle, ErrorKind>> {
        Task::new(lent.run(self.clone().ask("branch")))
    }

    async fn ask(self, name: &'static str) -> Result<Handle, ErrorKind> {
        self.records.borrow_mut().asking.push((rt::task_id(), name));
        let conn = self.pool.conn().await.map_err(|error| error.kind())?;
        server(|server| server.served.push(name));
        Ok(conn)
    }

    pub(crate) fn served(&self) -> Vec<&'static str> {
        server(|server| server.served.clone())
    }

    pub(crate) fn assert_served_in_order(&self) {
        assert_eq!(self.served(), self.records.borrow().arrivals);
    }

    /// With everyone gone, each open connection must be idle in a slot of its own. Returns their
    /// numbers, and then checks that dropping the pool leaves no connection and no task.
    pub(crate) fn at_rest(self) -> Vec<usize> {
        let (status, open) = (unseen(|| self.status()), server(|server| server.open.clone()));
        let counts = (status.size, status.idle, status.waiting, status.written_off);
        assert_eq!(counts, (open.len(), open.len(), 0, 0), "{status:?}");
        assert!(status.size <= status.max_size, "{status:?}");
        rt::on_unlock(None);
        unseen(|| {
            drop(self);
            advance(Duration::from_secs(3600));
        });
        assert_eq!((server(|server| server.open.len()), rt::live_tasks()), (0, 0));
        open.into_iter().collect()
    }

    fn audit(&self) {
        let (status, mut records) = (self.status(), self.records.borrow_mut());
        let last = records.last.replace(status).unwrap_or(status);
        let is_news = status.waiting + status.in_use + status.closing
            > last.waiting + last.in_use + last.closing;
        if let Some(index) =
            records.asking.iter().position(|(task, _)| is_news && *task == rt::task_id())
        {
            let (_, name) = records.asking.remove(index);
            records.arrivals.push(name);
        }
        let may_hold_back = server(|it| it.has_failed || !it.dead.is_empty()) || status.paused;
        let reserve = self.companion().config().reserve.max(records.room);
        let has_room = status.size + reserve < status.max_size && !may_hold_back;
        let violation = if status.waiting > 0 && status.idle > reserve {
            "a waiter sleeps while a connection is idle"
        } else if has_room && status.waiting > status.connecting + status.checking {
            "a waiter sleeps while there is room to connect"
        } else if status.size > last.size && status.size > status.max_size {
            "the pool grew beyond max_size"
        } else if status.size > last.size && status.paused {
            "the pool grew while it was paused"
        } else {
            return;
        };
        violate(format!("{violation}: {status:?}"));
    }
}

/// The number of a connection that nobody else is using.
pub(crate) fn id(conn: &Handle) -> usize {
    unseen(|| conn.lock().now_or_never().unwrap().unwrap().id)
}

pub(crate) type Answer = Result<usize, ErrorKind>;

/// Statements, each of which answers with the number of the connection that ran it.
pub(crate) trait Statements {
    fn start(&self) -> Operation<Fake>;

    /// `depth` is how many transactions and savepoints it must find open.
    fn query_at(&self, name: &'static str, depth: usize) -> BoxFuture<'static, Answer> {
        let mut operation = self.start();
        Box::pin(async move {
            let sent = operation.send(move |connection| connection.run(name, depth).boxed());
            sent.await.map_err(|error| error.kind())
        })
    }

    fn query(&self, name: &'static str) -> Task<Answer> {
        Task::new(self.query_at(name, 0))
    }

    /// One that may travel in a flight. It is sent again after [`Failure::Refused`], once.
    fn pipelined(&self, name: &'static str) -> Task<Answer> {
        let mut operation = self.start().pipelined();
        Task::new(async move {
            let mut may_retry = true;
            loop {
                let start = move |connection: &mut Connection, role| connection.queue(name, role);
                match operation.pipeline(0, start, |_, answer| answer).await {
                    Some(Err(error))
                        if may_retry && error.driver_error() == Some(&Failure::Refused) =>
                    {
                        may_retry = false
                    }
                    Some(answer) => return answer.map_err(|error| error.kind()),
                    None => {}
                }
            }
        })
    }
}

impl Statements for Db {
    fn start(&self) -> Operation<Fake> {
        self.operation(Effect::Plain)
    }
}

impl Statements for Handle {
    fn start(&self) -> Operation<Fake> {
        self.operation(Effect::Plain)
    }
}

/// Holds a turn until the task is dropped, as a guard does.
pub(crate) fn guard(conn: &Handle) -> Task<()> {
    let conn = conn.clone();
    let hold = async move {
        let _guard = conn.lock().await.unwrap();
        std::future::pending().await
    };
    Task::new(hold).pending()
}

/// Takes a turn and ends it. Its name counts as a statement.
pub(crate) fn turn(conn: &Handle, name: &'static str) -> Task<Answer> {
    let conn = conn.clone();
    Task::new(async move {
        let mut guard = conn.lock().await.map_err(|error| error.kind())?;
        Ok(guard.run(name, 0).await.unwrap())
    })
}

pub(crate) fn statements() -> Vec<&'static str> {
    server(|server| server.statements.clone())
}
