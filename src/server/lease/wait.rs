//! Waiting for a turn without ever hanging.
//!
//! A waiter sleeps until it is woken: for its turn, as the lookout, or by the lease's one timer,
//! which ends at the first tick that finds nobody waiting.

use super::statement::TakenOver;
use super::waiters::{Seat, YIELDS};
use super::{Frame, Hold, Lease, Level, Purpose, State, Turn};
use crate::base::{Config, Error, ErrorKind, Time};
use crate::contract::Driver;
use crate::rt::{self, Ordering};
use crate::server::{Link, Origin};
use scopeguard::{ScopeGuard, guard};
use std::future::{pending, poll_fn};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

/// How long any task has to poll what was woken, before others may go past it.
const LAPSE: Duration = Duration::from_millis(50);
const SHORTEST_SLEEP: Duration = Duration::from_millis(1);
const FINISH_STREAM: &str = "Finish or drop the stream first, or collect its rows";
const USE_RAW: &str = "Use the raw connection there";

/// What keeps a waiter waiting.
#[derive(Clone, Copy)]
enum Obstacle {
    /// Something is under way that has its own deadline.
    Running,
    /// A guard, a stream, a transaction between its statements, or a step that cannot move.
    Held(Hold),
    /// A statement that could move, or the next waiter, has been woken and not polled.
    Asleep(Hold),
}

/// What a waiter does after a look at the lease.
enum Next<D: Driver> {
    Sleep,
    Yield,
    TakeOver(TakenOver),
    Leave(Result<Option<Box<Link<D>>>, Error>),
}

/// Dropping it leaves, and passes on any offer.
struct Waiting<'a, D: Driver> {
    lease: &'a Arc<Lease<D>>,
    level: Level,
    me: Hold,
    seat: Option<Seat>,
    passing: Passing,
}

/// Whether a waiter goes past a holder by hand.
#[derive(Clone, Copy, PartialEq)]
enum Passing {
    Never,
    WhenHeld,
    /// It waits for a second checkout too, which has a deadline of its own.
    Now,
}

/// How a wait has ended that could go past a holder by hand.
pub(crate) enum Passage<D: Driver, T> {
    /// It has yet to be prepared.
    Turn(Turn<D>),
    Past(T),
}

impl<D: Driver> Lease<D> {
    /// Waits for the turn, in a `seat` if it has one. Returns the connection unless that has been lost.
    pub(super) async fn wait_for_turn(
        self: &Arc<Self>,
        seat: Option<Seat>,
        frame: &Option<Arc<Frame>>,
        me: Hold,
    ) -> Result<Option<Box<Link<D>>>, Error> {
        let level = Level::of(frame);
        let mut waiting = Waiting { lease: self, level, me, seat, passing: Passing::Never };
        let is_free =
            |it: &State<D>| seat.is_none() && it.may_take(level, u64::MAX, me) == Ok(true);
        match self.update(|state| is_free(state).then(|| state.take_or_board(me))) {
            Some(link) => Ok(link),
            None => poll_fn(|cx| waiting.poll(cx)).await,
        }
    }

    /// The turn, unprepared, if it is free or can be shared. `waited_from` goes down to the first turn that
    /// comes before the caller's.
    pub(crate) fn free_turn(
        self: &Arc<Self>,
        frame: &Option<Arc<Frame>>,
        me: Hold,
        waited_from: &mut u64,
    ) -> Option<Turn<D>> {
        let link = self.update(|state| {
            let may_take = state.may_take(Level::of(frame), u64::MAX, me) == Ok(true);
            if !may_take || state.holder.is_some() {
                *waited_from = state.first_turn_ahead().min(*waited_from);
            }
            may_take.then(|| state.take_or_board(me))
        })?;
        Some(Turn::new(self, link, frame.clone(), me))
    }

    /// Waits for the turn outside any transaction, or for a second checkout while the connection is held
    /// by hand, whichever comes first. `ask` starts one, unless the pool could never serve it.
    pub(crate) async fn turn_or_second<T, F: Future<Output = Result<T, Error>> + Unpin>(
        self: &Arc<Self>,
        me: Hold,
        mut ask: impl FnMut() -> Option<F>,
    ) -> Result<Passage<D, T>, Error> {
        let passing = Passing::WhenHeld;
        let mut waiting = Waiting { lease: self, level: Level::BASE, me, seat: None, passing };
        let (mut second, mut failure, mut has_yielded) = (None, None, false);
        poll_fn(|cx| {
            loop {
                let holder = self.passable(me).filter(|_| waiting.passing != Passing::Never);
                // A loan that has just been dropped comes back from a task, which has to run first.
                let must_yield =
                    holder.is_some_and(|it| it.purpose == Purpose::Loan) && !has_yielded;
                if must_yield {
                    has_yielded = true;
                    rt::wake_later(cx);
                } else if waiting.passing != Passing::Never {
                    second = holder.and_then(|_| second.take().or_else(&mut ask));
                    waiting.passing = match (holder, &second) {
                        (None, _) => Passing::WhenHeld,
                        (Some(_), Some(_)) => Passing::Now,
                        (Some(_), None) => Passing::Never,
                    };
                }
                match waiting.poll(cx) {
                    Poll::Ready(Ok(link)) => {
                        return Poll::Ready(Ok(Passage::Turn(Turn::new(self, link, None, me))));
                    }
                    Poll::Ready(Err(error)) if error.kind() == ErrorKind::Revoked => {
                        return Poll::Ready(Err(error));
                    }
                    // A stream has just been opened on another thread.
                    Poll::Ready(Err(_))
                        if holder.is_none()
                            && waiting.passing == Passing::WhenHeld
                            && self.passable(me).is_some() =>
                    {
                        continue;
                    }
                    Poll::Ready(Err(error)) => {
                        return Poll::Ready(Err(failure.take().unwrap_or(error)));
                    }
                    Poll::Pending => {}
                }
                match second.as_mut().map_or(Poll::Pending, |it| Pin::new(it).poll(cx)) {
                    // The first may yet come free, as it would have without this attempt.
                    Poll::Ready(Err(error)) if !error.is_deadlock() => failure = Some(error),
                    answer => return answer.map_ok(Passage::Past),
                }
                (second, waiting.passing) = (None, Passing::Never);
            }
        })
        .await
    }

    fn start_timer(self: &Arc<Self>, name: u64) {
        // If its runtime ends, the first waiter to be polled starts another.
        let lease = guard(self.clone(), move |lease| {
            lease.pool.executor.move_on(false);
            lease.update(|State { timer, waiters, woken, .. }| {
                timer.take_if(|timer| *timer == name);
                if let Some(it) = waiters {
                    it.call_for_lookout(usize::MAX, woken);
                }
            });
        });
        self.pool.executor.spawn(async move {
            loop {
                let now = lease.pool.clock.now();
                let limit = lease.pool.config.lock_timeout;
                let is_polled = lease.polled_on.load(Ordering::Relaxed) != 0;
                let tick = |it: &mut State<D>| {
                    (it.timer == Some(name)).then(|| it.tick(now, is_polled, limit))?
                };
                let Some(sleep) = lease.update(tick) else { break };
                _ = rt::timeout(sleep.max(SHORTEST_SLEEP), pending::<()>()).await;
            }
            ScopeGuard::into_inner(lease);
        });
    }
}

impl<D: Driver> Waiting<'_, D> {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Box<Link<D>>>, Error>> {
        let lease = self.lease;
        let mut waker = Some(cx.waker().clone());
        let now = lease.pool.clock.now();
        let polled_on = lease.polled_on.load(Ordering::Relaxed);
        let (next, left, timer) = lease.update(|state| {
            let next = self.advance(state, &mut waker, now, polled_on);
            let next = next.unwrap_or_else(|error| Next::Leave(Err(error)));
            let left = self.seat.take_if(|_| matches!(next, Next::Leave(_)));
            let needs_timer = self.seat.is_some() && state.timer.is_none();
            let timer = needs_timer.then(|| *state.timer.insert(state.progress));
            (next, left.and_then(|seat| state.leave(seat)), timer)
        });
        drop((waker, left));
        if let Some(timer) = timer {
            lease.start_timer(timer);
        }
        match next {
            Next::Leave(result) => return Poll::Ready(result),
            Next::Sleep => {}
            Next::Yield => rt::wake_later(cx),
            Next::TakeOver(statement) => lease.finish_elsewhere(statement),
        }
        Poll::Pending
    }

    fn advance(
        &mut self,
        state: &mut State<D>,
        waker: &mut Option<Waker>,
        now: Time,
        polled_on: u32,
    ) -> Result<Next<D>, Error> {
        let top = state.top();
        if let Some((seat, waiters)) = self.seat.zip(state.waiters.as_mut()) {
            waiters.polled(seat, top, waker);
        }
        let arrival = self.seat.map_or(u64::MAX, |seat| seat.arrival);
        let may_take = state.may_take(self.level, arrival, self.me);
        if may_take.map_err(|ending| self.lease.refusal(ending, self.me.site))? {
            return Ok(Next::Leave(Ok(state.take_or_board(self.me))));
        }
        let is_inside = polled_on == Origin::unscoped().thread();
        let has_deadline = self.passing != Passing::Now;
        let is_shut_out = |it: Hold| has_deadline && self.seat.is_none() && shuts_out(it, self.me);
        if let Some(holder) = state.holder.filter(|holder| is_inside || is_shut_out(*holder)) {
            return Err(self.misuse(holder));
        }
        let waiters = state.waiters.get_or_insert_default();
        let seat = *self.seat.get_or_insert_with(|| {
            let seat = waiters.add(self.level, self.me, state.holder, now);
            waiters.polled(seat, top, waker);
            seat
        });
        let since = waiters.seats.get_mut(&seat).map_or(now, |waiter| {
            waiter.would_pass = self.passing == Passing::WhenHeld;
            waiter.since
        });
        let (obstacle, still_since) = state.obstacle(self.level, polled_on != 0, now);
        let stalled = now.since(still_since.max(since));
        match obstacle {
            Obstacle::Held(_) if !has_deadline => Ok(Next::Sleep),
            Obstacle::Held(it) if shuts_out(it, self.me) && stalled >= LAPSE => {
                Err(self.misuse(it))
            }
            Obstacle::Held(it) if stalled >= self.lease.pool.config.lock_timeout => {
                Err(self.timed_out(it))
            }
            Obstacle::Running | Obstacle::Held(_) => Ok(Next::Sleep),
            Obstacle::Asleep(sleeper) => Ok(state.look(seat, sleeper).unwrap_or(Next::Sleep)),
        }
    }

    fn misuse(&self, holder: Hold) -> Error {
        let here = self.me.site;
        let there = holder.site;
        let why = match shuts_out(holder, self.me) {
            true => format!("the stream opened at {there} still has it. {FINISH_STREAM}"),
            false => {
                format!("the call is inside the operation at {there}, which has it. {USE_RAW}")
            }
        };
        Error::misuse(format!("the scope's connection cannot be used at {here}: {why}"))
    }

    fn timed_out(&self, holder: Hold) -> Error {
        let Config { lock_timeout, name, .. } = &self.lease.pool.config;
        let what = match holder.purpose {
            Purpose::Lock | Purpose::Loan => "the lock taken",
            Purpose::Stream => "the stream opened",
            Purpose::Transaction | Purpose::ByHand => "the transaction begun",
            Purpose::Statement | Purpose::Cleanup => {
                "an operation that nobody polls or that waits for something else, started"
            }
        };
        let here = self.me.site;
        let there = holder.site;
        let message = format!(
            "{here} timed out after {lock_timeout:?} waiting for a turn on its scope's connection of pool {name:?}: it is held by {what} at {there}"
        );
        Error::new(ErrorKind::LockTimeout, message)
    }
}

impl<D: Driver> Drop for Waiting<'_, D> {
    fn drop(&mut self) {
        if let Some(seat) = self.seat {
            drop(self.lease.update(|state| state.leave(seat)));
        }
    }
}

/// A stream's reader that waits for a statement would wait for itself.
fn shuts_out(holder: Hold, waiter: Hold) -> bool {
    holder.purpose == Purpose::Stream && holder.depth <= waiter.depth
}

impl<D: Driver> State<D> {
    /// Returns the waker, for the caller to drop.
    pub(super) fn leave(&mut self, seat: Seat) -> Option<Waker> {
        let waiters = self.waiters.as_mut()?;
        let was_ahead = waiters.next(seat.level).is_none_or(|(next, _)| *next >= seat);
        let waker = waiters.seats.remove(&seat)?.waker;
        if was_ahead && seat.level == self.top() {
            self.offer();
        }
        waker
    }

    /// What is in the way of the waiters at a level, and since when it has not moved.
    fn obstacle(&mut self, level: Level, is_polled: bool, now: Time) -> (Obstacle, Time) {
        let next = self.waiters.as_ref().and_then(|waiters| waiters.next(level));
        let obstacle = match (self.holder, &self.parked) {
            (Some(holder), _) if holder.purpose == Purpose::Cleanup => Obstacle::Running,
            (Some(_), _) if is_polled || self.last_taken_over == self.turn => Obstacle::Running,
            (Some(holder), Some(_)) if self.has_idle_closure() => Obstacle::Held(holder),
            (Some(_), Some(_)) if !self.is_woken => Obstacle::Running,
            (Some(holder), Some(parked)) if parked.work.is_some() => Obstacle::Asleep(holder),
            (Some(holder), _) => Obstacle::Held(holder),
            (None, _) => match (next.filter(|_| level == self.top()), self.levels.last()) {
                (Some((_, next)), _) => Obstacle::Asleep(next.hold),
                (None, Some(&(_, opener))) => Obstacle::Held(opener),
                (None, None) => Obstacle::Running,
            },
        };
        let Some(waiters) = &mut self.waiters else { return (obstacle, now) };
        if waiters.still.0 != self.progress || matches!(obstacle, Obstacle::Running) {
            waiters.still = (self.progress, now);
        }
        (obstacle, waiters.still.1)
    }

    pub(super) fn has_idle_closure(&self) -> bool {
        self.rare.as_ref().is_some_and(|it| it.idle_closure == Some((self.turn, self.wakes)))
    }

    /// One poll of a waiter behind something that has been woken and not polled.
    fn look(&mut self, seat: Seat, sleeper: Hold) -> Option<Next<D>> {
        let waiters = self.waiters.as_mut()?;
        let yields = waiters.look(seat, sleeper, self.progress)?;
        if yields == YIELDS && self.holder.is_some() {
            waiters.reward(seat);
            return self.take_over().map(Next::TakeOver);
        } else if yields == YIELDS {
            waiters.call(seat, &mut self.woken);
        } else if yields == 2 * YIELDS {
            waiters.reward(seat);
            waiters.skip_sleepers(seat);
            self.offer();
            return None;
        }
        Some(Next::Yield)
    }

    /// Wakes those whose time is up, and returns how long the timer may sleep.
    fn tick(&mut self, now: Time, is_polled: bool, lock_timeout: Duration) -> Option<Duration> {
        self.timer.take_if(|_| self.waiters.as_ref().is_none_or(|waiters| waiters.is_empty()));
        let mut sleep = self.timer.map(|_| LAPSE.min(lock_timeout))?;
        let top = self.top();
        let holder = self.holder;
        let (obstacle, still_since) = self.obstacle(top, is_polled, now);
        let by_hand = self.held_by_hand();
        let waiters = self.waiters.as_mut()?;
        if let Some(by_hand) = by_hand {
            let passing =
                waiters.seats.values_mut().filter(|it| it.would_pass && by_hand.lets_past(it.hold));
            self.woken.extend(passing.filter_map(|waiter| waiter.waker.take()));
        }
        let still_for = now.since(still_since);
        if let Obstacle::Asleep(sleeper) = obstacle
            && let lapses @ 1.. = still_for.as_millis() / LAPSE.as_millis()
        {
            waiters.mark_branching(sleeper.task);
            waiters.call_for_lookout(1 << lapses.min(30), &mut self.woken);
        }
        let is_held = matches!(obstacle, Obstacle::Held(_));
        if is_held || holder.is_none() {
            for (_, waiter) in waiters.seats.iter_mut().filter(|(it, _)| is_held || it.level != top)
            {
                let is_shut_out = holder.is_some_and(|holder| shuts_out(holder, waiter.hold));
                let limit = if is_shut_out { LAPSE.min(lock_timeout) } else { lock_timeout };
                match limit.saturating_sub(now.since(still_since.max(waiter.since))) {
                    Duration::ZERO => self.woken.extend(waiter.waker.take()),
                    left => sleep = sleep.min(left),
                }
            }
        }
        Some(sleep)
    }
}
