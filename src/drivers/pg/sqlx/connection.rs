//! One connection: its login, its caches, and keeping sqlx in step with the wire.

use super::endpoint::{Endpoint, Kind, Parameters};
use super::error::{SqlxError, failure, is_refusal};
use super::lendable::Lendable;
use super::{Canceller, Sqlx, startup};
use crate::drivers::pg::client::{Client, settle};
use crate::drivers::pg::dial::Versions;
use crate::drivers::pg::error::{Cause, PostgresError};
use crate::drivers::pg::failure::{Excused, Failure, Verdict};
use crate::drivers::pg::io::Io;
use crate::drivers::pg::rules::Generation;
use crate::drivers::pg::wire::{ECHO, ECHOED_ROWS, Guest, Nesting, Relay, Socket, Status};
use futures::TryFutureExt;
use futures::future::try_join;
use sqlx_core::Error;
use sqlx_core::connection::Connection;
use sqlx_core::executor::Executor;
use sqlx_core::row::Row;
use sqlx_core::sql_str::{AssertSqlSafe, SqlSafeStr};
use sqlx_core::transaction::TransactionManager;
use sqlx_postgres::{PgConnectOptions, PgConnection, PgTransactionManager as Manager};
use std::ops::{Deref, DerefMut};
use std::{fmt, io};
use tokio::runtime::Handle;

const HERE: &str = "the pool closes a connection that has not come back from a loan";

/// One connection. It dereferences to sqlx's [`PgConnection`].
pub struct SqlxConnection {
    /// `None` while it is lent, and if it has not come back.
    pub(super) raw: Option<Lendable>,
    pub(super) io: Io,
    /// The one that has the sockets.
    pub(super) runtime: Handle,
    /// They hold nothing with which to log in.
    options: PgConnectOptions,
    pub(super) excused: Excused,
    cached: Cached,
    /// sqlx has been told of the pool's transaction.
    counts_pools: bool,
    /// Others have had sqlx's connection, and may have left it out of step.
    pub(super) is_unchecked: bool,
    /// sqlx may take a transaction for open that is not, and would then not retry a stale statement.
    has_missed_status: bool,
}

/// What sqlx's caches were filled under.
#[derive(Default)]
struct Cached {
    generation: Generation,
    /// What names meant at the latest use.
    meaning: u64,
    /// They have meant something else too, and sqlx keeps one type for each name.
    is_mixed: bool,
    /// Code under `lock()` or `run` has cached statements, which are not kept apart by meaning.
    has_bare_statements: bool,
}

/// How a use depends on the caches.
#[derive(Clone, Copy)]
pub(super) enum Use<'a> {
    /// One of the driver's statements, and a way to tell whether it binds a type by name.
    Statement(&'a (dyn Fn() -> bool + Sync)),
    Lock,
}

#[expect(private_interfaces, reason = "no other crate can name the trait")]
impl Client for SqlxConnection {
    const NAME: &str = "Sqlx";
    type Options = PgConnectOptions;
    type Error = SqlxError;

    fn wrap(error: PostgresError) -> SqlxError {
        SqlxError(error)
    }

    fn cause(error: &SqlxError) -> &PostgresError {
        &error.0
    }

    async fn open(engine: &Sqlx) -> Result<Self, PostgresError> {
        let log_in = |asked: Parameters| async move {
            let (host, mut io) = engine.dial(&startup::for_login(&asked)).await?;
            startup::keep_float_digits(&asked, &host, &mut io).await?;
            io.setting_up(host.batch_execute("")).await?;
            Ok((io.versions.clone(), (host, io)))
        };
        let (raw, socket, (host, io)) = connect(engine.options.clone(), log_in).await?;
        io.host(Relay::new(socket, host));
        Ok(Self {
            raw: Some(raw),
            cached: Cached { generation: io.generation(), ..Cached::default() },
            io,
            runtime: Handle::current(),
            options: engine.options.clone(),
            excused: Excused::default(),
            counts_pools: false,
            is_unchecked: false,
            has_missed_status: false,
        })
    }

    fn io(&self) -> &Io {
        &self.io
    }

    fn io_mut(&mut self) -> &mut Io {
        &mut self.io
    }

    fn into_io(self) -> Io {
        self.io
    }

    async fn batch(&mut self, sql: &str) -> Result<(), PostgresError> {
        self.catch_up().await?;
        if !sql.is_empty() && self.io.is_settled() {
            return self.bypass(sql).await;
        }
        let result = self.raw()?.execute(AssertSqlSafe(sql)).await;
        result.map(drop).map_err(|error| self.explain(error).into())
    }

    async fn texts(&mut self, sql: &str) -> Result<Vec<String>, PostgresError> {
        self.catch_up().await?;
        let rows = self.raw()?.fetch_all(AssertSqlSafe(sql)).await.map_err(failure)?;
        rows.iter().map(|row| Ok(row.try_get(0).map_err(failure)?)).collect()
    }

    async fn integer(&mut self, sql: &str) -> Result<Option<i64>, PostgresError> {
        self.catch_up().await?;
        let row = self.raw()?.fetch_optional(AssertSqlSafe(sql)).await.map_err(failure)?;
        Ok(row.map(|row| row.try_get(0)).transpose().map_err(failure)?)
    }

    async fn catch_up(&mut self) -> Result<(), PostgresError> {
        let (is_copying, is_bypassed) = {
            let wire = self.io.wire.lock();
            let is_bypassed = wire.guest.as_ref().is_some_and(|guest| guest.is_bypassed);
            (wire.is_guest_copying() || wire.is_copying_in(), is_bypassed)
        };
        if is_bypassed {
            self.io.mailbox.settled(&self.io.wire).await;
        }
        if !is_copying {
            drain(self.raw()?).await.map_err(failure)?;
            if !self.is_unchecked || self.is_in_step().await? {
                return Ok(());
            }
        }
        self.io.abort();
        Err(Cause::OutOfStep { has_run: false }.into())
    }

    async fn prepare_for_lock(&mut self) -> Result<(), PostgresError> {
        self.update_caches(Use::Lock).await?;
        if self.io.in_transaction && !self.counts_pools {
            self.count_level().await?;
            self.counts_pools = true;
        } else if std::mem::take(&mut self.has_missed_status) {
            self.is_unchecked = true;
            self.catch_up().await?;
        }
        Ok(())
    }

    fn has_own_transaction(&mut self) -> bool {
        self.depth() != usize::from(self.counts_pools)
    }

    fn forget_transactions(&mut self) {
        self.counts_pools = false;
        while self.depth() > 0 {
            self.io.guest(|guest| guest.echoes.push_back(Status::Idle));
            if let Some(raw) = &mut self.raw {
                Manager::start_rollback(raw);
            }
        }
    }
}

impl SqlxConnection {
    /// sqlx's own connection, as after [`detach`](crate::Conn::detach). A task on the pool's runtime
    /// carries its traffic until it is closed.
    pub fn into_inner(self) -> PgConnection {
        self.io.guest(|guest| guest.nesting = Nesting::Unwatched);
        self.raw.expect(HERE).into()
    }

    /// A way to stop this connection's statements from elsewhere, while its owner has it.
    pub fn canceller(&self) -> Canceller {
        self.io.canceller()
    }

    pub(super) fn raw(&mut self) -> Result<&mut PgConnection, PostgresError> {
        Ok(self.raw.as_deref_mut().ok_or(Cause::Ended)?)
    }

    pub(super) fn depth(&self) -> usize {
        self.raw.as_deref().map_or(0, Manager::get_transaction_depth)
    }

    /// Has sqlx count one more transaction, and sends nothing to the server.
    pub(super) async fn count_level(&mut self) -> Result<(), PostgresError> {
        self.io.guest(|guest| guest.echoes.push_back(Status::InTransaction));
        Ok(Manager::begin(self.raw()?, Some(ECHO.into_sql_str())).await.map_err(failure)?)
    }

    /// Runs one of the pool's own statements, of which sqlx hears only if it fails.
    async fn bypass(&mut self, sql: &str) -> Result<(), PostgresError> {
        self.io.wire.lock().bypass_guest(sql).map_err(|error| failure(error.into()))?;
        self.has_missed_status = true;
        self.io.mailbox.settled(&self.io.wire).await;
        let outcome = self.io.wire.lock().guest.as_ref().and_then(Guest::bypass_outcome);
        if outcome == Some(true) {
            return Ok(());
        } else if outcome.is_none() || self.io.heard.is_ended() {
            return Err(self.io.close_reason().unwrap_or(Cause::Ended.into()));
        }
        // Only sqlx can make the error that its users match on.
        let status = self.io.heard.status();
        self.io.guest(|guest| {
            guest.echoes.push_back(status);
            guest.repeats_unheard = true;
        });
        Err(match self.raw()?.execute(ECHO).await {
            Err(error) => self.explain(error).into(),
            // sqlx has taken the error for that of a stale statement, and has sent its query again.
            Ok(_) => {
                Cause::Server(Box::new(self.io.heard.last_error().unwrap_or_default()), None).into()
            }
        })
    }

    /// Whether sqlx gets a request's own answer.
    async fn is_in_step(&mut self) -> Result<bool, PostgresError> {
        let status = self.io.heard.status();
        self.io.guest(|guest| guest.echoes.push_back(status));
        let is_in_step = match self.raw()?.execute(ECHO).await {
            Ok(answer) => answer.rows_affected() == ECHOED_ROWS,
            Err(error) if self.io.heard.is_ended() => return Err(failure(error).into()),
            Err(_) => false,
        };
        self.io.guest(|guest| guest.nesting = Nesting::Sound);
        self.is_unchecked = false;
        Ok(is_in_step)
    }

    /// Waits for what earlier uses have left, and empties the caches unless they fit the next one.
    pub(super) async fn update_caches(&mut self, next: Use<'_>) -> Result<(), PostgresError> {
        if !self.io.is_settled() {
            Box::pin(settle(self)).await?;
        }
        let (meaning, generation) = (self.io.meaning(), self.io.generation());
        if self.cached.generation != generation && !self.has_own_transaction() {
            Box::pin(self.start_afresh()).await?;
            self.cached = Cached { generation, meaning, ..Cached::default() };
        }
        let cached = &mut self.cached;
        cached.is_mixed |= std::mem::replace(&mut cached.meaning, meaning) != meaning;
        let depends_on_names = || match next {
            Use::Statement(binds_named_type) => cached.has_bare_statements || binds_named_type(),
            Use::Lock => true,
        };
        let is_stale = self.io.take_outdated_if_shared();
        if is_stale || cached.generation != generation || (cached.is_mixed && depends_on_names()) {
            self.cached = Cached { generation, meaning, ..Cached::default() };
            self.raw()?.clear_cached_statements().await.map_err(failure)?;
        }
        self.cached.has_bare_statements |= matches!(next, Use::Lock);
        Ok(())
    }

    /// Puts a new connection of sqlx's on the same session. Nothing else makes sqlx forget what a
    /// type consists of.
    async fn start_afresh(&mut self) -> Result<(), PostgresError> {
        let versions = self.io.versions.clone();
        let connecting = connect(self.options.clone(), |_| async { Ok((versions, ())) });
        let (raw, socket, ()) =
            self.runtime.spawn(connecting).await.map_err(|_| Cause::Ended)??;
        // An answer of the wire's own may be due to the old one.
        self.catch_up().await?;
        self.io.wire.lock().replace_guest(socket).map_err(local)?;
        self.raw = Some(raw);
        self.counts_pools = false;
        self.io.mailbox.wake();
        Ok(())
    }

    /// It does not judge whether a cache is to blame.
    pub(super) fn explain(&self, error: Error) -> Failure {
        let mut failure = failure(error);
        if failure.server.is_some() {
            failure.verdict = Verdict::Server { asked_read_only: self.io.seen.asked_read_only };
        }
        failure
    }
}

impl Io {
    fn host(&self, relay: Relay) {
        let mut wire = self.wire.lock();
        if !self.heard.is_ended() {
            wire.guest = Some(Guest::default());
            wire.relay = Some(Box::new(relay));
        }
        drop(wire);
        self.mailbox.wake();
    }

    pub(super) fn guest(&self, change: impl FnOnce(&mut Guest)) {
        if let Some(guest) = &mut self.wire.lock().guest {
            change(guest);
        }
    }
}

/// Has sqlx connect to a socket of ours. `log_in` takes what sqlx has asked for, and gives the
/// server's versions.
async fn connect<T, F: Future<Output = Result<(Versions, T), PostgresError>>>(
    options: PgConnectOptions,
    log_in: impl FnOnce(Parameters) -> F,
) -> Result<(Lendable, Box<dyn Socket>, T), PostgresError> {
    let (endpoint, options) = Endpoint::open(Kind::BEST, options).await.map_err(local)?;
    let serving = async {
        let caller = endpoint.accept().await.map_err(local)?;
        let (versions, session) = log_in(caller.parameters.clone()).await?;
        Ok::<_, PostgresError>((caller.admit(&versions).await.map_err(local)?, session))
    };
    let connecting = Lendable::connect(options).map_err(|error| failure(error).into());
    let ((socket, session), raw) = try_join(serving, connecting).await?;
    Ok((raw, socket, session))
}

fn local(cause: io::Error) -> PostgresError {
    let words = format!("cannot open the local socket through which sqlx connects: {cause}");
    Failure::new(words, None, crate::driver::Fault::Other).into()
}

/// Reads every answer that is due. sqlx would give a dropped statement's error to the next call.
pub(super) async fn drain(connection: &mut PgConnection) -> Result<(), Error> {
    loop {
        match connection.flush().await {
            Err(error) if is_refusal(&error) => {}
            result => return result,
        }
    }
}

impl Deref for SqlxConnection {
    type Target = PgConnection;

    fn deref(&self) -> &PgConnection {
        self.raw.as_ref().expect(HERE)
    }
}

impl DerefMut for SqlxConnection {
    fn deref_mut(&mut self) -> &mut PgConnection {
        self.io.expose();
        self.is_unchecked = true;
        self.raw.as_mut().expect(HERE)
    }
}

impl fmt::Debug for SqlxConnection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SqlxConnection").finish_non_exhaustive()
    }
}
