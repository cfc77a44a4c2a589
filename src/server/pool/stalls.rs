//! Serving a task that has stopped polling some of its checkouts.
//!
//! While the body of a loop over `buffer_unordered` runs, nobody polls the stream. Its waiters
//! claim no grant and its statements give nothing back, though the body needs a connection too.
//! So a task with several waiters has a *lookout*: the newest of them, which is the one that is
//! sure to be polled. It notes its siblings that have been woken, and yields twice. Those that
//! have still not moved are asleep, and it passes their grants on or takes their statements over.
//!
//! The sleeper keeps its place in the queue. Only a plain statement that has a checkout to itself is
//! taken over, and its task then gives the connection back. A sleeper in *another* task is found by the
//! keeper the first time, within about 0.6 s. From then on, lookouts watch that task too.

use super::{Link, Member, Party, Phase, ServerPool, Slot, Stamp, State, Use, Wait};
use crate::base::{TICK, Time};
use crate::contract::Driver;
use crate::rt;
use crate::server::Lease;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::Context;
use std::time::Duration;

/// A lookout that has been alerted this often in vain is left alone, which bounds its polls.
const LOOKS: u8 = 8;
/// How long a task that was caught asleep stays under suspicion, once it is in nobody's way.
const SUSPECT_FOR: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Default, PartialEq)]
enum Look {
    #[default]
    Rest,
    /// Only the last of a burst of arrivals is still the lookout after a yield.
    Arrive,
    Note,
    Yield,
    Act,
}

/// One for each task that has had several waiters at once.
pub(super) type Lookouts = BTreeMap<Party, Lookout>;

#[derive(Default)]
pub(super) struct Lookout {
    /// The waiter's key. The slab may have reused it.
    key: u32,
    next: Look,
    looks_left: u8,
    noted_grants: Vec<Stamp>,
    /// When the task last asked, or was last found in someone's way.
    seen_at: Time,
}

impl<D: Driver> State<D> {
    /// Makes a new waiter its task's lookout, if the task needs one.
    pub(super) fn appoint_lookout(&mut self, key: u32, follows_sibling: bool) {
        let runner = self.waiters.at(key).who.runner();
        if follows_sibling || self.sleeper.is_some() || self.lookouts.contains_key(&runner) {
            let next = Look::Arrive;
            let seen_at = self.now;
            let lookout = Lookout { key, next, looks_left: LOOKS, noted_grants: vec![], seen_at };
            self.lookouts.insert(runner, lookout);
        }
    }

    pub(super) fn is_lookout(&mut self, Member { key, number }: Member) -> bool {
        number == 0 && !self.lookouts.is_empty() && {
            let runner = self.waiters.at(key).who.runner();
            self.lookout(runner).is_some_and(|it| it.key == key && it.next != Look::Rest)
        }
    }

    /// Something of this task's has been woken, and may be asleep.
    pub(super) fn alert(&mut self, runner: Party) {
        let newest = self.waiters.last().map(|(_, waiter)| waiter.who.runner());
        let stranger = newest.filter(|newest| self.sleeper == Some(runner) && *newest != runner);
        for runner in [runner].into_iter().chain(stranger) {
            if let Some(lookout) = self.lookout(runner).filter(|it| it.looks_left > 0)
                && !matches!(lookout.next, Look::Arrive | Look::Note)
            {
                lookout.next = Look::Note;
                lookout.looks_left -= 1;
                let key = lookout.key;
                self.waiters.at(key).wake(&mut self.actions);
            }
        }
    }

    /// The keeper has caught a task asleep. Whoever that waits for may be in another task, so every
    /// newest waiter looks out for it for a while.
    pub(super) fn overslept(&mut self, runner: Party) {
        self.sleeper = Some(runner);
        self.tell_of_sleeper(runner);
        self.lookouts.entry(runner).or_default().seen_at = self.now;
        if let Some((key, _)) = self.waiters.last() {
            self.appoint_lookout(key, true);
            self.waiters.at(key).wake(&mut self.actions);
        }
    }

    pub(super) fn retire_lookouts(&mut self) {
        self.lookouts.retain(|&runner, lookout| {
            self.now
                <= lookout.seen_at + if self.sleeper == Some(runner) { SUSPECT_FOR } else { TICK }
                || self.waiters.get(lookout.key).is_some_and(|it| it.who.runner() == runner)
        });
        self.sleeper.take_if(|sleeper| !self.lookouts.contains_key(sleeper));
    }

    /// Takes a grant from a waiter that is asleep. It keeps its place for when it wakes.
    pub(super) fn take_grant(&mut self, key: u32) -> Option<Box<Link<D>>> {
        let waiter = self.waiters.at(key);
        waiter.has_slept = true;
        // The keeper may have yet to wake one whose grant was delayed, and would not find it after this.
        waiter.wake(&mut self.actions);
        let Wait::Granted(link) = std::mem::replace(&mut waiter.state, Wait::Dormant) else {
            return None;
        };
        Some(link)
    }

    fn lookout(&mut self, runner: Party) -> Option<&mut Lookout> {
        let lookout = self.lookouts.get_mut(&runner)?;
        let waiter = self.waiters.get(lookout.key)?;
        (waiter.who.runner() == runner && matches!(waiter.state, Wait::Queued)).then_some(lookout)
    }

    /// Moves a lookout on by one poll. Returns the step it took, and the leases that it concerns.
    fn look(&mut self, key: u32) -> Option<(Look, Vec<Arc<Lease<D>>>)> {
        let me = self.waiters.at(key).who.runner();
        let lookout = self.lookout(me).filter(|lookout| lookout.key == key)?;
        let step = lookout.next;
        let noted = std::mem::take(&mut lookout.noted_grants);
        let may_sleep = |runner| runner == me || self.sleeper == Some(runner);
        let mut grants = noted;
        let mut leases = Vec::new();
        if matches!(step, Look::Note | Look::Act) {
            let is_suspect =
                |key| self.waiters.get(key).is_some_and(|it| may_sleep(it.who.runner()));
            let unclaimed = self.slots.granted().filter(|(stamp, waiter, since)| {
                // A delayed grant lies unclaimed though its waiter is awake.
                *since <= self.now
                    && is_suspect(*waiter)
                    && (step == Look::Note || grants.binary_search(stamp).is_ok())
            });
            grants = unclaimed.map(|(stamp, ..)| stamp).collect();
            // A connection that is on its way back will do, and costs no statement its checkout.
            if grants.is_empty() && (self.in_use() >= self.ordinary_size() || self.waits_for_room())
            {
                let lent = self.slots.lent(Phase::Ready);
                let lent = lent.filter(|(_, who, _)| !who.is_scoped() && may_sleep(who.runner()));
                leases.extend(lent.filter_map(|(.., slot)| slot.lease.clone()));
            }
        }
        let is_in_the_way = !grants.is_empty() || !leases.is_empty();
        if let Some(sleeper) = self.sleeper.filter(|_| is_in_the_way) {
            self.lookouts.entry(sleeper).or_default().seen_at = self.now;
        }
        let asleep = if step == Look::Act { std::mem::take(&mut grants) } else { Vec::new() };
        let lookout = self.lookout(me)?;
        (lookout.next, lookout.looks_left) = match step {
            Look::Arrive => (Look::Note, lookout.looks_left),
            Look::Note if is_in_the_way => (Look::Yield, lookout.looks_left),
            Look::Yield => (Look::Act, lookout.looks_left),
            Look::Act if !asleep.is_empty() => (Look::Note, LOOKS),
            // A statement that began during this look has yet to be noted.
            Look::Act if !leases.is_empty() && lookout.looks_left > LOOKS / 2 => {
                (Look::Note, LOOKS / 2)
            }
            Look::Rest | Look::Note | Look::Act => (Look::Rest, lookout.looks_left),
        };
        lookout.noted_grants = grants;
        let goes_on = lookout.next != Look::Rest;
        for stamp in asleep {
            self.pass_on(stamp, key);
        }
        (goes_on || !leases.is_empty()).then_some((step, leases))
    }

    /// Gives an unclaimed grant to the next waiter that may be awake, until the lookout has one.
    fn pass_on(&mut self, stamp: Stamp, lookout: u32) {
        let Wait::Queued = self.waiters.at(lookout).state else { return };
        let Use::Granted(sleeper) = self.slots.at(stamp.key).using else { return };
        let runner = self.waiters.at(sleeper).who.runner();
        let next = self.waiters.iter().find(|(key, waiter)| {
            *key == lookout || !(waiter.has_slept && waiter.who.runner() == runner)
        });
        // The reserve does not pass to ordinary work.
        let from = self.waiters.get(sleeper).map(|it| it.priority);
        let next = next.filter(|(_, it)| from.is_none_or(|from| self.may_pass(from, it.priority)));
        match (next.map(|(key, _)| key), self.take_grant(sleeper)) {
            (Some(next), Some(link)) if link.life.examined > self.changed_at => {
                self.grant(link, next)
            }
            (_, Some(link)) => self.take_back(link),
            (_, None) => {}
        }
    }
}

impl<D: Driver> ServerPool<D> {
    /// Called on each poll of a lookout that has something to do.
    pub(super) fn look_out(self: &Arc<Self>, key: u32, cx: &mut Context<'_>) {
        if let Some((step, leases)) = self.update(|state| state.look(key)) {
            for lease in &leases {
                lease.probe(step == Look::Act);
            }
            rt::wake_later(cx);
        }
    }

    /// A statement that has a checkout to itself has been woken, while a lookout watches it.
    pub(crate) fn statement_woken(self: &Arc<Self>, stamp: Stamp) {
        self.update(|state| {
            if let Some(&mut Slot { using: Use::Lent(who), .. }) = state.slots.find(stamp) {
                state.alert(who.runner());
            }
        });
    }
}
