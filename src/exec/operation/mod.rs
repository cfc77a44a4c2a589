//! One statement's use of a connection, in full view of the pool.

mod marks;
mod pipeline;

use super::{Ask, Caller, Source, Work, acquire, failures};
use crate::base::{Error, ErrorKind, Site};
use crate::contract::{BoxFuture, Driver, Effect, Writes};
use crate::route::Route;
use crate::scope::context;
use crate::server::{Place, StatementTrace, Turn, frame, statement};
use std::fmt;

/// One statement, as a driver's statement method runs it. It comes from `operation` on a
/// [`Pool`](crate::Pool) or a [`Conn`](crate::Conn).
///
/// Its first step checks out if need be, joins the ambient transaction and waits for a turn. It
/// keeps the turn until it is dropped, so do not wait for anything else between steps. The pool
/// sees each step's error. Dropping a step halfway stops it on the server, and fails the savepoint
/// or transaction that it is in.
#[must_use = "an operation does nothing until one of its steps is awaited"]
pub struct Operation<D: Driver> {
    trace: Option<Box<StatementTrace<D>>>,
    // Before `source`, so that the turn is back by the time an unscoped handle ends the lease.
    stage: Stage<D>,
    source: Source<D>,
    ask: Ask<D>,
    on_drop: OnDrop,
    /// The name of its first turn, once its connection's marks have needed that.
    first_turn: u64,
    /// It has had to give a checkout up, which it does only once so that it surely gets on.
    was_released: bool,
    is_pipelined: bool,
}

enum Stage<D: Driver> {
    /// It has no turn, and dropping it harms nothing.
    Idle,
    /// A step is under way, and dropping it fails its transaction.
    Stepping,
    /// It has left a flight, and has the next turn unless others left before it.
    Waiting(Box<Place<D>>),
    /// It has the turn, but the connection needs another look.
    Kept(Turn<D>),
    Ready(Turn<D>),
}

/// What becomes of a step that is dropped inside a transaction.
#[derive(Clone, Copy, PartialEq)]
enum OnDrop {
    Stop,
    RunOn,
}

impl<D: Driver> Operation<D> {
    pub(crate) fn new(source: Source<D>, effect: Effect, site: Site) -> Self {
        let mut ask = Ask::new(site, Work::Statement, effect, Writes::Perhaps);
        ask.is_on_handle = source.conn().is_some();
        Self {
            trace: None,
            stage: Stage::Idle,
            source,
            ask,
            on_drop: OnDrop::Stop,
            first_turn: 0,
            was_released: false,
            is_pipelined: false,
        }
    }

    /// The driver that the pool was built with, whichever server the statement runs on.
    pub fn driver(&self) -> &D {
        &self.source.route().map_or(self.source.pool(), Route::primary).driver
    }

    /// A look at the connection without I/O, as to find a cached statement.
    ///
    /// The next step runs on the same connection. After a [`send`](Self::send), look again.
    pub async fn connection(&mut self) -> Result<&mut D::Connection, Error> {
        let turn = self.begin_step(self.may_share()).await?;
        self.end_step(Some(turn), Ok(()))?;
        Ok(&mut self.turn()?.link()?.connection)
    }

    /// Runs a step that owns its data. Prefer it to [`run`](Self::run).
    ///
    /// It always runs to its end: if its caller stops polling it while a sibling waits, or drops
    /// it, the pool takes it over. So it never blocks a sibling, and the driver's future need not
    /// be cancel-safe.
    ///
    /// Outside a scope, a plain step that is taken over also gives its checkout back, at most once
    /// for each operation. The next step may then run on another connection.
    pub async fn send<T, F>(&mut self, step: F) -> Result<T, Error>
    where
        T: Send + 'static,
        F: for<'c> FnOnce(&'c mut D::Connection) -> BoxFuture<'c, Result<T, D::Error>>
            + Send
            + 'static,
    {
        let turn = self.begin_step(false).await?;
        let Some(conn) = self.source.conn() else { return Err(no_turn(self.ask.site)) };
        let is_own = matches!(self.source, Source::Own(_));
        let is_lone = is_own && self.ask.facts.effect == Effect::Plain && !self.was_released;
        let (turn, result) = statement::run(conn.lease(), is_lone, turn.run_owned(step)).await;
        if turn.is_none() && is_lone && conn.lease().was_released() {
            self.source.start_over();
            self.was_released = true;
        }
        self.end_step(turn, result)
    }

    /// Runs a step that borrows from its caller.
    ///
    /// If nobody polls it, its siblings fail after `lock_timeout`. If it is dropped, the pool
    /// cancels it and pings, or closes the connection where the driver has no ping.
    pub async fn run<T>(
        &mut self,
        step: impl AsyncFnOnce(&mut D::Connection) -> Result<T, D::Error>,
    ) -> Result<T, Error> {
        // Boxed, since a debug build has a dozen copies of this future on the stack for each savepoint.
        let whole = Box::pin(async move {
            let mut turn = self.begin_step(false).await?;
            let result = turn.run_borrowed(step).await;
            self.end_step(Some(turn), result)
        });
        whole.await
    }

    /// Says that the step just [`run`](Self::run) left a stream open on the connection.
    ///
    /// Until [`finish`](Self::finish), the scope's other statements take a second checkout, or fail at once if
    /// they need this connection. Dropping the
    /// operation before then counts as dropping a step.
    pub fn keep_streaming(&mut self) -> Result<(), Error> {
        if let Some(trace) = &mut self.trace {
            trace.go_on();
        }
        if let Some(conn) = self.source.conn().filter(|conn| conn.ticket.tie.is_none()) {
            crate::scope::held::note_stream(&conn.ticket.handle);
        }
        self.turn()?.keep_streaming()
    }

    /// Ends a stream, and shows the pool how it ended.
    pub fn finish<T>(mut self, result: Result<T, D::Error>) -> Result<T, Error> {
        let result = self.turn()?.conclude_now(result);
        self.observe(result.as_ref().err());
        result
    }

    /// Whether the steps so far ran inside one of the pool's transactions, where a failed
    /// step cannot be tried again.
    pub fn in_transaction(&self) -> bool {
        self.ask.frame.is_some()
    }

    fn turn(&mut self) -> Result<&mut Turn<D>, Error> {
        match &mut self.stage {
            Stage::Kept(turn) | Stage::Ready(turn) => Ok(turn),
            Stage::Idle | Stage::Stepping | Stage::Waiting(_) => Err(no_turn(self.ask.site)),
        }
    }

    /// Gets the turn, with the connection ready for use. If it `shares`, that may be a flight's.
    async fn begin_step(&mut self, shares: bool) -> Result<Turn<D>, Error> {
        self.fail_if_dropped();
        self.introduce();
        // One that runs on does no harm if it never runs, unless it writes.
        let runs_on = self.on_drop == OnDrop::RunOn;
        let stage =
            if runs_on && !self.ask.facts.is_writer { Stage::Idle } else { Stage::Stepping };
        self.ask.shares = shares;
        let kept = match std::mem::replace(&mut self.stage, stage) {
            Stage::Ready(turn) if !runs_on && (shares || !turn.is_boarding()) => return Ok(turn),
            earlier => {
                if let Some(trace) = &mut self.trace {
                    trace.begin_wait();
                }
                match earlier {
                    Stage::Ready(turn) | Stage::Kept(turn) => Some(turn),
                    Stage::Waiting(place) => {
                        Some(place.wait().await.map_err(|it| self.refuse(it))?)
                    }
                    Stage::Idle | Stage::Stepping => None,
                }
            }
        };
        let acquired = acquire(&mut self.source, &mut self.ask, kept).await;
        if let Some(trace) = &mut self.trace {
            trace.runs_on(self.source.pool());
        }
        let mut turn = acquired.map_err(|error| self.refuse(error))?;
        if let Some(trace) = &mut self.trace {
            trace.end_wait();
        }
        if runs_on && self.in_transaction() {
            turn.run_on();
            self.stage = Stage::Idle;
        }
        self.record(&mut turn).map_err(|error| self.refuse(error))?;
        Ok(turn)
    }

    /// Finds the user's line, and tells the trace that a step begins.
    fn introduce(&mut self) {
        if self.ask.facts.caller == Caller::Library {
            let frame = self.source.conn().and_then(|conn| conn.ticket.frame.as_ref());
            self.ask.site = context::site().or(frame.map(|it| it.site)).unwrap_or(self.ask.site);
        }
        if let Some(trace) = &mut self.trace {
            trace.begin_step(self.ask.site);
        }
    }

    /// Notes in the session what the step may do.
    fn record(&mut self, turn: &mut Turn<D>) -> Result<(), Error> {
        let link = turn.link()?;
        // A checkout for it alone has no siblings.
        if let Source::Conn(conn) = &self.source
            && self.ask.concerns_siblings(link)
        {
            self.ask.meet_siblings(conn, link, &mut self.first_turn)?;
        }
        // If its caller gives up, the pool sees this step dropped, and need not judge by the time of its return.
        link.has_waited &= !matches!(self.source, Source::Own(_));
        let session = &mut link.session;
        let facts = &self.ask.facts;
        if facts.leftovers.reads_id
            && session.has_id_of_earlier_attempt()
            && let Some(frame) = &self.ask.frame
        {
            let error = id_of_earlier_attempt(self.ask.site);
            frame.fail_all(&error);
            return Err(error);
        }
        if facts.leftovers.makes_id {
            session.record_new_id();
        }
        session.record(facts.effect);
        session.record_writes(facts.writes);
        if facts.has_hidden_state {
            session.record_hidden_state();
        }
        Ok(())
    }

    #[inline]
    fn end_step<T>(&mut self, turn: Option<Turn<D>>, result: Result<T, Error>) -> Result<T, Error> {
        self.stage = match turn {
            Some(turn) if result.is_ok() => Stage::Ready(turn),
            Some(turn) => Stage::Kept(turn),
            None => Stage::Idle,
        };
        self.observe(result.as_ref().err());
        result
    }

    /// Ends a step that never got to run.
    fn refuse(&mut self, error: Error) -> Error {
        self.stage = Stage::Idle;
        self.observe(Some(&error));
        error
    }

    /// Tells those who follow the statement how a step has ended.
    fn observe(&mut self, error: Option<&Error>) {
        if let Some(trace) = &mut self.trace {
            trace.end_step(error);
        }
        if let Some(error) = error.filter(|_| !self.in_transaction()) {
            failures::note(self.source.pool().family, error);
        }
    }

    fn fail_if_dropped(&self) {
        if let (Stage::Stepping, Some(frame)) = (&self.stage, &self.ask.frame) {
            frame.fail(&frame::dropped(self.ask.site));
        }
    }
}

fn no_turn(site: Site) -> Error {
    Error::misuse(format!("the operation at {site} has run no step that could open a stream"))
}

fn id_of_earlier_attempt(site: Site) -> Error {
    let words = format!(
        "the statement at {site} reads the id of an insert from before its transaction, which is running \
         again, and the attempt before may have replaced that id. Read it before the transaction"
    );
    Error::new(ErrorKind::SessionLost, words)
}

impl<D: Driver> Drop for Operation<D> {
    fn drop(&mut self) {
        self.fail_if_dropped();
    }
}

impl<D: Driver> fmt::Debug for Operation<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operation")
            .field("effect", &self.ask.facts.effect)
            .field("site", &self.ask.site.0)
            .finish_non_exhaustive()
    }
}
