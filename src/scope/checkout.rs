//! Finding the current scope's connection, and checking one out if it has none.
//!
//! The first branch to ask leaves its wait in the scope, and the others join that wait. A branch
//! marks the scope's entry busy while it talks to the pool. So a branch on another thread never
//! asks a second time, and no lock is held meanwhile.

use super::ambient::Open;
use super::context::{Context, Current};
use super::elastic::Branch;
use super::holdings::Claim;
use super::order::{Arrival, Order, poll_budget};
use super::second::Behind;
use super::{Arrived, Ticket, context, layers, loans};
use crate::base::{Error, ErrorKind, Site};
use crate::contract::{BoxFuture, Driver};
use crate::rt;
use crate::server::{AnyHandle, Checkout, Handle, Label, Priority, ServerPool, Who};
use std::ops::ControlFlow::{self, Break, Continue};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll, ready};

/// Who will hold the `Conn`.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Taker {
    User,
    /// The rest cannot leak it. Only an elastic scope tells them apart.
    Transaction,
    /// A transaction that its caller ends by hand.
    ByHand,
    Statement,
    /// A statement that leaves state in the session.
    LeavesState,
    /// A statement that reads what an earlier one left.
    ReadsState,
}

/// Who asks for a connection.
#[derive(Clone, Copy)]
pub(crate) struct Asker {
    pub(crate) site: Site,
    pub(crate) taker: Taker,
    /// A library has made the call, so its wait gets a label.
    pub(crate) is_library: bool,
}

/// The commonest case, in a straight line: a scope's first use of a pool with a connection idle. In
/// any other, the caller goes on to [`Asking`].
#[inline(always)]
pub(crate) fn take_idle<D: Driver>(pool: &Arc<ServerPool<D>>, asker: Asker) -> Option<Ticket<D>> {
    if !pool.may_have_idle() {
        return None;
    }
    let mut current = Current::take();
    let context = current.of(rt::task_id())?;
    if !context.is_simple() || context.own.first.pool != 0 || rt::must_yield() {
        return None;
    }
    let holdings = &mut context.own;
    let who = Who { site: asker.site, task: holdings.task, origin: holdings.origin };
    let handle = Handle::open(pool, pool.take_idle(who)?);
    holdings.uses += 1;
    let first = &mut holdings.first;
    first.pool = pool.id;
    first.last_use = holdings.uses;
    first.last_taken = (asker.taker == Taker::User).then_some(asker.site);
    first.claim = Claim::Held(handle.clone());
    Some(Ticket::new(handle))
}

/// Resolves to a ticket for the current scope's connection, or else for a checkout of its own.
pub(crate) struct Asking<'a, D: Driver> {
    checkout: Checkout<'a, D>,
    asker: Asker,
    /// It has yet to get past the task's budget.
    is_first: bool,
    /// Its place among the branches that yielded, and later among those that wait.
    arrival: Option<Arrival>,
    /// `None` in a scope that is neither lent nor isolated.
    rare: Option<Box<Rare>>,
}

struct Rare {
    /// Only in an elastic scope.
    branch: Option<Branch>,
    /// Only if its callers hold a connection of the pool.
    behind: Option<Behind>,
    /// A borrower's wait for a transaction that its loan is not part of.
    gate: Option<BoxFuture<'static, Result<(), Error>>>,
}

pub(super) type Answer<D> = Poll<Result<Ticket<D>, Error>>;

impl<'a, D: Driver> Asking<'a, D> {
    #[inline]
    pub(crate) fn new(pool: &'a Arc<ServerPool<D>>, asker: Asker) -> Self {
        Self { checkout: Checkout::new(pool), asker, is_first: true, arrival: None, rare: None }
    }

    /// Stops asking, for a caller that goes to another server.
    pub(crate) fn withdraw(mut self) {
        self.checkout.withdraw();
    }
}

impl<D: Driver> Future for Asking<'_, D> {
    type Output = Result<Ticket<D>, Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Answer<D> {
        let this = self.get_mut();
        if this.is_first {
            ready!(poll_budget(&mut this.arrival, cx));
            this.is_first = false;
        }
        this.poll_in_full(cx)
    }
}

impl<D: Driver> Asking<'_, D> {
    fn poll_in_full(&mut self, cx: &mut task::Context<'_>) -> Answer<D> {
        let task = rt::task_id();
        let scoped = context::with(task, |context| {
            let answer = self.poll_scoped(context, cx);
            if context.rare.is_some() {
                self.label(&answer, context.name().and_then(|name| Label::new(Some(name), false)));
            }
            answer
        });
        let answer =
            scoped.unwrap_or_else(|| self.poll_unscoped(Who::unscoped(self.asker.site, task), cx));
        if self.asker.is_library && answer.is_pending() {
            self.label(&answer, context::library_label());
        }
        answer
    }

    fn label(&self, answer: &Answer<D>, label: Option<Label>) {
        let (pool, Some(label)) = (self.checkout.pool, label) else { return };
        match (answer, self.checkout.waiter()) {
            (Poll::Ready(Ok(ticket)), _) => pool.label_holder(ticket.lease().stamp(), label),
            (Poll::Pending, Some(key)) => pool.label_waiter(key, label),
            _ => {}
        }
    }

    fn poll_scoped(&mut self, context: &mut Context, cx: &mut task::Context<'_>) -> Answer<D> {
        let pool = self.checkout.pool;
        if let Some(Open { frame, tie }) =
            context.ambient.as_ref().and_then(|it| it.open(pool.family))
        {
            let ticket = Ticket::of(frame.handle()?, Arrived::Later)?.tied(tie.clone());
            return Poll::Ready(Ok(Ticket { frame: Some(frame.clone()), ..ticket }));
        }
        if context.is_simple() {
            self.poll_shared(context, Priority::ORDINARY, cx)
        } else {
            self.poll_unusual(context, cx)
        }
    }

    /// An elastic scope counts as lent.
    fn poll_unusual(&mut self, context: &mut Context, cx: &mut task::Context<'_>) -> Answer<D> {
        let pool = self.checkout.pool;
        let mut rare = self.rare.take().unwrap_or_else(|| {
            let gate = loans::gate(context, pool, self.asker.site);
            Box::new(Rare { branch: None, behind: Behind::callers(context, pool), gate })
        });
        let answer = self.poll_rare(&mut rare, context, cx);
        if let (Poll::Ready(Ok(ticket)), Some(behind)) = (&answer, &rare.behind)
            && ticket.arrival == Arrived::First
        {
            behind.note_on(ticket.lease());
        }
        self.rare = Some(rare);
        answer
    }

    fn poll_rare(
        &mut self,
        rare: &mut Rare,
        context: &mut Context,
        cx: &mut task::Context<'_>,
    ) -> Answer<D> {
        let Asker { site, taker, .. } = self.asker;
        if let Some(gate) = &mut rare.gate {
            let passed = ready!(gate.as_mut().poll(cx));
            rare.gate = None;
            passed?;
        }
        let pool = self.checkout.pool.id;
        if let (None, Some(holdings)) = (&rare.branch, &context.lent) {
            if let Some(nest) = context.nest().upgrade() {
                nest.pin(pool);
            }
            rare.branch = Branch::new(holdings, pool, site, taker)?;
        }
        if rare.behind.is_some() {
            self.checkout.mark_as_admitted();
        }
        let held = rare.behind.as_mut().map_or(Priority::ORDINARY, |behind| behind.priority(cx));
        let own =
            rare.branch.as_mut().map(|branch| branch.poll(&mut self.checkout, taker, held, cx));
        let answer = match own {
            Some(Break(answer)) => answer,
            Some(Continue(())) | None => {
                let answer = self.poll_shared(context, held, cx);
                if let Some(branch) = &rare.branch {
                    branch.announce();
                }
                answer.map_ok(|ticket| ticket.tied(rare.branch.as_mut().and_then(Branch::take_tie)))
            }
        };
        if let (Some(branch), Poll::Ready(Ok(_))) = (&rare.branch, &answer) {
            branch.note_served();
        }
        if let Some(behind) = rare.behind.as_mut().filter(|_| answer.is_pending()) {
            behind.block(self.checkout.pool, site);
        }
        answer
    }

    /// Takes the one connection that the scope's branches share.
    #[inline(always)]
    fn poll_shared(
        &mut self,
        context: &mut Context,
        held: Priority,
        cx: &mut task::Context<'_>,
    ) -> Answer<D> {
        let pool = self.checkout.pool;
        let (who, sibling) = match self.look(context) {
            Continue(asked) => asked,
            Break(Ok(Some(handle))) => {
                let arrival =
                    if self.arrival.is_some() { Arrived::Together } else { Arrived::Later };
                return Poll::Ready(Ticket::of(handle, arrival));
            }
            Break(Ok(None)) => return yield_now(cx),
            Break(Err(error)) => return Poll::Ready(Err(error)),
        };
        let link = match self.checkout.poll(layers::request(who).holding(held), sibling, cx) {
            Poll::Ready(Ok(link)) => link,
            Poll::Ready(Err(error)) => {
                let claim = sibling.map_or(Claim::Vacant, Claim::Waiting);
                context.holdings(|holdings| holdings.entry(pool.id).claim = claim);
                return Poll::Ready(Err(error));
            }
            Poll::Pending => return self.go_on_waiting(context, who, sibling),
        };
        // If the scope has ended meanwhile, dropping the handle gives the connection back.
        let handle = Handle::open(pool, link);
        let (owner, is_next) = context
            .holdings(|holdings| {
                let owner = (!holdings.is_ended).then_some(holdings.task)?;
                let entry = holdings.entry(pool.id);
                entry.claim = Claim::Held(handle.clone());
                Some((
                    owner,
                    self.arrival.as_mut().is_none_or(|arrival| entry.order.resume(arrival)),
                ))
            })
            .ok_or_else(|| owner_ended(self.asker.site))?;
        if owner != who.task {
            handle.moved_to(owner);
        }
        if is_next { Poll::Ready(Ok(Ticket::new(handle))) } else { yield_now(cx) }
    }

    /// Breaks with the scope's handle, or with `None` if the branch must yield. Otherwise the entry
    /// is now busy, and the caller has who asks and the key of any wait that is going on.
    fn look(&mut self, context: &mut Context) -> ControlFlow<Found, (Who, Option<u32>)> {
        context.holdings(
            #[inline]
            |holdings| {
                if holdings.is_ended {
                    return Break(Err(owner_ended(self.asker.site)));
                }
                let who =
                    Who { site: self.asker.site, task: holdings.task, origin: holdings.origin };
                holdings.uses += 1;
                let uses = holdings.uses;
                let entry = holdings.entry(self.checkout.pool.id);
                entry.last_use = uses;
                if self.asker.taker == Taker::User {
                    entry.last_taken = Some(self.asker.site);
                }
                let sibling = match &entry.claim {
                    Claim::Vacant => None,
                    Claim::Waiting(key) => Some(*key),
                    Claim::Busy => return Break(Ok(None)),
                    Claim::Held(handle) => {
                        let is_next =
                            self.arrival.as_mut().is_none_or(|arrival| entry.order.resume(arrival));
                        return Break(Ok(is_next.then(|| handle.clone())));
                    }
                };
                entry.claim = Claim::Busy;
                Continue((who, sibling))
            },
        )
    }

    fn go_on_waiting(
        &mut self,
        context: &mut Context,
        who: Who,
        sibling: Option<u32>,
    ) -> Answer<D> {
        let key = self.checkout.waiter();
        let has_others = context.holdings(|holdings| {
            let entry = holdings.entry(self.checkout.pool.id);
            entry.claim = key.map_or(Claim::Vacant, Claim::Waiting);
            if self.arrival.is_none() {
                if key != sibling {
                    entry.order = Order::default();
                }
                self.arrival = Some(entry.order.arrive());
            }
            !holdings.others.is_empty()
        });
        // A scope that may hold a connection while it waits could be part of a cycle.
        if has_others || context.ambient.is_some() {
            self.checkout.blocks(who, context.ambient.as_ref().map_or(&[], |it| &it.enclosing));
        }
        Poll::Pending
    }

    fn poll_unscoped(&mut self, who: Who, cx: &mut task::Context<'_>) -> Answer<D> {
        let pool = self.checkout.pool;
        if pool.config.require_scope && self.asker.taker == Taker::User {
            let here = self.asker.site;
            let name = &pool.config.name;
            return Poll::Ready(Err(Error::misuse(format!(
                "{here} asks pool {name:?} for a connection outside any scope, and require_scope is on. \
                 Mark the function #[scopepool::scoped], or wrap the future in scopepool::scope()"
            ))));
        }
        self.checkout
            .poll_alone(layers::request(who), cx)
            .map_ok(|link| Ticket::new(Handle::open(pool, link)))
    }
}

type Found = Result<Option<Arc<dyn AnyHandle>>, Error>;

fn yield_now<T>(cx: &mut task::Context<'_>) -> Poll<T> {
    rt::wake_later(cx);
    Poll::Pending
}

pub(super) fn owner_ended(site: Site) -> Error {
    Error::new(ErrorKind::Revoked, format!("{site} runs in a lent scope whose owner has ended"))
}
