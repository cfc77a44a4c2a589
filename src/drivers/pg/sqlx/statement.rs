//! A query that owns its data, so that the pool can finish it when its caller does not.

use super::connection::Use;
use super::{Sqlx, SqlxConnection, SqlxError};
use crate::driver::{BoxFuture, Effect, Fault, Operation, Writes};
use crate::drivers::pg::calls::{check_calls, may_lag};
use crate::drivers::pg::error::PostgresError;
use crate::drivers::pg::failure::{Failure, Verdict};
use crate::drivers::pg::readings;
use crate::drivers::pg::rules::{Amount, Cached, HELD_BACK, IN_FAILED_TRANSACTION};
use crate::drivers::pg::tries::Tries;
use crate::drivers::sql::Reading;
use futures::channel::mpsc;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt};
use sqlx_core::error::BoxDynError;
use sqlx_core::executor::{Execute, Executor};
use sqlx_core::row::Row;
use sqlx_core::sql_str::{AssertSqlSafe, SqlSafeStr, SqlStr};
use sqlx_core::{Either, Error};
use sqlx_postgres::{PgArguments, PgConnection, PgQueryResult, PgRow, PgStatement, Postgres};
use std::fmt::{self, Write};
use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Poll;

/// How much a stream reads ahead of its caller, unless a sibling needs the connection.
const READ_AHEAD: Amount = Amount { rows: 256, bytes: 256 << 10 };

pub(super) type Item = Either<PgQueryResult, PgRow>;

#[derive(Clone)]
pub(super) struct OwnedQuery {
    sql: SqlStr,
    statement: Option<PgStatement>,
    /// Without any it is sent as text, and uses no cache.
    arguments: Option<PgArguments>,
    persistent: bool,
}

impl OwnedQuery {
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
        Ok(self.arguments.take())
    }

    fn persistent(&self) -> bool {
        self.persistent
    }
}

/// A query, and the operation that will run it.
pub(super) struct Request {
    operation: Operation<Sqlx>,
    query: OwnedQuery,
    /// Why its parameters could not be encoded.
    unsendable: Option<BoxDynError>,
    reading: Reading,
    /// Dropping it inside a transaction harms neither.
    runs_on: bool,
}

/// What each try of a request shares with its caller.
pub(super) struct Shared {
    query: OwnedQuery,
    reading: Reading,
    /// It may have to run again on another server, so a stream holds its first rows back.
    may_move: bool,
    /// Its caller has had a row, so it cannot run again.
    has_delivered: AtomicBool,
}

impl Request {
    pub(super) fn new<'q>(
        mut query: impl Execute<'q, Postgres>,
        start: impl FnOnce(Effect) -> Operation<Sqlx>,
    ) -> Self {
        let (arguments, unsendable) = match query.take_arguments() {
            Ok(arguments) => (arguments, None),
            Err(cause) => (None, Some(cause)),
        };
        let query = OwnedQuery {
            statement: query.statement().cloned(),
            arguments,
            persistent: query.persistent(),
            sql: query.sql(),
        };
        let reading = readings::read(query.sql.as_str());
        let operation = reading.describe(start(reading.effect).for_library(), query.sql.as_str());
        Self { operation, query, unsendable, reading, runs_on: false }
    }

    /// For a text that is only prepared or described.
    pub(super) fn unrun(sql: SqlStr, mut operation: Operation<Sqlx>) -> Self {
        operation.mark_writes(Writes::No);
        let reading = readings::read(sql.as_str());
        let reading = Reading { calls: 0, effect: reading.effect.min(Effect::Session), ..reading };
        let query = OwnedQuery { sql, statement: None, arguments: None, persistent: true };
        Self {
            operation: operation.for_library(),
            query,
            reading,
            runs_on: false,
            unsendable: None,
        }
    }

    pub(super) fn send<T: Send + 'static>(
        self,
        step: impl for<'c> FnOnce(
            &'c mut PgConnection,
            OwnedQuery,
            &'c Shared,
        ) -> BoxFuture<'c, Result<T, Error>>
        + Clone
        + Send
        + 'static,
    ) -> BoxFuture<'static, Result<T, Error>> {
        let Self { mut operation, mut query, unsendable, reading, runs_on } = self;
        Box::pin(async move {
            if let Some(cause) = unsendable {
                return Err(Error::Encode(cause));
            }
            check_calls(&mut operation, query.sql.as_str(), reading).await?;
            // Only now, or a write could be left out unnoticed.
            if runs_on && !reading.only_reads {
                operation = operation.writing().running_on();
            }
            query.persistent &= !reading.must_not_cache && !may_lag(&operation);
            let (may_move, has_delivered) = (operation.may_use_replica(), AtomicBool::new(false));
            let shared = Arc::new(Shared { query, reading, may_move, has_delivered });
            let mut tries = Tries::default();
            loop {
                let (kept, step) = (shared.clone(), step.clone());
                let sent = operation.send(move |raw| Box::pin(attempt(raw, kept, step))).await;
                if shared.has_delivered.load(Ordering::Relaxed) {
                    return Ok(sent?);
                } else if let Some(result) = tries.settle(&mut operation, sent) {
                    return Ok(result?);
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
        let step = self.send(|raw, query, shared| Box::pin(forward(raw, query, shared, sender)));
        let (mut step, mut failure, mut batch) = (Some(step), None, Vec::new().into_iter());
        Box::pin(stream::poll_fn(move |cx| {
            loop {
                if let Some(item) = batch.next() {
                    return Poll::Ready(Some(Ok(item)));
                } else if let Poll::Ready(Some(next)) = queue.poll_next_unpin(cx) {
                    batch = next.into_iter();
                    continue;
                }
                let Some(running) = &mut step else { return Poll::Ready(failure.take().map(Err)) };
                match running.poll_unpin(cx) {
                    Poll::Ready(result) => (step, failure) = (None, result.err()),
                    Poll::Pending => match queue.poll_next_unpin(cx) {
                        Poll::Ready(Some(next)) => batch = next.into_iter(),
                        _ => return Poll::Pending,
                    },
                }
            }
        }))
    }
}

async fn attempt<T>(
    connection: &mut SqlxConnection,
    shared: Arc<Shared>,
    step: impl for<'c> FnOnce(
        &'c mut PgConnection,
        OwnedQuery,
        &'c Shared,
    ) -> BoxFuture<'c, Result<T, Error>>,
) -> Result<T, SqlxError> {
    let (original, mut query) = (&shared.query, shared.query.clone());
    let binds_named_type = || original.binds_named_type();
    connection.update_caches(Use::Statement(&binds_named_type)).await.map_err(SqlxError)?;
    let is_prepared = query.arguments.is_some();
    let key = match shared.reading.must_not_cache && is_prepared {
        // sqlx would still take it from its cache, if code under a guard has put it there.
        true => Some(format!("{}\n/* uncached */", query.sql.as_str())),
        false => connection.io.cache_key(query.sql.as_str()),
    };
    if let Some(key) = key {
        query.sql = AssertSqlSafe(key).into_sql_str();
        query.statement = None;
    }
    connection.io.expect_statement(shared.reading);
    let error = match step(connection.raw().map_err(SqlxError)?, query, &shared).await {
        Ok(value) => {
            connection.excused.remove(original.sql.as_str());
            return Ok(value);
        }
        Err(error) => error,
    };
    let mut failure = connection.explain(error);
    // sqlx sends a stale statement again unless it knows of a transaction, and it knows of none
    // whose BEGIN went in front of that statement.
    if failure.server.as_ref().is_some_and(|error| error.sqlstate == IN_FAILED_TRANSACTION)
        && let Some(cause) = connection.io.heard.take_stale()
    {
        failure = Failure::new(cause.to_string(), Some(cause), Fault::Other);
    }
    let cached = Cached { statement: original.persistent, types: binds_named_type() };
    if is_prepared
        && !shared.has_delivered.load(Ordering::Relaxed)
        && failure.is_explained_by(cached)
        && connection.excused.add(original.sql.as_str())
    {
        connection.io.seen.note_stale();
        failure.verdict = Verdict::Stale;
    }
    Err(SqlxError(PostgresError::from(failure)))
}

fn size_of_row(row: &PgRow) -> usize {
    let size = |index| Some(row.try_get_raw(index).ok()?.as_bytes().ok()?.len());
    (0..row.len()).filter_map(size).sum()
}

/// Reads a stream's rows into its queue.
async fn forward(
    connection: &mut PgConnection,
    query: OwnedQuery,
    shared: &Shared,
    queue: mpsc::UnboundedSender<Vec<Item>>,
) -> Result<(), Error> {
    let (mut items, mut batch) = (connection.fetch_many(query), Vec::new());
    let mut so_far = Amount::default();
    poll_fn(|cx| {
        let mut this_time = Amount::default();
        let end = loop {
            let item = match items.poll_next_unpin(cx) {
                Poll::Ready(Some(Ok(item))) => batch.push_mut(item),
                end => break end.map(|end| end.transpose().map(drop)),
            };
            let size = item.as_ref().right().map_or(0, size_of_row);
            so_far.add_row(size);
            this_time.add_row(size);
            if !this_time.is_below(READ_AHEAD) {
                cx.waker().wake_by_ref();
                break Poll::Pending;
            }
        };
        let is_held_back = shared.may_move
            && !shared.has_delivered.load(Ordering::Relaxed)
            && so_far.is_below(HELD_BACK)
            && !matches!(end, Poll::Ready(Ok(())));
        if !is_held_back && !batch.is_empty() {
            shared.has_delivered.store(true, Ordering::Relaxed);
            // If the stream is gone, the rest must still be read off the socket.
            let room = if end.is_ready() { 0 } else { batch.len() };
            drop(queue.unbounded_send(std::mem::replace(&mut batch, Vec::with_capacity(room))));
        }
        end
    })
    .await
}
