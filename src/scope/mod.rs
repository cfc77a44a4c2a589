//! The task-local owner of connections.
//!
//! A scope is a wrapper around a future. For each poll it moves its state into a thread-local,
//! where calls on a pool find it, and takes it out again afterwards. So its connections follow the
//! task from thread to thread, and two scopes on one thread never meet.

pub(crate) mod ambient;
mod checkout;
pub(crate) mod context;
mod elastic;
#[cfg(any(feature = "actix", feature = "kameo", feature = "ractor"))]
pub(crate) mod errand;
mod future;
pub(crate) mod held;
mod holdings;
pub(crate) mod layers;
mod lend;
pub(crate) mod loans;
mod marked;
pub(crate) mod order;
mod passes;
mod pins;
mod second;
pub(crate) mod sessions;
mod spawn;
mod ticket;
mod visit;
mod written;

pub(crate) use checkout::{Asker, Asking, Taker, take_idle};
pub use future::{Scoped, elastic, isolated, scope};
pub use lend::{Lent, lend};
pub use marked::{Marked, urgent};
pub(crate) use pins::Tie;
pub(crate) use second::{Second, adopt};
pub use sessions::WithSession;
pub use spawn::spawn;
pub(crate) use ticket::{Arrived, Ticket};
pub(crate) use written::{Writing, Written};

use crate::base::Site;
use context::{Context, Role};
use std::fmt;
use std::panic::Location;
use std::sync::Arc;
use visit::Visit;

/// An owner of connections, for code that [`scope`] does not fit: a hand-written future, an
/// actor's state, or a blocking thread.
///
/// Its calls share one connection of each pool, checked out on first use. Dropping it gives them
/// back and revokes every handle to them.
pub struct Scope {
    /// `None` once it has ended.
    context: Option<Box<Context>>,
}

impl Scope {
    /// A scope that joins the one it is entered in, and owns connections if there is none.
    #[track_caller]
    #[inline]
    pub fn new() -> Self {
        Self::of(Context::new(Role::Joining, Site::caller()))
    }

    /// A scope that has connections of its own wherever it is entered.
    #[track_caller]
    pub fn isolated() -> Self {
        Self::of(Context::new(Role::Isolated, Site::caller()))
    }

    /// Makes it hold a connection only while it needs one, as [`elastic`] describes.
    ///
    /// It changes nothing in a scope that has been an owner already, or that stands in for a lent one.
    #[must_use]
    pub fn elastic(mut self) -> Self {
        if let Some(context) = &mut self.context {
            context.role = match context.role {
                Role::Joining => Role::Elastic,
                Role::Isolated => Role::IsolatedElastic,
                other => other,
            };
        }
        self
    }

    /// Names it in timeouts, reports and snapshots, as after a request or a job. A scope that joins
    /// another goes by that one's name.
    #[must_use]
    pub fn named(mut self, name: impl Into<Arc<str>>) -> Self {
        if let Some(context) = &mut self.context {
            context.rare.get_or_insert_default().name = Some(name.into());
        }
        self
    }

    /// Has it count as opened at this line, for a framework that opens scopes on a user's behalf.
    #[must_use]
    pub fn opened_at(mut self, site: &'static Location<'static>) -> Self {
        if let Some(context) = &mut self.context {
            context.site = Some(Site(site));
        }
        self
    }

    pub(crate) fn for_transaction(site: Site) -> Self {
        Self::of(Context::new(Role::Transaction, site))
    }

    #[inline]
    fn of(context: Box<Context>) -> Self {
        Self { context: Some(context) }
    }

    fn end(&mut self) {
        if let Some(context) = self.context.take() {
            context.end();
        }
    }

    /// Runs `f` with this as the current scope.
    pub fn enter<R>(&mut self, f: impl FnOnce() -> R) -> R {
        let _visit = Visit::new(&mut self.context);
        f()
    }

    /// Runs a future or a stream in this scope, which ends when that does.
    #[inline]
    pub fn run<T>(self, inner: T) -> Scoped<T> {
        Scoped { inner: Some(inner), scope: self, unopened: None, has_answered: false }
    }

    /// Lends this scope, as [`lend`] does from inside it.
    #[track_caller]
    pub fn lend(&mut self) -> Lent {
        let _visit = Visit::new(&mut self.context);
        lend()
    }
}

impl Default for Scope {
    #[track_caller]
    fn default() -> Self {
        Self::new()
    }
}

impl Drop for Scope {
    #[inline]
    fn drop(&mut self) {
        if self.context.is_some() {
            self.end();
        }
    }
}

impl fmt::Debug for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let role = self.context.as_ref().map(|context| context.role);
        f.debug_struct("Scope").field("role", &role.unwrap_or_default()).finish_non_exhaustive()
    }
}
