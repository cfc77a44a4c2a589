//! PostgreSQL restarts, switchovers and network faults, with nothing lost or doubled.

mod flights;
mod network;
mod pooler;
mod restarts;
#[path = "../common/sql.rs"]
mod sql;
#[path = "../common/transfers.rs"]
mod transfers;

use scopepool::postgres::Postgres;
use scopepool::{Builder, Pool};
use std::time::Duration;

/// Patient, because a server can take long to come back on a busy machine.
fn builder(url: &str) -> Builder<Postgres> {
    Pool::builder(Postgres::from_url(url).unwrap())
        .max_size(8)
        .checkout_timeout(Duration::from_secs(90))
}
