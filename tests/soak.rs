//! A bounded soak on several threads. Memory must stay flat through cancellations and leaks.
//!
//! It is a target of its own, so that the allocator counts nothing else.

use cap::Cap;
use scopepool::driver::{BoxFuture, Effect, Fault, Opened, Remote, Step, Transactional, Usage};
use scopepool::{BoxError, Conn, Driver, Error, Pool, scope};
use std::alloc::System;
use std::future::poll_fn;
use std::io::{self, ErrorKind::ConnectionReset, ErrorKind::ResourceBusy};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::time::Duration;
use tokio::runtime::Handle;
use tokio::task::yield_now;
use tokio::time::{sleep, timeout};

#[global_allocator]
static ALLOCATOR: Cap<System> = Cap::new(System, usize::MAX);

const WORKERS: usize = 16;
const OPERATIONS_PER_WORKER: usize = 200;
const ROUNDS: usize = 12;
const WARM_UP_ROUNDS: usize = 3;
const MAX_SIZE: usize = 8;
/// Under three bytes for each operation between the readings. The reaper's table of tasks and tokio's
/// queues come and go within it.
const ALLOWED_GROWTH: usize = 48 * 1024;
/// Generous, because it only turns a hang into a failure.
const PATIENCE: Duration = Duration::from_secs(120);

/// Every transaction writes two halves, so one that commits an odd number was torn.
#[derive(Default)]
struct Totals {
    committed: AtomicU64,
    torn: AtomicU64,
    acknowledged: AtomicU64,
    hooks_run: AtomicU64,
}

struct Memory(Arc<Totals>);

struct Session {
    /// How many halves there were at the start of each open level.
    levels: Vec<u64>,
    halves: u64,
}

impl Driver for Memory {
    type Connection = Session;
    type Error = io::Error;

    async fn connect(&self) -> io::Result<Session> {
        yield_now().await;
        Ok(Session { levels: Vec::new(), halves: 0 })
    }

    fn ping(&self, _: &mut Session) -> Option<impl Future<Output = io::Result<()>>> {
        Some(async move {
            yield_now().await;
            Ok(())
        })
    }

    fn reset(
        &self,
        session: &mut Session,
        _: Usage,
    ) -> Option<impl Future<Output = io::Result<()>>> {
        self.ping(session)
    }

    fn opened(&self, _: &Session) -> Opened {
        let mut opened = Opened::default();
        opened.remote = Some(Arc::new(AlwaysAnswers));
        opened
    }

    fn classify(&self, error: &io::Error) -> Fault {
        if error.kind() == ResourceBusy { Fault::Conflict } else { Fault::Disconnected }
    }
}

impl Transactional for Memory {
    async fn step(&self, session: &mut Session, step: Step) -> io::Result<()> {
        yield_now().await;
        match step {
            Step::Begin { .. } | Step::Savepoint { .. } => session.levels.push(session.halves),
            Step::Release { depth, .. } => session.levels.truncate(depth - 1),
            Step::RollbackTo { depth, .. } => {
                session.halves = session.levels.split_off(depth - 1)[0];
            }
            Step::Commit | Step::Rollback => {
                if step == Step::Commit {
                    let total = if session.halves == 2 { &self.0.committed } else { &self.0.torn };
                    total.fetch_add(1, Relaxed);
                }
                session.levels.clear();
                session.halves = 0;
            }
            _ => {}
        }
        Ok(())
    }
}

struct AlwaysAnswers;

impl Remote for AlwaysAnswers {
    fn cancel(&self) -> BoxFuture<'_, Result<(), BoxError>> {
        Box::pin(async { Ok(()) })
    }

    fn cut(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {})
    }
}

#[derive(Clone)]
struct App {
    pool: Pool<Memory>,
    totals: Arc<Totals>,
    /// Leaks live until the round ends. A true leak would be the test's growth, not the pool's.
    leaked: Arc<Mutex<Vec<Box<dyn Send>>>>,
}

impl App {
    async fn statement(&self, halves: u64) -> Result<(), Error> {
        let mut operation = self.pool.operation(Effect::Plain);
        let sent = operation.send(move |session| {
            Box::pin(async move {
                yield_now().await;
                session.halves += halves;
                match fastrand::u32(..200) {
                    0 => Err(ConnectionReset.into()),
                    1 => Err(ResourceBusy.into()),
                    _ => Ok(()),
                }
            })
        });
        sent.await
    }

    async fn transfer(self) -> Result<(), Error> {
        let body = || async {
            let totals = self.totals.clone();
            self.pool.after_commit(async move { _ = totals.hooks_run.fetch_add(1, Relaxed) })?;
            let savepoint = self.pool.transaction(|| self.statement(1));
            tokio::try_join!(self.statement(1), savepoint).map(drop)
        };
        self.pool.transaction(body).await?;
        self.totals.acknowledged.fetch_add(1, Relaxed);
        Ok(())
    }

    async fn share_scope(self) -> Result<(), Error> {
        let guest = scopepool::spawn(scopepool::lend().run(self.clone().transfer()));
        let outcome = self.statement(0).await;
        if fastrand::bool() {
            guest.abort();
        }
        assert!(!guest.await.is_err_and(|error| error.is_panic()));
        outcome
    }

    async fn leak_handle(self) -> Result<(), Error> {
        let conn: Conn<Memory> = self.pool.conn().await?;
        self.leak(conn);
        Ok(())
    }

    async fn leak_guard(self) -> Result<(), Error> {
        let conn = self.pool.conn().await?;
        let mut holder = Box::pin(async move {
            let _guard = conn.lock().await;
            std::future::pending::<()>().await;
        });
        poll_at_most(1, &mut holder).await;
        self.leak(holder);
        Ok(())
    }

    /// Only the reaper can tell that this one is over.
    async fn leak_scope(self) -> Result<(), Error> {
        let mut whole = Box::pin(scope(self.clone().transfer()));
        poll_at_most(4, &mut whole).await;
        self.leak(whole);
        Ok(())
    }

    fn leak(&self, value: impl Send + 'static) {
        self.leaked.lock().unwrap().push(Box::new(value));
    }

    async fn operate(self) {
        _ = match fastrand::u32(..1000) {
            0 => self.leak_scope().await,
            1..4 => scope(self.leak_guard()).await,
            4..50 => scope(self.leak_handle()).await,
            50..200 => self.statement(0).await,
            200..400 => scope(self.share_scope()).await,
            400..700 => self.transfer().await,
            _ => return poll_at_most(fastrand::u32(1..14), Box::pin(self.transfer())).await,
        };
    }

    async fn work(self) {
        for _ in 0..OPERATIONS_PER_WORKER {
            let task = scopepool::spawn(self.clone().operate());
            if fastrand::u32(..10) == 0 {
                yield_now().await;
                task.abort();
            }
            assert!(!task.await.is_err_and(|error| error.is_panic()));
        }
    }

    /// Returns once the pool has taken back all that the round leaked.
    async fn round(&self) {
        let workers: Vec<_> = (0..WORKERS).map(|_| tokio::spawn(self.clone().work())).collect();
        for worker in workers {
            worker.await.unwrap();
        }
        let is_at_rest = |status: scopepool::Status| status.idle == status.size;
        while !is_at_rest(self.pool.status()) {
            sleep(Duration::from_millis(5)).await;
        }
        *self.leaked.lock().unwrap() = Vec::new();
        // A lease's timer keeps it until the next tick. In the end only the keeper is left.
        while Handle::current().metrics().num_alive_tasks() > 1 {
            sleep(Duration::from_millis(5)).await;
        }
        // Finished tasks are forgotten in batches, and a batch of large ones would blur the reading.
        for _ in 0..OPERATIONS_PER_WORKER {
            scopepool::spawn(async {}).await.unwrap();
        }
    }
}

async fn poll_at_most(mut polls: u32, mut future: impl Future + Unpin) {
    poll_fn(|cx| {
        polls -= 1;
        let is_over = std::pin::Pin::new(&mut future).poll(cx).is_ready() || polls == 0;
        if is_over { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn memory_stays_flat_through_cancellations_and_leaks() {
    let totals = Arc::new(Totals::default());
    let builder = Pool::builder(Memory(totals.clone())).max_size(MAX_SIZE);
    let pool = builder.guard_grace(Duration::from_millis(5)).build().unwrap();
    let app = App { pool: pool.clone(), totals: totals.clone(), leaked: Arc::default() };

    let mut allocated = [0; ROUNDS];
    for after_round in &mut allocated {
        let ended = timeout(PATIENCE, app.round()).await;
        assert!(ended.is_ok(), "a round hangs: {}", pool.snapshot());
        *after_round = ALLOCATOR.allocated();
    }
    let status = pool.status();
    timeout(PATIENCE, pool.close()).await.unwrap();

    let [committed, torn, acknowledged, hooks_run] =
        [&totals.committed, &totals.torn, &totals.acknowledged, &totals.hooks_run]
            .map(|total| total.load(Relaxed));
    println!(
        "{} operations, {committed} commits, {} retries, {} leaks; bytes after each round: {allocated:?}",
        ROUNDS * WORKERS * OPERATIONS_PER_WORKER,
        status.retries,
        status.leaks
    );
    assert_eq!(torn, 0);
    assert!(0 < acknowledged && acknowledged <= hooks_run && hooks_run <= committed);
    assert!(status.leaks > 0 && status.retries > 0, "the soak missed its aim: {status:?}");
    // The least of several rounds, since a leak raises the floor and noise only adds to it.
    let floor = |rounds: &[usize]| *rounds.iter().min().unwrap();
    let early = floor(&allocated[WARM_UP_ROUNDS..2 * WARM_UP_ROUNDS]);
    let late = floor(&allocated[ROUNDS - WARM_UP_ROUNDS..]);
    assert!(late <= early + ALLOWED_GROWTH, "memory grew from {early} to {late} bytes");
}
