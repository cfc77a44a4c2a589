//! PostgreSQL: one [`Engine`], and the three client libraries that run on it.
//!
//! The engine dials and logs in (`dial`), and stays between the client and the server (`wire`). So it
//! resets sessions, applies declared ones and follows transactions alike for all three. A [`Client`]
//! only encodes statements, decodes their results and keeps its caches.
//!
//! sqlx takes no stream of ours, so it connects to a socket in the same process, and gets no password:
//!
//! ```text
//!  sqlx ── local socket ── relay ── wire ── TLS ── server
//! ```
//!
//! A socket hook in sqlx would replace `sqlx/endpoint.rs` and `wire/relay.rs`.

mod calls;
mod canceller;
mod client;
mod declare;
mod dedicated;
mod dial;
#[cfg(feature = "diesel")]
pub mod diesel;
mod driver;
mod engine;
mod error;
#[cfg_attr(not(any(feature = "diesel", feature = "sqlx")), allow(dead_code))]
mod failure;
mod io;
pub mod leader;
pub mod listen;
mod outside;
mod pipeline;
pub mod postgres;
mod readings;
mod replica;
mod rules;
#[cfg(feature = "sea-orm")]
pub mod sea_orm;
#[cfg(feature = "sqlx")]
pub mod sqlx;
mod task;
#[cfg(feature = "testing")]
mod testing;
mod tries;
mod wire;

use client::Client;
use engine::Engine;
