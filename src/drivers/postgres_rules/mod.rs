//! What every PostgreSQL driver does alike.

mod reset;
mod seen;
mod server_error;
mod stale;
mod unsent;

#[cfg(feature = "postgres")]
pub(super) use reset::{FIND_PREPARED, shorten};
pub(super) use reset::{LOGIN_SETTINGS, reset_statements};
pub(super) use seen::{Seen, UNCONFIRMED};
pub(super) use server_error::{COMMITTED_UNSEEN, ServerError};
pub(super) use stale::{Cached, SecondTry};
pub(super) use unsent::Unsent;

pub(super) const UNIX_TIME: &str = "extract(epoch FROM clock_timestamp())::bigint";
