//! The queue: the waiters in a slab, and their keys in the order of service.

use super::actions::Actions;
use super::{Label, Link, Priority, Who};
use crate::base::{Error, Time};
use crate::contract::Driver;
use slab::Slab;
use std::cmp::Reverse;
use std::collections::VecDeque;
use std::task::Waker;

/// A slab above this size is given back once a burst has passed.
const KEPT_CAPACITY: usize = 1024;

/// A checkout's place in the queue, which it keeps if it has to wait again.
#[derive(Clone, Copy, Default)]
pub(super) struct Place {
    pub(super) order: u64,
    pub(super) since: Time,
}

/// Sorts checkouts in the order of service.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank {
    priority: Reverse<Priority>,
    order: u64,
}

impl Rank {
    pub(super) fn new(priority: Priority, place: Place) -> Self {
        Self { priority: Reverse(priority), order: place.order }
    }

    /// The priority of `other`, in another place.
    pub(super) fn like(other: Option<Self>, order: u64) -> Self {
        Self { priority: other.map_or(Reverse(Priority::ORDINARY), |it| it.priority), order }
    }
}

/// One branch's share of a waiter.
#[derive(Clone, Copy)]
pub(super) struct Member {
    pub(super) key: u32,
    pub(super) number: u32,
}

pub(super) enum Wait<D: Driver> {
    Queued,
    Granted(Box<Link<D>>),
    /// Its grant was taken back. It rejoins the queue if it is polled again.
    Dormant,
    /// A member has claimed the grant, or the last has left.
    Over,
    Failed(Error),
}

/// One checkout. The branches of a scope share it, each as a numbered member, and it stays in the
/// slab until the last of them has left.
pub(super) struct Waiter<D: Driver> {
    pub(super) who: Who,
    pub(super) state: Wait<D>,
    pub(super) place: Place,
    pub(super) priority: Priority,
    /// It has gone ahead, or came back with a fresh deadline, so those behind it may be due first.
    pub(super) has_returned: bool,
    /// It has let a grant go by.
    pub(super) has_slept: bool,
    pub(super) members: u32,
    first_waker: Option<Waker>,
    rare: Option<Box<Rare>>,
}

/// Kept apart, so that the common lone waiter is small.
#[derive(Default)]
struct Rare {
    other_wakers: Vec<Option<Waker>>,
    label: Option<Label>,
}

impl<D: Driver> Waiter<D> {
    pub(super) fn rank(&self) -> Rank {
        Rank::new(self.priority, self.place)
    }

    /// Adds a member and returns its number.
    pub(super) fn admit(&mut self) -> u32 {
        self.members += 1;
        let others = &mut self.rare.get_or_insert_default().other_wakers;
        others.push(None);
        others.len() as u32
    }

    pub(super) fn waker(&mut self, member: u32) -> &mut Option<Waker> {
        match (member.checked_sub(1), &mut self.rare) {
            (Some(index), Some(rare)) => &mut rare.other_wakers[index as usize],
            _ => &mut self.first_waker,
        }
    }

    pub(super) fn wake(&mut self, actions: &mut Actions<D>) {
        if let Some(waker) = self.first_waker.take() {
            actions.wake(waker);
        }
        if let Some(rare) = &mut self.rare {
            for waker in rare.other_wakers.iter_mut().filter_map(Option::take) {
                actions.wake(waker);
            }
        }
    }

    pub(super) fn label(&self) -> Option<&Label> {
        self.rare.as_ref()?.label.as_ref()
    }

    pub(super) fn set_label(&mut self, label: Label) {
        self.rare.get_or_insert_default().label.get_or_insert(label);
    }
}

pub(super) struct Waiters<D: Driver> {
    slab: Slab<Waiter<D>>,
    /// The `Queued` ones, by rank. One that is cancelled in the middle stays as `Over` until
    /// it reaches an end or such are half of all, so that cancelling is O(1).
    queue: VecDeque<u32>,
    cancelled: usize,
}

impl<D: Driver> Waiters<D> {
    pub(super) fn new() -> Self {
        Self { slab: Slab::new(), queue: VecDeque::new(), cancelled: 0 }
    }

    pub(super) fn len(&self) -> usize {
        self.queue.len() - self.cancelled
    }

    pub(super) fn first(&self) -> Option<u32> {
        self.queue.front().copied()
    }

    pub(super) fn last(&self) -> Option<(u32, &Waiter<D>)> {
        self.queue.back().map(|&key| (key, &self.slab[key as usize]))
    }

    /// The waiter that a newcomer would follow.
    pub(super) fn last_like(&self, priority: Priority) -> Option<&Waiter<D>> {
        match priority.is_ordinary() {
            true => self.last().map(|(_, waiter)| waiter),
            false => self.at_least(priority).next_back().map(|(_, waiter)| waiter),
        }
    }

    pub(super) fn get(&self, key: u32) -> Option<&Waiter<D>> {
        self.slab.get(key as usize)
    }

    pub(super) fn at(&mut self, key: u32) -> &mut Waiter<D> {
        &mut self.slab[key as usize]
    }

    /// The queued waiters, in the order of service.
    pub(super) fn iter(&self) -> impl DoubleEndedIterator<Item = (u32, &Waiter<D>)> {
        let all = self.queue.iter().map(|&key| (key, &self.slab[key as usize]));
        all.filter(|(_, waiter)| matches!(waiter.state, Wait::Queued))
    }

    /// Those of this priority or a higher one, which come first.
    pub(super) fn at_least(
        &self,
        priority: Priority,
    ) -> impl DoubleEndedIterator<Item = (u32, &Waiter<D>)> {
        let count = self.queue.partition_point(|&key| self.slab[key as usize].priority >= priority);
        let all = self.queue.range(..count).map(|&key| (key, &self.slab[key as usize]));
        all.filter(|(_, waiter)| matches!(waiter.state, Wait::Queued))
    }

    /// The urgent ones and the second checkouts.
    pub(super) fn ahead(&self) -> impl DoubleEndedIterator<Item = (u32, &Waiter<D>)> {
        self.at_least(Priority::of_holder(1))
    }

    /// Adds a waiter at the back, or where its rank puts it if it goes ahead or has `returned`.
    pub(super) fn insert(
        &mut self,
        who: Who,
        place: Place,
        priority: Priority,
        returned: bool,
        waker: Waker,
    ) -> u32 {
        let key = self.slab.insert(Waiter {
            who,
            state: Wait::Queued,
            place,
            priority,
            has_returned: false,
            has_slept: false,
            members: 1,
            first_waker: Some(waker),
            rare: None,
        }) as u32;
        if returned || !priority.is_ordinary() {
            self.requeue(key)
        } else {
            self.queue.push_back(key)
        }
        key
    }

    pub(super) fn requeue(&mut self, key: u32) {
        let waiter = self.at(key);
        waiter.state = Wait::Queued;
        waiter.has_returned = true;
        self.queue.insert(self.position(key), key);
    }

    /// Takes a waiter out of the queue. The caller gives it its next state.
    #[inline]
    pub(super) fn dequeue(&mut self, key: u32) -> &mut Waiter<D> {
        if self.first() == Some(key) {
            self.queue.pop_front();
        } else {
            self.queue.remove(self.position(key));
        }
        if self.cancelled > 0 {
            self.trim();
        }
        self.at(key)
    }

    /// Removes a waiter whose last member has left, and returns its last state.
    #[inline]
    pub(super) fn remove(&mut self, key: u32) -> Wait<D> {
        let state = std::mem::replace(&mut self.at(key).state, Wait::Over);
        if matches!(state, Wait::Queued) {
            self.cancelled += 1;
            self.trim();
        } else {
            self.slab.try_remove(key as usize);
        }
        state
    }

    pub(super) fn wake_all(&mut self, actions: &mut Actions<D>) {
        for (_, waiter) in &mut self.slab {
            waiter.wake(actions);
        }
    }

    pub(super) fn shrink(&mut self) {
        if self.slab.is_empty() && self.slab.capacity() > KEPT_CAPACITY {
            *self = Self::new();
        }
    }

    fn position(&self, key: u32) -> usize {
        let rank = |key: u32| self.slab[key as usize].rank();
        self.queue.partition_point(|&other| rank(other) < rank(key))
    }

    fn trim(&mut self) {
        let is_sparse = self.cancelled > self.queue.len() / 2;
        let mut clear = |key: &mut u32| {
            let is_cancelled = matches!(self.slab[*key as usize].state, Wait::Over);
            if is_cancelled {
                self.slab.remove(*key as usize);
                self.cancelled -= 1;
            }
            is_cancelled
        };
        while self.queue.pop_front_if(&mut clear).is_some() {}
        while self.queue.pop_back_if(&mut clear).is_some() {}
        if is_sparse {
            self.queue.retain_mut(|key| !clear(key));
        }
    }
}
