//! One connection: its transactions, its reset, and preparing statements on it.

use super::cache::{Cache, Prepared};
use super::canceller::Canceller;
use super::error::{Cause, PostgresError};
use super::io::Io;
use crate::driver::{Step, Usage};
use crate::drivers::postgres_rules::{FIND_PREPARED, Seen};
use crate::drivers::sql::Reading;
use futures::channel::mpsc;
use futures::future::try_join;
use futures::{Stream, StreamExt};
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll};
use std::time::Duration;
use tokio_postgres::{Client, Notification, Statement};

/// One PostgreSQL connection. It dereferences to a [`tokio_postgres::Client`].
pub struct PostgresConnection {
    pub(super) client: Client,
    pub(super) io: Io,
    pub(super) cache: Cache,
    /// `None` behind a pooler. It fails once an owner has run `DEALLOCATE ALL` or
    /// `DISCARD ALL`, which also drop statements that the client hides, so the connection is closed.
    find_prepared: Option<Statement>,
    pub(super) seen: Seen,
    /// Tells it from the others, since an operation may move to another between its steps.
    pub(super) number: u64,
}

impl PostgresConnection {
    pub(super) async fn open(client: Client, io: Io, cache: usize) -> Result<Self, PostgresError> {
        static OPENED: AtomicU64 = AtomicU64::new(0);
        let find_prepared = match io.is_behind_pooler() {
            true => io.setting_up(async { None }).await,
            false => Some(io.setting_up(client.prepare(FIND_PREPARED)).await?),
        };
        Ok(Self {
            client,
            io,
            cache: Cache::new(cache),
            find_prepared,
            seen: Seen::default(),
            number: OPENED.fetch_add(1, Ordering::Relaxed),
        })
    }

    /// A way to stop this connection's statements from elsewhere, while its owner has it.
    pub fn canceller(&self) -> Canceller {
        self.io.canceller()
    }

    /// What `LISTEN` receives from now on. Use it on a [detached](crate::Conn::detach) connection.
    ///
    /// The stream ends when the connection closes or is reset, or when this is called again.
    /// Notifications queue without limit until they are read.
    pub fn notifications(&mut self) -> Notifications {
        let (sender, receiver) = mpsc::unbounded();
        let mut listener = self.io.mailbox.listener.lock();
        *listener = Some(sender).filter(|_| !self.io.heard.is_ended());
        Notifications(receiver)
    }

    /// Waits until the server has answered all that was asked.
    pub(super) async fn settle(&mut self) -> Result<(), tokio_postgres::Error> {
        if self.io.settle().await { Ok(()) } else { self.client.batch_execute("").await }
    }

    pub(super) async fn step(&mut self, step: Step) -> Result<(), PostgresError> {
        self.seen.note_step(step);
        self.settle().await?;
        self.set_cache_aside_if_outdated();
        if !self.io.take_step(step)? {
            return Ok(());
        }
        if step == Step::ResetSession {
            self.forget_owner();
        }
        let result = self.client.batch_execute(&self.io.sql(step)).await;
        if result.is_err() && self.io.has_skipped_commit(step) {
            self.client.batch_execute("ROLLBACK").await?;
        }
        result.map_err(|error| self.explain(error))
    }

    pub(super) fn defer_reset(&mut self, usage: Usage, timeout: Duration) -> bool {
        let is_deferred = self.io.defer_reset(usage, timeout);
        if is_deferred {
            self.forget_owner();
        }
        is_deferred
    }

    pub(super) async fn reset(&mut self, usage: Usage) -> Result<(), tokio_postgres::Error> {
        self.settle().await?;
        self.forget_owner();
        let (client, sql) = (&self.client, self.io.reset_sql());
        match self.find_prepared.as_ref().filter(|_| !usage.is_plain()) {
            None if sql.is_empty() => {}
            None => client.batch_execute(&sql).await?,
            Some(find) => {
                // Each request is queued at its first poll, so both travel in one flight.
                let ((), found) =
                    try_join(client.batch_execute(&sql), client.query(find, &[])).await?;
                for row in found {
                    client.batch_execute(row.try_get(0)?).await?;
                }
            }
        }
        Ok(())
    }

    fn forget_owner(&mut self) {
        self.expire_caches();
        self.seen.note_reset();
        if self.seen.take_outdated() {
            self.client.clear_type_cache();
        }
        self.cache.session_was_reset();
    }

    /// Prepares a statement and puts it in the cache.
    pub(super) async fn learn(&mut self, sql: String) -> Result<(), PostgresError> {
        self.seen.note_opening();
        let statement = self.client.prepare(&sql).await?;
        // The columns of an unnamed statement are described each time that it runs.
        let prepared = match self.find_prepared {
            Some(_) => Prepared::Named(statement),
            None => {
                Prepared::Unnamed { sql: sql.as_str().into(), types: statement.params().into() }
            }
        };
        self.cache.insert(self.io.cache_key(&sql).unwrap_or(sql), prepared);
        Ok(())
    }

    /// Takes note of a statement that is about to be sent.
    pub(super) fn note(&mut self, reading: Reading) {
        self.seen.note(reading);
        self.io.expect_statement();
        self.set_cache_aside_if_outdated();
    }

    /// Forgets what was cached before the schema last changed, or too long ago.
    pub(super) fn expire_caches(&mut self) {
        if self.cache.expire(self.io.generation()) {
            self.client.clear_type_cache();
        }
    }

    fn set_cache_aside_if_outdated(&mut self) {
        if self.seen.take_outdated() {
            self.cache.names_changed();
            self.client.clear_type_cache();
        }
    }

    pub(super) fn explain(&self, error: tokio_postgres::Error) -> PostgresError {
        if self.seen.asked_read_only { Cause::WhileReadOnly(error).into() } else { error.into() }
    }
}

impl Deref for PostgresConnection {
    type Target = Client;

    fn deref(&self) -> &Client {
        if !self.cache.is_of(self.io.generation()) {
            self.client.clear_type_cache();
        }
        self.io.expose();
        &self.client
    }
}

impl DerefMut for PostgresConnection {
    fn deref_mut(&mut self) -> &mut Client {
        self.expire_caches();
        self.io.expose();
        &mut self.client
    }
}

impl fmt::Debug for PostgresConnection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PostgresConnection").finish_non_exhaustive()
    }
}

/// The stream of [`PostgresConnection::notifications`].
#[derive(Debug)]
pub struct Notifications(mpsc::UnboundedReceiver<Notification>);

impl Stream for Notifications {
    type Item = Notification;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Notification>> {
        self.0.poll_next_unpin(cx)
    }
}
