//! What every PostgreSQL driver does alike.

mod functions;
mod progress;
mod reset;
mod seen;
mod server_error;
pub(super) mod settings;
mod stale;
mod unsent;

#[cfg(feature = "sqlx")]
pub(super) use functions::literal;
pub(super) use functions::{CallsFunctions, Functions, check_calls, runs_again};
pub(super) use progress::{PROGRESS, read_progress};
#[cfg(feature = "postgres")]
pub(super) use reset::{FIND_PREPARED, shorten};
pub(super) use reset::{LOGIN_SETTINGS, reset_statements};
pub(super) use seen::{Seen, UNCONFIRMED};
pub(super) use server_error::{COMMITTED_UNSEEN, ServerError};
pub(super) use settings::read_only_session;
pub(super) use stale::{Cached, SecondTry};
pub(super) use unsent::Unsent;

pub(super) const UNIX_TIME: &str = "extract(epoch FROM clock_timestamp())::bigint";
/// How many rows of a stream inside `on_replica` are read before its caller gets the first. Until
/// then it can run again on another server.
pub(super) const HELD_BACK: usize = 1000;
