//! What a driver says of an error.

/// What a driver's error means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// A statement failed, which fails its transaction or savepoint. From `connect`: try again.
    Other,
    /// The server saw nothing wrong, as when a row was expected and none came.
    Harmless,
    /// The transaction lost to another, and should run again.
    Conflict,
    /// The connection is gone, or its server is going away.
    Disconnected,
    /// A server that took writes no longer does.
    ReadOnly,
    /// The work may have been committed, in whole or in part.
    OutcomeUnknown,
    /// From `connect`: trying again will not help, as with a wrong password.
    Rejected,
    /// The connection was closed over a limit of time or size, which the caller would break again.
    OverLimit,
    /// Like [`OverLimit`](Self::OverLimit), for a transaction that lay idle, so the call did not run.
    IdleTooLong,
    /// A write was refused, and none of the driver's connections has been writable. The pool opens
    /// one more, and classifies the error again.
    ///
    /// A pool that has seen only read-only sessions keeps them. It opens one brief connection beyond `max_size`, and
    /// retires the others only if that one can write: up to three times in a row, and then once a second. In a group, which
    /// has no room for that one, it retires them without asking.
    Standby,
    /// A [deferred reset](super::Return::defer_reset) failed, so none of this owner's calls has run. The
    /// operation's next step gets another connection, inside the same transactions.
    NotReset,
    /// The driver has turned the call down, and nothing of it has run. Its words name the fix. It
    /// fails its transaction or savepoint.
    Misuse,
}
