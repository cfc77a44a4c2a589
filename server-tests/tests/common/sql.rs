//! Statements that run the same way on every SQL driver.

use scopepool::driver::{Effect, SqlDriver};
use scopepool::{Error, Pool};

/// Runs an ordinary read or write that has no parameters.
#[track_caller]
pub fn run<D: SqlDriver>(
    pool: &Pool<D>,
    sql: impl Into<String>,
) -> impl Future<Output = Result<(), Error>> + Send {
    let (mut operation, sql) = (pool.operation(Effect::Plain), sql.into());
    async move { operation.send(|raw| Box::pin(async move { D::run_sql(raw, &sql).await })).await }
}

/// Runs a query that selects one `BIGINT`. No row reads as 0.
#[track_caller]
pub fn integer<D: SqlDriver>(
    pool: &Pool<D>,
    sql: impl Into<String>,
) -> impl Future<Output = Result<i64, Error>> + Send {
    let (mut operation, sql) = (pool.operation(Effect::Plain), sql.into());
    async move {
        let found =
            operation.send(|raw| Box::pin(async move { D::query_integer(raw, &sql).await }));
        Ok(found.await?.unwrap_or(0))
    }
}
