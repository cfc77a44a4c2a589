//! One statement's use of a connection, in full view of the pool.

pub(crate) mod failures;
mod observe;
mod read;
mod state;

use crate::driver::{BoxFuture, Effect, Writes, optional};
use crate::lease::{Access, Frame, Hold, Kind, Needs, Purpose, Turn, frame, statement};
use crate::pool::Shared;
use crate::pool::trace::StatementTrace;
use crate::report::Site;
use crate::scope::{Taker, ambient, checkout, held, sessions};
use crate::{Conn, Driver, Error, Session, rt};
use read::Route;
use std::fmt;
use std::mem::ManuallyDrop;
use std::sync::Arc;

/// One statement, as a driver's statement method runs it. It comes from `operation` on a
/// [`Pool`](crate::Pool) or a [`Conn`].
///
/// Its first step checks out if need be, joins the ambient transaction and waits for a turn. It
/// keeps the turn until it is dropped, so do not wait for anything else between steps. The pool
/// sees each step's error. Dropping a step halfway stops it on the server, and fails the savepoint
/// or transaction that it is in.
#[must_use = "an operation does nothing until one of its steps is awaited"]
pub struct Operation<D: Driver> {
    // Before `source`, so that the turn is back by the time an unscoped handle ends the lease.
    turn: Option<Turn<D>>,
    source: Source<D>,
    frame: Option<Arc<Frame>>,
    effect: Effect,
    site: Site,
    /// The declared session, as of its first step.
    session: Option<Session>,
    /// One of the next four is set, or `needs_scope`. The usual statement looks only at this.
    is_special: bool,
    /// `Drop` takes it.
    trace: ManuallyDrop<Option<Box<StatementTrace<D>>>>,
    /// Only inside `on_replica`. `Drop` takes it.
    route: ManuallyDrop<Option<Box<Route<D>>>>,
    /// Its site is a driver's.
    is_for_library: bool,
    runs_on: bool,
    /// It is the pool's own, and runs in no declared session.
    is_internal: bool,
    writes: Writes,
    needs_primary: bool,
    /// It is one of the writers that the driver holds back.
    is_writer: bool,
    reads_state: bool,
    reads_id: bool,
    makes_id: bool,
    /// It makes no sense on a checkout of its own.
    needs_scope: bool,
    may_leave_state: bool,
    /// The checkout exists for this operation alone.
    is_last: bool,
    /// The last step succeeded and kept the turn, so the connection needs no new look.
    is_prepared: bool,
    is_in_step: bool,
    /// It has had to give a checkout up, which it does only once so that it surely gets on.
    was_released: bool,
}

pub(crate) enum Source<D: Driver> {
    Pool(Arc<Shared<D>>),
    Conn(Conn<D>),
}

impl<D: Driver> Operation<D> {
    pub(crate) fn new(source: Source<D>, effect: Effect, site: Site) -> Self {
        Self {
            turn: None,
            source,
            frame: None,
            effect,
            site,
            session: None,
            is_special: false,
            trace: ManuallyDrop::new(None),
            route: ManuallyDrop::new(None),
            is_for_library: false,
            runs_on: false,
            is_internal: false,
            writes: Writes::Perhaps,
            needs_primary: false,
            is_writer: false,
            reads_state: false,
            reads_id: false,
            makes_id: false,
            needs_scope: false,
            may_leave_state: false,
            is_last: false,
            is_prepared: false,
            is_in_step: false,
            was_released: false,
        }
    }

    /// Says that the statement writes, so that [`Driver::wait_to_write`] comes before its checkout.
    pub fn writing(mut self) -> Self {
        self.is_writer = true;
        self
    }

    /// Says that the statement reads what an earlier one left on the connection, as `lastval()`
    /// does. The pool refuses it outside a scope, and in an elastic one that has no connection pinned.
    pub fn reading_state(mut self) -> Self {
        (self.reads_state, self.needs_scope, self.is_special) = (true, true, true);
        self
    }

    /// Says that the statement is for the state that it leaves to later ones, as a `SET` or a `BEGIN`
    /// is, or that it only takes such state away. The pool refuses it outside a scope.
    pub fn only_setting(mut self) -> Self {
        (self.needs_scope, self.is_special) = (true, true);
        self
    }

    /// Lets a step that is dropped inside a transaction leave that unharmed. One from
    /// [`send`](Self::send) runs to its end, unless the transaction is rolled back meanwhile.
    ///
    /// One that had yet to get its turn never runs. So if it [writes](Self::writing), that still
    /// fails the transaction.
    pub fn running_on(mut self) -> Self {
        (self.runs_on, self.is_special) = (true, true);
        self
    }

    /// Says that the steps from now on may leave state which their text does not show, as a
    /// function can. The next one may run on another connection.
    ///
    /// The owner then gets no silent reconnect, an elastic scope is pinned, no replica serves it, and
    /// [`UnlessPlain`](crate::Reset::UnlessPlain) resets. The driver's [`Usage`](crate::driver::Usage)
    /// does not change.
    pub fn mark_hidden_state(&mut self) {
        (self.may_leave_state, self.is_prepared) = (true, false);
        // A checkout for it alone cannot be pinned, so it asks again.
        if let (Source::Conn(conn), true) = (&self.source, self.is_last) {
            (self.turn, self.source) = (None, Source::Pool(conn.lease().pool.clone()));
        }
    }

    /// The pool's driver: the primary's, also if the statement runs on a replica.
    pub fn driver(&self) -> &D {
        self.pool().primary_driver()
    }

    pub(crate) fn internal(mut self) -> Self {
        self.is_internal = true;
        self
    }

    fn pool(&self) -> &Arc<Shared<D>> {
        match &self.source {
            Source::Pool(pool) => pool,
            Source::Conn(conn) => &conn.lease().pool,
        }
    }

    fn leaves_state(&self) -> bool {
        self.effect > Effect::Local || self.may_leave_state
    }

    fn taker(&self) -> Taker {
        match (self.leaves_state(), self.reads_state) {
            (_, true) => Taker::ReadsState,
            (true, false) => Taker::LeavesState,
            (false, false) => Taker::Statement,
        }
    }

    /// A look at the connection without I/O, as to find a cached statement.
    ///
    /// The next step runs on the same connection. After a [`send`](Self::send), look again.
    pub async fn connection(&mut self) -> Result<&mut D::Connection, Error> {
        let turn = self.begin_step().await?;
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
        let turn = self.begin_step().await?;
        let Source::Conn(conn) = &self.source else { return Err(no_turn(self.site)) };
        let is_lone = self.is_last && self.effect == Effect::Plain && !self.was_released;
        let (turn, result) = statement::run(conn.lease(), is_lone, turn.run_owned(step)).await;
        if turn.is_none() && is_lone && conn.lease().was_released() {
            (self.source, self.was_released) = (Source::Pool(conn.lease().pool.clone()), true);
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
        let mut turn = self.begin_step().await?;
        let result = turn.run_borrowed(step).await;
        self.end_step(Some(turn), result)
    }

    /// Says that the step just [`run`](Self::run) left a stream open on the connection.
    ///
    /// Until [`finish`](Self::finish), the scope's other statements fail at once. Dropping the
    /// operation before then counts as dropping a step.
    pub fn keep_streaming(&mut self) -> Result<(), Error> {
        self.trace.iter_mut().for_each(|trace| trace.go_on());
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
        self.frame.as_ref().is_some_and(|frame| frame.kind != Kind::Sandbox)
    }

    fn turn(&mut self) -> Result<&mut Turn<D>, Error> {
        self.turn.as_mut().ok_or_else(|| no_turn(self.site))
    }

    /// Gets the turn, with the connection ready for use.
    async fn begin_step(&mut self) -> Result<Turn<D>, Error> {
        self.fail_if_dropped();
        self.is_in_step = true;
        if self.is_special {
            self.begin_special_step()?;
        }
        if let Some(turn) = self.turn.take_if(|_| self.is_prepared) {
            return Ok(turn);
        }
        if self.pool().prepares_each_turn() && !self.is_internal {
            if self.session.is_none() {
                let session = sessions::for_use(self.pool(), self.site);
                self.session = session.map_err(|error| self.refused(error))?;
            }
            if self.is_read() {
                return Box::pin(self.take_read_turn()).await;
            }
        }
        let is_raw = self.effect == Effect::Unknown && optional::prepares_for_lock::<D>();
        let mut is_simple = self.turn.is_none() && !self.is_special && !is_raw;
        if let Source::Pool(pool) = &self.source {
            // Known before the first await, in case the step is dropped there.
            self.frame = ambient::frame(pool.family);
            if self.is_writer {
                let allowed = Box::pin(held::wait_to_write(pool)).await;
                if let Err(error) = allowed {
                    return Err(self.refused(error));
                }
            }
            let conn =
                checkout::conn(pool, self.site, self.taker()).for_library(self.is_for_library);
            let conn = match conn.await {
                Ok(conn) => conn,
                Err(error) => return Err(self.refused(error)),
            };
            // A scope would have a handle too.
            self.is_last = Arc::strong_count(&conn.handle) == 1;
            is_simple &= conn.tie.is_none();
            self.source = Source::Conn(conn);
        } else if let Source::Conn(conn) = &self.source {
            is_simple &= conn.is_simple();
        }
        let hold =
            Hold { site: self.site, task: rt::task_id(), purpose: Purpose::Statement, depth: 0 };
        if let (Source::Conn(conn), None, true) = (&self.source, &self.frame, is_simple)
            && let Some(link) = conn.lease().try_take(hold)
        {
            return self.record(Turn::new(conn.lease(), Some(link), None, hold));
        }
        let turn = Box::pin(self.take_turn()).await?;
        self.record(turn)
    }

    #[cold]
    fn begin_special_step(&mut self) -> Result<(), Error> {
        self.introduce();
        self.check_scope().map_err(|error| self.refused(error))?;
        if self.runs_on {
            (self.is_prepared, self.is_in_step) = (false, self.is_writer);
        }
        Ok(())
    }

    /// The way to a turn for any but the simplest statement.
    async fn take_turn(&mut self) -> Result<Turn<D>, Error> {
        if let (Source::Conn(conn), None) = (&self.source, &self.turn) {
            self.label(conn);
        }
        let mut turn = self.wait_for_turn().await.map_err(|error| self.refused(error))?;
        self.trace.iter_mut().for_each(|trace| trace.has_turn());
        if self.runs_on && self.in_transaction() {
            turn.run_on();
            self.is_in_step = false;
        }
        Ok(turn)
    }

    /// Finds the transaction that the statement belongs to, and a turn in it: its own, if it can.
    async fn wait_for_turn(&mut self) -> Result<Turn<D>, Error> {
        let (Source::Conn(conn), kept) = (&self.source, self.turn.take()) else {
            return Err(no_turn(self.site));
        };
        self.frame = conn.frame(self.site)?;
        if let (Some(frame), Effect::TransactionControl) = (&self.frame, self.effect) {
            let (here, there) = (self.site, frame.site);
            return Err(Error::misuse(format!(
                "the statement at {here} would begin or end a transaction inside the one begun at {there}. Nest transaction() instead, and return Err to roll back"
            )));
        }
        if self.effect == Effect::TransactionControl && conn.lease().pool.sandbox.is_some() {
            return Err(Error::misuse(format!(
                "the statement at {} would begin or end a transaction in a sandbox, which is one itself. Use transaction()",
                self.site
            )));
        }
        if self.leaves_state() {
            conn.pin_for_good(&self.frame, self.site)?;
        }
        let effect =
            self.effect.max(if self.may_leave_state { Effect::Session } else { Effect::Plain });
        let access = Access {
            read: self.route.as_ref().map(|route| route.read.need),
            may_write: self.writes > Writes::No,
            seems_to_read: self.writes == Writes::Unlikely,
            leaves_state: self.leaves_state(),
            is_internal: self.is_internal,
        };
        let needs = Needs::of(effect, self.session.clone());
        let needs = needs.with_access(access, &conn.lease().pool, self.frame.is_some());
        if let Some(kept) = kept
            && let Some(turn) = kept.prepare(&needs).await?
        {
            return Ok(turn);
        }
        conn.lease().take_turn(&self.frame, self.site, Purpose::Statement, needs).await
    }

    #[inline(always)]
    fn record(&self, mut turn: Turn<D>) -> Result<Turn<D>, Error> {
        let session = &mut turn.link()?.session;
        if self.reads_id && session.lacks_own_id && self.in_transaction() {
            return Err(self.id_of_earlier_attempt());
        }
        session.lacks_own_id &= !self.makes_id;
        session.record(self.effect);
        session.usage.has_written |= self.writes >= Writes::Perhaps;
        if self.may_leave_state {
            session.record_hidden_state();
        }
        if self.is_last {
            turn.announce_last_use();
        }
        Ok(turn)
    }

    fn end_step<T>(&mut self, turn: Option<Turn<D>>, result: Result<T, Error>) -> Result<T, Error> {
        (self.turn, self.is_prepared, self.is_in_step) = (turn, result.is_ok(), false);
        if result.is_err() || self.is_special {
            self.observe(result.as_ref().err());
        }
        result
    }

    fn fail_if_dropped(&self) {
        if let Some(frame) = self.frame.as_ref().filter(|_| self.is_in_step) {
            frame.fail(&frame::dropped(self.site));
        }
    }
}

fn no_turn(site: Site) -> Error {
    Error::misuse(format!("the operation at {site} has run no step that could open a stream"))
}

impl<D: Driver> Drop for Operation<D> {
    #[inline(always)]
    fn drop(&mut self) {
        #[inline(never)]
        fn end<D: Driver>(operation: &mut Operation<D>) {
            operation.fail_if_dropped();
            drop((operation.trace.take(), operation.route.take()));
        }
        if self.is_special || self.is_in_step {
            end(self);
        }
    }
}

impl<D: Driver> fmt::Debug for Operation<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operation")
            .field("effect", &self.effect)
            .field("site", &self.site.0)
            .finish_non_exhaustive()
    }
}

impl<D: Driver> Conn<D> {
    /// Runs one operation on the driver's connection: `conn.run(async |raw| ..)`.
    ///
    /// Unlike under [`lock`](Self::lock), the pool sees the error, so a transaction can be retried.
    /// It cannot see what was run, so the session no longer counts as plain. The closure must not
    /// ask the pool for this connection again.
    ///
    /// Cancelling stops the operation on the server, and fails the transaction that it is in.
    #[track_caller]
    pub fn run<T, F>(&self, operation: F) -> impl Future<Output = Result<T, Error>> + use<D, T, F>
    where
        F: AsyncFnOnce(&mut D::Connection) -> Result<T, D::Error>,
    {
        let mut steps = self.operation(Effect::Unknown).traced(String::new);
        async move { steps.run(operation).await }
    }

    /// Starts a statement on this connection. For authors of drivers.
    #[track_caller]
    pub fn operation(&self, effect: Effect) -> Operation<D> {
        Operation::new(Source::Conn(self.clone()), effect, Site::caller())
    }
}
