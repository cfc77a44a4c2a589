//! sqlx's `Executor`, the same on a pool and on a handle.

use super::Sqlx;
use super::statement::{Item, Request};
use crate::driver::{BoxFuture, Effect};
use crate::{Conn, Pool};
use futures::stream::BoxStream;
use sqlx_core::Error;
use sqlx_core::describe::Describe;
use sqlx_core::executor::{Execute, Executor};
use sqlx_core::sql_str::SqlStr;
use sqlx_postgres::{PgQueryResult, PgRow, PgStatement, PgTypeInfo, Postgres};

macro_rules! executor {
    ($(#[$doc:meta])* $owner:ty) => {
        $(#[$doc])*
        ///
        /// Each joins the ambient transaction. Cancelling one stops it on the server and fails the
        /// transaction or savepoint that it is in. Outside a transaction, it may have taken effect.
        ///
        /// A stream that is dropped inside a transaction is read to its end instead, and the
        /// transaction goes on. sqlx builds `fetch_all` of `query_as` and `query!` on a stream.
        impl<'c> Executor<'c> for &'_ $owner {
            type Database = Postgres;

            fn execute<'e, 'q: 'e, E>(self, query: E) -> BoxFuture<'e, Result<PgQueryResult, Error>>
            where
                'c: 'e,
                E: 'q + Execute<'q, Postgres>,
            {
                Request::new(query, |effect| self.operation(effect)).send(|raw, query, _| raw.execute(query))
            }

            fn fetch_many<'e, 'q: 'e, E>(self, query: E) -> BoxStream<'e, Result<Item, Error>>
            where
                'c: 'e,
                E: 'q + Execute<'q, Postgres>,
            {
                Request::new(query, |effect| self.operation(effect)).stream()
            }

            fn fetch_all<'e, 'q: 'e, E>(self, query: E) -> BoxFuture<'e, Result<Vec<PgRow>, Error>>
            where
                'c: 'e,
                E: 'q + Execute<'q, Postgres>,
            {
                Request::new(query, |effect| self.operation(effect)).send(|raw, query, _| raw.fetch_all(query))
            }

            fn fetch_optional<'e, 'q: 'e, E>(self, query: E) -> BoxFuture<'e, Result<Option<PgRow>, Error>>
            where
                'c: 'e,
                E: 'q + Execute<'q, Postgres>,
            {
                Request::new(query, |effect| self.operation(effect)).send(|raw, query, _| raw.fetch_optional(query))
            }

            fn prepare_with<'e>(self, sql: SqlStr, parameters: &'e [PgTypeInfo]) -> BoxFuture<'e, Result<PgStatement, Error>>
            where
                'c: 'e,
            {
                let parameters = parameters.to_vec();
                Request::unrun(sql, self.operation(Effect::Plain)).send(|raw, query, _| {
                    Box::pin(async move { raw.prepare_with(query.sql(), &parameters).await })
                })
            }

            fn describe<'e>(self, sql: SqlStr) -> BoxFuture<'e, Result<Describe<Postgres>, Error>>
            where
                'c: 'e,
            {
                Request::unrun(sql, self.operation(Effect::Plain)).send(|raw, query, _| raw.describe(query.sql()))
            }
        }
    };
}

executor! {
    /// Queries on the current scope's connection, or outside a scope on a checkout for each.
    Pool<Sqlx>
}

executor! {
    /// Queries on this connection.
    Conn<Sqlx>
}
