//! How the wire turns a request down: it sends, in its place, a syntax error that quotes the reason.
//!
//! So the refusal reaches any client in order, fails the transaction as any error does, and shows in
//! the server's log.

use super::ServerError;

pub(in crate::drivers) const SQLSTATE: &str = "42601";
const START: &str = "scopepool has not run this, because ";

#[cfg(feature = "postgres")]
pub(in crate::drivers) fn words(why: &str) -> String {
    format!("{START}{why}.")
}

#[cfg(feature = "postgres")]
pub(in crate::drivers) fn sql(why: &str) -> String {
    super::literal(&words(why))
}

/// The words of a refusal, without the server's around them.
pub(in crate::drivers) fn found_in(error: &ServerError) -> Option<&str> {
    let message = Some(&error.message).filter(|_| error.sqlstate == SQLSTATE)?;
    message.get(message.find(START)?..message.rfind('.')?)
}

/// The words of a request that was skipped because plans must be discarded first.
pub(in crate::drivers) const SEND_AGAIN: &str = "scopepool has met a new IMMUTABLE function";

pub(in crate::drivers) fn asks_to_send_again(error: &ServerError) -> bool {
    error.sqlstate == SQLSTATE && error.message == SEND_AGAIN
}
