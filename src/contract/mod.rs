//! What a driver implements: the traits, and the plain values that they pass.

mod driver;
mod effect;
mod fault;
mod replicated;
mod server;
mod sessions;
mod transactional;
mod upkeep;

pub use driver::Driver;
pub use effect::{Effect, Usage};
pub use fault::Fault;
pub use futures::future::BoxFuture;
pub(crate) use replicated::{NO_WRITES, is_beyond_standby};
pub use replicated::{Position, Progress, Replicated, Writes};
pub use server::Server;
pub use sessions::Sessions;
pub use transactional::{Isolation, SqlDriver, Step, Transactional};
pub(crate) use upkeep::Deferral;
pub use upkeep::{Occasion, Opened, Remote, Return};
