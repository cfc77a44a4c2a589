//! The statement methods, the same on a pool and on a handle.

use super::connection::opens_other_database;
use super::{Param, Row, Sqlite};
use crate::driver::{Effect, Operation};
use crate::drivers::sql::{Dialect, Reading, inspect};
use crate::{Conn, Error, Pool};
use rusqlite::{Connection, params_from_iter};
use std::sync::Arc;

macro_rules! statement_methods {
    ($(#[$doc:meta])* $owner:ty) => {
        $(#[$doc])*
        ///
        /// Each joins the ambient transaction. Cancelling one interrupts it, and fails the
        /// transaction that it is in. Outside a transaction, it may have taken effect.
        impl $owner {
            /// Runs a statement and returns its rows.
            #[track_caller]
            pub fn query(&self, sql: &str, params: &[&dyn Param]) -> impl Future<Output = Result<Vec<Row>, Error>> + Send + use<> {
                fetch(self.statement(sql), sql, params, |rows, _| Ok(rows))
            }

            /// Runs a statement that returns exactly one row.
            #[track_caller]
            pub fn query_one(&self, sql: &str, params: &[&dyn Param]) -> impl Future<Output = Result<Row, Error>> + Send + use<> {
                fetch(self.statement(sql), sql, params, |rows, _| at_most_one(rows)?.ok_or(rusqlite::Error::QueryReturnedNoRows))
            }

            /// Runs a statement that returns at most one row.
            #[track_caller]
            pub fn query_opt(&self, sql: &str, params: &[&dyn Param]) -> impl Future<Output = Result<Option<Row>, Error>> + Send + use<> {
                fetch(self.statement(sql), sql, params, |rows, _| at_most_one(rows))
            }

            /// Runs a statement and returns how many rows it changed.
            #[track_caller]
            pub fn execute(&self, sql: &str, params: &[&dyn Param]) -> impl Future<Output = Result<u64, Error>> + Send + use<> {
                fetch(self.statement(sql), sql, params, |_, changed| Ok(changed))
            }

            /// Runs statements that are separated by semicolons and have no parameters.
            #[track_caller]
            pub fn batch_execute(&self, sql: &str) -> impl Future<Output = Result<(), Error>> + Send + use<> {
                run(self.statement(sql), sql.to_owned(), |raw, sql| raw.execute_batch(sql))
            }

            /// Runs `f` with rusqlite's connection, on a blocking thread.
            ///
            /// The pool sees its error, but not what it ran, so the session no longer counts as plain.
            #[track_caller]
            pub fn call<T, F>(&self, f: F) -> impl Future<Output = Result<T, Error>> + Send + use<T, F>
            where
                T: Send + 'static,
                F: FnOnce(&mut Connection) -> rusqlite::Result<T> + Send + 'static,
            {
                let mut operation = self.operation(Effect::Unknown).traced(String::new);
                async move { operation.send(|connection| Box::pin(connection.call(f))).await }
            }

            #[track_caller]
            fn statement(&self, sql: &str) -> Request {
                let reading = inspect(sql, Dialect::Sqlite);
                let operation = reading.describe(self.operation(reading.effect), sql);
                (if reading.writes && !opens_other_database(reading) { operation.writing() } else { operation }, reading)
            }
        }
    };
}

statement_methods! {
    /// Statements on the current scope's connection, or outside a scope on a checkout for each.
    Pool<Sqlite>
}

statement_methods! {
    /// Statements on this connection.
    Conn<Sqlite>
}

type Request = (Operation<Sqlite>, Reading);

async fn run<T, F>((mut operation, reading): Request, sql: String, f: F) -> Result<T, Error>
where
    T: Send + 'static,
    F: FnOnce(&mut Connection, &str) -> rusqlite::Result<T> + Send + 'static,
{
    if (reading.reads_id || reading.reads_counts)
        && operation.send(move |connection| Box::pin(connection.lacks_state(reading))).await?
    {
        operation.check_same_connection()?;
    }
    operation.send(move |connection| Box::pin(connection.statement(sql, reading, f))).await
}

/// `shape` gets the rows, and the number of rows changed.
fn fetch<T: Send + 'static>(
    request: Request,
    sql: &str,
    params: &[&dyn Param],
    shape: fn(Vec<Row>, u64) -> rusqlite::Result<T>,
) -> impl Future<Output = Result<T, Error>> + Send + use<T> {
    let params: Vec<_> = params.iter().map(|param| param.to_value()).collect();
    run(request, sql.to_owned(), move |raw, sql| {
        let mut statement = raw.prepare_cached(sql)?;
        let changes_before = raw.total_changes();
        let mut found = statement.query(params_from_iter(params))?;
        let (mut rows, mut columns) = (Vec::new(), None);
        while let Some(row) = found.next()? {
            // Read after the first step, which prepares the statement again if the schema has changed.
            let columns: &Arc<[String]> = columns.get_or_insert_with(|| {
                IntoIterator::into_iter(row.as_ref().column_names()).map(str::to_owned).collect()
            });
            let values =
                (0..columns.len()).map(|index| row.get(index)).collect::<rusqlite::Result<_>>()?;
            rows.push(Row { columns: columns.clone(), values });
        }
        // `changes` alone would repeat an earlier statement's count.
        shape(rows, if raw.total_changes() == changes_before { 0 } else { raw.changes() })
    })
}

fn at_most_one(mut rows: Vec<Row>) -> rusqlite::Result<Option<Row>> {
    if rows.len() > 1 { Err(rusqlite::Error::QueryReturnedMoreThanOneRow) } else { Ok(rows.pop()) }
}
