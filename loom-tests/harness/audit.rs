//! What must hold after every event, checked against records that the machine does not keep.

use super::parts::{ModelParts, Name};
use crate::machine::lending::Machine;
use crate::machine::line::Wait;
use crate::machine::slots::{Counts, Stamp, State};
use crate::machine::{Effect, Effects, Job};
use std::collections::{BTreeMap, BTreeSet};

/// Connections appear here by their ids.
#[derive(Default)]
pub(super) struct Records {
    pub(super) opened: usize,
    pub(super) open: BTreeSet<usize>,
    /// Open only in that a leaked guard has not let go.
    pub(super) cut: BTreeSet<usize>,
    pub(super) owners: BTreeMap<usize, (Name, Stamp)>,
    /// Who asked, in the order in which the machine learnt of them.
    pub(super) arrivals: Vec<Name>,
    pub(super) served: Vec<Name>,
    /// The latest connect failed, so the pool may hold back.
    pub(super) is_backing_off: bool,
}

impl Records {
    pub(super) fn audit(
        &mut self,
        machine: &mut Machine<ModelParts>,
        effects: &Effects<ModelParts>,
    ) {
        for effect in effects {
            match effect {
                Effect::Start(_, Job::Connect) => assert!(
                    machine.slots.total() <= machine.limits.max_size,
                    "a connect began beyond max_size"
                ),
                Effect::Start(_, Job::Cut(tether)) => self.cut.extend([tether.connection]),
                _ => {}
            }
        }
        self.note_arrivals(machine);
        self.no_waiter_is_neglected(machine);
        self.no_connection_has_two_owners(machine);
        self.capacity_is_conserved(machine);
    }

    /// With everyone gone, each open connection is idle and each slot has one.
    pub(super) fn audit_rest(&self, machine: &Machine<ModelParts>) {
        assert_eq!(machine.line.everyone().count(), 0, "a waiter was left behind");
        assert!(self.owners.is_empty(), "a loan was never given back");
        let idle = self.open.len();
        assert_eq!(*machine.slots.counts(), Counts { idle, ..Counts::default() });
        assert!(idle <= machine.limits.max_size, "more than max_size stayed open");
    }

    fn note_arrivals(&mut self, machine: &Machine<ModelParts>) {
        let borrowers = machine.slots.iter().filter_map(|(_, slot)| match slot.state() {
            State::Lent { who, .. } => Some(*who),
            _ => None,
        });
        for who in borrowers.chain(machine.line.everyone()) {
            if !self.arrivals.contains(&who) {
                self.arrivals.push(who);
            }
        }
    }

    fn no_waiter_is_neglected(&self, machine: &Machine<ModelParts>) {
        let (waiting, counts) = (machine.line.iter().count(), machine.slots.counts());
        assert_eq!(waiting, machine.line.len(), "the line has lost count");
        assert!(waiting == 0 || counts.idle == 0, "a waiter sleeps while a connection is idle");
        let has_room = machine.slots.total() < machine.limits.max_size && !self.is_backing_off;
        assert!(
            !has_room || waiting <= counts.connecting + counts.checking,
            "a waiter sleeps while there is room to connect"
        );
    }

    fn no_connection_has_two_owners(&self, machine: &mut Machine<ModelParts>) {
        for (_, &(owner, stamp)) in self.owners.iter().filter(|(id, _)| !self.cut.contains(id)) {
            let borrower = machine.borrower(stamp).map(|(who, _)| who);
            assert_eq!(borrower, Some(owner), "a slot was taken from under its owner");
        }
        let grants = machine.slots.iter().filter_map(|(stamp, slot)| match slot.state() {
            State::Granted { waiter, .. } => Some((stamp.key, *waiter)),
            _ => None,
        });
        for (slot, waiter) in grants.collect::<Vec<_>>() {
            let is_mutual = matches!(machine.line.at(waiter).state, Wait::Granted(s) if s == slot);
            assert!(is_mutual, "a slot is set aside for a waiter that does not know");
        }
    }

    fn capacity_is_conserved(&self, machine: &Machine<ModelParts>) {
        let mut counts = Counts::default();
        for (_, slot) in machine.slots.iter() {
            *match slot.state() {
                State::Connecting => &mut counts.connecting,
                State::Idle(_) => &mut counts.idle,
                State::Checking => &mut counts.checking,
                State::Granted { .. } | State::Lent { .. } => &mut counts.in_use,
                State::Resetting => &mut counts.resetting,
                State::Closing => &mut counts.closing,
                State::WrittenOff { .. } => &mut counts.written_off,
            } += 1;
        }
        assert_eq!(*machine.slots.counts(), counts, "the counts have drifted from the slots");
        assert!(
            self.open.difference(&self.cut).count() <= machine.slots.iter().count(),
            "a connection is open without a slot"
        );
    }
}
