//! What the models share: a fake server, tasks that are polled by hand, and the checks.
//!
//! Loom does not see their records, so those add no schedules.

mod db;
mod group;
mod server;
mod task;

pub(crate) use crate::base::ErrorKind::*;
pub(crate) use crate::rt::advance;
pub(crate) use crate::scope::{Lent, Scope, lend, scope, urgent};
pub(crate) use db::{
    CHECKOUT_TIMEOUT, CLAIM_WITHIN, Db, GRACE, Statements, guard, id, statements, turn,
};
pub(crate) use group::Tenants;
pub(crate) use server::{Failure, Server, server};
pub(crate) use task::Task;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fmt::Debug;
use std::sync::{Arc, Mutex};

const PREEMPTIONS: usize = 3;
/// In words. Loom's default is too small for a debug build of the real code.
const STACK: usize = 0x10000;

type Work = Box<dyn FnOnce()>;

thread_local! {
    /// A model's threads all run on one of the system's, so their work need not be `Send`.
    static STARTING: RefCell<Vec<Option<Work>>> = const { RefCell::new(Vec::new()) };
    static VIOLATION: RefCell<Option<String>> = const { RefCell::new(None) };
}

/// Fails the model at its end. A panic would not do, since the pool catches some.
pub(crate) fn violate(violation: String) {
    VIOLATION.with_borrow_mut(|first| _ = first.get_or_insert(violation));
}

pub(crate) fn spawn<T: 'static>(work: impl FnOnce() -> T + 'static) -> Thread<T> {
    let result = std::rc::Rc::new(RefCell::new(None));
    let sink = result.clone();
    let index = STARTING.with_borrow(Vec::len);
    STARTING
        .with_borrow_mut(|all| all.push(Some(Box::new(move || _ = sink.replace(Some(work()))))));
    let run = move || STARTING.with_borrow_mut(|all| all[index].take()).unwrap()();
    Thread(loom::thread::Builder::new().stack_size(STACK).spawn(run).unwrap(), result)
}

pub(crate) struct Thread<T>(loom::thread::JoinHandle<()>, std::rc::Rc<RefCell<Option<T>>>);

impl<T> Thread<T> {
    pub(crate) fn join(self) -> T {
        self.0.join().unwrap();
        self.1.take().unwrap()
    }
}

/// Runs a model under every schedule within the bound, which `LOOM_MAX_PREEMPTIONS` overrides.
pub(crate) fn explore(model: fn()) {
    explore_outcomes([()], model);
}

/// Also demands that each outcome occurs and no other does, so that a race is known to be one.
pub(crate) fn explore_outcomes<T: Ord + Debug + Send + 'static>(
    expected: impl IntoIterator<Item = T>,
    model: fn() -> T,
) {
    let seen = Arc::new(Mutex::new(BTreeSet::new()));
    let record = seen.clone();
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(PREEMPTIONS);
    builder.max_branches = 10_000;
    // What a failed model leaves behind must not be dropped outside loom.
    scopeguard::defer!(reset());
    builder.check(move || {
        reset();
        let outcome = spawn(model).join();
        assert_eq!(VIOLATION.take(), None);
        record.lock().unwrap().insert(outcome);
    });
    assert_eq!(*seen.lock().unwrap(), BTreeSet::from_iter(expected));
}

fn reset() {
    crate::rt::reset();
    server::reset();
    STARTING.take().into_iter().for_each(std::mem::forget);
}
