//! The drivers that ship with the crate. They use nothing of it but its public API.

#[cfg(feature = "postgres")]
mod credentials;
#[cfg(feature = "postgres")]
pub mod postgres;
#[cfg(feature = "postgres")]
mod postgres_rules;
#[cfg(any(feature = "postgres", feature = "sqlite"))]
mod sql;
#[cfg(feature = "sqlite")]
pub mod sqlite;
