//! Choosing the server for a read.
//!
//! A scope that has a connection of any of the servers never queues for a replica's. So whoever
//! holds one and waits, waits for the primary, and the primary's holders wait for nothing. A waiting
//! read chooses again when there is news for it (`news.rs`), such as a sibling's getting a connection.

use super::news::Interest;
use super::tracker::Tracker;
use super::{Need, Replicas, Route, Servers};
use crate::base::{Error, ErrorKind, ReplicaState, Site, Time};
use crate::contract::{BoxFuture, Driver, is_beyond_standby};
use crate::rt;
use crate::scope::{Asker, Asking, Taker, Ticket, ambient, held, layers};
use crate::server::{Condition, Duty, Lease, ServerPool};
use futures::FutureExt;
use std::future::{pending, poll_fn};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::Poll;
use std::time::Duration;

/// How long a read waits for the first news of the replicas, before the primary serves it.
const FIRST_NEWS: Duration = Duration::from_secs(1);

/// One statement's or transaction's search for a server.
pub(crate) struct Read<D: Driver> {
    pub(crate) servers: Servers<D>,
    pub(super) need: Need,
    /// The sample that covers the writes which others may have made for its caller.
    others: u64,
    /// No replica could give it the right result.
    needs_primary: bool,
    /// The replicas on which it has failed.
    avoided: Vec<usize>,
    failures: u32,
}

#[derive(Clone, Copy, PartialEq)]
enum Choice {
    Primary,
    Replica(usize),
    Wait,
    /// The scope has state on two servers.
    Torn,
}

/// Whether the caller is inside `on_replica`, or `pool` is a replica's.
pub(crate) fn is_read<D: Driver>(pool: &ServerPool<D>) -> bool {
    pool.duty == Duty::Reads || layers::read(pool, |it| it.is_read) == Some(true)
}

impl<D: Driver> Read<D> {
    /// `route` is that of the caller's handle, which may have left the scope that it belongs to.
    pub(crate) fn new(servers: Servers<D>, route: Option<&Route<D>>) -> Self {
        let Servers { primary, replicas } = &servers;
        let (mut need, others) =
            replicas.as_ref().map(|it| it.callers.need(primary)).unwrap_or_default();
        if let Some(owner) = route.and_then(Route::owner) {
            need.sample = need.sample.max(owner.needed_sample());
        }
        need.position = layers::read(primary, |declared| declared.position).flatten();
        Self { servers, need, others, needs_primary: false, avoided: Vec::new(), failures: 0 }
    }

    pub(crate) fn keep_to_primary(&mut self) {
        self.needs_primary = true;
    }

    /// Makes it an attempt of a transaction. A standby may cancel a long one again and again, so from
    /// the third on, every other attempt goes to the primary if that is up.
    pub(crate) fn set_attempt(&mut self, number: u32) {
        if number >= 3 && !number.is_multiple_of(2) {
            self.avoided.extend(0..self.replica_count());
        }
    }

    fn replica_count(&self) -> usize {
        self.servers.replicas.as_ref().map_or(0, |it| it.all.len())
    }

    /// The replicas, and which of them a pool is.
    fn find(&self, pool: &ServerPool<D>) -> Option<(&Replicas<D>, usize)> {
        let replicas = self.servers.replicas.as_deref()?;
        Some((replicas, replicas.index_of(pool)?))
    }

    /// Whether a pool's server refuses writes by itself.
    pub(crate) fn is_standby(&self, pool: &ServerPool<D>) -> bool {
        self.find(pool).is_some_and(|(replicas, index)| replicas.tracker.lock().is_standby(index))
    }

    /// What a replica must have, to be chosen. A mere maybe is no reason to wait out an outage.
    fn wish(&self, tracker: &Tracker) -> Need {
        let others = if tracker.is_primary_down() { 0 } else { self.others };
        Need { sample: self.need.sample.max(others), ..self.need }
    }

    /// Takes note of a failure on a server, and says whether another try may mend it.
    pub(crate) fn moves_on(&mut self, server: &ServerPool<D>, site: Site, error: &Error) -> bool {
        use ErrorKind::{Conflict, Disconnected, SessionLost};
        // Each server gets a second try, since its first connection may only have been stale.
        let most = if self.servers.has_replicas() { 2 * (self.replica_count() + 1) } else { 0 };
        let is_passing = matches!(error.kind(), Conflict | Disconnected | SessionLost);
        let moves_on = is_passing && !error.will_recur() && (self.failures as usize) < most;
        if moves_on {
            self.failures += 1;
            self.avoided.extend(self.find(server).map(|(_, index)| index));
            self.needs_primary |= is_beyond_standby(error.sqlstate());
            self.servers.primary.events.retrying(site, self.failures, error);
        }
        moves_on
    }

    /// Whether it may run on a connection that the caller has already.
    pub(crate) fn may_use(&self, lease: &Lease<D>) -> bool {
        let Some((replicas, index)) = self.find(&lease.pool) else { return true };
        let condition = lease.condition();
        let now = replicas.now();
        let tracker = replicas.tracker.lock();
        let is_serving = tracker.state(index, now).0 == ReplicaState::Serving;
        let has_all = tracker.covers(index, self.wish(&tracker));
        condition.has_state || (is_serving && !condition.is_lost && has_all)
    }

    /// A ticket for the connection that it is to run on. While it waits, it keeps choosing.
    pub(crate) async fn ticket(&self, asker: Asker) -> Result<Ticket<D>, Error> {
        let Servers { primary, replicas } = &self.servers;
        let ask = |server| Asking::new(server, asker);
        let is_free = asker.taker != Taker::ReadsState && ambient::frame(primary.family).is_none();
        let Some(replicas) = replicas.as_ref().filter(|_| is_free) else {
            return ask(primary).await;
        };
        let began = replicas.now();
        let mut choice = None;
        let scope = replicas.callers.of_scope(primary);
        let (mut asking, mut listener, mut alarm) =
            (None::<Asking<'_, D>>, None, None::<BoxFuture<'_, ()>>);
        poll_fn(|cx| {
            // News of a vacancy that is dropped unheard goes to the next read, and so on without end.
            _ = alarm.take().map(|mut it| it.poll_unpin(cx));
            loop {
                match (asking.as_mut().map(|it| it.poll_unpin(cx)), choice) {
                    // Its replica rests after that, so the next choice is another.
                    (Some(Poll::Ready(Err(error))), Some(Choice::Replica(index)))
                        if error.kind() == ErrorKind::Rejected =>
                    {
                        let now = replicas.now();
                        replicas.tracker.lock().rest(index, now);
                        asking = None;
                        choice = None;
                    }
                    (Some(Poll::Ready(answer)), _) => return Poll::Ready(answer),
                    _ => {}
                }
                let now = replicas.now();
                let is_late = now >= began + primary.config.checkout_timeout;
                // Before the choice, so that no news is missed. After the first it mostly need not wait.
                let listening = choice.map(|_| {
                    listener.get_or_insert_with(|| replicas.news.count_listener());
                    replicas.news.listen(scope.as_deref())
                });
                let (next, interest) = self.choose(replicas, choice, began, now);
                let next = match next {
                    Choice::Torn => return Poll::Ready(Err(torn(asker.site))),
                    // A queue that it is in has a deadline and a diagnosis of its own.
                    _ if is_late && asking.is_some() => return Poll::Pending,
                    Choice::Wait if is_late && primary.config.replica_fallback => Choice::Primary,
                    Choice::Wait if is_late => {
                        return Poll::Ready(Err(replicas.none_left(primary)));
                    }
                    next => next,
                };
                if choice.replace(next) != Some(next) {
                    asking.take().into_iter().for_each(Asking::withdraw);
                    asking = match next {
                        Choice::Primary => Some(ask(primary)),
                        Choice::Replica(index) => Some(ask(&replicas.all[index].pool)),
                        Choice::Wait | Choice::Torn => None,
                    };
                    continue;
                }
                // Only a read that is in no queue has deadlines of its own.
                let deadlines = [FIRST_NEWS, primary.config.checkout_timeout].map(|it| began + it);
                let deadline =
                    deadlines.into_iter().filter(|it| next == Choice::Wait && *it > now).min();
                let sleep =
                    deadline.map(|it| primary.executor.timeout(it.since(now), pending::<()>()));
                let Some(listening) = listening else { continue };
                alarm = Some(listening.wait(interest, sleep).boxed());
                // It yields, since a watch that cannot start makes news at each try.
                if alarm.take_if(|it| it.poll_unpin(cx).is_ready()).is_some() {
                    rt::wake_later(cx);
                }
                return Poll::Pending;
            }
        })
        .await
    }

    fn choose(
        &self,
        replicas: &Arc<Replicas<D>>,
        current: Option<Choice>,
        began: Time,
        now: Time,
    ) -> (Choice, Interest) {
        let primary = &self.servers.primary;
        replicas.keep_watching(primary);
        if self.needs_primary {
            return (Choice::Primary, Interest::Nothing);
        }
        let held = replicas.held(primary);
        let choice_of = |index: Option<usize>| index.map_or(Choice::Primary, Choice::Replica);
        // What a scope has set is on that one connection.
        let mut with_state = held.iter().filter(|(_, it)| it.has_state);
        if let Some((index, _)) = with_state.next() {
            return (
                with_state.next().map_or(choice_of(*index), |_| Choice::Torn),
                Interest::Nothing,
            );
        }
        let condition = |index| held.iter().find(|(it, _)| *it == Some(index)).map(|(_, it)| *it);
        let is_live = |condition: &Condition| !condition.is_lost;

        let tracker = replicas.tracker.lock();
        let all = 0..replicas.all.len();
        let wish = self.wish(&tracker);
        let any_is = |state| all.clone().any(|index| tracker.state(index, now).0 == state);
        let has_serving = any_is(ReplicaState::Serving);
        let has_unknown = any_is(ReplicaState::Unknown);
        let mut able = Vec::from_iter(all.clone().filter(|&index| {
            tracker.state(index, now).0 == ReplicaState::Serving
                && tracker.covers(index, wish)
                && condition(index).as_ref().is_none_or(is_live)
        }));
        let may_fall_back = primary.config.replica_fallback;
        let is_primary_down = tracker.is_primary_down();
        let has_primary = may_fall_back && !is_primary_down;
        drop(tracker);
        // No replica ever covers a write that was under way as the read began.
        let may_be_covered = has_serving && wish.sample != u64::MAX;
        let interest = match able.is_empty() {
            false => Interest::Vacancy,
            true if may_be_covered => Interest::Progress,
            true => Interest::Nothing,
        };
        if has_primary || able.iter().any(|index| !self.avoided.contains(index)) {
            able.retain(|index| !self.avoided.contains(index));
        }

        if let Some(&index) = able.iter().find(|&&index| condition(index).is_some()) {
            return (Choice::Replica(index), Interest::Nothing);
        }
        let may_queue = !held.iter().any(|(_, condition)| is_live(condition));
        let is_news_due = has_unknown && wish.sample == 0 && now < began + FIRST_NEWS;
        let choice = match least_busy(replicas, &able, current, may_queue) {
            Some(index) => Choice::Replica(index),
            None if primary.is_stopped() => Choice::Primary,
            // That lease would wait for the primary out of sight, though a replica may come first.
            None if is_primary_down && held.iter().any(|(at, it)| at.is_none() && it.is_lost) => {
                Choice::Wait
            }
            None if has_serving => Choice::Primary,
            None if is_news_due || !may_fall_back => Choice::Wait,
            None => Choice::Primary,
        };
        (choice, interest)
    }
}

impl<D: Driver> Replicas<D> {
    /// The connections that the current scope has of the servers, by the replica's index.
    ///
    /// It lets go of a replica's that is lost and that nobody would miss, so that the scope can go back there.
    pub(super) fn held(&self, primary: &ServerPool<D>) -> Vec<(Option<usize>, Condition)> {
        let mut all = Vec::from_iter(held::handle(primary).map(|it| (None, it.lease.condition())));
        for (index, replica) in self.all.iter().enumerate() {
            let Some(handle) = held::handle(&replica.pool) else { continue };
            let condition = handle.lease.condition();
            let is_missed = condition.has_state || Arc::strong_count(&handle) > 2;
            if condition.is_lost && !is_missed && handle.release() {
                held::forget(&handle);
            } else {
                all.push((Some(index), condition));
            }
        }
        all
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
        let (busy, capacity) = replicas.all[index].pool.load(layers::is_urgent());
        let is_new = current != Some(Choice::Replica(index));
        let must_queue = busy + usize::from(is_new) > capacity;
        (may_queue || !must_queue).then_some((index, (must_queue, is_new, busy)))
    });
    loads.min_by_key(|(_, load)| *load).map(|(index, _)| index)
}
