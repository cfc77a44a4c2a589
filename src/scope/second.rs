//! Checking out for a caller that holds a connection of the same pool.
//!
//! A plain statement has its second checkout to itself. Any other belongs to the scope too, and goes back
//! with its last handle. State is still on one connection only: a second checkout that is about to get
//! some becomes the scope's connection, and the first then counts as a second.

use super::checkout::{Answer, owner_ended};
use super::context::{self, Context};
use super::holdings::Claim;
use super::passes::{self, Pass};
use super::{Asker, Taker, Ticket, layers};
use crate::base::{Error, Site};
use crate::contract::{BoxFuture, Driver};
use crate::rt;
use crate::server::{
    AnyHandle, Blocked, Callers, Checkout, Handle, Lease, Priority, ServerPool, Who,
};
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{self, Poll, ready};

/// The holders that cannot go on until a checkout's caller has.
pub(super) struct Behind {
    priority: Priority,
    /// Until it has one.
    pass: Option<BoxFuture<'static, Pass>>,
    callers: Callers,
    blocked: Option<Blocked>,
}

impl Behind {
    /// For a checkout that the scope's own rules call for, if it is a second one.
    pub(super) fn callers<D: Driver>(context: &mut Context, pool: &ServerPool<D>) -> Option<Self> {
        let (is_held, is_by_hand) = context.holdings(|it| {
            let is_by_hand = it
                .elastic
                .as_ref()
                .is_some_and(|it| it.has_begun_by_hand || it.open_streams(pool.id) > 0);
            (it.elastic.is_none() && it.held(pool.id).is_some(), is_by_hand)
        });
        let is_isolated = context.ambient.as_ref().is_some_and(|it| !it.enclosing.is_empty());
        (!is_held && (is_isolated || is_by_hand)).then(|| Self::new(context, pool, is_by_hand))?
    }

    fn new<D: Driver>(context: &mut Context, pool: &ServerPool<D>, with_own: bool) -> Option<Self> {
        let own = with_own.then(|| context.holdings(|holdings| holdings.origin));
        let streams =
            context.holdings(|it| it.elastic.as_ref().map_or(0, |it| it.open_streams(pool.id)));
        let ambient = context.ambient.as_deref();
        let scopes = ambient.iter().flat_map(|it| &it.enclosing).copied().chain(own).collect();
        let callers = Callers {
            scopes,
            frames: ambient.map(|it| it.left.clone()).unwrap_or_default(),
            pass: None,
        };
        let priority =
            pool.priority_behind(&callers.scopes, streams).filter(|it| !it.is_ordinary())?;
        let pass = Some(passes::ask((*callers.scopes.last()?, pool.id)));
        Some(Self { priority, pass, callers, blocked: None })
    }

    /// That of a first checkout until it has a pass, for which the task is woken.
    pub(super) fn priority(&mut self, cx: &mut task::Context<'_>) -> Priority {
        match self.pass.as_mut().map(|pass| pass.as_mut().poll(cx)) {
            Some(Poll::Pending) => return Priority::ORDINARY,
            Some(Poll::Ready(pass)) => {
                (self.pass, self.callers.pass) = (None, Some(Arc::new(pass) as _))
            }
            None => {}
        }
        self.priority
    }

    /// Lets the pool see that those holders wait for it.
    pub(super) fn block<D: Driver>(&mut self, pool: &Arc<ServerPool<D>>, site: Site) {
        let who = Who::unscoped(site, rt::task_id());
        self.blocked.get_or_insert_with(|| Blocked::new(pool, who, &self.callers.scopes));
    }

    pub(super) fn note_on<D: Driver>(&self, lease: &Lease<D>) {
        lease.set_callers(self.callers.clone());
    }
}

/// Resolves to a ticket for a connection beside the current scope's.
pub(crate) struct Second<'a, D: Driver> {
    checkout: Checkout<'a, D>,
    behind: Behind,
    who: Who,
    is_lone: bool,
}

impl<'a, D: Driver> Second<'a, D> {
    /// `None` if the caller holds every connection that the pool could have.
    pub(crate) fn new(pool: &'a Arc<ServerPool<D>>, asker: Asker) -> Option<Self> {
        let (site, task) = (asker.site, rt::task_id());
        let is_lone = asker.taker == Taker::Statement;
        context::with(task, |context| {
            let behind = Behind::new(context, pool, true)?;
            let owner = context.holdings(|it| Who { site, task: it.task, origin: it.origin });
            // As outside any scope, so that the pool can free it from a branch that is not polled.
            let who = if is_lone { Who::unscoped(site, task) } else { owner };
            let mut checkout = Checkout::new(pool);
            checkout.mark_as_admitted();
            Some(Self { checkout, behind, who, is_lone })
        })?
    }
}

/// Mostly its caller has not given up, but has got the scope's own connection.
impl<D: Driver> Drop for Second<'_, D> {
    fn drop(&mut self) {
        self.checkout.withdraw();
    }
}

impl<D: Driver> Future for Second<'_, D> {
    type Output = Result<Ticket<D>, Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Answer<D> {
        let Self { checkout, behind, who, is_lone } = self.get_mut();
        let link = checkout.poll(layers::request(*who).holding(behind.priority(cx)), None, cx);
        if link.is_pending() {
            behind.block(checkout.pool, who.site);
        }
        let handle = Handle::open(checkout.pool, ready!(link)?);
        behind.note_on(&handle.lease);
        if !*is_lone {
            let erased: Arc<dyn AnyHandle> = handle.clone();
            let owner = context::with(rt::task_id(), |context| {
                // So that the scope does not end by the short way.
                context.rare.get_or_insert_default();
                context
                    .holdings(|it| (!it.is_ended).then(|| it.add_second(&erased)).map(|()| it.task))
            });
            let owner = owner.flatten().ok_or_else(|| owner_ended(who.site))?;
            if owner != who.task {
                handle.moved_to(owner);
            }
        }
        Poll::Ready(Ok(Ticket::new(handle)))
    }
}

/// Makes a second checkout the current scope's connection, since it is about to get state. `false` if
/// the scope's has some already, or may have.
pub(crate) fn adopt<D: Driver>(handle: &Arc<Handle<D>>) -> bool {
    let (task, pool) = (rt::task_id(), handle.lease.pool.id);
    let is_it = |second: &Weak<_>| std::ptr::addr_eq(second.as_ptr(), Arc::as_ptr(handle));
    let find = |context: &mut Context| {
        context.holdings(|it| {
            it.seconds.iter().any(is_it).then(|| it.held(pool).map(|it| it.0.clone()))
        })
    };
    let Some(first) = context::with(task, find).flatten() else { return true };
    let first = first.and_then(Handle::<D>::downcast);
    if first.as_ref().is_some_and(|first| first.lease.may_have_state()) {
        return false;
    }
    // `first` keeps what is replaced from being dropped in here.
    let replace = |context: &mut Context| {
        context.holdings(|holdings| {
            let is_ended = holdings.is_ended;
            let claim = &mut holdings.entry(pool).claim;
            let is_same = match (&*claim, &first) {
                (Claim::Held(held), Some(first)) => first.is(held),
                (claim, _) => matches!(claim, Claim::Vacant),
            };
            if is_ended || !is_same {
                return false;
            }
            if let Claim::Held(earlier) = std::mem::replace(claim, Claim::Held(handle.clone())) {
                holdings.add_second(&earlier);
            }
            holdings.seconds.retain(|second| !is_it(second));
            if let Some(elastic) = &mut holdings.elastic {
                elastic.keep(pool);
            }
            true
        })
    };
    context::with(task, replace) == Some(true)
}
