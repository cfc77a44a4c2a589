//! Finding the current scope's connection, and checking one out if it has none.
//!
//! The first branch to ask leaves its wait in the scope, and the others join that wait. A branch
//! marks the scope's entry busy while it talks to the pool. So a branch on another thread never
//! asks a second time, and no lock is held meanwhile.

use super::context::Context;
use super::elastic::Branch;
use super::holdings::Claim;
use super::order::{Order, Rank, poll_budget};
use super::{context, sessions};
use crate::driver::BoxFuture;
use crate::lease::{AnyHandle, Handle};
use crate::pool::{Checkout, Label, Shared, Who};
use crate::report::Site;
use crate::{Conn, Driver, Error, ErrorKind, replica, rt};
use std::mem::{self, ManuallyDrop};
use std::ops::ControlFlow::{self, Break, Continue};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll, ready};
use sync_wrapper::SyncFuture;

/// Who will hold the `Conn`.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Taker {
    User,
    /// The rest cannot leak it. Only an elastic scope tells them apart.
    Transaction,
    Statement,
    /// A statement that leaves state in the session.
    LeavesState,
    /// A statement that reads what an earlier one left.
    ReadsState,
}

/// A handle to the current scope's connection, or else to a checkout of its own.
pub(crate) fn conn<D: Driver>(pool: &Arc<Shared<D>>, site: Site, taker: Taker) -> Asking<'_, D> {
    Asking {
        checkout: Checkout::new(pool),
        site,
        taker,
        is_for_library: false,
        is_routed: false,
        is_first: true,
        rank: None,
        detour: ManuallyDrop::new(None),
    }
}

pub(crate) struct Asking<'a, D: Driver> {
    checkout: Checkout<'a, D>,
    site: Site,
    taker: Taker,
    is_for_library: bool,
    /// Its server has been chosen already.
    is_routed: bool,
    /// It has yet to look for a connection.
    is_first: bool,
    /// Its place among the branches that yielded, and later among those that wait.
    rank: Option<Rank>,
    /// `Drop` takes it, so that the usual drop is one comparison.
    detour: ManuallyDrop<Option<Box<Detour<D>>>>,
}

enum Detour<D: Driver> {
    Elastic(Branch),
    /// The pool has replicas, so this chooses a server and asks that.
    Routed(SyncFuture<BoxFuture<'static, Result<Conn<D>, Error>>>),
}

impl<D: Driver> Drop for Asking<'_, D> {
    #[inline(always)]
    fn drop(&mut self) {
        #[cold]
        #[inline(never)]
        fn end<D: Driver>(_: Box<Detour<D>>) {}
        self.detour.take().into_iter().for_each(end);
    }
}

pub(super) type Answer<D> = Poll<Result<Conn<D>, Error>>;

impl<D: Driver> Future for Asking<'_, D> {
    type Output = Result<Conn<D>, Error>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Answer<D> {
        let this = self.get_mut();
        let is_first = this.is_first;
        if is_first {
            ready!(poll_budget(&mut this.rank, cx));
            this.is_first = false;
            if this.checkout.pool.prepares_each_turn() && this.taker == Taker::User {
                return this.begin_with_care(cx);
            }
        }
        let task = rt::task_id();
        if is_first
            && this.checkout.pool.may_have_idle()
            && let Some(Some(handle)) = context::with(
                task,
                #[inline(always)]
                |it| this.take_idle(it),
            )
        {
            return Poll::Ready(Ok(Conn::new(handle)));
        }
        this.poll_in_full(task, cx)
    }
}

impl<D: Driver> Asking<'_, D> {
    /// The commonest case, in a straight line: a scope's first use of a pool with a connection idle.
    #[inline(always)]
    fn take_idle(&mut self, context: &mut Context) -> Option<Arc<Handle<D>>> {
        if !context.is_simple() || context.own.first.pool != 0 {
            return None;
        }
        let (pool, holdings) = (self.checkout.pool, &mut context.own);
        let who = Who { site: self.site, task: holdings.task, origin: holdings.origin };
        let handle = Handle::open(pool, self.checkout.take_idle(who)?);
        holdings.uses += 1;
        let first = &mut holdings.first;
        (first.pool, first.last_use) = (pool.id, holdings.uses);
        first.last_taken = (self.taker == Taker::User).then_some(self.site);
        mem::forget(mem::replace(&mut first.claim, Claim::Held(handle.clone())));
        Some(handle)
    }

    #[cold]
    fn begin_with_care(&mut self, cx: &mut task::Context<'_>) -> Answer<D> {
        let pool = self.checkout.pool;
        sessions::for_use(pool, self.site)?;
        if pool.replicas().is_some() && !self.is_routed {
            let routed = SyncFuture::new(replica::conn(pool.clone(), self.site));
            *self.detour = Some(Box::new(Detour::Routed(routed)));
        }
        self.poll_in_full(rt::task_id(), cx)
    }

    pub(crate) fn routed(mut self) -> Self {
        self.is_routed = true;
        self
    }

    fn poll_in_full(
        &mut self,
        task: Option<tokio::task::Id>,
        cx: &mut task::Context<'_>,
    ) -> Answer<D> {
        if let Some(Detour::Routed(routed)) = self.detour.as_deref_mut() {
            return Pin::new(routed).poll(cx);
        }
        let scoped = context::with(task, |context| {
            let answer = self.poll_scoped(context, cx);
            if context.rare.is_some() {
                self.label(&answer, context.name().and_then(|name| Label::new(Some(name), false)));
            }
            answer
        });
        let answer =
            scoped.unwrap_or_else(|| self.poll_unscoped(Who::unscoped(self.site, task), cx));
        if self.is_for_library && answer.is_pending() {
            self.label(&answer, Label::for_library());
        }
        answer
    }

    /// Has its wait labelled, if a library has made the call.
    pub(crate) fn for_library(mut self, is_for_library: bool) -> Self {
        self.is_for_library = is_for_library;
        self
    }

    #[cold]
    fn label(&self, answer: &Answer<D>, label: Option<Label>) {
        let (pool, Some(label)) = (self.checkout.pool, label) else { return };
        match (answer, self.checkout.waiter()) {
            (Poll::Ready(Ok(conn)), _) => pool.label_holder(conn.lease().stamp(), label),
            (Poll::Pending, Some(key)) => pool.label_waiter(key, label),
            _ => {}
        }
    }

    #[inline(always)]
    fn poll_scoped(&mut self, context: &mut Context, cx: &mut task::Context<'_>) -> Answer<D> {
        let pool = self.checkout.pool;
        if let Some(frame) = context.ambient.as_ref().and_then(|ambient| ambient.frame(pool.family))
        {
            return Poll::Ready(frame.handle().and_then(|it| Conn::of(it, Some(frame.clone()))));
        }
        if context.lent.is_some() {
            self.poll_lent(context, cx)
        } else {
            self.poll_shared(context, cx)
        }
    }

    /// An elastic scope counts as lent.
    fn poll_lent(&mut self, context: &mut Context, cx: &mut task::Context<'_>) -> Answer<D> {
        if let (None, Some(holdings)) = (&*self.detour, &context.lent) {
            let branch = Branch::new(holdings, self.checkout.pool.id, self.site, self.taker)?;
            *self.detour = branch.map(|branch| Box::new(Detour::Elastic(branch)));
        }
        if let Some(Detour::Elastic(branch)) = self.detour.as_deref_mut()
            && let Break(answer) = branch.poll(&mut self.checkout, self.taker, cx)
        {
            return answer;
        }
        let answer = self.poll_shared(context, cx);
        let Some(Detour::Elastic(branch)) = self.detour.as_deref_mut() else { return answer };
        branch.announce();
        answer.map_ok(|conn| branch.take_tie().into_iter().fold(conn, Conn::tied))
    }

    /// Takes the one connection that the scope's branches share.
    #[inline(always)]
    fn poll_shared(&mut self, context: &mut Context, cx: &mut task::Context<'_>) -> Answer<D> {
        let pool = self.checkout.pool;
        let (who, sibling) = match self.look(context) {
            Continue(asked) => asked,
            Break(Ok(Some(handle))) => return Poll::Ready(Conn::of(handle, None)),
            Break(Ok(None)) => return yield_now(cx),
            Break(Err(error)) => return Poll::Ready(Err(error)),
        };
        let link = match self.checkout.poll(who, sibling, cx) {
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
                mem::forget(mem::replace(&mut entry.claim, Claim::Held(handle.clone())));
                Some((owner, self.rank.as_mut().is_none_or(|rank| entry.order.resume(rank))))
            })
            .ok_or_else(|| owner_ended(self.site))?;
        if owner != who.task {
            handle.moved_to(owner);
        }
        if is_next { Poll::Ready(Ok(Conn::new(handle))) } else { yield_now(cx) }
    }

    /// Breaks with the scope's handle, or with `None` if the branch must yield. Otherwise the entry
    /// is now busy, and the caller has who asks and the key of any wait that is going on.
    #[inline(always)]
    fn look(&mut self, context: &mut Context) -> ControlFlow<Found, (Who, Option<u32>)> {
        context.holdings(
            #[inline(always)]
            |holdings| {
                if holdings.is_ended {
                    return Break(Err(owner_ended(self.site)));
                }
                let who = Who { site: self.site, task: holdings.task, origin: holdings.origin };
                holdings.uses += 1;
                let (uses, entry) = (holdings.uses, holdings.entry(self.checkout.pool.id));
                entry.last_use = uses;
                if self.taker == Taker::User {
                    entry.last_taken = Some(self.site);
                }
                let sibling = match &entry.claim {
                    Claim::Vacant => None,
                    Claim::Waiting(key) => Some(*key),
                    Claim::Busy => return Break(Ok(None)),
                    Claim::Held(handle) => {
                        let is_next =
                            self.rank.as_mut().is_none_or(|rank| entry.order.resume(rank));
                        return Break(Ok(is_next.then(|| handle.clone())));
                    }
                };
                mem::forget(mem::replace(&mut entry.claim, Claim::Busy));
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
            if self.rank.is_none() {
                if key != sibling {
                    entry.order = Order::default();
                }
                self.rank = Some(entry.order.arrive());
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
        if pool.config.require_scope && self.taker == Taker::User {
            let (here, name) = (self.site, &pool.config.name);
            return Poll::Ready(Err(Error::misuse(format!(
                "{here} asks pool {name:?} for a connection outside any scope, and require_scope is on. \
                 Mark the function #[scopepool::scoped], or wrap the future in scopepool::scope()"
            ))));
        }
        self.checkout.poll_alone(who, cx).map_ok(|link| Conn::new(Handle::open(pool, link)))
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
