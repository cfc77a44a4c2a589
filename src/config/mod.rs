//! A pool's settings.

#[cfg(feature = "serde")]
mod or_never;

use crate::error::{Error, ErrorKind};
use std::time::Duration;

/// The pool starts `min_idle` connects at once, and a host has no more ports than this.
const MOST_IDLE: usize = u16::MAX as usize;

/// When the pool cleans a session between owners.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Serialize, serde::Deserialize),
    serde(rename_all = "snake_case")
)]
#[non_exhaustive]
pub enum Reset {
    /// After every owner that used the connection.
    #[default]
    #[cfg_attr(feature = "serde", serde(alias = "Always", alias = "ALWAYS"))]
    Always,
    /// Unless the owner ran only ordinary reads and writes, in its transactions too.
    ///
    /// The driver judges by the statements' text. It cannot see a function or a trigger that
    /// changes the session, and whatever one of those leaves behind reaches the next owner.
    #[cfg_attr(
        feature = "serde",
        serde(alias = "UnlessPlain", alias = "UNLESS_PLAIN", alias = "unless-plain")
    )]
    UnlessPlain,
    /// Never. The pool still rolls back its own transactions and stops abandoned statements.
    #[cfg_attr(feature = "serde", serde(alias = "Never", alias = "NEVER"))]
    Never,
}

/// A pool's settings as plain data. Each has a [`Builder`](crate::Builder) method of the same
/// name, which says what it does.
///
/// With the `serde` feature it loads from any format. Durations are written as `"5s"` or
/// `"30min"`, and any optional setting is switched off by `"never"`. An unknown key is an error.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Serialize, serde::Deserialize),
    serde(default, deny_unknown_fields)
)]
#[non_exhaustive]
pub struct Config {
    /// Default: `"default"`.
    pub name: String,
    /// Default: 10.
    pub max_size: usize,
    /// Default: 0.
    pub min_idle: usize,
    /// Default: no cap.
    #[cfg_attr(feature = "serde", serde(deserialize_with = "or_never::count"))]
    pub max_waiters: Option<usize>,
    /// Default: 5 s.
    #[cfg_attr(feature = "serde", serde(with = "humantime_serde"))]
    pub checkout_timeout: Duration,
    /// Default: 10 s.
    #[cfg_attr(feature = "serde", serde(with = "humantime_serde"))]
    pub connect_timeout: Duration,
    /// Default: 5 s.
    #[cfg_attr(feature = "serde", serde(with = "humantime_serde"))]
    pub lock_timeout: Duration,
    /// Default: none.
    #[cfg_attr(feature = "serde", serde(with = "or_never"))]
    pub statement_timeout: Option<Duration>,
    /// Default: 2 s.
    #[cfg_attr(feature = "serde", serde(with = "humantime_serde"))]
    pub ping_timeout: Duration,
    /// Default: 5 s.
    #[cfg_attr(feature = "serde", serde(with = "humantime_serde"))]
    pub cleanup_timeout: Duration,
    /// Default: 30 min.
    #[cfg_attr(feature = "serde", serde(with = "or_never"))]
    pub max_lifetime: Option<Duration>,
    /// Default: 10 min.
    #[cfg_attr(feature = "serde", serde(with = "or_never"))]
    pub idle_timeout: Option<Duration>,
    /// Default: 1 s.
    #[cfg_attr(feature = "serde", serde(with = "or_never"))]
    pub ping_after: Option<Duration>,
    /// Default: none.
    #[cfg_attr(feature = "serde", serde(with = "or_never"))]
    pub keepalive: Option<Duration>,
    /// Default: [`Reset::Always`].
    pub reset: Reset,
    /// Default: false.
    pub require_scope: bool,
    /// Default: 1 s.
    #[cfg_attr(feature = "serde", serde(with = "humantime_serde"))]
    pub guard_grace: Duration,
    /// Default: 30 s.
    #[cfg_attr(feature = "serde", serde(with = "or_never"))]
    pub unused_timeout: Option<Duration>,
    /// Default: false.
    pub revoke_unused_sessions: bool,
    /// Default: 1 s.
    #[cfg_attr(feature = "serde", serde(with = "or_never"))]
    pub report_wait_after: Option<Duration>,
    /// Default: 30 s.
    #[cfg_attr(feature = "serde", serde(with = "or_never"))]
    pub report_hold_after: Option<Duration>,
    /// Default: none.
    #[cfg_attr(feature = "serde", serde(with = "or_never"))]
    pub max_hold: Option<Duration>,
}

impl Default for Config {
    fn default() -> Self {
        let seconds = Duration::from_secs;
        Self {
            name: "default".to_owned(),
            max_size: 10,
            min_idle: 0,
            max_waiters: None,
            checkout_timeout: seconds(5),
            connect_timeout: seconds(10),
            lock_timeout: seconds(5),
            statement_timeout: None,
            ping_timeout: seconds(2),
            cleanup_timeout: seconds(5),
            max_lifetime: Some(seconds(30 * 60)),
            idle_timeout: Some(seconds(10 * 60)),
            ping_after: Some(seconds(1)),
            keepalive: None,
            reset: Reset::Always,
            require_scope: false,
            guard_grace: seconds(1),
            unused_timeout: Some(seconds(30)),
            revoke_unused_sessions: false,
            report_wait_after: Some(seconds(1)),
            report_hold_after: Some(seconds(30)),
            max_hold: None,
        }
    }
}

impl Config {
    pub(crate) fn validate(&self) -> Result<(), Error> {
        self.validate_size(self.max_size)?;
        let must_be_positive = [
            ("connect_timeout", Some(self.connect_timeout)),
            ("statement_timeout", self.statement_timeout),
            ("ping_timeout", Some(self.ping_timeout)),
            ("cleanup_timeout", Some(self.cleanup_timeout)),
            ("max_lifetime", self.max_lifetime),
            ("idle_timeout", self.idle_timeout),
            ("keepalive", self.keepalive),
            ("unused_timeout", self.unused_timeout),
            ("max_hold", self.max_hold),
        ];
        match must_be_positive.iter().find(|(_, value)| *value == Some(Duration::ZERO)) {
            Some((name, _)) => {
                Err(Error::new(ErrorKind::Config, format!("{name} must be longer than zero")))
            }
            None => Ok(()),
        }
    }

    pub(crate) fn validate_size(&self, max_size: usize) -> Result<(), Error> {
        let complaint = if max_size == 0 {
            "max_size must be at least 1".to_owned()
        } else if self.min_idle > max_size {
            format!("min_idle ({}) must not be above max_size ({max_size})", self.min_idle)
        } else if self.min_idle > MOST_IDLE {
            format!("min_idle ({}) must not be above {MOST_IDLE}", self.min_idle)
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::Config, complaint))
    }
}
