//! A checkout on behalf of an owner whose branches may all ask at once.
//!
//! The owner's lock is never held together with the queue's. Branches on different threads may
//! therefore race, and the loser undoes its step and looks again.

use super::queue::{self, Entry, Failure, Host, Refusal, Ticket};
use crate::machine::Parts;
use crate::machine::lending::{Condition, Grant};
use crate::machine::line::WaiterId;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Poll, Waker, ready};

/// What an owner has of one pool.
pub(crate) enum Claim<L> {
    Vacant,
    /// The wait may have ended since, without a connection.
    Asking(WaiterId),
    Held(L),
}

impl<L> Claim<L> {
    /// Records a wait, unless the claim is no longer the one that was seen.
    pub(crate) fn record_wait(&mut self, seen: Option<WaiterId>, id: WaiterId) -> bool {
        let is_unchanged = self.wait() == Some(seen);
        if is_unchanged {
            *self = Self::Asking(id);
        }
        is_unchanged
    }

    /// Records a loan, unless there is one already. Returns any wait that it replaces.
    #[inline]
    pub(crate) fn hold(&mut self, loan: impl FnOnce() -> L) -> Option<Option<WaiterId>> {
        let replaced = self.wait()?;
        *self = Self::Held(loan());
        Some(replaced)
    }

    /// `None` once there is a loan.
    #[inline]
    fn wait(&self) -> Option<Option<WaiterId>> {
        match self {
            Self::Vacant => Some(None),
            Self::Asking(id) => Some(Some(*id)),
            Self::Held(_) => None,
        }
    }
}

/// The owner's side of a checkout.
pub(crate) trait Borrower<H: Host> {
    type Loan;

    fn who(&self) -> <H::Parts as Parts>::Who;
    /// The owner's claim. Fails if the owner has ended.
    fn claim(&self) -> Result<Claim<Self::Loan>, Failure<H>>;
    /// Calls [`Claim::record_wait`].
    fn record_wait(&self, seen: Option<WaiterId>, id: WaiterId) -> bool;
    fn is_dead(&self, grant: &Grant<H::Parts>) -> bool;
    /// Makes the grant the owner's loan, and returns any wait that this replaces. If the owner has
    /// ended or has a loan already, gives the connection back instead.
    fn accept(&self, grant: Grant<H::Parts>) -> Option<(Self::Loan, Option<WaiterId>)>;
}

/// A grant whose connection proved dead. Boxed, since it is rare and would bloat every wait.
pub(crate) type Dead<H> = Option<Box<Grant<<H as Host>::Parts>>>;

/// Serves a vacant claim from the idle connections. A dead one is handed to the caller, for [`wait`].
#[inline]
pub(crate) fn try_now<H: Host, B: Borrower<H>>(host: &H, borrower: &B) -> Result<B::Loan, Dead<H>> {
    match queue::try_take(host, borrower.who()) {
        Some(grant) if !borrower.is_dead(&grant) => accept(host, borrower, grant, None).ok_or(None),
        dead => Err(dead.map(Box::new)),
    }
}

/// Waits for the owner's loan. Also returns how many branches joined the wait before this one.
// Not an `async fn`, whose state would be several times larger and is moved by every checkout.
pub(crate) fn wait<H: Host, B: Borrower<H>>(
    host: &H,
    borrower: &B,
    mut dead: Dead<H>,
) -> impl Future<Output = Result<(B::Loan, usize), Refusal<Failure<H>>>> {
    let (mut rank, mut queued) = (0, None::<Ticket<'_, H>>);
    poll_fn(move |cx| {
        loop {
            let (grant, finished) = if let Some(ticket) = &mut queued {
                let (id, answer) = (ticket.id, ready!(Pin::new(ticket).poll(cx)));
                queued = None;
                (answer.map_err(Refusal::Failed)?, Some(id))
            } else {
                let seen = match borrower.claim() {
                    Ok(Claim::Vacant) => None,
                    Ok(Claim::Asking(id)) => Some(id),
                    Ok(Claim::Held(loan)) => {
                        discard(host, dead.take());
                        return Poll::Ready(Ok((loan, rank)));
                    }
                    Err(failure) => {
                        discard(host, dead.take());
                        return Poll::Ready(Err(Refusal::Failed(failure)));
                    }
                };
                match join_or_enter(host, borrower, seen, dead.take(), cx.waker())? {
                    Entry::Served(grant) => (Some(grant), None),
                    Entry::Queued(ticket) => {
                        if ticket.member > 0 || borrower.record_wait(seen, ticket.id) {
                            (rank, queued) = (ticket.member, Some(ticket));
                        }
                        continue;
                    }
                }
            };
            match grant {
                Some(grant) if !borrower.is_dead(&grant) => {
                    if let Some(loan) = accept(host, borrower, grant, finished) {
                        return Poll::Ready(Ok((loan, rank)));
                    }
                }
                grant => dead = grant.map(Box::new),
            }
        }
    })
}

/// Shares the wait that was `seen` if it is still going on, and otherwise asks afresh.
#[inline]
fn join_or_enter<'a, H: Host, B: Borrower<H>>(
    host: &'a H,
    borrower: &B,
    seen: Option<WaiterId>,
    dead: Dead<H>,
    waker: &Waker,
) -> Result<Entry<'a, H>, Refusal<Failure<H>>> {
    match seen.and_then(|id| Ticket::join(host, id)) {
        Some(ticket) => {
            discard(host, dead);
            Ok(Entry::Queued(ticket))
        }
        None => queue::enter(host, borrower.who(), dead, waker),
    }
}

#[inline]
fn accept<H: Host, B: Borrower<H>>(
    host: &H,
    borrower: &B,
    grant: Grant<H::Parts>,
    finished: Option<WaiterId>,
) -> Option<B::Loan> {
    let (loan, replaced) = borrower.accept(grant)?;
    if let Some(id) = replaced.filter(|_| replaced != finished) {
        // A branch on another thread is waiting for what the owner now has.
        host.apply(|machine, effects| machine.dismiss(id, effects));
    }
    Some(loan)
}

fn discard<H: Host>(host: &H, dead: Dead<H>) {
    if let Some(dead) = dead {
        host.give_back(dead.stamp, dead.item, Condition::Broken);
    }
}
