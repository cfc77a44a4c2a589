//! Waiting for a turn without ever hanging.
//!
//! The gate wakes a waiter when its turn comes. Meanwhile the waiter looks now and then at what is
//! in its way, because only it is sure to be polled: it passes over a sibling that is not, takes
//! such a sibling's statement off its hands, or gives up after `lock_timeout`.

use super::flight::{Flight, Pulse};
use super::{Hold, Lease, LeaseParts, Purpose, Token};
use crate::driver::Driver;
use crate::error::{Error, ErrorKind};
use crate::handoff::gate::Waiting;
use crate::handoff::queue::Host;
use crate::machine::time::Time;
use crate::machine::turns::{Obstacle, Seat};
use crate::report::Line;
use futures::future::{Either, select};
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

const SHORTEST_NAP: Duration = Duration::from_millis(1);
const LONGEST_NAP: Duration = Duration::from_millis(100);
/// A branch of the waiter's own task that was woken would have been polled within this many yields.
const YIELDS: u32 = 2;
/// Another task gets this long.
const LAPSE: Duration = Duration::from_millis(50);

enum Blocker {
    /// Something is under way that has its own deadline.
    Moving,
    /// Counts toward `lock_timeout`.
    Idle(Hold),
    UnclaimedOffer(Seat, Hold),
    UnpolledStatement(Arc<Flight>, Hold),
}

/// For how long the waiter has seen the same thing in its way.
struct Stall {
    mark: (u64, Option<Pulse>),
    since: Time,
    yields: u32,
}

pub(super) async fn wait<D: Driver>(
    lease: &Arc<Lease<D>>,
    waiting: Waiting<'_, LeaseParts<D>>,
    me: Hold,
) -> Result<Token<D>, Error> {
    let mut watch = Watch {
        lease,
        seat: waiting.seat,
        me,
        stall: None,
        nap: SHORTEST_NAP,
        just_yielded: false,
    };
    let looking = async {
        loop {
            match watch.look() {
                Ok(Some(nap)) => lease.shared.executor.sleep(nap).await,
                Ok(None) => tokio::task::yield_now().await,
                Err(error) => return error,
            }
        }
    };
    match select(poll_fn(|cx| waiting.poll(cx)), pin!(looking)).await {
        Either::Left((token, _)) => token.map_err(|shut| lease.shut_error(shut, me.site)),
        Either::Right((error, _)) => Err(error),
    }
}

struct Watch<'a, D: Driver> {
    lease: &'a Lease<D>,
    seat: Seat,
    me: Hold,
    stall: Option<Stall>,
    nap: Duration,
    just_yielded: bool,
}

impl<D: Driver> Watch<'_, D> {
    /// Returns how long to sleep before the next look, or `None` to yield.
    fn look(&mut self) -> Result<Option<Duration>, Error> {
        let (blocker, mark) = self.blocker()?;
        let shared = &self.lease.shared;
        let now = shared.now();
        // If things moved during a yield, the siblings are alive, and yielding on would spin.
        let yields = if std::mem::take(&mut self.just_yielded) { u32::MAX } else { 0 };
        let stall = self.stall.take().filter(|stall| stall.mark == mark);
        let stall = self.stall.insert(stall.unwrap_or(Stall { mark, since: now, yields }));
        let stalled = now.since(stall.since);
        let nap = self.nap;
        self.nap = (nap * 2).min(LONGEST_NAP);

        let sibling = match &blocker {
            Blocker::Moving => return Ok(Some(nap)),
            Blocker::Idle(holder) => {
                let left = shared.config.lock_timeout.saturating_sub(stalled);
                return if left.is_zero() {
                    Err(self.timed_out(*holder))
                } else {
                    Ok(Some(nap.min(left)))
                };
            }
            Blocker::UnclaimedOffer(_, sibling) | Blocker::UnpolledStatement(_, sibling) => sibling,
        };
        if sibling.task != self.me.task {
            if stalled < LAPSE {
                return Ok(Some(nap.min(LAPSE - stalled)));
            }
        } else if stall.yields == u32::MAX {
            stall.yields = 0;
            return Ok(Some(nap));
        } else if stall.yields < YIELDS {
            stall.yields += 1;
            self.just_yielded = true;
            return Ok(None);
        }
        match blocker {
            Blocker::UnclaimedOffer(seat, _) => self.lease.gate.apply(|turns| turns.skip(seat)),
            Blocker::UnpolledStatement(flight, _) => flight.adopt(&shared.executor),
            Blocker::Moving | Blocker::Idle(_) => {}
        }
        self.nap = SHORTEST_NAP;
        Ok(None)
    }

    fn blocker(&self) -> Result<(Blocker, (u64, Option<Pulse>)), Error> {
        let (obstacle, progress) =
            self.lease.gate.apply(|turns| (turns.obstacle(self.seat), turns.progress()));
        let mut pulse = None;
        let blocker = match obstacle {
            None => Blocker::Moving,
            Some(Obstacle::Offered(seat, sibling)) => Blocker::UnclaimedOffer(seat, sibling),
            Some(Obstacle::Level(holder)) => Blocker::Idle(holder),
            Some(Obstacle::Held(holder))
                if holder.purpose == Purpose::Stream && holder.depth <= self.me.depth =>
            {
                return Err(self.misuse(format_args!("the stream opened at {} still has it. Finish or drop the stream first, or collect its rows", Line(holder.site))));
            }
            Some(Obstacle::Held(holder)) => {
                let flight = self.lease.flight.lock().clone();
                pulse = flight.as_ref().map(|flight| flight.pulse());
                match (pulse, flight) {
                    (Some(Pulse::AroundCaller), _) => {
                        return Err(self.misuse(format_args!("the call is inside the operation at {}, which has it. Use the raw connection there", Line(holder.site))));
                    }
                    (Some(Pulse::Unpolled { can_move: true, .. }), Some(flight)) => {
                        Blocker::UnpolledStatement(flight, holder)
                    }
                    (Some(Pulse::Running), _) => Blocker::Moving,
                    _ if holder.purpose == Purpose::Upkeep => Blocker::Moving,
                    _ => Blocker::Idle(holder),
                }
            }
        };
        Ok((blocker, (progress, pulse)))
    }

    fn misuse(&self, why: std::fmt::Arguments<'_>) -> Error {
        Error::new(
            ErrorKind::Misuse,
            format!("the scope's connection cannot be used at {}: {why}", Line(self.me.site)),
        )
    }

    fn timed_out(&self, holder: Hold) -> Error {
        let config = &self.lease.shared.config;
        let what = match holder.purpose {
            Purpose::Lock => "the lock taken",
            Purpose::Stream => "the stream opened",
            Purpose::Transaction => "the transaction begun",
            Purpose::Statement | Purpose::Upkeep => "an operation that nobody polls, started",
        };
        let (timeout, name, here, there) =
            (config.lock_timeout, &config.name, Line(self.me.site), Line(holder.site));
        let message = format!(
            "{here} timed out after {timeout:?} waiting for a turn on its scope's connection of pool {name:?}: it is held by {what} at {there}"
        );
        Error::new(ErrorKind::LockTimeout, message)
    }
}
