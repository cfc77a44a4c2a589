//! The pool's rules, as plain state machines.
//!
//! Events and the time go in; effects come out. Nothing here locks, reads a clock, does I/O or
//! runs foreign code, so a caller may hold a lock around any call.

pub(crate) mod backoff;
pub(crate) mod cycle;
pub(crate) mod lending;
pub(crate) mod line;
pub(crate) mod reaper;
pub(crate) mod slots;
pub(crate) mod time;
pub(crate) mod turns;
pub(crate) mod upkeep;

use slots::Stamp;
use smallvec::SmallVec;
use std::task::Waker;

/// The types that the rules carry without looking inside.
pub(crate) trait Parts {
    /// A connection.
    type Item;
    /// The reaper's way to a lent connection.
    type Tether: Clone;
    /// Who asked.
    type Who: Copy;
    /// Why a wait failed.
    type Failure: Clone;
}

/// Background work on one slot. Whoever runs it must report back under the same stamp.
pub(crate) enum Job<P: Parts> {
    Connect,
    Check(P::Item),
    Reset(P::Item),
    Close(P::Item),
    /// The borrower's grace ran out.
    Cut(P::Tether),
}

/// Something to do once the lock is released.
pub(crate) enum Effect<P: Parts> {
    Wake(Waker),
    Start(Stamp, Job<P>),
    /// The keeper must tick sooner than it planned to.
    Rouse,
    /// A connection opened, closed or failed to open.
    Changed,
    // The rest only carry a destructor out from under the lock.
    DropWaker(Waker),
    DropTether(P::Tether),
    DropFailure(P::Failure),
}

pub(crate) type Effects<P> = SmallVec<[Effect<P>; 2]>;
