//! What surrounds the mounted code in a model: tasks, connections and their owners.
//!
//! Its own records are in `Rc` and `RefCell`. Loom does not see them, so they add no schedules.

mod audit;
mod lease;
mod parts;
mod pool;
mod scope;
mod task;

pub(crate) use lease::{Ending, Lease, Refused};
pub(crate) use parts::Why;
pub(crate) use pool::{CHECKOUT_TIMEOUT, GRACE, Pool};
pub(crate) use scope::Scope;

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::sync::{Arc, Mutex};

const PREEMPTIONS: usize = 3;

/// Runs a model under every schedule within the bound, which `LOOM_MAX_PREEMPTIONS` overrides.
pub(crate) fn explore(model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(PREEMPTIONS);
    builder.check(model);
}

/// Also demands that each outcome occurs and no other does, so that a race is known to be one.
pub(crate) fn explore_outcomes<T: Ord + Debug + Send + 'static>(
    expected: impl IntoIterator<Item = T>,
    model: fn() -> T,
) {
    let seen = Arc::new(Mutex::new(BTreeSet::new()));
    let record = seen.clone();
    explore(move || {
        let outcome = model();
        record.lock().unwrap().insert(outcome);
    });
    assert_eq!(*seen.lock().unwrap(), BTreeSet::from_iter(expected));
}
