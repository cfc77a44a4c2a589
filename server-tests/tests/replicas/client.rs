//! One way to speak to each driver, through its library's own calls.

use diesel_async::{RunQueryDsl, SimpleAsyncConnection};
use futures::TryStreamExt;
use scopepool::diesel::Diesel;
use scopepool::driver::{Replicated, SqlDriver};
use scopepool::postgres::Postgres;
use scopepool::sqlx::Sqlx;
use scopepool::{Conn, Error, ErrorKind, Pool};
use sqlx::{AssertSqlSafe, Executor};

pub trait Client: SqlDriver + Replicated + Clone {
    fn at(url: &str) -> Self;

    fn batch(pool: &Pool<Self>, sql: &str) -> impl Future<Output = Result<(), Error>> + Send;

    /// The `BIGINT` column `it` of the first row.
    fn it(pool: &Pool<Self>, sql: &str) -> impl Future<Output = Result<i64, Error>> + Send;

    async fn it_on(conn: &mut Conn<Self>, sql: &str) -> Result<i64, Error>;

    /// The same column of every row, through a stream.
    fn all(pool: &Pool<Self>, sql: &str) -> impl Future<Output = Result<Vec<i64>, Error>> + Send;
}

impl Client for Postgres {
    fn at(url: &str) -> Self {
        Self::from_url(url).unwrap()
    }

    async fn batch(pool: &Pool<Self>, sql: &str) -> Result<(), Error> {
        pool.batch_execute(sql).await
    }

    async fn it(pool: &Pool<Self>, sql: &str) -> Result<i64, Error> {
        Ok(pool.query_one(sql, &[]).await?.get("it"))
    }

    async fn it_on(conn: &mut Conn<Self>, sql: &str) -> Result<i64, Error> {
        Ok(conn.query_one(sql, &[]).await?.get("it"))
    }

    async fn all(pool: &Pool<Self>, sql: &str) -> Result<Vec<i64>, Error> {
        pool.query_stream(sql, &[]).await?.map_ok(|row| row.get::<_, i64>("it")).try_collect().await
    }
}

/// The server's own errors come through as the library's.
fn or_statement(own: Option<&Error>, error: &dyn std::error::Error) -> Error {
    own.cloned().unwrap_or_else(|| Error::new(ErrorKind::Statement, error.to_string()))
}

fn from_sqlx(error: sqlx::Error) -> Error {
    or_statement(scopepool::sqlx::pool_error(&error), &error)
}

impl Client for Sqlx {
    fn at(url: &str) -> Self {
        Self::from_url(url).unwrap()
    }

    async fn batch(pool: &Pool<Self>, sql: &str) -> Result<(), Error> {
        pool.execute(AssertSqlSafe(sql)).await.map(drop).map_err(from_sqlx)
    }

    async fn it(pool: &Pool<Self>, sql: &str) -> Result<i64, Error> {
        sqlx::query_scalar(AssertSqlSafe(sql)).fetch_one(pool).await.map_err(from_sqlx)
    }

    async fn it_on(conn: &mut Conn<Self>, sql: &str) -> Result<i64, Error> {
        sqlx::query_scalar(AssertSqlSafe(sql)).fetch_one(&*conn).await.map_err(from_sqlx)
    }

    async fn all(pool: &Pool<Self>, sql: &str) -> Result<Vec<i64>, Error> {
        sqlx::query_scalar(AssertSqlSafe(sql)).fetch_all(pool).await.map_err(from_sqlx)
    }
}

#[derive(diesel::deserialize::QueryableByName)]
struct It {
    #[diesel(sql_type = diesel::sql_types::BigInt)]
    it: i64,
}

fn from_diesel(error: diesel::result::Error) -> Error {
    or_statement(scopepool::diesel::pool_error(&error), &error)
}

impl Client for Diesel {
    fn at(url: &str) -> Self {
        Self::from_url(url).unwrap()
    }

    async fn batch(pool: &Pool<Self>, sql: &str) -> Result<(), Error> {
        pool.handle().batch_execute(sql).await.map_err(from_diesel)
    }

    async fn it(pool: &Pool<Self>, sql: &str) -> Result<i64, Error> {
        let found = diesel::sql_query(sql).get_result::<It>(&mut pool.handle()).await;
        found.map(|row| row.it).map_err(from_diesel)
    }

    async fn it_on(conn: &mut Conn<Self>, sql: &str) -> Result<i64, Error> {
        diesel::sql_query(sql).get_result::<It>(conn).await.map(|row| row.it).map_err(from_diesel)
    }

    async fn all(pool: &Pool<Self>, sql: &str) -> Result<Vec<i64>, Error> {
        let rows = diesel::sql_query(sql).load::<It>(&mut pool.handle()).await;
        Ok(rows.map_err(from_diesel)?.into_iter().map(|row| row.it).collect())
    }
}
