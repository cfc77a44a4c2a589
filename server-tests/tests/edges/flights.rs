//! Statements that are awaited together travel together, and have the results that they would have in turn.

use crate::client::{Client, Told};
use crate::{builder, pool};
use futures::future::{join_all, try_join_all};
use futures::{StreamExt, stream};
use scopepool::postgres::Postgres;
use scopepool::{Builder, ErrorKind, Pool, Session, scope};
use server_tests::pgbouncer::PgBouncer;
use server_tests::postgres::{PostgresServer, psql};
use server_tests::proxy::Proxy;
use std::time::Duration;

/// Makes a test for each driver that pipelines.
macro_rules! on_both {
    ($($case:ident),* $(,)?) => {
        $(crate::on_each!($case: postgres Postgres, diesel Diesel);)*
    };
}
pub(crate) use on_both;

on_both!(
    joined_statements_take_one_round_trip,
    so_they_do_in_a_session_and_after_a_local_setting,
    they_run_in_the_order_of_their_calls,
    outside_a_transaction_a_failure_harms_no_other,
    inside_one_it_fails_those_behind_it,
    a_stale_statement_is_not_overtaken,
    none_runs_behind_a_setting_that_has_failed,
    each_runs_in_its_own_session,
    what_is_not_plain_waits_for_the_flight,
    a_loop_body_gets_past_statements_that_nobody_polls,
    behind_a_pooler_they_take_turns,
);

pub const READ: &str = "SELECT 'one' AS it";
pub const A: &str = "INSERT INTO log (what) VALUES ('a') RETURNING what AS it";
pub const B: &str = "INSERT INTO log (what) VALUES ('b') RETURNING what AS it";
pub const C: &str = "INSERT INTO log (what) VALUES ('c') RETURNING what AS it";
/// It fails as it runs, once the knob is turned.
pub const DIVIDES: &str = "SELECT (1 / (1 - knob))::text AS it FROM knobs";
/// It then sleeps for a minute.
pub const SLEEPS: &str = "SELECT pg_sleep(60 * knob)::text AS it FROM knobs";
pub const SHOWS: &str = "SELECT coalesce(string_agg(what, '' ORDER BY id), '') AS it FROM log";
const TENANT: &str = "SELECT coalesce(current_setting('app.tenant', true), '') AS it";

/// A pool of one behind a proxy.
pub struct Stage<D: Client> {
    pub db: Pool<D>,
    pub proxy: Proxy,
    pub url: String,
    _server: PostgresServer,
}

impl<D: Client> Stage<D> {
    pub async fn new(prepared: &[&'static str]) -> Self {
        Self::with(prepared, "", |builder| builder).await
    }

    /// Its connection has `prepared` these statements. The log is empty, and the knob is turned.
    pub async fn with(
        prepared: &[&'static str],
        schema: &str,
        settings: impl FnOnce(Builder<D>) -> Builder<D>,
    ) -> Self {
        let server = PostgresServer::start();
        let (proxy, url) = (Proxy::start(server.port()), server.url());
        psql(
            &url,
            "CREATE TABLE log (id serial, what text); CREATE TABLE knobs AS SELECT 0 AS knob",
        );
        psql(&url, schema);
        let db = settings(builder::<D>(&server.url_via(proxy.port()))).build().unwrap();
        for sql in prepared {
            D::it(&db, sql).await.unwrap();
        }
        psql(&url, "DELETE FROM log; UPDATE knobs SET knob = 1");
        // Long enough that a whole flight is sent before its first answer comes.
        proxy.set_delay(Duration::from_millis(15));
        Self { db, proxy, url, _server: server }
    }

    pub async fn it(&self, sql: &'static str) -> Result<String, Told> {
        D::it(&self.db, sql).await
    }

    pub async fn all(&self, sqls: &[&'static str]) -> Vec<Result<String, Told>> {
        join_all(sqls.iter().map(|sql| self.it(sql))).await
    }

    pub fn log(&self) -> String {
        psql(&self.url, SHOWS)
    }

    /// The least of several tries, since the first may prepare and a pause has the reset sent alone.
    async fn round_trips(&self, request: impl AsyncFn()) -> usize {
        let mut least = usize::MAX;
        for _ in 0..5 {
            let before = self.proxy.round_trips();
            scope(request()).await;
            least = least.min(self.proxy.round_trips() - before);
        }
        least
    }

    async fn in_transaction(&self, sqls: &[&'static str]) {
        let body = || try_join_all(sqls.iter().map(|sql| self.it(sql)));
        assert_eq!(self.db.transaction(body).await.unwrap().len(), sqls.len());
    }
}

/// Each result's value, SQLSTATE or kind.
pub fn outline(results: &[Result<String, Told>]) -> String {
    let outline = |result: &Result<String, Told>| match result {
        Ok(value) => value.clone(),
        Err(Told { kind: None | Some(ErrorKind::Statement), sqlstate: Some(code), .. }) => {
            code.clone()
        }
        Err(Told { kind, words, .. }) => kind.map_or(words.clone(), |kind| format!("{kind:?}")),
    };
    Vec::from_iter(results.iter().map(outline)).join(" ")
}

async fn joined_statements_take_one_round_trip<D: Client>() {
    let stage = Stage::<D>::new(&[READ, A]).await;
    let three = async || {
        let (a, b, c) = tokio::join!(stage.it(READ), stage.it(A), stage.it(READ));
        assert_eq!(outline(&[a, b, c]), "one a one");
    };
    let counts = [
        stage.round_trips(three).await,
        stage.round_trips(async || stage.in_transaction(&[READ; 3]).await).await,
        stage.round_trips(async || stage.in_transaction(&[A; 20]).await).await,
        stage.round_trips(async || stage.in_transaction(&[A; 100]).await).await,
    ];
    assert_eq!(counts, [1, 2, 2, 2]);
    assert_eq!(stage.log().len(), 5 * 121);
}

async fn so_they_do_in_a_session_and_after_a_local_setting<D: Client>() {
    const SETS: &str = "SELECT set_config('app.user', 'ann', true) AS it";
    let stage = Stage::<D>::new(&[TENANT]).await;
    let in_session = async || {
        let all =
            stage.db.with_session(Session::new().set("app.tenant", "7"), stage.all(&[TENANT; 3]));
        assert_eq!(outline(&all.await), "7 7 7");
    };
    let body = || async {
        stage.it(SETS).await.and(try_join_all([TENANT; 3].map(|it| stage.it(it))).await)
    };
    let after_setting = async || drop(stage.db.transaction(body).await.unwrap());
    assert_eq!(
        [stage.round_trips(after_setting).await, stage.round_trips(in_session).await],
        [3, 1]
    );
}

async fn they_run_in_the_order_of_their_calls<D: Client>() {
    // B has yet to be prepared.
    let stage = Stage::<D>::new(&[A, C, SHOWS]).await;
    let all = async { tokio::join!(stage.it(A), stage.it(B), stage.it(SHOWS), stage.it(C)) };
    assert_eq!(outline(&<[_; 4]>::from(scope(all).await)), "a b ab c");
    assert_eq!(stage.log(), "abc");
}

async fn outside_a_transaction_a_failure_harms_no_other<D: Client>() {
    // One fails as it runs, one as it is planned, and one as it commits.
    const PLANNED: &str = "SELECT (1 / (1 - turned()))::text AS it";
    const COMMITTED: &str = "INSERT INTO late SELECT knob FROM knobs RETURNING 'late' AS it";
    let schema = "CREATE FUNCTION turned() RETURNS int STABLE LANGUAGE sql AS 'SELECT knob FROM knobs'; \
                  CREATE TABLE early (id int PRIMARY KEY); INSERT INTO early VALUES (0); \
                  CREATE TABLE late (id int REFERENCES early INITIALLY DEFERRED)";
    let sqls = [DIVIDES, A, PLANNED, B, COMMITTED, C];
    let stage = Stage::<D>::with(&sqls, schema, |it| it).await;
    assert_eq!(outline(&scope(stage.all(&sqls)).await), "22012 a 22012 b 23503 c");
    assert_eq!(stage.log(), "abc");
}

async fn inside_one_it_fails_those_behind_it<D: Client>() {
    let stage = Stage::<D>::new(&[A, DIVIDES, B, C]).await;
    let failing = || async {
        assert_eq!(outline(&stage.all(&[A, DIVIDES, B]).await), "a 22012 RolledBack");
        Ok::<_, Told>(())
    };
    assert_eq!(stage.db.transaction(failing).await.unwrap_err().kind, Some(ErrorKind::RolledBack));
    let around = || async {
        let (first, inner, last) =
            tokio::join!(stage.it(C), stage.db.transaction(failing), stage.it(C));
        assert!(inner.is_err());
        first.and(last)
    };
    stage.db.transaction(around).await.unwrap();
    assert_eq!(stage.log(), "cc");
}

async fn a_stale_statement_is_not_overtaken<D: Client>() {
    const WIDE: &str = "INSERT INTO log (what) VALUES ('w') RETURNING what AS it, *";
    let stage = Stage::<D>::new(&[]).await;
    for (column, sqls) in [[WIDE, A, B], [A, WIDE, B], [A, B, WIDE]].into_iter().enumerate() {
        let [first, second, third] = sqls;
        let all =
            || scope(async { tokio::join!(stage.it(first), stage.it(second), stage.it(third)) });
        let expected = outline(&<[_; 3]>::from(all().await));
        psql(&stage.url, &format!("DELETE FROM log; ALTER TABLE log ADD c{column} int"));
        assert_eq!(outline(&<[_; 3]>::from(all().await)), expected);
        assert_eq!(stage.log(), expected.replace(' ', ""));
    }
}

async fn none_runs_behind_a_setting_that_has_failed<D: Client>() {
    let stage = Stage::<D>::new(&[A, B, C]).await;
    let session = || Session::new().set("work_mem", "plenty");
    let lone = scope(stage.db.with_session(session(), stage.all(&[A, B, C]))).await;
    assert_eq!(outline(&lone), "22023 22023 22023");
    let body = || async {
        assert_eq!(outline(&stage.all(&[A, B, C]).await), "22023 RolledBack RolledBack");
        Ok::<_, Told>(())
    };
    assert!(stage.db.with_session(session(), stage.db.transaction(body)).await.is_err());
    assert_eq!(stage.log(), "");
}

async fn each_runs_in_its_own_session<D: Client>() {
    let stage = Stage::<D>::new(&[TENANT]).await;
    let read = |id| stage.db.with_session(Session::new().set("app.tenant", id), stage.it(TENANT));
    let all = || join_all(["1", "1", "2", "1", "2", "2"].map(read));
    assert_eq!(outline(&scope(all()).await), "1 1 2 1 2 2");
    let body = || async { Ok::<_, Told>(outline(&all().await)) };
    let in_transaction = stage.db.with_session(Session::new(), stage.db.transaction(body));
    assert_eq!(in_transaction.await.unwrap(), "1 1 2 1 2 2");
}

async fn what_is_not_plain_waits_for_the_flight<D: Client>() {
    const ZONE: &str = "SELECT current_setting('TimeZone') AS it";
    let stage = Stage::<D>::new(&[ZONE]).await;
    let sets =
        async { D::batch(&stage.db, "SET TimeZone = 'Asia/Tokyo'").await.map(|()| "set".into()) };
    let all = async { tokio::join!(stage.it(ZONE), stage.it(ZONE), sets, stage.it(ZONE)) };
    let zone = stage.it(ZONE).await.unwrap();
    assert_eq!(outline(&<[_; 4]>::from(scope(all).await)), format!("{zone} {zone} set Asia/Tokyo"));
}

async fn a_loop_body_gets_past_statements_that_nobody_polls<D: Client>() {
    const LARGE: &str = "SELECT repeat('x', 1 << 20) AS it";
    let stage = Stage::<D>::new(&[LARGE, DIVIDES, A]).await;
    stage.proxy.set_delay(Duration::ZERO);
    scope(async {
        let mut results =
            stream::iter([LARGE, DIVIDES].repeat(10)).map(|sql| stage.it(sql)).buffered(8);
        while results.next().await.is_some() {
            stage.it(A).await.unwrap();
        }
    })
    .await;
    assert_eq!(stage.log().len(), 20);
}

async fn behind_a_pooler_they_take_turns<D: Client>() {
    let server = PostgresServer::start();
    psql(&server.url(), "CREATE TABLE log (id serial, what text)");
    let bouncer = PgBouncer::start(&server, 2);
    let db = pool::<D>(&server.url_via(bouncer.port()));
    for _ in 0..2 {
        assert_eq!(outline(&scope(join_all([A, B, C].map(|sql| D::it(&db, sql)))).await), "a b c");
    }
    assert_eq!(psql(&server.url(), SHOWS), "abcabc");
}

#[tokio::test(flavor = "multi_thread")]
async fn large_parameters_and_results_fill_no_buffer_for_good() {
    let server = PostgresServer::start();
    let db = pool::<Postgres>(&server.url());
    let echo = async |size: usize| {
        let text = "x".repeat(size);
        let row = db.query_one("SELECT $1::text || repeat('y', 200000)", &[&text]).await?;
        Ok::<_, scopepool::Error>(row.get::<_, &str>(0).len() - 200_000)
    };
    let sizes = [10, 30_000, 2_000_000, 60_000].repeat(25);
    assert_eq!(scope(try_join_all(sizes.iter().map(|size| echo(*size)))).await.unwrap(), sizes);
}

#[tokio::test(flavor = "multi_thread")]
async fn many_tasks_board_through_one_handle() {
    let server = PostgresServer::start();
    let conn = pool::<Postgres>(&server.url()).conn().await.unwrap();
    let task = |task: i32| {
        let conn = conn.clone();
        tokio::spawn(async move {
            for number in task * 500..(task + 1) * 500 {
                let row = conn.query_one("SELECT $1::int, 1 / ($1 % 50)", &[&number]).await;
                assert_eq!(row.ok().map(|row| row.get(0)), (number % 50 != 0).then_some(number));
            }
        })
    };
    try_join_all((0..8).map(task)).await.unwrap();
}

#[tokio::test]
async fn diesels_queries_on_a_shared_reference_travel_together() {
    use diesel::{IntoSql, QueryResult, sql_types::Integer};
    use diesel_async::{AsyncConnection, AsyncConnectionCore, RunQueryDsl};
    use scopepool::diesel::{Diesel, Handle};

    /// As written for `&AsyncPgConnection`, with a future that outlives its `&mut`.
    async fn echo(conn: &Handle, number: i32) -> QueryResult<i32> {
        let query = diesel::select(number.into_sql::<Integer>()).get_result(&mut &*conn);
        query.await
    }

    async fn echo_on(
        mut conn: impl AsyncConnectionCore<Backend = diesel::pg::Pg>,
    ) -> QueryResult<i32> {
        diesel::select(7.into_sql::<Integer>()).get_result(&mut conn).await
    }

    let stage = Stage::<Diesel>::new(&[]).await;
    let in_transaction = async || {
        let body =
            async |conn: &mut Handle| tokio::try_join!(echo(conn, 1), echo(conn, 2), echo(conn, 3));
        assert_eq!(stage.db.handle().transaction(body).await.unwrap(), (1, 2, 3));
    };
    assert_eq!(stage.round_trips(in_transaction).await, 2);
    let on_conn = async || {
        let conn = stage.db.conn().await.unwrap();
        assert_eq!(tokio::try_join!(echo_on(&conn), echo_on(&conn)).unwrap(), (7, 7));
    };
    assert_eq!(stage.round_trips(on_conn).await, 1);
    let by_hand = async || {
        let mut handle = stage.db.handle();
        handle.begin_test_transaction().await.unwrap();
        let before = stage.proxy.round_trips();
        assert_eq!(tokio::try_join!(echo(&handle, 1), echo(&handle, 2)).unwrap(), (1, 2));
        stage.proxy.round_trips() - before
    };
    assert_eq!(by_hand().await.min(by_hand().await).min(by_hand().await), 1);
}
