//! What a driver has said of a statement.

use crate::base::{Error, Site};
use crate::contract::{Effect, Leftovers, StateChange, Writes};

#[derive(Clone, Copy)]
pub(super) struct Facts {
    pub(super) effect: Effect,
    pub(super) writes: Writes,
    pub(super) caller: Caller,
    pub(super) state: StateUse,
    /// It may leave state that its text does not show.
    pub(super) has_hidden_state: bool,
    pub(super) needs_primary: bool,
    /// It is one of the writers that the driver holds back.
    pub(super) is_writer: bool,
    pub(super) change: StateChange,
    pub(super) leftovers: Leftovers,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Caller {
    User,
    /// Its site is a driver's.
    Library,
    /// It runs in no declared session, and depends on no state.
    Pool,
}

/// How a statement depends on others of its connection. With any but the first, it makes no sense on
/// a checkout of its own.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum StateUse {
    Independent,
    OnlySets,
    Reads,
}

impl Facts {
    #[inline]
    pub(super) fn new(effect: Effect, writes: Writes) -> Self {
        Self {
            effect,
            writes,
            caller: Caller::User,
            state: StateUse::Independent,
            has_hidden_state: false,
            needs_primary: false,
            is_writer: false,
            change: StateChange::of(effect),
            leftovers: Leftovers::default(),
        }
    }

    #[inline]
    pub(super) fn leaves_state(&self) -> bool {
        self.effect > Effect::Local || self.has_hidden_state
    }

    /// Why it cannot run outside a scope, where each call has a connection to itself.
    pub(super) fn needs_scope(&self, site: Site) -> Error {
        let (what, other_fix) = match self.state {
            StateUse::Reads => (
                "reads what an earlier one left on its connection",
                "have that one return the value",
            ),
            _ => (
                "begins or ends state that only its own connection has",
                "use transaction(), with_session() or on_connect",
            ),
        };
        Error::misuse(format!(
            "the statement at {site} was not run: it {what}, and outside a scope each call has a connection \
             to itself. Put the calls in one scopepool::scope() or in one batch, or {other_fix}"
        ))
    }
}
