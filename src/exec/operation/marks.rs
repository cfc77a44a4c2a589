//! What a driver can tell the pool of a statement, besides its effect.

use super::{OnDrop, Operation, Stage};
use crate::base::{Error, ErrorKind};
use crate::contract::{Driver, Writes};
use crate::exec::{Caller, Source, StateUse};
use crate::route::is_read;
use crate::server::StatementTrace;

impl<D: Driver> Operation<D> {
    /// Says that the statement writes, so that [`Driver::wait_to_write`] comes before its checkout.
    pub fn writing(mut self) -> Self {
        self.ask.facts.is_writer = true;
        self
    }

    /// Says that the statement reads what an earlier one left on the connection, as `lastval()`
    /// does. The pool refuses it outside a scope, and in an elastic one that has no connection pinned.
    pub fn reading_state(mut self) -> Self {
        self.ask.facts.state = StateUse::Reads;
        self
    }

    /// Says that the statement is for the state that it leaves to later ones, as a `SET` or a `BEGIN`
    /// is, or that it only takes such state away. The pool refuses it outside a scope.
    pub fn only_setting(mut self) -> Self {
        self.ask.facts.state = self.ask.facts.state.max(StateUse::OnlySets);
        self
    }

    /// Lets a step that is dropped inside a transaction leave that unharmed. One from
    /// [`send`](Self::send) runs to its end, unless the transaction is rolled back meanwhile.
    ///
    /// One that had yet to get its turn never runs. So if it [writes](Self::writing), that still
    /// fails the transaction.
    pub fn running_on(mut self) -> Self {
        self.on_drop = OnDrop::RunOn;
        self
    }

    /// Says that a library has made the call, so that its line tells the user nothing. The pool
    /// then names the scope's line and the current `tracing` span.
    pub fn for_library(mut self) -> Self {
        self.ask.facts.caller = Caller::Library;
        self
    }

    pub(crate) fn internal(mut self) -> Self {
        self.ask.facts.caller = Caller::Pool;
        self
    }

    /// Has the statement show in traces, in metrics and in the slow-statement log. `text` is called only if
    /// one of those is on, and must leave out every value. Its first word names the operation.
    pub fn traced(mut self, text: impl FnOnce() -> String) -> Self {
        self.trace = StatementTrace::new(self.source.pool(), text);
        self
    }

    /// Names a [`traced`](Self::traced) operation whose first word would mislead.
    #[cfg(feature = "redis")]
    pub(crate) fn named(mut self, name: &str) -> Self {
        if let Some(trace) = &mut self.trace {
            trace.operation = name.to_owned();
        }
        self
    }

    /// Has the trace show a failure that the step has returned as a value.
    #[cfg(feature = "redis")]
    pub(crate) fn trace_failure(&mut self, find: impl FnOnce() -> Option<D::Error>) {
        if let Some(trace) = &mut self.trace
            && let Some(error) = find()
        {
            trace.end_step(Some(&self.source.pool().driver_error(ErrorKind::Statement, "", error)));
        }
    }

    /// Says that the steps from now on may leave state which their text does not show, as a
    /// function can. The next one may run on another connection.
    ///
    /// The owner then gets no silent reconnect, an elastic scope is pinned, no replica serves it, and
    /// [`UnlessPlain`](crate::Reset::UnlessPlain) resets. The driver's [`Usage`](crate::driver::Usage)
    /// does not change.
    pub fn mark_hidden_state(&mut self) {
        self.ask.facts.has_hidden_state = true;
        self.look_again();
        // A checkout for it alone cannot be pinned, so it asks again.
        if matches!(self.source, Source::Own(_)) {
            self.start_over();
        }
    }

    /// Says whether the steps from now on write. The default is [`Perhaps`](Writes::Perhaps).
    pub fn mark_writes(&mut self, writes: Writes) {
        if writes > self.ask.facts.writes {
            self.look_again();
        }
        self.ask.facts.writes = writes;
    }

    /// Says that no replica may serve the steps from now on, as for a lock that all clients must take on one server.
    pub fn mark_for_primary(&mut self) {
        if self.ask.reading.is_some() {
            self.look_again();
        }
        self.ask.facts.needs_primary = true;
    }

    /// Says what the statement leaves that another handle to its connection could notice.
    #[cfg(any(feature = "postgres", feature = "mysql", feature = "redis", feature = "sqlite"))]
    pub(crate) fn mark_change(&mut self, change: crate::contract::StateChange) {
        self.ask.facts.change = change;
    }

    #[cfg(any(feature = "postgres", feature = "mysql", feature = "sqlite"))]
    pub(crate) fn mark_leftovers(&mut self, leftovers: crate::contract::Leftovers) {
        self.ask.facts.leftovers = leftovers;
    }

    /// Whether it may go to a replica, and so to another server if that one fails.
    pub fn may_use_replica(&self) -> bool {
        let pool = self.source.pool();
        pool.duty.is_shared() && (self.ask.reading.is_some() || is_read(pool))
    }

    /// Says whether a statement that has failed should be sent again, from its first step. That is
    /// so for a read inside [`on_replica`](crate::Pool::on_replica) that died with its server or met
    /// a conflict there. The next step then goes to another.
    ///
    /// Do not ask once the caller has had any of its rows.
    pub fn run_again(&mut self, error: &Error) -> bool {
        let moves_on = self.ask.moves_on(&self.source, error);
        if moves_on {
            self.start_over();
        }
        moves_on
    }

    /// Fails if the owner's earlier statements may have run on another connection: it has lost one, or
    /// its scope is elastic.
    ///
    /// Call it after a step, for a statement that [reads state](Self::reading_state) which this
    /// connection may lack.
    pub fn check_same_connection(&self) -> Result<(), Error> {
        let Some(conn) = self.source.conn() else { return Ok(()) };
        let words = || {
            format!(
                "the statement at {} reads what an earlier one left on its connection",
                self.ask.site
            )
        };
        match conn.lease().earlier_loss() {
            Some(loss) => Err(loss.leads_to(ErrorKind::SessionLost, words())),
            None if conn.ticket.tie.is_some() => Err(Error::misuse(format!(
                "{}, but in this elastic scope that one had another connection. Put both in one \
                 transaction or in one scopepool::scope()",
                words()
            ))),
            None => Ok(()),
        }
    }

    /// Has the next step ready the turn anew.
    fn look_again(&mut self) {
        self.stage = match std::mem::replace(&mut self.stage, Stage::Idle) {
            Stage::Ready(turn) => Stage::Kept(turn),
            other => other,
        };
    }

    fn start_over(&mut self) {
        if !matches!(self.stage, Stage::Stepping) {
            self.stage = Stage::Idle;
        }
        self.first_turn = 0;
        self.source.start_over();
    }
}
