//! The statement methods, the same on a pool and on a handle.

use super::statement::Request;
use super::{BinaryCopyIn, BinaryCopyOut, CopyIn, CopyOut, Postgres, RowStream};
use crate::drivers::pg::readings;
use crate::drivers::rows::Keep;
use crate::{Conn, Error, Pool};
use tokio_postgres::Row;
use tokio_postgres::types::{ToSql, Type};

macro_rules! statement_methods {
    ($(#[$doc:meta])* $owner:ty) => {
        $(#[$doc])*
        ///
        /// Each joins the ambient transaction. Cancelling one stops it on the server, and fails the
        /// transaction or savepoint that it is in. Outside a transaction, it may have taken effect.
        ///
        /// Prepared ones that an owner awaits together are pipelined, in the order of their first polls.
        impl $owner {
            /// Runs a statement and returns its rows.
            #[track_caller]
            pub fn query<'a>(&self, sql: &'a str, params: &'a [&'a (dyn ToSql + Sync)]) -> impl Future<Output = Result<Vec<Row>, Error>> + Send + use<'a> {
                self.request(sql).fetch(params, Keep::All, |answer| Ok(answer.rows.kept))
            }

            /// Runs a statement that returns exactly one row.
            #[track_caller]
            pub fn query_one<'a>(&self, sql: &'a str, params: &'a [&'a (dyn ToSql + Sync)]) -> impl Future<Output = Result<Row, Error>> + Send + use<'a> {
                self.request(sql).fetch(params, Keep::First, |answer| answer.rows.exactly_one())
            }

            /// Runs a statement that returns at most one row.
            #[track_caller]
            pub fn query_opt<'a>(&self, sql: &'a str, params: &'a [&'a (dyn ToSql + Sync)]) -> impl Future<Output = Result<Option<Row>, Error>> + Send + use<'a> {
                self.request(sql).fetch(params, Keep::First, |answer| answer.rows.at_most_one())
            }

            /// Runs a statement and returns how many rows it affected.
            #[track_caller]
            pub fn execute<'a>(&self, sql: &'a str, params: &'a [&'a (dyn ToSql + Sync)]) -> impl Future<Output = Result<u64, Error>> + Send + use<'a> {
                self.request(sql).fetch(params, Keep::None, |answer| Ok(answer.affected))
            }

            /// Runs statements that are separated by semicolons and have no parameters.
            #[track_caller]
            pub fn batch_execute<'a>(&self, sql: &'a str) -> impl Future<Output = Result<(), Error>> + Send + use<'a> {
                self.request(sql).batch()
            }

            /// Runs a query and returns its rows as they arrive. It has its connection until it ends.
            #[track_caller]
            pub fn query_stream<'a>(&self, sql: &'a str, params: &'a [&'a (dyn ToSql + Sync)]) -> impl Future<Output = Result<RowStream, Error>> + Send + use<'a> {
                self.request(sql).stream(params)
            }

            /// Starts a `COPY .. FROM STDIN`. It has its connection until it ends.
            #[track_caller]
            pub fn copy_in<'a>(&self, sql: &'a str) -> impl Future<Output = Result<CopyIn, Error>> + Send + use<'a> {
                self.request(sql).copy_in()
            }

            /// Starts a `COPY .. TO STDOUT`. It has its connection until it ends.
            #[track_caller]
            pub fn copy_out<'a>(&self, sql: &'a str) -> impl Future<Output = Result<CopyOut, Error>> + Send + use<'a> {
                self.request(sql).copy_out()
            }

            /// Starts a `COPY .. FROM STDIN (FORMAT binary)` that takes typed rows. It is refused unless
            /// `types` are those of its columns, in order. It has its connection until it ends.
            #[track_caller]
            pub fn copy_in_binary<'a>(&self, sql: &'a str, types: &'a [Type]) -> impl Future<Output = Result<BinaryCopyIn, Error>> + Send + use<'a> {
                self.request(sql).copy_in_binary(types)
            }

            /// Starts a `COPY .. TO STDOUT (FORMAT binary)` that gives typed rows. It is refused unless
            /// `types` are those of its columns, in order. It has its connection until it ends.
            #[track_caller]
            pub fn copy_out_binary<'a>(&self, sql: &'a str, types: &'a [Type]) -> impl Future<Output = Result<BinaryCopyOut, Error>> + Send + use<'a> {
                self.request(sql).copy_out_binary(types)
            }

            #[track_caller]
            fn request<'a>(&self, sql: &'a str) -> Request<'a> {
                let reading = readings::read(sql);
                Request { operation: reading.describe(self.operation(reading.effect), sql), sql, reading }
            }
        }
    };
}

statement_methods! {
    /// Statements on the current scope's connection, or outside a scope on a checkout for each.
    Pool<Postgres>
}

statement_methods! {
    /// Statements on this connection.
    Conn<Postgres>
}
