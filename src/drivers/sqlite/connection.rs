//! A blocking connection, used from async code.

use super::database::Database;
use super::ends::Ends;
use super::sandbox::Original;
use super::writers::WriteTurn;
use crate::BoxError;
use crate::driver::{Activity, BoxFuture, Effect, Remote, Step, Traffic};
use crate::drivers::sql::latest::Latest;
use crate::drivers::sql::{Dialect, Reading};
use rusqlite::{Connection, InterruptHandle, ffi};
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use tokio::sync::{Mutex, watch};
use tokio::task::spawn_blocking;

const COMMITTED_UNSEEN: &str = "the transaction was ended under call() or lock(), and what ran in it until then may be committed";

/// One SQLite connection.
pub struct SqliteConnection(Arc<Shared>);

struct Shared {
    /// Taken before a call is spawned, so calls run in order even if their callers have gone.
    session: Arc<Mutex<Option<Session>>>,
    interrupt: watch::Sender<InterruptHandle>,
    is_closed: AtomicBool,
    /// SQLite's own interrupt does not reach a call that waits for its turn to write.
    is_cancelled: AtomicBool,
    database: Database,
    latest: Latest,
    /// As of the latest call's end.
    in_transaction: AtomicBool,
}

struct Session {
    raw: Connection,
    /// The depth of the transaction or savepoint that turned `query_only` on.
    read_only_from: Option<usize>,
    /// After `raw`, so that a close frees SQLite's lock first.
    write_turn: Option<WriteTurn>,
    /// A write may be for a temporary or an attached database, which other writers do not lock.
    has_other_database: bool,
    /// A write has run, though it may have changed no row.
    has_written: bool,
    /// The last rowid and the total of changes that a sandbox's earlier owners have left.
    inherited: (i64, u64),
    /// Since the pool's latest transaction began.
    ends: Ends,
    /// Only in a sandboxed pool.
    original: Option<Original>,
}

impl SqliteConnection {
    pub(super) async fn open(database: Database) -> rusqlite::Result<Self> {
        let opener = database.clone();
        let session = unblock(move || Session::new(opener.open()?)).await?;
        let interrupt = watch::Sender::new(session.raw.get_interrupt_handle());
        let session = Arc::new(Mutex::new(Some(session)));
        let (is_closed, is_cancelled, latest, in_transaction) = Default::default();
        Ok(Self(Arc::new(Shared {
            session,
            interrupt,
            is_closed,
            is_cancelled,
            database,
            latest,
            in_transaction,
        })))
    }

    /// Runs `f` with rusqlite's connection, on a blocking thread.
    ///
    /// Cancelling does not stop `f` once it has been started, and later calls wait for it.
    pub async fn call<T, F>(&mut self, f: F) -> rusqlite::Result<T>
    where
        T: Send + 'static,
        F: FnOnce(&mut Connection) -> rusqlite::Result<T> + Send + 'static,
    {
        self.note_statement("");
        self.with_session(|session, _| f(&mut session.raw)).await
    }

    /// Like `call`, for statements whose text has been read.
    pub(super) async fn statement<T: Send + 'static>(
        &mut self,
        sql: String,
        reading: Reading,
        f: impl FnOnce(&mut Connection, &str) -> rusqlite::Result<T> + Send + 'static,
    ) -> rusqlite::Result<T> {
        self.note_statement(&sql);
        let call = move |session: &mut Session, shared: &Shared| {
            session.has_other_database |= opens_other_database(reading);
            session.has_written |= reading.writes;
            if reading.writes && session.has_other_database {
                shared.database.writers.pass_by();
            } else if reading.writes {
                session.take_write_turn(shared)?;
            }
            f(&mut session.raw, &sql)
        };
        self.with_session(call).await
    }

    /// Whether nothing on this connection has left the rowid or the count that a statement reads.
    pub(super) async fn lacks_state(&mut self, reading: Reading) -> rusqlite::Result<bool> {
        let look = move |Session { raw, has_written, inherited, .. }: &mut Session, _: &Shared| {
            Ok((reading.reads_id && raw.last_insert_rowid() == inherited.0)
                || (reading.reads_counts && !*has_written && raw.total_changes() == inherited.1))
        };
        self.with_session(look).await
    }

    pub(super) async fn step(&mut self, step: Step) -> rusqlite::Result<()> {
        self.with_session(move |session, shared| session.step(step, shared)).await
    }

    pub(super) async fn reopen(&mut self) -> rusqlite::Result<()> {
        let (shared, mut slot) = (self.0.clone(), self.0.session.clone().lock_owned().await);
        let reopen = move || {
            let Session { raw: old, write_turn, .. } = slot.take().ok_or_else(closed)?;
            if !old.is_autocommit() {
                old.execute_batch("ROLLBACK")?;
            }
            drop(write_turn);
            shared.in_transaction.store(false, Ordering::Relaxed);
            let raw = shared.database.replace(Some(old))?;
            shared.interrupt.send_replace(raw.get_interrupt_handle());
            *slot = Some(Session::new(raw)?);
            Ok(())
        };
        unblock(reopen).await
    }

    /// `None` while a call is running.
    pub(super) fn in_transaction(&self) -> Option<bool> {
        Some(!self.0.session.try_lock().ok()?.as_ref()?.raw.is_autocommit())
    }

    /// An empty text says that none is known.
    pub(super) fn note_statement(&self, sql: &str) {
        self.0.latest.note(sql);
    }

    pub(super) fn is_closed(&self) -> bool {
        self.0.is_closed.load(Ordering::Acquire)
    }

    pub(super) fn remote(&self) -> Arc<dyn Remote> {
        self.0.clone()
    }

    async fn with_session<T: Send + 'static>(
        &self,
        f: impl FnOnce(&mut Session, &Shared) -> rusqlite::Result<T> + Send + 'static,
    ) -> rusqlite::Result<T> {
        let (shared, mut slot) = (self.0.clone(), self.0.session.clone().lock_owned().await);
        shared.is_cancelled.store(false, Ordering::Release);
        let call = move || {
            let session = slot.as_mut().ok_or_else(closed)?;
            let (result, ends) = Ends::during(|| f(session, &shared));
            session.ends.add(ends);
            shared.in_transaction.store(!session.raw.is_autocommit(), Ordering::Relaxed);
            // Here and not at ROLLBACK, since SQLite may also end a transaction by itself.
            if session.raw.is_autocommit() {
                session.write_turn = None;
                session.allow_writes_from(1)?;
            }
            result
        };
        unblock(call).await
    }
}

impl Session {
    fn new(mut raw: Connection) -> rusqlite::Result<Self> {
        Ends::install(&mut raw)?;
        let ends = Ends::default();
        Ok(Self {
            raw,
            read_only_from: None,
            write_turn: None,
            has_other_database: false,
            has_written: false,
            inherited: (0, 0),
            ends,
            original: None,
        })
    }

    /// A transaction that is open already has its lock, or is not one that the pool can queue.
    fn take_write_turn(&mut self, shared: &Shared) -> rusqlite::Result<()> {
        if self.raw.is_autocommit() && self.write_turn.is_none() {
            let Database { writers, busy_timeout, .. } = &shared.database;
            let is_cancelled = || shared.is_cancelled.load(Ordering::Acquire);
            self.write_turn = Some(writers.take_turn(*busy_timeout, is_cancelled)?);
        }
        Ok(())
    }

    /// A hook of the user's replaces the driver's, so silence proves nothing.
    fn verify(&self) -> rusqlite::Result<()> {
        let has_ended = self.ends.rolled_back || self.raw.is_autocommit();
        if self.ends.committed || (has_ended && !self.ends.rolled_back) {
            Err(failure(ffi::SQLITE_ABORT, COMMITTED_UNSEEN))
        } else if has_ended {
            Err(failure(ffi::SQLITE_ABORT, "the transaction has ended"))
        } else {
            Ok(())
        }
    }

    fn step(&mut self, step: Step, shared: &Shared) -> rusqlite::Result<()> {
        if let Step::Begin { read_only, .. } = step {
            self.ends = Ends::default();
            if !read_only {
                self.take_write_turn(shared)?;
            }
        }
        match step {
            Step::Begin { read_only: true, .. } => self.begin("BEGIN", 1, true),
            // Taking the write lock now lets the busy timeout apply. An upgrade would fail at once.
            Step::Begin { .. } => self.begin("BEGIN IMMEDIATE", 1, false),
            Step::Savepoint { depth, read_only, .. } => {
                self.begin(&format!("SAVEPOINT scopepool_{depth}"), depth, read_only)
            }
            Step::Release { depth, .. } | Step::RollbackTo { depth, .. } => {
                self.allow_writes_from(depth)?;
                self.raw.execute_batch(&step.sql())
            }
            Step::Verify => self.verify(),
            Step::ResetSession => self.reset_in_transaction(),
            _ => self.raw.execute_batch(&step.sql()),
        }
    }

    fn reset_in_transaction(&mut self) -> rusqlite::Result<()> {
        match &self.original {
            Some(original) => original.restore(&self.raw)?,
            None => self.original = Some(Original::read(&self.raw)?),
        }
        self.inherited = (self.raw.last_insert_rowid(), self.raw.total_changes());
        self.has_written = false;
        Ok(())
    }

    fn begin(&mut self, sql: &str, depth: usize, read_only: bool) -> rusqlite::Result<()> {
        self.raw.execute_batch(sql)?;
        if read_only
            && !self.raw.pragma_query_value(None, "query_only", |row| row.get::<_, bool>(0))?
        {
            self.raw.pragma_update(None, "query_only", true)?;
            self.read_only_from = Some(depth);
        }
        Ok(())
    }

    fn allow_writes_from(&mut self, depth: usize) -> rusqlite::Result<()> {
        if self.read_only_from.is_some_and(|from| from >= depth) {
            self.raw.pragma_update(None, "query_only", false)?;
            self.read_only_from = None;
        }
        Ok(())
    }
}

impl Shared {
    /// It only affects calls that are under way now.
    fn stop(&self) {
        self.is_cancelled.store(true, Ordering::Release);
        self.database.writers.interrupt();
        self.interrupt.borrow().interrupt();
    }
}

impl Remote for Shared {
    fn cancel(&self) -> BoxFuture<'_, Result<(), BoxError>> {
        self.stop();
        Box::pin(async { Ok(()) })
    }

    fn cut(&self) -> BoxFuture<'_, ()> {
        self.is_closed.store(true, Ordering::Release);
        self.stop();
        Box::pin(async {
            let session = self.session.lock().await.take();
            drop(spawn_blocking(move || drop(session)).await);
        })
    }

    fn activity(&self) -> Activity {
        // Each call has a clone, from when it asks for the session until it is done.
        let traffic =
            if Arc::strong_count(&self.session) > 1 { Traffic::Awaiting } else { Traffic::Quiet };
        let in_transaction = Some(self.in_transaction.load(Ordering::Relaxed));
        Activity { traffic, in_transaction, ..Activity::default() }
    }

    fn statement(&self) -> Option<String> {
        self.latest.show(Dialect::Sqlite)
    }
}

impl fmt::Debug for SqliteConnection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SqliteConnection").finish_non_exhaustive()
    }
}

/// A panic in `work` goes on in the caller, as if it had run there.
async fn unblock<T: Send + 'static>(
    work: impl FnOnce() -> rusqlite::Result<T> + Send + 'static,
) -> rusqlite::Result<T> {
    spawn_blocking(work).await.unwrap_or_else(|error| match error.try_into_panic() {
        Ok(panic) => std::panic::resume_unwind(panic),
        Err(_) => Err(failure(ffi::SQLITE_ABORT, "the runtime is shutting down")),
    })
}

/// Whether it attaches a database, or makes a temporary table.
pub(super) fn opens_other_database(reading: Reading) -> bool {
    reading.effect == Effect::Session && reading.changes_names
}

fn closed() -> rusqlite::Error {
    failure(ffi::SQLITE_MISUSE, "the pool has closed this connection")
}

pub(super) fn is_committed_unseen(error: &rusqlite::Error) -> bool {
    matches!(error, rusqlite::Error::SqliteFailure(_, Some(words)) if words == COMMITTED_UNSEEN)
}

pub(super) fn failure(code: i32, message: &str) -> rusqlite::Error {
    rusqlite::Error::SqliteFailure(ffi::Error::new(code), Some(message.to_owned()))
}
