//! diesel-async's migration harness on a handle.

use std::fs;

use diesel::Connection;
use diesel_async::AsyncMigrationHarness;
use diesel_async::async_connection_wrapper::AsyncConnectionWrapper;
use diesel_migrations::{FileBasedMigrations, MigrationHarness};
use scopepool::diesel::diesel_async::SimpleAsyncConnection;
use scopepool::diesel::{Diesel, Handle};
use scopepool::{Pool, elastic, scope};
use server_tests::postgres::{Database, database};
use tempfile::TempDir;

use crate::diesel_queries::one;
use crate::support::builder;

/// A migration's `up.sql` and `down.sql`.
type Scripts = (&'static str, &'static str);

const USERS: Scripts =
    ("create table users (id bigint); insert into users values (1)", "drop table users");
const POSTS: Scripts = ("create table posts (id bigint)", "drop table posts");
const BROKEN: Scripts = ("create table half (id bigint); select 1/0", "");
const INDEX: Scripts =
    ("create index concurrently by_id on users (id)", "drop index concurrently by_id");

fn files(migrations: &[Scripts]) -> (FileBasedMigrations, TempDir) {
    let root = TempDir::new().unwrap();
    for (number, (up, down)) in (1..).zip(migrations) {
        let dir = root.path().join(format!("{number}_step"));
        fs::create_dir(&dir).unwrap();
        fs::write(dir.join("up.sql"), up).unwrap();
        fs::write(dir.join("down.sql"), down).unwrap();
        if up.contains("concurrently") {
            fs::write(dir.join("metadata.toml"), "run_in_transaction = false").unwrap();
        }
    }
    (FileBasedMigrations::from_path(root.path()).unwrap(), root)
}

/// Runs those that are pending, and says how many they were.
fn migrate(pool: &Pool<Diesel>, migrations: &[Scripts]) -> Result<usize, String> {
    let ((source, _root), mut harness) =
        (files(migrations), AsyncMigrationHarness::new(pool.handle()));
    let applied = harness.run_pending_migrations(source);
    applied.map(|versions| versions.len()).map_err(|error| error.to_string())
}

fn relations(db: &Database) -> String {
    db.psql(
        "select string_agg(relname, ',' order by relname) from pg_class \
         where relnamespace = 'public'::regnamespace and relname !~ '^__diesel'",
    )
}

fn versions(db: &Database) -> String {
    db.psql("select string_agg(version, ',' order by version) from __diesel_schema_migrations")
}

#[tokio::test(flavor = "multi_thread")]
async fn pending_migrations_run_once_and_revert() {
    let db = database();
    let pool = one(&db);
    assert_eq!(migrate(&pool, &[USERS]), Ok(1));
    assert_eq!(migrate(&pool, &[USERS, INDEX, POSTS]), Ok(2));
    assert_eq!(migrate(&pool, &[USERS, INDEX, POSTS]), Ok(0));
    assert_eq!((&*relations(&db), &*versions(&db)), ("by_id,posts,users", "1,2,3"));

    let (source, _root) = files(&[USERS, INDEX, POSTS]);
    let mut harness = AsyncMigrationHarness::new(pool.handle());
    harness.revert_last_migration(source.clone()).unwrap();
    assert_eq!((&*relations(&db), &*versions(&db)), ("by_id,users", "1,2"));
    harness.revert_all_migrations(source).unwrap();
    assert_eq!((&*relations(&db), &*versions(&db)), ("", ""));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_failing_migration_rolls_back_whole() {
    let db = database();
    let pool = one(&db);
    let error = migrate(&pool, &[USERS, BROKEN, POSTS]).unwrap_err();
    assert!(error.contains("division by zero"), "{error}");
    assert_eq!((&*relations(&db), &*versions(&db)), ("users", "1"));

    // Its own SQL works, and the row that records it is refused.
    let unrecorded =
        "create table half (); alter table __diesel_schema_migrations add check (version < '2')";
    let error = migrate(&pool, &[USERS, (unrecorded, "")]).unwrap_err();
    assert!(error.contains("check constraint"), "{error}");
    assert_eq!(migrate(&pool, &[USERS, POSTS]), Ok(1));
    assert_eq!(relations(&db), "posts,users");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_migration_may_commit_only_if_it_runs_outside_a_transaction() {
    let db = database();
    let (pool, own) = (one(&db), "begin; create table own (); commit");
    let error = migrate(&pool, &[(own, "")]).unwrap_err();
    assert!(error.contains("would begin or end a transaction"), "{error}");
    assert_eq!(relations(&db), "");

    let (source, root) = files(&[(own, "")]);
    fs::write(root.path().join("1_step/metadata.toml"), "run_in_transaction = false").unwrap();
    AsyncMigrationHarness::new(pool.handle()).run_pending_migrations(source).unwrap();
    assert_eq!(relations(&db), "own");
}

#[tokio::test(flavor = "multi_thread")]
async fn they_run_under_spawn_and_on_the_one_connection_that_a_scope_holds() {
    let db = database();
    let pool = one(&db);
    let task = tokio::spawn(async move {
        assert_eq!(migrate(&pool, &[USERS]), Ok(1));
        assert_eq!(elastic(async { migrate(&pool, &[USERS, INDEX]) }).await, Ok(1));
        scope(async {
            pool.handle().batch_execute("create temp table draft as select 7 as id").await.unwrap();
            let copy = ("create table posts as select * from draft", "");
            assert_eq!(migrate(&pool, &[USERS, INDEX, copy]), Ok(1));
        })
        .await;
    });
    task.await.unwrap();
    assert_eq!((&*relations(&db), &*db.psql("select id from posts")), ("by_id,posts,users", "7"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_sandboxed_pool_sees_them_and_commits_none() {
    let db = database();
    let pool = builder(Diesel::from_url(&db.url()).unwrap(), 1).sandboxed().build().unwrap();
    migrate(&pool, &[USERS, BROKEN]).unwrap_err();
    let error = migrate(&pool, &[USERS, INDEX]).unwrap_err();
    assert!(error.contains("cannot run inside a transaction block"), "{error}");
    assert_eq!(migrate(&pool, &[USERS, POSTS]), Ok(1));
    pool.handle().batch_execute("select from users, posts").await.unwrap();
    pool.close().await;
    assert_eq!(relations(&db), "");
}

#[tokio::test(flavor = "multi_thread")]
async fn they_roll_back_with_a_transaction_around_them() {
    let db = database();
    let pool = one(&db);
    let undone = pool.transaction(|| async {
        assert_eq!(migrate(&pool, &[USERS, POSTS]), Ok(2));
        Err::<(), _>(diesel::result::Error::RollbackTransaction)
    });
    undone.await.unwrap_err();
    assert_eq!(relations(&db), "");
}

#[test]
fn they_run_through_the_blocking_wrapper_with_no_runtime() {
    let (db, (source, _root)) = (database(), files(&[USERS, INDEX, BROKEN]));
    let mut connection = AsyncConnectionWrapper::<Handle>::establish(&db.url()).unwrap();
    let error = connection.run_pending_migrations(source).unwrap_err().to_string();
    assert!(error.contains("division by zero"), "{error}");
    assert_eq!(relations(&db), "by_id,users");
}
