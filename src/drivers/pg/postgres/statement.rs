//! Running one statement through the cache.

use super::Postgres;
use super::cache::Prepared;
use super::connection::PostgresConnection;
use super::params::{Encoded, Params, encode};
use crate::Error;
use crate::driver::Operation;
use crate::drivers::pg::calls::{self, check_calls};
use crate::drivers::pg::error::{Cause, PostgresError, server_error};
use crate::drivers::pg::pipeline::Flying;
use crate::drivers::pg::rules::Cached;
use crate::drivers::pg::tries::Tries;
use crate::drivers::rows::{Keep, RowCount, Rows};
use crate::drivers::sql::Reading;
use futures::TryStreamExt;
use std::pin::pin;
use tokio_postgres::{Client, Row, RowStream};

pub(super) struct Answer {
    pub(super) rows: Rows<Row>,
    pub(super) affected: u64,
}

/// A statement that is ready to send.
pub(super) struct Bound {
    prepared: Prepared,
    params: Vec<Encoded>,
    /// It was prepared for this call, so it cannot be stale.
    pub(super) is_fresh: bool,
    may_share: bool,
}

/// A statement's text, and the operation that will run it.
pub(super) struct Request<'a> {
    pub(super) operation: Operation<Postgres>,
    pub(super) sql: &'a str,
    pub(super) reading: Reading,
}

impl Request<'_> {
    pub(super) async fn fetch<T: Send + 'static>(
        mut self,
        params: Params<'_>,
        keep: Keep,
        shape: fn(Answer) -> Result<T, RowCount>,
    ) -> Result<T, Error> {
        self.operation = self.operation.pipelined();
        let mut tries = Tries::default();
        self.check_calls().await?;
        loop {
            let result = match self.bind(params).await {
                Ok(bound) => self.send(bound, keep, shape).await,
                Err(error) => Some(Err(error)),
            };
            if let Some(result) = result.and_then(|it| tries.settle(&mut self.operation, it)) {
                return result;
            }
        }
    }

    /// `None` if it must be bound and sent again.
    fn send<T: Send + 'static>(
        &mut self,
        bound: Bound,
        keep: Keep,
        shape: fn(Answer) -> Result<T, RowCount>,
    ) -> impl Future<Output = Option<Result<T, Error>>> {
        let (reading, is_fresh) = (self.reading, bound.is_fresh);
        let flying = Flying {
            reading,
            size: bound.params.iter().map(Encoded::size).sum(),
            may_share: bound.may_share,
        };
        let ask = move |connection: &mut PostgresConnection| {
            connection.set_cache_aside_if_outdated();
            let client = connection.client.clone();
            async move { collect(bound.open(&client).await?, keep).await }
        };
        flying.send(&mut self.operation, ask, move |connection, answer| {
            let answer = answer.map_err(|error| connection.explain_for(is_fresh, error))?;
            Ok(shape(answer).map_err(Cause::RowCount)?)
        })
    }

    pub(super) async fn batch(mut self) -> Result<(), Error> {
        self.check_calls().await?;
        loop {
            let (sql, reading) = (self.sql.to_owned(), self.reading);
            let step = self.operation.send(move |connection| {
                Box::pin(async move {
                    connection.note(reading);
                    let result = connection.client.batch_execute(&sql).await;
                    result.map_err(|error| connection.explain(error))
                })
            });
            let result = step.await;
            if let Some(result) = Tries::default().settle(&mut self.operation, result) {
                return result;
            }
        }
    }

    pub(super) fn check_calls(&mut self) -> impl Future<Output = Result<(), Error>> {
        check_calls(&mut self.operation, self.sql, self.reading)
    }

    /// Finds or prepares the statement, and encodes the parameters for it.
    pub(super) async fn bind(&mut self, params: Params<'_>) -> Result<Bound, Error> {
        let (mut prepared_on, mut has_fresh_types) = (None, false);
        let may_lag = calls::may_lag(&self.operation);
        loop {
            let connection = self.operation.connection().await?;
            let is_fresh = prepared_on.replace(connection.number) == Some(connection.number);
            if !is_fresh {
                connection.update_caches();
            }
            if may_lag && !is_fresh {
                connection.cache.clear();
                connection.client.clear_type_cache();
            }
            let key = connection.io.cache_key(self.sql);
            let key = key.as_deref().unwrap_or(self.sql);
            if self.reading.must_not_cache && !is_fresh {
                // A call that was dropped after its prepare has left it there.
                connection.cache.remove(key);
            }
            if let Some(prepared) = connection.cache.get(key, !self.reading.must_not_cache) {
                match encode(params, prepared.types()) {
                    Ok(params) => {
                        let may_share = connection.io.may_share();
                        return Ok(Bound { prepared, params, is_fresh, may_share });
                    }
                    Err(error) if is_fresh && has_fresh_types => {
                        return self.operation.send(|_| Box::pin(async { Err(error) })).await;
                    }
                    // A column's type, or an enum's labels, may have changed since it was prepared.
                    Err(_) => {
                        connection.cache.remove(key);
                        connection.client.clear_type_cache();
                        has_fresh_types = true;
                    }
                }
            }
            let sql = self.sql.to_owned();
            self.operation.send(|connection| Box::pin(connection.learn(sql))).await?;
        }
    }
}

impl Bound {
    pub(super) async fn open(&self, client: &Client) -> Result<RowStream, tokio_postgres::Error> {
        match &self.prepared {
            Prepared::Named(statement) => client.query_raw(statement, &self.params).await,
            Prepared::Unnamed { sql, types } => {
                let params: Vec<_> = self.params.iter().zip(types.iter().cloned()).collect();
                client.query_typed_raw(sql, params).await
            }
        }
    }
}

impl PostgresConnection {
    pub(super) fn explain_for(
        &mut self,
        is_fresh: bool,
        error: tokio_postgres::Error,
    ) -> PostgresError {
        let cached = Cached { statement: !is_fresh, types: !is_fresh };
        if !server_error(&error).is_some_and(|error| cached.explains(&error)) {
            return self.explain(error);
        }
        self.cache.clear();
        self.client.clear_type_cache();
        Cause::StaleStatement(error).into()
    }
}

async fn collect(stream: RowStream, keep: Keep) -> Result<Answer, tokio_postgres::Error> {
    let mut stream = pin!(stream);
    let mut rows = Rows::new(keep);
    while let Some(row) = stream.try_next().await? {
        rows.push(row);
    }
    Ok(Answer { rows, affected: stream.rows_affected().unwrap_or(0) })
}
