//! The vocabulary: errors, settings, declared sessions, and what a pool says of itself.

mod config;
mod error;
mod report;
mod session;
mod shield;
mod status;
mod time;

pub(crate) use config::with_settings;
pub use config::{Config, Reset};
pub use error::{BoxError, Error, ErrorKind};
pub(crate) use report::Site;
pub use report::{Holder, HolderState, Report, ReportKind};
pub use session::Session;
pub(crate) use shield::shielded;
pub use status::{GroupStatus, ReplicaState, Snapshot, Status, Waiters};
pub(crate) use time::{LATE, TICK, Time};
