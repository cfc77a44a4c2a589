//! One way to speak to each driver, through its library's own calls.

use diesel::pg::Pg;
use diesel::serialize::{IsNull, Output};
use diesel::sql_types::Text;
use diesel_async::{RunQueryDsl, SimpleAsyncConnection};
use scopepool::diesel::Diesel;
use scopepool::driver::{Replicated, SqlDriver};
use scopepool::postgres::Postgres;
use scopepool::postgres::tokio_postgres::types::{self, ToSql, Type};
use scopepool::sqlx::Sqlx;
use scopepool::{BoxError, Conn, Error, ErrorKind, Pool};
use sqlx::postgres::{PgArgumentBuffer, PgTypeInfo};
use sqlx::{AssertSqlSafe, Executor, Row};
use std::io::Write;

/// What a caller can learn from an error of any of the libraries.
#[derive(Debug, PartialEq)]
pub struct Told {
    /// `None` where the library's own error came through.
    pub kind: Option<ErrorKind>,
    pub sqlstate: Option<String>,
    pub words: String,
}

impl From<Error> for Told {
    fn from(error: Error) -> Self {
        let sqlstate = error.sqlstate().map(str::to_owned);
        Self { kind: Some(error.kind()), sqlstate, words: error.to_string() }
    }
}

impl From<sqlx::Error> for Told {
    fn from(error: sqlx::Error) -> Self {
        let sqlstate = error.as_database_error().and_then(|it| it.code()).map(Into::into);
        let own = Self { kind: None, sqlstate, words: error.to_string() };
        scopepool::sqlx::pool_error(&error).cloned().map_or(own, Self::from)
    }
}

impl From<diesel::result::Error> for Told {
    fn from(error: diesel::result::Error) -> Self {
        let sqlstate = match &error {
            diesel::result::Error::DatabaseError(_, it) => it.sqlstate().map(|it| it.to_string()),
            _ => None,
        };
        let own = Self { kind: None, sqlstate, words: error.to_string() };
        scopepool::diesel::pool_error(&error).cloned().map_or(own, Self::from)
    }
}

pub trait Client: SqlDriver + Replicated + Clone + std::fmt::Debug {
    fn at(url: &str) -> Result<Self, Error>;

    async fn batch(pool: &Pool<Self>, sql: &str) -> Result<(), Told>;

    /// The same on a handle.
    async fn batch_on(conn: &Conn<Self>, sql: &str) -> Result<(), Error>;

    /// The column `it` of the one row, by a statement that the library may cache.
    async fn it(pool: &Pool<Self>, sql: &'static str) -> Result<String, Told>;

    /// Runs a statement whose parameter has the type `mood`.
    async fn with_mood(pool: &Pool<Self>, sql: &'static str) -> Result<(), Told>;

    /// The same through `run`.
    async fn raw_with_mood(pool: &Pool<Self>, sql: &'static str) -> Result<(), Error>;
}

/// The label `fine` of an enum `mood`.
#[derive(Debug)]
struct Fine;

impl ToSql for Fine {
    fn to_sql(
        &self,
        _: &Type,
        out: &mut types::private::BytesMut,
    ) -> Result<types::IsNull, BoxError> {
        out.extend_from_slice(b"fine");
        Ok(types::IsNull::No)
    }

    /// As a derived one does, it checks the labels.
    fn accepts(ty: &Type) -> bool {
        matches!(ty.kind(), types::Kind::Enum(labels) if labels.iter().any(|label| label == "fine"))
    }

    types::to_sql_checked!();
}

impl Client for Postgres {
    fn at(url: &str) -> Result<Self, Error> {
        Self::from_url(url)
    }

    async fn batch(pool: &Pool<Self>, sql: &str) -> Result<(), Told> {
        Ok(pool.batch_execute(sql).await?)
    }

    async fn batch_on(conn: &Conn<Self>, sql: &str) -> Result<(), Error> {
        conn.batch_execute(sql).await
    }

    async fn it(pool: &Pool<Self>, sql: &'static str) -> Result<String, Told> {
        Ok(pool.query_one(sql, &[]).await?.get("it"))
    }

    async fn with_mood(pool: &Pool<Self>, sql: &'static str) -> Result<(), Told> {
        Ok(pool.execute(sql, &[&Fine]).await.map(drop)?)
    }

    async fn raw_with_mood(pool: &Pool<Self>, sql: &'static str) -> Result<(), Error> {
        pool.run(async |raw| Ok(raw.execute(sql, &[&Fine]).await?)).await.map(drop)
    }
}

impl sqlx::Type<sqlx::Postgres> for Fine {
    fn type_info() -> PgTypeInfo {
        PgTypeInfo::with_name("mood")
    }
}

impl sqlx::Encode<'_, sqlx::Postgres> for Fine {
    fn encode_by_ref(&self, out: &mut PgArgumentBuffer) -> Result<sqlx::encode::IsNull, BoxError> {
        out.extend_from_slice(b"fine");
        Ok(sqlx::encode::IsNull::No)
    }
}

impl Client for Sqlx {
    fn at(url: &str) -> Result<Self, Error> {
        Self::from_url(url)
    }

    async fn batch(pool: &Pool<Self>, sql: &str) -> Result<(), Told> {
        Ok(pool.execute(AssertSqlSafe(sql)).await.map(drop)?)
    }

    async fn batch_on(conn: &Conn<Self>, sql: &str) -> Result<(), Error> {
        let done = conn.execute(AssertSqlSafe(sql)).await;
        done.map(drop).map_err(|error| {
            scopepool::sqlx::pool_error(&error).unwrap_or_else(|| panic!("{error}")).clone()
        })
    }

    async fn it(pool: &Pool<Self>, sql: &'static str) -> Result<String, Told> {
        Ok(sqlx::query(sql).fetch_one(pool).await?.try_get("it")?)
    }

    async fn with_mood(pool: &Pool<Self>, sql: &'static str) -> Result<(), Told> {
        Ok(sqlx::query(sql).bind(Fine).execute(pool).await.map(drop)?)
    }

    async fn raw_with_mood(pool: &Pool<Self>, sql: &'static str) -> Result<(), Error> {
        pool.run(async |raw| Ok(sqlx::query(sql).bind(Fine).execute(&mut **raw).await?))
            .await
            .map(drop)
    }
}

#[derive(diesel::sql_types::SqlType)]
#[diesel(postgres_type(name = "mood"))]
struct Mood;

impl diesel::serialize::ToSql<Mood, Pg> for Fine {
    fn to_sql<'b>(&'b self, out: &mut Output<'b, '_, Pg>) -> diesel::serialize::Result {
        Ok(out.write_all(b"fine").map(|()| IsNull::No)?)
    }
}

#[derive(diesel::deserialize::QueryableByName)]
struct It {
    #[diesel(sql_type = Text)]
    it: String,
}

/// Diesel caches no SQL that is given as text, so this stands for a query of its builder's.
struct Built(&'static str, Option<Fine>);

impl diesel::query_builder::QueryFragment<Pg> for Built {
    fn walk_ast<'b>(
        &'b self,
        mut pass: diesel::query_builder::AstPass<'_, 'b, Pg>,
    ) -> diesel::QueryResult<()> {
        pass.push_sql(self.0);
        self.1.iter().try_for_each(|mood| pass.push_bind_param_value_only::<Mood, _>(mood))
    }
}

impl diesel::query_builder::QueryId for Built {
    type QueryId = ();
    const HAS_STATIC_QUERY_ID: bool = false;
}

impl diesel::query_builder::Query for Built {
    type SqlType = diesel::sql_types::Untyped;
}

impl Client for Diesel {
    fn at(url: &str) -> Result<Self, Error> {
        Self::from_url(url)
    }

    async fn batch(pool: &Pool<Self>, sql: &str) -> Result<(), Told> {
        Ok(pool.handle().batch_execute(sql).await?)
    }

    async fn batch_on(conn: &Conn<Self>, sql: &str) -> Result<(), Error> {
        let done = conn.clone().batch_execute(sql).await;
        done.map_err(|error| {
            scopepool::diesel::pool_error(&error).unwrap_or_else(|| panic!("{error}")).clone()
        })
    }

    async fn it(pool: &Pool<Self>, sql: &'static str) -> Result<String, Told> {
        Ok(Built(sql, None).get_result::<It>(&mut pool.handle()).await?.it)
    }

    async fn with_mood(pool: &Pool<Self>, sql: &'static str) -> Result<(), Told> {
        Ok(RunQueryDsl::execute(Built(sql, Some(Fine)), &mut pool.handle()).await.map(drop)?)
    }

    async fn raw_with_mood(pool: &Pool<Self>, sql: &'static str) -> Result<(), Error> {
        let query = Built(sql, Some(Fine));
        pool.run(async |raw| Ok(RunQueryDsl::execute(query, &mut **raw).await?)).await.map(drop)
    }
}

impl diesel::query_dsl::RunQueryDslSupport for Built {}
