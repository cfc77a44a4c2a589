//! Databases for tests on PostgreSQL, as copies of a template that has been migrated once.
//!
//! A label is the database's comment, and a process is alive while a session has its name.

use super::dial::{Target, libpq};
use super::engine::invalid;
use super::postgres::Postgres;
use super::{Client, Engine};
use crate::testing::{self, Label, Migrations, PREFIX, Server, Testable, digest, this_process};
use crate::{Driver, Error, Pool, Reset, scope};
use parking_lot::Mutex;
use std::collections::HashSet;
use tokio_postgres::Row;
use tokio_postgres::types::Type;

/// How many templates stay for one folder of migrations. Another branch may still be using the older ones.
const KEPT_TEMPLATES: usize = 3;

/// A role or a URL may set limits that were meant for the application. Not every version has all of them.
const NO_LIMITS: &str = "SELECT pg_catalog.set_config(name, '0', false) FROM pg_catalog.pg_settings \
    WHERE name IN ('statement_timeout', 'lock_timeout', 'idle_session_timeout', 'transaction_timeout')";

/// `$1` is the prefix of the names. Unused ones come with `true`.
const LABELS: &str = "\
    SELECT d.datname::text, pg_catalog.shobj_description(d.oid, 'pg_database'), NOT EXISTS ( \
        SELECT FROM pg_catalog.pg_stat_activity a WHERE (a.datid = d.oid AND a.usesysid IS NOT NULL) \
        OR a.application_name = substring(pg_catalog.shobj_description(d.oid, 'pg_database') FROM '\\S+$')) \
    FROM pg_catalog.pg_database d WHERE pg_catalog.starts_with(d.datname, $1) ORDER BY d.oid DESC";

/// What else decides how a migration turns out, and the day. One that reads the clock is run again each day.
const CIRCUMSTANCES: &str = "SELECT concat_ws(' ', current_user, current_database(), \
    pg_catalog.current_setting('search_path')), current_date - date '1970-01-01'";

/// Copying files is the faster way only if nothing waits for the disk.
const STRATEGY: &str = "SELECT CASE WHEN pg_catalog.current_setting('fsync') = 'off' \
    AND pg_catalog.current_setting('server_version_num')::int >= 150000 THEN ' STRATEGY file_copy' ELSE '' END";

/// A copy would lack the settings and the privileges of the database itself.
const CAN_BE_COPIED: &str = "SELECT datacl IS NULL AND NOT EXISTS \
    (SELECT FROM pg_catalog.pg_db_role_setting WHERE setdatabase = d.oid) \
    FROM pg_catalog.pg_database d WHERE datname = $1";

/// The server that a URL names, reached through the database that it names.
#[expect(missing_debug_implementations, reason = "the URL may have a password")]
pub struct Cluster {
    url: String,
    admin: Pool<Postgres>,
    circumstances: String,
    today: i32,
    strategy: String,
    /// The templates that cannot be made, so that their tests need not take turns.
    impossible: Mutex<HashSet<String>>,
}

impl<C: Client> Server<Engine<C>> for Cluster
where
    Engine<C>: Testable,
{
    async fn open(url: &str) -> Result<Self, Error> {
        // A test that ran on the URL's own database could destroy real data.
        if Engine::<C>::at(&with_database(url, PREFIX))?.server().namespace.as_deref()
            != Some(PREFIX)
        {
            return Err(invalid(
                "cannot name another database in this connection string".to_owned(),
            ));
        }
        libpq::check_variables().map_err(libpq::error)?;
        let target = Engine::<C>::at(url)?.target;
        // One connection always stays, to show that the process is alive.
        let admin = Pool::builder(Postgres::at(target))
            .own_thread()
            .max_size(testing::MOST_CALLS)
            .min_idle(0)
            .reset(Reset::Never);
        let admin = admin.max_lifetime(None).idle_timeout(None).statement_timeout(None);
        let admin = admin.on_connect(|raw| {
            let sql = format!("{NO_LIMITS}; SET application_name = '{}'", this_process());
            Box::pin(async move { Ok(raw.batch_execute(&sql).await?) })
        });
        let admin = admin.checkout_timeout(testing::PATIENCE).report_hold_after(None).build()?;
        let row = admin.query_one(CIRCUMSTANCES, &[]).await?;
        let (circumstances, today) = (row.get(0), row.get(1));
        let strategy = admin.query_one(STRATEGY, &[]).await?.get(0);
        Ok(Self {
            url: url.to_owned(),
            admin,
            circumstances,
            today,
            strategy,
            impossible: Mutex::default(),
        })
    }

    async fn abandoned(&self) -> Result<Vec<Label>, Error> {
        let labels = self.labels(PREFIX).await?.into_iter();
        Ok(labels.filter_map(|(label, is_unused)| is_unused.then_some(label)).collect())
    }

    fn url_of(&self, name: &str) -> String {
        with_database(&self.url, name)
    }

    async fn create(&self, label: &Label, migrations: &Migrations) -> Result<(), Error> {
        if migrations.scripts.is_empty() {
            return self.copy(None, label).await;
        }
        let contents = (
            (&self.circumstances, self.today),
            C::NAME,
            &migrations.origin,
            migrations.layout,
            &migrations.scripts,
        );
        let template = Label {
            name: format!("{PREFIX}template_{}", digest(contents)),
            purpose: digest((C::NAME, &migrations.origin)),
            owner: self.today.to_string(),
        };
        if self.copy_if_there(&template, label).await? {
            return Ok(());
        } else if self.impossible.lock().contains(&template.name) {
            return self.migrate_new::<C>(label, migrations).await;
        }
        // It spares the other tests and processes the same work.
        let lock = "SELECT pg_catalog.pg_advisory_lock(pg_catalog.hashtextextended($1, 0))";
        scope(async {
            self.query(lock, &template.name).await?;
            let created = async {
                if !self.copy_if_there(&template, label).await? {
                    self.migrate_new::<C>(label, migrations).await?;
                    // Without a template, the next test is only slower.
                    drop(self.keep_as_template(label, &template).await);
                }
                Ok(())
            };
            let created = created.await;
            created.and(self.run("SELECT pg_catalog.pg_advisory_unlock_all()").await)
        })
        .await
    }

    async fn remove(&self, label: &Label) -> Result<(), Error> {
        self.drop_database(label).await
    }
}

// Names and labels have no character that needs quoting.
impl Cluster {
    /// Newest first, each with whether it is unused and its process has ended.
    async fn labels(&self, prefix: &str) -> Result<Vec<(Label, bool)>, Error> {
        let rows = self.query(LABELS, prefix).await?;
        let read = |row: &Row| {
            Some((Label::read(row.get(0), row.get::<_, Option<&str>>(1)?)?, row.get(2)))
        };
        Ok(rows.iter().filter_map(read).collect())
    }

    async fn copy(&self, original: Option<&Label>, label: &Label) -> Result<(), Error> {
        let name = &label.name;
        let template = original.map(|it| format!(" TEMPLATE {}", it.name)).unwrap_or_default();
        self.run(&format!("CREATE DATABASE {name}{template}{}", self.strategy)).await?;
        let marked = self
            .run(&format!(
                "SET LOCAL synchronous_commit = off; COMMENT ON DATABASE {name} IS '{label}'"
            ))
            .await;
        if marked.is_err() {
            drop(self.drop_database(label).await);
        }
        marked
    }

    async fn copy_if_there(&self, template: &Label, label: &Label) -> Result<bool, Error> {
        if !self.labels(&template.name).await?.iter().any(|(it, _)| it.name == template.name) {
            return Ok(false);
        }
        match self.copy(Some(template), label).await {
            // Another process has just dropped it.
            Err(error) if error.sqlstate() == Some("3D000") => Ok(false),
            copied => copied.map(|()| true),
        }
    }

    async fn migrate_new<C: Client>(
        &self,
        label: &Label,
        migrations: &Migrations,
    ) -> Result<(), Error>
    where
        Engine<C>: Testable,
    {
        self.copy(None, label).await?;
        let url = with_database(&self.url, &label.name);
        let migrated = testing::migrate::<Engine<C>>(&url, migrations).await;
        if migrated.is_err() {
            drop(self.drop_database(label).await);
        }
        migrated
    }

    /// The template gets its name last, so that a process which is killed leaves no half of one.
    async fn keep_as_template(&self, migrated: &Label, template: &Label) -> Result<(), Error> {
        if !self.query(CAN_BE_COPIED, &migrated.name).await?.iter().any(|row| row.get(0)) {
            self.impossible.lock().insert(template.name.clone());
            return Ok(());
        }
        let draft = Label::new("draft", migrated.purpose.clone());
        self.copy(Some(migrated), &draft).await?;
        let (from, to) = (&draft.name, &template.name);
        // Nobody can copy a database to which someone is connected.
        let publish = format!(
            "ALTER DATABASE {from} ALLOW_CONNECTIONS false; ALTER DATABASE {from} RENAME TO {to}; \
             COMMENT ON DATABASE {to} IS '{template}'"
        );
        if self.run(&publish).await.is_err() {
            return self.drop_database(&draft).await;
        }
        let mut alike = 0;
        for (other, _) in self.labels(&format!("{PREFIX}template_")).await? {
            // In another time zone it may still be yesterday.
            let is_stale = other.owner.parse().is_ok_and(|day: i32| day < self.today - 1);
            let is_alike = other.purpose == template.purpose;
            alike += usize::from(is_alike);
            if is_stale || (is_alike && alike > KEPT_TEMPLATES) {
                // It may be another user's.
                drop(self.drop_database(&other).await);
            }
        }
        Ok(())
    }

    async fn drop_database(&self, label: &Label) -> Result<(), Error> {
        self.run(&format!("DROP DATABASE IF EXISTS {} WITH (FORCE)", label.name)).await
    }

    // These two take the raw client, since the pool would read the catalog again after each DDL.
    async fn query(&self, sql: &str, text: &str) -> Result<Vec<Row>, Error> {
        self.admin.run(async |raw| Ok(raw.query_typed(sql, &[(&text, Type::TEXT)]).await?)).await
    }

    async fn run(&self, sql: &str) -> Result<(), Error> {
        self.admin.run(async |raw| Ok(raw.batch_execute(sql).await?)).await.map_err(|error| {
            match error.sqlstate() {
                Some("42501") if sql.starts_with("CREATE") => {
                    error.leads_to(error.kind(), "the URL's role needs the right CREATEDB")
                }
                _ => error,
            }
        })
    }
}

/// Of two mentions of a parameter, the last counts.
fn with_database(text: &str, name: &str) -> String {
    let Some((scheme, rest)) = text.split_once("://").filter(|(it, _)| !it.contains('=')) else {
        return format!("{text} dbname={name}");
    };
    let (place, query) = rest.split_at(rest.find('?').unwrap_or(rest.len()));
    let authority = place.split('/').next().unwrap_or_default();
    let again = if query.contains("dbname=") { format!("&dbname={name}") } else { String::new() };
    format!("{scheme}://{authority}/{name}{query}{again}")
}

/// With no URL, libpq's variables may name the server.
fn usual_url() -> Result<String, Error> {
    testing::check_dotenv()?;
    Ok(libpq::url().map_err(libpq::error)?.unwrap_or_else(|| "postgres://".to_owned()))
}

impl Testable for Postgres {
    type Server = Cluster;

    fn usual_url() -> Result<String, Error> {
        usual_url()
    }

    fn at(url: &str) -> Result<Self, Error> {
        Target::completed(Some(url), "the URL").map(Self::at).map_err(invalid)
    }
}

#[cfg(feature = "diesel")]
impl Testable for super::diesel::Diesel {
    type Server = Cluster;

    fn usual_url() -> Result<String, Error> {
        usual_url()
    }

    fn at(url: &str) -> Result<Self, Error> {
        Ok(Self::new(Target::completed(Some(url), "the URL").map_err(invalid)?, ()))
    }

    /// Diesel's harness then finds nothing to do.
    async fn migrate(db: &Pool<Self>, migrations: &Migrations) -> Result<(), Error> {
        migrations.run(db).await?;
        if migrations.layout != testing::Layout::Folders {
            return Ok(());
        }
        // A version has only digits and dots.
        let rows =
            Vec::from_iter(migrations.scripts.iter().map(|it| format!("('{}')", it.version)));
        let note = format!(
            "CREATE TABLE IF NOT EXISTS __diesel_schema_migrations (version varchar(50) PRIMARY KEY, \
                 run_on timestamp NOT NULL DEFAULT current_timestamp); \
             INSERT INTO __diesel_schema_migrations (version) VALUES {}",
            rows.join(", ")
        );
        testing::run_scripts(db, "migration", [("table of Diesel's", &*note)].into_iter()).await
    }
}

#[cfg(feature = "sqlx")]
impl Testable for super::sqlx::Sqlx {
    type Server = Cluster;

    fn usual_url() -> Result<String, Error> {
        usual_url()
    }

    fn at(url: &str) -> Result<Self, Error> {
        Self::from_url(url)
    }

    /// sqlx applies those that it could read itself, so that `migrate!` then finds nothing to do.
    async fn migrate(db: &Pool<Self>, migrations: &Migrations) -> Result<(), Error> {
        use sqlx_core::migrate::{MigrateError, Migration, MigrationType, Migrator};
        use sqlx_core::sql_str::{AssertSqlSafe, SqlSafeStr};

        let own = migrations.scripts.iter().map(|script| {
            let (version, rest) = script.name.strip_suffix(".sql")?.split_once('_')?;
            let description = rest.trim_end_matches(".up").replace('_', " ").into();
            let is_bare = script.sql.starts_with("-- no-transaction");
            let sql = AssertSqlSafe(script.sql.clone()).into_sql_str();
            Some(Migration::new(
                version.parse().ok()?,
                description,
                MigrationType::Simple,
                sql,
                is_bare,
            ))
        });
        let own = own.collect::<Option<_>>().map(Migrator::with_migrations);
        let Some(migrator) = migrations.migrator.or(own.as_ref()) else {
            return migrations.run(db).await;
        };
        migrator.run(db).await.map_err(|error| {
            let failed = migrations.scripts.iter().find(|script| {
                matches!(error, MigrateError::ExecuteMigration(_, it) if script.version.parse() == Ok(it))
            });
            let what = failed.map_or("a migration".to_owned(), |it| format!("the migration {}", it.name));
            Error::new(crate::ErrorKind::Statement, format!("{what} failed: {error}"))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::with_database;

    #[test]
    fn each_form_of_connection_string_gets_the_other_database() {
        for (text, expected) in [
            ("postgres://u:p@h/shop?sslrootcert=/a/b", "postgres://u:p@h/t?sslrootcert=/a/b"),
            ("postgresql://h", "postgresql://h/t"),
            ("postgres://?host=/run&dbname=shop", "postgres:///t?host=/run&dbname=shop&dbname=t"),
            ("dbname=shop password=a://b", "dbname=shop password=a://b dbname=t"),
        ] {
            assert_eq!(with_database(text, "t"), expected);
        }
    }
}
