//! Waiting for a turn without ever hanging.
//!
//! A waiter sleeps until it is woken: for its turn, as the lookout, or by the lease's one timer,
//! which runs only while someone waits.

use super::frame::Frame;
use super::state::{Level, State};
use super::statement::TakenOver;
use super::waiters::{Seat, YIELDS};
use super::{Ending, Hold, Lease, Purpose, Turn};
use crate::driver::Driver;
use crate::error::{Error, ErrorKind};
use crate::pool::{Link, Origin};
use crate::report::Line;
use crate::rt::{self, Ordering};
use crate::time::Time;
use std::future::{pending, poll_fn};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

/// How long any task has to poll what was woken, before others may go past it.
const LAPSE: Duration = Duration::from_millis(50);

/// What keeps a waiter waiting.
#[derive(Clone, Copy)]
enum Obstacle {
    /// Something is under way that has its own deadline.
    Running,
    /// A guard, a stream, a transaction between its statements, or a step that cannot move.
    Held(Hold),
    /// A statement that could move has been woken, and not polled.
    Unpolled(Hold),
    /// A waiter has been woken for the turn, and not polled.
    Unclaimed(Hold),
}

enum Outcome<D: Driver> {
    Yours(Option<Box<Link<D>>>),
    Sleep,
    Yield,
    TakeOver(TakenOver<D>),
    Ended(Ending),
    Stream(Hold),
    Inside(Hold),
    TimedOut(Hold),
}

/// Dropping it leaves, and passes on any offer.
struct Waiting<'a, D: Driver> {
    lease: &'a Arc<Lease<D>>,
    level: Level,
    me: Hold,
    seat: Option<Seat>,
}

impl<D: Driver> Lease<D> {
    /// Waits for the turn. The connection may still need [`prepare`](Turn::prepare).
    pub(super) async fn wait_for_turn(
        self: &Arc<Self>,
        frame: Option<&Arc<Frame>>,
        me: Hold,
    ) -> Result<Turn<D>, Error> {
        let level = frame.map_or(Level::BASE, |frame| frame.level);
        let free =
            self.update(|it| (it.may_take(level, u64::MAX) == Ok(true)).then(|| it.take(me)));
        let mut waiting = Waiting { lease: self, level, me, seat: None };
        let link = match free {
            Some(link) => link,
            None => poll_fn(|cx| waiting.poll(cx)).await?,
        };
        Ok(Turn::new(self.clone(), link, frame.cloned(), me))
    }
}

impl<D: Driver> Waiting<'_, D> {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Box<Link<D>>>, Error>> {
        let (lease, mut waker) = (self.lease, Some(cx.waker().clone()));
        let (now, polled_on) = (lease.pool.clock.now(), lease.polled_on.load(Ordering::Relaxed));
        let (outcome, left, needs_timer) = lease.update(|state| {
            let outcome = self.advance(state, &mut waker, now, polled_on);
            let stays = matches!(outcome, Outcome::Sleep | Outcome::Yield | Outcome::TakeOver(_));
            let left = self.seat.take_if(|_| !stays).and_then(|seat| state.leave(seat));
            (outcome, left, stays && !std::mem::replace(&mut state.has_timer, true))
        });
        drop((waker, left));
        if needs_timer {
            lease.pool.executor.spawn(Timer(Some(lease.clone())).run());
        }
        let here = Line(self.me.site);
        let why = match outcome {
            Outcome::Yours(link) => return Poll::Ready(Ok(link)),
            Outcome::Sleep => return Poll::Pending,
            Outcome::Yield => {
                rt::wake_later(cx);
                return Poll::Pending;
            }
            Outcome::TakeOver(statement) => {
                lease.finish_elsewhere(statement);
                return Poll::Pending;
            }
            Outcome::Ended(ending) => return Poll::Ready(Err(lease.refusal(ending, self.me.site))),
            Outcome::TimedOut(holder) => return Poll::Ready(Err(self.timed_out(holder))),
            Outcome::Stream(holder) => format!(
                "the stream opened at {} still has it. Finish or drop the stream first, or collect its rows",
                Line(holder.site)
            ),
            Outcome::Inside(holder) => format!(
                "the call is inside the operation at {}, which has it. Use the raw connection there",
                Line(holder.site)
            ),
        };
        let message = format!("the scope's connection cannot be used at {here}: {why}");
        Poll::Ready(Err(Error::new(ErrorKind::Misuse, message)))
    }

    fn advance(
        &mut self,
        state: &mut State<D>,
        waker: &mut Option<Waker>,
        now: Time,
        polled_on: u32,
    ) -> Outcome<D> {
        let top = state.top();
        if let Some((seat, waiters)) = self.seat.zip(state.waiters.as_mut()) {
            waiters.polled(seat, top, waker);
        }
        match state.may_take(self.level, self.seat.map_or(u64::MAX, |seat| seat.arrival)) {
            Ok(true) => return Outcome::Yours(state.take(self.me)),
            Ok(false) => {}
            Err(ending) => return Outcome::Ended(ending),
        }
        match state.holder {
            Some(holder) if self.seat.is_none() && shuts_out(holder, self.me) => {
                return Outcome::Stream(holder);
            }
            Some(holder) if polled_on == Origin::unscoped().thread() => {
                return Outcome::Inside(holder);
            }
            _ => {}
        }
        let waiters = state.waiters.get_or_insert_default();
        let seat = *self.seat.get_or_insert_with(|| {
            let seat = waiters.add(self.level, self.me, state.holder, now);
            waiters.polled(seat, top, waker);
            seat
        });
        let since = waiters.seats.get(&seat).map_or(now, |waiter| waiter.since);
        let (obstacle, still_since) = state.obstacle(self.level, polled_on != 0, now);
        let stalled = now.since(still_since.max(since));
        match obstacle {
            Obstacle::Held(holder) if shuts_out(holder, self.me) && stalled >= LAPSE => {
                Outcome::Stream(holder)
            }
            Obstacle::Held(holder) if stalled >= self.lease.pool.config.lock_timeout => {
                Outcome::TimedOut(holder)
            }
            Obstacle::Running | Obstacle::Held(_) => Outcome::Sleep,
            Obstacle::Unpolled(sleeper) | Obstacle::Unclaimed(sleeper) => state.look(seat, sleeper),
        }
    }

    fn timed_out(&self, holder: Hold) -> Error {
        let config = &self.lease.pool.config;
        let what = match holder.purpose {
            Purpose::Lock => "the lock taken",
            Purpose::Stream => "the stream opened",
            Purpose::Transaction => "the transaction begun",
            Purpose::Statement | Purpose::Cleanup => "an operation that nobody polls, started",
        };
        let (timeout, name, here, there) =
            (config.lock_timeout, &config.name, Line(self.me.site), Line(holder.site));
        let message = format!(
            "{here} timed out after {timeout:?} waiting for a turn on its scope's connection of pool {name:?}: it is held by {what} at {there}"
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
    fn leave(&mut self, seat: Seat) -> Option<Waker> {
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
            (Some(_), Some(_)) if !self.is_woken => Obstacle::Running,
            (Some(holder), Some(parked)) if parked.can_move() => Obstacle::Unpolled(holder),
            (Some(holder), _) => Obstacle::Held(holder),
            (None, _) => match (next.filter(|_| level == self.top()), self.levels.last()) {
                (Some((_, next)), _) => Obstacle::Unclaimed(next.hold),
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

    /// One poll of a waiter behind something that has been woken and not polled.
    fn look(&mut self, seat: Seat, sleeper: Hold) -> Outcome<D> {
        let Some(waiters) = &mut self.waiters else { return Outcome::Sleep };
        let Some(yields) = waiters.look(seat, sleeper, self.progress) else {
            return Outcome::Sleep;
        };
        if yields == YIELDS && self.holder.is_some() {
            waiters.reward(seat);
            return self.take_over().map_or(Outcome::Sleep, Outcome::TakeOver);
        } else if yields == YIELDS {
            waiters.call(seat, &mut self.woken);
        } else if yields == 2 * YIELDS {
            waiters.reward(seat);
            waiters.skip_sleepers(seat);
            self.offer();
            return Outcome::Sleep;
        }
        Outcome::Yield
    }

    /// Wakes those whose time is up, and returns how long the timer may sleep.
    fn tick(&mut self, now: Time, is_polled: bool, lock_timeout: Duration) -> Option<Duration> {
        self.has_timer = self.waiters.as_ref().is_some_and(|waiters| !waiters.is_empty());
        let mut sleep = Some(LAPSE.min(lock_timeout)).filter(|_| self.has_timer)?;
        let (top, holder) = (self.top(), self.holder);
        let (obstacle, still_since) = self.obstacle(top, is_polled, now);
        let (waiters, still_for) = (self.waiters.as_mut()?, now.since(still_since));
        if let Obstacle::Unpolled(sleeper) | Obstacle::Unclaimed(sleeper) = obstacle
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

/// The waiters' timer. `None` once it has stopped by itself.
struct Timer<D: Driver>(Option<Arc<Lease<D>>>);

impl<D: Driver> Timer<D> {
    async fn run(mut self) {
        while let Some(lease) = &self.0 {
            let (now, limit) = (lease.pool.clock.now(), lease.pool.config.lock_timeout);
            let is_polled = lease.polled_on.load(Ordering::Relaxed) != 0;
            match lease.update(|state| state.tick(now, is_polled, limit)) {
                Some(sleep) => _ = rt::timeout(sleep.max(SHORTEST_SLEEP), pending::<()>()).await,
                None => self.0 = None,
            }
        }
    }
}

const SHORTEST_SLEEP: Duration = Duration::from_millis(1);

/// Its runtime has ended. The first waiter to be polled starts another.
impl<D: Driver> Drop for Timer<D> {
    fn drop(&mut self) {
        let Some(lease) = &self.0 else { return };
        lease.pool.executor.move_on(false);
        lease.update(|state| {
            state.has_timer = false;
            state
                .waiters
                .iter_mut()
                .for_each(|it| it.call_for_lookout(usize::MAX, &mut state.woken));
        });
    }
}
