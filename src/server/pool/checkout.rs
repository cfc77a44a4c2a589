//! One caller's request for a connection, from asking until it has one that is alive.

use super::cycles::Blocked;
use super::{Link, Member, Origin, Request, ServerPool, State, Stopwatch, Timing, Who};
use crate::base::Error;
use crate::contract::Driver;
use crate::rt::Ordering;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

type Answer<D> = Poll<Result<Box<Link<D>>, Error>>;

impl<D: Driver> ServerPool<D> {
    /// Takes an idle connection if that leaves the pool nothing to do. If not, the caller must make a
    /// [`Checkout`].
    #[inline(always)]
    pub(crate) fn take_idle(self: &Arc<Self>, who: Who) -> Option<Box<Link<D>>> {
        let started = Stopwatch::now();
        self.executor.meet_caller();
        if self.clock.is_tick_late() {
            return None;
        }
        let link = self.state.lock().take_spare(who)?;
        self.lend_if_alive(link, &started).map_err(|dead| self.discard(dead)).ok()
    }

    #[inline]
    fn lend_if_alive(
        self: &Arc<Self>,
        mut link: Box<Link<D>>,
        asked: &Stopwatch,
    ) -> Result<Box<Link<D>>, Box<Link<D>>> {
        if self.is_closed(&link) {
            self.found_dead(&link);
            return Err(link);
        }
        link.lent = Stopwatch::now();
        self.events.meter.time(Timing::Wait, asked);
        Ok(link)
    }
}

/// Dropping it leaves the queue, and passes on any grant.
pub(crate) struct Checkout<'a, D: Driver> {
    pub(crate) pool: &'a Arc<ServerPool<D>>,
    member: Option<Member>,
    blocked: Option<Box<Blocked>>,
    started: Option<Stopwatch>,
    /// It has just joined a fast queue outside a scope. A tick wakes it if the wait lasts.
    is_brief: bool,
    is_newcomer: bool,
}

impl<'a, D: Driver> Checkout<'a, D> {
    pub(crate) fn new(pool: &'a Arc<ServerPool<D>>) -> Self {
        Self {
            pool,
            member: None,
            blocked: None,
            started: None,
            is_brief: false,
            is_newcomer: true,
        }
    }

    /// Its caller is in the middle of work that has been served before, so overload does not refuse it.
    pub(crate) fn mark_as_admitted(&mut self) {
        self.is_newcomer = false;
    }

    /// Leaves the queue, for a caller that has not given up but goes elsewhere.
    pub(crate) fn withdraw(&mut self) {
        if let Some(member) = self.member.take() {
            self.pool.update(|state| state.leave(member));
        }
        (self.blocked, self.started, self.is_brief) = (None, None, false);
    }

    /// The key of the waiter, for the scope's other branches to join.
    pub(crate) fn waiter(&self) -> Option<u32> {
        self.member.map(|member| member.key)
    }

    /// Takes an idle connection, or waits: with a `sibling` if that still does, or else by itself.
    #[inline(always)]
    pub(crate) fn poll(
        &mut self,
        request: Request,
        sibling: Option<u32>,
        cx: &mut Context<'_>,
    ) -> Answer<D> {
        let started = *self.started.get_or_insert_with(Stopwatch::now);
        self.pool.executor.meet_caller();
        // After a pause of the whole process, the time that the keeper stored is far behind.
        if self.member.is_none() && self.pool.clock.is_tick_late() {
            self.pool.update_now(|_| ());
        }
        // One that proved dead is kept until its place in the queue has been taken up again.
        let mut dead = None;
        loop {
            let pool = self.pool;
            let waker = cx.waker();
            let mut state = pool.lock();
            let is_waiting = dead.is_none() && (self.member.is_some() || sibling.is_some());
            let answer = if is_waiting {
                state.poll(&mut self.member, sibling, request, waker)
            } else {
                None
            };
            let answer = match answer {
                Some(answer) => answer,
                None => self.ask(&mut state, request, dead.take(), waker),
            };
            let lookout = self.member.filter(|it| answer.is_pending() && state.is_lookout(*it));
            pool.unlock(state);
            if let Some(member) = lookout {
                pool.look_out(member.key, cx);
            }
            let link = ready!(answer).inspect_err(|error| pool.events.note_refusal(error))?;
            match pool.lend_if_alive(link, &started) {
                Ok(link) => return Poll::Ready(Ok(link)),
                Err(link) => dead = Some(link),
            }
        }
    }

    /// Polls a checkout that no other branch can join.
    pub(crate) fn poll_alone(&mut self, request: Request, cx: &mut Context<'_>) -> Answer<D> {
        let answer = self.poll(request, None, cx);
        if answer.is_pending() && !std::mem::take(&mut self.is_brief) {
            self.blocks(request.who, &[]);
        }
        answer
    }

    /// Lets a timeout elsewhere see that the caller waits here, and the `enclosing` scopes with it.
    pub(crate) fn blocks(&mut self, who: Who, enclosing: &[Origin]) {
        self.blocked.get_or_insert_with(|| Box::new(Blocked::new(self.pool, who, enclosing)));
    }

    #[inline]
    fn ask(
        &mut self,
        state: &mut State<D>,
        request: Request,
        dead: Option<Box<Link<D>>>,
        waker: &Waker,
    ) -> Answer<D> {
        let place = dead.map(|dead| state.replace(dead));
        let link = state.try_take(request, place);
        // Written only to change it, since every thread reads it.
        if self.pool.may_have_idle() == link.is_none() {
            self.pool.is_crowded.store(link.is_none(), Ordering::Relaxed);
        }
        if let Some(link) = link {
            return Poll::Ready(Ok(link));
        }
        let member =
            self.member.insert(
                state.enqueue(request, place, self.is_newcomer, waker, || self.pool.clock.now())?,
            );
        self.is_brief =
            !request.who.is_scoped() && state.waiters.at(member.key).place.since > state.now;
        Poll::Pending
    }
}

impl<D: Driver> Drop for Checkout<'_, D> {
    #[inline]
    fn drop(&mut self) {
        if let Some(member) = self.member {
            self.pool.update_now(|state| state.waiter_gave_up(member));
        }
    }
}
