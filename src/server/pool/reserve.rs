//! Urgent and second checkouts, and the part of a pool that is kept for them.
//!
//! They sort before the others in the one queue. Ordinary work may take a connection only while more
//! are available than the unused part of the reserve, where one that is being reset or closed is not
//! available.
//!
//! A pool that has met a second checkout keeps one connection for such, even with no `reserve`. So the
//! first checkouts never have them all, and some holder can always finish. After a deadlock among
//! callers that ask a third time it keeps one more, which a second checkout may not take either. It keeps
//! none while long holders, such as actors, have all the rest, since no first checkout could be served.

use super::{Link, Origin, Phase, Priority, ServerPool, Stamp, State, Use};
use crate::contract::Driver;
use std::time::Duration;

/// A checkout that has lasted this long is not counted on to come back.
const LONG: Duration = Duration::from_secs(2);

impl<D: Driver> ServerPool<D> {
    /// The priority of a checkout for a caller that cannot end before these scopes do, and has so many
    /// `others` besides. `None` if that is every connection that the pool could lend.
    pub(crate) fn priority_behind(&self, scopes: &[Origin], others: usize) -> Option<Priority> {
        let state = self.state.lock();
        let lent = state.slots.lent(Phase::Ready);
        let held = others + lent.filter(|(_, who, _)| scopes.contains(&who.origin)).count();
        (held < state.size_limit()).then(|| Priority::of_holder(held))
    }
}

impl<D: Driver> State<D> {
    /// From now on, callers that hold this many connections find one more.
    pub(super) fn keep_room_for(&mut self, held: usize) {
        let held = held.min(self.size_limit() / 2);
        if held > self.room {
            self.room = held;
            self.limit();
        }
    }

    /// A resize may have left less than was learnt.
    fn learnt_room(&self) -> usize {
        self.room.min(self.size_limit() / 2)
    }

    fn room(&self) -> usize {
        if self.is_room_lent { 0 } else { self.learnt_room() }
    }

    pub(super) fn review_room(&mut self) {
        let long = LONG.min(self.config.checkout_timeout / 2);
        let long_holders =
            self.slots.lent(Phase::Ready).filter(|(.., slot)| slot.since + long <= self.now);
        self.is_room_lent =
            self.room > 0 && long_holders.count() + self.learnt_room() >= self.size_limit();
    }

    fn reserve(&self) -> usize {
        self.config.reserve.max(self.room())
    }

    /// How much of the reserve is not in the hands that it is for.
    pub(super) fn unused_reserve(&self) -> usize {
        let held = self.in_reserve.iter().filter(|stamp| self.is_held(**stamp));
        self.reserve().saturating_sub(held.count()).max(self.room().saturating_sub(1))
    }

    /// How many connections a checkout must leave for others.
    fn kept_from(&self, priority: Priority) -> usize {
        match priority.held() {
            Some(held) => self.room().saturating_sub(held),
            None if priority.is_ordinary() => self.unused_reserve(),
            None => 0,
        }
    }

    fn is_held(&self, stamp: Stamp) -> bool {
        let slot = self.slots.get(stamp);
        slot.is_some_and(|slot| slot.phase == Phase::Ready && !matches!(slot.using, Use::Nothing))
    }

    /// Counts a grant or a checkout against the reserve, for as long as its stamp holds.
    pub(super) fn count_against_reserve(&mut self, link: &Link<D>) {
        if self.reserve() > 0 {
            let mut held = std::mem::take(&mut self.in_reserve);
            held.retain(|stamp| self.is_held(*stamp));
            held.push(link.stamp);
            self.in_reserve = held;
        }
    }

    /// How many more connections could be lent without waiting for a borrower, a reset or a close.
    fn available(&self) -> usize {
        let away = self.slots.count(Phase::Resetting) + self.slots.count(Phase::Closing);
        self.size_limit().saturating_sub(self.in_use() + away)
    }

    /// Whether the reserve lets a checkout have one of the idle connections.
    pub(super) fn may_lend(&self, priority: Priority) -> bool {
        self.reserve() == 0 || priority == Priority::URGENT || {
            let kept = self.kept_from(priority);
            (kept == 0 && !priority.is_ordinary()) || self.available() > kept
        }
    }

    /// Whether a grant may go from a waiter of one priority to one of another.
    pub(super) fn may_pass(&self, from: Priority, to: Priority) -> bool {
        self.reserve() == 0 || to >= from || (!to.is_ordinary() && self.kept_from(to) == 0)
    }

    /// The waiter that an idle connection goes to.
    pub(super) fn next_to_serve(&self) -> Option<u32> {
        let key = self.waiters.first()?;
        self.may_lend(self.waiters.get(key)?.priority).then_some(key)
    }

    /// How many of `waiting` callers the reserve lets the pool get connections ready for.
    pub(super) fn servable(&self, waiting: usize) -> usize {
        if self.reserve() == 0 {
            return waiting;
        }
        let ahead = self.waiters.ahead().take(self.config.max_size).count();
        waiting.min(ahead + self.available().saturating_sub(self.unused_reserve().max(ahead)))
    }

    /// How many connections ordinary work can have, with those that the others have.
    pub(super) fn ordinary_size(&self) -> usize {
        self.size_limit().saturating_sub(self.unused_reserve())
    }

    /// A branch of a higher priority has joined its scope's wait, or a second checkout has got its pass.
    pub(super) fn promote(&mut self, key: u32, priority: Priority) {
        let order = self.next_order();
        let waiter = self.waiters.dequeue(key);
        waiter.priority = priority;
        waiter.place.order = order;
        self.waiters.requeue(key);
        self.settle();
    }
}
