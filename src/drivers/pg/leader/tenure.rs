//! Until when a lock can be counted on.
//!
//! The holder reads the clock for itself, since the task that renews the lock may not be running.

use crate::drivers::pg::dedicated::{ended, unless};
use crate::{Error, ErrorKind};
use futures::future::pending;
use std::future::poll_fn;
use std::ops::Add;
use std::panic::catch_unwind;
use std::task::Poll;
use std::time::{Duration, SystemTime};
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

/// A time by two clocks. The steady one may stand still while the machine is suspended, and the
/// other may be set back, so a deadline has passed once either says so.
#[derive(Clone, Copy)]
pub(super) struct Moment {
    steady: Instant,
    wall: SystemTime,
}

impl Moment {
    pub(super) fn now() -> Self {
        Self { steady: Instant::now(), wall: SystemTime::now() }
    }
}

impl Add<Duration> for Moment {
    type Output = Self;

    fn add(self, later: Duration) -> Self {
        Self { steady: self.steady + later, wall: self.wall + later }
    }
}

/// The deadline, or why the lock was lost before it.
type State = Result<Moment, Error>;

/// The holder's end.
pub(super) struct Tenure(watch::Receiver<State>);

/// The task's end. Dropping it ends the tenure.
pub(super) struct Renewer(watch::Sender<State>);

/// Call it under the channel's lock, so that no renewal follows a look that found it expired.
fn judge(state: &State) -> State {
    match state {
        Ok(deadline) if deadline.steady <= Instant::now() || deadline.wall <= SystemTime::now() => {
            let words = "no heartbeat was answered within half of the lock's timeout";
            Err(Error::new(ErrorKind::Disconnected, words))
        }
        state => state.clone(),
    }
}

impl Renewer {
    pub(super) fn until(deadline: Moment) -> Self {
        Self(watch::Sender::new(Ok(deadline)))
    }

    pub(super) fn tenure(&self) -> Tenure {
        Tenure(self.0.subscribe())
    }

    pub(super) fn deadline(&self) -> Result<Instant, Error> {
        judge(&self.0.borrow()).map(|deadline| deadline.steady)
    }

    /// Moves the deadline or ends the tenure, unless it is over already.
    pub(super) fn update(&self, next: State) {
        self.0.send_modify(|state| *state = judge(state).and(next));
    }
}

impl Tenure {
    pub(super) fn deadline(&self) -> Result<Instant, Error> {
        let deadline = judge(&self.0.borrow())?.steady;
        self.0.has_changed().map(|_| deadline).map_err(|_| ended())
    }

    pub(super) async fn ended(&self) -> Error {
        let mut changes = self.0.clone();
        loop {
            let deadline = match self.deadline() {
                Ok(deadline) => deadline,
                Err(reason) => return reason,
            };
            // A timer fires only once its runtime has had a turn, and other work may come first.
            let is_over = poll_fn(|_| self.deadline().map_or(Poll::Ready(()), |_| Poll::Pending));
            unless(is_over, unless(changes.changed(), alarm(deadline))).await;
        }
    }

    /// Resolves once the task has ended.
    pub(super) async fn abandoned(mut self) {
        while self.0.changed().await.is_ok() {}
    }
}

/// A caller without timers is woken by the task alone. tokio shows their lack only by panicking.
async fn alarm(deadline: Instant) {
    match Handle::try_current().ok().and_then(|_| catch_unwind(|| sleep_until(deadline)).ok()) {
        Some(timer) => timer.await,
        None => pending().await,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_that_the_steady_clock_has_slept_through_counts() {
        let later = Moment::now() + Duration::from_secs(3600);
        assert!(Renewer::until(later).deadline().is_ok());
        assert!(Renewer::until(Moment { wall: SystemTime::now(), ..later }).deadline().is_err());
    }
}
