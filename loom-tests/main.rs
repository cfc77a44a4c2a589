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
    builder = "../src/builder.rs",
    config = "../src/config/mod.rs",
    conn = "../src/conn.rs",
    driver = "../src/driver/mod.rs",
    error = "../src/error.rs",
    guard = "../src/guard.rs",
    lease = "../src/lease/mod.rs",
    operation = "../src/operation/mod.rs",
    pool = "../src/pool/mod.rs",
    replica = "../src/replica/mod.rs",
    report = "../src/report.rs",
    scope = "../src/scope/mod.rs",
    session = "../src/session.rs",
    shield = "../src/shield.rs",
    status = "../src/status.rs",
    time = "../src/time.rs",
    transaction = "../src/transaction/mod.rs",
}

use builder::Builder;
use config::{Config, Reset};
use conn::Conn;
use driver::{Driver, Isolation, Position};
use error::{BoxError, Error, ErrorKind};
use guard::{Guard, OwnedGuard};
use pool::Pool;
use report::{Holder, Report, ReportKind};
use scope::{Lent, Scope, Scoped, isolated};
use session::Session;
use status::{GroupStatus, ReplicaState, Snapshot, Status};
use transaction::Retry;

mod rt;
mod support;

mod cancel;
mod changed_waker;
mod close;
mod dead_grant;
mod elastic;
mod fast_path;
mod first_checkout;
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
mod statements;
mod timeout;
mod transactions;
mod turn_order;
