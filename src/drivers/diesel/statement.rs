//! Diesel's query traits, the same on a `Conn` and on a `Handle`.

use super::captured::Captured;
use super::connection::{DieselConnection, Row};
use super::{Diesel, Handle};
use crate::Conn;
use crate::driver::{BoxFuture, Effect, Operation};
use crate::drivers::sql::{Dialect, inspect};
use diesel::associations::Identifiable;
use diesel::connection::{Instrumentation, InstrumentationEvent, StrQueryHelper};
use diesel::pg::Pg;
use diesel::query_builder::UpdateStatement;
use diesel::query_builder::{AsChangeset, AsQuery, IntoUpdateTarget, QueryFragment, QueryId};
use diesel::{QueryResult, Table};
use diesel_async::methods::LoadQuery;
use diesel_async::{
    AsyncConnectionCore, RunQueryDsl, SimpleAsyncConnection, UpdateAndFetchResults,
};
use futures::stream::{self, BoxStream};

/// Something that queries run on.
pub(super) trait Source: Send {
    fn start(&self, effect: Effect) -> Operation<Diesel>;

    fn may_cache(&self) -> bool {
        true
    }

    fn observer(&mut self) -> Option<&mut dyn Instrumentation> {
        None
    }
}

impl Source for Conn<Diesel> {
    fn start(&self, effect: Effect) -> Operation<Diesel> {
        self.operation(effect)
    }
}

type Step<T> = for<'c> fn(&'c mut DieselConnection, Captured) -> BoxFuture<'c, QueryResult<T>>;

async fn send<T: Send + 'static>(
    source: &mut impl Source,
    query: QueryResult<Captured>,
    step: Step<T>,
) -> QueryResult<T> {
    let mut query = query?;
    query.may_cache &= source.may_cache();
    let reading = inspect(&query.sql, Dialect::Postgres);
    let observed = source.observer().map(|observer| {
        observer.on_connection_event(InstrumentationEvent::start_query(&StrQueryHelper::new(
            &query.sql,
        )));
        query.sql.clone()
    });
    let mut operation = source.start(reading.effect);
    let sent = operation.send(move |connection| {
        Box::pin(async move {
            connection.seen.note(reading);
            let result = step(connection, query).await;
            result.map_err(|error| connection.explain(error))
        })
    });
    let result = sent.await.map_err(Into::into);
    drop(operation);
    if let Some((observer, sql)) = source.observer().zip(observed) {
        let sql = StrQueryHelper::new(&sql);
        observer
            .on_connection_event(InstrumentationEvent::finish_query(&sql, result.as_ref().err()));
    }
    result
}

/// Every row is read first. `get_result` drops its stream after one row, and that must not stop
/// the statement or hide a late error.
fn load(
    connection: &mut DieselConnection,
    query: Captured,
) -> BoxFuture<'_, QueryResult<BoxStream<'static, QueryResult<Row>>>> {
    Box::pin(async {
        let rows = connection.rows(query).await?;
        Ok(Box::pin(stream::iter(rows.into_iter().map(Ok))) as BoxStream<'static, _>)
    })
}

fn execute(
    connection: &mut DieselConnection,
    query: Captured,
) -> BoxFuture<'_, QueryResult<usize>> {
    connection.execute_returning_count(query)
}

fn batch(connection: &mut DieselConnection, query: Captured) -> BoxFuture<'_, QueryResult<()>> {
    Box::pin(async move { connection.batch_execute(&query.sql).await })
}

macro_rules! query_traits {
    ($source:ty) => {
        impl SimpleAsyncConnection for $source {
            async fn batch_execute(&mut self, sql: &str) -> QueryResult<()> {
                send(self, Ok(Captured::text(sql, false)), batch).await
            }
        }

        /// Each query joins the ambient transaction. Cancelling one stops it on the server, and
        /// fails the transaction or savepoint that it is in. Outside a transaction, it may have
        /// taken effect.
        impl AsyncConnectionCore for $source {
            type ExecuteFuture<'conn, 'query> = BoxFuture<'conn, QueryResult<usize>>;
            type LoadFuture<'conn, 'query> =
                BoxFuture<'conn, QueryResult<Self::Stream<'conn, 'query>>>;
            type Stream<'conn, 'query> = BoxStream<'static, QueryResult<Row>>;
            type Row<'conn, 'query> = Row;
            type Backend = Pg;

            fn load<'conn, 'query, T>(&'conn mut self, query: T) -> Self::LoadFuture<'conn, 'query>
            where
                T: AsQuery + 'query,
                T::Query: QueryFragment<Pg> + QueryId + 'query,
            {
                Box::pin(send(self, Captured::of(&query.as_query()), load))
            }

            fn execute_returning_count<'conn, 'query, T>(
                &'conn mut self,
                query: T,
            ) -> Self::ExecuteFuture<'conn, 'query>
            where
                T: QueryFragment<Pg> + QueryId + 'query,
            {
                Box::pin(send(self, Captured::of(&query), execute))
            }
        }

        /// Gives `save_changes`.
        impl<'q, Changes, Output, Target, Filter> UpdateAndFetchResults<Changes, Output> for $source
        where
            Changes: Copy + Send + Identifiable<Table = Target> + AsChangeset<Target = Target>,
            Changes: IntoUpdateTarget<WhereClause = Filter>,
            Changes::Changeset: Send + 'q,
            Target: Table<FromClause: Send> + 'q,
            Filter: Send + 'q,
            Output: Send + 'static,
            UpdateStatement<Target, Filter, Changes::Changeset>:
                AsQuery + LoadQuery<'q, Self, Output>,
        {
            fn update_and_fetch<'conn, 'changes>(
                &'conn mut self,
                changes: Changes,
            ) -> BoxFuture<'changes, QueryResult<Output>>
            where
                Changes: 'changes,
                'conn: 'changes,
            {
                Box::pin(async move { diesel::update(changes).set(changes).get_result(self).await })
            }
        }
    };
}

query_traits!(Conn<Diesel>);
query_traits!(Handle);
