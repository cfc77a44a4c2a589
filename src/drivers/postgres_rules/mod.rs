//! What every PostgreSQL driver does alike.

mod functions;
mod reset;
mod seen;
mod server_error;
pub(super) mod settings;
mod stale;
mod unsent;

#[cfg(feature = "sqlx")]
pub(super) use functions::literal;
pub(super) use functions::{CallsFunctions, Functions, check_calls};
#[cfg(feature = "postgres")]
pub(super) use reset::{FIND_PREPARED, shorten};
pub(super) use reset::{LOGIN_SETTINGS, reset_statements};
pub(super) use seen::{Seen, UNCONFIRMED};
pub(super) use server_error::{COMMITTED_UNSEEN, ServerError};
pub(super) use stale::{Cached, SecondTry};
pub(super) use unsent::Unsent;

pub(super) const UNIX_TIME: &str = "extract(epoch FROM clock_timestamp())::bigint";
