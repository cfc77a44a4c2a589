//! A query that owns its data, so that the pool can finish it when its caller does not.

use super::Sqlx;
use crate::driver::{BoxFuture, Effect, Operation};
use crate::drivers::sql::{Dialect, Reading, inspect};
use futures::channel::mpsc;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt, TryStreamExt};
use sqlx_core::error::BoxDynError;
use sqlx_core::executor::{Execute, Executor};
use sqlx_core::sql_str::SqlStr;
use sqlx_core::{Either, Error};
use sqlx_postgres::{PgArguments, PgConnection, PgQueryResult, PgRow, PgStatement, Postgres};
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
        Self { operation: start(reading.effect), query, reading }
    }

    pub(super) fn send<T, F>(self, step: F) -> BoxFuture<'static, Result<T, Error>>
    where
        T: Send + 'static,
        F: for<'c> FnOnce(&'c mut PgConnection, OwnedQuery) -> BoxFuture<'c, Result<T, Error>>
            + Send
            + 'static,
    {
        let Self { mut operation, query, reading } = self;
        Box::pin(async move {
            let sent = operation.send(move |connection| {
                Box::pin(async move {
                    connection.seen.note(reading);
                    let result = step(connection, query).await;
                    result.map_err(|error| connection.explain(error))
                })
            });
            Ok(sent.await?)
        })
    }

    /// sqlx builds `query_as(..).fetch_all(..)` on this too, so it must not shut siblings out. The
    /// step is polled only when its rows have been taken. If a sibling needs the connection
    /// meanwhile, the pool runs the step to its end, and the rest of the rows queue here.
    pub(super) fn stream<'a>(self) -> BoxStream<'a, Result<Item, Error>> {
        let (sender, mut queue) = mpsc::unbounded();
        let step = self.send(|connection, query| Box::pin(relay(connection, query, sender)));
        let (mut step, mut failure) = (Some(step), None);
        Box::pin(stream::poll_fn(move |cx| {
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

async fn relay(
    connection: &mut PgConnection,
    query: OwnedQuery,
    queue: mpsc::UnboundedSender<Item>,
) -> Result<(), Error> {
    let (mut items, mut count) = (connection.fetch_many(query), 0);
    while let Some(item) = items.try_next().await? {
        // If the stream is gone, the rest must still be read off the socket.
        drop(queue.unbounded_send(item));
        count += 1;
        if count % READ_AHEAD == 0 {
            tokio::task::yield_now().await;
        }
    }
    Ok(())
}
