//! Code that was written for sqlx, Diesel or SeaORM, and what an operator sees of it.

mod acquire;
mod connecting;
mod copies;
#[path = "../common/events.rs"]
mod events;
mod guards;
mod logins;
mod nesting;
mod of_diesel;
mod repeats;
mod sea_orm;
mod sites;
mod streams;
#[path = "../drivers/support.rs"]
mod support;
mod tenants;
mod traces;
mod twice;

use scopepool::sqlx::Sqlx;
use scopepool::{Builder, Pool};
use server_tests::postgres::Database;

fn builder(db: &Database, size: usize) -> Builder<Sqlx> {
    support::builder(Sqlx::from_url(&db.url()).unwrap(), size)
}

/// With one connection, a second checkout would show as a hang.
fn one(db: &Database) -> Pool<Sqlx> {
    builder(db, 1).build().unwrap()
}

async fn insert(on: impl sqlx::PgExecutor<'_>, id: i64) -> sqlx::Result<()> {
    sqlx::query("insert into items values ($1)").bind(id).execute(on).await.map(drop)
}
