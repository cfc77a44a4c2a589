//! A step that may be sent before the steps of its owner's other statements have ended.

use super::{OnDrop, Operation, Stage, no_turn};
use crate::base::Error;
use crate::contract::{Driver, Effect, Role};
use crate::exec::{Source, StateUse};
use crate::server::{Landed, statement};
use scopeguard::{ScopeGuard, guard};

impl<D: Driver> Operation<D> {
    /// Says that the statement is to run by [`pipeline`](Self::pipeline), if it can.
    ///
    /// [`connection`](Self::connection) may then show a connection that has other statements under way.
    /// A [`send`](Self::send) or a [`run`](Self::run) waits until those have ended, and may get another
    /// connection.
    pub fn pipelined(mut self) -> Self {
        self.is_pipelined = true;
        self
    }

    /// Runs a step that may travel in one flight with its owner's other plain statements. Each of those
    /// has the same session and transaction.
    ///
    /// `start` must have queued the request when it returns, and gives the future of its answer. The pool
    /// polls those futures one after the other, drops one that it has given up on, and hands each
    /// output to `finish`. `size` is about how many bytes the request has.
    ///
    /// `None` says that the step has had no effect: look at the [connection](Self::connection) again, and
    /// repeat it. That keeps its place in the order.
    ///
    /// It runs to its end as a [`send`](Self::send) does. One that is dropped is cancelled when the server
    /// has come to it. If that hits a later one outside a transaction, which shows as SQLSTATE 57014,
    /// that one gets `None`.
    pub async fn pipeline<T, R, A>(
        &mut self,
        size: usize,
        start: impl FnOnce(&mut D::Connection, Role) -> A + Send + 'static,
        finish: impl FnOnce(&mut D::Connection, R) -> Result<T, D::Error> + Send + 'static,
    ) -> Option<Result<T, Error>>
    where
        T: Send + 'static,
        R: Send + 'static,
        A: Future<Output = R> + Send + 'static,
    {
        if !self.may_share() || matches!(self.source, Source::Own(_)) {
            let alone = self.send(|raw| {
                let answer = start(raw, Role::Alone);
                Box::pin(async move {
                    let answer = answer.await;
                    finish(raw, answer)
                })
            });
            return Some(alone.await);
        }
        let mut turn = match self.begin_step(true).await {
            Ok(turn) => turn,
            Err(error) => return Some(Err(error)),
        };
        let Some(conn) = self.source.conn() else { return Some(Err(no_turn(self.ask.site))) };
        let (lease, is_boarding) = (conn.lease(), turn.is_boarding());
        let Some(size) = (if is_boarding { turn.room_for(size) } else { Some(0) }) else {
            self.stage = Stage::Waiting(turn.step_back());
            return None;
        };
        turn.begin_shared_call();
        let answer = match turn.link() {
            Ok(link) => {
                start(&mut link.connection, if is_boarding { Role::Follower } else { Role::Leader })
            }
            Err(error) => return Some(self.end_step(Some(turn), Err(error))),
        };
        let (turn, landed) = if is_boarding {
            let (name, landed) = turn.follow(size, answer, finish);
            let name = guard(name, |name| lease.drop_follower(name));
            let landed = landed.await;
            ScopeGuard::into_inner(name);
            (None, Ok(landed))
        } else {
            let needs = self.ask.needs(&lease.pool, self.ask.frame.as_deref());
            statement::run(lease, false, turn.lead(needs, answer, finish)).await
        };
        let Landed { result, place } =
            landed.unwrap_or_else(|error| Landed { result: Some(Err(error)), place: None });
        let result = match result {
            Some(result) => Some(self.end_step(turn, result)),
            None => {
                self.stage = turn.map_or(Stage::Idle, Stage::Kept);
                None
            }
        };
        if let Some(place) = place {
            self.stage = Stage::Waiting(place);
        }
        result
    }

    /// Whether nothing that it does could change what a statement behind it is sent with.
    pub(super) fn may_share(&self) -> bool {
        let facts = &self.ask.facts;
        self.is_pipelined
            && self.on_drop == OnDrop::Stop
            && facts.effect == Effect::Plain
            && facts.state == StateUse::Independent
            && !facts.has_hidden_state
            && !facts.change.is_any()
    }
}
