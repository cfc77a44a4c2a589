//! One slot per connection. This is the only place where capacity is counted.

use super::Parts;
use super::time::{Span, Time};
use slab::Slab;

/// Names one loan of one slot. An event under an older stamp changes nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Stamp {
    pub(crate) key: u32,
    serial: u64,
}

// A tag of a whole word keeps the fields aligned, and so cheap to move.
#[repr(u64)]
pub(crate) enum State<P: Parts> {
    Connecting,
    Idle(P::Item),
    Checking,
    /// Set aside for a waiter that has been woken and has not yet claimed it.
    Granted {
        item: P::Item,
        waiter: u32,
    },
    /// `cut_at` is `NEVER` until the owner ends with the connection still in someone's hands.
    Lent {
        who: P::Who,
        cut_at: Time,
    },
    Resetting,
    Closing,
    /// Out of reach for good, and no longer counted.
    WrittenOff {
        who: P::Who,
    },
}

/// How many slots are in each state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Counts {
    pub(crate) connecting: usize,
    pub(crate) idle: usize,
    pub(crate) checking: usize,
    pub(crate) in_use: usize,
    pub(crate) resetting: usize,
    pub(crate) closing: usize,
    pub(crate) written_off: usize,
}

impl Counts {
    #[inline]
    fn of<P: Parts>(&mut self, state: &State<P>) -> &mut usize {
        match state {
            State::Connecting => &mut self.connecting,
            State::Idle(_) => &mut self.idle,
            State::Checking => &mut self.checking,
            State::Granted { .. } | State::Lent { .. } => &mut self.in_use,
            State::Resetting => &mut self.resetting,
            State::Closing => &mut self.closing,
            State::WrittenOff { .. } => &mut self.written_off,
        }
    }
}

pub(crate) struct Slot<P: Parts> {
    state: State<P>,
    serial: u64,
    /// When the slot was last granted, lent or left unused.
    pub(crate) since: Time,
    /// When the connection last showed that it was alive.
    pub(crate) verified: Time,
    pub(crate) retire_at: Time,
    /// While idle, it can be lent with no further look until then.
    pub(crate) fresh_until: Time,
    /// How long the server lets the connection lie idle.
    pub(crate) idle_limit: Span,
    /// A sibling failed, so this one is checked before it is lent again.
    pub(crate) suspect: bool,
    pub(crate) can_cut: bool,
    pub(crate) tether: Option<P::Tether>,
}

impl<P: Parts> Slot<P> {
    pub(crate) fn state(&self) -> &State<P> {
        &self.state
    }

    #[inline]
    fn set(&mut self, state: State<P>, counts: &mut Counts) -> Option<P::Item> {
        *counts.of(&state) += 1;
        let old = std::mem::replace(&mut self.state, state);
        *counts.of(&old) -= 1;
        match old {
            State::Idle(item) | State::Granted { item, .. } => Some(item),
            _ => None,
        }
    }

    /// When the connection must no longer be lent.
    #[inline]
    pub(crate) fn end_of_life(&self) -> Time {
        self.retire_at.min(self.verified + self.idle_limit)
    }
}

pub(crate) struct Slots<P: Parts> {
    slots: Slab<Slot<P>>,
    counts: Counts,
    next_serial: u64,
}

impl<P: Parts> Slots<P> {
    pub(crate) fn new() -> Self {
        Self { slots: Slab::new(), counts: Counts::default(), next_serial: 0 }
    }

    pub(crate) fn counts(&self) -> &Counts {
        &self.counts
    }

    /// What counts toward the maximum size.
    pub(crate) fn total(&self) -> usize {
        self.slots.len() - self.counts.written_off
    }

    pub(crate) fn open(&mut self, now: Time) -> Stamp {
        self.counts.connecting += 1;
        let key = self.slots.insert(Slot {
            state: State::Connecting,
            serial: 0,
            since: now,
            verified: now,
            retire_at: Time::NEVER,
            fresh_until: now,
            idle_limit: Span::ENDLESS,
            suspect: false,
            can_cut: false,
            tether: None,
        });
        self.restamp(key as u32)
    }

    #[inline]
    pub(crate) fn get(&self, key: u32) -> &Slot<P> {
        &self.slots[key as usize]
    }

    #[inline]
    pub(crate) fn at(&mut self, key: u32) -> &mut Slot<P> {
        &mut self.slots[key as usize]
    }

    #[inline]
    pub(crate) fn find(&mut self, stamp: Stamp) -> Option<&mut Slot<P>> {
        self.slots.get_mut(stamp.key as usize).filter(|slot| slot.serial == stamp.serial)
    }

    #[inline]
    pub(crate) fn restamp(&mut self, key: u32) -> Stamp {
        self.next_serial += 1;
        self.at(key).serial = self.next_serial;
        Stamp { key, serial: self.next_serial }
    }

    /// Changes a slot's state, and returns the connection if the old state held it.
    #[inline]
    pub(crate) fn set(&mut self, key: u32, state: State<P>) -> Option<P::Item> {
        self.slots[key as usize].set(state, &mut self.counts)
    }

    // These three build the state where it will lie. Passing it to `set` costs a slow copy.

    #[inline]
    pub(crate) fn shelve(&mut self, key: u32, item: P::Item) {
        self.slots[key as usize].set(State::Idle(item), &mut self.counts);
    }

    #[inline]
    pub(crate) fn grant(&mut self, key: u32, item: P::Item, waiter: u32, now: Time) {
        let slot = &mut self.slots[key as usize];
        slot.since = now;
        slot.set(State::Granted { item, waiter }, &mut self.counts);
    }

    /// Hands out a slot's connection under a new stamp.
    #[inline]
    pub(crate) fn lend(&mut self, key: u32, who: P::Who, now: Time) -> Option<(P::Item, Stamp)> {
        let slot = &mut self.slots[key as usize];
        let item = slot.set(State::Lent { who, cut_at: Time::NEVER }, &mut self.counts)?;
        self.next_serial += 1;
        (slot.since, slot.serial) = (now, self.next_serial);
        Some((item, Stamp { key, serial: self.next_serial }))
    }

    /// Frees a slot whose connection is elsewhere.
    pub(crate) fn remove(&mut self, key: u32) -> Option<P::Tether> {
        let slot = self.slots.remove(key as usize);
        *self.counts.of(&slot.state) -= 1;
        slot.tether
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (Stamp, &Slot<P>)> {
        self.slots.iter().map(|(key, slot)| (Stamp { key: key as u32, serial: slot.serial }, slot))
    }

    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Slot<P>> {
        self.slots.iter_mut().map(|(_, slot)| slot)
    }
}
