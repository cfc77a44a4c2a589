//! A declared session changes no statement's meaning, and no statement changes it silently.

use crate::client::{Client, Told};
use crate::sessions::{NOTES, SCHEMA, WHO, tenant, with_notes};
use crate::{PATIENCE, builder, on_each, pool, until};
use scopepool::{ErrorKind, Isolation, Pool, Session, scope};
use server_tests::pgbouncer::PgBouncer;
use server_tests::postgres::{PostgresServer, database};

on_each!(
    a_statement_that_names_a_declared_setting_is_refused,
    a_change_that_no_text_shows_fails_the_next_statement,
    other_settings_may_be_changed,
    it_takes_no_snapshot,
    a_search_path_that_is_set_before_the_snapshot_is_a_list,
    a_setting_that_fails_in_a_raw_transaction_is_named,
    the_pools_own_statements_wait_for_no_writer,
);

const FUNCTIONS: &str = "
    CREATE FUNCTION visit(name text) RETURNS text STABLE LANGUAGE sql AS $$ SELECT set_config('app.tenant', name, true) $$;
    CREATE VIEW visiting AS SELECT visit('b')";

async fn a_statement_that_names_a_declared_setting_is_refused<D: Client>() {
    let database = with_notes();
    let pool = pool::<D>(&database.url());
    for sql in [
        "SET LOCAL app.tenant = 'b'",
        "set \"APP\".tenant to b",
        "SELECT set_config('app.tenant', 'b', true)",
        "RESET ROLE",
        "RESET ALL",
        "SET LOCAL SESSION AUTHORIZATION postgres",
        "DO $$ BEGIN SET LOCAL ROLE postgres; END $$",
    ] {
        let run = || pool.run(async |raw| D::run_sql(raw, sql).await);
        let ways = async {
            [
                pool.transaction(|| D::batch(&pool, sql)).await,
                pool.transaction(run).await.map_err(Told::from),
                D::batch(&pool, sql).await,
            ]
        };
        for told in scope(pool.with_session(tenant("a"), ways)).await.map(|it| it.expect_err(sql)) {
            assert_eq!(told.kind, Some(ErrorKind::Misuse), "{sql}: {told:?}");
            assert!(
                told.words.contains("with_session") && !told.words.contains("syntax"),
                "{told:?}"
            );
        }
    }
}

async fn a_change_that_no_text_shows_fails_the_next_statement<D: Client>() {
    let database = with_notes();
    database.psql(&format!("{FUNCTIONS}; GRANT ALL ON visiting TO pg_monitor"));
    let pool = pool::<D>(&database.url());
    let changes =
        ["SELECT visit('b')", "TABLE visiting", "SELECT set_config('app.' || 'tenant', 'b', true)"];
    let request = async {
        for sql in changes {
            let body = || async { D::batch(&pool, sql).await.and(D::it(&pool, NOTES).await) };
            let told = pool.transaction(body).await.expect_err(sql);
            assert!(
                told.kind == Some(ErrorKind::Misuse) && told.words.contains("app.tenant"),
                "{told:?}"
            );
        }
        D::batch(&pool, "SELECT set_config('app.' || 'tenant', 'b', false)").await.unwrap();
        assert_eq!(D::it(&pool, NOTES).await.unwrap_err().kind, Some(ErrorKind::Misuse));
        assert_eq!(D::it(&pool, NOTES).await.unwrap(), "a1");
        let same =
            || async { D::batch(&pool, "SELECT visit('a')").await.and(D::it(&pool, NOTES).await) };
        assert_eq!(pool.transaction(same).await.unwrap(), "a1");
    };
    scope(pool.with_session(tenant("a").set("statement_timeout", "60000"), request)).await;
}

async fn other_settings_may_be_changed<D: Client>() {
    let database = with_notes();
    let pool = pool::<D>(&database.url());
    let request = async {
        D::batch(&pool, "SET app.other = 'x'").await?;
        // Only a superuser may set it, so the role must step aside.
        let privileged = Session::new().set("log_statement", "ddl");
        let shown =
            "SELECT concat(current_setting('app.other'), current_setting('log_statement')) AS it";
        assert_eq!(pool.with_session(privileged, D::it(&pool, shown)).await?, "xddl");
        D::it(&pool, WHO).await
    };
    assert_eq!(scope(pool.with_session(tenant("a"), request)).await.unwrap(), "pg_monitor/a");
}

async fn it_takes_no_snapshot<D: Client>() {
    const COUNT: &str = "SELECT count(*)::text AS it FROM notes";
    let server = PostgresServer::start();
    server.psql(SCHEMA);
    let (bouncer, writer) = (PgBouncer::start(&server, 2), pool::<D>(&server.url()));
    let waits = "EXISTS (SELECT FROM pg_locks WHERE NOT granted)";
    for (url, is_nested) in [(server.url(), false), (server.url(), true), (bouncer.url(), false)] {
        server.psql("DELETE FROM notes");
        let pool = pool::<D>(&url);
        let count = async {
            D::batch(&pool, "SET LOCAL lock_timeout = '60s'").await?;
            D::batch(&pool, "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ").await?;
            D::batch(&pool, "LOCK TABLE notes IN ACCESS SHARE MODE").await?;
            D::batch(&pool, "LOCK TABLE notes").await?;
            D::it(&pool, COUNT).await
        };
        let outer = if is_nested { Session::new() } else { tenant("a") };
        let transaction = pool.transaction_with().isolation(Isolation::RepeatableRead);
        let reader =
            pool.with_session(outer, transaction.run_once(pool.with_session(tenant("a"), count)));
        let conn = writer.conn().await.unwrap();
        let write = async |sql| conn.run(async |raw| D::run_sql(raw, sql).await).await.unwrap();
        write("BEGIN; INSERT INTO notes VALUES ('a', 'a1')").await;
        let commit = async {
            until(&server.url(), waits).await;
            write("COMMIT").await;
        };
        let (count, ()) = futures::join!(async { reader.await.unwrap() }, commit);
        assert_eq!(count, "1", "{url}, {is_nested}");
    }
}

async fn a_search_path_that_is_set_before_the_snapshot_is_a_list<D: Client>() {
    const STATE: &str =
        "SELECT current_schemas(false)::text || coalesce(current_setting('app.x', true), '') AS it";
    let database = database();
    database.psql(r#"CREATE SCHEMA a; CREATE SCHEMA "B, ""c"; CREATE TABLE "B, ""c".t ()"#);
    let pool = builder::<D>(&database.url()).require_session(false).build().unwrap();
    let session = Session::new().set("search_path", r#" A ,"B, ""c""#).set("app.x", "it's; \\");
    let body = async |earlier: &str| {
        D::batch(&pool, earlier).await?;
        let inside = async { D::batch(&pool, "LOCK t").await.and(D::it(&pool, STATE).await) };
        assert_eq!(pool.with_session(session.clone(), inside).await?, r#"{a,"B, \"c"}it's; \"#);
        D::batch(&pool, "SHOW role").await?;
        D::it(&pool, STATE).await
    };
    assert_eq!(pool.transaction(|| body("SHOW role")).await.unwrap(), "{public}");
    assert_eq!(pool.transaction(|| body("SET LOCAL app.x = 'own'")).await.unwrap(), "{public}own");
}

async fn a_setting_that_fails_in_a_raw_transaction_is_named<D: Client>() {
    let database = database();
    let pool = builder::<D>(&database.url()).require_session(false).build().unwrap();
    for sql in ["SELECT abs(1)::text AS it", "SELECT sign(1)::text AS it", "SELECT 'a' AS it"] {
        let told = scope(async {
            D::batch(&pool, "BEGIN").await.unwrap();
            pool.with_session(Session::new().role("nobody"), D::it(&pool, sql)).await.unwrap_err()
        });
        let told = told.await;
        assert!(told.words.contains("\"nobody\""), "{told:?}");
    }
}

async fn the_pools_own_statements_wait_for_no_writer<D: Client>() {
    const WAITING: [(&str, &str); 3] = [
        ("default_transaction_isolation", "serializable"),
        ("default_transaction_read_only", "on"),
        ("default_transaction_deferrable", "on"),
    ];
    let database = database();
    database.psql("CREATE TABLE items (id int)");
    let open = || builder::<D>(&database.url()).require_session(false).build().unwrap();
    let (pool, writer): (Pool<D>, _) = (open(), open());
    let declared = WAITING.iter().fold(Session::new(), |it, (name, value)| it.set(*name, *value));
    let by_hand = WAITING.map(|(name, value)| format!("SET {name} = {value}")).join("; ");
    let backend = || D::it(&pool, "SELECT pg_backend_pid()::text AS it");
    let before = backend().await.unwrap();
    let writer = writer.conn().await.unwrap();
    let begin = "BEGIN ISOLATION LEVEL SERIALIZABLE; INSERT INTO items VALUES (1)";
    writer.run(async |raw| D::run_sql(raw, begin).await).await.unwrap();
    let owners = async {
        let declare = || pool.with_session(declared.clone(), D::batch(&pool, "SHOW role"));
        declare().await.unwrap();
        assert_eq!(backend().await.unwrap(), before);
        scope(async { declare().await.and(backend().await) }).await.unwrap();
        scope(D::batch(&pool, &by_hand)).await.unwrap();
        assert_eq!(backend().await.unwrap(), before);
    };
    tokio::time::timeout(PATIENCE / 4, owners).await.expect("a statement of the pool's waits");
}
