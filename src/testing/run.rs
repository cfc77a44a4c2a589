//! One test, from making its database to dropping or keeping that. The attribute expands to this.

use super::server::{Visit, load_dotenv};
use super::{
    Label, Migrations, Server, Source, TestDatabase, Testable, digest, pool_for_test, run_scripts,
};
use crate::{Driver, Error, ErrorKind, Pool};
use scopeguard::guard;
use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::Path;
use std::process::{ExitCode, Termination};
use tokio::runtime::{Builder, Runtime};

/// Enough for tasks to change threads, and for `block_in_place`.
const WORKERS: usize = 2;

/// What a test's function can take.
#[diagnostic::on_unimplemented(
    message = "a #[scopepool::test] cannot take `{Self}`",
    note = "it can take a `scopepool::Pool<D>`, a `scopepool::testing::TestDatabase<D>`, or both"
)]
pub trait Argument<D: Driver> {
    /// Makes the argument.
    fn of(database: &TestDatabase<D>) -> Self;
}

impl<D: Driver> Argument<D> for Pool<D> {
    fn of(database: &TestDatabase<D>) -> Self {
        database.pool.clone()
    }
}

impl<D: Driver> Argument<D> for TestDatabase<D> {
    fn of(Self { name, url, pool }: &Self) -> Self {
        Self { name: name.clone(), url: url.clone(), pool: pool.clone() }
    }
}

/// What the attribute says.
#[expect(missing_debug_implementations, reason = "the URL may have a password")]
pub struct Test {
    /// The folder of its `Cargo.toml`.
    pub package: &'static str,
    /// Its `module_path!()`.
    pub module: &'static str,
    /// Its function's.
    pub name: &'static str,
    /// The server's, if it names one.
    pub url: Option<String>,
    /// Where they are.
    pub migrations: Source,
    /// Their names and texts.
    pub fixtures: &'static [(&'static str, &'static str)],
    /// For a test that passes by panicking, what the message must contain.
    pub should_panic: Option<&'static str>,
    /// Whether its runtime has only the test's own thread.
    pub is_current_thread: bool,
}

impl Test {
    /// A failure to set up is no panic, which a `should_panic` test would take for its own.
    pub fn run<D: Testable, T: Termination>(
        self,
        body: impl AsyncFnOnce(TestDatabase<D>) -> T,
    ) -> ExitCode {
        self.try_to_run(body).unwrap_or_else(|error| {
            eprintln!("cannot set up a database for the test {}: {error}", self.name);
            ExitCode::FAILURE
        })
    }

    /// For a function that takes no database.
    pub fn run_alone(body: impl Future<Output: Termination>) -> ExitCode {
        runtime(false).map(|runtime| runtime.block_on(body)).report()
    }

    fn try_to_run<D: Testable, T: Termination>(
        &self,
        body: impl AsyncFnOnce(TestDatabase<D>) -> T,
    ) -> Result<ExitCode, Error> {
        load_dotenv();
        let migrations = Migrations::read(&self.migrations, Path::new(self.package))?;
        let url = self.url.clone().map_or_else(D::usual_url, Ok)?;
        let label = Label::new(self.name, digest((self.package, self.module, self.name)));
        let (outer, runtime) = (runtime(true)?, runtime(self.is_current_thread)?);
        let visit = outer.block_on(Visit::<D>::of(url.trim()))?;
        let mut passed = guard(None, |passed| outer.block_on(visit.leave(passed)));
        outer.block_on(visit.create(&label, &migrations))?;
        let url = visit.server.url_of(&label.name);
        let ending = catch_unwind(AssertUnwindSafe(|| {
            runtime.block_on(async {
                let pool = pool_for_test(D::at(&url)?).build()?;
                run_scripts(&pool, "fixture", self.fixtures.iter().copied()).await?;
                Ok(body(TestDatabase { name: label.name.clone(), url, pool }).await.report())
            })
        }));
        // This ends the test's tasks and their connections, and does not wait for one that blocks.
        runtime.shutdown_background();

        let has_passed = match (&ending, self.should_panic) {
            (Ok(Ok(code)), None) => *code == ExitCode::SUCCESS,
            (Err(panic), Some(expected)) => message(&**panic).contains(expected),
            _ => false,
        };
        if has_passed {
            *passed = Some(label);
        } else {
            eprintln!(
                "the test's database is kept until the test runs again: {}",
                visit.server.place_of(&label.name)
            );
            if matches!(self.migrations, Source::Usual) && migrations.scripts.is_empty() {
                eprintln!(
                    "it has no migrations, since {} is missing or has none",
                    migrations.origin.display()
                );
            }
        }
        drop(passed);
        ending.unwrap_or_else(|panic| resume_unwind(panic))
    }
}

fn runtime(is_current_thread: bool) -> Result<Runtime, Error> {
    let mut builder =
        if is_current_thread { Builder::new_current_thread() } else { Builder::new_multi_thread() };
    let refuse = |error| Error::new(ErrorKind::Config, format!("cannot start a runtime: {error}"));
    builder.worker_threads(WORKERS).enable_all().build().map_err(refuse)
}

fn message(panic: &dyn Any) -> &str {
    let literal = panic.downcast_ref::<&str>().copied();
    literal.or(panic.downcast_ref::<String>().map(String::as_str)).unwrap_or_default()
}
