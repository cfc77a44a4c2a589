//! What a driver's connections know of each database together, and for how long that holds.
//!
//! A lost connection cannot be asked what it wrote or set, so this must be known before. It is read
//! between owners, and what has not been read yet counts as the worst.

use super::error::MySqlError;
use super::facts::{Facts, NOT_THE_SERVERS};
use super::session::column;
use crate::driver::Writes;
use crate::drivers::sql::{Reading, names};
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Row};
use parking_lot::Mutex;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Another client may have made a table or a trigger.
const TRUSTED_FOR: Duration = Duration::from_secs(60);
/// Old facts stand while one connection asks for new ones, and for this long if it never answers.
const CLAIMED_FOR: Duration = Duration::from_secs(5);
/// How many databases one refresh reads, so that no caller pays for all the others.
const MOST_AT_ONCE: usize = 4;
/// Raw code may write to any database. Past this many, they are not all read for its sake.
const FEW_DATABASES: usize = 16;
/// Stands for the session's own database, or for all if it has none.
const HOME: &str = "";

#[derive(Default)]
pub(super) struct Catalog(Mutex<Known>);

#[derive(Default)]
struct Known {
    /// How often DDL has passed through the driver.
    changes: u64,
    /// Every database that the account can see.
    databases: HashMap<String, Entry>,
    /// Those that statements have reached, and whose facts are missing or old.
    wanted: Vec<String>,
}

#[derive(Default)]
struct Entry {
    facts: Option<(Arc<Facts>, Instant)>,
    is_wanted: bool,
    claimed_at: Option<Instant>,
}

/// What a statement may do through the tables and programs that it reaches.
#[derive(Clone, Copy, Default)]
pub(super) struct Reach {
    pub(super) leaves_state: bool,
    /// A rollback might not undo a write.
    pub(super) keeps_writes: bool,
}

impl Reach {
    pub(super) const WORST: Self = Self { leaves_state: true, keeps_writes: true };
}

impl Catalog {
    /// Whether a refresh would ask the server.
    pub(super) fn is_due(&self) -> bool {
        let known = self.0.lock();
        !known.wanted.is_empty() || known.databases.get(HOME).is_none_or(Entry::is_due)
    }

    pub(super) fn note_change(&self) {
        let mut known = self.0.lock();
        known.changes += 1;
        for entry in known.databases.values_mut() {
            entry.facts = None;
        }
    }

    /// Whether a rollback undoes any write that the account could make.
    pub(super) fn all_roll_back(&self) -> bool {
        let names = Vec::from_iter(self.0.lock().databases.keys().take(FEW_DATABASES + 1).cloned());
        names.len() <= FEW_DATABASES
            && self.facts_behind(names).is_some_and(|all| all.iter().all(|it| it.all_roll_back))
    }

    /// `None` if it reaches a database that has yet to be read. The next refresh then reads it.
    pub(super) fn reach(&self, sql: &str, reading: Reading) -> Option<Reach> {
        let mut qualifiers = Vec::new();
        if self.0.lock().databases.len() > 1 {
            qualifiers.extend(names(sql).filter(|it| it.1).map(|it| it.0.into_owned()));
            qualifiers.sort_unstable();
            qualifiers.dedup();
        }
        let is_write = reading.access > Writes::Unlikely;
        let all = self.facts_behind(qualifiers)?;
        let is_callable = |name: String| all.iter().any(|it| it.callable.contains(&name));
        let leaves_state = (is_write && all.iter().any(|it| it.state_from_writes.is_some()))
            || (Facts::has_state_from_calls(all.iter().map(|it| &**it))
                && names(sql).any(|(name, _)| is_callable(name.to_lowercase())));
        Some(Reach { leaves_state, keeps_writes: all.iter().any(|it| !it.all_roll_back) })
    }

    /// The facts of the session's database, of those that are `named`, and of all that their programs name.
    fn facts_behind(&self, mut named: Vec<String>) -> Option<Vec<Arc<Facts>>> {
        let Known { databases, wanted, .. } = &mut *self.0.lock();
        let (mut seen, mut found) = (Vec::new(), Vec::new());
        named.push(databases.get_key_value(HOME)?.0.clone());
        while let Some(name) = named.pop() {
            // A server that ignores their case lists them in lower case.
            let name = if databases.contains_key(&name) { name } else { name.to_lowercase() };
            let Some(entry) = databases.get_mut(&name).filter(|_| !seen.contains(&name)) else {
                continue;
            };
            if name != HOME && entry.is_due() && !std::mem::replace(&mut entry.is_wanted, true) {
                wanted.push(name.clone());
            }
            // Those of the session's own are renewed before each owner, and others only on demand.
            let is_usable = |as_of: &Instant| name == HOME || as_of.elapsed() < TRUSTED_FOR * 2;
            let facts = entry.facts.as_ref().filter(|it| is_usable(&it.1)).map(|it| it.0.clone());
            named.extend(facts.iter().flat_map(|facts| &facts.qualifiers).cloned());
            seen.push(name);
            found.push(facts);
        }
        found.into_iter().collect()
    }

    /// Asks the server about what is missing or old. `home` is the session's database.
    pub(super) async fn refresh(
        &self,
        raw: &mut Conn,
        home: Option<&str>,
    ) -> Result<(), MySqlError> {
        for _ in 0..MOST_AT_ONCE {
            let Some((name, changes)) = self.claim() else { break };
            let database = if name == HOME { home } else { Some(&*name) };
            let others = match (&*name, home) {
                (HOME, Some(home)) => other_databases(raw, home).await?,
                _ => Vec::new(),
            };
            let mut facts = match Facts::read(raw, database).await {
                Err(error) if error.is_refusal() => Facts::worst(),
                facts => facts?,
            };
            let mut known = self.0.lock();
            for name in others {
                known.databases.entry(name).or_default();
            }
            let is_database = |name: &String| known.databases.contains_key(name);
            facts.qualifiers.retain(|name| is_database(name) || is_database(&name.to_lowercase()));
            if known.changes != changes {
                break;
            }
            let facts = Some((Arc::new(facts), Instant::now()));
            known.databases.insert(name, Entry { facts, ..Entry::default() });
        }
        Ok(())
    }

    /// The next database to ask about.
    fn claim(&self) -> Option<(String, u64)> {
        let Known { changes, databases, wanted } = &mut *self.0.lock();
        let mut name = HOME.to_owned();
        loop {
            let Some(entry) = databases.get_mut(&name) else { return Some((name, *changes)) };
            entry.is_wanted = false;
            if entry.is_due() {
                entry.claimed_at = Some(Instant::now());
                return Some((name, *changes));
            }
            name = wanted.pop()?;
        }
    }
}

impl Entry {
    fn is_due(&self) -> bool {
        let is_claimed = self.claimed_at.is_some_and(|at| at.elapsed() < CLAIMED_FOR);
        self.facts.as_ref().is_none_or(|(_, as_of)| as_of.elapsed() >= TRUSTED_FOR && !is_claimed)
    }
}

async fn other_databases(raw: &mut Conn, home: &str) -> Result<Vec<String>, MySqlError> {
    let sql = format!(
        "SELECT schema_name FROM information_schema.schemata WHERE schema_name {NOT_THE_SERVERS} LIMIT 99999999"
    );
    let rows: Vec<Row> = match raw.query(sql).await.map_err(MySqlError::from) {
        Err(error) if error.is_refusal() => Vec::new(),
        rows => rows?,
    };
    Ok(rows.iter().filter_map(|row| column(row, 0)).filter(|name: &String| name != home).collect())
}
