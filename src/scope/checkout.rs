//! Finding the current scope's connection, and checking one out if it has none.

use super::context;
use super::holdings::{Entry, Holdings, bit};
use crate::driver::Driver;
use crate::error::{Error, ErrorKind};
use crate::handoff::first_use::{self, Borrower, Claim, Dead};
use crate::lease::checkout::{link_of, open_loan};
use crate::lease::frame::{Frame, Kind};
use crate::lease::{AnyLoan, Loan};
use crate::machine::lending::Grant;
use crate::machine::line::WaiterId;
use crate::report::{Line, Site};
use crate::runtime::hold_back::hold_back;
use crate::runtime::meter::Stopwatch;
use crate::runtime::shared::{PoolParts, Shared};
use crate::runtime::who::{Origin, Who};
use std::sync::Arc;
use tokio::task;

pub(crate) enum Found<D: Driver> {
    Loan(Arc<Loan<D>>),
    Frame(Arc<Frame>),
    /// The scope has no connection of this pool, and must [`wait`] for one.
    Nothing(Unserved<D>),
    NoScope,
}

/// A checkout that no idle connection could serve.
pub(crate) struct Unserved<D: Driver> {
    who: Who,
    dead: Dead<Arc<Shared<D>>>,
    started: Stopwatch,
}

/// The scope's connection, which it checks out if that needs no waiting.
///
/// `is_handle` says that the user will get a `Conn`, which could leak.
pub(crate) fn find<D: Driver>(shared: &Arc<Shared<D>>, site: Site, is_handle: bool) -> Found<D> {
    if context::has_frames()
        && let Some(frame) = context::frame(shared.id)
    {
        return Found::Frame(frame);
    }
    let found = context::with_holdings(
        #[inline(always)]
        |holdings| {
            let entry = holdings.touch(shared.id);
            if is_handle {
                entry.last_handle = Some(site);
            }
            (held(entry), holdings.task, holdings.origin)
        },
    );
    match found {
        Some((Some(loan), ..)) => Found::Loan(loan),
        Some((None, task, origin)) => take_idle(shared, site, task, origin),
        None => Found::NoScope,
    }
}

/// Takes the parts of a `Who`, which travel in registers.
#[inline(never)]
fn take_idle<D: Driver>(
    shared: &Arc<Shared<D>>,
    site: Site,
    task: Option<task::Id>,
    origin: Origin,
) -> Found<D> {
    let (who, started) = (Who { site, task, origin }, Stopwatch::start());
    match first_use::try_now(shared, &CurrentScope { shared, who: &who }) {
        Ok(loan) => {
            shared.events.meter.waited(&started);
            Found::Loan(loan)
        }
        Err(dead) => Found::Nothing(Unserved { who, dead, started }),
    }
}

/// Checks out for the current scope, sharing the wait with any of its branches that also ask.
#[inline]
pub(crate) async fn wait<D: Driver>(
    shared: &Arc<Shared<D>>,
    unserved: &mut Unserved<D>,
) -> Result<Arc<Loan<D>>, Error> {
    let scope = CurrentScope { shared, who: &unserved.who };
    let (loan, rank) = first_use::wait(shared, &scope, unserved.dead.take())
        .await
        .map_err(|refusal| shared.refusal(refusal))?;
    let (task, mut seen) = scope.pass(rank, None);
    // The scope may have moved to another task while it waited.
    if task != scope.who.task {
        loan.moved_to(task);
    }
    // The branches were woken together, and `join!` polls them in rotation. Each lets the earlier
    // ones go first, for as long as those are seen to move.
    while seen.is_some() {
        Box::pin(task::yield_now()).await;
        seen = scope.pass(rank, seen).1;
    }
    shared.events.meter.waited(&unserved.started);
    Ok(loan)
}

/// Holds a writer back for as long as the driver says, unless it has its connection already.
pub(crate) async fn wait_to_write<D: Driver>(shared: &Arc<Shared<D>>) -> Result<(), Error> {
    let is_held = |holdings: &mut Holdings| {
        holdings.index_of(shared.id).is_some()
            && matches!(holdings.entry(shared.id).claim, Claim::Held(_))
    };
    if context::frame(shared.id).is_some() || with_holdings(is_held) == Some(true) {
        return Ok(());
    }
    hold_back(shared).await
}

/// Gives back the current scope's connection, if it has one that no caller of its has used.
pub(crate) fn release<D: Driver>(shared: &Shared<D>, site: Site) -> Result<bool, Error> {
    let refuse = |why| {
        Err(Error::new(
            ErrorKind::Misuse,
            format!("the connection cannot be given back at {}: {why}", Line(site)),
        ))
    };
    match context::frame(shared.id) {
        Some(frame) if frame.kind == Kind::Sandbox => return Ok(false),
        Some(frame) => {
            return refuse(format!(
                "the transaction begun at {} is open. Call release() after it",
                Line(frame.site)
            ));
        }
        None => {}
    }
    let own = context::with(|context| {
        let barred = context.barred;
        context.holdings(|holdings| {
            holdings.index_of(shared.id).filter(|&index| barred & bit(index) == 0)?;
            held::<D>(holdings.entry(shared.id))
        })
    });
    let Some(loan) = own.flatten() else { return Ok(false) };
    if !loan.release() {
        return refuse(
            "a guard, a statement or a transaction of this scope is using it. Let that end first"
                .to_owned(),
        );
    }
    forget(&loan);
    Ok(true)
}

/// Lets the current scope check out again, if this ended loan is the one it has.
pub(crate) fn forget<D: Driver>(loan: &Arc<Loan<D>>) {
    // The caller's reference keeps the loan from being dropped in here.
    with_entry(loan.lease.shared.id, |entry| {
        if held(entry).is_some_and(|own| Arc::ptr_eq(&own, loan)) {
            entry.claim = Claim::Vacant;
        }
    });
}

#[inline]
fn held<D: Driver>(entry: &Entry) -> Option<Arc<Loan<D>>> {
    match &entry.claim {
        Claim::Held(loan) => Loan::downcast(loan.clone()),
        _ => None,
    }
}

/// `None` if there is no scope, or its owner has ended.
#[inline]
fn with_holdings<R>(f: impl FnOnce(&mut Holdings) -> R) -> Option<R> {
    context::with_holdings(|holdings| (!holdings.is_ended).then(|| f(holdings)))?
}

#[inline]
fn with_entry<R>(pool: u64, f: impl FnOnce(&mut Entry) -> R) -> Option<R> {
    with_holdings(|holdings| f(holdings.entry(pool)))
}

struct CurrentScope<'a, D: Driver> {
    shared: &'a Arc<Shared<D>>,
    who: &'a Who,
}

impl<D: Driver> CurrentScope<'_, D> {
    /// Counts this branch as gone on, or returns the count for it to wait on. Either way, it first
    /// returns the task that the scope is in.
    #[inline]
    fn pass(&self, rank: usize, seen: Option<usize>) -> (Option<task::Id>, Option<usize>) {
        let passed = with_holdings(|holdings| {
            let task = holdings.task;
            let entry = holdings.entry(self.shared.id);
            let must_wait = entry.served < rank && seen != Some(entry.served);
            entry.served += usize::from(!must_wait);
            (task, must_wait.then_some(entry.served))
        });
        passed.unwrap_or((self.who.task, None))
    }
}

impl<D: Driver> Borrower<Arc<Shared<D>>> for CurrentScope<'_, D> {
    type Loan = Arc<Loan<D>>;

    #[inline]
    fn who(&self) -> Who {
        *self.who
    }

    #[inline]
    fn claim(&self) -> Result<Claim<Self::Loan>, Error> {
        let claim = with_entry(self.shared.id, |entry| match entry.claim {
            Claim::Vacant => Claim::Vacant,
            Claim::Asking(id) => Claim::Asking(id),
            Claim::Held(_) => held(entry).map_or(Claim::Vacant, Claim::Held),
        });
        let site = Line(self.who.site);
        claim.ok_or_else(|| {
            Error::new(
                ErrorKind::Revoked,
                format!("{site} runs in a lent scope whose owner has ended"),
            )
        })
    }

    fn record_wait(&self, seen: Option<WaiterId>, id: WaiterId) -> bool {
        let recorded = with_entry(self.shared.id, |entry| {
            let recorded = entry.claim.record_wait(seen, id);
            entry.served = if recorded { 0 } else { entry.served };
            recorded
        });
        recorded == Some(true)
    }

    #[inline]
    fn is_dead(&self, grant: &Grant<PoolParts<D>>) -> bool {
        self.shared.is_dead_grant(&grant.item)
    }

    #[inline]
    fn accept(&self, grant: Grant<PoolParts<D>>) -> Option<(Self::Loan, Option<WaiterId>)> {
        // If it is not taken, dropping it gives the connection back.
        let loan = open_loan(self.shared, link_of(grant));
        let replaced = with_entry(self.shared.id, |entry| {
            entry.claim.hold(|| loan.clone() as Arc<dyn AnyLoan>)
        })??;
        Some((loan, replaced))
    }
}
