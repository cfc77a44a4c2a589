//! Telling the pool when a statement reaches code that may write, or change the session.

use super::catalog::{Catalog, Look};
use super::schema::{Schema, may_reach_code, traces};
use crate::driver::{Effect, Operation, SqlDriver, Writes};
use crate::drivers::sql::{Reading, Traits, begins_transaction, runs_code};
use crate::{Error, ErrorKind};
use std::fmt::Write;
use std::sync::Arc;

/// What a server answers that only speaks the protocol, and lacks some of the catalog.
const NO_SUCH_CATALOG: &[&str] = &["42883", "42P01", "42703", "42704", "42601", "0A000"];

pub(in crate::drivers) trait CallsFunctions: SqlDriver {
    /// `None` if the catalog is of no use to it.
    fn schema(&self) -> Option<&Arc<Schema>>;

    /// `false` behind a transaction pooler, where there is no session to lose.
    fn has_sessions(&self) -> bool {
        true
    }

    /// Runs a query that has no parameters and selects one text.
    fn query_text(
        connection: &mut Self::Connection,
        sql: &str,
    ) -> impl Future<Output = Result<String, Self::Error>> + Send;

    /// Runs one of the pool's own statements, which selects nothing.
    fn run_own(
        connection: &mut Self::Connection,
        sql: &str,
    ) -> impl Future<Output = Result<(), Self::Error>> + Send {
        Self::run_sql(connection, sql)
    }

    /// Whether something in front of a call failed, such as the reset, so that it should be sent again.
    fn was_not_run(_: &Error) -> bool {
        false
    }
}

/// Tells the pool, before a statement's first step, if it reaches such code.
pub(in crate::drivers) async fn check_calls<D: CallsFunctions>(
    operation: &mut Operation<D>,
    sql: &str,
    reading: Reading,
) -> Result<(), Error> {
    let may_write = reading.access.max(Writes::Perhaps);
    let Some(schema) = operation.driver().schema().cloned() else {
        if reading.calls != 0 {
            operation.mark_writes(may_write);
        }
        return Ok(());
    };
    let consult = || {
        let catalog = schema.catalog();
        let names = if reading.calls == 0 { Vec::new() } else { schema.new_names(&catalog, sql) };
        let is_known = names.is_empty() && !schema.has_outdated(&catalog);
        (is_known && schema.is_current(&catalog), is_known, catalog, names)
    };
    let (is_current, mut is_known, mut catalog, _) = consult();
    // Any other may lock a table or choose an isolation level, which must come before a
    // transaction's first query.
    if !is_current && (runs_code(sql) || begins_batch(sql, reading)) {
        // Those ahead of it in the queue may read the catalog meanwhile.
        Box::pin(take_connection(operation)).await?;
        catalog = match consult() {
            (true, _, catalog, _) => catalog,
            (false, .., names) => Box::pin(look_up(operation, &schema, names)).await?,
        };
        is_known = true;
    }
    let is_plain = reading.effect == Effect::Plain && reading.calls == 0;
    if is_known && is_plain && catalog.is_empty() && !catalog.is_hidden {
        return Ok(());
    }
    let (own, mut reached) = traces(sql, reading, &catalog);
    if (own.traits | reached).contains(Traits::DEFINES) {
        schema.note_change();
    }
    if !is_known
        && reading.is_batch
        && may_reach_code(reading)
        && !own.traits.contains(Traits::DEFINES)
    {
        reached |= Traits::UNREAD | Traits::WRITES;
    }
    if reading.calls != 0 && reached.contains(Traits::WRITES) {
        operation.mark_writes(may_write);
    }
    if reached.contains(Traits::LOCKS) {
        operation.mark_for_primary();
    }
    // Any greater effect says already that it changes the session.
    let is_hidden =
        (own.traits | reached).contains(Traits::STATE) && reading.effect <= Effect::Local;
    if is_hidden && operation.driver().has_sessions() {
        operation.mark_hidden_state();
    }
    Ok(())
}

async fn take_connection<D: CallsFunctions>(operation: &mut Operation<D>) -> Result<(), Error> {
    loop {
        match operation.connection().await.map(drop) {
            Err(error) if D::was_not_run(&error) || operation.run_again(&error) => {}
            result => return result,
        }
    }
}

/// A batch that opens its own transaction is in none yet.
fn begins_batch(sql: &str, reading: Reading) -> bool {
    reading.is_batch && may_reach_code(reading) && begins_transaction(sql)
}

/// Whether a read has died with its server, and goes to another.
pub(in crate::drivers) fn runs_again<D: CallsFunctions>(
    operation: &mut Operation<D>,
    error: &Error,
) -> bool {
    // A replica's own driver has seen the error, but the catalog is the primary's.
    operation.driver().schema().inspect(|it| it.note_error(error.sqlstate()));
    operation.run_again(error)
}

async fn look_up<D: CallsFunctions>(
    operation: &mut Operation<D>,
    schema: &Schema,
    new_names: Vec<String>,
) -> Result<Arc<Catalog>, Error> {
    // A replica may not have a new function yet, so its answer must not stand for the primary's.
    let is_apart = operation.may_use_replica() && schema.has_just_changed();
    if let Some(catalog) = schema.catalog_of_replica().filter(|_| is_apart) {
        return Ok(catalog);
    }
    let (mut look, earlier) = (Look::new(schema.generation()), schema.catalog());
    let may_fail = earlier.generation.is_none() || earlier.is_hidden;
    while let Some(query) = look.question() {
        match ask(operation, query, may_fail).await {
            Ok(Some(answer)) => look.answer(&answer),
            Ok(None) => look.give_up(),
            Err(error) if D::was_not_run(&error) || operation.run_again(&error) => {}
            Err(error) if lacks_catalog(&error) && !operation.in_transaction() => look.give_up(),
            Err(error) => return Err(error),
        }
    }
    Ok(if is_apart { schema.keep_of_replica(look) } else { schema.keep(look, new_names) })
}

/// `None` if the server lacks what it takes, and that was kept from failing the transaction.
async fn ask<D: CallsFunctions>(
    operation: &mut Operation<D>,
    query: String,
    may_fail: bool,
) -> Result<Option<String>, Error> {
    let is_guarded = may_fail && operation.in_transaction();
    let step = operation.send(move |raw| {
        Box::pin(async move {
            if !is_guarded {
                return D::query_text(raw, &query).await.map(Ok);
            }
            D::run_own(raw, "SAVEPOINT scopepool_0").await?;
            let answer = D::query_text(raw, &query).await;
            let end = if answer.is_ok() { "" } else { "ROLLBACK TO scopepool_0; " };
            D::run_own(raw, &format!("/* scopepool */ {end}RELEASE scopepool_0")).await?;
            Ok(answer)
        })
    });
    let error = match step.await? {
        Ok(answer) => return Ok(Some(answer)),
        Err(error) => error,
    };
    match operation.driver().sqlstate(&error) {
        Some(code) if NO_SUCH_CATALOG.contains(&&*code) => Ok(None),
        _ => operation.send(|_| Box::pin(async { Err(error) })).await,
    }
}

fn lacks_catalog(error: &Error) -> bool {
    error.kind() == ErrorKind::Statement
        && error.sqlstate().is_some_and(|code| NO_SUCH_CATALOG.contains(&code))
        && !error.to_string().contains(crate::drivers::declared::NOT_APPLIED)
}

/// Reads the catalog between two owners, for code that the driver's statement methods do not see.
#[cfg(feature = "postgres")]
pub(in crate::drivers) async fn refresh<D: CallsFunctions>(
    driver: &D,
    connection: &mut D::Connection,
) -> Result<(), D::Error> {
    let Some(schema) = driver.schema().filter(|it| it.is_due()) else {
        return Ok(());
    };
    let (names, mut look) = (schema.take_unasked(), Look::new(schema.generation()));
    D::run_sql(connection, "BEGIN ISOLATION LEVEL READ COMMITTED").await?;
    while let Some(query) = look.question() {
        match D::query_text(connection, &query).await {
            Ok(answer) => look.answer(&answer),
            Err(error) if driver.classify(&error) == crate::driver::Fault::Other => look.give_up(),
            Err(error) => return Err(error),
        }
    }
    schema.keep(look, names);
    D::run_sql(connection, "ROLLBACK").await
}

/// A string that means the same under any settings. It has no quote or backslash of the text's.
pub(in crate::drivers) fn literal(text: &str) -> String {
    let mut literal = text.chars().fold("E'".to_owned(), |mut literal, c| {
        match c {
            '\'' | '\\' | '\0' => _ = write!(literal, "\\x{:02x}", u32::from(c)),
            _ => literal.push(c),
        }
        literal
    });
    literal.push('\'');
    literal
}
