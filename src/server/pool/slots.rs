//! One slot for each connection. This is the only place where capacity is counted.

use super::watchdog::Watch;
use super::{Label, Who};
use crate::base::{Site, Time};
use crate::contract::{Driver, Remote};
use crate::server::Lease;
use slab::Slab;
use std::sync::Arc;

/// Names one checkout or job of one slot. An event under an older stamp changes nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Stamp {
    pub(super) key: u32,
    pub(super) serial: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Connecting,
    /// Idle, granted or lent. A checkout moves among these without touching a count.
    Ready,
    Checking,
    Resetting,
    Closing,
    /// Out of reach for good, and no longer counted.
    WrittenOff,
}

/// What a slot that is `Ready` or `WrittenOff` is used for.
#[derive(Clone, Copy)]
pub(super) enum Use {
    Nothing,
    /// Set aside for the waiter with this key, which has been woken and has not yet claimed it.
    Granted(u32),
    Lent(Who),
}

#[repr(align(128))]
pub(super) struct Slot<D: Driver> {
    pub(super) phase: Phase,
    serial: u64,
    /// When it was last granted or lent, or its job began.
    pub(super) since: Time,
    pub(super) using: Use,
    /// `NEVER` until the owner ends with the connection still in someone's hands.
    pub(super) cut_at: Time,
    /// The reaper's ways to the connection while it is lent.
    pub(super) lease: Option<Arc<Lease<D>>>,
    pub(super) remote: Option<Arc<dyn Remote>>,
    /// While there is a `cut_at`: where the guard was taken, if the cut is the first news of it.
    pub(super) unreported: Option<Site>,
    /// With the serial of its checkout, so that the next need not clear it.
    label: Option<(u64, Label)>,
    /// Likewise.
    watch: (u64, Watch),
    /// Likewise when it was asked for, if that was long before it was lent.
    asked: Option<(u64, Time)>,
}

impl<D: Driver> Slot<D> {
    pub(super) fn label(&self) -> Option<&Label> {
        self.label.as_ref().filter(|(serial, _)| *serial == self.serial).map(|(_, label)| label)
    }

    pub(super) fn set_label(&mut self, label: Label) {
        self.label = Some((self.serial, label));
    }

    pub(super) fn set_asked(&mut self, asked: Time) {
        self.asked = Some((self.serial, asked));
    }

    pub(super) fn take_asked(&mut self) -> Option<Time> {
        self.asked.take().filter(|(serial, _)| *serial == self.serial).map(|(_, asked)| asked)
    }

    pub(super) fn watch(&self) -> Option<Watch> {
        (self.watch.0 == self.serial).then_some(self.watch.1)
    }

    pub(super) fn set_watch(&mut self, watch: Watch) {
        self.watch = (self.serial, watch);
    }
}

#[repr(C)]
pub(super) struct Slots<D: Driver> {
    /// Goes up with each stamp and each waiter, so it also says which of two events came first.
    serial: u64,
    slots: Slab<Slot<D>>,
    counts: [usize; 6],
}

impl<D: Driver> Slots<D> {
    pub(super) fn new() -> Self {
        Self { slots: Slab::new(), counts: [0; 6], serial: 0 }
    }

    #[inline]
    pub(super) fn count(&self, phase: Phase) -> usize {
        self.counts[phase as usize]
    }

    /// What counts toward the maximum size.
    pub(super) fn total(&self) -> usize {
        self.slots.len() - self.count(Phase::WrittenOff)
    }

    pub(super) fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    pub(super) fn open(&mut self, now: Time) -> Stamp {
        let serial = self.next_serial();
        self.counts[Phase::Connecting as usize] += 1;
        let key = self.slots.insert(Slot {
            phase: Phase::Connecting,
            serial,
            since: now,
            using: Use::Nothing,
            cut_at: Time::NEVER,
            lease: None,
            remote: None,
            unreported: None,
            label: None,
            watch: Default::default(),
            asked: None,
        });
        Stamp { key: key as u32, serial }
    }

    #[inline]
    pub(super) fn find(&mut self, stamp: Stamp) -> Option<&mut Slot<D>> {
        self.slots.get_mut(stamp.key as usize).filter(|slot| slot.serial == stamp.serial)
    }

    pub(super) fn get(&self, stamp: Stamp) -> Option<&Slot<D>> {
        self.slots.get(stamp.key as usize).filter(|slot| slot.serial == stamp.serial)
    }

    pub(super) fn at(&mut self, key: u32) -> &mut Slot<D> {
        &mut self.slots[key as usize]
    }

    #[inline]
    pub(super) fn restamp(&mut self, stamp: &mut Stamp) -> &mut Slot<D> {
        stamp.serial = self.next_serial();
        let slot = self.at(stamp.key);
        slot.serial = stamp.serial;
        slot
    }

    /// Returns the phase before.
    pub(super) fn set_phase(&mut self, key: u32, phase: Phase) -> Phase {
        let old = std::mem::replace(&mut self.at(key).phase, phase);
        self.counts[old as usize] -= 1;
        self.counts[phase as usize] += 1;
        old
    }

    pub(super) fn remove(&mut self, key: u32) -> Slot<D> {
        let slot = self.slots.remove(key as usize);
        self.counts[slot.phase as usize] -= 1;
        slot
    }

    fn iter(&self) -> impl Iterator<Item = (Stamp, &Slot<D>)> {
        self.slots.iter().map(|(key, slot)| (Stamp { key: key as u32, serial: slot.serial }, slot))
    }

    /// When each job of a phase began.
    pub(super) fn since(&self, phase: Phase) -> impl Iterator<Item = Time> {
        self.iter().filter(move |(_, slot)| slot.phase == phase).map(|(_, slot)| slot.since)
    }

    /// The lent slots that are `Ready` or `WrittenOff`, and who has each.
    pub(super) fn lent(&self, phase: Phase) -> impl Iterator<Item = (Stamp, Who, &Slot<D>)> {
        self.iter().filter_map(move |(stamp, slot)| match slot.using {
            Use::Lent(who) if slot.phase == phase => Some((stamp, who, slot)),
            _ => None,
        })
    }

    /// The granted slots, with each one's waiter and the time of its grant.
    pub(super) fn granted(&self) -> impl Iterator<Item = (Stamp, u32, Time)> {
        self.iter().filter_map(|(stamp, slot)| match slot.using {
            Use::Granted(waiter) => Some((stamp, waiter, slot.since)),
            _ => None,
        })
    }
}
