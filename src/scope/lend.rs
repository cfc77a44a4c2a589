//! Sharing a scope with another task, actor or thread.

use super::ambient::Ambient;
use super::context::Context;
use super::holdings::Holdings;
use super::layers::{self, Declarations, Layer};
use super::{Role, context};
use crate::lease::{Frame, Kind};
use crate::report::Site;
use crate::rt::{self, Mutex};
use crate::{Scope, Scoped};
use std::fmt;
use std::sync::Arc;

/// Lends the current scope, and the transactions and declared sessions that the caller is inside.
/// [`urgent`](crate::urgent) and [`on_replica`](crate::Pool::on_replica) go along too. If the borrower is
/// in a tenant's session of its own, the lender's takes its place.
///
/// ```
/// # async fn audit() {}
/// # async fn example() -> Result<(), tokio::task::JoinError> {
/// tokio::spawn(scopepool::lend().run(audit())).await?;
/// # Ok(()) }
/// ```
///
/// Outside a scope there are only the sessions and those two to lend, and the borrower checks out for itself.
pub fn lend() -> Lent {
    let scope = context::with(rt::task_id(), |context| (context.lend(), context.ambient.clone()));
    // A scope has its own record of the writes that its reads must see.
    let declared = if scope.is_some() { layers::all() } else { Some(layers::for_hook()) };
    Lent { scope, declared }
}

/// Lends the sandbox that `frame` is or is in, without the transactions inside that. Otherwise nothing.
pub(crate) fn lend_sandbox(frame: Arc<Frame>) -> Lent {
    let mut outward = std::iter::successors(Some(frame), |frame| frame.parent.clone());
    let Some(sandbox) = outward.find(|frame| frame.kind == Kind::Sandbox) else {
        return Lent::default();
    };
    let mut lent = lend();
    if let Some((_, Some(ambient))) = &mut lent.scope {
        *ambient = Arc::new(Ambient::clone(ambient).with_frame(sandbox));
    }
    lent
}

/// A scope on loan, made by [`lend`]. The default value lends nothing.
///
/// The borrower uses the owner's connections, and takes turns with it. It keeps nothing alive:
/// once the owner or the transaction has ended, its calls fail with
/// [`Revoked`](crate::ErrorKind::Revoked).
#[derive(Clone, Default)]
pub struct Lent {
    scope: Option<Loan>,
    declared: Option<Declarations>,
}

type Loan = (Arc<Mutex<Holdings>>, Option<Arc<Ambient>>);

impl Lent {
    /// Runs a future or a stream in the lent scope. Dropping it does not end that scope.
    #[track_caller]
    pub fn run<T>(&self, inner: T) -> Scoped<T> {
        self.scope().run(inner)
    }

    /// Runs `f` with the lent scope as the current one, as blocking code needs.
    #[track_caller]
    pub fn enter<R>(&self, f: impl FnOnce() -> R) -> R {
        self.scope().enter(f)
    }

    /// A stand-in for the lent scope. Dropping it ends nothing.
    #[track_caller]
    pub fn scope(&self) -> Scope {
        let mut context = Context::new(Role::Bystander, Site::caller());
        if let Some((holdings, ambient)) = self.scope.clone() {
            (context.role, context.not_own) = (Role::Guest, u64::MAX);
            (context.lent, context.ambient) = (Some(holdings), ambient);
        }
        if let Some(declared) = self.declared.clone() {
            context.rare.get_or_insert_default().layer = Some(Layer::lent(declared));
        }
        Scope::of(context)
    }
}

impl fmt::Debug for Lent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lent").finish_non_exhaustive()
    }
}
