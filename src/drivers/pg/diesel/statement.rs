//! Diesel's query traits, the same on a `Conn`, on a `Handle` and on a reference to either.

use super::DieselError;
use super::captured::{Captured, Resolved};
use super::connection::{DieselConnection, Row, Step, rows};
use super::{Diesel, Handle};
use crate::driver::{BoxFuture, Effect, Operation};
use crate::drivers::pg::calls::{check_calls, may_lag};
use crate::drivers::pg::pipeline::Flying;
use crate::drivers::pg::readings;
use crate::drivers::pg::tries::Tries;
use crate::drivers::sql::Reading;
use crate::{Conn, Error};
use diesel::associations::Identifiable;
use diesel::connection::{Instrumentation, InstrumentationEvent, StrQueryHelper};
use diesel::pg::Pg;
use diesel::query_builder::UpdateStatement;
use diesel::query_builder::{AsChangeset, AsQuery, IntoUpdateTarget, QueryFragment, QueryId};
use diesel::{QueryResult, Table};
use diesel_async::methods::LoadQuery;
use diesel_async::{
    AsyncConnectionCore, AsyncPgConnection, RunQueryDsl, SimpleAsyncConnection,
    UpdateAndFetchResults,
};
use futures::stream::{self, BoxStream};
use parking_lot::Mutex;
use std::sync::Arc;

/// Something that queries run on.
pub(super) trait Source: Sync {
    fn start(&self, effect: Effect) -> Operation<Diesel>;

    fn may_cache(&self) -> bool {
        true
    }

    fn observer(&self) -> Option<Observer> {
        None
    }
}

/// A handle's instrumentation, which its queries can have side by side.
#[derive(Clone)]
pub(super) struct Observer(Arc<Mutex<dyn Instrumentation>>);

impl Observer {
    pub(super) fn new(instrumentation: impl Instrumentation) -> Self {
        Self(Arc::new(Mutex::new(instrumentation)))
    }
}

impl Instrumentation for Observer {
    fn on_connection_event(&mut self, event: InstrumentationEvent<'_>) {
        self.0.lock().on_connection_event(event);
    }
}

impl Source for Conn<Diesel> {
    fn start(&self, effect: Effect) -> Operation<Diesel> {
        self.operation(effect)
    }
}

async fn send<T: Send + 'static, S: Source>(
    source: &S,
    query: QueryResult<Captured>,
    step: Step<T>,
) -> QueryResult<T> {
    let mut query = query?;
    let reading = readings::read(&query.sql);
    query.may_cache &= source.may_cache() && !reading.must_not_cache;
    let observed = source.observer().map(|mut observer| {
        observer.on_connection_event(InstrumentationEvent::start_query(&StrQueryHelper::new(
            &query.sql,
        )));
        (observer, query.sql.clone())
    });
    let mut operation =
        reading.describe(source.start(reading.effect).for_library().pipelined(), &query.sql);
    query.may_cache &= !may_lag(&operation);
    let query = Arc::new(query);
    let mut tries = Tries::default();
    let mut refusal = check_calls(&mut operation, &query.sql, reading).await.err();
    let result = loop {
        if let Some(error) = refusal.take() {
            break Err(error.into());
        }
        let sent = attempt(&mut operation, query.clone(), reading, step).await;
        if let Some(result) = sent.and_then(|sent| tries.settle(&mut operation, sent)) {
            break result.map_err(Into::into);
        }
    };
    drop(operation);
    if let Some((mut observer, sql)) = observed {
        let sql = StrQueryHelper::new(&sql);
        observer
            .on_connection_event(InstrumentationEvent::finish_query(&sql, result.as_ref().err()));
    }
    result
}

/// `None` if it must be sent again.
async fn attempt<T: Send + 'static>(
    operation: &mut Operation<Diesel>,
    query: Arc<Captured>,
    reading: Reading,
    step: Step<T>,
) -> Option<Result<T, Error>> {
    let connection = match operation.connection().await {
        Ok(connection) => connection,
        Err(error) => return Some(Err(error)),
    };
    let Some(resolved) = connection.find_prepared(&query) else {
        let alone =
            operation.send(move |connection| Box::pin(prepare(connection, query, reading, step)));
        return Some(alone.await);
    };
    let flying = Flying { reading, size: resolved.size(), may_share: connection.io.may_share() };
    let ask = move |connection: &mut DieselConnection| {
        let raw = connection.raw.clone();
        async move { step(&raw, resolved).await }
    };
    flying.send(operation, ask, move |connection, result| finish(connection, &query, result)).await
}

async fn prepare<T>(
    connection: &mut DieselConnection,
    query: Arc<Captured>,
    reading: Reading,
    step: Step<T>,
) -> Result<T, DieselError> {
    if connection.io.meaning() == 0 {
        connection.expect_bare_statements();
    }
    connection.empty_outdated_caches();
    connection.io.expect_statement(reading);
    let result = connection.prepare_and_run(&query, step).await;
    finish(connection, &query, result)
}

fn finish<T>(
    connection: &mut DieselConnection,
    query: &Captured,
    result: QueryResult<T>,
) -> Result<T, DieselError> {
    if result.is_ok() {
        connection.excused.remove(&query.sql);
    }
    result.map_err(|error| DieselError(connection.explain(error, Some(query))))
}

fn load(
    raw: &AsyncPgConnection,
    query: Resolved,
) -> BoxFuture<'_, QueryResult<BoxStream<'static, QueryResult<Row>>>> {
    Box::pin(async {
        let rows = rows(raw, query).await?;
        Ok(Box::pin(stream::iter(rows.into_iter().map(Ok))) as BoxStream<'static, _>)
    })
}

fn execute(mut raw: &AsyncPgConnection, query: Resolved) -> BoxFuture<'_, QueryResult<usize>> {
    raw.execute_returning_count(query)
}

fn batch(mut raw: &AsyncPgConnection, resolved: Resolved) -> BoxFuture<'_, QueryResult<()>> {
    Box::pin(async move { raw.batch_execute(&resolved.query.sql).await })
}

macro_rules! query_traits {
    // The futures of a reference last as long as that does, so that several can be under way.
    ($source:ty, $future:lifetime $(, $shared:lifetime)?) => {
        impl<$($shared)?> SimpleAsyncConnection for $(&$shared)? $source {
            async fn batch_execute(&mut self, sql: &str) -> QueryResult<()> {
                send::<_, $source>(self, Ok(Captured::text(sql, false)), batch).await
            }
        }

        /// Each query joins the ambient transaction. Cancelling one stops it on the server, and
        /// fails the transaction or savepoint that it is in. Outside a transaction, it may have
        /// taken effect.
        impl<$($shared)?> AsyncConnectionCore for $(&$shared)? $source {
            type ExecuteFuture<'conn, 'query> = BoxFuture<$future, QueryResult<usize>>;
            type LoadFuture<'conn, 'query> =
                BoxFuture<$future, QueryResult<Self::Stream<'conn, 'query>>>;
            type Stream<'conn, 'query> = BoxStream<'static, QueryResult<Row>>;
            type Row<'conn, 'query> = Row;
            type Backend = Pg;

            fn load<'conn, 'query, T>(&'conn mut self, query: T) -> Self::LoadFuture<'conn, 'query>
            where
                T: AsQuery + 'query,
                T::Query: QueryFragment<Pg> + QueryId + 'query,
            {
                Box::pin(send::<_, $source>(self, Captured::of(&query.as_query()), load))
            }

            fn execute_returning_count<'conn, 'query, T>(
                &'conn mut self,
                query: T,
            ) -> Self::ExecuteFuture<'conn, 'query>
            where
                T: QueryFragment<Pg> + QueryId + 'query,
            {
                Box::pin(send::<_, $source>(self, Captured::of(&query), execute))
            }
        }

        /// Gives `save_changes`.
        impl<$($shared,)? 'q, Changes, Output, Target, Filter> UpdateAndFetchResults<Changes, Output> for $(&$shared)? $source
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

query_traits!(Conn<Diesel>, 'conn);
query_traits!(Conn<Diesel>, 'a, 'a);
query_traits!(Handle, 'conn);
query_traits!(Handle, 'a, 'a);
