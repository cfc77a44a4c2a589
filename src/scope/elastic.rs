//! Asking an elastic scope for a connection: the pinned one, or a checkout for the caller alone.
//!
//! That choice never looks at the pool's load. A branch that waits for its own checkout is woken by a
//! pin, and moves to the pinned connection, which may be the pool's last.
//!
//! State is on one connection only. A statement that leaves state asks for the pinned connection
//! before it runs. A transaction makes its own the pinned one, or fails as a conflict if there is
//! another.

use super::checkout::{Answer, Taker, owner_ended};
use super::holdings::Holdings;
use super::pins::{self, Reason, SharedHoldings, Tie};
use super::{Ticket, layers};
use crate::base::{Error, Site};
use crate::contract::Driver;
use crate::rt;
use crate::server::{AnyHandle, Checkout, Handle, Priority, Who};
use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::Arc;
use std::task::{Context, Poll, ready};

/// One caller, until it has its connection.
pub(super) struct Branch {
    holdings: SharedHoldings,
    pool: u64,
    /// It takes the scope's connection. Without one, it checks out for itself.
    tie: Option<Tie>,
    /// Names it among the scope's waiters.
    number: u64,
    has_waited: bool,
    is_admitted: bool,
    owner: Who,
}

impl Branch {
    /// Decides which connection a caller gets. `None` in an ordinary scope.
    pub(super) fn new(
        shared: &SharedHoldings,
        pool: u64,
        site: Site,
        taker: Taker,
    ) -> Result<Option<Self>, Error> {
        let mut holdings = shared.lock();
        let Holdings { elastic: Some(elastic), is_ended: false, .. } = &mut *holdings else {
            return Ok(None);
        };
        elastic.has_begun_by_hand |= taker == Taker::ByHand;
        let reason = match taker {
            Taker::User | Taker::LeavesState => Some(elastic.count(pool, true)),
            _ if elastic.is_pinned(pool) => Some(elastic.count(pool, false)),
            Taker::ReadsState => return Err(not_pinned(site)),
            Taker::Statement | Taker::Transaction | Taker::ByHand => None,
        };
        let is_admitted = elastic.is_admitted;
        holdings.uses += 1;
        let owner = Who { site, task: holdings.task, origin: holdings.origin };
        let number = holdings.uses;
        let holdings = shared.clone();
        let tie = reason.map(|reason| Tie { holdings: shared.clone(), pool, reason });
        Ok(Some(Self { holdings, pool, tie, number, has_waited: false, is_admitted, owner }))
    }

    /// Continues if the caller is to take the scope's connection.
    pub(super) fn poll<D: Driver>(
        &mut self,
        checkout: &mut Checkout<'_, D>,
        taker: Taker,
        held: Priority,
        cx: &mut Context<'_>,
    ) -> ControlFlow<Answer<D>> {
        if self.is_admitted {
            checkout.mark_as_admitted();
        }
        // The scope's end may have freed the very connection that it waited for.
        if self.tie.is_some() || (self.has_waited && self.holdings.lock().is_ended) {
            return Continue(());
        }
        let answer = match taker {
            Taker::Transaction | Taker::ByHand => self.poll_for_transaction(checkout, held, cx),
            // As outside any scope, so that the pool can free it from a branch that is not polled.
            _ => checkout
                .poll_alone(
                    layers::request(Who::unscoped(self.owner.site, rt::task_id())).holding(held),
                    cx,
                )
                .map_ok(|link| Ticket::new(Handle::open(checkout.pool, link))),
        };
        if answer.is_ready() || self.go_on_waiting(cx) {
            return Break(answer);
        }
        checkout.withdraw();
        Continue(())
    }

    fn poll_for_transaction<D: Driver>(
        &self,
        checkout: &mut Checkout<'_, D>,
        held: Priority,
        cx: &mut Context<'_>,
    ) -> Answer<D> {
        let link = ready!(checkout.poll_alone(layers::request(self.owner).holding(held), cx))?;
        let handle = Handle::open(checkout.pool, link);
        let mut holdings = self.holdings.lock();
        let Holdings { elastic: Some(elastic), is_ended: false, task, .. } = &mut *holdings else {
            drop(holdings);
            return Poll::Ready(Err(owner_ended(self.owner.site)));
        };
        let key = elastic.transactions.insert(Some(handle.clone()));
        let task = *task;
        drop(holdings);
        if task != self.owner.task {
            handle.moved_to(task);
        }
        let holdings = self.holdings.clone();
        let reason = Reason::Transaction(key);
        let tie = Tie { holdings, pool: self.pool, reason };
        Poll::Ready(Ok(Ticket::new(handle).tied(Some(Arc::new(tie)))))
    }

    /// `false` if the scope has ended or has pinned a connection, which may be the pool's last.
    fn go_on_waiting(&mut self, cx: &Context<'_>) -> bool {
        let waker = cx.waker().clone();
        let mut holdings = self.holdings.lock();
        let is_held = holdings.held(self.pool).is_some();
        let is_ended = holdings.is_ended;
        let Some(elastic) = holdings.elastic.as_mut().filter(|_| !is_ended) else { return false };
        if is_held && elastic.is_pinned(self.pool) {
            let reason = elastic.count(self.pool, false);
            self.tie = Some(Tie { holdings: self.holdings.clone(), pool: self.pool, reason });
            return false;
        }
        let earlier = elastic.pins(self.pool).waiting.insert(self.number, waker);
        drop((holdings, earlier));
        self.has_waited = true;
        true
    }

    /// Tells the waiting branches of any connection that has been pinned just now.
    pub(super) fn announce(&self) {
        pins::update(&self.holdings, self.pool, |_| ());
    }

    /// The caller has got its connection.
    pub(super) fn note_served(&self) {
        if !self.is_admitted
            && let Some(elastic) = &mut self.holdings.lock().elastic
        {
            elastic.is_admitted = true;
        }
    }

    /// The tie for the scope's connection, which the caller has got.
    pub(super) fn take_tie(&mut self) -> Option<Arc<Tie>> {
        self.tie.take().map(Arc::new)
    }
}

impl Drop for Branch {
    fn drop(&mut self) {
        if self.has_waited {
            let leave = |it: &mut Holdings| {
                it.elastic.as_mut()?.pins(self.pool).waiting.remove(&self.number)
            };
            drop(pins::update(&self.holdings, self.pool, leave));
        }
    }
}

fn not_pinned(site: Site) -> Error {
    Error::misuse(format!(
        "the statement at {site} reads what an earlier one left on its connection, but this elastic scope has none pinned. \
         Have the earlier statement return the value, or put both in a transaction or in scopepool::scope()"
    ))
}
