//! What a driver implements: the traits, and the plain values that they pass.

mod driver;
mod effect;
mod fault;
mod pipeline;
mod replicated;
mod server;
mod sessions;
mod state_change;
mod transactional;
mod upkeep;
mod watchdog;

pub use driver::Driver;
pub use effect::{Effect, Usage};
pub use fault::Fault;
pub use futures::future::BoxFuture;
pub use pipeline::Role;
pub(crate) use replicated::{NO_WRITES, is_beyond_standby};
pub use replicated::{Position, Progress, Replicated, Writes};
pub use server::Server;
pub use sessions::Sessions;
pub(crate) use state_change::{Kept, Leftovers, StateChange};
pub use transactional::{Isolation, SqlDriver, Step, Transactional};
pub(crate) use upkeep::Deferral;
pub use upkeep::{Occasion, Opened, Remote, Return};
pub use watchdog::{Activity, Finding, Side, Traffic};
