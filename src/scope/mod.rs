//! The task-local owner of connections.

pub(crate) mod budget;
pub(crate) mod checkout;
pub(crate) mod context;
mod future;
mod holdings;
mod lend;
mod spawn;

pub use future::{Scoped, isolated, scope};
pub use lend::{Lent, lend};
pub use spawn::{spawn, watch};

use context::{Context, Nesting};
use std::fmt;

/// An owner of connections, for code that [`scope`] does not fit: a hand-written future, an
/// actor's state, or a blocking thread.
///
/// It owns at most one connection of each pool, checked out on first use. Dropping it gives them
/// back and revokes every handle to them.
#[derive(Default)]
pub struct Scope {
    /// `None` until it is first entered, and for as long as it only joins another scope.
    context: Option<Context>,
    nesting: Nesting,
    role: Role,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Role {
    #[default]
    Joining,
    Isolated,
    /// It stands in for a scope that lives elsewhere.
    Guest,
}

impl Scope {
    /// A scope that joins the one it is entered in, and owns connections if there is none.
    pub fn new() -> Self {
        Self::default()
    }

    /// A scope that has connections of its own wherever it is entered.
    pub fn isolated() -> Self {
        Self { context: None, nesting: Nesting::default(), role: Role::Isolated }
    }

    /// Runs `f` with this as the current scope.
    #[inline]
    pub fn enter<R>(&mut self, f: impl FnOnce() -> R) -> R {
        let task = tokio::task::try_id();
        if self.context.is_none()
            && self.role != Role::Isolated
            && let Some(_joined) = self.nesting.join(task)
        {
            return f();
        }
        match &mut self.context {
            Some(context) => context.move_to(task, self.role != Role::Guest),
            None if self.role == Role::Guest => return f(),
            None => self.context = Some(Context::new(task, self.role == Role::Isolated)),
        }
        let _installed = context::install(&mut self.context);
        f()
    }

    /// Runs a future or a stream in this scope, which ends when that does.
    pub fn run<T>(self, inner: T) -> Scoped<T> {
        Scoped::new(self, inner)
    }

    /// Lends this scope, as [`lend`] does from inside it.
    pub fn lend(&mut self) -> Lent {
        self.enter(lend)
    }

    #[inline]
    fn end(&mut self) {
        if self.role != Role::Guest
            && let Some(context) = &mut self.context
        {
            context.end();
        }
    }
}

impl Drop for Scope {
    #[inline]
    fn drop(&mut self) {
        self.end();
    }
}

impl fmt::Debug for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scope").field("role", &self.role).finish_non_exhaustive()
    }
}
