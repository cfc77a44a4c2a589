//! The waiters: a doubly linked list threaded through a slab.

use super::time::Time;
use super::{Effect, Effects, Parts};
use slab::Slab;
use std::task::Waker;

const NONE: u32 = u32::MAX;
/// A slab above this size is given back once a burst has passed.
const KEPT_CAPACITY: usize = 1024;

/// A waiter's rank, which it keeps if it has to queue again.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place {
    order: u64,
    round: u16,
    pub(crate) since: Time,
}

/// Names one waiter. The slab reuses keys, so the rank tells a stale name from a live one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct WaiterId {
    /// The round above the key. As two words, an id travels in registers.
    spot: u64,
    order: u64,
}

impl WaiterId {
    #[inline]
    fn new(key: u32, round: u16, order: u64) -> Self {
        Self { spot: u64::from(round) << 32 | u64::from(key), order }
    }
}

pub(crate) enum Wait<F> {
    Queued,
    /// The slot with this key is set aside for the waiter.
    Granted(u32),
    /// Its grant was taken back. It rejoins the list if it is polled again.
    Dormant,
    Failed(F),
}

/// One checkout. The `join!` branches of a scope share it, each as a numbered member.
pub(crate) struct Waiter<P: Parts> {
    pub(crate) who: P::Who,
    pub(crate) state: Wait<P::Failure>,
    pub(crate) since: Time,
    /// It came back, perhaps with a fresh deadline, so those behind it may be due first.
    pub(crate) revived: bool,
    pub(crate) members: u32,
    order: u64,
    round: u16,
    prev: u32,
    next: u32,
    first_waker: Option<Waker>,
    #[expect(clippy::box_collection, reason = "keeps the common lone waiter small")]
    other_wakers: Option<Box<Vec<Option<Waker>>>>,
}

impl<P: Parts> Waiter<P> {
    pub(crate) fn place(&self) -> Place {
        Place { order: self.order, round: self.round.wrapping_add(1), since: self.since }
    }

    /// Adds a member and returns its number.
    pub(crate) fn admit(&mut self) -> usize {
        self.members += 1;
        let others = self.other_wakers.get_or_insert_default();
        others.push(None);
        others.len()
    }

    #[inline]
    pub(crate) fn set_waker(
        &mut self,
        member: usize,
        waker: Option<Waker>,
        effects: &mut Effects<P>,
    ) {
        let cell = match (member.checked_sub(1), &mut self.other_wakers) {
            (Some(index), Some(others)) => &mut others[index],
            _ => &mut self.first_waker,
        };
        if let Some(old) = std::mem::replace(cell, waker) {
            effects.push(Effect::DropWaker(old));
        }
    }

    #[inline]
    pub(crate) fn wake(&mut self, effects: &mut Effects<P>) {
        if let Some(waker) = self.first_waker.take() {
            effects.push(Effect::Wake(waker));
        }
        if let Some(others) = &mut self.other_wakers {
            effects.extend(others.iter_mut().filter_map(Option::take).map(Effect::Wake));
        }
    }
}

/// Every waiter that has not left. Exactly the `Queued` ones are on the list, oldest first.
pub(crate) struct Line<P: Parts> {
    waiters: Slab<Waiter<P>>,
    head: u32,
    tail: u32,
    queued: usize,
    next_order: u64,
}

impl<P: Parts> Line<P> {
    pub(crate) fn new() -> Self {
        Self { waiters: Slab::new(), head: NONE, tail: NONE, queued: 0, next_order: 0 }
    }

    pub(crate) fn len(&self) -> usize {
        self.queued
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.queued == 0
    }

    pub(crate) fn new_place(&mut self, now: Time) -> Place {
        self.next_order += 1;
        Place { order: self.next_order, round: 0, since: now }
    }

    pub(crate) fn insert(&mut self, who: P::Who, place: Place, waker: Waker) -> WaiterId {
        let Place { order, round, since } = place;
        let key = self.waiters.insert(Waiter {
            who,
            state: Wait::Queued,
            since,
            revived: round > 0,
            members: 1,
            order,
            round,
            prev: NONE,
            next: NONE,
            first_waker: Some(waker),
            other_wakers: None,
        }) as u32;
        self.link(key);
        WaiterId::new(key, round, order)
    }

    #[inline]
    pub(crate) fn find(&self, id: WaiterId) -> Option<u32> {
        let key = id.spot as u32;
        let waiter = self.waiters.get(key as usize)?;
        (WaiterId::new(key, waiter.round, waiter.order) == id).then_some(key)
    }

    #[inline]
    pub(crate) fn at(&mut self, key: u32) -> &mut Waiter<P> {
        &mut self.waiters[key as usize]
    }

    pub(crate) fn first(&self) -> Option<u32> {
        (self.head != NONE).then_some(self.head)
    }

    /// The queued waiters, oldest first.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (u32, &Waiter<P>)> {
        let entry = |key: u32| self.waiters.get(key as usize).map(|waiter| (key, waiter));
        std::iter::successors(entry(self.head), move |(_, waiter)| entry(waiter.next))
    }

    /// Everyone who has asked and has not yet been told the answer, in no order.
    pub(crate) fn everyone(&self) -> impl Iterator<Item = P::Who> {
        self.waiters.iter().map(|(_, waiter)| waiter.who)
    }

    pub(crate) fn wake_all(&mut self, effects: &mut Effects<P>) {
        self.waiters.iter_mut().for_each(|(_, waiter)| waiter.wake(effects));
    }

    /// Changes a waiter's state, and with it whether the waiter is on the list.
    #[inline]
    pub(crate) fn set(&mut self, key: u32, state: Wait<P::Failure>) {
        let joins = matches!(state, Wait::Queued);
        if matches!(std::mem::replace(&mut self.at(key).state, state), Wait::Queued) {
            self.unlink(key);
        }
        if joins {
            self.link(key);
        }
    }

    /// Removes a waiter, waking any member that still sleeps.
    pub(crate) fn remove(&mut self, key: u32, effects: &mut Effects<P>) -> Wait<P::Failure> {
        if matches!(self.at(key).state, Wait::Queued) {
            self.unlink(key);
        }
        let mut waiter = self.waiters.remove(key as usize);
        waiter.wake(effects);
        waiter.state
    }

    /// Like `remove`, for a waiter that is off the list and whose state has nothing to drop.
    #[inline]
    pub(crate) fn remove_granted(&mut self, key: u32, effects: &mut Effects<P>) {
        self.at(key).wake(effects);
        self.waiters.try_remove(key as usize);
    }

    pub(crate) fn shrink(&mut self) {
        if self.waiters.is_empty() && self.waiters.capacity() > KEPT_CAPACITY {
            self.waiters = Slab::new();
        }
    }

    /// Newcomers go to the tail. One that returns belongs near the head, so the search starts there.
    fn link(&mut self, key: u32) {
        let order = self.at(key).order;
        let (prev, next) = if self.tail == NONE || self.at(self.tail).order < order {
            (self.tail, NONE)
        } else {
            let younger = self.iter().find(|(_, waiter)| waiter.order > order);
            younger.map_or((self.tail, NONE), |(next, waiter)| (waiter.prev, next))
        };
        self.join(prev, key);
        self.join(key, next);
        self.queued += 1;
    }

    #[inline]
    fn unlink(&mut self, key: u32) {
        let Waiter { prev, next, .. } = *self.at(key);
        self.join(prev, next);
        self.queued -= 1;
    }

    #[inline]
    fn join(&mut self, prev: u32, next: u32) {
        match prev {
            NONE => self.head = next,
            _ => self.at(prev).next = next,
        }
        match next {
            NONE => self.tail = prev,
            _ => self.at(next).prev = prev,
        }
    }
}
