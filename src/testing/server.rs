//! What a driver does for tests, and what one process knows of each server.

use super::{Label, Migrations, pool_for_test};
use crate::driver::SqlDriver;
use crate::{Error, ErrorKind, Pool};
use futures::future::join_all;
use parking_lot::Mutex;
use std::any::Any;
use std::sync::{Arc, LazyLock};
use tokio::sync::{OnceCell, Semaphore};

const URL: &str = "DATABASE_URL";
/// How many tests of one process may make a database at once.
const AT_ONCE: usize = 4;
/// Each drop has PostgreSQL write every other test's database to disk, so several share that.
const DROPPED_TOGETHER: usize = 8;
/// How many calls a [`Server`] can get at once.
pub(crate) const MOST_CALLS: usize = AT_ONCE + DROPPED_TOGETHER;

/// A driver that `#[scopepool::test]` works with. No other crate can name this trait.
#[diagnostic::on_unimplemented(
    message = "#[scopepool::test] cannot make a database for `{Self}`",
    note = "it works with `Postgres`, `Sqlx`, `Diesel`, `MySql` and `Sqlite`"
)]
#[expect(async_fn_in_trait, reason = "a test's set-up stays on its thread")]
pub trait Testable: SqlDriver + Clone {
    /// What makes and drops its databases.
    type Server: Server<Self>;

    /// The URL of the server, for a test that has named none.
    fn usual_url() -> Result<String, Error> {
        check_dotenv()?;
        std::env::var(URL).ok().filter(|url| !url.trim().is_empty()).ok_or_else(|| {
            let words = format!("{URL} is not set, in the environment or in a .env file");
            Error::new(ErrorKind::Config, words)
        })
    }

    /// Reads a server's URL, or a database's.
    fn at(url: &str) -> Result<Self, Error>;

    /// Applies migrations, and notes them where the driver's library would look.
    async fn migrate(db: &Pool<Self>, migrations: &Migrations) -> Result<(), Error> {
        migrations.run(db).await
    }
}

/// A place for tests' databases. Every test's runtime uses the same one.
#[expect(async_fn_in_trait, reason = "a test's set-up stays on its thread")]
pub trait Server<D>: Sized + Send + Sync + 'static {
    /// From now on, other processes can see that this one is alive.
    async fn open(url: &str) -> Result<Self, Error>;

    /// The databases that have a label, whose processes have ended and which nobody uses.
    async fn abandoned(&self) -> Result<Vec<Label>, Error>;

    /// The URL of one of its databases.
    fn url_of(&self, name: &str) -> String;

    /// What a person needs to find one. It has no password.
    fn place_of(&self, name: &str) -> String {
        name.to_owned()
    }

    /// Makes a database that has the migrations and the label. After an error, there is none.
    async fn create(&self, label: &Label, migrations: &Migrations) -> Result<(), Error>;

    /// Drops one that this process has made, whoever still uses it.
    async fn remove(&self, label: &Label) -> Result<(), Error>;

    /// Drops an abandoned one, if it still has its label.
    async fn remove_abandoned(&self, label: &Label) -> Result<(), Error> {
        if self.abandoned().await?.contains(label) { self.remove(label).await } else { Ok(()) }
    }
}

/// Loads the nearest `.env` file once, as sqlx does, and says whether any of it could not be read.
pub(super) fn load_dotenv() -> bool {
    static HAS_FAILED: LazyLock<bool> =
        LazyLock::new(|| dotenvy::dotenv().is_err_and(|it| !it.not_found()));
    *HAS_FAILED
}

/// Fails if the URL may have been in a part of that file which could not be read.
pub(crate) fn check_dotenv() -> Result<(), Error> {
    if load_dotenv() && std::env::var_os(URL).is_none() {
        // Its own error would quote the line, with any password.
        let words = "the .env file cannot be read. If a value has spaces or `#`, put it in quotes";
        return Err(Error::new(ErrorKind::Config, words));
    }
    Ok(())
}

/// Applies migrations on connections that are closed afterwards, so that nothing of their sessions stays.
pub(crate) async fn migrate<D: Testable>(url: &str, migrations: &Migrations) -> Result<(), Error> {
    let db = pool_for_test(D::at(url)?).statement_timeout(None).build()?;
    let result = D::migrate(&db, migrations).await;
    db.close().await;
    result
}

/// A server, with what earlier runs had left there when this process came.
pub(super) struct Visit<D: Testable> {
    pub(super) server: D::Server,
    left: Vec<Label>,
    creating: Semaphore,
    dropping: Semaphore,
    /// How many tests have a database, and the databases of those that have passed.
    tests: Mutex<(usize, Vec<Label>)>,
}

impl<D: Testable> Visit<D> {
    /// A failure is remembered too, so that only the first test waits for a server that is down.
    pub(super) async fn of(url: &str) -> Result<Arc<Self>, Error> {
        static ALL: Mutex<Vec<(String, Arc<dyn Any + Send + Sync>)>> = Mutex::new(Vec::new());
        let cell = {
            let mut all = ALL.lock();
            let mut same = all.iter().filter(|(known, _)| known == url);
            same.find_map(|(_, cell)| cell.clone().downcast().ok()).unwrap_or_else(|| {
                let cell = Arc::new(OnceCell::<Result<Arc<Self>, Error>>::new());
                all.push((url.to_owned(), cell.clone()));
                cell
            })
        };
        let open = async || {
            let server = D::Server::open(url).await?;
            let left = server.abandoned().await?;
            let (creating, dropping) = (Semaphore::new(AT_ONCE), Semaphore::new(1));
            Ok(Arc::new(Self { server, left, creating, dropping, tests: Mutex::default() }))
        };
        cell.get_or_init(open).await.clone()
    }

    /// The new database takes the place of those that earlier runs of its test have kept. Whatever the
    /// result, [`leave`](Self::leave) must follow.
    pub(super) async fn create(&self, label: &Label, migrations: &Migrations) -> Result<(), Error> {
        self.tests.lock().0 += 1;
        let _room = self.creating.acquire().await;
        self.server.create(label, migrations).await?;
        for earlier in self.left.iter().filter(|it| it.purpose == label.purpose) {
            // It may be another user's, and the next run tries again.
            drop(self.server.remove_abandoned(earlier).await);
        }
        Ok(())
    }

    /// A test has ended. The database of one that has `passed` is dropped, at the latest by the last test to end.
    pub(super) async fn leave(&self, passed: Option<Label>) {
        let due = {
            let (running, done) = &mut *self.tests.lock();
            *running -= 1;
            done.extend(passed);
            if *running > 0 && done.len() < DROPPED_TOGETHER {
                return;
            }
            std::mem::take(done)
        };
        let remove = async |label: &Label| {
            // The test has passed all the same, and its next run tries again.
            if let Err(error) = self.server.remove(label).await {
                eprintln!("cannot drop the test's database {}: {error}", label.name);
            }
        };
        let _room = self.dropping.acquire().await;
        join_all(due.iter().map(remove)).await;
    }
}
