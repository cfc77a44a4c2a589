//! Whether a call took effect. This is the only place that decides.

use crate::driver::Fault;
use crate::{Error, ErrorKind};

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
