//! The drivers that ship with the crate. They use nothing of it but its public API.

#[cfg(feature = "bb8")]
pub mod bb8;
#[cfg(any(feature = "mysql", feature = "postgres", feature = "redis", feature = "sqlx"))]
mod buffers;
#[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlx"))]
mod credentials;
#[cfg(feature = "deadpool")]
pub mod deadpool;
#[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlx"))]
mod declared;
#[cfg(any(feature = "postgres", feature = "sqlx"))]
mod dedicated;
#[cfg(feature = "diesel")]
pub mod diesel;
#[cfg(any(feature = "postgres", feature = "sqlx"))]
pub mod leader;
#[cfg(any(feature = "postgres", feature = "sqlx"))]
mod libpq;
#[cfg(any(feature = "postgres", feature = "sqlx"))]
pub mod listen;
#[cfg(any(feature = "bb8", feature = "deadpool"))]
mod managers;
#[cfg(feature = "mysql")]
pub mod mysql;
#[cfg(any(feature = "diesel", feature = "sqlx"))]
mod orm;
#[cfg(any(
    feature = "mysql",
    feature = "postgres",
    feature = "redis",
    feature = "sqlite",
    feature = "sqlx"
))]
mod password;
#[cfg(feature = "postgres")]
pub mod postgres;
#[cfg(any(feature = "postgres", feature = "sqlx"))]
mod postgres_rules;
#[cfg(feature = "redis")]
pub mod redis;
#[cfg(any(feature = "mysql", feature = "postgres"))]
mod rows;
#[cfg(feature = "sea-orm")]
pub mod sea_orm;
#[cfg(any(feature = "mysql", feature = "sqlx"))]
mod side_connection;
#[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite", feature = "sqlx"))]
mod sql;
#[cfg(feature = "sqlite")]
pub mod sqlite;
#[cfg(feature = "sqlx")]
pub mod sqlx;
