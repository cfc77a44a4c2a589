//! What a driver says of a statement, and what the pool remembers of that.

/// What an operation may do to the session, from least to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Effect {
    /// An ordinary read or write.
    Plain,
    /// Something else that leaves nothing in the session once its transaction ends.
    Local,
    /// It leaves state in the session: a setting, a temporary table, an advisory lock.
    Session,
    /// The driver cannot see what it does. In a transaction, the pool checks afterwards that the
    /// transaction is still good.
    Unknown,
    /// It begins or ends a transaction. The pool refuses it inside one of its own.
    TransactionControl,
}

/// How the last owner used a connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub(crate) changed: bool,
    pub(crate) has_written: bool,
}

impl Usage {
    /// Whether every operation was [`Effect::Plain`], inside transactions too.
    pub fn is_plain(self) -> bool {
        !self.changed
    }

    /// Whether every operation was plain, and [showed no write](crate::driver::Operation::mark_writes).
    pub fn only_reads(self) -> bool {
        !self.changed && !self.has_written
    }
}
