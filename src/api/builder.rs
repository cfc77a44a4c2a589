//! Setting a pool up.

use super::Pool;
use crate::base::{Config, Error, Report, Reset, with_settings};
use crate::contract::{BoxFuture, Driver, SqlDriver, Transactional};
use crate::route::{ReplicaDrivers, Servers};
use crate::rt::Home;
use crate::server::{
    ConnectionHook, Group, History, Host, Listing, ReportHook, Sandbox, Setup, next_id,
};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

/// Sets a [`Pool`] up. `None` switches an optional limit off.
#[must_use = "call build() to get the pool"]
pub struct Builder<D: Driver> {
    pub(super) driver: D,
    pub(super) config: Config,
    pub(super) on_connect: Option<ConnectionHook<D>>,
    pub(super) reset: Option<ConnectionHook<D>>,
    pub(super) on_report: Option<ReportHook>,
    pub(super) home: Home,
    pub(super) sandbox: Option<Sandbox<D>>,
    pub(super) replicas: Option<ReplicaDrivers<D>>,
}

/// What a new pool gets from its group.
pub(super) struct Membership<D: Driver> {
    pub(super) group: Arc<Group<D>>,
    pub(super) listing: Listing,
    /// That of the closed pool which it replaces, so that it has that one's sessions and transactions.
    pub(super) family: Option<u64>,
}

macro_rules! define_methods {
    ($(
        $(#[$doc:meta])*
        $([$($serde:tt)*])?
        $name:ident: $(into $loose:ty)? $(as $exact:ty)? = $default:expr, $words:literal $(, > $zero:ident)?;
    )*) => {
        impl<D: Driver> Builder<D> {$(
            $(#[$doc])*
            #[doc = ""]
            #[doc = $words]
            pub fn $name(mut self, $name: $(impl Into<$loose>)? $($exact)?) -> Self {
                self.config.$name = $name.into();
                self
            }
        )*}
    };
}

with_settings!(define_methods);

impl<D: Driver> Builder<D> {
    pub(super) fn new(driver: D) -> Self {
        let mut config = Config::default();
        driver.configure(&mut config);
        Self {
            driver,
            config,
            on_connect: None,
            reset: None,
            on_report: None,
            home: Home::Caller,
            sandbox: None,
            replicas: None,
        }
    }

    /// Replaces every setting of a [`Config`], but for those that the driver's URL names. Call it first,
    /// and override after it.
    pub fn config(mut self, config: Config) -> Self {
        self.config = config;
        self.driver.configure(&mut self.config);
        self
    }

    /// Sets a session up: after connecting, and again after each reset, which wipes what it did.
    ///
    /// Write it as `|connection| Box::pin(async move { .. })`. A connection on which it fails
    /// is closed. If the pool has no other, the callers that wait get the error at once. Otherwise
    /// they wait for another, and the error is logged and named in their timeout.
    pub fn on_connect<F>(mut self, hook: F) -> Self
    where
        F: for<'c> Fn(&'c mut D::Connection) -> BoxFuture<'c, Result<(), D::Error>>
            + Send
            + Sync
            + 'static,
    {
        self.on_connect = Some(Arc::new(hook));
        self
    }

    /// Resets sessions with this hook in place of the driver's reset.
    pub fn reset_with<F>(mut self, hook: F) -> Self
    where
        F: for<'c> Fn(&'c mut D::Connection) -> BoxFuture<'c, Result<(), D::Error>>
            + Send
            + Sync
            + 'static,
    {
        self.reset = Some(Arc::new(hook));
        self
    }

    /// Calls `hook` for each leak and long hold. It runs on an executor thread, and must not block.
    pub fn on_report(mut self, hook: impl Fn(&Report) + Send + Sync + 'static) -> Self {
        self.on_report = Some(Arc::new(hook));
        self
    }

    /// Hosts the pool's sockets and background work on this runtime, and on a thread of the pool's
    /// own once that ends.
    ///
    /// By default they live on the runtimes of the pool's callers. A current-thread runtime hosts
    /// them only until another runtime uses the pool, and the server may see its connections until it runs
    /// again or ends. When the host ends, the pool retires its connections and starts again on the next caller's.
    pub fn runtime(mut self, runtime: tokio::runtime::Handle) -> Self {
        self.home = Home::Runtime(runtime);
        self
    }

    /// Like [`runtime`](Self::runtime), on a thread that starts at first use and ends with the pool.
    ///
    /// It keeps real time, even for callers on tokio's paused time. A pool that meets a runtime without timers
    /// moves to such a thread by itself, but tokio prints one caught panic first, and with `panic = "abort"` the
    /// process ends there.
    pub fn own_thread(mut self) -> Self {
        self.home = Home::OwnThread;
        self
    }

    /// Makes the pool. It does no I/O and needs no runtime: see [`Pool::ready`].
    ///
    /// # Errors
    ///
    /// [`Config`](crate::ErrorKind::Config), naming the setting that is wrong.
    pub fn build(self) -> Result<Pool<D>, Error> {
        self.config.validate()?;
        let host = Host::new(self.home.clone());
        Ok(Pool::new(self.into_servers(host, None), None))
    }

    pub(super) fn into_servers(self, host: Host, member: Option<Membership<D>>) -> Servers<D> {
        let Self { driver, config, on_connect, reset, on_report, sandbox, replicas, .. } = self;
        let family = member.as_ref().and_then(|member| member.family).unwrap_or_else(next_id);
        let (group, listing) = member.map(|member| (member.group, member.listing)).unzip();
        let history =
            group.as_ref().map_or_else(|| Arc::new(History::new()), |it| it.history.clone());
        let driver = Arc::new(driver);
        let setup =
            Setup { driver, config, on_connect, reset, on_report, host, group, family, history };
        Servers::new(setup, replicas, sandbox, listing)
    }
}

impl<D: Transactional> Builder<D> {
    /// Makes a pool for a test, which any task can use and which commits nothing. All that is done
    /// through it is rolled back when it is closed or dropped.
    ///
    /// It has one connection, inside one transaction, and ignores the settings for size, lifetime
    /// and resets. Scopes take turns on it, and each starts with a clean session. One that has left
    /// state keeps the others waiting until it ends. If the transaction is lost, every later call
    /// fails.
    ///
    /// A failed statement outside a transaction harms no other, and first-level transactions retry and run their hooks. Each scope
    /// starts with a clean session, `SET LOCAL` ends with its transaction, and declared sessions work.
    ///
    /// It is one real transaction, so some things differ from production:
    ///
    /// - Isolation levels are ignored, deferred constraints are never checked, and `NOTIFY` is never delivered. On PostgreSQL
    ///   `now()` stands still.
    /// - Two sandboxes that write the same key wait for each other. On SQLite any two do, so give each test its own
    ///   `Sqlite::memory()`. An interrupted SQLite write ends the sandbox.
    /// - It has one connection. A scope that is idle for 10 ms lets others have it, and then `lastval()` and its kin fail.
    /// - A transaction, or a scope that has left state, keeps the others waiting until it ends. If it waits for one of them, as
    ///   for an isolated scope, that one fails after `checkout_timeout`.
    /// - If the connection or its transaction is lost, every later call fails. A COMMIT under `lock()` or `run` is noticed only
    ///   afterwards.
    /// - Except on SQLite, `on_connect` runs again between scopes, inside the transaction. If it cannot, or commits, the pool
    ///   refuses to open.
    /// - Between scopes, MySQL keeps temporary tables and character sets. SQLite keeps pragmas, except `query_only` and
    ///   four other flags. MySQL 8 needs the right to read `performance_schema` once a scope has left state.
    pub fn sandboxed(mut self) -> Self {
        self.sandbox = Some(Sandbox::new());
        // It cannot replace its connection, so that must not depend on any one caller's runtime.
        if matches!(self.home, Home::Caller) {
            self.home = Home::OwnThread;
        }
        self
    }
}

impl<D: SqlDriver> Builder<D> {
    /// Resets sessions by running this SQL in place of the driver's reset.
    pub fn reset_sql(self, sql: impl Into<String>) -> Self {
        let sql: Arc<str> = sql.into().into();
        self.reset_with(move |connection| {
            let sql = sql.clone();
            Box::pin(async move { D::run_sql(connection, &sql).await })
        })
    }
}

impl<D: Driver> fmt::Debug for Builder<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("config", &self.config).finish_non_exhaustive()
    }
}
