//! Collecting a result. Every row is read, even if few are kept, so that a late error is seen.

use std::fmt;

/// Which rows the caller wants.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Keep {
    All,
    First,
    None,
}

pub(super) struct Rows<R> {
    keep: Keep,
    pub(super) kept: Vec<R>,
    found: u64,
}

impl<R> Rows<R> {
    pub(super) fn new(keep: Keep) -> Self {
        Self { keep, kept: Vec::new(), found: 0 }
    }

    pub(super) fn push(&mut self, row: R) {
        if self.keep == Keep::All || (self.keep == Keep::First && self.found == 0) {
            self.kept.push(row);
        }
        self.found += 1;
    }

    pub(super) fn exactly_one(mut self) -> Result<R, RowCount> {
        let row = self.kept.pop().filter(|_| self.found == 1);
        row.ok_or(RowCount { expected: "one row", found: self.found })
    }

    pub(super) fn at_most_one(mut self) -> Result<Option<R>, RowCount> {
        match self.found {
            0 | 1 => Ok(self.kept.pop()),
            found => Err(RowCount { expected: "at most one row", found }),
        }
    }
}

/// A query returned more or fewer rows than its caller allowed.
#[derive(Debug)]
pub(super) struct RowCount {
    expected: &'static str,
    found: u64,
}

impl fmt::Display for RowCount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "expected {}, and the query returned {} rows", self.expected, self.found)
    }
}
