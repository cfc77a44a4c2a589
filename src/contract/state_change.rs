//! What a statement leaves on its connection, as far as another handle to it could notice.

use super::Effect;

/// A kind of state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(any(feature = "mysql", feature = "postgres", feature = "sqlite")), allow(dead_code))]
pub(crate) enum Kept {
    /// A lock or a watch, which matters only to those who take or end one.
    Lock,
    /// A raw transaction.
    Transaction,
    Setting,
    Other,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct StateChange {
    pub(crate) leaves: Option<Kept>,
    /// What it leaves ends with its transaction.
    pub(crate) is_local: bool,
    pub(crate) ends_locks: bool,
    pub(crate) ends_transaction: bool,
    /// The same for two statements that surely touch the same thing.
    pub(crate) key: Option<std::num::NonZeroU32>,
}

impl StateChange {
    /// All that can be said without the statement's text.
    #[inline]
    pub(crate) fn of(effect: Effect) -> Self {
        Self { leaves: (effect == Effect::Session).then_some(Kept::Other), ..Self::default() }
    }

    #[inline]
    pub(crate) fn is_any(self) -> bool {
        self.leaves.is_some() | self.ends_locks | self.ends_transaction
    }

    #[cfg(any(feature = "mysql", feature = "postgres", feature = "redis", feature = "sqlite"))]
    pub(crate) fn keyed(self, key: impl std::hash::Hash) -> Self {
        use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(key);
        Self { key: std::num::NonZeroU32::new(hash as u32 | 1), ..self }
    }
}

/// Whether a statement reads the latest id or row count of its connection, and may replace it.
#[derive(Clone, Copy, Default)]
pub(crate) struct Leftovers {
    pub(crate) reads_id: bool,
    pub(crate) makes_id: bool,
    pub(crate) reads_counts: bool,
    pub(crate) makes_counts: bool,
}

impl Leftovers {
    #[inline]
    pub(crate) fn is_any(self) -> bool {
        self.reads_id | self.makes_id | self.reads_counts | self.makes_counts
    }
}
