//! A place at the head of the line, for a statement of a flight that needs a turn of its own.

use super::waiters::Seat;
use super::{Frame, Hold, Lease, Level, State, Turn};
use crate::base::Error;
use crate::contract::{BoxFuture, Driver};
use crate::server::pool::Stamp;
use std::sync::Arc;

/// Places keep the order in which their statements boarded. Dropping one gives it up.
pub(crate) struct Place<D: Driver> {
    lease: Arc<Lease<D>>,
    frame: Option<Arc<Frame>>,
    hold: Hold,
    /// `None` once it is being waited in.
    seat: Option<Seat>,
    /// The connection that proved not to be reset. The transaction may go on with another, or else fails.
    unused: Option<Stamp>,
}

impl<D: Driver> State<D> {
    /// Whether the statement that has the turn has kept a place.
    pub(super) fn has_kept_place(&self) -> bool {
        let seat = Seat { level: self.top(), arrival: self.turn };
        self.waiters.as_ref().is_some_and(|waiters| waiters.seats.contains_key(&seat))
    }
}

impl<D: Driver> Place<D> {
    /// `turn` names the one that its statement had, or would have had, in the flight.
    pub(super) fn new(
        lease: &Arc<Lease<D>>,
        frame: Option<Arc<Frame>>,
        hold: Hold,
        turn: u64,
        may_move: bool,
    ) -> Box<Self> {
        let seat = Seat { level: Level::of(&frame), arrival: turn };
        let (hold, now) = (Hold { shares: false, ..hold }, lease.pool.clock.now());
        let stamp = lease.update(|state| {
            if state.may_take(seat.level, turn, hold).is_ok() {
                state.waiters.get_or_insert_default().keep_seat(seat, hold, now);
            }
            state.stamp
        });
        Box::new(Self {
            lease: lease.clone(),
            frame,
            hold,
            seat: Some(seat),
            unused: may_move.then_some(stamp),
        })
    }

    /// Waits for the turn, which has yet to be prepared.
    pub(crate) fn wait(self: Box<Self>) -> BoxFuture<'static, Result<Turn<D>, Error>> {
        Box::pin(self.take_turn())
    }

    async fn take_turn(mut self: Box<Self>) -> Result<Turn<D>, Error> {
        let hold = self.hold;
        let link = self.lease.wait_for_turn(self.seat.take(), &self.frame, hold).await?;
        // One that was ahead of it may have moved the transaction already.
        let is_first = link.is_none() && self.unused.take() == Some(self.lease.stamp());
        self.unused = None;
        let mut turn = Turn::new(&self.lease, link, self.frame.clone(), hold);
        turn.call.may_move = is_first;
        Ok(turn)
    }
}

impl<D: Driver> Drop for Place<D> {
    fn drop(&mut self) {
        if let (Some(frame), Some(_)) = (&self.frame, self.unused) {
            frame.fail_all(&self.lease.loss_cause());
        }
        if let Some(seat) = self.seat {
            drop(self.lease.update(|state| state.leave(seat)));
        }
    }
}
