//! What a driver's connections know of the database together, and for how long that holds.

use super::catalog::{Catalog, Look};
use crate::driver::Writes;
use crate::drivers::sql::{Reading, Traces, Traits, called_functions, trace};
use parking_lot::Mutex;
use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use tokio::time::Instant;

/// Another client may have changed the schema, so nothing is trusted for longer.
const TRUSTED_FOR: Duration = Duration::from_secs(30);
/// The same for a replica that may be about to replay a change.
const REPLICA_TRUSTED_FOR: Duration = Duration::from_secs(1);
const MOST_NAMES: usize = 4096;
const UNDEFINED_FUNCTION: &str = "42883";

/// Whatever was cached under another one may be wrong.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Generation {
    changes: u64,
    period: u64,
}

pub(crate) struct Schema {
    born: Instant,
    /// How often DDL has passed through the driver.
    changes: AtomicU64,
    /// The period after which the last of it has surely reached a replica, or has aged out.
    settles_in: AtomicU64,
    catalog: Mutex<Arc<Catalog>>,
    of_replica: Mutex<Option<(Arc<Catalog>, Instant)>>,
    /// Called names that were looked for, and are no function of the user's.
    foreign: Mutex<HashSet<String>>,
    /// Those that were called out of the statement methods' sight, and wait for a look.
    unasked: Mutex<HashSet<String>>,
}

impl Default for Schema {
    fn default() -> Self {
        let (changes, settles_in, catalog, foreign) = Default::default();
        Self {
            born: Instant::now(),
            changes,
            settles_in,
            catalog,
            foreign,
            of_replica: Mutex::default(),
            unasked: Mutex::default(),
        }
    }
}

impl Schema {
    pub(crate) fn generation(&self) -> Generation {
        let period = self.born.elapsed().as_secs() / TRUSTED_FOR.as_secs();
        Generation { changes: self.changes.load(Ordering::Acquire), period }
    }

    pub(crate) fn note_change(&self) {
        self.changes.fetch_add(1, Ordering::AcqRel);
        self.settles_in.store(self.generation().period + 2, Ordering::Release);
    }

    /// Whether a replica may yet have to replay a change, so that nothing may be cached there.
    pub(crate) fn has_just_changed(&self) -> bool {
        self.generation().period < self.settles_in.load(Ordering::Acquire)
    }

    /// A function that is missing now is about to be created.
    pub(crate) fn note_error(&self, sqlstate: Option<&str>) {
        if sqlstate == Some(UNDEFINED_FUNCTION) {
            self.foreign.lock().clear();
        }
    }

    pub(crate) fn catalog(&self) -> Arc<Catalog> {
        self.catalog.lock().clone()
    }

    pub(crate) fn is_current(&self, catalog: &Catalog) -> bool {
        catalog.generation == Some(self.generation())
    }

    /// Whether DDL has passed through since the catalog was read, if it ever was.
    pub(crate) fn has_outdated(&self, catalog: &Catalog) -> bool {
        let changes = self.changes.load(Ordering::Acquire);
        catalog.generation.is_none_or(|generation| generation.changes != changes)
    }

    /// The names that a text calls and that no look has been made for.
    pub(crate) fn new_names(&self, catalog: &Catalog, sql: &str) -> Vec<String> {
        let (mut names, foreign) = (called_functions(sql), self.foreign.lock());
        names.retain(|name| !catalog.has_function(name) && !foreign.contains(name));
        names
    }

    pub(crate) fn catalog_of_replica(&self) -> Option<Arc<Catalog>> {
        let (catalog, as_of) = self.of_replica.lock().clone()?;
        (as_of.elapsed() < REPLICA_TRUSTED_FOR && self.is_current(&catalog)).then_some(catalog)
    }

    pub(crate) fn keep_of_replica(&self, look: Look) -> Arc<Catalog> {
        self.of_replica.lock().insert((Arc::new(look.finish()), Instant::now())).0.clone()
    }

    /// Takes the result of a look, which was made for `names` too.
    pub(crate) fn keep(&self, look: Look, names: Vec<String>) -> Arc<Catalog> {
        let catalog = Arc::new(look.finish());
        let mut foreign = self.foreign.lock();
        if foreign.len() > MOST_NAMES {
            foreign.clear();
        }
        foreign.extend(names);
        drop(foreign);
        let mut kept = self.catalog.lock();
        if catalog.generation >= kept.generation {
            *kept = catalog.clone();
        }
        catalog
    }

    #[cfg(test)]
    pub(crate) fn of_empty_database() -> Self {
        let schema = Self::default();
        schema.keep(Look::new(schema.generation()), Vec::new());
        schema
    }

    /// Says whether a text calls a name that is new, which the next look then covers.
    pub(crate) fn ask_later(&self, catalog: &Catalog, sql: &str) -> bool {
        let (names, mut unasked) = (self.new_names(catalog, sql), self.unasked.lock());
        let is_new = !names.is_empty();
        if unasked.len() < MOST_NAMES {
            unasked.extend(names);
        }
        is_new
    }

    pub(crate) fn take_unasked(&self) -> Vec<String> {
        Vec::from_iter(self.unasked.lock().drain())
    }

    /// Whether the catalog should be read again.
    pub(crate) fn is_due(&self) -> bool {
        !self.is_current(&self.catalog()) || !self.unasked.lock().is_empty()
    }
}

/// What a text does by itself, and what the code that it reaches may do.
pub(crate) fn traces(sql: &str, reading: Reading, catalog: &Catalog) -> (Traces, Traits) {
    let is_writing = reading.access > Writes::Unlikely;
    let (mut reached, mut runs_code) = (Traits::empty(), false);
    let own = trace(sql, &mut |name, is_called| {
        runs_code = true;
        reached |= catalog.of(name, is_called, is_writing);
    });
    if runs_code {
        reached |= catalog.of_any(is_writing);
        // A batch may define the function that it calls.
        let is_new = own.traits.contains(Traits::DEFINES) && reading.calls != 0;
        if is_new || (catalog.is_hidden && may_reach_code(reading)) {
            reached |= Traits::UNREAD | Traits::WRITES;
        }
    }
    if (own.traits | reached).contains(Traits::EVALUATES | Traits::QUOTES_DDL) {
        reached |= Traits::DEFINES;
    }
    (own, reached)
}

/// Whether a text has a call, or a write that could fire a trigger.
pub(crate) fn may_reach_code(reading: Reading) -> bool {
    reading.calls != 0 || reading.access > Writes::Unlikely
}
