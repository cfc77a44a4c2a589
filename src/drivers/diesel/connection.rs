//! One connection: its caches, its transactions and its reset.

use super::captured::{Captured, Resolved, TypeName};
use super::error::{Cause, DieselError, failure, from_postgres};
use crate::driver::{Step, Usage};
use crate::drivers::orm::{Excused, Verdict};
use crate::drivers::postgres::Canceller;
use crate::drivers::postgres::io::Io;
use crate::drivers::postgres_rules::{Cached, FIND_PREPARED, Generation, Seen};
use diesel::connection::{CacheSize, TransactionDepthChange, ValidTransactionManagerStatus};
use diesel::deserialize::{FromSql, FromSqlRow};
use diesel::pg::Pg;
use diesel::result::Error;
use diesel::sql_types::{Oid, SingleValue, Text};
use diesel::{ConnectionError, QueryResult, sql_query};
use diesel_async::{
    AnsiTransactionManager, AsyncConnection, AsyncConnectionCore, AsyncPgConnection,
    SimpleAsyncConnection, TransactionManager,
};
use futures::TryStreamExt;
use futures::future::try_join;
use std::collections::HashMap;
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::time::Duration;
use tokio_postgres::Client;

/// Diesel sets this after connecting, so the reset wipes it.
const SET_UP: &str = "SET TIME ZONE 'UTC'";
/// Diesel's cache has no bound, so it is emptied after this many search paths or roles.
const MOST_MEANINGS: usize = 256;
const TYPE_OIDS: &str =
    "SELECT pg_catalog.unnest(ARRAY[t.oid, t.typarray]) FROM pg_catalog.pg_type t";

pub(super) type Row = <AsyncPgConnection as AsyncConnectionCore>::Row<'static, 'static>;

/// One connection. It dereferences to an [`AsyncPgConnection`].
pub struct DieselConnection {
    pub(super) raw: AsyncPgConnection,
    pub(super) io: Io,
    pub(super) seen: Seen,
    pub(super) excused: Excused,
    /// In place of Diesel's own cache of OIDs, which cannot be emptied. There is one for each
    /// meaning that a declared session has given to names.
    types: HashMap<u64, HashMap<TypeName, [u32; 2]>>,
    /// That of the schema for which the caches were filled.
    generation: Generation,
    /// The meaning of the statements that are cached under their own text, as those of `run` are.
    bare_meaning: u64,
}

impl DieselConnection {
    pub(super) async fn open(client: Client, mut io: Io) -> QueryResult<Self> {
        io.reset.push(SET_UP.to_owned());
        let raw = io.setting_up(AsyncPgConnection::try_from(client)).await;
        let raw = raw.map_err(|error| match error {
            ConnectionError::CouldntSetupConfiguration(error) => error,
            other => Error::QueryBuilderError(other.into()),
        })?;
        let (seen, excused, types, generation) = Default::default();
        Ok(Self { raw, io, seen, excused, types, generation, bare_meaning: 0 })
    }

    /// A way to stop this connection's statements from elsewhere, while its owner has it.
    pub fn canceller(&self) -> Canceller {
        self.io.canceller()
    }

    pub(super) fn on_return(&mut self) -> Option<Duration> {
        // Only closing empties the caches that code under `lock()` or `run()` has used.
        let is_spent = self.io.heard.take_met_stale() || self.io.heard.has_lost_statements();
        let life_left = self.io.on_return();
        is_spent.then_some(Duration::ZERO).or(life_left)
    }

    /// Comes before a use that caches statements under their own text.
    pub(super) fn expect_bare_statements(&mut self) {
        let meaning = self.io.meaning();
        if std::mem::replace(&mut self.bare_meaning, meaning) != meaning {
            self.seen.note_stale();
        }
    }

    pub(super) fn empty_outdated_caches(&mut self) {
        let generation = self.io.generation();
        let has_expired = std::mem::replace(&mut self.generation, generation) != generation;
        if self.seen.take_outdated() || has_expired || self.types.len() > MOST_MEANINGS {
            self.types.clear();
            // Changing its size is the only way to empty Diesel's.
            self.raw.set_prepared_statement_cache_size(CacheSize::Disabled);
            self.raw.set_prepared_statement_cache_size(CacheSize::Unbounded);
        }
    }

    pub(super) async fn resolve<'a>(&mut self, query: &'a Captured) -> QueryResult<Resolved<'a>> {
        let (mut oids, meaning) = (Vec::new(), self.io.meaning());
        if meaning != 0 {
            self.types.entry(meaning).or_default();
        }
        for name in &query.types {
            let found = match self.types.get(&meaning).and_then(|types| types.get(name)) {
                Some(found) => *found,
                None => {
                    let found = self.look_up(name).await?;
                    self.types.entry(meaning).or_default().insert(name.clone(), found);
                    found
                }
            };
            oids.extend(found);
        }
        Ok(Resolved { query, oids, key: self.io.cache_key(&query.sql) })
    }

    async fn look_up(&mut self, (name, schema): &TypeName) -> QueryResult<[u32; 2]> {
        let query = match schema {
            Some(schema) => {
                let sql = format!(
                    "{TYPE_OIDS} JOIN pg_catalog.pg_namespace n ON n.oid = typnamespace WHERE typname = $1 AND nspname = $2"
                );
                Captured::of(&sql_query(sql).bind::<Text, _>(name).bind::<Text, _>(schema))?
            }
            None => {
                let sql = format!("{TYPE_OIDS} WHERE t.oid = pg_catalog.quote_ident($1)::regtype");
                Captured::of(&sql_query(sql).bind::<Text, _>(name))?
            }
        };
        let oids = self.first_column::<Oid, u32>(&query).await?;
        let missing = |_| format!("there is no type {name:?} in the schema {schema:?}").into();
        oids.try_into().map_err(missing).map_err(Error::SerializationError)
    }

    pub(super) async fn rows(&mut self, query: Resolved<'_>) -> QueryResult<Vec<Row>> {
        self.raw.load(query).await?.try_collect().await
    }

    /// For a query that binds no user-defined type.
    pub(super) async fn first_column<S, T>(&mut self, query: &Captured) -> QueryResult<Vec<T>>
    where
        S: SingleValue,
        T: FromSql<S, Pg> + FromSqlRow<S, Pg>,
    {
        let rows = self.rows(Resolved::plain(query)).await?;
        rows.iter().map(|row| T::build_from_row(row).map_err(Error::DeserializationError)).collect()
    }

    /// Waits until the server has answered all that was asked.
    pub(super) async fn settle(&mut self) -> QueryResult<()> {
        if self.io.settle().await { Ok(()) } else { self.raw.batch_execute("").await }
    }

    pub(super) fn defer_step(&mut self, step: Step) -> bool {
        if step == Step::Flush {
            return true;
        }
        self.check_depth(step).is_ok() && self.io.defer_step(step) && self.set_depth(step).is_ok()
    }

    pub(super) async fn step(&mut self, step: Step) -> Result<(), DieselError> {
        self.seen.note_step(step);
        self.settle().await.map_err(|error| self.explain(error, None))?;
        self.empty_outdated_caches();
        let depth = self.check_depth(step);
        // For Verify the server's word comes first, since it may tell of a commit.
        let is_due = (depth.is_ok() || step == Step::Verify)
            && self.io.take_step(step).map_err(from_postgres)?;
        depth.and_then(|()| self.set_depth(step)).map_err(|error| self.explain(error, None))?;
        if !is_due {
            return Ok(());
        }
        if step == Step::ResetSession {
            self.seen.note_reset();
        }
        let result = self.raw.batch_execute(&self.io.sql(step)).await;
        if result.is_err() && self.io.has_skipped_commit(step) {
            self.raw.batch_execute("ROLLBACK").await?;
        }
        result.map_err(|error| self.explain(error, None))
    }

    /// Fails if one of Diesel's own transactions is in the way.
    fn check_depth(&mut self, step: Step) -> QueryResult<()> {
        let open = self.diesel_status().map(|status| status.transaction_depth().map(u32::from));
        match (step, open) {
            (Step::Rollback | Step::RollbackTo { .. }, _) | (Step::Begin { .. }, Ok(None)) => {
                Ok(())
            }
            (Step::Begin { .. }, _) => Err(Error::AlreadyInTransaction),
            (_, Ok(Some(1))) => Ok(()),
            // One was cancelled halfway, and half of its work must not be kept.
            _ => Err(Error::BrokenTransactionManager),
        }
    }

    /// Diesel is told of the pool's transaction, so that its own `transaction` on this connection
    /// makes a savepoint and cannot commit the pool's.
    fn set_depth(&mut self, step: Step) -> QueryResult<()> {
        *self.raw.transaction_state() = AnsiTransactionManager::default();
        if matches!(step, Step::Commit | Step::Rollback) {
            return Ok(());
        }
        self.diesel_status()?.change_transaction_depth(TransactionDepthChange::IncreaseDepth)
    }

    pub(super) fn defer_reset(&mut self, usage: Usage, timeout: Duration) -> bool {
        let is_deferred = self.io.defer_reset(usage, timeout);
        if is_deferred {
            self.forget_owner();
        }
        is_deferred
    }

    pub(super) async fn reset(&mut self, usage: Usage) -> QueryResult<()> {
        self.settle().await?;
        let (sql, mut raw) = (self.io.reset_sql(), &self.raw);
        if usage.is_plain() || self.io.is_behind_pooler() {
            raw.batch_execute(&sql).await?;
        } else {
            let (find, mut finder) = (Captured::text(FIND_PREPARED, true), &self.raw);
            let find = async {
                let rows = finder.load(Resolved::plain(&find)).await?;
                rows.try_collect::<Vec<_>>().await
            };
            // Each request is queued at its first poll, so both travel in one flight.
            for row in try_join(raw.batch_execute(&sql), find).await?.1 {
                let deallocate = <String as FromSqlRow<Text, Pg>>::build_from_row(&row);
                raw.batch_execute(&deallocate.map_err(Error::DeserializationError)?).await?;
            }
        }
        self.forget_owner();
        Ok(())
    }

    fn forget_owner(&mut self) {
        *self.raw.transaction_state() = AnsiTransactionManager::default();
        self.seen.note_reset();
        self.empty_outdated_caches();
    }

    /// `query` is what failed, if it went through the caches.
    pub(super) fn explain(&mut self, error: Error, query: Option<&Captured>) -> DieselError {
        let mut failure = failure(error);
        if let Some(server) = &mut failure.server {
            let heard = self.io.heard.last_error();
            if let Some(heard) = heard.filter(|heard| heard.sqlstate == server.sqlstate) {
                **server = heard;
            }
            failure.verdict = Verdict::Server { asked_read_only: self.seen.asked_read_only };
        }
        if let Some(query) = query
            && failure.is_explained_by(Cached {
                statement: query.may_cache,
                types: !query.types.is_empty(),
            })
            && self.excused.add(&query.sql)
        {
            self.io.heard.take_met_stale();
            self.seen.note_stale();
            failure.verdict = Verdict::Stale;
        }
        DieselError(Cause::Query(failure))
    }

    fn diesel_status(&mut self) -> QueryResult<&mut ValidTransactionManagerStatus> {
        AnsiTransactionManager::transaction_manager_status_mut(&mut self.raw).transaction_state()
    }
}

impl Deref for DieselConnection {
    type Target = AsyncPgConnection;

    fn deref(&self) -> &AsyncPgConnection {
        self.io.expose();
        &self.raw
    }
}

impl DerefMut for DieselConnection {
    fn deref_mut(&mut self) -> &mut AsyncPgConnection {
        self.expect_bare_statements();
        self.empty_outdated_caches();
        self.io.expose();
        &mut self.raw
    }
}

impl fmt::Debug for DieselConnection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DieselConnection").finish_non_exhaustive()
    }
}
