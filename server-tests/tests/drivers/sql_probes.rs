//! Probes for any driver that takes SQL text.

use diesel::dsl::sql;
use diesel::sql_types::BigInt;
use scopepool::conformance::{Probes, TransactionProbes};
use scopepool::diesel::Diesel;
use scopepool::diesel::diesel_async::{RunQueryDsl, SimpleAsyncConnection};
use scopepool::mysql::MySql;
use scopepool::postgres::Postgres;
use scopepool::sqlx::Sqlx;
use scopepool::{BoxError, Conn, Driver};
use server_tests::mysql::Flavor;
use sqlx::AssertSqlSafe;

/// Runs text through the driver's statement methods.
pub trait Speaks: Driver + Clone {
    const DIALECT: Dialect;

    async fn run(conn: &Conn<Self>, text: &str) -> Result<(), BoxError>;

    async fn number(conn: &Conn<Self>, expression: &str) -> Result<i64, BoxError>;
}

/// In each, `?` stands for the session.
pub struct Dialect {
    session: &'static str,
    leave_state: &'static [&'static str],
    count_state: &'static str,
    sleep: &'static str,
    count_sleeping: &'static str,
    kill: &'static str,
    count_alive: &'static str,
}

const POSTGRES: Dialect = Dialect {
    session: "pg_backend_pid()",
    leave_state: &[
        "set statement_timeout = '77s'",
        "create temp table scratch (n int)",
        "select pg_advisory_lock(1)::text",
        "listen news",
        "prepare mine as select 1",
        "begin",
        "select pg_current_xact_id()::text",
    ],
    count_state: "(current_setting('statement_timeout') = '77s')::int \
        + (to_regclass('scratch') is not null)::int \
        + (select count(*) from pg_locks where locktype = 'advisory' and pid = pg_backend_pid()) \
        + (select count(*) from pg_listening_channels()) \
        + (select count(*) from pg_prepared_statements where from_sql) \
        + (pg_current_xact_id_if_assigned() is not null)::int",
    sleep: "select pg_sleep(70)",
    count_sleeping: "(select count(*) from pg_stat_activity where pid = ? and wait_event = 'PgSleep')",
    kill: "select pg_terminate_backend(?)",
    count_alive: "(select count(*) from pg_stat_activity where pid = ?)",
};

impl Speaks for Postgres {
    const DIALECT: Dialect = POSTGRES;

    async fn run(conn: &Conn<Self>, text: &str) -> Result<(), BoxError> {
        Ok(conn.batch_execute(text).await?)
    }

    async fn number(conn: &Conn<Self>, expression: &str) -> Result<i64, BoxError> {
        Ok(conn.query_one(&format!("select ({expression})::bigint"), &[]).await?.get(0))
    }
}

impl Speaks for Sqlx {
    const DIALECT: Dialect = POSTGRES;

    async fn run(conn: &Conn<Self>, text: &str) -> Result<(), BoxError> {
        Ok(sqlx::query(AssertSqlSafe(text)).execute(conn).await.map(drop)?)
    }

    async fn number(conn: &Conn<Self>, expression: &str) -> Result<i64, BoxError> {
        let text = AssertSqlSafe(format!("select ({expression})::bigint"));
        Ok(sqlx::query_scalar(text).fetch_one(conn).await?)
    }
}

impl Speaks for Diesel {
    const DIALECT: Dialect = POSTGRES;

    async fn run(conn: &Conn<Self>, text: &str) -> Result<(), BoxError> {
        Ok(conn.clone().batch_execute(text).await?)
    }

    async fn number(conn: &Conn<Self>, expression: &str) -> Result<i64, BoxError> {
        let query = diesel::select(sql::<BigInt>(&format!("({expression})::bigint")));
        Ok(query.get_result(&mut conn.clone()).await?)
    }
}

impl Speaks for MySql {
    const DIALECT: Dialect = Dialect {
        session: "connection_id()",
        leave_state: &["set @mine = 1", "select get_lock('mine', 0)", "begin"],
        count_state: "(@mine is not null) + (is_used_lock('mine') is not null) + {in_transaction}",
        sleep: "select sleep(70)",
        count_sleeping: "(select count(*) from information_schema.processlist where id = ? and state = 'User sleep')",
        kill: "kill ?",
        count_alive: "(select count(*) from information_schema.processlist where id = ?)",
    };

    async fn run(conn: &Conn<Self>, text: &str) -> Result<(), BoxError> {
        Ok(conn.batch_execute(text).await?)
    }

    async fn number(conn: &Conn<Self>, expression: &str) -> Result<i64, BoxError> {
        Ok(conn.query_one(&format!("select {expression}"), ()).await?.get(0).ok_or("no column")?)
    }
}

/// The server must have a table `items`, with a primary key `id`.
pub struct SqlProbes<D>(pub D);

impl<D: Speaks> Probes for SqlProbes<D> {
    type Driver = D;

    fn driver(&self) -> D {
        self.0.clone()
    }

    async fn session(&self, conn: &Conn<D>) -> Result<String, BoxError> {
        Ok(D::number(conn, D::DIALECT.session).await?.to_string())
    }

    async fn leave_state(&self, conn: &Conn<D>) -> Result<(), BoxError> {
        for statement in D::DIALECT.leave_state {
            D::run(conn, statement).await?;
        }
        Ok(())
    }

    async fn has_state(&self, conn: &Conn<D>) -> Result<bool, BoxError> {
        let in_transaction = Flavor::under_test().in_transaction();
        let count = D::DIALECT.count_state.replace("{in_transaction}", in_transaction);
        Ok(D::number(conn, &count).await? > 0)
    }

    async fn run_slowly(&self, conn: &Conn<D>) -> Result<(), BoxError> {
        D::run(conn, D::DIALECT.sleep).await
    }

    async fn is_running(&self, observer: &Conn<D>, session: &str) -> Result<bool, BoxError> {
        Ok(D::number(observer, &D::DIALECT.count_sleeping.replace('?', session)).await? > 0)
    }

    async fn kill(&self, observer: &Conn<D>, session: &str) -> Result<bool, BoxError> {
        D::run(observer, &D::DIALECT.kill.replace('?', session)).await?;
        while D::number(observer, &D::DIALECT.count_alive.replace('?', session)).await? > 0 {}
        Ok(true)
    }
}

impl<D: Speaks> TransactionProbes for SqlProbes<D> {
    async fn insert(&self, conn: &Conn<D>, key: i64) -> Result<(), BoxError> {
        D::run(conn, &format!("insert into items (id) values ({key})")).await
    }

    async fn contains(&self, conn: &Conn<D>, key: i64) -> Result<bool, BoxError> {
        Ok(D::number(conn, &format!("(select count(*) from items where id = {key})")).await? > 0)
    }
}
