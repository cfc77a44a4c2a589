//! One look at a lent connection: its slot, its lease and its wire together.

use super::{Found, SILENT_FOR, Watch};
use crate::base::{Holder, HolderState, Time, shielded};
use crate::contract::{Activity, Driver, Remote, Traffic};
use crate::server::lease::Glance;
use crate::server::pool::{Label, Phase, Slot, Stamp, State, Use, Who};
use crate::server::{Lease, Purpose};
use std::sync::Arc;
use std::time::Duration;

const SLOWEST_BYTES_A_SECOND: u64 = 16 << 10;

/// A lent slot, copied out so that its lease and its driver can be asked with no lock held.
pub(in crate::server::pool) struct Lent<D: Driver> {
    pub(super) stamp: Stamp,
    pub(in crate::server::pool) who: Who,
    pub(super) since: Time,
    label: Option<Label>,
    lease: Option<Arc<Lease<D>>>,
    pub(super) remote: Option<Arc<dyn Remote>>,
    watch: Option<Watch>,
    pub(super) now: Time,
}

/// Differs after any turn or any word from the server.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Mark {
    turn: u64,
    traffic: u64,
}

pub(super) struct Sight<D: Driver> {
    pub(super) lent: Lent<D>,
    pub(super) lease: Arc<Lease<D>>,
    pub(super) glance: Glance,
    pub(super) activity: Activity,
    /// Up to date.
    pub(super) watch: Watch,
}

impl<D: Driver> State<D> {
    pub(in crate::server::pool) fn lent_connections(&self) -> Vec<Lent<D>> {
        let lent = self.slots.lent(Phase::Ready);
        lent.filter_map(|(stamp, _, slot)| Lent::of(stamp, slot, self.now)).collect()
    }
}

impl<D: Driver> Lent<D> {
    pub(super) fn of(stamp: Stamp, slot: &Slot<D>, now: Time) -> Option<Self> {
        let Use::Lent(who) = slot.using else { return None };
        Some(Self {
            stamp,
            who,
            since: slot.since,
            label: slot.label().cloned(),
            lease: slot.lease.clone(),
            remote: slot.remote.clone(),
            watch: slot.watch(),
            now,
        })
    }

    pub(super) fn activity(&self) -> Activity {
        self.remote.as_ref().and_then(|it| shielded(|| it.activity())).unwrap_or_default()
    }

    /// Its lease at this instant, and the mark that it has come to. `None` if it has no lease yet, or no more.
    fn sample(&self) -> Option<(Glance, Activity, Mark)> {
        let glance = self.lease.as_ref()?.glance(self.stamp)?;
        let activity = self.activity();
        // Where the bytes cannot be seen, each wake-up of the call stands for some.
        let mark = Mark { turn: glance.turn, traffic: activity.progress.unwrap_or(glance.wakes) };
        Some((glance, activity, mark))
    }

    pub(super) fn look(self) -> Option<Sight<D>> {
        let (glance, activity, mark) = self.sample()?;
        let fresh =
            Watch { mark, since: self.now, ask_at: self.now + SILENT_FOR, ..Watch::default() };
        let watch = self.watch.filter(|it| it.mark == mark).unwrap_or(fresh);
        let may_be_awaiting = match activity.traffic {
            Traffic::Awaiting => true,
            Traffic::Unknown => activity.backend.is_some() && watch.found != Found::Idle,
            Traffic::Quiet | Traffic::Busy => false,
        };
        let is_working = match glance.holder.map(|hold| hold.purpose) {
            None => false,
            Some(Purpose::Stream) => may_be_awaiting,
            Some(Purpose::Lock | Purpose::Loan) => glance.is_in_call || may_be_awaiting,
            Some(_) => true,
        };
        let watch = Watch { is_working, ..watch };
        Some(Sight { lease: self.lease.clone()?, lent: self, glance, activity, watch })
    }

    /// As of the latest round.
    pub(in crate::server::pool) fn has_lain_still(&self, time: Duration) -> bool {
        self.watch.is_some_and(|watch| !watch.is_working && watch.since + time <= self.now)
    }

    pub(in crate::server::pool) fn describe(&self) -> Holder {
        let holder = self.who.holder(self.since, self.label.as_ref(), self.now);
        let statement = self.remote.as_ref().and_then(|it| shielded(|| it.statement())?);
        let Some((glance, activity, mark)) = self.sample() else {
            return Holder { state: Some(HolderState::Idle), ..holder };
        };
        let found = self.watch.filter(|it| it.mark == mark).unwrap_or_default().found;
        let is_running = match activity.traffic {
            Traffic::Unknown => {
                glance.is_in_call || (glance.holder.is_some() && found != Found::Idle)
            }
            Traffic::Quiet => glance.holder.is_some_and(|it| it.purpose == Purpose::Stream),
            Traffic::Busy | Traffic::Awaiting => true,
        };
        let is_in_transaction =
            glance.transaction.is_some() || activity.in_transaction == Some(true);
        let state = match (is_running, is_in_transaction) {
            (true, _) if found == Found::Blocked => HolderState::WaitingForLock,
            (true, _) => HolderState::Running,
            (false, true) => HolderState::IdleInTransaction,
            (false, false) => HolderState::Idle,
        };
        Holder { state: Some(state), backend: activity.backend, statement, ..holder }
    }
}

impl<D: Driver> Sight<D> {
    pub(super) fn still_for(&self) -> Duration {
        self.lent.now.since(self.watch.since)
    }

    /// Whether the server is to be asked about it.
    pub(super) fn is_due(&self) -> bool {
        let may_be_waiting = match self.activity.traffic {
            Traffic::Awaiting => true,
            Traffic::Unknown => self.glance.holder.is_some(),
            Traffic::Quiet | Traffic::Busy => false,
        };
        may_be_waiting && self.activity.backend.is_some() && self.watch.ask_at <= self.lent.now
    }

    /// Whether an answer is owed that would have been seen by now.
    pub(super) fn is_owed_an_answer(&self) -> bool {
        match self.activity.traffic {
            Traffic::Awaiting => true,
            Traffic::Unknown => self.glance.is_in_call && !self.glance.is_woken,
            Traffic::Quiet | Traffic::Busy => false,
        }
    }

    /// Whether its request would have reached the server by now, over any network that works.
    pub(super) fn has_surely_arrived(&self) -> bool {
        self.activity.in_flight / SLOWEST_BYTES_A_SECOND <= self.still_for().as_secs()
    }

    /// Whether a closure has the turn, and waits for something other than the server.
    pub(super) fn is_surely_idle_closure(&self) -> bool {
        self.glance.is_in_closure
            && match self.activity.traffic {
                Traffic::Quiet => true,
                Traffic::Unknown if self.activity.backend.is_some() => {
                    self.watch.found == Found::Idle
                }
                // Nobody can tell, but whoever it has lent its scope to could not run meanwhile.
                Traffic::Unknown => self.glance.has_lent,
                Traffic::Busy | Traffic::Awaiting => false,
            }
    }

    /// Whether it is as it was when it was seen.
    pub(super) fn is_unchanged(&self) -> bool {
        self.lent.sample().is_some_and(|(.., mark)| mark == self.watch.mark)
    }
}
