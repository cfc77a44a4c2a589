//! A host for the queue, with connections that are only numbers and a clock that a model sets.

use super::audit::Records;
use super::parts::{Connection, Failure, ModelParts, Name, Tether, Why};
use super::task::Task;
use crate::handoff::first_use::{self, Borrower, Claim};
use crate::handoff::queue::{Host, Queue, Refusal};
use crate::machine::lending::{Condition, Grant, Limits, Machine};
use crate::machine::line::WaiterId;
use crate::machine::slots::Stamp;
use crate::machine::time::Time;
use crate::machine::upkeep::Opened;
use crate::machine::{Effects, Job};
use crate::sync::assert_unlocked;
use loom::sync::Notify;
use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

pub(crate) const CHECKOUT_TIMEOUT: Duration = Duration::from_secs(5);
pub(crate) const GRACE: Duration = Duration::from_secs(1);

/// Jobs run at once, on the thread that started them. Each reports back in an event of its own,
/// so other threads can come in between.
#[derive(Clone)]
pub(crate) struct Pool(Rc<World>);

struct World {
    queue: Queue<ModelParts>,
    clock: Cell<Time>,
    records: RefCell<Records>,
    dead: RefCell<BTreeSet<usize>>,
    can_cut: Cell<bool>,
    stalls_next_connect: Cell<bool>,
    stalled_connect: Cell<Option<Stamp>>,
    /// Only while a model runs a keeper, since notifying multiplies the schedules.
    keeper_alarm: RefCell<Option<Rc<Notify>>>,
}

impl Pool {
    pub(crate) fn new(max_size: usize) -> Self {
        Self(Rc::new(World {
            queue: Queue::new(Limits {
                max_size,
                min_idle: 0,
                max_waiters: None,
                checkout_timeout: CHECKOUT_TIMEOUT,
                idle_timeout: None,
                has_ping: true,
                ping_after: None,
                keepalive: None,
            }),
            clock: Cell::default(),
            records: RefCell::default(),
            dead: RefCell::default(),
            can_cut: Cell::new(true),
            stalls_next_connect: Cell::default(),
            stalled_connect: Cell::default(),
            keeper_alarm: RefCell::default(),
        }))
    }

    /// A pool of one connection, which "holder" has.
    pub(crate) fn exhausted() -> (Self, Loan) {
        let pool = Self::new(1);
        let held = pool.take("holder");
        (pool, held)
    }

    /// A full pool whose last caller did not wait, so that the next tries the fast path.
    pub(crate) fn with_idle_connections(count: usize) -> Self {
        let pool = Self::new(count);
        let loans: Vec<Loan> = (0..count).map(|_| pool.take("opener")).collect();
        loans.into_iter().for_each(|loan| _ = loan.release());
        pool.take("opener").release();
        let mut records = pool.0.records.borrow_mut();
        records.arrivals.clear();
        records.served.clear();
        drop(records);
        pool
    }

    pub(crate) fn checkout(&self, who: Name) -> Task<Result<Loan, Why>> {
        let borrower = Alone { pool: self.clone(), who };
        Task::new(async move { borrower.pool.borrow(&borrower).await })
    }

    /// Checks out while no other thread runs, and there is a connection or room for one.
    #[track_caller]
    pub(crate) fn take(&self, who: Name) -> Loan {
        let mut checkout = self.checkout(who);
        match checkout.poll() {
            Poll::Ready(loan) => loan.unwrap(),
            Poll::Pending => checkout.now().unwrap(),
        }
    }

    pub(super) async fn borrow<B: Borrower<Self>>(&self, borrower: &B) -> Result<B::Loan, Why> {
        match first_use::try_now(self, borrower) {
            Ok(loan) => Ok(loan),
            Err(dead) => match first_use::wait(self, borrower, dead).await {
                Ok((loan, _)) => Ok(loan),
                Err(Refusal::Failed(failure)) => Err(failure.0),
                Err(Refusal::Full) => Err(Why::Full),
            },
        }
    }

    pub(super) fn lend(&self, grant: Grant<ModelParts>, who: Name) -> Loan {
        let (id, mut records) = (grant.item.id, self.0.records.borrow_mut());
        assert!(!records.cut.contains(&id), "a connection that was cut is lent again");
        assert_eq!(grant.item.depth, 0, "a connection is lent inside a transaction");
        assert!(records.owners.insert(id, (who, grant.stamp)).is_none(), "two owners");
        records.served.push(who);
        Loan { pool: self.clone(), stamp: grant.stamp, connection: grant.item }
    }

    /// The keeper's work once this much time has passed. Returns when it is next due.
    pub(crate) fn tick_after(&self, elapsed: Duration) -> Time {
        self.apply(|machine, effects| {
            // Under the lock, so that loom orders the clock's change among the other events.
            self.0.clock.set(self.0.clock.get() + elapsed);
            machine.advance(self.0.clock.get());
            machine.time_out(|_| Failure(Why::TimedOut), effects);
        });
        self.apply(|machine, effects| machine.tick(effects))
    }

    /// A keeper that ticks only at the deadlines that it is told of, until `is_done`.
    pub(crate) fn keeper(&self, is_done: fn(Duration) -> bool) -> impl FnOnce() + use<> {
        let (pool, alarm) = (self.clone(), Rc::new(Notify::new()));
        self.0.keeper_alarm.replace(Some(alarm.clone()));
        move || {
            let mut next = pool.tick_after(Duration::ZERO);
            while !is_done(pool.now().since(Time(0))) {
                if next == Time::NEVER {
                    alarm.wait();
                    next = pool.now();
                }
                next = pool.tick_after(next.since(pool.now()));
            }
        }
    }

    pub(crate) fn close(&self) {
        let closed = Failure(Why::Closed);
        self.apply(|machine, effects| machine.close(&closed, effects));
    }

    pub(crate) fn resize(&self, max_size: usize) {
        self.apply(|machine, effects| machine.resize(max_size, effects));
    }

    /// The server drops this connection. Whoever is lent it next finds that out.
    pub(crate) fn kill(&self, connection: usize) {
        self.0.dead.borrow_mut().insert(connection);
    }

    pub(super) fn is_dead(&self, grant: &Grant<ModelParts>) -> bool {
        assert_unlocked("the driver was called");
        self.0.dead.borrow().contains(&grant.item.id)
    }

    /// Applies to connections that open from now on.
    pub(crate) fn set_can_cut(&self, can_cut: bool) {
        self.0.can_cut.set(can_cut);
    }

    /// The next connect hangs until the model ends it.
    pub(crate) fn stall_next_connect(&self) {
        self.0.stalls_next_connect.set(true);
    }

    pub(crate) fn finish_stalled_connect(&self) {
        self.connect(self.0.stalled_connect.take().expect("no connect has begun"));
    }

    pub(crate) fn fail_stalled_connect(&self, rejection: Option<Why>) {
        let stamp = self.0.stalled_connect.take().expect("no connect has begun");
        let rejection = rejection.map(Failure);
        self.apply_now(|machine, effects| {
            self.0.records.borrow_mut().is_backing_off = true;
            machine.connect_failed(stamp, rejection.as_ref(), 0.0, effects);
        });
    }

    #[track_caller]
    pub(crate) fn assert_served_in_order(&self) {
        let records = self.0.records.borrow();
        assert_eq!(records.served, records.arrivals, "someone was served out of turn");
    }

    pub(crate) fn served(&self) -> Vec<Name> {
        self.0.records.borrow().served.clone()
    }

    /// Audits a pool that everyone has left, and returns the ids of its connections.
    pub(crate) fn at_rest(&self) -> Vec<usize> {
        self.apply(|machine, _| self.0.records.borrow().audit_rest(machine));
        self.0.records.borrow().open.iter().copied().collect()
    }

    fn connect(&self, stamp: Stamp) {
        let mut records = self.0.records.borrow_mut();
        records.opened += 1;
        let id = records.opened;
        records.open.insert(id);
        drop(records);
        let opened = Opened { lifetime: None, idle_limit: None, can_cut: self.0.can_cut.get() };
        self.apply_now(|machine, effects| {
            self.0.records.borrow_mut().is_backing_off = false;
            machine.tether(stamp, Tether { connection: id }, effects);
            machine.connected(stamp, Connection { id, depth: 0 }, opened, effects);
        });
    }

    fn free(&self, stamp: Stamp) {
        self.apply(|machine, effects| machine.free(stamp, effects));
    }
}

impl Host for Pool {
    type Parts = ModelParts;

    fn queue(&self) -> &Queue<ModelParts> {
        &self.0.queue
    }

    fn now(&self) -> Time {
        self.0.clock.get()
    }

    fn is_keeper_late(&self) -> bool {
        assert_unlocked("the keeper was asked after");
        false
    }

    fn start(&self, stamp: Stamp, job: Job<ModelParts>) {
        assert_unlocked("a job was started");
        match job {
            Job::Connect if self.0.stalls_next_connect.take() => {
                self.0.stalled_connect.set(Some(stamp));
            }
            Job::Connect => self.connect(stamp),
            Job::Check(connection) => self.give_back(stamp, connection, Condition::Clean),
            Job::Reset(mut connection) => {
                connection.depth = 0;
                self.give_back(stamp, connection, Condition::Clean);
            }
            Job::Close(connection) => {
                self.0.records.borrow_mut().open.remove(&connection.id);
                self.free(stamp);
            }
            Job::Cut(_) => self.free(stamp),
        }
    }

    fn rouse_keeper(&self) {
        assert_unlocked("the keeper was roused");
        let alarm = self.0.keeper_alarm.borrow().clone();
        alarm.inspect(|alarm| alarm.notify());
    }

    fn changed(&self) {
        assert_unlocked("a change was announced");
    }

    /// The shipped `apply`, with an audit before the lock is released.
    fn apply<R>(
        &self,
        event: impl FnOnce(&mut Machine<ModelParts>, &mut Effects<ModelParts>) -> R,
    ) -> R {
        Unaudited(self).apply(|machine, effects| {
            let result = event(machine, effects);
            self.0.records.borrow_mut().audit(machine, effects);
            result
        })
    }
}

/// The only way to call a trait's provided method from its override.
struct Unaudited<'a>(&'a Pool);

impl Host for Unaudited<'_> {
    type Parts = ModelParts;

    fn queue(&self) -> &Queue<ModelParts> {
        self.0.queue()
    }

    fn now(&self) -> Time {
        self.0.now()
    }

    fn is_keeper_late(&self) -> bool {
        self.0.is_keeper_late()
    }

    fn start(&self, stamp: Stamp, job: Job<ModelParts>) {
        self.0.start(stamp, job);
    }

    fn rouse_keeper(&self) {
        self.0.rouse_keeper();
    }

    fn changed(&self) {
        self.0.changed();
    }
}

/// A connection in its owner's hands.
pub(crate) struct Loan {
    pub(super) pool: Pool,
    pub(crate) stamp: Stamp,
    pub(crate) connection: Connection,
}

impl Loan {
    /// Returns the connection's id.
    pub(crate) fn release(self) -> usize {
        let is_clean = self.connection.depth == 0;
        self.give_back(if is_clean { Condition::Clean } else { Condition::Dirty })
    }

    pub(crate) fn give_back(self, condition: Condition) -> usize {
        let id = self.connection.id;
        self.pool.0.records.borrow_mut().owners.remove(&id);
        self.pool.give_back(self.stamp, self.connection, condition);
        id
    }
}

impl Task<Result<Loan, Why>> {
    /// Waits for the connection, gives it straight back, and returns its id.
    pub(crate) fn use_once(self) -> Result<usize, Why> {
        self.finish().map(Loan::release)
    }
}

/// A checkout that shares its wait with nobody.
struct Alone {
    pool: Pool,
    who: Name,
}

impl Borrower<Pool> for Alone {
    type Loan = Loan;

    fn who(&self) -> Name {
        self.who
    }

    fn claim(&self) -> Result<Claim<Loan>, Failure> {
        Ok(Claim::Vacant)
    }

    fn record_wait(&self, _: Option<WaiterId>, _: WaiterId) -> bool {
        true
    }

    fn is_dead(&self, grant: &Grant<ModelParts>) -> bool {
        self.pool.is_dead(grant)
    }

    fn accept(&self, grant: Grant<ModelParts>) -> Option<(Loan, Option<WaiterId>)> {
        Some((self.pool.lend(grant, self.who), None))
    }
}
