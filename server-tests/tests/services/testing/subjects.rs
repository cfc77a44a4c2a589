//! Tests that have the attribute. The others in this folder run them, each time in a process of their own.

use crate::sql::{integer, run};
use ::sqlx::migrate::Migrator;
use scopepool::diesel::Diesel;
use scopepool::driver::SqlDriver;
use scopepool::postgres::Postgres;
use scopepool::sqlx::Sqlx;
use scopepool::testing::TestDatabase;
use scopepool::{Error, Pool, isolated, scoped};
use std::env;

const USERS: &str = "SELECT count(*) FROM users";

/// A task keeps the pool, a connection and an open transaction for good.
async fn leave_a_task<D: SqlDriver>(db: &Pool<D>) {
    let (db, (written, has_written)) = (db.clone(), tokio::sync::oneshot::channel());
    tokio::spawn(async move {
        let body = async {
            run(&db, "DELETE FROM users").await?;
            written.send(()).unwrap();
            std::future::pending::<Result<(), Error>>().await
        };
        db.transaction_with().run_once(body).await
    });
    has_written.await.unwrap();
}

macro_rules! on_each_driver {
    ($($module:ident $driver:ident),*) => {$(
        mod $module {
            use super::*;
            type Db = Pool<scopepool::$module::$driver>;

            #[scopepool::test(migrations = "tests/services/testing/files", fixtures("ann", "./fixtures/bob.sql"))]
            #[ignore = "another test runs it"]
            async fn passes(db: Db) -> Result<(), Error> {
                assert_eq!(integer(&db, "SELECT count(*) FROM users WHERE id = 3 AND name = 'bob'").await?, 1);
                // This would fail in a database that another test has had.
                run(&db, "INSERT INTO users (id) VALUES (4)").await?;
                leave_a_task(&db).await;
                Ok(())
            }

            #[scopepool::test(migrations = "tests/services/testing/files")]
            #[ignore = "another test runs it"]
            async fn fails_on_request(db: Db) -> Result<(), String> {
                run(&db, "INSERT INTO stamps VALUES ('evidence')").await.unwrap();
                match env::var("ENDING").as_deref() {
                    Ok("panic") => panic!("as asked"),
                    Ok("error") => Err("as asked".to_owned()),
                    Ok("wait") => {
                        db.close().await;
                        println!("waiting");
                        std::io::stdin().read_line(&mut String::new()).map(drop).map_err(|it| it.to_string())
                    }
                    _ => Ok(()),
                }
            }

            #[scopepool::test(migrations = "tests/services/testing/files", fixtures(path = "fixtures", scripts("open")))]
            #[ignore = "another test runs it"]
            async fn has_an_open_fixture(_db: Db) {}
        }
    )*};
}
on_each_driver!(postgres Postgres, sqlx Sqlx, diesel Diesel, mysql MySql, sqlite Sqlite);

static MIGRATOR: Migrator = ::sqlx::migrate!("tests/services/testing/files");

#[scopepool::test(migrations = "tests/services/testing/files")]
#[ignore = "another test runs it"]
async fn more_sqlx_finds_its_migrations_applied(db: Pool<Sqlx>) {
    MIGRATOR.run(&db).await.unwrap();
    assert_eq!(integer(&db, USERS).await.unwrap(), 1);
}

#[scopepool::test(migrator = "MIGRATOR")]
#[ignore = "another test runs it"]
async fn more_a_migrator_is_applied(db: Pool<Sqlx>) {
    assert_eq!(integer(&db, "SELECT count(*) FROM _sqlx_migrations").await.unwrap(), 3);
}

#[scopepool::test(migrations = "tests/services/testing/folders")]
#[ignore = "another test runs it"]
async fn more_diesel_finds_its_migrations_applied(db: Pool<Diesel>) {
    use diesel_migrations::{FileBasedMigrations, MigrationHarness};
    let migrations = FileBasedMigrations::from_path("tests/services/testing/folders").unwrap();
    let mut harness = diesel_async::AsyncMigrationHarness::new(db.handle());
    assert!(harness.run_pending_migrations(migrations).unwrap().is_empty());
}

#[scopepool::test(migrations = "tests/services/testing/folders")]
#[ignore = "another test runs it"]
#[scoped]
async fn more_commits_are_real(db: Pool<Postgres>, database: TestDatabase<Postgres>) {
    let dangling = db.transaction(|| async {
        isolated(run(&db, "INSERT INTO customers VALUES (1)")).await?;
        run(&db, "INSERT INTO orders VALUES (2)").await
    });
    assert_eq!(dangling.await.unwrap_err().sqlstate(), Some("23503"));
    let other = database.builder().max_size(1).build().unwrap();
    assert_eq!(integer(&other, "SELECT count(*) FROM customers").await.unwrap(), 1);
    assert_eq!(
        server_tests::postgres::psql(database.url(), "SELECT current_database()"),
        database.name()
    );
    // Only `#[scoped]` allows this.
    db.batch_execute("SET statement_timeout = 0").await.unwrap();
}

#[scopepool::test(migrations = false)]
#[ignore = "another test runs it"]
#[should_panic(expected = "users")]
async fn more_an_expected_panic_is_a_pass(db: Pool<Postgres>) {
    integer(&db, USERS).await.unwrap();
}

mod more_ {
    use super::*;

    #[scopepool::test(migrations = false, flavor = "current_thread")]
    #[ignore = "another test runs it"]
    async fn database(db: Pool<Postgres>) {
        assert_eq!(integer(&db, "SELECT 7::bigint").await.unwrap(), 7);
        tokio::time::pause();
    }
}

#[scopepool::test]
async fn one_that_takes_no_database_only_gets_a_runtime() {
    assert_eq!(tokio::spawn(async { 7 }).await.unwrap(), 7);
}

#[scopepool::test(migrations = "absent")]
#[ignore = "another test runs it"]
#[should_panic]
async fn names_a_missing_folder(_db: Pool<Postgres>) {
    panic!("as asked");
}

#[scopepool::test]
#[ignore = "another test runs it"]
async fn lacks_the_usual_folder(db: Pool<Postgres>) -> Result<(), Error> {
    integer(&db, USERS).await.map(drop)
}

/// The parent has made this folder, whose path the attribute must have as a literal.
#[scopepool::test(migrations = "/proc/self/cwd/changing", url = env::var("OTHER_URL").unwrap())]
#[ignore = "another test runs it"]
async fn shows_its_stamp(db: Pool<Postgres>) {
    let row =
        db.query_one("SELECT stamp, current_setting('work_mem') FROM stamps", &[]).await.unwrap();
    println!("stamp: {} {}", row.get::<_, &str>(0), row.get::<_, &str>(1));
}
