//! One connection's prepared statements.

use crate::drivers::pg::rules::Generation;
use hashlink::LruCache;
use std::sync::Arc;
use tokio_postgres::Statement;
use tokio_postgres::types::Type;

#[derive(Clone)]
pub(super) enum Prepared {
    Named(Statement),
    /// Behind a transaction pooler, where only the types of the parameters can be kept.
    Unnamed {
        sql: Arc<str>,
        types: Arc<[Type]>,
    },
}

impl Prepared {
    pub(super) fn types(&self) -> &[Type] {
        match self {
            Self::Named(statement) => statement.params(),
            Self::Unnamed { types, .. } => types,
        }
    }
}

pub(super) struct Cache {
    lasting: LruCache<String, Prepared>,
    /// Used instead while the owner has changed what names mean, as with a temporary table or a
    /// search path. What is prepared then would be wrong for the next owner.
    temporary: Option<LruCache<String, Prepared>>,
    keeps_any: bool,
    /// That of the schema for which they were prepared.
    generation: Generation,
}

impl Cache {
    pub(super) fn new(capacity: usize) -> Self {
        // One place at least, to carry a statement from its prepare to its run.
        Self {
            lasting: LruCache::new(capacity.max(1)),
            temporary: None,
            keeps_any: capacity > 0,
            generation: Generation::default(),
        }
    }

    /// Without `may_keep`, the statement leaves the cache as it is handed out.
    pub(super) fn get(&mut self, sql: &str, may_keep: bool) -> Option<Prepared> {
        if self.keeps_any && may_keep {
            self.current().get(sql).cloned()
        } else {
            self.current().remove(sql)
        }
    }

    pub(super) fn insert(&mut self, sql: String, prepared: Prepared) {
        self.current().insert(sql, prepared);
    }

    pub(super) fn remove(&mut self, sql: &str) {
        self.current().remove(sql);
    }

    pub(super) fn clear(&mut self) {
        self.lasting.clear();
        if let Some(temporary) = &mut self.temporary {
            temporary.clear();
        }
    }

    pub(super) fn is_of(&self, generation: Generation) -> bool {
        self.generation == generation
    }

    /// Empties it unless it was filled under this generation. Says whether it did.
    pub(super) fn expire(&mut self, generation: Generation) -> bool {
        let is_outdated = std::mem::replace(&mut self.generation, generation) != generation;
        if is_outdated {
            self.clear();
        }
        is_outdated
    }

    pub(super) fn names_changed(&mut self) {
        self.temporary = Some(LruCache::new(self.lasting.capacity()));
    }

    pub(super) fn session_was_reset(&mut self) {
        self.temporary = None;
    }

    fn current(&mut self) -> &mut LruCache<String, Prepared> {
        self.temporary.as_mut().unwrap_or(&mut self.lasting)
    }
}
