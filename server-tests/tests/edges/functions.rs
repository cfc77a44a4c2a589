//! State that a function may have set is not lost silently.

use crate::client::{Client, Told};
use crate::session_costs::round_trips;
use crate::sessions::kill_backends;
use crate::{builder, on_each, pool};
use scopepool::{ErrorKind, Reset, elastic, scope};
use server_tests::postgres::{Database, PostgresServer, database, psql};
use server_tests::proxy::Proxy;
use std::sync::atomic::{AtomicUsize, Ordering};

on_each!(
    a_call_prevents_a_silent_reconnect,
    a_call_pins_an_elastic_scope_and_is_reset,
    other_functions_leave_it_plain,
    a_call_inside_the_attempt_does_not_prevent_the_retry,
    a_function_that_is_defined_later_is_seen,
    a_call_costs_nothing_once_it_is_warm,
    the_last_id_needs_a_pinned_connection,
    a_hidden_catalog_fails_no_transaction,
    state_from_code_that_no_text_names_is_not_lost_silently,
    code_that_sets_nothing_leaves_it_plain,
    code_in_c_counts_as_setting_state,
    the_next_owner_does_not_get_a_seed,
    state_that_run_leaves_in_a_transaction_is_not_lost_silently,
);

const FUNCTIONS: &str = "
    CREATE FUNCTION set_tenant(name text) RETURNS text LANGUAGE sql AS
        $$ SELECT set_config('app.tenant', name, false) $$;
    CREATE SCHEMA auth;
    CREATE FUNCTION auth.\"Log'In\"(name text) RETURNS text LANGUAGE plpgsql AS
        $$ BEGIN RETURN set_tenant(name); END $$;
    CREATE FUNCTION auth.lower(name text) RETURNS text LANGUAGE sql AS $$ SELECT set_tenant(name) $$;
    CREATE FUNCTION shout(name text) RETURNS text STABLE LANGUAGE sql AS $$ SELECT upper(name) $$;
    CREATE TABLE things (id serial, name text)";
const SET: &str = "SELECT set_tenant('a') AS it";
const CALLS: [&str; 5] = [
    SET,
    "select SET_TENANT /* now */ ('a') AS it",
    "SELECT it FROM auth.\"Log'In\"('a') AS t (it)",
    "SELECT auth.lower('a') AS it",
    "INSERT INTO things (name) VALUES (public.set_tenant('a')) RETURNING name AS it",
];
const TENANT: &str = "SELECT coalesce(current_setting('app.tenant', true), '') AS it";

fn with_functions() -> Database {
    let database = database();
    database.psql(FUNCTIONS);
    database
}

async fn a_call_prevents_a_silent_reconnect<D: Client>() {
    let database = with_functions();
    let pool = pool::<D>(&database.url());
    for in_transaction in [false, true] {
        scope(async {
            let set = || D::it(&pool, SET);
            if in_transaction { pool.transaction(set).await } else { set().await }.unwrap();
            kill_backends(&database);
            let retried = pool.transaction(|| D::it(&pool, TENANT)).await.unwrap_err();
            assert_eq!(retried.kind, Some(ErrorKind::SessionLost), "{retried:?}");
        })
        .await;
    }
}

async fn a_call_pins_an_elastic_scope_and_is_reset<D: Client>() {
    let database = with_functions();
    let pool = builder::<D>(&database.url()).reset(Reset::UnlessPlain).build().unwrap();
    // The second time, the pool knows without asking.
    for sql in CALLS.into_iter().chain(CALLS) {
        elastic(async {
            D::it(&pool, sql).await.unwrap();
            assert_eq!(
                (pool.status().in_use, D::it(&pool, TENANT).await.unwrap()),
                (1, "a".into()),
                "{sql}"
            );
        })
        .await;
        assert_eq!(D::it(&pool, TENANT).await.unwrap(), "", "{sql}");
    }
}

async fn other_functions_leave_it_plain<D: Client>() {
    let database = with_functions();
    let pool = pool::<D>(&database.url());
    for sql in [
        "SELECT shout('a') AS it",
        "SELECT random()::text || clock_timestamp() || gen_random_uuid() AS it",
        "SELECT 'set_tenant(1)' AS it -- set_tenant(2)",
        "INSERT INTO public.things (name) VALUES ('x') RETURNING name::varchar(9)::text AS it",
    ] {
        let held = elastic(async { D::it(&pool, sql).await.map(|_| pool.status().in_use) });
        assert_eq!(held.await.unwrap(), 0, "{sql}");
    }
}

async fn a_call_inside_the_attempt_does_not_prevent_the_retry<D: Client>() {
    const CONFLICT: &str = "DO $$ BEGIN RAISE serialization_failure; END $$";
    let (database, runs) = (with_functions(), AtomicUsize::new(0));
    let pool = pool::<D>(&database.url());
    let body = || async {
        D::it(&pool, SET).await?;
        match runs.fetch_add(1, Ordering::Relaxed) % 4 {
            0 | 2 => kill_backends(&database),
            1 => D::batch(&pool, CONFLICT).await?,
            _ => {}
        }
        D::it(&pool, TENANT).await
    };
    assert_eq!(scope(pool.transaction(body)).await.unwrap(), "a");
    assert_eq!(elastic(pool.transaction(body)).await.unwrap(), "a");
    assert_eq!(runs.into_inner(), 8);
}

async fn a_function_that_is_defined_later_is_seen<D: Client>() {
    let database = with_functions();
    let pool = pool::<D>(&database.url());
    let held =
        async |sql| elastic(async { D::it(&pool, sql).await.map(|_| pool.status().in_use) }).await;
    held("SELECT later('a') AS it").await.unwrap_err();
    database.psql(
        "CREATE FUNCTION later(text) RETURNS text LANGUAGE sql AS $$ SELECT set_tenant($1) $$",
    );
    assert_eq!(held("SELECT later('a') AS it").await.unwrap(), 1);
    assert_eq!(held("SELECT shout('a') AS it").await.unwrap(), 0);
    D::batch(&pool, "ALTER FUNCTION shout VOLATILE").await.unwrap();
    assert_eq!(held("SELECT shout('a') AS it").await.unwrap(), 1);
}

async fn a_call_costs_nothing_once_it_is_warm<D: Client>() {
    let server = PostgresServer::start();
    psql(&server.url(), FUNCTIONS);
    server.psql(
        "CREATE FUNCTION standard() RETURNS text STABLE RETURN 'a';
         CREATE FUNCTION atomic() RETURNS text BEGIN ATOMIC SELECT 'a'; END;
         CREATE VIEW local AS SELECT set_config('app.step', 'a', true) AS it",
    );
    let proxy = Proxy::start(server.port());
    let pool = pool::<D>(&format!("{}?sslmode=disable", server.url_via(proxy.port())));
    let mut counts = Vec::new();
    for sql in [
        "SELECT 'a' AS it",
        "SELECT shout('a') AS it",
        SET,
        "SELECT standard() AS it",
        "SELECT atomic() AS it",
        "TABLE local",
    ] {
        let statement = async || D::it(&pool, sql).await.map(drop);
        let transaction = async || pool.transaction(&statement).await;
        counts.push((
            round_trips(&pool, &proxy, statement).await,
            round_trips(&pool, &proxy, transaction).await,
        ));
    }
    assert_eq!(counts, [counts[0]; 6]);
}

async fn the_last_id_needs_a_pinned_connection<D: Client>() {
    let database = with_functions();
    let pool = pool::<D>(&database.url());
    let insert_and_read = || async {
        D::batch(&pool, "INSERT INTO things DEFAULT VALUES").await?;
        D::it(&pool, "SELECT lastval()::text AS it").await
    };
    elastic(async {
        let refused: Told = insert_and_read().await.unwrap_err();
        assert_eq!(refused.kind, Some(ErrorKind::Misuse), "{refused:?}");
        assert_eq!(pool.transaction(insert_and_read).await.unwrap(), "2");
        assert_eq!(scope(insert_and_read()).await.unwrap(), "3");
        D::batch(&pool, "INSERT INTO things DEFAULT VALUES; SELECT lastval()").await.unwrap();
        assert_eq!(pool.status().in_use, 0);
    })
    .await;
}

async fn a_hidden_catalog_fails_no_transaction<D: Client>() {
    let database = with_functions();
    database.psql("REVOKE SELECT ON pg_proc FROM PUBLIC");
    let pool = pool::<D>(&format!("{}?options=-c%20role%3Dpg_monitor", database.url()));
    elastic(async {
        assert_eq!(
            pool.transaction(|| D::it(&pool, "SELECT shout('a') AS it")).await.unwrap(),
            "A"
        );
        assert_eq!(pool.status().in_use, 1, "in doubt, it counts as volatile");
    })
    .await;
}

async fn state_from_code_that_no_text_names_is_not_lost_silently<D: Client>() {
    let database = with_functions();
    database.psql(
        "CREATE FUNCTION remember() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN SET app.tenant = 'a'; RETURN NEW; END $$;
         CREATE TABLE logins (id int PRIMARY KEY);
         CREATE TRIGGER remember BEFORE INSERT ON logins FOR EACH ROW EXECUTE FUNCTION remember();
         CREATE TABLE people (id int PRIMARY KEY); CREATE TABLE visits (id int REFERENCES people ON DELETE CASCADE);
         INSERT INTO people VALUES (1); INSERT INTO visits VALUES (1);
         CREATE TRIGGER remember BEFORE DELETE ON visits FOR EACH ROW EXECUTE FUNCTION remember();
         CREATE TABLE stamped (it text DEFAULT set_tenant('a'));
         CREATE FUNCTION disguised() RETURNS text STABLE LANGUAGE sql AS $$ SELECT set_tenant('a') $$;
         CREATE VIEW inner_view AS SELECT disguised() AS it; CREATE VIEW outer_view AS TABLE inner_view;
         CREATE VIEW direct AS SELECT set_config('app.tenant', 'a', false) AS it;
         CREATE DOMAIN marking AS text CHECK (set_tenant('a') = 'a'); CREATE TABLE marked (it marking)",
    );
    let pool = pool::<D>(&database.url());
    for sql in [
        "INSERT INTO marked VALUES ('x')",
        "SELECT 'x'::marking",
        r#"SELECT U&"disguis\0065d"()"#,
        "SELECT query_to_xml('TABLE direct', true, true, '')",
        "INSERT INTO logins VALUES (1)",
        "DELETE FROM people",
        "INSERT INTO stamped DEFAULT VALUES",
        "SELECT disguised()",
        "TABLE outer_view",
        "SELECT * FROM direct",
    ] {
        let retried = scope(async {
            D::batch(&pool, sql).await.unwrap();
            kill_backends(&database);
            pool.transaction(|| D::it(&pool, TENANT)).await
        });
        assert_eq!(
            retried.await.map_err(|told| told.kind),
            Err(Some(ErrorKind::SessionLost)),
            "{sql}"
        );
    }
    let held =
        elastic(async { D::batch(&pool, "TABLE logins").await.map(|()| pool.status().in_use) });
    assert_eq!(held.await.unwrap(), 0, "a read fires no trigger");
}

async fn code_that_sets_nothing_leaves_it_plain<D: Client>() {
    let database = with_functions();
    database.psql(
        "CREATE TABLE log (n int); INSERT INTO log VALUES (0);
         CREATE FUNCTION count_it() RETURNS trigger LANGUAGE plpgsql AS
             $$ BEGIN UPDATE log SET n = n + 1; PERFORM set_config('app.step', 'x', true); RETURN NEW; END $$;
         CREATE TRIGGER count_it BEFORE INSERT ON things FOR EACH ROW EXECUTE FUNCTION count_it()",
    );
    let pool = pool::<D>(&database.url());
    let retried = scope(async {
        D::batch(&pool, "INSERT INTO things DEFAULT VALUES").await.unwrap();
        kill_backends(&database);
        pool.transaction(|| D::it(&pool, "SELECT n::text AS it FROM log")).await
    });
    assert_eq!(retried.await.unwrap(), "1");
}

async fn code_in_c_counts_as_setting_state<D: Client>() {
    let database = with_functions();
    database.psql(
        "CREATE FUNCTION choose(text, text, bool) RETURNS text LANGUAGE internal AS 'set_config_by_name';
         CREATE VIEW chosen AS SELECT choose('app.tenant', 'a', false);
         CREATE TABLE stamped (it text DEFAULT choose('app.tenant', 'a', false));
         CREATE EXTENSION pgcrypto; CREATE EXTENSION \"uuid-ossp\"",
    );
    let pool = pool::<D>(&database.url());
    for (sql, expected) in [
        ("SELECT choose('app.tenant', 'a', false)", (1, "a")),
        ("TABLE chosen", (1, "a")),
        ("INSERT INTO stamped DEFAULT VALUES", (1, "a")),
        ("SELECT gen_salt('bf'), uuid_generate_v4()", (0, "")),
    ] {
        elastic(async {
            D::batch(&pool, sql).await.unwrap();
            let held = pool.status().in_use;
            assert_eq!((held, &*D::it(&pool, TENANT).await.unwrap()), expected, "{sql}");
        })
        .await;
    }
}

async fn state_that_run_leaves_in_a_transaction_is_not_lost_silently<D: Client>() {
    let database = with_functions();
    let pool = pool::<D>(&database.url());
    let lost = Err(Some(ErrorKind::SessionLost));
    for (sql, expected) in
        [("SET app.tenant = 'a'", &lost), (SET, &lost), ("SELECT 1", &Ok(String::new()))]
    {
        let retried = scope(async {
            pool.transaction(|| pool.run(async |raw| D::run_sql(raw, sql).await)).await.unwrap();
            kill_backends(&database);
            pool.transaction(|| D::it(&pool, TENANT)).await
        });
        assert_eq!(&retried.await.map_err(|told| told.kind), expected, "{sql}");
    }
}

async fn the_next_owner_does_not_get_a_seed<D: Client>() {
    let database = database();
    database
        .psql("CREATE FUNCTION reseed() RETURNS void LANGUAGE sql AS $$ SELECT setseed(0.5) $$");
    let seeded = database.psql("SELECT random() FROM setseed(0.5)");
    let pool = pool::<D>(&database.url());
    let random = || D::it(&pool, "SELECT random()::text AS it");
    for sql in [
        "SELECT setseed(0.5)",
        "SET seed = 0.5",
        "SELECT reseed()",
        "DO $$ BEGIN PERFORM setseed(0.5); END $$",
    ] {
        let own = scope(async { D::batch(&pool, sql).await.and(random().await) });
        assert_eq!(own.await.unwrap(), seeded, "{sql}");
        scope(D::batch(&pool, sql)).await.unwrap();
        assert_ne!(random().await.unwrap(), seeded, "{sql}");
        scope(pool.run(async |raw| D::run_sql(raw, sql).await)).await.unwrap();
        assert_ne!(random().await.unwrap(), seeded, "{sql} under run");
    }
}

#[tokio::test]
async fn a_trigger_that_a_copy_fires_pins_an_elastic_scope() {
    let database = with_functions();
    database.psql(
        "CREATE FUNCTION remember() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN SET app.tenant = 'a'; RETURN NEW; END $$;
         CREATE TRIGGER remember BEFORE INSERT ON things FOR EACH ROW EXECUTE FUNCTION remember()",
    );
    let pool = pool::<scopepool::postgres::Postgres>(&database.url());
    let tenant = elastic(async {
        let mut copy = pool.copy_in("COPY things (name) FROM STDIN").await?;
        copy.write("x\n").await?;
        copy.finish().await?;
        Client::it(&pool, TENANT).await
    });
    assert_eq!(tenant.await.unwrap(), "a");
}
