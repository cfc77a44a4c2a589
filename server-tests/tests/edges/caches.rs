//! Nothing that a connection has cached outlives its truth.

use crate::client::Client;
use crate::{on_each, pool};
use scopepool::scope;
use server_tests::postgres::database;

on_each!(
    a_result_takes_the_shape_of_its_own_cursor_statement_or_procedure,
    a_literal_means_what_it_does_now,
    a_statement_works_after_any_migration,
    a_real_mistake_is_not_taken_for_a_stale_statement,
    a_stale_type_under_run_does_not_last,
    a_type_belongs_to_the_owners_search_path,
);

const INSERT: &str = "INSERT INTO people (mood) VALUES ($1)";
const CREATE: &str =
    "CREATE TYPE mood AS ENUM ('fine'); CREATE TABLE people (it text DEFAULT 'a', mood mood)";
const RECREATE: &str = "DROP TABLE people; DROP TYPE mood; CREATE TYPE mood AS ENUM ('fine'); \
                        CREATE TABLE people (it text DEFAULT 'a', mood mood)";

async fn a_result_takes_the_shape_of_its_own_cursor_statement_or_procedure<D: Client>() {
    let database = database();
    let shapes = [
        ("'1' id, '500' it", "OUT id text, OUT it text", "500"),
        ("'900' it, '2' id", "OUT it text, OUT id text", "900"),
    ];
    for sql in ["FETCH 10 FROM c", "EXECUTE q", "CALL p(NULL, NULL)"] {
        let pool = pool::<D>(&database.url());
        for (columns, outputs, expected) in shapes {
            database.psql(&format!(
                "DROP PROCEDURE IF EXISTS p; CREATE PROCEDURE p({outputs}) LANGUAGE sql AS $$ SELECT {columns} $$"
            ));
            let found = pool.transaction_with().run_once(async {
                let define =
                    format!("DECLARE c CURSOR FOR SELECT {columns}; PREPARE q AS SELECT {columns}");
                D::batch(&pool, &define).await.and(D::it(&pool, sql).await)
            });
            assert_eq!(found.await.as_deref(), Ok(expected), "{sql}");
        }
    }
}

async fn a_literal_means_what_it_does_now<D: Client>() {
    let database = database();
    database.psql(&format!("ALTER DATABASE {} SET timezone = 'UTC'", database.name()));
    let pool = pool::<D>(&database.url());
    let midnight =
        || D::it(&pool, "SELECT extract(epoch FROM '1970-01-02'::timestamptz)::bigint::text AS it");
    scope(async {
        assert_eq!(midnight().await.unwrap(), "86400");
        let in_tokyo = pool.transaction(|| async {
            D::batch(&pool, "SET LOCAL TIME ZONE 'Asia/Tokyo'").await?;
            midnight().await
        });
        assert_eq!(in_tokyo.await.unwrap(), "54000");
        assert_eq!(midnight().await.unwrap(), "86400");
        D::batch(&pool, "SET timezone = 'Asia/Tokyo'").await.unwrap();
        assert_eq!(midnight().await.unwrap(), "54000");
    })
    .await;
    assert_eq!(midnight().await.unwrap(), "86400");

    let now = || D::it(&pool, "SELECT 'now'::timestamptz::text AS it");
    assert_ne!(now().await.unwrap(), now().await.unwrap());
}

async fn a_statement_works_after_any_migration<D: Client>() {
    let database = database();
    database.psql(CREATE);
    let pool = pool::<D>(&database.url());
    let both = || async {
        D::with_mood(&pool, INSERT).await.and(D::it(&pool, "SELECT * FROM people LIMIT 1").await)
    };
    let swap = "ALTER TYPE mood RENAME TO old; CREATE TYPE mood AS ENUM ('sad', 'fine'); \
                ALTER TABLE people ALTER mood TYPE mood USING mood::text::mood";
    let migrations = [
        RECREATE,
        swap,
        "DROP TYPE old; ALTER TABLE people ADD n int",
        "ALTER TABLE people ALTER n TYPE bigint",
    ];
    for in_transaction in [false, true] {
        scope(async {
            both().await.unwrap();
            for migration in migrations {
                database.psql(migration);
                let found =
                    if in_transaction { pool.transaction(both).await } else { both().await };
                assert_eq!(found.as_deref(), Ok("a"), "after {migration}");
            }
        })
        .await;
    }

    database.psql("DROP TABLE people; DROP TYPE mood; CREATE TYPE mood AS ENUM ('sad'); CREATE TABLE people (mood mood)");
    D::with_mood(&pool, INSERT).await.unwrap_err();
    database.psql("ALTER TYPE mood ADD VALUE 'fine'");
    D::with_mood(&pool, INSERT).await.unwrap();
}

async fn a_real_mistake_is_not_taken_for_a_stale_statement<D: Client>() {
    let database = database();
    database.psql(CREATE);
    let pool = pool::<D>(&database.url());
    for (sql, code) in [("SELECT absent() AS it", "42883"), ("EXECUTE absent", "26000")] {
        let error = pool.transaction(|| D::it(&pool, sql)).await.unwrap_err();
        assert_eq!((error.sqlstate.as_deref(), pool.status().retries), (Some(code), 0));
    }
    let error =
        pool.transaction(|| D::with_mood(&pool, "SELECT absent($1::mood)")).await.unwrap_err();
    assert!(error.sqlstate.as_deref() == Some("42883") && pool.status().retries <= 1, "{error:?}");
}

async fn a_stale_type_under_run_does_not_last<D: Client>() {
    let database = database();
    database.psql(CREATE);
    let pool = pool::<D>(&database.url());
    D::raw_with_mood(&pool, INSERT).await.unwrap();
    database.psql(RECREATE);
    drop(D::raw_with_mood(&pool, INSERT).await);
    D::raw_with_mood(&pool, INSERT).await.unwrap();
}

async fn a_type_belongs_to_the_owners_search_path<D: Client>() {
    let database = database();
    database.psql(&format!("CREATE SCHEMA a; SET search_path = a; {CREATE}; CREATE SCHEMA b; SET search_path = b; {CREATE}"));
    let pool = pool::<D>(&database.url());
    for schema in ["a", "b", "a"] {
        let insert = async {
            D::batch(&pool, &format!("SET LOCAL search_path = {schema}")).await?;
            D::with_mood(&pool, INSERT).await
        };
        pool.transaction_with().run_once(insert).await.unwrap();
    }
    assert_eq!(database.psql("SELECT count(*) FROM a.people"), "2");
}
