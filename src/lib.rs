//! An async connection pool in which a task-local scope owns the connection.
//!
//! A task keeps one connection as it moves between threads, and nested calls reuse it. Waiters are
//! served in order, leaks are reclaimed, and every owner gets a clean session.
//!
//! ```
//! use scopepool::{Error, Pool, scoped, sqlite::Sqlite};
//!
//! #[scoped]
//! async fn report(db: &Pool<Sqlite>) -> Result<i64, Error> {
//!     db.batch_execute("CREATE TEMP TABLE draft AS SELECT 7 AS n").await?;
//!     total(db).await // the same connection, so it sees the temporary table
//! }
//!
//! async fn total(db: &Pool<Sqlite>) -> Result<i64, Error> {
//!     db.query_one("SELECT sum(n) FROM draft", &[]).await?.get(0)
//! }
//!
//! # #[tokio::main] async fn main() -> Result<(), Error> {
//! let db = Pool::builder(Sqlite::memory()).build()?;
//! assert_eq!(report(&db).await?, 7);
//! assert!(total(&db).await.is_err()); // another owner, with a clean session
//! # Ok(()) }
//! ```
//!
//! | To | See |
//! |---|---|
//! | Set a pool up | [`Builder`], [`Config`] |
//! | Own a connection | [`scope`](fn@scope), [`isolated`], [`Pool::conn`], [`Pool::release`] |
//! | Hold one only while it is needed | [`elastic`] |
//! | Run as a tenant | [`Pool::with_session`], [`Session`] |
//! | Read from replicas | [`Builder::replica`], [`Pool::on_replica`], [`Pool::position`] |
//! | Cap many pools together | [`PoolGroup`] |
//! | Keep room for a health check | [`Builder::reserve`], [`urgent`] |
//! | Share it with a task | [`lend`] |
//! | Take it along to an actor | `SendScoped`, in the module of each framework |
//! | Run transactions | [`Pool::transaction`] |
//! | Give each test a database | `#[scopepool::test]`, with the feature `testing` |
//! | Test without committing | [`Builder::sandboxed`] |
//! | See inside | [`Pool::snapshot`], [`Builder::on_report`], [`Builder::trace_statements`] |
//! | Pool something else | [`Driver`] |
//!
//! # Features
//!
//! Only `macros` is on by default. The modules `postgres`, `sqlite`, `mysql`, `sqlx`, `sea_orm`,
//! `diesel`, `redis`, `deadpool`, `bb8`, `tower`, `actix_web`, `actix`, `ractor`, `kameo`, `testing` and
//! `conformance` each need the feature of that name. `listen` and `leader` come with any driver for PostgreSQL. `rustls`
//! adds TLS, which `sqlx` always has. `metrics` publishes a pool's figures, and `serde` loads a [`Config`] and serializes a
//! [`Snapshot`].
#![forbid(unsafe_code)]
#![warn(missing_docs, missing_debug_implementations, unreachable_pub)]
#![cfg_attr(docsrs, feature(doc_cfg))]

// The layers, from the bottom up. Each imports only those before it.
mod base;

mod rt;

mod contract;

mod server;

mod scope;

mod route;

mod exec;

mod api;

mod transaction;

// These are built on the public API.
#[cfg(feature = "conformance")]
pub mod conformance;
mod drivers;
mod integrations;
#[cfg(feature = "testing")]
#[cfg_attr(
    not(all(feature = "diesel", feature = "mysql", feature = "sqlite", feature = "sqlx")),
    allow(dead_code, unused_imports, reason = "each driver uses a part")
)]
pub mod testing;

/// What a driver implements, and what it builds its statement methods on.
#[doc = include_str!("contract/guide.md")]
pub mod driver {
    pub use crate::api::Companion;
    pub use crate::contract::*;
    pub use crate::exec::Operation;
}

pub use api::{Builder, Pool, PoolGroup};
pub use base::{
    BoxError, Config, Error, ErrorKind, GroupStatus, Holder, HolderState, ReplicaState, Report,
    ReportKind, Reset, Session, Snapshot, Status, Waiters,
};
pub use contract::{Driver, Isolation, Position};
pub use exec::{Conn, Guard, OwnedGuard};
#[cfg(any(feature = "actix", feature = "kameo", feature = "ractor"))]
use scope::errand;
pub use scope::{
    Lent, Marked, Scope, Scoped, WithSession, elastic, isolated, lend, scope, spawn, urgent,
};
#[cfg(feature = "testing")]
pub use scopepool_macros::test;
#[cfg(feature = "macros")]
pub use scopepool_macros::{scoped, transactional};
pub use server::watch;
pub use transaction::{Retry, Transaction, TransactionBuilder};
#[allow(unused_imports, unreachable_pub, reason = "each module is behind its feature")]
pub use {drivers::*, integrations::*};

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/start.md")]
#[doc = include_str!("../docs/scopes.md")]
#[doc = include_str!("../docs/transactions.md")]
#[doc = include_str!("../docs/testing.md")]
#[doc = include_str!("../docs/postgres.md")]
#[doc = include_str!("../docs/sqlite.md")]
#[doc = include_str!("../docs/tenants.md")]
#[doc = include_str!("../docs/jobs.md")]
#[doc = include_str!("../docs/operating.md")]
#[doc = include_str!("../docs/monitoring.md")]
#[doc = include_str!("../docs/clusters.md")]
#[doc = include_str!("../docs/replicas.md")]
#[doc = include_str!("../docs/performance.md")]
#[cfg_attr(feature = "mysql", doc = include_str!("../docs/mysql.md"))]
#[cfg_attr(feature = "kameo", doc = include_str!("../docs/actors.md"))]
#[cfg_attr(all(feature = "actix-web", feature = "tower"), doc = include_str!("../docs/web.md"))]
#[cfg_attr(all(feature = "deadpool", feature = "redis"), doc = include_str!("../docs/other-back-ends.md"))]
struct Manual;

/// What the macros expand to. Not part of the API.
#[cfg(feature = "macros")]
#[doc(hidden)]
pub mod __private {
    #[diagnostic::on_unimplemented(
        message = "#[transactional] clones its arguments for each attempt, and `{Self}` is not `Clone`",
        label = "this argument cannot be cloned",
        note = "take it by reference, or write #[transactional(pool, once)] to run the body once"
    )]
    pub trait CloneForAttempt {
        fn clone_for_attempt(&self) -> Self;
    }

    #[diagnostic::do_not_recommend]
    impl<T: Clone> CloneForAttempt for T {
        fn clone_for_attempt(&self) -> Self {
            self.clone()
        }
    }
}
