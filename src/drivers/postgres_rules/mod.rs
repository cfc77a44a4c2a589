//! What every PostgreSQL driver does alike.

mod reset;
mod seen;
mod server_error;
mod stale;

pub(super) use reset::{END_ANY_TRANSACTION, FIND_PREPARED, LOGIN_SETTINGS, reset_sql};
pub(super) use seen::{Seen, UNCONFIRMED};
pub(super) use server_error::{COMMITTED_UNSEEN, ServerError};
pub(super) use stale::{Cached, SecondTry};

pub(super) const UNIX_TIME: &str = "extract(epoch FROM clock_timestamp())::bigint";
