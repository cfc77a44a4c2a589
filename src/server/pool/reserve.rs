//! Urgent checkouts, and the part of a pool that is kept for them.
//!
//! Urgent waiters sort before the others in the one queue. Ordinary work may take a connection only
//! while more are available than the unused part of the reserve, where one that is being reset or
//! closed is not available.

use super::{Link, Phase, Stamp, State, Use};
use crate::contract::Driver;

impl<D: Driver> State<D> {
    /// How much of the reserve is not in urgent hands.
    pub(super) fn unused_reserve(&self) -> usize {
        let held = self.urgent.iter().filter(|stamp| self.is_held(**stamp));
        self.config.reserve.saturating_sub(held.count())
    }

    fn is_held(&self, stamp: Stamp) -> bool {
        let slot = self.slots.get(stamp);
        slot.is_some_and(|slot| slot.phase == Phase::Ready && !matches!(slot.using, Use::Nothing))
    }

    /// Counts a grant or a checkout against the reserve, for as long as its stamp holds.
    pub(super) fn note_urgent(&mut self, link: &Link<D>) {
        if self.config.reserve > 0 {
            let mut urgent = std::mem::take(&mut self.urgent);
            urgent.retain(|stamp| self.is_held(*stamp));
            urgent.push(link.stamp);
            self.urgent = urgent;
        }
    }

    /// How many more connections could be lent without waiting for a borrower, a reset or a close.
    fn available(&self) -> usize {
        let away = self.slots.count(Phase::Resetting) + self.slots.count(Phase::Closing);
        self.size_limit().saturating_sub(self.in_use() + away)
    }

    /// Whether the reserve lets a checkout have one of the idle connections.
    pub(super) fn may_lend(&self, is_urgent: bool) -> bool {
        is_urgent || self.config.reserve == 0 || self.available() > self.unused_reserve()
    }

    /// The waiter that an idle connection goes to.
    pub(super) fn next_to_serve(&self) -> Option<u32> {
        let key = self.waiters.first()?;
        self.may_lend(self.waiters.get(key)?.is_urgent).then_some(key)
    }

    /// How many of `waiting` callers the reserve lets the pool get connections ready for.
    pub(super) fn servable(&self, waiting: usize) -> usize {
        if self.config.reserve == 0 {
            return waiting;
        }
        let urgent = self.waiters.urgent().take(self.config.max_size).count();
        waiting.min(urgent + self.available().saturating_sub(self.unused_reserve().max(urgent)))
    }

    /// How many connections ordinary work can have, with those that urgent work has.
    pub(super) fn ordinary_size(&self) -> usize {
        self.size_limit().saturating_sub(self.unused_reserve())
    }

    /// An urgent branch has joined its scope's wait, and takes that along to the front.
    pub(super) fn promote(&mut self, key: u32) {
        let order = self.next_order();
        let waiter = self.waiters.dequeue(key);
        waiter.is_urgent = true;
        waiter.place.order = order;
        self.waiters.requeue(key);
        self.settle();
    }
}
