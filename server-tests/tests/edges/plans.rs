//! What the server or the client has prepared never outlives the settings or the schema that it was for.

use crate::client::{Client, Told};
use crate::{builder, on_each, pool};
use scopepool::postgres::Postgres;
use scopepool::postgres::tokio_postgres::types::{FromSql, Kind, Type};
use scopepool::{BoxError, Pool, Session, isolated, scope};
use server_tests::postgres::{Database, database};
use std::time::Duration;

on_each!(
    an_immutable_wrapper_of_a_setting_gives_each_tenant_its_own_rows,
    another_clients_first_immutable_function_is_noticed_at_once,
    an_immutable_function_that_reads_a_table_sees_it_change,
    a_role_needs_its_own_right_to_a_schema,
    a_time_zone_that_code_has_set_stays_with_its_owner,
    ddl_through_the_pool_reaches_every_connection,
    another_clients_ddl_is_seen_within_half_a_minute,
    a_temporary_table_hides_another_however_it_was_made,
    a_statement_is_shared_with_run_only_while_it_means_the_same,
    a_relative_time_is_never_kept,
);

const REGION: &str = "CREATE FUNCTION region() RETURNS text IMMUTABLE LANGUAGE sql AS $$ SELECT current_setting('app.region') $$";
const REGIONS: &str = "
    CREATE TABLE shops (it text); INSERT INTO shops VALUES ('north'), ('south');
    ALTER TABLE shops ENABLE ROW LEVEL SECURITY; CREATE POLICY own ON shops USING (it = region());
    GRANT SELECT ON shops TO pg_monitor;
    CREATE FUNCTION first_shop() RETURNS text STABLE LANGUAGE plpgsql AS $$ BEGIN RETURN (SELECT it FROM shops); END $$";

async fn an_immutable_wrapper_of_a_setting_gives_each_tenant_its_own_rows<D: Client>() {
    let database = database();
    let pool = builder::<D>(&database.url()).require_session(false).build().unwrap();
    // The pool has read the catalog before any of this is in it.
    D::batch(&pool, "SELECT 1").await.unwrap();
    database.psql(&format!("{REGION}; {REGIONS}"));
    let of = |region| Session::new().set("app.region", region).role("pg_monitor");
    for sql in ["SELECT it FROM shops", "SELECT first_shop() AS it"] {
        let read = || D::it(&pool, sql);
        let declared = async || {
            for region in ["north", "south", "north"] {
                assert_eq!(pool.with_session(of(region), read()).await?, region, "{sql}");
            }
            Ok::<_, Told>(())
        };
        declared().await.unwrap();
        pool.transaction(declared).await.unwrap();
        for region in ["north", "south"] {
            let by_hand = || async {
                let set = format!("SET LOCAL ROLE pg_monitor; SET LOCAL app.region = '{region}'");
                D::batch(&pool, &set).await.and(read().await)
            };
            assert_eq!(pool.transaction(by_hand).await.unwrap(), region, "{sql}");
        }
    }
}

async fn another_clients_first_immutable_function_is_noticed_at_once<D: Client>() {
    for in_transaction in [false, true] {
        let database = database();
        database.psql(
            "CREATE TABLE shops (it text); INSERT INTO shops VALUES ('north'), ('south');
             ALTER TABLE shops ENABLE ROW LEVEL SECURITY; GRANT SELECT ON shops TO pg_monitor;
             CREATE POLICY own ON shops USING (it = current_setting('app.region'))",
        );
        let pool = pool::<D>(&database.url());
        let read = async |region: &str| {
            let session = Session::new().set("app.region", region).role("pg_monitor");
            let (lone, once) = (D::it(&pool, "SELECT it FROM shops"), pool.transaction_with());
            let work =
                async { if in_transaction { once.run_once(lone).await } else { lone.await } };
            assert_eq!(pool.with_session(session, work).await.unwrap(), region);
        };
        scope(async {
            read("north").await;
            database.psql(&format!("{REGION}; ALTER POLICY own ON shops USING (it = region())"));
            read("north").await;
        })
        .await;
        for region in ["south", "north", "south"] {
            read(region).await;
        }
    }
}

async fn an_immutable_function_that_reads_a_table_sees_it_change<D: Client>() {
    let database = database();
    database.psql(
        "CREATE TABLE rates AS SELECT 1 AS rate;
         CREATE FUNCTION rate() RETURNS int IMMUTABLE LANGUAGE sql AS $$ SELECT rate FROM rates $$;
         CREATE VIEW priced AS SELECT rate()::text AS it",
    );
    let pool = pool::<D>(&database.url());
    for expected in ["1", "2"] {
        assert_eq!(D::it(&pool, "TABLE priced").await.unwrap(), expected);
        D::batch(&pool, "UPDATE rates SET rate = 2").await.unwrap();
    }
}

/// A function that runs any command, so that no reading of a text or a source shows what it does.
fn with_evaluate(more: &str) -> Database {
    let database = database();
    database.psql(&format!(
        "CREATE FUNCTION evaluate(code text) RETURNS void LANGUAGE plpgsql AS $$ BEGIN EXECUTE code; END $$; {more}"
    ));
    database
}

/// Runs `command` in the way that has this number.
async fn command<D: Client>(pool: &Pool<D>, way: usize, command: &str) {
    match way {
        0 => D::batch(pool, command).await.unwrap(),
        1 => pool.run(async |raw| D::run_sql(raw, command).await).await.unwrap(),
        _ => D::batch(pool, &format!("SELECT evaluate($${command}$$)")).await.unwrap(),
    }
}

async fn a_role_needs_its_own_right_to_a_schema<D: Client>() {
    const PAY: &str = "SELECT it FROM hr.pay";
    let database = with_evaluate(
        "CREATE SCHEMA hr; CREATE TABLE hr.pay AS SELECT 'much' AS it; GRANT SELECT ON hr.pay TO pg_monitor",
    );
    let pool = pool::<D>(&database.url());
    for way in 0..3 {
        for set in ["SET ROLE pg_monitor", "SET SESSION AUTHORIZATION pg_monitor"] {
            assert_eq!(D::it(&pool, PAY).await.unwrap(), "much");
            let read = scope(async {
                command(&pool, way, set).await;
                D::it(&pool, PAY).await
            });
            assert_eq!(
                read.await.map_err(|told| told.sqlstate),
                Err(Some("42501".into())),
                "{set}, {way}"
            );
        }
    }
}

async fn a_time_zone_that_code_has_set_stays_with_its_owner<D: Client>() {
    const HOUR: &str =
        "SELECT extract(hour FROM '2030-01-01 12:00'::timestamptz AT TIME ZONE 'UTC')::text AS it";
    let database = with_evaluate("");
    database.psql(&format!("ALTER DATABASE {} SET timezone = 'UTC'", database.name()));
    for way in 0..3 {
        let pool = pool::<D>(&database.url());
        for _ in 0..2 {
            let in_tokyo = scope(async {
                command(&pool, way, "SET timezone = 'Asia/Tokyo'").await;
                D::it(&pool, HOUR).await
            });
            assert_eq!(in_tokyo.await.unwrap(), "3", "{way}");
            assert_eq!(D::it(&pool, HOUR).await.unwrap(), "12", "{way}");
        }
    }
}

const DOMAIN: &str = "CREATE DOMAIN amount AS int DEFAULT 1; CREATE TABLE orders (amount amount)";
const ORDER: &str = "INSERT INTO orders DEFAULT VALUES RETURNING amount::text AS it";

async fn ddl_through_the_pool_reaches_every_connection<D: Client>() {
    let database = with_evaluate(DOMAIN);
    let pool = builder::<D>(&database.url()).max_size(2).build().unwrap();
    let alter = |default| format!("ALTER DOMAIN amount SET DEFAULT {default}");
    scope(async {
        assert_eq!(D::it(&pool, ORDER).await.unwrap(), "1");
        for way in 0..3 {
            isolated(command(&pool, way, &alter(way + 42))).await;
            assert_eq!(D::it(&pool, ORDER).await.unwrap(), (way + 42).to_string());
        }
        // What is prepared while the DDL has yet to commit is stale once it has.
        let outside = scopepool::lend();
        let migration = || async {
            D::batch(&pool, &format!("DO $$ BEGIN {}; END $$", alter(7))).await?;
            let (outside, pool) = (outside.clone(), pool.clone());
            let local = tokio::task::LocalSet::new();
            let order = local.spawn_local(async move { outside.run(D::it(&pool, ORDER)).await });
            local.run_until(order).await.unwrap()
        };
        assert_eq!(isolated(pool.transaction(migration)).await.unwrap(), "44");
        assert_eq!(D::it(&pool, ORDER).await.unwrap(), "7");
    })
    .await;
}

async fn another_clients_ddl_is_seen_within_half_a_minute<D: Client>() {
    let database = with_evaluate(DOMAIN);
    let pool = pool::<D>(&database.url());
    scope(async {
        assert_eq!(D::it(&pool, ORDER).await.unwrap(), "1");
        database.psql("ALTER DOMAIN amount SET DEFAULT 42");
        tokio::time::pause();
        tokio::time::advance(Duration::from_secs(30)).await;
        tokio::time::resume();
        assert_eq!(D::it(&pool, ORDER).await.unwrap(), "42");
    })
    .await;
}

async fn a_relative_time_is_never_kept<D: Client>() {
    let database = database();
    let pool = pool::<D>(&database.url());
    for sql in [
        "SELECT '[now,)'::tstzrange::text AS it",
        "SELECT '{ NOW }'::timestamptz[]::text AS it",
        "SELECT E'\\x6eow'::timestamptz::text AS it",
        "SELECT ('n'\n'ow')::timestamptz::text AS it",
    ] {
        assert_ne!(D::it(&pool, sql).await.unwrap(), D::it(&pool, sql).await.unwrap(), "{sql}");
    }
}

/// The names of a composite's fields, by which a derived `FromSql` assigns their values.
struct Fields(Vec<String>);

impl FromSql<'_> for Fields {
    fn from_sql(ty: &Type, _: &[u8]) -> Result<Self, BoxError> {
        let Kind::Composite(fields) = ty.kind() else { return Err("no composite".into()) };
        Ok(Self(fields.iter().map(|field| field.name().to_owned()).collect()))
    }

    fn accepts(_: &Type) -> bool {
        true
    }
}

#[tokio::test]
async fn a_composite_has_its_new_fields_on_every_connection() {
    const PRICE: &str = "SELECT (1, 2)::price";
    let database = with_evaluate("CREATE TYPE price AS (net int, tax int)");
    let pool = builder::<Postgres>(&database.url()).max_size(2).build().unwrap();
    let cached = async || pool.query_one(PRICE, &[]).await.unwrap().get::<_, Fields>(0).0;
    let raw = async || {
        let row = pool.run(async |raw| Ok(raw.query_one(PRICE, &[]).await?)).await;
        row.unwrap().get::<_, Fields>(0).0
    };
    let renew = async |field| {
        let sql = format!("ALTER TYPE price DROP ATTRIBUTE {field}, ADD ATTRIBUTE {field} int");
        isolated(pool.batch_execute(&sql)).await.unwrap();
    };
    scope(async {
        assert_eq!(cached().await, ["net", "tax"]);
        renew("net").await;
        assert_eq!(cached().await, ["tax", "net"]);
        renew("tax").await;
        assert_eq!(raw().await, ["net", "tax"]);
    })
    .await;
}

async fn a_temporary_table_hides_another_however_it_was_made<D: Client>() {
    let database = database();
    database.psql(
        "CREATE TABLE things AS SELECT 'kept' AS it;
         CREATE FUNCTION hide() RETURNS void LANGUAGE plpgsql
             AS $$ BEGIN CREATE TEMP TABLE things ON COMMIT DROP AS SELECT 'hidden' AS it; END $$;
         CREATE FUNCTION hide_by_view() RETURNS void LANGUAGE plpgsql
             AS $$ BEGIN EXECUTE 'CREATE TEMP VIEW things AS SELECT ''hidden''::text AS it'; END $$",
    );
    let pool = pool::<D>(&database.url());
    let read = || D::it(&pool, "SELECT it FROM things");
    // The server plans again by itself only for a session's first.
    for sql in [
        "SELECT hide()",
        "SELECT hide()",
        "SELECT hide_by_view()",
        "SELECT 'hidden'::text AS it INTO TEMP things",
        "DO $$ BEGIN CREATE TABLE pg_temp.things AS SELECT 'hidden'::text AS it; END $$",
    ] {
        let hides = || async {
            let before = read().await?;
            pool.run(async |raw| D::run_sql(raw, sql).await).await?;
            Ok::<_, Told>([before, read().await?])
        };
        assert_eq!(pool.transaction(hides).await.unwrap(), ["kept", "hidden"], "{sql}");
    }
}

async fn a_statement_is_shared_with_run_only_while_it_means_the_same<D: Client>() {
    const READ: &str = "SELECT * FROM items WHERE $1::mood IS NOT NULL";
    let database = database();
    database.psql(
        "CREATE TYPE mood AS ENUM ('fine'); CREATE TABLE items AS SELECT 1 AS size;
         CREATE SCHEMA south; CREATE TABLE south.items AS SELECT 'wide' AS name, 2 AS size",
    );
    let pool = builder::<D>(&database.url()).require_session(false).build().unwrap();
    let south = || Session::new().set("search_path", "south, public");
    let under_run = || pool.transaction_with().run_once(D::raw_with_mood(&pool, READ));
    D::with_mood(&pool, READ).await.unwrap();
    pool.with_session(south(), under_run()).await.unwrap();
    pool.transaction_with().run_once(D::with_mood(&pool, READ)).await.unwrap();
    under_run().await.unwrap();
    pool.with_session(south(), under_run()).await.unwrap();
}
