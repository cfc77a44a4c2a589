//! A pool's settings.

#[cfg(feature = "serde")]
mod or_never;
mod settings;

pub use settings::Config;
pub(crate) use settings::with_settings;

use super::{Error, ErrorKind};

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
    /// The driver judges by the statements' text, and on PostgreSQL by the functions and triggers
    /// that they reach. Whatever those do not show reaches the next owner.
    #[cfg_attr(
        feature = "serde",
        serde(alias = "UnlessPlain", alias = "UNLESS_PLAIN", alias = "unless-plain")
    )]
    UnlessPlain,
    /// Never. The pool still rolls back its own transactions and stops abandoned statements.
    #[cfg_attr(feature = "serde", serde(alias = "Never", alias = "NEVER"))]
    Never,
}

impl Config {
    pub(crate) fn validate_size(&self, max_size: usize) -> Result<(), Error> {
        let complaint = if max_size == 0 {
            "max_size must be at least 1".to_owned()
        } else if self.reserve >= max_size {
            format!("reserve ({}) must be less than max_size ({max_size})", self.reserve)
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
