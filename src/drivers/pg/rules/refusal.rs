//! How the wire turns a request down: it sends, in its place, a syntax error that quotes the reason.
//!
//! So the refusal reaches any client in order, fails the transaction as any error does, and shows in
//! the server's log.

use super::ServerError;

pub(crate) const SQLSTATE: &str = "42601";
const START: &str = "scopepool has not run this, because ";

pub(crate) fn words(why: &str) -> String {
    format!("{START}{why}.")
}

pub(crate) fn sql(why: &str) -> String {
    super::literal(&words(why))
}

/// The words of a refusal, without the server's around them.
pub(crate) fn found_in(error: &ServerError) -> Option<&str> {
    let message = Some(&error.message).filter(|_| error.sqlstate == SQLSTATE)?;
    message.get(message.find(START)?..message.rfind('.')?)
}

/// The words of a request that was skipped: plans must be discarded first, or the one ahead of it in
/// its flight has not run.
pub(crate) const SEND_AGAIN: &str = "scopepool has skipped this, and will send it again";

pub(crate) fn asks_to_send_again(error: &ServerError) -> bool {
    error.sqlstate == SQLSTATE && error.message == SEND_AGAIN
}
