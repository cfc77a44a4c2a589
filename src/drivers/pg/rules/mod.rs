//! What PostgreSQL's statements, settings and errors mean, apart from any I/O.

mod catalog;
mod progress;
pub(super) mod refusal;
mod reset;
mod schema;
mod seen;
mod server_error;
pub(super) mod settings;
mod stale;
mod unsent;

pub(super) use catalog::{Catalog, FIRST_USER_OID, Look};
pub(super) use progress::{FLUSH_LOG, PROGRESS, read_progress};
pub(super) use reset::{FIND_PREPARED, ISOLATE, LOGIN_SETTINGS, reset_statements, shorten};
pub(super) use schema::{Generation, Schema, may_reach_code, traces};
pub(super) use seen::{Seen, UNCONFIRMED};
pub(super) use server_error::{COMMITTED_UNSEEN, ServerError};
pub(super) use stale::{Cached, IN_FAILED_TRANSACTION};
pub(super) use unsent::Unsent;

use std::fmt::Write;

/// How much of a stream inside `on_replica` is read before its caller gets the first row. Until then it
/// can run again on another server.
pub(super) const HELD_BACK: Amount = Amount { rows: 1000, bytes: 1 << 20 };

/// So many rows, of so many bytes in all.
#[derive(Clone, Copy, Default)]
pub(super) struct Amount {
    pub(super) rows: usize,
    pub(super) bytes: usize,
}

impl Amount {
    pub(super) fn add_row(&mut self, bytes: usize) {
        self.rows += 1;
        self.bytes += bytes;
    }

    pub(super) fn is_below(self, limit: Self) -> bool {
        self.rows < limit.rows && self.bytes < limit.bytes
    }
}

/// A string that means the same under any settings. It has no quote or backslash of the text's.
pub(super) fn literal(text: &str) -> String {
    let mut literal = text.chars().fold("E'".to_owned(), |mut literal, c| {
        match c {
            '\'' | '\\' | '\0' => _ = write!(literal, "\\x{:02x}", u32::from(c)),
            _ => literal.push(c),
        }
        literal
    });
    literal.push('\'');
    literal
}
