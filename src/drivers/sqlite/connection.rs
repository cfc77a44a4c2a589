//! A blocking connection, used from async code.

use super::database::Database;
use crate::BoxError;
use crate::driver::{BoxFuture, Remote, Step};
use rusqlite::{Connection, InterruptHandle, ffi};
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use tokio::sync::{Mutex, watch};
use tokio::task::spawn_blocking;

/// One SQLite connection.
pub struct SqliteConnection(Arc<Shared>);

struct Shared {
    /// Taken before a call is spawned, so calls run in order even if their callers have gone.
    session: Arc<Mutex<Option<Session>>>,
    interrupt: watch::Sender<InterruptHandle>,
    is_closed: AtomicBool,
}

struct Session {
    raw: Connection,
    /// The depth of the transaction or savepoint that turned `query_only` on.
    read_only_from: Option<usize>,
}

impl SqliteConnection {
    pub(super) async fn open(database: Database) -> rusqlite::Result<Self> {
        let raw = unblock(move || database.open()).await?;
        let interrupt = watch::Sender::new(raw.get_interrupt_handle());
        let session = Arc::new(Mutex::new(Some(Session { raw, read_only_from: None })));
        Ok(Self(Arc::new(Shared { session, interrupt, is_closed: AtomicBool::new(false) })))
    }

    /// Runs `f` with rusqlite's connection, on a blocking thread.
    ///
    /// Cancelling does not stop `f` once it has been started, and later calls wait for it.
    pub async fn call<T, F>(&mut self, f: F) -> rusqlite::Result<T>
    where
        T: Send + 'static,
        F: FnOnce(&mut Connection) -> rusqlite::Result<T> + Send + 'static,
    {
        self.with_session(|session| f(&mut session.raw)).await
    }

    pub(super) async fn step(&mut self, step: Step) -> rusqlite::Result<()> {
        self.with_session(move |session| session.step(step)).await
    }

    pub(super) async fn reopen(&mut self, database: Database) -> rusqlite::Result<()> {
        let (shared, mut slot) = (self.0.clone(), self.0.session.clone().lock_owned().await);
        let reopen = move || {
            let old = slot.take().ok_or_else(closed)?.raw;
            if !old.is_autocommit() {
                old.execute_batch("ROLLBACK")?;
            }
            let raw = database.replace(Some(old))?;
            shared.interrupt.send_replace(raw.get_interrupt_handle());
            *slot = Some(Session { raw, read_only_from: None });
            Ok(())
        };
        unblock(reopen).await
    }

    /// `None` while a call is running.
    pub(super) fn in_transaction(&self) -> Option<bool> {
        Some(!self.0.session.try_lock().ok()?.as_ref()?.raw.is_autocommit())
    }

    pub(super) fn is_closed(&self) -> bool {
        self.0.is_closed.load(Ordering::Acquire)
    }

    pub(super) fn remote(&self) -> Arc<dyn Remote> {
        self.0.clone()
    }

    async fn with_session<T: Send + 'static>(
        &self,
        f: impl FnOnce(&mut Session) -> rusqlite::Result<T> + Send + 'static,
    ) -> rusqlite::Result<T> {
        let mut slot = self.0.session.clone().lock_owned().await;
        let call = move || {
            let session = slot.as_mut().ok_or_else(closed)?;
            let result = f(session);
            // Here and not at ROLLBACK, since SQLite may also end a transaction by itself.
            if session.raw.is_autocommit() {
                session.allow_writes_from(1)?;
            }
            result
        };
        unblock(call).await
    }
}

impl Session {
    fn step(&mut self, step: Step) -> rusqlite::Result<()> {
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
            Step::Verify if self.raw.is_autocommit() => {
                Err(failure(ffi::SQLITE_ABORT, "the transaction has ended"))
            }
            _ => self.raw.execute_batch(&step.sql()),
        }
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

impl Remote for Shared {
    fn cancel(&self) -> BoxFuture<'_, Result<(), BoxError>> {
        // It only affects statements that are running now.
        self.interrupt.borrow().interrupt();
        Box::pin(async { Ok(()) })
    }

    fn cut(&self) -> BoxFuture<'_, ()> {
        self.is_closed.store(true, Ordering::Release);
        self.interrupt.borrow().interrupt();
        Box::pin(async {
            let session = self.session.lock().await.take();
            drop(spawn_blocking(move || drop(session)).await);
        })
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

fn closed() -> rusqlite::Error {
    failure(ffi::SQLITE_MISUSE, "the pool has closed this connection")
}

fn failure(code: i32, message: &str) -> rusqlite::Error {
    rusqlite::Error::SqliteFailure(ffi::Error::new(code), Some(message.to_owned()))
}
