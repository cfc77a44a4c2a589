//! Telling the pool when a statement reaches code that may write, or change the session.

use super::client::settle;
use super::error::PostgresError;
use super::rules::{Catalog, Look, Schema, may_reach_code, traces};
use super::tries::was_not_run;
use super::wire::{OWN, Status};
use super::{Client, Engine};
use crate::driver::{Effect, Fault, Kept, Operation, StateChange, Writes};
use crate::drivers::sql::{Reading, Traits, begins_transaction, runs_code};
use crate::{Error, ErrorKind};
use std::sync::Arc;

/// What a server answers that only speaks the protocol, and lacks some of the catalog.
const NO_SUCH_CATALOG: &[&str] = &["42883", "42P01", "42703", "42704", "42601", "0A000"];

/// Whether a replica may replay a change to the schema only after a statement was prepared there.
pub(super) fn may_lag<C: Client>(operation: &Operation<Engine<C>>) -> bool {
    operation.may_use_replica() && operation.driver().schema.has_just_changed()
}

/// Runs one of the pool's own queries, which selects one text.
pub(super) async fn text(client: &mut impl Client, sql: &str) -> Result<String, PostgresError> {
    client.io_mut().seen.note_opening();
    client.catch_up().await?;
    Ok(client.texts(sql).await?.pop().unwrap_or_default())
}

/// Tells the pool, before a statement's first step, if it reaches such code.
pub(super) async fn check_calls<C: Client>(
    operation: &mut Operation<Engine<C>>,
    sql: &str,
    reading: Reading,
) -> Result<(), Error> {
    let may_write = reading.access.max(Writes::Perhaps);
    let schema = operation.driver().schema.clone();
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
    // A function in C shows nothing, and is let through: most are like `uuid_generate_v4`.
    let may_keep = reached.intersects(Traits::KEEPS | Traits::LINGERS | Traits::EVALUATES);
    let is_local = reached.contains(Traits::SETS) && !reached.contains(Traits::STATE);
    if reading.change.leaves.is_none() && (is_local || may_keep) {
        operation.mark_change(StateChange {
            leaves: Some(Kept::Other),
            is_local,
            ..reading.change
        });
    }
    // Any greater effect says already that it changes the session.
    let is_hidden =
        (own.traits | reached).contains(Traits::STATE) && reading.effect <= Effect::Local;
    if is_hidden && operation.driver().has_sessions() {
        operation.mark_hidden_state();
    }
    Ok(())
}

async fn take_connection<C: Client>(operation: &mut Operation<Engine<C>>) -> Result<(), Error> {
    loop {
        match operation.connection().await.map(drop) {
            Err(error) if was_not_run::<C>(&error) || operation.run_again(&error) => {}
            result => return result,
        }
    }
}

/// A batch that opens its own transaction is in none yet.
fn begins_batch(sql: &str, reading: Reading) -> bool {
    reading.is_batch && may_reach_code(reading) && begins_transaction(sql)
}

async fn look_up<C: Client>(
    operation: &mut Operation<Engine<C>>,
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
            Err(error) if was_not_run::<C>(&error) || operation.run_again(&error) => {}
            Err(error) if lacks_catalog(&error) && !operation.in_transaction() => look.give_up(),
            Err(error) => return Err(error),
        }
    }
    Ok(if is_apart { schema.keep_of_replica(look) } else { schema.keep(look, new_names) })
}

/// `None` if the server lacks what it takes, and that was kept from failing the transaction.
async fn ask<C: Client>(
    operation: &mut Operation<Engine<C>>,
    query: String,
    may_fail: bool,
) -> Result<Option<String>, Error> {
    let is_guarded = may_fail && operation.in_transaction();
    let step = operation.send(move |client| {
        Box::pin(async move {
            let answer = match is_guarded {
                true => in_savepoint(client, &query).await,
                false => text(client, &query).await.map(Ok),
            };
            answer.map_err(C::wrap)
        })
    });
    match step.await? {
        Ok(answer) => Ok(Some(answer)),
        Err(error) if error.sqlstate().is_some_and(|it| NO_SUCH_CATALOG.contains(&it)) => Ok(None),
        Err(error) => operation.send(|_| Box::pin(async { Err(C::wrap(error)) })).await,
    }
}

/// The inner error is the query's own.
async fn in_savepoint(
    client: &mut impl Client,
    query: &str,
) -> Result<Result<String, PostgresError>, PostgresError> {
    client.catch_up().await?;
    client.batch("SAVEPOINT scopepool_0").await?;
    let answer = text(client, query).await;
    let end = if answer.is_ok() { "" } else { "ROLLBACK TO scopepool_0; " };
    client.batch(&format!("{OWN}{end}RELEASE scopepool_0")).await?;
    Ok(answer)
}

fn lacks_catalog(error: &Error) -> bool {
    error.kind() == ErrorKind::Statement
        && error.sqlstate().is_some_and(|code| NO_SUCH_CATALOG.contains(&code))
        && !error.to_string().contains(crate::drivers::declared::NOT_APPLIED)
}

/// Reads the catalog between two owners, for code that the driver's statement methods do not see.
pub(super) async fn refresh(client: &mut impl Client) -> Result<(), PostgresError> {
    let schema = client.io().schema.clone();
    if !schema.is_due() {
        return Ok(());
    }
    let (names, mut look) = (schema.take_unasked(), Look::new(schema.generation()));
    client.batch("BEGIN ISOLATION LEVEL READ COMMITTED").await?;
    while let Some(query) = look.question() {
        match text(client, &query).await {
            Ok(answer) => look.answer(&answer),
            Err(error) if error.fault(true) == Fault::Other => look.give_up(),
            Err(error) => return Err(error),
        }
    }
    schema.keep(look, names);
    client.batch("ROLLBACK").await
}

/// Finds out whether such code has left state, if that is open only for want of a catalog.
pub(super) async fn settle_doubts(client: &mut impl Client) -> Result<(), PostgresError> {
    if !client.io().wire.lock().has_doubts() || client.io().in_transaction {
        return Ok(());
    }
    settle(client).await?;
    if client.io().heard.status() == Status::Idle {
        Box::pin(refresh(client)).await?;
        client.io().wire.lock().settle_doubts();
    }
    Ok(())
}
