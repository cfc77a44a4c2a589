//! A database for each test: what [`#[scopepool::test]`](macro@crate::test) runs on.

mod label;
mod migrations;
mod run;
mod server;

pub(crate) use label::{Label, PREFIX, digest, this_process};
pub(crate) use migrations::{Layout, Migrations, run_scripts};
pub(crate) use server::{MOST_CALLS, Server, Testable, check_dotenv, migrate};
#[doc(hidden)]
pub use {
    migrations::Source,
    run::{Argument, Test},
};

use crate::{Builder, Driver, Pool};
use std::fmt;
use std::time::Duration;

/// How long a server has to let the first test in.
pub(crate) const PATIENCE: Duration = Duration::from_secs(10);

/// A test's own database, with its migrations and fixtures applied.
///
/// A test takes this in place of a [`Pool`], or beside one, to build a pool with other settings or to
/// start a program on it.
pub struct TestDatabase<D: Driver> {
    name: String,
    url: String,
    pool: Pool<D>,
}

impl<D: Driver + Clone> TestDatabase<D> {
    /// Its name on the server.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The server's URL, with this database in place of the one that it named. It has any password too.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// Starts to set up another pool on it, with the default settings.
    pub fn builder(&self) -> Builder<D> {
        Pool::builder(self.pool.driver().clone())
    }
}

impl<D: Driver> fmt::Debug for TestDatabase<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TestDatabase").field("name", &self.name).finish_non_exhaustive()
    }
}

/// Tests that run side by side share one server's connections, and a busy machine.
fn pool_for_test<D: Driver>(driver: D) -> Builder<D> {
    let builder = Pool::builder(driver).checkout_timeout(Duration::from_secs(30));
    builder.idle_timeout(Duration::from_secs(1))
}
