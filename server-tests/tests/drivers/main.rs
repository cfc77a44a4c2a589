//! The conformance suite on every driver, and what is special to sqlx, Diesel and Redis.

mod conformance;
mod diesel_by_hand;
mod diesel_events;
mod diesel_migrations;
mod diesel_queries;
mod diesel_transactions;
mod passwords;
mod redis;
mod redis_edges;
mod redis_probes;
mod redis_state;
mod sql_probes;
mod sqlite_probes;
mod sqlite_state;
mod sqlx_queries;
mod sqlx_transactions;
mod support;
