//! Loom's models of the pool, one file for each promise: `cargo test --features loom`.
//!
//! The core is compiled here as it ships, over this target's own `rt`. The models drive it through
//! the public API, with a fake driver. `scripts/plant-faults` shows that they can fail.

macro_rules! mount {
    ($($name:ident = $path:literal),* $(,)?) => {$(
        #[allow(dead_code, unused_imports, reason = "the library uses more of it than the models do")]
        #[path = $path]
        mod $name;
    )*};
}

mount! {
    api = "../src/api/mod.rs",
    base = "../src/base/mod.rs",
    contract = "../src/contract/mod.rs",
    exec = "../src/exec/mod.rs",
    route = "../src/route/mod.rs",
    scope = "../src/scope/mod.rs",
    server = "../src/server/mod.rs",
    transaction = "../src/transaction/mod.rs",
}

use api::{Builder, Pool, PoolGroup};
use base::{Error, ErrorKind, Status};
use exec::Conn;
use scope::Scope;

mod rt;
mod support;

mod cancel;
mod changed_waker;
mod close;
mod dead_grant;
mod elastic;
mod fast_path;
mod first_checkout;
mod flights;
mod group;
mod late_poll;
mod lending;
mod max_waiters;
mod order;
mod pause;
mod reaper;
mod reconnect;
mod release;
mod replacement;
mod reserve;
mod resize;
mod scope_end;
mod seconds;
mod statements;
mod timeout;
mod transactions;
mod turn_order;
