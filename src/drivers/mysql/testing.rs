//! Databases for tests on MySQL and MariaDB.
//!
//! MySQL has no comment on a database, so a label is that of an empty procedure in it. A process is alive
//! while a session has the lock of its name.

use super::MySql;
use crate::testing::{self, Label, Migrations, PREFIX, Server, Testable, this_process};
use crate::{Driver, Error, ErrorKind, Pool, Reset};
use mysql_async::Row;
use mysql_async::prelude::{FromRow, Queryable};
use tokio::sync::Mutex;

const ABANDONED: &str = "\
    SELECT CAST(routine_schema AS CHAR), CAST(routine_comment AS CHAR) FROM information_schema.routines \
    WHERE routine_name = 'scopepool_test' AND IS_FREE_LOCK(RIGHT(SUBSTRING_INDEX(routine_comment, ' ', -1), 64)) \
    AND routine_comment <> '' AND CAST(routine_schema AS BINARY) NOT IN \
        (SELECT CAST(db AS BINARY) FROM information_schema.processlist WHERE db IS NOT NULL)";

/// The server that a URL names.
#[expect(missing_debug_implementations, reason = "the URL may have a password")]
pub struct Instance {
    url: String,
    admin: Pool<MySql>,
    /// Tests wait here, since a slow drop would outlast `checkout_timeout`.
    turn: Mutex<()>,
}

impl Testable for MySql {
    type Server = Instance;

    fn at(url: &str) -> Result<Self, Error> {
        Self::from_url(url)
    }
}

// Names and labels have no character that needs quoting.
impl Server<MySql> for Instance {
    async fn open(url: &str) -> Result<Self, Error> {
        // A test that ran on the URL's own database could destroy real data.
        if MySql::from_url(&with_database(url, PREFIX))?.server().namespace.as_deref()
            != Some(PREFIX)
        {
            return Err(Error::new(ErrorKind::Config, "cannot name another database in this URL"));
        }
        // The URL's own database need not exist. The one connection keeps the lock, and is replaced if it is lost.
        let driver = MySql::from_url(&with_database(url, ""))?;
        let admin = Pool::builder(driver).own_thread().max_size(1).min_idle(1).reset(Reset::Never);
        let admin = admin.max_lifetime(None).idle_timeout(None).statement_timeout(None);
        let admin = admin.on_connect(|raw| {
            let lock = format!("DO GET_LOCK('{}', 0)", this_process());
            Box::pin(async move { Ok(raw.query_drop(lock).await?) })
        });
        let admin = admin.checkout_timeout(testing::PATIENCE).report_hold_after(None).build()?;
        admin.ready().await?;
        Ok(Self { url: url.to_owned(), admin, turn: Mutex::new(()) })
    }

    async fn abandoned(&self) -> Result<Vec<Label>, Error> {
        let rows: Vec<(String, String)> = self.query(ABANDONED.to_owned()).await?;
        Ok(rows.iter().filter_map(|(name, mark)| Label::read(name, mark)).collect())
    }

    fn url_of(&self, name: &str) -> String {
        with_database(&self.url, name)
    }

    async fn create(&self, label: &Label, migrations: &Migrations) -> Result<(), Error> {
        let name = &label.name;
        self.run(format!("CREATE DATABASE {name}")).await.map_err(|error| {
            match error.sqlstate() {
                Some("42000") => error.leads_to(
                    error.kind(),
                    format!("the URL's user needs all rights on `{PREFIX}%`.*"),
                ),
                _ => error,
            }
        })?;
        // Without the right to make a routine, it is only never taken for abandoned.
        drop(
            self.run(format!(
                "CREATE PROCEDURE {name}.scopepool_test() COMMENT '{label}' BEGIN END"
            ))
            .await,
        );
        let migrated = testing::migrate::<MySql>(&self.url_of(name), migrations).await;
        if migrated.is_err() {
            drop(self.remove(label).await);
        }
        migrated
    }

    async fn remove(&self, label: &Label) -> Result<(), Error> {
        let name = &label.name;
        // An open transaction would keep the drop waiting.
        let users = format!("SELECT id FROM information_schema.processlist WHERE db = '{name}'");
        for id in self.query::<u64>(users).await? {
            // It may have gone by itself.
            drop(self.run(format!("KILL CONNECTION {id}")).await);
        }
        self.run(format!("DROP DATABASE IF EXISTS {name}")).await
    }
}

impl Instance {
    async fn query<T: FromRow + Send + 'static>(&self, sql: String) -> Result<Vec<T>, Error> {
        let _turn = self.turn.lock().await;
        self.admin.run(async |raw| Ok(raw.query(sql).await?)).await
    }

    async fn run(&self, sql: String) -> Result<(), Error> {
        self.query::<Row>(sql).await.map(drop)
    }
}

fn with_database(url: &str, name: &str) -> String {
    let (place, query) = url.split_at(url.find('?').unwrap_or(url.len()));
    let server = Vec::from_iter(place.split('/').take(3)).join("/");
    format!("{server}/{name}{query}")
}
