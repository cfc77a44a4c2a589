//! Finding out whether a transaction committed, when the answer to its COMMIT was lost.
//!
//! Each attempt inserts a token of its own. To check, the pool inserts the same token marked as not
//! committed. The primary key lets only one of the two commit, on whichever node and in whichever
//! order they arrive, so the row that exists afterwards is the answer and stays the answer.

use super::Retry;
use crate::api::Pool;
use crate::base::{Error, ErrorKind, Site};
use crate::contract::{BoxFuture, Driver, Effect, SqlDriver};
use crate::exec::{Operation, Source};
use crate::route::Servers;
use crate::scope::isolated;
use std::time::Duration;
use uuid::Uuid;

mod prune;

/// A stored format. Another layout needs another name.
const TABLE: &str = "scopepool_ledger_v1";
const COLUMNS: &str =
    "token CHAR(32) NOT NULL PRIMARY KEY, committed BIGINT NOT NULL, written_at BIGINT NOT NULL";
const PRUNE_EVERY: Duration = Duration::from_secs(10 * 60);
const RESOLVE_WITHIN: Duration = Duration::from_secs(60);

/// Hex digits only, so it is safe inside SQL text.
pub(super) type Token = uuid::fmt::Simple;

type Answer<'c, D> = BoxFuture<'c, Result<Option<i64>, <D as Driver>::Error>>;
type Runner<D> = for<'c> fn(&'c mut <D as Driver>::Connection, String) -> Answer<'c, D>;

/// A driver's [`SqlDriver`] methods, for code that knows less of it.
pub(super) struct Ledger<D: Driver> {
    unix_time: &'static str,
    execute: Runner<D>,
    query: Runner<D>,
}

impl<D: Driver> Copy for Ledger<D> {}

impl<D: Driver> Clone for Ledger<D> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<D: SqlDriver> Ledger<D> {
    pub(super) fn new() -> Self {
        Self {
            unix_time: D::UNIX_TIME,
            execute: |connection, sql| {
                Box::pin(async move { D::run_sql(connection, &sql).await.map(|()| None) })
            },
            query: |connection, sql| {
                Box::pin(async move { D::query_integer(connection, &sql).await })
            },
        }
    }
}

impl<D: Driver> Ledger<D> {
    /// Makes sure that the table exists, and has it pruned now and then. Runs before BEGIN.
    pub(super) async fn prepare(&self, pool: &Pool<D>, site: Site) -> Result<(), Error> {
        let servers = pool.servers();
        let primary = pool.primary();
        if primary.ledger_due.lock().is_none() {
            self.create(servers, site).await?;
        }
        let now = primary.clock.now();
        let mut due = primary.ledger_due.lock();
        if due.is_none_or(|due| due <= now) {
            *due = Some(now + PRUNE_EVERY);
            drop(due);
            let prune = self.prune(servers.clone(), site);
            // If it fails, the next one makes up for it.
            primary.executor.spawn(async move { drop(prune.await) });
        }
        Ok(())
    }

    /// Looks before it creates, so that a role which may not create tables can use one made for it.
    async fn create(&self, servers: &Servers<D>, site: Site) -> Result<(), Error> {
        let select = format!("SELECT committed FROM {TABLE} WHERE token = '' AND written_at = 0");
        let probe = || send(servers, site, self.query, select.clone());
        match probe().await {
            Err(error) if error.kind() == ErrorKind::Statement => {}
            found => return found.map(drop),
        }
        let create = format!("CREATE TABLE IF NOT EXISTS {TABLE} ({COLUMNS})");
        let created = send(servers, site, self.execute, create).await;
        // Creating fails if another does so at the same moment, and then the table is there anyway.
        let found = probe().await.map(drop).map_err(|missing| created.err().unwrap_or(missing));
        let words = format!("exactly_once() cannot use the table {TABLE}");
        found.map_err(|cause| cause.leads_to(cause.kind(), words))
    }

    /// Writes a new token in the ambient transaction.
    pub(super) async fn record(&self, pool: &Pool<D>, site: Site) -> Result<Token, Error> {
        let token = Uuid::new_v4().simple();
        let written = send(pool.servers(), site, self.execute, self.insert(&token, true)).await;
        if written.as_ref().is_err_and(|error| error.kind() == ErrorKind::Statement) {
            // The table may have been dropped.
            *pool.primary().ledger_due.lock() = None;
        }
        written.map(|_| token)
    }

    /// `None` if no server could say in time. Without a token the transaction was read-only.
    pub(super) async fn has_committed(
        &self,
        pool: &Pool<D>,
        token: Option<Token>,
        site: Site,
    ) -> Option<bool> {
        let Some(token) = token else { return Some(false) };
        let servers = pool.servers();
        let primary = pool.primary();
        let ask = async {
            let mut attempt = 1;
            loop {
                // In a scope of its own, since the caller's may have lost its session for good.
                match isolated(self.fence(servers, &token, site)).await {
                    Ok(Some(committed)) => return Some(committed),
                    Err(error) if error.kind() == ErrorKind::Closed => return None,
                    _ => primary.executor.sleep(Retry::default().pause(attempt)).await,
                }
                attempt += 1;
            }
        };
        primary.executor.timeout(RESOLVE_WITHIN, ask).await.flatten()
    }

    async fn fence(
        &self,
        servers: &Servers<D>,
        token: &Token,
        site: Site,
    ) -> Result<Option<bool>, Error> {
        if send(servers, site, self.execute, self.insert(token, false)).await.is_ok() {
            return Ok(Some(false));
        }
        let sql = format!("SELECT committed FROM {TABLE} WHERE token = '{token}'");
        let committed = send(servers, site, self.query, sql).await?.map(|committed| committed != 0);
        if committed == Some(true) {
            // The row shows only that this node has it. A standby that confirms a later write has it too.
            send(servers, site, self.execute, self.insert(&Uuid::new_v4().simple(), false)).await?;
        }
        Ok(committed)
    }

    fn insert(&self, token: &Token, committed: bool) -> String {
        let values = format!("'{token}', {}, {}", u8::from(committed), self.unix_time);
        format!("INSERT INTO {TABLE} (token, committed, written_at) VALUES ({values})")
    }
}

fn send<D: Driver>(
    servers: &Servers<D>,
    site: Site,
    runner: Runner<D>,
    sql: String,
) -> impl Future<Output = Result<Option<i64>, Error>> + Send + use<D> {
    // A declared role may have no right to the table, and a search path may hide it.
    let mut operation =
        Operation::new(Source::Pool(servers.clone()), Effect::Plain, site).internal();
    async move {
        // Whatever became of this statement, it leaves no doubt about the user's transaction.
        operation
            .send(move |connection| runner(connection, sql))
            .await
            .map_err(Error::for_repeatable)
    }
}
