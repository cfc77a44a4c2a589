//! The one table of settings, from which come `Config`, its defaults and the builder's methods.

use super::Reset;
#[cfg(feature = "serde")]
use super::or_never;
use crate::base::{Error, ErrorKind};
use std::time::Duration;

macro_rules! define_config {
    ($(
        $(#[$doc:meta])*
        $([$($serde:tt)*])?
        $name:ident: $(into $loose:ty)? $(as $exact:ty)? = $default:expr, $words:literal $(, > $zero:ident)?;
    )*) => {
        /// A pool's settings as plain data. Each has a [`Builder`](crate::Builder) method of the same name.
        ///
        /// With the `serde` feature it loads from any format. Durations are written as `"5s"` or
        /// `"30min"`, and any optional setting is switched off by `"never"`. An unknown key is an
        /// error.
        #[derive(Clone, Debug, PartialEq, Eq)]
        #[cfg_attr(
            feature = "serde",
            derive(serde::Serialize, serde::Deserialize),
            serde(default, deny_unknown_fields)
        )]
        #[non_exhaustive]
        pub struct Config {$(
            $(#[$doc])*
            #[doc = ""]
            #[doc = $words]
            $(#[cfg_attr(feature = "serde", serde($($serde)*))])?
            pub $name: $($loose)? $($exact)?,
        )*}

        impl Default for Config {
            fn default() -> Self {
                Self { $($name: $default),* }
            }
        }

        impl Config {
            pub(crate) fn validate(&self) -> Result<(), Error> {
                self.validate_size(self.max_size)?;
                $($(if Option::from(self.$name) == Some(Duration::$zero) {
                    let complaint = concat!(stringify!($name), " must be longer than zero");
                    return Err(Error::new(ErrorKind::Config, complaint));
                })?)*
                Ok(())
            }
        }
    };
}

/// Hands the table to another macro.
///
/// A row has a setting's docs, how serde reads it, its type, its default as a value and in words,
/// and `> ZERO` if zero is refused. The method of one marked `into` takes a value or an `Option`.
macro_rules! table { ($reader:ident) => { $reader! {
    /// Names the pool in errors, events and metrics.
    name: into String = "default".to_owned(), "Default: `\"default\"`.";
    /// The most connections that may exist, counting each from the start of its connect to the
    /// end of its close.
    max_size: as usize = 10, "Default: 10.";
    /// How many idle connections the pool keeps ready, once it has been used.
    min_idle: as usize = 0, "Default: 0.";
    /// How many of `max_size` are kept for [`urgent`](crate::urgent) work and for second checkouts.
    /// It must be less than that. The reserve is room, and is opened when it is first needed.
    ///
    /// `urgent` orders checkouts only. It does not pass a sibling on the scope's connection, or SQLite's
    /// waiting writers.
    reserve: as usize = 0, "Default: 0.";
    /// Refuses a checkout at once if this many already wait for connections that are in use. Urgent
    /// checkouts count only each other.
    [deserialize_with = "or_never::count"]
    max_waiters: into Option<usize> = None, "Default: no cap.";
    /// Once callers have been giving up their waits at about the same age, refuses at once a newcomer
    /// who would wait for more than half of that. Urgent and second checkouts are exempt.
    ///
    /// With `false`, a pool that is asked for more than it can serve may serve nobody in time.
    ///
    /// - It takes four callers who give up, and one for every ten that are served. So the pool loses about one caller's patience
    ///   in finding out: a second, if clients wait for a second.
    /// - It stops a second after the last refusal, or as soon as a queue of ten or more has drained. After a minute it finds out afresh.
    /// - Urgent work, second checkouts and an elastic scope that has been served before are never refused for this. Nor is
    ///   anyone while the server is unreachable or the pool is paused. After `release()`, or on another server, an ordinary scope
    ///   is a newcomer again.
    /// - SQLite's queue of writers is not covered.
    shed_load: as bool = true, "Default: true.";
    /// How long a checkout waits. A connect that takes longer goes on, and serves a later caller.
    ///
    /// With zero, a checkout takes an idle connection or fails, and waits for no ping or reset either. In a
    /// queue that serves over 10,000 checkouts a second, a timeout of 2 s or more may end up to 0.2 s late. With
    /// `shed_load`, one wait now and then may last 2% and 2 ms longer, so that the pool sees whether its caller gives up.
    [with = "humantime_serde"]
    checkout_timeout: as Duration = Duration::from_secs(5), "Default: 5 s.";
    /// How long opening a connection may take, with its `on_connect` hook.
    [with = "humantime_serde"]
    connect_timeout: as Duration = Duration::from_secs(10), "Default: 10 s.", > ZERO;
    /// How long a branch of a scope waits for its turn on the connection. It starts again at each
    /// hand-off, and does not count a running statement.
    [with = "humantime_serde"]
    lock_timeout: as Duration = Duration::from_secs(5), "Default: 5 s.";
    /// How long a statement may run before the pool cancels it. If the server then answers nothing
    /// within `ping_timeout`, the connection counts as lost. It does not cover work under
    /// [`lock`](crate::Conn::lock), or the time for which a stream is open. It starts again for the
    /// end of a COPY.
    [with = "or_never"]
    statement_timeout: into Option<Duration> = None, "Default: none.", > ZERO;
    /// How long the server has to show that it is alive, when it is pinged or sent a cancel.
    [with = "humantime_serde"]
    ping_timeout: as Duration = Duration::from_secs(2), "Default: 2 s.", > ZERO;
    /// How long a reset, a close or the stopping of an abandoned statement may take.
    [with = "humantime_serde"]
    cleanup_timeout: as Duration = Duration::from_secs(5), "Default: 5 s.", > ZERO;
    /// Retires a connection at this age, less up to 10% drawn once for each. One that is in use
    /// then is retired when it comes back.
    [with = "or_never"]
    max_lifetime: into Option<Duration> = Some(Duration::from_secs(30 * 60)), "Default: 30 min.", > ZERO;
    /// Closes a connection that has been idle for this long, down to `min_idle`.
    [with = "or_never"]
    idle_timeout: into Option<Duration> = Some(Duration::from_secs(10 * 60)), "Default: 10 min.", > ZERO;
    /// Pings a connection before lending it, if it has been idle for this long.
    [with = "or_never"]
    ping_after: into Option<Duration> = Some(Duration::from_secs(1)), "Default: 1 s.";
    /// Pings idle connections this often, so that firewalls keep them open.
    [with = "or_never"]
    keepalive: into Option<Duration> = None, "Default: none.", > ZERO;
    /// When sessions are cleaned between owners.
    reset: as Reset = Reset::Always, "Default: [`Reset::Always`].";
    /// Makes [`Pool::conn`](crate::Pool::conn) an error outside a scope. Statement methods and
    /// transactions on the pool still work there, since they cannot leak.
    require_scope: as bool = false, "Default: false.";
    /// Whether a use outside [`Pool::with_session`](crate::Pool::with_session) is an error. Work
    /// for no tenant, such as a migration, declares an empty [`Session`](crate::Session).
    ///
    /// With `false`, work that has lost its tenant's session runs with the login's own rights.
    require_session: into Option<bool> = None,
        "Default: from when the pool or its group has had a session with an identity, or a `SessionLayer`.";
    /// A [`replica`](crate::Builder::replica) that is further behind than this gets no reads.
    [with = "or_never"]
    max_replica_lag: into Option<Duration> = Some(Duration::from_secs(30)), "Default: 30 s.";
    /// Lets the primary serve when every replica is down or lags. If not, such a read waits for a
    /// replica, up to `checkout_timeout`.
    replica_fallback: as bool = true, "Default: true.";
    /// How often a pool with replicas asks each server how far it has come.
    [with = "humantime_serde"]
    replica_check_every: as Duration = Duration::from_millis(100), "Default: 100 ms.", > ZERO;
    /// How long a guard or a stream may outlive its owner before the pool cuts the connection.
    [with = "humantime_serde"]
    guard_grace: as Duration = Duration::from_secs(1), "Default: 1 s.";
    /// Revokes an unscoped handle that lies unused for this long while others wait, if its session
    /// is plain. Any other is only reported.
    [with = "or_never"]
    unused_timeout: into Option<Duration> = Some(Duration::from_secs(30)), "Default: 30 s.", > ZERO;
    /// Lets `unused_timeout` also revoke a session with state in it, such as an advisory lock.
    revoke_unused_sessions: as bool = false, "Default: false.";
    /// Logs a warning when the oldest waiter has waited for this long.
    [with = "or_never"]
    report_wait_after: into Option<Duration> = Some(Duration::from_secs(1)), "Default: 1 s.";
    /// Reports, once, a connection that has been held for this long.
    [with = "or_never"]
    report_hold_after: into Option<Duration> = Some(Duration::from_secs(30)), "Default: 30 s.";
    /// Logs a warning for each statement that has its connection for this long, with its text and
    /// without its values.
    [with = "or_never"]
    report_statement_after: into Option<Duration> = None, "Default: none.";
    /// Opens a `tracing` span for each statement and transaction, with OpenTelemetry's database
    /// attributes. It has a statement's text, and none of its values.
    ///
    /// Comments are dropped. Names, `TRUE`, `FALSE` and `NULL` stay, and on SQLite so does a string in double
    /// quotes, which reads as a name. The text ends early at a string whose end depends on how the server reads
    /// backslashes. Redis shows only the names of a pipeline's first 20 commands, and a call of `run` has no text.
    /// A transaction with no hooks has no `outcome` if it was cancelled during its COMMIT.
    trace_statements: as bool = false, "Default: false.";
    /// Revokes a connection that has been held for this long, whoever has it.
    [with = "or_never"]
    max_hold: into Option<Duration> = None, "Default: none.", > ZERO;
} } }

pub(crate) use table as with_settings;

table!(define_config);
