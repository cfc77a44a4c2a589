//! A driver's settings, and logging in with them.

use super::Client;
use super::dial::{Dialled, Login, Target, stream_hook};
use super::error::{Cause, PostgresError};
use super::io::Io;
use super::rules::Schema;
use super::task::NoticeHook;
use super::wire::Pooler;
use crate::drivers::credentials::{self, Credentials, CredentialsHook};
use crate::{BoxError, Error, ErrorKind};
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_postgres::error::DbError;

/// The PostgreSQL driver, for the client library whose connection is `C`.
///
/// Name it as [`Postgres`](crate::postgres::Postgres), `Diesel` or `Sqlx`.
pub struct Engine<C: Client> {
    pub(super) options: C::Options,
    pub(super) target: Target,
    pub(super) credentials: Option<CredentialsHook>,
    pub(super) on_notice: Option<NoticeHook>,
    /// `None` until the user has said, and each login then looks for a proxy.
    pub(super) transaction_pooling: Option<bool>,
    /// Whether any connection has been writable. A pool for a replica must not retire itself.
    is_writer: Arc<AtomicBool>,
    pub(super) is_replica: bool,
    pub(super) schema: Arc<Schema>,
}

impl<C: Client> Engine<C> {
    /// Says whether a proxy in between gives each transaction any backend, as PgBouncer can.
    ///
    /// A proxy is noticed without this. The pool then does only what is right behind either kind: it
    /// refuses a listener, and statements that would leave state in the session. `false` allows those
    /// again. `true` is for a pooler that cannot be told from a server.
    #[must_use]
    pub fn transaction_pooling(self, enabled: bool) -> Self {
        Self { transaction_pooling: Some(enabled), ..self }
    }

    /// Asks `fetch` for the login of each new connection. Its error counts as a passing failure.
    #[must_use]
    pub fn credentials<F, Fut>(self, fetch: F) -> Self
    where
        F: Fn() -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<Credentials, BoxError>> + Send + 'static,
    {
        Self { credentials: Some(credentials::hook(fetch)), ..self }
    }

    /// Has `open` supply the stream to the server, as through an SSH tunnel or a cloud connector.
    ///
    /// It gets the host and the port as the URL names them, and nothing is looked up in DNS. It serves
    /// each connection, cancel request and listener, under that one's deadline, and its future may be
    /// dropped. Its error counts as a passing failure.
    ///
    /// TLS runs inside the stream, as `sslmode` says. Keepalive is the hook's to set.
    #[must_use]
    pub fn dial_with<F, Fut, S>(mut self, open: F) -> Self
    where
        F: Fn(String, u16) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<S, BoxError>> + Send + 'static,
        S: AsyncRead + AsyncWrite + Send + 'static,
    {
        self.target.hook = Some(stream_hook(open));
        self
    }

    /// Calls `hook` for each notice and warning, such as those of `RAISE`. They go to `tracing` as
    /// well. It runs in the connection's own task, and must not block.
    #[must_use]
    pub fn on_notice(self, hook: impl Fn(&DbError) + Send + Sync + 'static) -> Self {
        Self { on_notice: Some(Arc::new(hook)), ..self }
    }

    pub(super) fn new(target: Target, options: C::Options) -> Self {
        Self {
            options,
            transaction_pooling: target.hints.is_behind_pooler,
            target,
            credentials: None,
            on_notice: None,
            is_writer: Arc::default(),
            is_replica: false,
            schema: Arc::default(),
        }
    }

    /// Logs in, and starts the connection's task. `startup` has settings for the login itself.
    pub(super) async fn dial(
        &self,
        startup: &[u8],
    ) -> Result<(tokio_postgres::Client, Io), PostgresError> {
        let (client, mut io) = Io::start(self.log_in(startup).await?, self.on_notice.clone());
        if self.is_replica {
            io.set_up_replica(&client).await?;
        }
        Ok((client, io))
    }

    pub(super) async fn log_in(&self, startup: &[u8]) -> Result<Dialled, PostgresError> {
        let login = login(self.credentials.as_ref()).await.map_err(Cause::Credentials)?;
        let dialled = self.target.dial(login, startup).await.map_err(Cause::Dial)?;
        self.is_writer.fetch_or(dialled.writable, Ordering::Relaxed);
        let mut wire = dialled.wire.lock();
        wire.schema = self.schema.clone();
        wire.is_replica = self.is_replica;
        wire.pooler = match self.transaction_pooling {
            Some(is_pooling) => is_pooling.then_some(Pooler::Transaction),
            None => dialled.is_proxied.then_some(Pooler::Unknown),
        };
        drop(wire);
        Ok(dialled)
    }

    pub(super) fn is_writer(&self) -> bool {
        self.is_writer.load(Ordering::Relaxed)
    }

    /// `false` behind a transaction pooler, where there is no session to lose.
    pub(super) fn has_sessions(&self) -> bool {
        self.transaction_pooling != Some(true)
    }
}

pub(super) async fn login(hook: Option<&CredentialsHook>) -> Result<Option<Login>, BoxError> {
    let Some(fetch) = hook else { return Ok(None) };
    let Credentials { user, password } = fetch().await?;
    Ok(Some(Login { user, password }))
}

pub(super) fn invalid(cause: String) -> Error {
    Error::new(ErrorKind::Config, cause)
}

impl<C: Client> Clone for Engine<C> {
    fn clone(&self) -> Self {
        Self {
            options: self.options.clone(),
            target: self.target.clone(),
            credentials: self.credentials.clone(),
            on_notice: self.on_notice.clone(),
            is_writer: self.is_writer.clone(),
            schema: self.schema.clone(),
            ..*self
        }
    }
}

impl<C: Client> fmt::Debug for Engine<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct(C::NAME).field("target", &self.target).finish_non_exhaustive()
    }
}
