//! The connections to one server: a pool of them, and the lease of one that is lent.
//!
//! The two halves name each other, since a slot points to its lease for the reaper, and a lease gives
//! its connection back. Neither knows of scopes, or of any other server. What they must know of a
//! caller comes in a [`Request`] or in [`Needs`], and what others must hear goes to an [`Observer`] or
//! a [`Witness`].

mod calls;
mod lease;
mod pool;
mod session_state;

pub(crate) use calls::{SessionCalls, StepCalls};
pub(crate) use lease::{
    Access, Act, AfterRollback, AnyHandle, Callers, Condition, Frame, Handle, Hold, Hooks, Landed,
    Lease, Marks, Needs, Passage, Place, Purpose, Reporter, Turn, User, Witness, frame, statement,
};
#[cfg(any(feature = "actix", feature = "kameo", feature = "ractor"))]
pub(crate) use pool::Serving;
pub use pool::tasks::watch;
pub(crate) use pool::trace::StatementTrace;
pub(crate) use pool::{
    Blocked, Checkout, ConnectionHook, Duty, Group, History, Host, KeepAlive, Label, Link, Listing,
    Observer, Origin, Priority, Remembered, ReportHook, Request, Sandbox, Seen, ServerPool, Setup,
    Undelivered, Who, next_id, tasks,
};
pub(crate) use session_state::Uncommitted;
use session_state::{ExtraLevel, SessionState};
