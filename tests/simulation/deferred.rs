//! A reset and transaction steps that the driver has put off, and how they reach the server.

use crate::chance;
use crate::network::{Fate, Network};
use crate::server::{DbError, Request, SessionId};
use crate::verdict::{ensure, trace};
use scopepool::driver::Step;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Defers {
    /// Until the pool asks for a flush.
    UntilFlush,
    /// What is deferred goes in front of the next request.
    UntilRequest,
}

#[derive(Default)]
pub struct Deferred {
    pub reset: bool,
    pub has_reset_failed: bool,
    /// It has been offered a step, so the pool knows how to flush.
    pub has_had_step: bool,
    pub steps: Vec<Step>,
    /// A step has failed, so only a rollback of the whole works.
    pub is_refused: bool,
}

impl Deferred {
    pub fn take_step(&mut self, step: Step) -> bool {
        self.has_had_step = true;
        let opening = self.steps.iter().rposition(|unsent| match (*unsent, step) {
            (Step::Begin { .. }, Step::Commit | Step::Rollback) => true,
            (
                Step::Savepoint { depth, .. },
                Step::Release { depth: ended, .. } | Step::RollbackTo { depth: ended, .. },
            ) => depth == ended,
            _ => false,
        });
        match (step, opening) {
            _ if self.is_refused => return false,
            (_, Some(at)) => self.steps.truncate(at),
            (Step::Begin { .. } | Step::Savepoint { .. } | Step::Release { .. }, None) => {
                self.steps.push(step);
            }
            _ => return false,
        }
        true
    }
}

impl Network {
    /// Sends what goes in front of `request`, which must not run if this fails.
    pub async fn run_front(&self, id: SessionId, request: &Request) -> Result<(), DbError> {
        {
            let state = &mut *self.state();
            let deferred = &mut state.wires[id].deferred;
            match request {
                Request::Ping => return Ok(()),
                Request::Step(Step::Rollback) | Request::Reset => {
                    (deferred.steps, deferred.is_refused) = (Vec::new(), false);
                }
                Request::Step(_) if deferred.is_refused => return Err(DbError::Failed),
                _ => {}
            }
            let is_behind = deferred.reset || !deferred.steps.is_empty();
            let may_carry =
                matches!(request, Request::Step(_) | Request::Declare(_) | Request::Reset)
                    || state.defers == Some(Defers::UntilRequest);
            ensure!(may_carry || !is_behind, "session {id} gets {request:?} before a flush");
        }
        if std::mem::take(&mut self.state().wires[id].deferred.reset) {
            self.run_in_front(id, &Request::Reset).await.map_err(|error| {
                self.state().wires[id].deferred.has_reset_failed = error != DbError::Lost;
                DbError::Lost
            })?;
        }
        loop {
            let next = self.state().wires[id].deferred.steps.first().copied();
            let Some(step) = next else { return Ok(()) };
            let result = self.run_in_front(id, &Request::Step(step)).await;
            let deferred = &mut self.state().wires[id].deferred;
            result.inspect_err(|_| deferred.is_refused = true)?;
            deferred.steps.remove(0);
        }
    }

    async fn run_in_front(&self, id: SessionId, request: &Request) -> Result<(), DbError> {
        // Failures are common here, since few requests have a front.
        let is_refused = chance::is_faulty() || chance::is_faulty();
        let fate = if is_refused { Fate::Refused(DbError::Failed) } else { Fate::draw() };
        let reply = self.run(id, request, fate).await;
        trace!("session {id}: {request:?} in front is {fate:?}, and gives {reply:?}");
        reply.map(drop)
    }

    /// Sends a deferred reset by itself, unless a request comes first.
    pub async fn reset_alone(self, id: SessionId) {
        chance::wait(chance::millis(&[1, 5, 60])).await;
        let state = &mut *self.state();
        let wire = &mut state.wires[id];
        if wire.is_dead || !wire.is_idle() || !std::mem::take(&mut wire.deferred.reset) {
            return;
        }
        trace!("session {id}: the reset goes alone");
        if chance::is_faulty() {
            (wire.deferred.has_reset_failed, wire.is_known_dead) = (true, true);
            wire.kill();
            state.server.end_session(id);
        } else {
            _ = state.server.execute(id, &Request::Reset);
        }
    }
}
