//! Setting a pool up.

use crate::driver::{BoxFuture, SqlDriver, Transactional};
use crate::pool::{ConnectionHook, Host, Membership, ReportHook, Sandbox, Setup, Shared};
use crate::replica::Role;
use crate::rt::Home;
use crate::{Config, Driver, Error, ErrorKind, Pool, Report};
use std::fmt;
use std::sync::Arc;

/// Sets a [`Pool`] up. `None` switches an optional limit off.
#[must_use = "call build() to get the pool"]
pub struct Builder<D: Driver> {
    pub(crate) driver: D,
    pub(crate) config: Config,
    pub(crate) on_connect: Option<ConnectionHook<D>>,
    pub(crate) reset: Option<ConnectionHook<D>>,
    pub(crate) on_report: Option<ReportHook>,
    pub(crate) home: Home,
    pub(crate) sandbox: Option<Sandbox<D>>,
    pub(crate) replicas: Vec<D>,
}

impl<D: Driver> Builder<D> {
    /// Replaces every setting of a [`Config`]. Call it first, and override after it.
    pub fn config(mut self, config: Config) -> Self {
        self.config = config;
        self
    }

    /// Adds a server for [`Pool::on_replica`]. Call it once for each, with a driver that names that
    /// one server.
    ///
    /// Each gets a pool of its own, with the same settings and hooks. One more connection to each
    /// server, the primary too, asks how far it has come. A [`sandboxed`](Self::sandboxed) pool
    /// leaves its replicas out, since they could not see its data.
    pub fn replica(mut self, driver: D) -> Self {
        self.replicas.push(driver);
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
    /// them only until another runtime uses the pool.
    pub fn runtime(mut self, runtime: tokio::runtime::Handle) -> Self {
        self.home = Home::Runtime(runtime);
        self
    }

    /// Like [`runtime`](Self::runtime), on a thread that starts at first use and ends with the pool.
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
        self.validate()?;
        let host = Host::new(self.home.clone());
        Ok(Pool::new(self.into_shared(host, None)))
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        if !self.replicas.is_empty() && !self.driver.has_progress() {
            let driver = std::any::type_name::<D>();
            let words =
                format!("replica is not supported: the driver {driver} cannot give a position");
            return Err(Error::new(ErrorKind::Config, words));
        }
        self.config.validate()
    }

    pub(crate) fn into_shared(self, host: Host, member: Option<Membership<D>>) -> Arc<Shared<D>> {
        let Self { driver, config, on_connect, reset, on_report, sandbox, mut replicas, .. } = self;
        replicas.retain(|_| sandbox.is_none());
        let family = member.as_ref().and_then(|member| member.family);
        let (group, listing) = member.map(|member| (member.group, member.listing)).unzip();
        let history = group.as_ref().map(|group| group.history.clone()).unwrap_or_default();
        let driver = Arc::new(driver);
        let setup =
            Setup { driver, config, on_connect, reset, on_report, host, group, family, history };
        Shared::new(setup, sandbox, listing, |pool, setup| Role::new(pool, setup, replicas))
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
