//! Sharing a scope with another task, actor or thread.

use super::ambient::Ambient;
use super::context::Context;
use super::holdings::Holdings;
use super::layers::{self, Declarations, Layer};
use super::loans::Loan;
use super::pins::Nest;
use super::{Role, Scope, Scoped, context};
use crate::base::Site;
use crate::rt::{self, Mutex};
use std::fmt;
use std::sync::{Arc, Weak};

/// Lends the current scope, and the transactions and declared sessions that the caller is inside.
/// Every [`Marked`](crate::Marked) around the caller goes along too, such as [`urgent`](crate::urgent). If the borrower is
/// in a tenant's session of its own, the lender's takes its place.
///
/// ```
/// # async fn audit() {}
/// # async fn example() -> Result<(), tokio::task::JoinError> {
/// tokio::spawn(scopepool::lend().run(audit())).await?;
/// # Ok(()) }
/// ```
///
/// Outside a scope there are only the sessions and the marks to lend, and the borrower checks out for itself.
///
/// Lend inside the transaction that the borrower is to join. A borrower waits for one that begins later, and
/// a loan of a transaction that is dropped unused is [reported](crate::ReportKind::LoanMissed).
#[track_caller]
pub fn lend() -> Lent {
    let site = Site::caller();
    let loan = context::with(rt::task_id(), |context| Loan::new(Some(context), site));
    Lent { loan: Some(loan.unwrap_or_else(|| Loan::new(None, site))), ..lend_unrecorded() }
}

/// For a caller that itself sees to it that the loan is used in time.
pub(super) fn lend_unrecorded() -> Lent {
    let lent = context::with(rt::task_id(), |context| {
        let share = Share {
            holdings: context.lend(),
            ambient: context.ambient.clone(),
            nest: context.nest(),
        };
        (share, context.holdings(|holdings| holdings.handles()))
    });
    let (scope, handles) = lent.unzip();
    for handle in handles.into_iter().flatten() {
        handle.note_loan();
    }
    // A scope has its own record of the writes that its reads must see.
    let declared = if scope.is_some() { layers::all() } else { Some(layers::for_hook()) };
    Lent { scope, declared, loan: None }
}

/// A scope on loan, made by [`lend`]. The default value lends nothing.
///
/// The borrower uses the owner's connections, and takes turns with it. It keeps nothing alive:
/// once the owner or the transaction has ended, its calls fail with
/// [`Revoked`](crate::ErrorKind::Revoked).
#[derive(Clone, Default)]
pub struct Lent {
    pub(super) scope: Option<Share>,
    pub(super) declared: Option<Declarations>,
    pub(super) loan: Option<Arc<Loan>>,
}

#[derive(Clone)]
pub(super) struct Share {
    pub(super) holdings: Arc<Mutex<Holdings>>,
    pub(super) ambient: Option<Arc<Ambient>>,
    nest: Weak<Nest>,
}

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
        if let Some(loan) = &self.loan {
            loan.note_use();
            context.rare.get_or_insert_default().loan = Some(loan.clone());
        }
        if let Some(Share { holdings, ambient, nest }) = self.scope.clone() {
            context.rare.get_or_insert_default().nested_in = nest;
            context.role = Role::Guest;
            context.not_own = u64::MAX;
            context.lent = Some(holdings);
            context.ambient = ambient;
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
