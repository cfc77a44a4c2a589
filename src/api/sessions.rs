//! Declaring a session for a pool.

use super::Pool;
use crate::base::Session;
use crate::contract::Sessions;
use crate::scope::{Marked, WithSession, layers, sessions};
use crate::server::Seen;
use std::sync::Arc;

impl<D: Sessions> Pool<D> {
    /// Runs a future or a [`Stream`](futures::Stream) so that its every use of this pool has `session`'s settings,
    /// on whichever connection that runs. Nothing outside it has them.
    ///
    /// Inside another, it adds to that one's settings and overrides them. If a setting cannot be
    /// applied, the statement does not run. Another task has the session only through
    /// [`spawn`](crate::spawn), [`lend`](crate::lend) or [`session`](Self::session).
    ///
    /// If `session` has an [identity](Session), then from this call on the pool and its group refuse
    /// any use that is in no such session and in no empty one: see
    /// [`require_session`](crate::Builder::require_session).
    ///
    /// It holds no connection, so cancelling it only cancels `inner`.
    pub fn with_session<T>(&self, session: Session, inner: T) -> WithSession<T> {
        let seen = if session.has_identity() { Seen::Identity } else { Seen::Declaration };
        self.primary().history.note(seen);
        if session.has_identity()
            && let Some(outer) = sessions::current(self.primary())
        {
            outer.note_tenant_inside();
        }
        let mut declared = layers::Declared::of(self.primary());
        declared.session = Some(session);
        WithSession(Marked::new(Arc::new([declared]), inner))
    }

    /// Says that all work is meant to be in a declared session, before the first is made. From now
    /// on the pool and its group refuse a use outside one, unless
    /// [`require_session`](crate::Builder::require_session) is `false`. For authors of middleware.
    pub fn expect_sessions(&self) {
        self.primary().history.note(Seen::SessionLayer);
    }

    /// The session that the caller is inside, with the settings of every enclosing
    /// [`with_session`](Self::with_session).
    pub fn session(&self) -> Option<Session> {
        sessions::current(self.primary())
    }
}
