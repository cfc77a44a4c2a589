//! Whether a call took effect. This is the only place that decides.
//!
//! | Known | Inside a transaction | A lone statement, or COMMIT |
//! |---|---|---|
//! | Success, which the driver does not doubt | done | done |
//! | The server's refusal | not done | not done |
//! | A lost connection, or no answer | not done: no COMMIT follows | unknown |
//! | The driver says that it may have committed | unknown | unknown |
//!
//! Three checks come before it. The driver reviews each call, since a cancel can make a server report a
//! success that is only partial. A refused COMMIT is believed only if the connection then answers a
//! ping, since a proxy that gives up sounds like a server that refuses. And after `lock()` or `run`,
//! the driver is asked whether the transaction is still the pool's, before a COMMIT and before a
//! rollback alike.

use crate::base::{Error, ErrorKind};
use crate::contract::Fault;

/// What a call could make permanent.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Sent {
    /// Nothing: it is inside a transaction, or it begins or undoes one.
    Uncommitted,
    /// Itself: a statement outside a transaction.
    Statement,
    Commit,
}

/// Whether a call that failed may have taken effect. There is no `fault` if no answer came.
pub(super) fn is_unknown(sent: Sent, fault: Option<Fault>) -> bool {
    use Fault::{Conflict, Harmless, IdleTooLong, NotReset, Other, ReadOnly, Rejected, Standby};
    match (sent, fault) {
        (_, Some(Fault::OutcomeUnknown)) => true,
        // Whatever became of the call, no COMMIT will follow it.
        (Sent::Uncommitted, _) | (_, Some(NotReset)) => false,
        // Only the server's own refusal shows that nothing was kept.
        (
            _,
            Some(Other | Conflict | ReadOnly | Standby | Rejected | IdleTooLong | Fault::Misuse),
        ) => false,
        // The client's complaint about a parameter or a row is the statement's whole answer.
        (Sent::Statement, Some(Harmless)) => false,
        _ => true,
    }
}

/// The error of a call that failed, which says so if its outcome is unknown.
pub(super) fn explain(sent: Sent, fault: Option<Fault>, error: Error) -> Error {
    let what = match (sent, error.kind()) {
        _ if !is_unknown(sent, fault) => return error,
        (_, ErrorKind::OutcomeUnknown) => return error,
        (Sent::Commit, _) => "COMMIT",
        (Sent::Statement | Sent::Uncommitted, _) => "the statement",
    };
    let words = format!("outcome unknown: {what} was sent, and may or may not have taken effect");
    error.leads_to(ErrorKind::OutcomeUnknown, words)
}
