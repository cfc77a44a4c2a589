//! Turning a grant into a loan.

use super::{Ending, Hold, Lease, Loan};
use crate::driver::Driver;
use crate::error::Error;
use crate::handoff::first_use::{self, Borrower, Claim};
use crate::handoff::gate::Gate;
use crate::handoff::queue::Host;
use crate::machine::lending::Grant;
use crate::machine::line::WaiterId;
use crate::runtime::link::Link;
use crate::runtime::meter::Stopwatch;
use crate::runtime::reaper::Tether;
use crate::runtime::shared::{PoolParts, Shared};
use crate::runtime::who::Who;
use crate::sync::Mutex;
use std::sync::Arc;

#[inline]
pub(crate) fn link_of<D: Driver>(grant: Grant<PoolParts<D>>) -> Box<Link<D>> {
    let mut link = grant.item;
    link.stamp = grant.stamp;
    link.lent = Stopwatch::start();
    link
}

#[inline]
pub(crate) fn open_loan<D: Driver>(
    shared: &Arc<Shared<D>>,
    mut link: Box<Link<D>>,
) -> Arc<Loan<D>> {
    let loan =
        link.spare_loan.take().and_then(Loan::downcast).unwrap_or_else(|| new_loan(shared, &link));
    let stamp = link.stamp;
    loan.lease.gate.apply(|turns| turns.open(Some(link), stamp));
    loan
}

#[cold]
fn new_loan<D: Driver>(shared: &Arc<Shared<D>>, link: &Link<D>) -> Arc<Loan<D>> {
    let gate = Gate::new(Hold::JANITOR, Ending::ScopeEnded);
    let lease = Arc::new(Lease {
        shared: shared.clone(),
        gate,
        loss: Mutex::new(None),
        flight: Mutex::new(None),
    });
    tether(&lease, link);
    Arc::new(Loan { lease })
}

/// Tells the pool which lease has the connection.
pub(super) fn tether<D: Driver>(lease: &Arc<Lease<D>>, link: &Link<D>) {
    let tether = Tether { lease: lease.clone(), remote: link.remote.clone() };
    lease.shared.apply(|machine, effects| machine.tether(link.stamp, tether, effects));
}

/// A checkout that shares its wait with nobody.
pub(crate) async fn alone<D: Driver>(
    shared: &Arc<Shared<D>>,
    who: Who,
) -> Result<Box<Link<D>>, Error> {
    let (borrower, started) = (Alone { shared, who }, Stopwatch::start());
    let link = match first_use::try_now(shared, &borrower) {
        Ok(link) => link,
        Err(dead) => {
            first_use::wait(shared, &borrower, dead)
                .await
                .map_err(|refusal| shared.refusal(refusal))?
                .0
        }
    };
    shared.events.meter.waited(&started);
    Ok(link)
}

struct Alone<'a, D: Driver> {
    shared: &'a Arc<Shared<D>>,
    who: Who,
}

impl<D: Driver> Borrower<Arc<Shared<D>>> for Alone<'_, D> {
    type Loan = Box<Link<D>>;

    fn who(&self) -> Who {
        self.who
    }

    fn claim(&self) -> Result<Claim<Self::Loan>, Error> {
        Ok(Claim::Vacant)
    }

    fn record_wait(&self, _: Option<WaiterId>, _: WaiterId) -> bool {
        true
    }

    fn is_dead(&self, grant: &Grant<PoolParts<D>>) -> bool {
        self.shared.is_dead_grant(&grant.item)
    }

    fn accept(&self, grant: Grant<PoolParts<D>>) -> Option<(Self::Loan, Option<WaiterId>)> {
        Some((link_of(grant), None))
    }
}
