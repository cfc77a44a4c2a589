//! Sharing a scope with another task, actor or thread.

use super::context::{self, Context, Frames, Nesting};
use super::holdings::Holdings;
use super::{Role, Scope, Scoped};
use crate::sync::Mutex;
use std::fmt;
use std::mem::ManuallyDrop;
use std::sync::Arc;

/// Lends the current scope, and the transactions that the caller is inside.
///
/// ```
/// # async fn audit() {}
/// # async fn example() -> Result<(), tokio::task::JoinError> {
/// tokio::spawn(scopepool::lend().run(audit())).await?;
/// # Ok(()) }
/// ```
///
/// Outside a scope there is nothing to lend, and the borrower runs as it would have anyway.
pub fn lend() -> Lent {
    Lent(context::with(|context| (context.share(), context.frames.clone())))
}

/// A scope on loan, made by [`lend`]. The default value lends nothing.
///
/// The borrower uses the owner's connections, and takes turns with it. It keeps nothing alive:
/// once the owner or the transaction has ended, its calls fail with
/// [`Revoked`](crate::ErrorKind::Revoked).
#[derive(Clone, Default)]
pub struct Lent(Option<(Arc<Mutex<Holdings>>, Frames)>);

impl Lent {
    /// Runs a future or a stream in the lent scope. Dropping it does not end that scope.
    pub fn run<T>(&self, inner: T) -> Scoped<T> {
        self.scope().run(inner)
    }

    /// Runs `f` with the lent scope as the current one, as blocking code needs.
    pub fn enter<R>(&self, f: impl FnOnce() -> R) -> R {
        self.scope().enter(f)
    }

    /// A stand-in for the lent scope. Dropping it ends nothing.
    pub fn scope(&self) -> Scope {
        let context = self.0.clone().map(|(holdings, frames)| Context::guest(holdings, frames));
        Scope {
            context: ManuallyDrop::new(context),
            nesting: Nesting::default(),
            role: Role::Guest,
        }
    }
}

impl fmt::Debug for Lent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lent").finish_non_exhaustive()
    }
}
