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
    ///
    /// # Where a session holds
    ///
    /// | Use of the pool | Has the session |
    /// |---|---|
    /// | Anything inside `with_session`: statements, transactions, `lock()` and `run`, in any kind of scope or in none | Yes |
    /// | The same after `release()`, a reconnect or a retry | Yes |
    /// | A transaction's hook | That in which it was added |
    /// | Anything outside, even on the same connection or in the same transaction | No |
    /// | A task from `scopepool::spawn`, a message through `SendScoped`, or code that is given `lend()` | Yes. A lent one takes the place of the borrower's own tenant |
    /// | A task from `tokio::spawn`, or an actor that is sent a plain message | No |
    /// | A guard, a row stream or a COPY | That in which it was opened |
    /// | The pool's own work: `on_connect`, a reset of your own, `ready()`, probes and the exactly-once ledger | No, and it needs none |
    ///
    /// - An inner `with_session` adds to the outer one and overrides it, until it ends. So an empty one takes no tenant away.
    ///   A COMMIT, with its deferred triggers, runs in the session around the `transaction` call.
    /// - A setting that leaves goes back to the value that it replaced, such as one from `on_connect`. This does not depend on
    ///   the reset.
    /// - A declared setting cannot be changed by hand: nest `with_session` instead. A statement that
    ///   names one, as `SET LOCAL` or `RESET ALL` does, is `Misuse`. After a function has changed one, the next statement is.
    /// - A session changes no statement's meaning. On PostgreSQL it takes no snapshot before `LOCK` or
    ///   `SET TRANSACTION`.
    /// - If a setting cannot be applied, the statement does not run, and fails its savepoint or transaction. The error names
    ///   the setting and leaves out its value, unless that is the role's name.
    /// - A batch that could roll the session back halfway, as with `ROLLBACK TO`, is refused.
    ///
    /// A session without an identity, such as a timeout alone, does not start the refusals, and once
    /// there has been a tenant or a `SessionLayer` it does not stand in for one: put it inside a tenant's session, or inside an empty one.
    ///
    /// A statement is cached once for each search path, role and time zone. Diesel's cache is emptied after 256 tenants.
    ///
    /// - sqlx keeps one type for each name. A query that binds an enum or a composite type empties its caches when the tenant
    ///   has changed.
    /// - Under `lock()` and `run`, sqlx and Diesel have one cache for all tenants, which is emptied when the tenant has
    ///   changed. Diesel cannot forget a type there, so a connection on which its name has meant another is replaced.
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
