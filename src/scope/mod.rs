//! The task-local owner of connections.

pub(crate) mod budget;
pub(crate) mod checkout;
pub(crate) mod context;
pub(crate) mod eager;
mod future;
mod holdings;
mod lend;
mod spawn;

pub use future::{Scoped, isolated, scope};
pub use lend::{Lent, lend};
pub use spawn::{spawn, watch};

use context::{Context, Frames, Installed, Joined, Nesting};
use std::fmt;
use std::mem::ManuallyDrop;
use tokio::task;

/// An owner of connections, for code that [`scope`] does not fit: a hand-written future, an
/// actor's state, or a blocking thread.
///
/// It owns at most one connection of each pool, checked out on first use. Dropping it gives them
/// back and revokes every handle to them.
#[derive(Default)]
pub struct Scope {
    /// `None` until it is first entered, and for as long as it only joins another scope.
    /// `end` empties it, so that the usual drop is one comparison.
    context: ManuallyDrop<Option<Context>>,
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

/// Keeps a scope current until it is dropped.
enum Visit<'a> {
    Installed(Installed<'a>),
    Joined { _outer: Option<Joined<'a>> },
}

impl Visit<'_> {
    #[inline]
    fn finish(self) {
        if let Self::Installed(installed) = self {
            installed.finish();
        }
    }
}

impl Scope {
    /// A scope that joins the one it is entered in, and owns connections if there is none.
    #[inline]
    pub fn new() -> Self {
        Self::default()
    }

    /// As a constant, it is written straight into its future.
    const fn new_const() -> Self {
        Self { context: ManuallyDrop::new(None), nesting: Nesting::NEW, role: Role::Joining }
    }

    /// A scope that has connections of its own wherever it is entered.
    pub fn isolated() -> Self {
        Self { context: ManuallyDrop::new(None), nesting: Nesting::default(), role: Role::Isolated }
    }

    /// Runs `f` with this as the current scope.
    #[inline]
    pub fn enter<R>(&mut self, f: impl FnOnce() -> R) -> R {
        let _visit = self.visit();
        f()
    }

    #[inline]
    fn visit(&mut self) -> Visit<'_> {
        let task = task::try_id();
        match &mut *self.context {
            Some(context) => context.move_to(task, self.role != Role::Guest),
            None if self.role == Role::Joining && context::begin(task) => {
                return Visit::Installed(Installed::begun(&mut self.context));
            }
            None => return self.visit_within(task),
        }
        Visit::Installed(context::install(&mut self.context))
    }

    /// Enters a scope that has no state yet, where there may be another around it.
    fn visit_within(&mut self, task: Option<task::Id>) -> Visit<'_> {
        *self.context = Some(match self.role {
            Role::Isolated => Context::isolated(task),
            role => match self.nesting.join(task) {
                // The thread's scope is another task's.
                None if role == Role::Joining => Context::new(task, Frames::default()),
                outer => return Visit::Joined { _outer: outer },
            },
        });
        Visit::Installed(context::install(&mut self.context))
    }

    /// Runs a future or a stream in this scope, which ends when that does.
    #[inline]
    pub fn run<T>(self, inner: T) -> Scoped<T> {
        Scoped::new(self, inner)
    }

    /// Lends this scope, as [`lend`] does from inside it.
    pub fn lend(&mut self) -> Lent {
        self.enter(lend)
    }

    #[inline]
    fn end(&mut self) {
        #[inline(never)]
        fn end_context(context: &mut Option<Context>, role: Role) {
            if let Some(mut context) = context.take()
                && role != Role::Guest
            {
                context.end();
            }
        }
        if self.context.is_some() {
            end_context(&mut self.context, self.role);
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
