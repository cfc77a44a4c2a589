//! Whether a call took effect. This is the only place that decides.

use crate::driver::Fault;

/// What a call could make permanent.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Sent {
    /// Nothing: it is inside a transaction, or it begins or undoes one.
    Uncommitted,
    /// Itself: a statement outside a transaction.
    Statement,
    Commit,
}

/// What the pool has heard of a call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Known {
    /// The server said that it worked, and the driver has no doubt.
    Success,
    Error(Fault),
    /// No answer came, so it may still be running.
    Nothing,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Outcome {
    Done,
    NotDone,
    Unknown,
}

pub(super) fn decide(sent: Sent, known: Known) -> Outcome {
    use Fault::{Conflict, Harmless, IdleTooLong, Other, ReadOnly, Rejected, Standby};
    match (sent, known) {
        (_, Known::Success) => Outcome::Done,
        (_, Known::Error(Fault::OutcomeUnknown)) => Outcome::Unknown,
        // Whatever became of the call, no COMMIT will follow it.
        (Sent::Uncommitted, _) => Outcome::NotDone,
        // Only the server's own refusal shows that nothing was kept.
        (_, Known::Error(Other | Conflict | ReadOnly | Standby | Rejected | IdleTooLong)) => {
            Outcome::NotDone
        }
        // The client's complaint about a parameter or a row is the statement's whole answer.
        (Sent::Statement, Known::Error(Harmless)) => Outcome::NotDone,
        _ => Outcome::Unknown,
    }
}
