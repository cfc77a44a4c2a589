//! The transactions and savepoints that one handle has open.

use super::Diesel;
use crate::{Error, ErrorKind, Transaction};
use diesel::QueryResult;
use diesel::connection::{TransactionDepthChange, TransactionManagerStatus};
use diesel::result::Error as QueryError;
use std::num::NonZeroU32;
use std::sync::Arc;

#[derive(Default)]
pub(super) struct Levels {
    /// Outermost first.
    open: Vec<Level>,
    /// Diesel's own count of them, which it asks to borrow.
    pub(super) status: TransactionManagerStatus,
}

struct Level {
    /// What the instrumentation was told.
    depth: NonZeroU32,
    /// `None` for a closure's, which is ambient. It is shared only while a closure runs inside it.
    owned: Option<Arc<Transaction<Diesel>>>,
}

impl Levels {
    pub(super) fn count(&self) -> usize {
        self.open.len()
    }

    /// The innermost that was begun by hand.
    pub(super) fn owned(&self) -> Option<&Arc<Transaction<Diesel>>> {
        self.open.iter().rev().find_map(|level| level.owned.as_ref())
    }

    /// To Diesel a depth of 1 means BEGIN, so a transaction of the pool's around these counts too.
    pub(super) fn next_depth(&self, is_in_transaction: bool) -> NonZeroU32 {
        let outer = self.open.last().map_or(is_in_transaction.into(), |level| level.depth.get());
        NonZeroU32::MIN.saturating_add(outer)
    }

    pub(super) fn push(
        &mut self,
        depth: NonZeroU32,
        owned: Option<Transaction<Diesel>>,
    ) -> QueryResult<()> {
        self.tell_diesel(TransactionDepthChange::IncreaseDepth)?;
        self.open.push(Level { depth, owned: owned.map(Arc::new) });
        Ok(())
    }

    /// Drops the innermost if more than `count` are open, and returns its depth.
    pub(super) fn pop_above(&mut self, count: usize) -> Option<NonZeroU32> {
        if self.count() > count { self.pop().map(|level| level.depth) } else { None }
    }

    /// Takes the innermost, which must have been begun by hand.
    pub(super) fn pop_owned(&mut self) -> QueryResult<(NonZeroU32, Transaction<Diesel>)> {
        if self.open.last().is_some_and(|level| level.owned.is_none()) {
            let words = "transaction() cannot be ended by hand. Return Ok or Err from its closure";
            return Err(Error::new(ErrorKind::Misuse, words).into());
        }
        let Level { depth, owned } = self.pop().ok_or(QueryError::NotInTransaction)?;
        Ok((depth, owned.and_then(Arc::into_inner).ok_or(QueryError::BrokenTransactionManager)?))
    }

    fn pop(&mut self) -> Option<Level> {
        let level = self.open.pop()?;
        // It fails only if the caller has broken that count, and the level must end all the same.
        _ = self.tell_diesel(TransactionDepthChange::DecreaseDepth);
        Some(level)
    }

    fn tell_diesel(&mut self, change: TransactionDepthChange) -> QueryResult<()> {
        self.status.transaction_state()?.change_transaction_depth(change)
    }
}

/// Innermost first, so that no savepoint outlives the transaction that has the checkout.
impl Drop for Levels {
    fn drop(&mut self) {
        while self.open.pop().is_some() {}
    }
}
