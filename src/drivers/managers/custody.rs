//! Who has had a manager's connection, which decides what the manager's check can prove.

use super::ManagerError;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Follows one connection from the pool to an owner and back.
///
/// Its flags are atomic because a checkout and a dereference have only a shared borrow.
#[derive(Default)]
pub(crate) struct Custody {
    is_lent: AtomicBool,
    /// Its present owner has reached the connection.
    is_in_use: AtomicBool,
    /// It was reached between owners, where only the pool's hooks run.
    is_set_up: AtomicBool,
    /// A call of its present owner has failed.
    has_failed: bool,
    /// A call of an earlier owner failed, and the manager has not looked at it since.
    is_in_doubt: bool,
}

impl Custody {
    /// Notes a checkout, and says whether the connection may be lent.
    ///
    /// Any error may be a lost connection. A pool that is set not to reset would lend that one for ever.
    pub(crate) fn lend(&self) -> bool {
        self.is_lent.store(true, Relaxed);
        !self.is_in_doubt
    }

    pub(crate) fn note_access(&self) {
        let flag = if self.is_lent.load(Relaxed) { &self.is_in_use } else { &self.is_set_up };
        flag.store(true, Relaxed);
    }

    pub(crate) fn note_call(&mut self, has_failed: bool) {
        self.has_failed |= has_failed;
    }

    pub(crate) fn note_return(&mut self) {
        self.is_in_doubt |= std::mem::take(&mut self.has_failed);
        *self.is_lent.get_mut() = false;
        *self.is_in_use.get_mut() = false;
    }

    pub(crate) fn note_passed_check(&mut self) {
        self.is_in_doubt = false;
    }

    #[cfg(feature = "deadpool")]
    pub(crate) fn is_set_up(&self) -> bool {
        self.is_set_up.load(Relaxed)
    }

    /// Fails a ping in the middle of a loan, which asks whether a dropped call has ended.
    ///
    /// No manager promises that: its check may do no I/O, or take the old call's reply for its own.
    pub(crate) fn refuse_if_in_use<E>(&self) -> Result<(), ManagerError<E>> {
        if self.is_in_use.load(Relaxed) {
            return Err(ManagerError::new("a manager cannot show that a dropped call has ended"));
        }
        Ok(())
    }
}
