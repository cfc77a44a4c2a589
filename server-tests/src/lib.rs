//! Starts throwaway servers on loopback for tests, and stops each when its value is dropped.
//!
//! Every call blocks until its effect can be seen, and panics if it cannot be had. A missing
//! program is such a panic, never a skipped test.

mod certificates;
pub mod galera;
pub mod haproxy;
pub mod mysql;
pub mod openssl;
pub mod pgbouncer;
pub mod port;
pub mod postgres;
pub mod process;
pub mod program;
pub mod proxy;
pub mod redis;
pub mod server_dir;
mod template;
pub mod wait;

// Here and not in scopepool, whose examples would then all have to build these libraries.
#[cfg(doctest)]
#[doc = include_str!("../../docs/diesel.md")]
#[doc = include_str!("../../docs/migrating.md")]
#[doc = include_str!("../../docs/sqlx.md")]
struct Manual;
