//! An owner's latest statement, kept for a snapshot.

use super::{Dialect, masked};
#[cfg(any(feature = "mysql", feature = "sqlite"))]
use parking_lot::Mutex;

/// More than this would not be shown.
const MOST_BYTES: usize = 4096;

/// The part of a text that is kept. A string that is cut off is still masked to its end.
pub(crate) fn start_of(sql: &str) -> &str {
    &sql[..sql.floor_char_boundary(MOST_BYTES)]
}

/// Its values are taken out only when someone looks.
pub(crate) fn shown(start: &str, dialect: Dialect) -> Option<String> {
    (!start.is_empty()).then(|| masked(start, dialect))
}

#[cfg(any(feature = "mysql", feature = "sqlite"))]
#[derive(Default)]
pub(crate) struct Latest(Mutex<String>);

#[cfg(any(feature = "mysql", feature = "sqlite"))]
impl Latest {
    /// An empty text says that none is known.
    pub(crate) fn note(&self, sql: &str) {
        start_of(sql).clone_into(&mut self.0.lock());
    }

    pub(crate) fn show(&self, dialect: Dialect) -> Option<String> {
        shown(&self.0.lock(), dialect)
    }
}
