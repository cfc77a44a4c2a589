//! Takes one address from a new socket to a checked session.

use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{Either, join_all, select};
use tokio::time::timeout;
use tokio_postgres::config::{SslMode, SslNegotiation};
use tokio_postgres::error::{DbError, SqlState};
use tokio_postgres::{AsyncMessage, Client, Config, SimpleQueryMessage};

use super::hosts::{Host, Wanted};
use super::socket::{Address, AlreadyNegotiated, Stream};
use super::tls::{Encryption, Tls};
use super::{CancelRequest, Connection, DialError, Dialled};
use crate::drivers::pg::rules::{ISOLATE, LOGIN_SETTINGS, reset_statements};
use crate::drivers::pg::wire::{SharedWire, Tap};

/// By these sqlx tells what a server can do.
const VERSIONS: [&str; 4] = ["server_version", "crdb_version", "mz_version", "questdb_version"];

/// All that it takes to open a stream to one address, now or later for a cancel.
pub(super) struct Route {
    pub(super) host: Host,
    pub(super) address: Address,
    pub(super) config: Arc<Config>,
    pub(super) tls: Tls,
    /// More names and values for the StartupMessage, each ended by a zero byte.
    pub(super) startup: Vec<u8>,
    /// Bounds the opening of the socket alone.
    pub(super) socket_limit: Option<Duration>,
}

impl Route {
    /// Logs in as `login` says, by the other kind of stream if `sslmode` allows
    /// two and the first is turned down.
    pub(super) async fn establish(
        self: Arc<Self>,
        login: &Config,
        wanted: Wanted,
    ) -> Result<Dialled, DialError> {
        let route = self;
        let (first, fallback) = match route.host.tls_name() {
            Some(_) => route.tls.plan(),
            // A Unix socket needs no TLS, but a hook's stream may lead anywhere.
            None if matches!(route.address, Address::Hook(..))
                && route.tls.plan().0 == Encryption::Required =>
            {
                let words =
                    "`sslmode` asks for TLS inside the hook's stream, which needs a host's name";
                return Err(DialError::Invalid(words.to_owned()));
            }
            None => (Encryption::Off, None),
        };
        let (failure, was_encrypted) = match route.open(first).await {
            Ok((stream, encrypted)) => match route.log_in(stream, encrypted, login, wanted).await {
                Ok(dialled) => return Ok(dialled),
                Err(failure) => (failure, encrypted),
            },
            Err(failure) => (failure, first != Encryption::Off),
        };

        // `pg_hba.conf` may treat the two kinds differently. A wrong password has
        // another code, and is not sent again in the clear.
        let may_differ = matches!(failure, DialError::Tls { .. })
            || failure.code() == Some(&SqlState::INVALID_AUTHORIZATION_SPECIFICATION);
        let untried = |next: &Encryption| (*next != Encryption::Off) != was_encrypted;
        let Some(fallback) = fallback.filter(untried).filter(|_| may_differ) else {
            return Err(failure);
        };
        let second = match route.open(fallback).await {
            Ok((stream, encrypted)) => route.log_in(stream, encrypted, login, wanted).await,
            Err(DialError::TlsRefused { .. }) => return Err(failure),
            Err(second) => Err(second),
        };
        if second.is_ok() && matches!(failure, DialError::Tls { .. }) {
            route.tls.warn_of_plain_text(&failure);
        }
        second.map_err(|second| DialError::Several(vec![failure, second]))
    }

    /// Opens a stream, and says whether it is encrypted.
    pub(super) async fn open(&self, encryption: Encryption) -> Result<(Stream, bool), DialError> {
        let server = || self.host.to_string();
        let mut socket = self
            .open_socket()
            .await
            .map_err(|source| DialError::Socket { server: server(), source })?;
        let Some(name) = self.host.tls_name().filter(|_| encryption != Encryption::Off) else {
            return Ok((socket, false));
        };
        match self.tls.ask(&mut socket).await {
            Ok(true) => match self.tls.encrypt(socket, name).await {
                Ok(stream) => Ok((stream, true)),
                Err(source) => Err(DialError::Tls { server: server(), source }),
            },
            Ok(false) if encryption == Encryption::IfOffered => Ok((socket, false)),
            Ok(false) => Err(DialError::TlsRefused { server: server() }),
            Err(source) => Err(DialError::Socket { server: server(), source }),
        }
    }

    async fn open_socket(&self) -> io::Result<Stream> {
        let opening = self.address.open(&self.config);
        match self.socket_limit {
            Some(limit) => timeout(limit, opening).await?,
            None => opening.await,
        }
    }

    async fn log_in(
        self: &Arc<Self>,
        stream: Stream,
        encrypted: bool,
        login: &Config,
        wanted: Wanted,
    ) -> Result<Dialled, DialError> {
        let server = || self.host.to_string();
        let failed = |source| DialError::Startup { server: server(), source };

        // Either way tokio-postgres sends no TLS request of its own.
        let mut config = login.clone();
        config.ssl_negotiation(SslNegotiation::Direct);
        config.ssl_mode(if encrypted { SslMode::Require } else { SslMode::Disable });
        let wire = SharedWire::default();
        wire.lock().startup.clone_from(&self.startup);
        let stream = Stream::new(Tap::new(stream, wire.clone()));
        let connecting = config.connect_raw(stream, AlreadyNegotiated);
        let (client, mut connection) = connecting.await.map_err(failed)?;

        let mut notices = Vec::new();
        let Session { writable, is_standby, backend, server: started, is_quiet, reset } =
            alongside(&mut connection, &mut notices, inspect(&client)).await.map_err(failed)?;
        if let Some(found) = wanted.objection(writable, is_standby) {
            // Says goodbye, which keeps the server's log quiet. If that fails, the
            // socket is closed all the same.
            drop(client);
            let _ = connection.await;
            return Err(DialError::Unsuitable { server: server(), found });
        }
        let cancel = CancelRequest::new(Arc::clone(self), encrypted, client.cancel_token());
        {
            let mut wire = wire.lock();
            wire.is_quiet_by_default = is_quiet;
            wire.pulse.backend = backend.and_then(|pid| pid.try_into().ok());
            wire.pulse.server = started;
        }
        let is_proxied = backend != Some(wire.lock().heard.backend());
        let reported = |name| Some((name, connection.parameter(name)?.to_owned()));
        let versions = VERSIONS.into_iter().filter_map(reported).collect();
        Ok(Dialled {
            client,
            connection,
            cancel,
            wire,
            reset,
            notices,
            writable,
            versions,
            is_proxied,
        })
    }
}

/// What a new session says of itself.
struct Session {
    writable: bool,
    is_standby: Option<bool>,
    backend: Option<i32>,
    /// When the server started, in microseconds.
    server: Option<u64>,
    /// It is sent no warnings.
    is_quiet: bool,
    reset: Vec<String>,
}

async fn inspect(client: &Client) -> Result<Session, tokio_postgres::Error> {
    // CockroachDB would otherwise commit a transaction before any DDL in it.
    const KEEP_TRANSACTIONS: &str = "SET autocommit_before_ddl = off";
    let queries = [
        "SHOW transaction_read_only",
        "SELECT pg_catalog.pg_backend_pid()",
        "SHOW client_min_messages",
        "SELECT pg_catalog.current_setting('autocommit_before_ddl', true)",
        LOGIN_SETTINGS,
        "SELECT (extract(epoch FROM pg_catalog.pg_postmaster_start_time()) * 1000000)::bigint",
        "SELECT pg_catalog.pg_is_in_recovery()",
    ];
    let isolated = |sql: &str| match sql.starts_with("SELECT") {
        true => format!("{ISOLATE}; {sql}"),
        false => sql.to_owned(),
    };
    let ask = async |sql| match client.simple_query(&isolated(sql)).await {
        Ok(answer) => Ok(Vec::from_iter(first_column(&answer).map(str::to_owned))),
        // A server that only speaks the protocol may lack a function or the catalog.
        Err(error) if error.as_db_error().is_some() && sql != queries[0] => Ok(Vec::new()),
        Err(error) => Err(error),
    };
    let mut answers = join_all(queries.map(ask)).await.into_iter();
    let mut next = || answers.next().unwrap_or(Ok(Vec::new()));
    let (read_only, backend, level, commits_early) = (next()?, next()?, next()?, next()?);
    let mut reset = reset_statements(next()?.iter().map(String::as_str));
    let server = next()?.first().and_then(|started| started.parse().ok());
    let is_standby = next()?.first().map(|answer| answer == "t");
    if commits_early == ["on"] {
        client.batch_execute(KEEP_TRANSACTIONS).await?;
        reset.push(KEEP_TRANSACTIONS.to_owned());
    }
    let backend = backend.first().and_then(|pid| pid.parse().ok());
    Ok(Session {
        writable: read_only == ["off"],
        is_standby,
        backend,
        server,
        is_quiet: level == ["error"],
        reset,
    })
}

fn first_column(answer: &[SimpleQueryMessage]) -> impl Iterator<Item = &str> {
    answer.iter().filter_map(|message| match message {
        SimpleQueryMessage::Row(row) => row.try_get(0).ok()?,
        _ => None,
    })
}

/// Runs a client's requests before its connection has a task of its own.
pub(crate) async fn alongside<T>(
    connection: &mut Connection,
    notices: &mut Vec<DbError>,
    requests: impl Future<Output = Result<T, tokio_postgres::Error>>,
) -> Result<T, tokio_postgres::Error> {
    let io = async {
        while let Some(message) = poll_fn(|cx| connection.poll_message(cx)).await {
            if let AsyncMessage::Notice(notice) = message? {
                notices.push(notice);
            }
        }
        Ok(())
    };
    match select(pin!(requests), pin!(io)).await {
        Either::Left((answer, _)) => answer,
        Either::Right((Ok(()), requests)) => requests.await,
        // The server's words, if they have come, say more than "connection closed".
        Either::Right((Err(ended), requests)) => requests.now_or_never().unwrap_or(Err(ended)),
    }
}
