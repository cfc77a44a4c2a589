//! The values that the machine carries. Each checks that its destructor runs outside the locks.

use crate::machine::Parts;
use crate::sync::assert_unlocked;

pub(crate) struct ModelParts;

impl Parts for ModelParts {
    type Item = Connection;
    type Tether = Tether;
    type Who = Name;
    type Failure = Failure;
}

pub(crate) type Name = &'static str;

pub(crate) struct Connection {
    /// Counts from 1, in the order of opening.
    pub(crate) id: usize,
    /// How many transactions and savepoints the server has open on it.
    pub(crate) depth: usize,
}

impl Drop for Connection {
    fn drop(&mut self) {
        assert_unlocked("a connection was dropped");
    }
}

#[derive(Clone)]
pub(crate) struct Tether {
    pub(super) connection: usize,
}

impl Drop for Tether {
    fn drop(&mut self) {
        assert_unlocked("a tether was dropped");
    }
}

/// Why a checkout failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Why {
    TimedOut,
    Closed,
    Rejected,
    Full,
    ScopeEnded,
}

#[derive(Clone)]
pub(crate) struct Failure(pub(super) Why);

impl Drop for Failure {
    fn drop(&mut self) {
        assert_unlocked("a failure was dropped");
    }
}
