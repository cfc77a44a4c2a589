//! One connection, and its caches.

use super::captured::{Captured, Resolved, TypeName};
use super::error::{DieselError, failure};
use super::{Canceller, Diesel};
use crate::driver::BoxFuture;
use crate::drivers::pg::client::{Client, settle};
use crate::drivers::pg::error::{Cause, PostgresError};
use crate::drivers::pg::failure::{Excused, Verdict};
use crate::drivers::pg::io::Io;
use crate::drivers::pg::pipeline::exclusive;
use crate::drivers::pg::rules::{Cached, Generation};
use crate::drivers::pg::wire::{OWN, Status};
use diesel::connection::{CacheSize, TransactionDepthChange, ValidTransactionManagerStatus};
use diesel::deserialize::{FromSql, FromSqlRow};
use diesel::pg::Pg;
use diesel::result::Error;
use diesel::sql_types::{BigInt, Oid, SingleValue, Text};
use diesel::{ConnectionError, QueryResult, sql_query};
use diesel_async::{
    AnsiTransactionManager, AsyncConnection, AsyncConnectionCore, AsyncPgConnection,
    SimpleAsyncConnection, TransactionManager,
};
use futures::TryStreamExt;
use std::collections::{HashMap, HashSet};
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

/// Diesel sets this after connecting, so the reset wipes it.
const SET_UP: &str = "SET TIME ZONE 'UTC'";
/// Diesel's cache has no bound, so it is emptied after this many search paths or roles.
const MOST_MEANINGS: usize = 256;
const TYPE_OIDS: &str =
    "SELECT pg_catalog.unnest(ARRAY[t.oid, t.typarray]) FROM pg_catalog.pg_type t";

pub(super) type Row = <AsyncPgConnection as AsyncConnectionCore>::Row<'static, 'static>;

/// One way to run a query.
pub(super) type Step<T> = fn(&AsyncPgConnection, Resolved) -> BoxFuture<'_, QueryResult<T>>;

/// One connection. It dereferences to an [`AsyncPgConnection`].
pub struct DieselConnection {
    /// The statements of a flight share it.
    pub(super) raw: Arc<AsyncPgConnection>,
    pub(super) io: Io,
    pub(super) excused: Excused,
    /// In place of Diesel's own cache of OIDs, which cannot be emptied. There is one for each
    /// meaning that a declared session has given to names.
    types: HashMap<u64, HashMap<TypeName, [u32; 2]>>,
    /// Stands for the statements that Diesel has cached, which it does not tell.
    prepared: HashSet<u64>,
    /// That cache must be emptied, which cannot be done during a flight.
    is_outdated: bool,
    /// That of the schema for which the caches were filled.
    generation: Generation,
    /// The meaning of the statements that are cached under their own text, as those of `run` are.
    bare_meaning: u64,
    /// The types that Diesel itself has looked up have been checked since the caches were emptied.
    are_types_checked: bool,
    /// Diesel has been told of the pool's transaction.
    counts_pools: bool,
}

#[expect(private_interfaces, reason = "no other crate can name the trait")]
impl Client for DieselConnection {
    const NAME: &str = "Diesel";
    type Options = ();
    type Error = DieselError;

    fn wrap(error: PostgresError) -> DieselError {
        DieselError(error)
    }

    fn cause(error: &DieselError) -> &PostgresError {
        &error.0
    }

    async fn open(engine: &Diesel) -> Result<Self, PostgresError> {
        let (client, mut io) = engine.dial(&[]).await?;
        io.reset.push(SET_UP.to_owned());
        let raw = io.setting_up(AsyncPgConnection::try_from(client)).await;
        let raw = raw.map_err(|error| match error {
            ConnectionError::CouldntSetupConfiguration(error) => failure(error),
            other => failure(Error::QueryBuilderError(other.into())),
        })?;
        let (excused, types, generation) = Default::default();
        Ok(Self {
            raw: Arc::new(raw),
            io,
            excused,
            types,
            prepared: HashSet::new(),
            is_outdated: false,
            generation,
            bare_meaning: 0,
            are_types_checked: true,
            counts_pools: false,
        })
    }

    fn io(&self) -> &Io {
        &self.io
    }

    fn io_mut(&mut self) -> &mut Io {
        &mut self.io
    }

    fn into_io(self) -> Io {
        self.io
    }

    async fn batch(&mut self, sql: &str) -> Result<(), PostgresError> {
        self.raw_mut().batch_execute(sql).await.map_err(|error| self.explain(error, None))
    }

    async fn texts(&mut self, sql: &str) -> Result<Vec<String>, PostgresError> {
        self.empty_outdated_caches();
        let texts = self.first_column::<Text, _>(Captured::text(sql, true)).await;
        texts.map_err(|error| self.explain(error, None))
    }

    async fn integer(&mut self, sql: &str) -> Result<Option<i64>, PostgresError> {
        let integers = self.first_column::<BigInt, _>(Captured::text(sql, false)).await;
        Ok(integers.map_err(|error| self.explain(error, None))?.pop())
    }

    async fn prepare_for_lock(&mut self) -> Result<(), PostgresError> {
        self.expect_bare_statements();
        self.empty_outdated_caches();
        if !self.are_types_checked {
            settle(self).await?;
        }
        // In a transaction the check could take the snapshot too soon. There a wrong type is an error.
        if !self.are_types_checked && self.io.heard.status() == Status::Idle {
            self.check_types().await?;
            self.are_types_checked = true;
        }
        if self.io.in_transaction && !std::mem::replace(&mut self.counts_pools, true) {
            let deeper = TransactionDepthChange::IncreaseDepth;
            self.status().and_then(|it| it.change_transaction_depth(deeper)).map_err(failure)?;
        }
        Ok(())
    }

    fn has_own_transaction(&mut self) -> bool {
        let depth = self.status().map(|it| it.transaction_depth().map_or(0, u32::from));
        depth.ok() != Some(self.counts_pools.into())
    }

    fn forget_transactions(&mut self) {
        *self.raw_mut().transaction_state() = AnsiTransactionManager::default();
        self.counts_pools = false;
    }

    /// An error from `run` lacks what only the connection has heard.
    fn review(&mut self, error: &PostgresError) -> Option<PostgresError> {
        let Cause::Library(failure) = &error.0 else { return None };
        failure.server.as_ref().filter(|server| server.routine.is_none())?;
        Some(self.explain(failure.take_original()?, None))
    }
}

impl DieselConnection {
    /// A way to stop this connection's statements from elsewhere, while its owner has it.
    pub fn canceller(&self) -> Canceller {
        self.io.canceller()
    }

    /// Fails if a type that Diesel has looked up is gone, or its name now means another. Only
    /// closing the connection empties that cache.
    async fn check_types(&mut self) -> Result<(), PostgresError> {
        let (types, is_unused) = {
            let wire = self.io.wire.lock();
            (Vec::from_iter(wire.statements.user_types.iter().map(u32::to_string)), !wire.is_used)
        };
        if types.is_empty() {
            return Ok(());
        }
        let query = format!(
            "{OWN}SELECT '' FROM pg_catalog.unnest('{{{}}}'::oid[]) id \
             LEFT JOIN pg_catalog.pg_type t ON t.oid = id \
             WHERE t.oid IS NULL OR pg_catalog.to_regtype(pg_catalog.quote_ident(typname)) <> id",
            types.join(",")
        );
        // A deferred BEGIN must not go in front of it.
        let steps = (self.io.wire.clone(), std::mem::take(&mut self.io.wire.lock().steps));
        let _steps = scopeguard::guard(steps, |(wire, steps)| wire.lock().steps = steps);
        if self.texts(&query).await?.is_empty() {
            return Ok(());
        }
        self.io.wire.lock().is_spent = true;
        Err(Cause::ShadowedType { is_unused }.into())
    }

    /// Comes before a use that caches statements under their own text.
    pub(super) fn expect_bare_statements(&mut self) {
        let meaning = self.io.meaning();
        if std::mem::replace(&mut self.bare_meaning, meaning) != meaning {
            self.io.seen.note_stale();
        }
    }

    fn raw_mut(&mut self) -> &mut AsyncPgConnection {
        exclusive(&mut self.raw)
    }

    fn find_outdated_caches(&mut self) {
        let generation = self.io.generation();
        let has_expired = std::mem::replace(&mut self.generation, generation) != generation;
        if self.io.take_outdated_if_shared() || has_expired || self.types.len() > MOST_MEANINGS {
            self.types.clear();
            self.prepared.clear();
            self.are_types_checked = false;
            self.is_outdated = true;
        }
    }

    pub(super) fn empty_outdated_caches(&mut self) {
        self.find_outdated_caches();
        if std::mem::take(&mut self.is_outdated) {
            // Changing its size is the only way to empty Diesel's.
            self.raw_mut().set_prepared_statement_cache_size(CacheSize::Disabled);
            self.raw_mut().set_prepared_statement_cache_size(CacheSize::Unbounded);
        }
    }

    /// The query as it would run, if that takes only one request.
    pub(super) fn find_prepared(&mut self, query: &Arc<Captured>) -> Option<Resolved> {
        let meaning = self.io.meaning();
        if meaning == 0 {
            self.expect_bare_statements();
        }
        self.find_outdated_caches();
        let mut oids = Vec::new();
        for name in &query.types {
            oids.extend(self.types.get(&meaning)?.get(name)?);
        }
        let resolved = Resolved { query: query.clone(), oids, key: self.io.cache_key(&query.sql) };
        self.prepared.contains(&resolved.digest(self.prepared.hasher())?).then_some(resolved)
    }

    /// Runs a query that may have to be prepared first.
    pub(super) async fn prepare_and_run<T>(
        &mut self,
        query: &Arc<Captured>,
        step: Step<T>,
    ) -> QueryResult<T> {
        let resolved = self.resolve(query).await?;
        let digest = resolved.digest(self.prepared.hasher());
        let value = step(&self.raw, resolved).await?;
        self.prepared.extend(digest);
        Ok(value)
    }

    async fn resolve(&mut self, query: &Arc<Captured>) -> QueryResult<Resolved> {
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
        Ok(Resolved { query: query.clone(), oids, key: self.io.cache_key(&query.sql) })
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
        let oids = self.first_column::<Oid, u32>(query).await?;
        let missing = |_| format!("there is no type {name:?} in the schema {schema:?}").into();
        oids.try_into().map_err(missing).map_err(Error::SerializationError)
    }

    /// For a query that binds no user-defined type.
    pub(super) async fn first_column<S, T>(&mut self, query: Captured) -> QueryResult<Vec<T>>
    where
        S: SingleValue,
        T: FromSql<S, Pg> + FromSqlRow<S, Pg>,
    {
        let rows = rows(&self.raw, Resolved::plain(query)).await?;
        rows.iter().map(|row| T::build_from_row(row).map_err(Error::DeserializationError)).collect()
    }

    /// `query` is what failed, if it went through the caches.
    pub(super) fn explain(&mut self, error: Error, query: Option<&Captured>) -> PostgresError {
        let mut failure = failure(error);
        if let Some(server) = &mut failure.server {
            let in_flight = self.io.wire.lock().flight.error_like(server);
            let heard = in_flight.or_else(|| self.io.heard.last_error());
            if let Some(heard) = heard.filter(|heard| heard.sqlstate == server.sqlstate) {
                **server = heard;
            }
            failure.verdict = Verdict::Server { asked_read_only: self.io.seen.asked_read_only };
        }
        if let Some(query) = query
            && failure.is_explained_by(Cached {
                statement: query.may_cache,
                types: !query.types.is_empty(),
            })
            && self.excused.add(&query.sql)
        {
            self.io.seen.note_stale();
            failure.verdict = Verdict::Stale;
        }
        failure.into()
    }

    fn status(&mut self) -> QueryResult<&mut ValidTransactionManagerStatus> {
        AnsiTransactionManager::transaction_manager_status_mut(self.raw_mut()).transaction_state()
    }
}

/// Every row is read first. `get_result` drops its stream after one row, and that must not stop
/// the statement or hide a late error.
pub(super) async fn rows(mut raw: &AsyncPgConnection, query: Resolved) -> QueryResult<Vec<Row>> {
    AsyncConnectionCore::load(&mut raw, query).await?.try_collect().await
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
        // The pool's hooks come here without `prepare_for_lock`.
        self.expect_bare_statements();
        self.empty_outdated_caches();
        self.io.expose();
        self.raw_mut()
    }
}

impl fmt::Debug for DieselConnection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DieselConnection").finish_non_exhaustive()
    }
}
