//! Setting a pool up.

use crate::config::{Config, Reset};
use crate::driver::{BoxFuture, Driver, SqlDriver};
use crate::error::Error;
use crate::pool::Pool;
use crate::report::Report;
use crate::runtime::executor::Home;
use crate::runtime::shared::{Hooks, ReportHook, Shared};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

/// Sets a [`Pool`] up. [`Config`] lists the defaults. `None` switches an optional limit off.
#[must_use = "call build() to get the pool"]
pub struct Builder<D: Driver> {
    driver: D,
    config: Config,
    hooks: Hooks<D>,
    on_report: Option<ReportHook>,
    home: Home,
}

/// Defines one setter for each field of `Config`. Those marked `into` take a value or an `Option`.
macro_rules! setters {
    ($($(#[$doc:meta])* $name:ident: $(into $optional:ty)? $(= $plain:ty)?;)*) => {$(
        $(#[$doc])*
        pub fn $name(mut self, $name: $(impl Into<$optional>)? $($plain)?) -> Self {
            self.config.$name = $name.into();
            self
        }
    )*};
}

impl<D: Driver> Builder<D> {
    pub(crate) fn new(driver: D) -> Self {
        Self {
            driver,
            config: Config::default(),
            hooks: Hooks { on_connect: None, reset: None },
            on_report: None,
            home: Home::Caller,
        }
    }

    setters! {
        /// Names the pool in errors, events and metrics.
        name: into String;
        /// The most connections that may exist, counting each from the start of its connect to the
        /// end of its close.
        max_size: = usize;
        /// How many idle connections the pool keeps ready, once it has been used.
        min_idle: = usize;
        /// Refuses a checkout at once if this many already wait for connections that are in use.
        max_waiters: into Option<usize>;
        /// How long a checkout waits. A connect that takes longer goes on, and serves a later caller.
        checkout_timeout: = Duration;
        /// How long opening a connection may take, with its `on_connect` hook.
        connect_timeout: = Duration;
        /// How long a branch of a scope waits for its turn on the connection. It starts again at each
        /// hand-off, and does not count a running statement.
        lock_timeout: = Duration;
        /// How long a statement may run before the pool cancels it. If the server then answers nothing
        /// within `ping_timeout`, the connection counts as lost. It does not cover work under
        /// [`lock`](crate::Conn::lock), or the time for which a stream is open. It starts again for the
        /// end of a COPY.
        statement_timeout: into Option<Duration>;
        /// How long the server has to show that it is alive, when it is pinged or sent a cancel.
        ping_timeout: = Duration;
        /// How long a reset, a close or the stopping of an abandoned statement may take.
        cleanup_timeout: = Duration;
        /// Retires a connection at this age, less up to 10% drawn once for each. One that is in use
        /// then is retired when it comes back.
        max_lifetime: into Option<Duration>;
        /// Closes a connection that has been idle for this long, down to `min_idle`.
        idle_timeout: into Option<Duration>;
        /// Pings a connection before lending it, if it has been idle for this long.
        ping_after: into Option<Duration>;
        /// Pings idle connections this often, so that firewalls keep them open.
        keepalive: into Option<Duration>;
        /// When sessions are cleaned between owners.
        reset: = Reset;
        /// Makes [`Pool::conn`] an error outside a scope. Statement methods and transactions on the
        /// pool still work there, since they cannot leak.
        require_scope: = bool;
        /// How long a guard or a stream may outlive its owner before the pool cuts the connection.
        guard_grace: = Duration;
        /// Revokes an unscoped handle that lies unused for this long while others wait, if its session
        /// is plain. Any other is only reported.
        unused_timeout: into Option<Duration>;
        /// Lets `unused_timeout` also revoke a session with state in it, such as an advisory lock.
        revoke_unused_sessions: = bool;
        /// Logs a warning when the oldest waiter has waited for this long.
        report_wait_after: into Option<Duration>;
        /// Reports, once, a connection that has been held for this long.
        report_hold_after: into Option<Duration>;
        /// Revokes a connection that has been held for this long, whoever has it.
        max_hold: into Option<Duration>;
    }

    /// Replaces every setting above. Call it first, and override after it.
    pub fn config(mut self, config: Config) -> Self {
        self.config = config;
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
        self.hooks.on_connect = Some(Box::new(hook));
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
        self.hooks.reset = Some(Box::new(hook));
        self
    }

    /// Calls `hook` for each leak and long hold. It runs on an executor thread, and must not block.
    pub fn on_report(mut self, hook: impl Fn(&Report) + Send + Sync + 'static) -> Self {
        self.on_report = Some(Box::new(hook));
        self
    }

    /// Hosts the pool's sockets and background work on this runtime, and on a thread of the pool's
    /// own once that ends.
    ///
    /// By default they live on the runtimes of the pool's callers. That is wrong for runtimes that
    /// overlap and end at different times, such as parallel tests or actix arbiters.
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
        self.config.validate()?;
        Ok(Pool::new(Shared::new(self.driver, self.config, self.hooks, self.on_report, self.home)))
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
