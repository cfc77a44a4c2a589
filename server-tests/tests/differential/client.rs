//! One way to send a statement through each driver, and to say what came of it.

use crate::program::Route;
use diesel::deserialize::QueryableByName;
use diesel::pg::Pg;
use diesel::query_builder::{AstPass, Query, QueryFragment, QueryId};
use diesel::row::{Field, NamedRow};
use diesel::sql_types::{Text, Untyped};
use diesel_async::{AsyncConnectionCore, RunQueryDsl, SimpleAsyncConnection};
use scopepool::diesel::Diesel;
use scopepool::driver::{Sessions, SqlDriver};
use scopepool::postgres::Postgres;
use scopepool::postgres::tokio_postgres::Row;
use scopepool::postgres::tokio_postgres::types::{FromSql, Kind, ToSql, Type};
use scopepool::sqlx::Sqlx;
use scopepool::{BoxError, Conn, Error, ErrorKind, Pool};
use sqlx::postgres::{PgRow, PgTypeInfo, PgTypeKind};
use sqlx::{AssertSqlSafe, Column, Executor, TypeInfo};

pub type Answer = Result<Vec<String>, Failure>;

#[derive(Debug)]
pub enum Failure {
    Server { sqlstate: String, words: String },
    Pool(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match (error.kind(), error.sqlstate()) {
            (ErrorKind::Statement | ErrorKind::ReadOnly, Some(sqlstate)) => {
                Self::Server { sqlstate: sqlstate.to_owned(), words: error.to_string() }
            }
            _ => Self::Pool(error),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub route: Route,
    pub sql: &'a str,
    pub parameter: Option<&'a String>,
}

impl Request<'_> {
    pub fn parameters(&self) -> Vec<&(dyn ToSql + Sync)> {
        self.parameter.iter().map(|&it| it as _).collect()
    }
}

pub trait Client: SqlDriver + Sessions + Sized {
    /// Whether its library decodes a row by what it has looked up about the types.
    const READS_TYPES: bool;

    fn at(url: &str) -> Self;

    async fn send(pool: &Pool<Self>, request: Request<'_>) -> Answer;

    async fn send_on(conn: &Conn<Self>, request: Request<'_>) -> Answer;
}

/// Both ways to send, from one body: a pool and a handle have the same methods.
macro_rules! sends {
    ($to:ident, $request:ident => $body:block) => {
        async fn send($to: &Pool<Self>, $request: Request<'_>) -> Answer $body

        async fn send_on($to: &Conn<Self>, $request: Request<'_>) -> Answer $body
    };
}

impl Client for Postgres {
    const READS_TYPES: bool = true;

    fn at(url: &str) -> Self {
        Self::from_url(url).unwrap()
    }

    sends!(pool, request => {
        let (sql, parameters) = (request.sql, request.parameters());
        let rows = match request.route {
            Route::Query => pool.query(sql, &parameters).await,
            Route::Batch => pool.batch_execute(sql).await.map(|()| Vec::new()),
            Route::QueryUnderRun => {
                pool.run(async |raw| Ok(raw.query(sql, &parameters).await?)).await
            }
            Route::BatchUnderRun => {
                pool.run(async |raw| Ok(raw.batch_execute(sql).await.map(|()| Vec::new())?)).await
            }
        };
        Ok(rows?.iter().map(|row| show(row, true)).collect())
    });
}

/// A row's bytes, and all that a decoder would be told about them.
pub fn show(row: &Row, with_types: bool) -> String {
    let cells = row.columns().iter().enumerate().map(|(at, column)| {
        let cell = show_cell(column.name(), row.get::<_, Option<Bytes>>(at).map(|it| it.0));
        if with_types { format!("{cell}: {}", show_type(column.type_())) } else { cell }
    });
    cells.collect::<Vec<_>>().join(", ")
}

fn show_cell(name: &str, bytes: Option<&[u8]>) -> String {
    format!("{name} = {}", bytes.map_or("NULL".into(), |it| it.escape_ascii().to_string()))
}

fn show_type(ty: &Type) -> String {
    let parts = match ty.kind() {
        Kind::Enum(labels) => labels.join(" "),
        Kind::Composite(fields) => Vec::from_iter(fields.iter().map(|it| it.name())).join(" "),
        _ => return ty.name().to_owned(),
    };
    format!("{}({parts})", ty.name())
}

struct Bytes<'a>(&'a [u8]);

impl<'a> FromSql<'a> for Bytes<'a> {
    fn from_sql(_: &Type, raw: &'a [u8]) -> Result<Self, BoxError> {
        Ok(Self(raw))
    }

    fn accepts(_: &Type) -> bool {
        true
    }
}

impl Client for Sqlx {
    const READS_TYPES: bool = true;

    fn at(url: &str) -> Self {
        Self::from_url(url).unwrap()
    }

    sends!(pool, request => {
        let text = || AssertSqlSafe(request.sql);
        let query = request.parameter.iter().fold(sqlx::query(text()), |query, it| query.bind(it));
        let rows = match request.route {
            Route::Query => query.fetch_all(pool).await?,
            Route::Batch => pool.execute(text()).await.map(|_| Vec::new())?,
            Route::QueryUnderRun => {
                pool.run(async |raw| Ok(query.fetch_all(&mut **raw).await?)).await?
            }
            Route::BatchUnderRun => {
                pool.run(async |raw| Ok(raw.execute(text()).await.map(|_| Vec::new())?)).await?
            }
        };
        Ok(rows.iter().map(show_of_sqlx).collect())
    });
}

fn show_of_sqlx(row: &PgRow) -> String {
    use sqlx::Row;
    let cells = row.columns().iter().map(|column| {
        let cell = show_cell(column.name(), row.try_get_unchecked(column.ordinal()).unwrap());
        format!("{cell}: {}", show_type_of_sqlx(column.type_info()))
    });
    cells.collect::<Vec<_>>().join(", ")
}

fn show_type_of_sqlx(ty: &PgTypeInfo) -> String {
    if let Some(built_in) = ty.oid().and_then(|oid| Type::from_oid(oid.0)) {
        return show_type(&built_in);
    }
    // sqlx names the schema too, unless that is on the search path.
    let name = ty.name().rsplit('.').next().unwrap();
    match ty.kind() {
        PgTypeKind::Enum(labels) => format!("{name}({})", labels.join(" ")),
        PgTypeKind::Composite(fields) => {
            format!("{name}({})", Vec::from_iter(fields.iter().map(|it| &*it.0)).join(" "))
        }
        _ => name.to_owned(),
    }
}

impl From<sqlx::Error> for Failure {
    fn from(error: sqlx::Error) -> Self {
        match (scopepool::sqlx::pool_error(&error), error.as_database_error()) {
            (Some(own), _) => own.clone().into(),
            (None, Some(it)) => Self::Server {
                sqlstate: it.code().unwrap_or_default().into(),
                words: error.to_string(),
            },
            _ => panic!("neither the pool's error nor the server's: {error:?}"),
        }
    }
}

impl Client for Diesel {
    const READS_TYPES: bool = false;

    fn at(url: &str) -> Self {
        Self::from_url(url).unwrap()
    }

    sends!(pool, request => {
        let (sql, mut handle) = (request.sql, pool.for_diesel());
        let rows: Vec<Shown> = match request.route {
            Route::Query => request.load(&mut handle).await?,
            Route::Batch => handle.batch_execute(sql).await.map(|()| Vec::new())?,
            Route::QueryUnderRun => {
                pool.run(async |raw| Ok(request.load(&mut **raw).await?)).await?
            }
            Route::BatchUnderRun => {
                pool.run(async |raw| Ok(raw.batch_execute(sql).await.map(|()| Vec::new())?)).await?
            }
        };
        Ok(rows.into_iter().map(|row| row.0).collect())
    });
}

trait ForDiesel {
    fn for_diesel(&self) -> impl AsyncConnectionCore<Backend = Pg>;
}

impl ForDiesel for Pool<Diesel> {
    fn for_diesel(&self) -> impl AsyncConnectionCore<Backend = Pg> {
        self.handle()
    }
}

impl ForDiesel for Conn<Diesel> {
    fn for_diesel(&self) -> impl AsyncConnectionCore<Backend = Pg> {
        self.clone()
    }
}

impl From<diesel::result::Error> for Failure {
    fn from(error: diesel::result::Error) -> Self {
        match (scopepool::diesel::pool_error(&error), &error) {
            (Some(own), _) => own.clone().into(),
            (None, diesel::result::Error::DatabaseError(_, it)) => Self::Server {
                sqlstate: it.sqlstate().map(|code| code.to_string()).unwrap_or_default(),
                words: error.to_string(),
            },
            _ => panic!("neither the pool's error nor the server's: {error:?}"),
        }
    }
}

/// Diesel caches no SQL that is given as text, so a request poses as a query of its builder's.
impl QueryFragment<Pg> for Request<'_> {
    fn walk_ast<'b>(&'b self, mut pass: AstPass<'_, 'b, Pg>) -> diesel::QueryResult<()> {
        pass.push_sql(self.sql);
        self.parameter.map_or(Ok(()), |it| pass.push_bind_param_value_only::<Text, _>(it))
    }
}

impl QueryId for Request<'_> {
    type QueryId = ();
    const HAS_STATIC_QUERY_ID: bool = false;
}

impl Query for Request<'_> {
    type SqlType = Untyped;
}

impl diesel::query_dsl::RunQueryDslSupport for Request<'_> {}

struct Shown(String);

impl QueryableByName<Pg> for Shown {
    fn build<'a>(row: &impl NamedRow<'a, Pg>) -> diesel::deserialize::Result<Self> {
        let fields = (0..row.field_count()).filter_map(|at| diesel::row::Row::get(row, at));
        let cells = fields.map(|field| {
            let name = field.field_name().unwrap_or_default();
            show_cell(name, field.value().as_ref().map(|value| value.as_bytes()))
        });
        Ok(Self(cells.collect::<Vec<_>>().join(", ")))
    }
}
