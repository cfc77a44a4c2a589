//! One caller's request for a connection, from asking until it has one that is alive.

use super::cycles::Blocked;
use super::{Link, Member, Origin, Shared, State, Stopwatch, Timing, Who};
use crate::rt::Ordering;
use crate::{Driver, Error};
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

type Answer<D> = Poll<Result<Box<Link<D>>, Error>>;

/// Dropping it leaves the queue, and passes on any grant.
pub(crate) struct Checkout<'a, D: Driver> {
    pub(crate) pool: &'a Arc<Shared<D>>,
    member: Option<Member>,
    /// What few checkouts have, kept apart so that the others have next to nothing to drop.
    rare: ManuallyDrop<Option<Box<Rare<D>>>>,
    started: Option<Stopwatch>,
    /// It has just joined a fast queue outside a scope. A tick wakes it if the wait lasts.
    is_brief: bool,
}

struct Rare<D: Driver> {
    /// A connection that proved dead, kept until its place in the queue has been taken up again.
    dead: Option<Box<Link<D>>>,
    blocked: Option<Blocked>,
}

impl<'a, D: Driver> Checkout<'a, D> {
    pub(crate) fn new(pool: &'a Arc<Shared<D>>) -> Self {
        Self { pool, member: None, rare: ManuallyDrop::new(None), started: None, is_brief: false }
    }

    /// The key of the waiter, for the scope's other branches to join.
    pub(crate) fn waiter(&self) -> Option<u32> {
        self.member.map(|member| member.key)
    }

    /// Takes an idle connection if that leaves the pool nothing to do. If not, the caller must poll.
    #[inline(always)]
    pub(crate) fn take_idle(&mut self, who: Who) -> Option<Box<Link<D>>> {
        self.started = Some(Stopwatch::now());
        self.pool.executor.meet_caller();
        if self.pool.clock.is_tick_late() {
            return None;
        }
        let link = self.pool.state.lock().take_spare(who)?;
        self.check(link)
    }

    /// Takes an idle connection, or waits: with a `sibling` if that still does, or else by itself.
    #[inline(always)]
    pub(crate) fn poll(
        &mut self,
        who: Who,
        sibling: Option<u32>,
        cx: &mut Context<'_>,
    ) -> Answer<D> {
        self.started.get_or_insert_with(Stopwatch::now);
        self.pool.executor.meet_caller();
        // After a pause of the whole process, the time that the keeper stored is far behind.
        if self.member.is_none() && self.pool.clock.is_tick_late() {
            self.pool.update_now(|_| ());
        }
        loop {
            let (pool, waker) = (self.pool, cx.waker());
            let (mut state, shared) = (pool.lock(), self.member.is_some() || sibling.is_some());
            let answer =
                if shared { state.poll(&mut self.member, sibling, who, waker) } else { None };
            let answer = if let Some(it) = answer { it } else { self.ask(&mut state, who, waker) };
            let lookout = self.member.filter(|it| answer.is_pending() && state.is_lookout(*it));
            pool.unlock(state);
            if let Some(member) = lookout {
                pool.look_out(member.key, cx);
            }
            if let Some(link) = self.check(ready!(answer)?) {
                return Poll::Ready(Ok(link));
            }
        }
    }

    /// Polls a checkout that no other branch can join.
    pub(crate) fn poll_alone(&mut self, who: Who, cx: &mut Context<'_>) -> Answer<D> {
        let answer = self.poll(who, None, cx);
        if answer.is_pending() && !std::mem::take(&mut self.is_brief) {
            self.blocks(who, &[]);
        }
        answer
    }

    /// Lets a timeout elsewhere see that the caller waits here, and the `enclosing` scopes with it.
    pub(crate) fn blocks(&mut self, who: Who, enclosing: &[Origin]) {
        let pool = self.pool;
        self.rare().blocked.get_or_insert_with(|| Blocked::new(pool, who, enclosing));
    }

    fn rare(&mut self) -> &mut Rare<D> {
        self.rare.get_or_insert_with(|| Box::new(Rare { dead: None, blocked: None }))
    }

    #[inline(always)]
    fn ask(&mut self, state: &mut State<D>, who: Who, waker: &Waker) -> Answer<D> {
        let place =
            self.rare.as_mut().and_then(|rare| rare.dead.take()).map(|dead| state.replace(dead));
        let link = state.try_take(who, place);
        // Written only to change it, since every thread reads it.
        if self.pool.may_have_idle() == link.is_none() {
            self.pool.is_crowded.store(link.is_none(), Ordering::Relaxed);
        }
        if let Some(link) = link {
            return Poll::Ready(Ok(link));
        }
        let member =
            self.member.insert(state.enqueue(who, place, waker, || self.pool.clock.now())?);
        self.is_brief = !who.is_scoped() && state.waiters.at(member.key).place.since > state.now;
        Poll::Pending
    }

    /// Returns the connection if it is alive.
    #[inline(always)]
    fn check(&mut self, mut link: Box<Link<D>>) -> Option<Box<Link<D>>> {
        if self.pool.is_closed(&link) {
            self.pool.found_dead(&link);
            self.rare().dead = Some(link);
            return None;
        }
        link.lent = Stopwatch::now();
        self.started.iter().for_each(|it| self.pool.events.meter.time(Timing::Wait, it));
        Some(link)
    }
}

impl<D: Driver> Drop for Checkout<'_, D> {
    #[inline(always)]
    fn drop(&mut self) {
        fn leave<D: Driver>(checkout: &mut Checkout<'_, D>) {
            if let Some(member) = checkout.member {
                checkout.pool.update(|state| state.leave(member));
            }
            let dead = checkout.rare.take().and_then(|rare| rare.dead);
            dead.into_iter().for_each(|dead| checkout.pool.discard(dead));
        }
        if self.member.is_some() || self.rare.is_some() {
            leave(self);
        }
    }
}
