//! What every PostgreSQL driver does alike.

mod catalog;
mod functions;
mod progress;
pub(super) mod refusal;
mod reset;
mod schema;
mod seen;
mod server_error;
pub(super) mod settings;
mod stale;
mod unsent;

pub(super) use functions::{CallsFunctions, check_calls, literal, runs_again};
pub(super) use progress::{PROGRESS, read_progress};
#[cfg(feature = "postgres")]
pub(super) use reset::{FIND_PREPARED, ISOLATE, shorten};
pub(super) use reset::{LOGIN_SETTINGS, reset_statements};
pub(super) use schema::{Generation, Schema};
pub(super) use seen::{Seen, UNCONFIRMED};
pub(super) use server_error::{COMMITTED_UNSEEN, ServerError};
pub(super) use settings::read_only_session;
pub(super) use stale::{Cached, SecondTry};
pub(super) use unsent::Unsent;
#[cfg(feature = "postgres")]
pub(super) use {catalog::Catalog, functions::refresh, schema::may_reach_code, schema::traces};

pub(super) const UNIX_TIME: &str = "extract(epoch FROM clock_timestamp())::bigint";
/// How many rows of a stream inside `on_replica` are read before its caller gets the first. Until
/// then it can run again on another server.
pub(super) const HELD_BACK: usize = 1000;
