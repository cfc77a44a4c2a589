//! A query that owns its data, so that the pool can finish it when its caller does not.

use super::{Sqlx, SqlxConnection, SqlxError};
use crate::driver::{BoxFuture, Effect, Operation, Writes};
use crate::drivers::orm::Verdict;
use crate::drivers::postgres_rules::{Cached, HELD_BACK, SecondTry, check_calls, runs_again};
use crate::drivers::sql::{Dialect, Reading, inspect};
use futures::channel::mpsc;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt, TryStreamExt};
use sqlx_core::error::BoxDynError;
use sqlx_core::executor::{Execute, Executor};
use sqlx_core::sql_str::{AssertSqlSafe, SqlSafeStr, SqlStr};
use sqlx_core::{Either, Error};
use sqlx_postgres::{PgArguments, PgQueryResult, PgRow, PgStatement, Postgres};
use std::fmt::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Poll;

/// How many rows a stream reads ahead of its caller, unless a sibling needs the connection.
const READ_AHEAD: usize = 256;

pub(super) type Item = Either<PgQueryResult, PgRow>;

pub(super) struct OwnedQuery {
    sql: SqlStr,
    statement: Option<PgStatement>,
    arguments: Result<Option<PgArguments>, BoxDynError>,
    persistent: bool,
}

impl OwnedQuery {
    /// Without parameters it is sent as text, and uses no cache.
    fn is_prepared(&self) -> bool {
        matches!(self.arguments, Ok(Some(_)))
    }

    /// `None` if its parameters could not be encoded.
    fn spare(&self) -> Option<Self> {
        Some(Self {
            arguments: Ok(self.arguments.as_ref().ok()?.clone()),
            sql: self.sql.clone(),
            statement: self.statement.clone(),
            persistent: self.persistent,
        })
    }

    /// Whether sqlx has had to look up a parameter's type. Only `Debug` shows the types, and it
    /// shows them before the values.
    fn binds_named_type(&self) -> bool {
        struct UpToValues(String);

        impl Write for UpToValues {
            fn write_str(&mut self, text: &str) -> fmt::Result {
                if text == "buffer" { Err(fmt::Error) } else { self.0.write_str(text) }
            }
        }

        let mut shown = UpToValues(String::new());
        let _ = write!(shown, "{:?}", self.arguments);
        shown.0.contains("Declare")
    }
}

impl Execute<'_, Postgres> for OwnedQuery {
    fn sql(self) -> SqlStr {
        self.sql
    }

    fn statement(&self) -> Option<&PgStatement> {
        self.statement.as_ref()
    }

    fn take_arguments(&mut self) -> Result<Option<PgArguments>, BoxDynError> {
        std::mem::replace(&mut self.arguments, Ok(None))
    }

    fn persistent(&self) -> bool {
        self.persistent
    }
}

/// A query, and the operation that will run it.
pub(super) struct Request {
    operation: Operation<Sqlx>,
    query: OwnedQuery,
    reading: Reading,
    /// Dropping it inside a transaction harms neither.
    runs_on: bool,
    /// Its caller has had a row, so it cannot run again.
    has_delivered: Option<Arc<AtomicBool>>,
}

impl Request {
    pub(super) fn new<'q>(
        mut query: impl Execute<'q, Postgres>,
        start: impl FnOnce(Effect) -> Operation<Sqlx>,
    ) -> Self {
        let query = OwnedQuery {
            statement: query.statement().cloned(),
            arguments: query.take_arguments(),
            persistent: query.persistent(),
            sql: query.sql(),
        };
        let reading = inspect(query.sql.as_str(), Dialect::Postgres);
        let operation = reading.describe(start(reading.effect).for_library(), query.sql.as_str());
        Self { operation, query, reading, runs_on: false, has_delivered: None }
    }

    /// For a text that is only prepared or described.
    pub(super) fn unrun(sql: SqlStr, mut operation: Operation<Sqlx>) -> Self {
        operation.mark_writes(Writes::No);
        let reading = inspect(sql.as_str(), Dialect::Postgres);
        let reading = Reading { calls: 0, effect: reading.effect.min(Effect::Session), ..reading };
        let query = OwnedQuery { sql, statement: None, arguments: Ok(None), persistent: true };
        Self {
            operation: operation.for_library(),
            query,
            reading,
            runs_on: false,
            has_delivered: None,
        }
    }

    pub(super) fn send<T, F>(self, step: F) -> BoxFuture<'static, Result<T, Error>>
    where
        T: Send + 'static,
        F: for<'c> FnOnce(&'c mut SqlxConnection, OwnedQuery) -> BoxFuture<'c, Result<T, Error>>
            + Clone
            + Send
            + 'static,
    {
        let Self { mut operation, mut query, reading, runs_on, has_delivered } = self;
        Box::pin(async move {
            check_calls(&mut operation, query.sql.as_str(), reading).await?;
            // Only now, or a write could be left out unnoticed.
            if runs_on && !reading.only_reads {
                operation = operation.writing().running_on();
            }
            let mut second_try = SecondTry::default();
            let may_move = operation.may_use_replica();
            loop {
                let spare = (may_move || query.is_prepared())
                    .then(|| query.spare().map(Arc::new))
                    .flatten();
                let (kept, step) = (spare.clone().filter(|it| it.is_prepared()), step.clone());
                let sent = operation
                    .send(move |raw| Box::pin(attempt(raw, query, kept, reading, step)))
                    .await;
                let may_repeat = |error: &crate::Error| {
                    !operation.in_transaction()
                        && error.driver_error().is_some_and(SqlxError::is_stale_statement)
                };
                let Some(next) = spare.filter(|_| sent.is_err()).and_then(|it| it.spare()) else {
                    return Ok(sent?);
                };
                let is_unseen = has_delivered.as_ref().is_none_or(|it| !it.load(Ordering::Relaxed));
                match second_try.settle(sent, may_repeat) {
                    Some(Err(error)) if is_unseen && runs_again(&mut operation, &error) => {
                        query = next
                    }
                    Some(result) => return Ok(result?),
                    None => query = next,
                }
            }
        })
    }

    /// sqlx builds `query_as(..).fetch_all(..)` on this too, so it must not shut siblings out. The
    /// step is polled only when its rows have been taken. If a sibling needs the connection
    /// meanwhile, the pool runs the step to its end, and the rest of the rows queue here.
    pub(super) fn stream<'a>(mut self) -> BoxStream<'a, Result<Item, Error>> {
        self.runs_on = true;
        if self.reading.only_reads {
            self.operation = self.operation.running_on();
        }
        let (sender, mut queue) = mpsc::unbounded();
        let (mut unstarted, mut step, mut failure) = (Some((self, sender)), None, None);
        Box::pin(stream::poll_fn(move |cx| {
            // Only now does it know whether it is inside `on_replica`.
            if let Some((mut request, sender)) = unstarted.take() {
                let delivered = request.operation.may_use_replica().then(Arc::default);
                request.has_delivered.clone_from(&delivered);
                step =
                    Some(request.send(|raw, query| Box::pin(relay(raw, query, sender, delivered))));
            }
            loop {
                if let Poll::Ready(Some(item)) = queue.poll_next_unpin(cx) {
                    return Poll::Ready(Some(Ok(item)));
                }
                let Some(running) = &mut step else { return Poll::Ready(failure.take().map(Err)) };
                match running.poll_unpin(cx) {
                    Poll::Ready(result) => (step, failure) = (None, result.err()),
                    Poll::Pending => {
                        return match queue.poll_next_unpin(cx) {
                            Poll::Ready(Some(item)) => Poll::Ready(Some(Ok(item))),
                            _ => Poll::Pending,
                        };
                    }
                }
            }
        }))
    }
}

/// `spare` is a copy of the query, by which to tell whether a failure is a stale cache's.
async fn attempt<T>(
    connection: &mut SqlxConnection,
    mut query: OwnedQuery,
    spare: Option<Arc<OwnedQuery>>,
    reading: Reading,
    step: impl for<'c> FnOnce(&'c mut SqlxConnection, OwnedQuery) -> BoxFuture<'c, Result<T, Error>>,
) -> Result<T, SqlxError> {
    let meaning = connection.declared.meaning();
    if meaning != connection.meaning_of_types && query.binds_named_type() {
        connection.meaning_of_types = meaning;
        connection.seen.note_stale();
    }
    if let Some(key) = connection.declared.cache_key(query.sql.as_str()) {
        (query.sql, query.statement) = (AssertSqlSafe(key).into_sql_str(), None);
    }
    connection.empty_outdated_caches().await?;
    let is_wrapped = connection.is_lone(reading)?;
    if is_wrapped {
        Box::pin(connection.begin_lone()).await?;
    }
    let is_control = reading.effect == Effect::TransactionControl;
    connection.has_raw_transaction |= is_control;
    connection.seen.note(reading);
    connection.rows.any = false;
    if reading.must_not_cache && connection.is_behind_pooler {
        // sqlx prepares and runs an unnamed statement in two flights, which may reach two backends.
        connection.seen.note_stale();
    } else {
        query.persistent &= !reading.must_not_cache;
    }
    let mut result = step(connection, query).await.map_err(|error| connection.explain(error));
    connection.has_raw_transaction &= !is_control || reading.leaves_open || result.is_err();
    if is_wrapped {
        result = Box::pin(connection.end_lone(result)).await;
    }
    match (result, spare) {
        (Ok(value), Some(query)) => {
            connection.excused.remove(query.sql.as_str());
            Ok(value)
        }
        (Err(mut error), Some(query)) if !connection.rows.any => {
            let statement = query.persistent && !reading.must_not_cache;
            let cached = Cached { statement, types: query.binds_named_type() };
            if error.0.is_explained_by(cached) && connection.excused.add(query.sql.as_str()) {
                error.0.verdict = Verdict::Stale;
            }
            Err(error)
        }
        (result, _) => result,
    }
}

pub(super) async fn fetch_all(
    connection: &mut SqlxConnection,
    query: OwnedQuery,
) -> Result<Vec<PgRow>, Error> {
    let rows = connection.raw.fetch_all(query).await?;
    rows.iter().for_each(|row| connection.rows.note(row));
    Ok(rows)
}

pub(super) async fn fetch_optional(
    connection: &mut SqlxConnection,
    query: OwnedQuery,
) -> Result<Option<PgRow>, Error> {
    Ok(connection.raw.fetch_optional(query).await?.inspect(|row| connection.rows.note(row)))
}

/// With `has_delivered`, it holds the first rows back, and says when it has let them go.
async fn relay(
    connection: &mut SqlxConnection,
    query: OwnedQuery,
    queue: mpsc::UnboundedSender<Item>,
    mut has_delivered: Option<Arc<AtomicBool>>,
) -> Result<(), Error> {
    // If the stream is gone, the rest must still be read off the socket.
    let deliver = |item| drop(queue.unbounded_send(item));
    let mut held_back = Vec::new();
    let (mut items, mut count) = (connection.raw.fetch_many(query), 0);
    while let Some(item) = items.try_next().await? {
        if let Either::Right(row) = &item {
            connection.rows.note(row);
        }
        count += 1;
        held_back.push(item);
        has_delivered
            .take_if(|_| count == HELD_BACK)
            .inspect(|it| it.store(true, Ordering::Relaxed));
        if has_delivered.is_none() {
            held_back.drain(..).for_each(deliver);
        }
        if count % READ_AHEAD == 0 {
            tokio::task::yield_now().await;
        }
    }
    held_back.into_iter().for_each(deliver);
    Ok(())
}
