//! What a driver adds to take declared sessions.

use super::{Driver, Effect};
use crate::base::Session;

/// A driver whose pools have [`with_session`](crate::Pool::with_session).
#[expect(unused_variables, reason = "the defaults name their parameters for the docs")]
pub trait Sessions: Driver {
    /// Gives the connection the settings of a declared session, and puts back what earlier ones
    /// replaced and this one does not name. Its error must name the setting, and not show its value.
    ///
    /// The pool calls it before each use of a connection that is in a session, or has been in one
    /// since its [`reset`](Driver::reset). `next` is what that use may do. A rollback may have undone
    /// the last call, and so may a use that was not plain.
    fn apply_session(
        &self,
        connection: &mut Self::Connection,
        session: &Session,
        next: Effect,
    ) -> impl Future<Output = Result<(), Self::Error>> + Send;

    /// Offers to leave out [`apply_session`](Self::apply_session). It must do no I/O.
    ///
    /// `true` says that the connection surely has this session, or that the driver will send it in
    /// front of the next call, which cannot run without it.
    fn defer_session(
        &self,
        connection: &mut Self::Connection,
        session: &Session,
        next: Effect,
    ) -> bool {
        false
    }

    /// The declared session in which the server refuses a lone write, for work that may only read.
    /// Without one, only [`Writes::Yes`](super::Writes::Yes) is refused there.
    fn read_only_session(&self) -> Option<Session> {
        None
    }
}
