//! One connection: its transactions, and preparing statements on it.

use super::cache::{Cache, Prepared};
use super::canceller::Canceller;
use super::error::{Cause, PostgresError};
use super::io::Io;
use super::reset::EarlyReset;
use crate::driver::{Effect, Step};
use crate::drivers::postgres_rules::{FIND_PREPARED, Seen};
use crate::drivers::sql::Reading;
use futures::channel::mpsc;
use futures::{Stream, StreamExt};
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll};
use tokio_postgres::{Client, Notification, SimpleQueryMessage, Statement};

/// One PostgreSQL connection. It dereferences to a [`tokio_postgres::Client`].
pub struct PostgresConnection {
    pub(super) client: Client,
    pub(super) io: Io,
    pub(super) cache: Cache,
    /// `None` behind a transaction pooler. It fails once an owner has run `DEALLOCATE ALL` or
    /// `DISCARD ALL`, which also drop statements that the client hides, so the connection is closed.
    pub(super) find_prepared: Option<Statement>,
    pub(super) early_reset: EarlyReset,
    /// One of the pool's transactions may be open.
    pub(super) in_transaction: bool,
    /// One that the owner began by hand may be open.
    pub(super) in_raw_transaction: bool,
    pub(super) seen: Seen,
    /// Tells it from the others, since an operation may move to another between its steps.
    pub(super) number: u64,
}

impl PostgresConnection {
    pub(super) async fn open(
        client: Client,
        io: Io,
        cache: usize,
        transaction_pooling: bool,
    ) -> Result<Self, PostgresError> {
        static OPENED: AtomicU64 = AtomicU64::new(0);
        let find_prepared = match transaction_pooling {
            true => None,
            false => Some(io.setting_up(client.prepare(FIND_PREPARED)).await?),
        };
        Ok(Self {
            client,
            io,
            cache: Cache::new(cache),
            find_prepared,
            early_reset: EarlyReset::No,
            in_transaction: false,
            in_raw_transaction: false,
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
        self.io.listener.send_replace(Some(sender));
        Notifications(receiver)
    }

    pub(super) async fn step(&mut self, step: Step) -> Result<(), PostgresError> {
        if matches!(step, Step::Begin { .. }) && self.is_in_raw_transaction().await? {
            return Err(Cause::RawTransactionOpen.into());
        }
        self.seen.note_step(step);
        self.io.before(step);
        self.set_cache_aside_if_outdated();
        if step == Step::Verify {
            self.check_connection().await?;
            return self.io.verify();
        }
        self.in_transaction = true;
        let result = self.send(async |client| client.batch_execute(&step.sql()).await).await;
        // A COMMIT that fails ends the transaction too.
        self.in_transaction = !matches!(step, Step::Commit | Step::Rollback);
        self.io.after(step);
        result.map_err(|error| self.explain(error))
    }

    /// A second BEGIN only warns, and its COMMIT would end both.
    async fn is_in_raw_transaction(&mut self) -> Result<bool, tokio_postgres::Error> {
        if self.in_raw_transaction {
            // The two are equal only in a transaction's first statement.
            let answer = self.simple_query("SELECT WHERE now() <> statement_timestamp()").await?;
            self.in_raw_transaction =
                answer.iter().any(|message| matches!(message, SimpleQueryMessage::Row(_)));
        }
        Ok(self.in_raw_transaction)
    }

    /// Prepares a statement and puts it in the cache.
    pub(super) async fn learn(&mut self, sql: String) -> Result<(), PostgresError> {
        self.seen.note_opening();
        self.early_reset.postpone();
        let prepared = if self.find_prepared.is_some() {
            Prepared::Named(self.prepare(&sql).await?)
        } else {
            // A transaction keeps the prepare and its close on one backend.
            let needs_own = !self.in_transaction && !self.in_raw_transaction;
            if needs_own {
                self.batch_execute("BEGIN").await?;
            }
            let types = self.prepare(&sql).await.map(|statement| statement.params().into());
            if needs_own {
                self.batch_execute("ROLLBACK").await?;
            }
            Prepared::Unnamed { sql: sql.as_str().into(), types: types? }
        };
        self.cache.insert(sql, prepared);
        Ok(())
    }

    /// Takes note of a statement that is about to be sent.
    pub(super) fn note(&mut self, reading: Reading) {
        self.in_raw_transaction |= reading.effect == Effect::TransactionControl;
        self.seen.note(reading);
        self.set_cache_aside_if_outdated();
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
        &self.client
    }
}

impl DerefMut for PostgresConnection {
    fn deref_mut(&mut self) -> &mut Client {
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
