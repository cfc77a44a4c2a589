//! The drivers that ship with the crate. They use nothing of it but its public API.

#[cfg(feature = "bb8")]
pub mod bb8;
#[cfg(any(feature = "mysql", feature = "postgres", feature = "redis"))]
mod buffers;
#[cfg(any(feature = "mysql", feature = "postgres"))]
mod credentials;
#[cfg(feature = "deadpool")]
pub mod deadpool;
#[cfg(any(feature = "mysql", feature = "postgres"))]
mod declared;
#[cfg(any(feature = "mysql", feature = "postgres", feature = "redis"))]
mod defaults;
#[cfg(any(feature = "mysql", feature = "postgres"))]
mod limits;
#[cfg(any(feature = "bb8", feature = "deadpool"))]
mod managers;
#[cfg(feature = "mysql")]
pub mod mysql;
#[cfg(any(feature = "mysql", feature = "postgres", feature = "redis", feature = "sqlite"))]
mod password;
#[cfg(feature = "postgres")]
mod pg;
#[cfg(feature = "redis")]
pub mod redis;
#[cfg(any(feature = "mysql", feature = "postgres"))]
mod rows;
#[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
mod sql;
#[cfg(feature = "sqlite")]
pub mod sqlite;

#[cfg(feature = "diesel")]
pub use pg::diesel;
#[cfg(feature = "sea-orm")]
pub use pg::sea_orm;
#[cfg(feature = "sqlx")]
pub use pg::sqlx;
#[cfg(feature = "postgres")]
pub use pg::{leader, listen, postgres};
