//! Choosing the server for a read.
//!
//! A scope that has a connection of any of the servers never queues for a replica's. So whoever
//! holds one and waits, waits for the primary, and the primary's holders wait for nothing.

use super::tracker::Tracker;
use super::{Need, Replicas, is_beyond_standby};
use crate::lease::{Lease, Standing};
use crate::pool::Shared;
use crate::report::Site;
use crate::scope::checkout::{self, Asking};
use crate::scope::{Taker, ambient, held, layers};
use crate::time::{TICK, Time};
use crate::{Conn, Driver, Error, ErrorKind, ReplicaState};
use futures::FutureExt;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::Poll;
use std::time::Duration;

/// How long a read waits for the first news of the replicas, before the primary serves it.
const FIRST_NEWS: Duration = Duration::from_secs(1);

/// One statement's or transaction's search for a server.
pub(crate) struct Read<D: Driver> {
    pub(crate) primary: Arc<Shared<D>>,
    pub(crate) need: Need,
    /// The sample that covers the writes which others may have made for its caller.
    others: u64,
    /// No replica could give it the right result.
    pub(crate) needs_primary: bool,
    /// The replicas on which it has failed.
    avoided: Vec<usize>,
    pub(crate) failures: u32,
}

#[derive(Clone, Copy, PartialEq)]
enum Choice {
    Primary,
    Replica(usize),
    Wait,
    /// The scope has state on two servers.
    Torn,
}

impl<D: Driver> Read<D> {
    /// `pool` may be the primary or a replica.
    pub(crate) fn new(pool: &Arc<Shared<D>>) -> Self {
        let primary = pool.primary().unwrap_or_else(|| pool.clone());
        let (mut need, others) =
            primary.replicas().map(|it| it.callers.need(&primary)).unwrap_or_default();
        need.position = layers::read(pool, |declared| declared.position).flatten();
        Self { primary, need, others, needs_primary: false, avoided: Vec::new(), failures: 0 }
    }

    /// Through a handle, which may have left the scope that it belongs to.
    pub(crate) fn on(lease: &Lease<D>) -> Self {
        let mut read = Self::new(&lease.pool);
        read.need.sample = read.need.sample.max(lease.owner().map_or(0, |it| it.need().sample));
        read
    }

    /// What a replica must have, to be chosen. A mere maybe is no reason to wait out an outage.
    fn wish(&self, tracker: &Tracker) -> Need {
        let others = if tracker.is_primary_down() { 0 } else { self.others };
        Need { sample: self.need.sample.max(others), ..self.need }
    }

    pub(crate) fn avoid_every_replica(&mut self) {
        self.avoided.extend(0..self.primary.replicas().map_or(0, |it| it.all.len()));
    }

    /// Takes note of a failure on a server, and says whether another try may mend it.
    pub(crate) fn moves_on(&mut self, server: &Shared<D>, error: &Error) -> bool {
        use ErrorKind::{Conflict, Disconnected, SessionLost};
        // Each server gets a second try, since its first connection may only have been stale.
        let most = self.primary.replicas().map_or(0, |it| 2 * (it.all.len() + 1));
        let is_passing = matches!(error.kind(), Conflict | Disconnected | SessionLost);
        let moves_on = is_passing && !error.will_recur() && (self.failures as usize) < most;
        if moves_on {
            self.failures += 1;
            self.avoided.extend(server.replica_index());
            self.needs_primary |= is_beyond_standby(error.sqlstate());
        }
        moves_on
    }

    /// Whether it may run on a connection that the caller has already.
    pub(crate) fn may_use(&self, lease: &Lease<D>) -> bool {
        let both = lease.pool.replica_index().zip(self.primary.replicas());
        let (Some((index, replicas)), standing) = (both, lease.standing()) else { return true };
        let (now, tracker) = (self.primary.clock.now(), replicas.tracker.lock());
        let is_serving = tracker.state(index, now).0 == ReplicaState::Serving;
        let has_all = tracker.covers(index, self.wish(&tracker));
        standing.has_state || (is_serving && !standing.is_lost && has_all)
    }

    /// A handle to the connection that it is to run on. While it waits, it keeps choosing.
    pub(crate) async fn conn(
        &mut self,
        site: Site,
        taker: Taker,
        is_for_library: bool,
    ) -> Result<Conn<D>, Error> {
        let primary = self.primary.clone();
        let ask = |server| checkout::conn(server, site, taker).routed().for_library(is_for_library);
        let is_free = taker != Taker::ReadsState && ambient::frame(primary.family).is_none();
        let Some(replicas) = primary.replicas().filter(|_| is_free) else {
            return ask(&primary).await;
        };
        let (began, mut choice) = (primary.clock.now(), None);
        let (mut asking, mut alarm) = (None::<Asking<'_, D>>, pin!(None));
        poll_fn(|cx| {
            loop {
                match (asking.as_mut().map(|it| it.poll_unpin(cx)), choice) {
                    // Its replica rests after that, so the next choice is another.
                    (Some(Poll::Ready(Err(error))), Some(Choice::Replica(index)))
                        if error.kind() == ErrorKind::Rejected =>
                    {
                        replicas.tracker.lock().rest(index, primary.clock.now());
                        (asking, choice) = (None, None);
                    }
                    (Some(Poll::Ready(answer)), _) => return Poll::Ready(answer),
                    _ => {}
                }
                let now = primary.clock.now();
                let is_late = now >= began + primary.config.checkout_timeout;
                let next = match self.choose(replicas, choice, began, now) {
                    Choice::Torn => return Poll::Ready(Err(torn(site))),
                    // A queue that it is in has a deadline and a diagnosis of its own.
                    _ if is_late && asking.is_some() => return Poll::Pending,
                    Choice::Wait if is_late && primary.config.replica_fallback => Choice::Primary,
                    Choice::Wait if is_late => {
                        return Poll::Ready(Err(replicas.none_left(&primary)));
                    }
                    next => next,
                };
                if choice.replace(next) != Some(next) {
                    asking = match next {
                        Choice::Primary => Some(ask(&primary)),
                        Choice::Replica(index) => Some(ask(&replicas.all[index].pool)),
                        Choice::Wait | Choice::Torn => None,
                    };
                    continue;
                }
                // Nothing tells it when a sibling gets a connection, or a replica catches up.
                if alarm.is_none() {
                    alarm.set(Some(primary.executor.timeout(TICK, replicas.on_change.notified())));
                }
                if alarm.as_mut().as_pin_mut().is_some_and(|it| it.poll(cx).is_pending()) {
                    return Poll::Pending;
                }
                alarm.set(None);
            }
        })
        .await
    }

    fn choose(
        &self,
        replicas: &Replicas<D>,
        current: Option<Choice>,
        began: Time,
        now: Time,
    ) -> Choice {
        let primary = &self.primary;
        replicas.keep_watching(primary);
        if self.needs_primary {
            return Choice::Primary;
        }
        let held = held::servers(primary);
        let choice_of = |index: Option<usize>| index.map_or(Choice::Primary, Choice::Replica);
        // What a scope has set is on that one connection.
        let mut with_state = held.iter().filter(|(_, it)| it.has_state);
        if let Some((index, _)) = with_state.next() {
            return with_state.next().map_or(choice_of(*index), |_| Choice::Torn);
        }
        let standing = |index| held.iter().find(|(it, _)| *it == Some(index)).map(|(_, it)| *it);
        let is_live = |standing: &Standing| !standing.is_lost;

        let tracker = replicas.tracker.lock();
        let (all, wish) = (0..replicas.all.len(), self.wish(&tracker));
        let any_is = |state| all.clone().any(|index| tracker.state(index, now).0 == state);
        let (has_serving, has_unknown) =
            (any_is(ReplicaState::Serving), any_is(ReplicaState::Unknown));
        let mut able = Vec::from_iter(all.clone().filter(|&index| {
            tracker.state(index, now).0 == ReplicaState::Serving
                && tracker.covers(index, wish)
                && standing(index).as_ref().is_none_or(is_live)
        }));
        let may_fall_back = primary.config.replica_fallback;
        let is_primary_down = tracker.is_primary_down();
        let has_primary = may_fall_back && !is_primary_down;
        drop(tracker);
        if has_primary || able.iter().any(|index| !self.avoided.contains(index)) {
            able.retain(|index| !self.avoided.contains(index));
        }

        if let Some(&index) = able.iter().find(|&&index| standing(index).is_some()) {
            return Choice::Replica(index);
        }
        let may_queue = !held.iter().any(|(_, standing)| is_live(standing));
        let is_news_due = has_unknown && wish.sample == 0 && now < began + FIRST_NEWS;
        match least_busy(replicas, &able, current, may_queue) {
            Some(index) => Choice::Replica(index),
            None if primary.is_stopped() => Choice::Primary,
            // That lease would wait for the primary out of sight, though a replica may come first.
            None if is_primary_down && held.iter().any(|(at, it)| at.is_none() && it.is_lost) => {
                Choice::Wait
            }
            None if has_serving => Choice::Primary,
            None if is_news_due || !may_fall_back => Choice::Wait,
            None => Choice::Primary,
        }
    }
}

fn torn(site: Site) -> Error {
    Error::misuse(format!(
        "{site} reads in a scope that has left state on both the primary and a replica, and no server has it all. \
         Declare settings with with_session(), or call release() first"
    ))
}

/// A caller leaves its queue only for a connection that is free. Replicas that are as busy take turns.
fn least_busy<D: Driver>(
    replicas: &Replicas<D>,
    able: &[usize],
    current: Option<Choice>,
    may_queue: bool,
) -> Option<usize> {
    // Only a read's first choice counts, or reads that choose twice would all get one of two.
    let turn = replicas.rotation.fetch_add(current.is_none().into(), Ordering::Relaxed);
    let first = turn.checked_rem(able.len())?;
    let loads = able[first..].iter().chain(&able[..first]).filter_map(|&index| {
        let (busy, capacity) = replicas.all[index].pool.load();
        let is_new = current != Some(Choice::Replica(index));
        let must_queue = busy + usize::from(is_new) > capacity;
        (may_queue || !must_queue).then_some((index, (must_queue, is_new, busy)))
    });
    loads.min_by_key(|(_, load)| *load).map(|(index, _)| index)
}
