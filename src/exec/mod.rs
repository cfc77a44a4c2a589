//! Running work on a connection: the one way to a turn, and the handles, guards and operations that
//! take it.

mod acquire;
mod conn;
mod facts;
pub(crate) mod failures;
mod guard;
mod operation;
mod read;
mod second;
mod siblings;
mod source;

pub(crate) use acquire::{Ask, Work, acquire, conn};
pub use conn::Conn;
use facts::{Caller, Facts, StateUse};
pub use guard::{Guard, OwnedGuard};
pub use operation::Operation;
pub(crate) use source::Source;
