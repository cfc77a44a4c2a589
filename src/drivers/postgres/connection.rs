//! A client together with the task that does its I/O.

use super::cache::{Cache, Prepared};
use super::dial::{self, Canceller, Dialled};
use super::error::{Cause, PostgresError};
use super::reset::EarlyReset;
use crate::BoxError;
use crate::driver::{BoxFuture, Remote, Step};
use crate::drivers::postgres_rules;
use crate::drivers::sql::Reading;
use futures::channel::mpsc;
use futures::{Stream, StreamExt};
use std::fmt;
use std::future::poll_fn;
use std::ops::{Deref, DerefMut};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use tokio::sync::watch;
use tokio::task::{AbortHandle, JoinHandle};
use tokio_postgres::{AsyncMessage, Client, Notification, SimpleQueryMessage, Statement};

type Listener = Option<mpsc::UnboundedSender<Notification>>;

/// One PostgreSQL connection. It dereferences to a [`tokio_postgres::Client`].
pub struct PostgresConnection {
    pub(super) client: Client,
    io: JoinHandle<()>,
    canceller: Canceller,
    pub(super) listener: watch::Sender<Listener>,
    pub(super) cache: Cache,
    /// `None` behind a transaction pooler.
    pub(super) find_prepared: Option<Statement>,
    pub(super) early_reset: EarlyReset,
    /// One of the pool's transactions may be open.
    pub(super) in_transaction: bool,
    pub(super) seen: Seen,
}

/// What the owner's statements have asked for.
#[derive(Default)]
pub(super) struct Seen {
    raw_transaction: bool,
    read_only: bool,
}

impl PostgresConnection {
    pub(super) async fn open(
        dialled: Dialled,
        cache: usize,
        transaction_pooling: bool,
    ) -> Result<Self, PostgresError> {
        let Dialled { client, connection, canceller, .. } = dialled;
        let (listener, listeners) = watch::channel(None);
        let io = tokio::spawn(drive(connection, listeners));
        let mut connection = Self {
            client,
            io,
            canceller,
            listener,
            cache: Cache::new(cache),
            find_prepared: None,
            early_reset: EarlyReset::No,
            in_transaction: false,
            seen: Seen::default(),
        };
        if !transaction_pooling {
            // Without this, a connect that timed out here would leave the task waiting for ever.
            let abort = AbortOnDrop(Some(connection.io.abort_handle()));
            connection.find_prepared =
                Some(connection.prepare(postgres_rules::FIND_PREPARED).await?);
            abort.defuse();
        }
        Ok(connection)
    }

    /// What `LISTEN` receives from now on. Use it on a [detached](crate::Conn::detach) connection.
    ///
    /// The stream ends when the connection closes or is reset, or when this is called again.
    /// Notifications queue without limit until they are read.
    pub fn notifications(&mut self) -> Notifications {
        let (sender, receiver) = mpsc::unbounded();
        self.listener.send_replace(Some(sender));
        Notifications(receiver)
    }

    pub(super) fn remote(&self) -> Arc<dyn Remote> {
        Arc::new(Outside { canceller: self.canceller.clone(), io: self.io.abort_handle() })
    }

    pub(super) async fn close(self) {
        let Self { client, io, .. } = self;
        drop(client);
        // An error means that the task was aborted, which closed the socket as well.
        drop(io.await);
    }

    pub(super) async fn step(&mut self, step: Step) -> Result<(), PostgresError> {
        if matches!(step, Step::Begin { .. }) && self.is_in_raw_transaction().await? {
            return Err(Cause::RawTransactionOpen.into());
        }
        self.in_transaction = true;
        if matches!(step, Step::Rollback | Step::RollbackTo { .. }) {
            self.cache.rolled_back();
        }
        let result = self.send(async |client| client.batch_execute(&step.sql()).await).await;
        // A COMMIT that fails ends the transaction too.
        self.in_transaction = !matches!(step, Step::Commit | Step::Rollback);
        result.map_err(|error| self.explain(error))
    }

    /// A second BEGIN only warns, and its COMMIT would end both.
    async fn is_in_raw_transaction(&mut self) -> Result<bool, tokio_postgres::Error> {
        if self.seen.raw_transaction {
            // The two are equal only in a transaction's first statement.
            let answer = self.simple_query("SELECT WHERE now() <> statement_timestamp()").await?;
            self.seen.raw_transaction =
                answer.iter().any(|message| matches!(message, SimpleQueryMessage::Row(_)));
        }
        Ok(self.seen.raw_transaction)
    }

    /// Prepares a statement and puts it in the cache.
    pub(super) async fn learn(&mut self, sql: String) -> Result<(), PostgresError> {
        self.early_reset.postpone();
        let prepared = if self.find_prepared.is_some() {
            Prepared::Named(self.prepare(&sql).await?)
        } else {
            // A transaction keeps the prepare and its close on one backend.
            let needs_own = !self.in_transaction && !self.seen.raw_transaction;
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
        self.seen.raw_transaction |= reading.effect == crate::driver::Effect::TransactionControl;
        self.seen.read_only |= reading.asks_read_only;
        if reading.changes_names {
            self.cache.names_changed();
            self.client.clear_type_cache();
        }
    }

    pub(super) fn explain(&self, error: tokio_postgres::Error) -> PostgresError {
        if self.seen.read_only { Cause::WhileReadOnly(error).into() } else { error.into() }
    }
}

async fn drive(mut connection: dial::Connection, listener: watch::Receiver<Listener>) {
    // The client sees an error as a closed connection.
    while let Some(Ok(message)) = poll_fn(|cx| connection.poll_message(cx)).await {
        if let AsyncMessage::Notification(notification) = message
            && let Some(listener) = &*listener.borrow()
        {
            drop(listener.unbounded_send(notification));
        }
    }
    listener.borrow().iter().for_each(mpsc::UnboundedSender::close_channel);
}

pub(in crate::drivers) struct AbortOnDrop(pub(in crate::drivers) Option<AbortHandle>);

impl AbortOnDrop {
    pub(in crate::drivers) fn defuse(mut self) {
        self.0 = None;
    }
}

impl Drop for AbortOnDrop {
    fn drop(&mut self) {
        self.0.iter().for_each(AbortHandle::abort);
    }
}

pub(in crate::drivers) struct Outside {
    pub(in crate::drivers) canceller: Canceller,
    pub(in crate::drivers) io: AbortHandle,
}

impl Remote for Outside {
    fn cancel(&self) -> BoxFuture<'_, Result<(), BoxError>> {
        Box::pin(async { Ok(self.canceller.cancel().await?) })
    }

    fn cut(&self) -> BoxFuture<'_, ()> {
        self.io.abort();
        // A busy backend does not notice the closed socket until its statement ends.
        Box::pin(async { drop(self.canceller.cancel().await) })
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
