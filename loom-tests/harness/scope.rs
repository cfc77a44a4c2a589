//! An owner whose branches share one checkout.

use super::lease::{Ending, Lease};
use super::parts::{Failure, ModelParts, Why};
use super::pool::Pool;
use super::task::Task;
use crate::handoff::first_use::{Borrower, Claim};
use crate::machine::lending::Grant;
use crate::machine::line::WaiterId;
use crate::sync::Mutex;
use std::rc::Rc;

#[derive(Clone)]
pub(crate) struct Scope {
    pool: Pool,
    /// `None` once the scope has ended.
    claim: Rc<Mutex<Option<Claim<Lease>>>>,
}

impl Scope {
    pub(crate) fn new(pool: &Pool) -> Self {
        Self { pool: pool.clone(), claim: Rc::new(Mutex::new(Some(Claim::Vacant))) }
    }

    /// One branch's first use of the pool.
    pub(crate) fn branch(&self) -> Task<Result<Lease, Why>> {
        let scope = self.clone();
        Task::new(async move { scope.pool.borrow(&scope).await })
    }

    pub(crate) fn end(&self) {
        let claim = self.claim.lock().take();
        if let Some(Claim::Held(lease)) = claim {
            lease.end(Ending::ScopeEnded);
        }
    }
}

impl Borrower<Pool> for Scope {
    type Loan = Lease;

    fn who(&self) -> &'static str {
        "scope"
    }

    fn claim(&self) -> Result<Claim<Lease>, Failure> {
        match &*self.claim.lock() {
            None => Err(Failure(Why::ScopeEnded)),
            Some(Claim::Vacant) => Ok(Claim::Vacant),
            Some(Claim::Asking(id)) => Ok(Claim::Asking(*id)),
            Some(Claim::Held(lease)) => Ok(Claim::Held(lease.clone())),
        }
    }

    fn record_wait(&self, seen: Option<WaiterId>, id: WaiterId) -> bool {
        self.claim.lock().as_mut().is_some_and(|claim| claim.record_wait(seen, id))
    }

    fn is_dead(&self, grant: &Grant<ModelParts>) -> bool {
        self.pool.is_dead(grant)
    }

    fn accept(&self, grant: Grant<ModelParts>) -> Option<(Lease, Option<WaiterId>)> {
        let lease = Lease::new(self.pool.lend(grant, self.who()));
        let replaced = self.claim.lock().as_mut().and_then(|claim| claim.hold(|| lease.clone()));
        if replaced.is_none() {
            lease.end(Ending::ScopeEnded);
        }
        Some((lease, replaced?))
    }
}
