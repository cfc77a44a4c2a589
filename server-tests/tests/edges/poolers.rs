//! Behind PgBouncer in transaction mode, with several backends, whether or not the URL says so.

use crate::client::{Client, Told};
use crate::session_costs::round_trips;
use crate::sessions::{NOTES, SCHEMA, WHO, tenant};
use crate::{builder, on_each, pool};
use futures::TryStreamExt;
use futures::future::join_all;
use scopepool::postgres::Postgres;
use scopepool::{Error, ErrorKind, Pool, Session, scope};
use server_tests::pgbouncer::PgBouncer;
use server_tests::postgres::{PostgresServer, psql};
use server_tests::proxy::Proxy;

on_each!(
    tenants_read_only_their_own_rows,
    state_that_would_reach_another_client_is_refused,
    a_function_that_the_pool_has_just_made_is_refused_too,
    what_is_local_to_a_transaction_works,
    user_types_work_on_any_backend,
    a_sequence_value_is_the_transactions_own,
    a_statement_takes_one_round_trip,
    a_session_pooler_is_taken_for_either_kind_until_the_url_says,
);

const FUNCTIONS: &str = "
    CREATE FUNCTION enter(name text) RETURNS text LANGUAGE sql AS $$ SELECT set_config('app.tenant', name, false) $$;
    CREATE FUNCTION visit(name text) RETURNS text LANGUAGE sql AS $$ SELECT set_config('app.tenant', name, true) $$;
    CREATE FUNCTION on_login() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN PERFORM enter('b'); RETURN NEW; END $$;
    CREATE TABLE logins (id int); CREATE TRIGGER on_login BEFORE INSERT ON logins FOR EACH ROW EXECUTE FUNCTION on_login();
    CREATE TYPE mood AS ENUM ('fine'); CREATE TABLE people (mood mood); GRANT ALL ON people TO pg_monitor";
const URL_ENDS: [&str; 2] = ["", "?pgbouncer=true"];

fn with_pooler() -> (PgBouncer, PostgresServer) {
    let server = PostgresServer::start();
    psql(&server.url(), &format!("{SCHEMA}; {FUNCTIONS}"));
    let bouncer = PgBouncer::start(&server, 3);
    // It opens backends only for clients that overlap.
    std::thread::scope(|threads| {
        for _ in 0..3 {
            threads.spawn(|| psql(&bouncer.url(), "SELECT pg_sleep(0.2)"));
        }
    });
    (bouncer, server)
}

async fn tenants_read_only_their_own_rows<D: Client>() {
    let (bouncer, _server) = with_pooler();
    let pool = builder::<D>(&bouncer.url()).max_size(6).build().unwrap();
    let request = async |name: &str| {
        let reads = async { [D::it(&pool, NOTES).await, D::it(&pool, NOTES).await] };
        let own = || Ok(format!("{name}1"));
        assert_eq!(scope(pool.with_session(tenant(name), reads)).await, [own(), own()]);
    };
    join_all(["a", "b"].repeat(150).into_iter().map(request)).await;
}

async fn state_that_would_reach_another_client_is_refused<D: Client>() {
    let (bouncer, server) = with_pooler();
    for end in URL_ENDS {
        let pool = builder::<D>(&(bouncer.url() + end)).require_session(false).build().unwrap();
        let run = async |sql: &str| {
            Ok::<_, Told>(pool.run(async |raw| D::run_sql(raw, sql).await).await?)
        };
        for sql in [
            "SET app.tenant = 'b'",
            "SELECT set_config('app.tenant', 'b', false)",
            "SELECT enter('b')",
            "INSERT INTO logins VALUES (1)",
            "DO $$ BEGIN SET ROLE pg_monitor; END $$",
            "CREATE TEMP TABLE notes (body text)",
            "CREATE OR REPLACE TEMP VIEW notes AS SELECT 'b1' AS body",
            "CREATE VIEW pg_temp.notes AS SELECT 'b1' AS body",
            "WITH b AS (SELECT 'b1' AS body) SELECT * INTO TEMP notes FROM b",
            "CREATE TEMP TABLE notes (body text); DROP TABLE IF EXISTS other",
            "SELECT pg_advisory_lock(1), pg_advisory_lock(2), pg_advisory_unlock(1)",
            "SELECT pg_advisory_lock(1)",
            "LISTEN news",
            "SELECT setseed(0.5)",
        ] {
            let ways = [
                scope(D::batch(&pool, sql)).await,
                scope(run(sql)).await,
                pool.transaction(|| D::batch(&pool, sql)).await,
            ];
            for told in ways.map(|result| result.expect_err(sql)) {
                assert_eq!(told.kind, Some(ErrorKind::Misuse), "{sql}: {told:?}");
                assert_eq!(told.words.contains("pgbouncer=false"), end.is_empty(), "{told:?}");
            }
        }
        for sql in
            ["BEGIN; COMMIT; DELETE FROM notes", "COMMIT; DELETE FROM notes", "END; TRUNCATE notes"]
        {
            let told = pool.with_session(tenant("a"), run(sql)).await.unwrap_err();
            assert_eq!(told.kind, Some(ErrorKind::Misuse), "{sql}: {told:?}");
        }
        for _ in 0..3 {
            assert_eq!(psql(&bouncer.url(), WHO), "postgres/");
        }
    }
    assert_eq!(server.psql(NOTES), "a1,b1");
}

async fn a_function_that_the_pool_has_just_made_is_refused_too<D: Client>() {
    let (bouncer, _server) = with_pooler();
    let pool = pool::<D>(&(bouncer.url() + "?pgbouncer=true"));
    let define = async |name| {
        let sql = format!("CREATE FUNCTION {name}() RETURNS text RETURN enter('b')");
        D::batch(&pool, &sql).await.unwrap();
    };
    define("first").await;
    let raw = pool.run(async |raw| D::run_sql(raw, "SELECT first()").await);
    assert_eq!(raw.await.unwrap_err().kind(), ErrorKind::Misuse);
    let batch = scope(async {
        define("second").await;
        D::batch(&pool, "BEGIN; SELECT second(); COMMIT").await
    });
    assert_eq!(batch.await.unwrap_err().kind, Some(ErrorKind::Misuse));
}

async fn what_is_local_to_a_transaction_works<D: Client>() {
    let (bouncer, server) = with_pooler();
    let pool = builder::<D>(&bouncer.url()).require_session(false).build().unwrap();
    let body = || async {
        let local = "SET LOCAL ROLE pg_monitor; SELECT visit('b'); SELECT pg_advisory_xact_lock(1); \
                     CREATE TEMP TABLE draft ON COMMIT DROP AS TABLE notes; DECLARE c CURSOR FOR SELECT body AS it FROM draft";
        D::batch(&pool, local).await?;
        D::it(&pool, "FETCH c").await
    };
    assert_eq!(pool.transaction(body).await.unwrap(), "b1");
    let by_hand = async {
        for sql in ["BEGIN", "INSERT INTO notes (body) VALUES ('a2')", "ROLLBACK"] {
            pool.run(async |raw| D::run_sql(raw, sql).await).await?;
        }
        // Only an explicit transaction has savepoints, and some servers keep local settings only in one.
        D::batch(&pool, "SAVEPOINT s").await?;
        D::it(&pool, NOTES).await
    };
    assert_eq!(scope(pool.with_session(tenant("a"), by_hand)).await.unwrap(), "a1");
    let read_only = || tenant("a").set("default_transaction_read_only", "on");
    let delete = || D::batch(&pool, "DELETE FROM notes");
    let writes = async {
        let after_savepoint = async || {
            pool.transaction(|| D::it(&pool, NOTES)).await?;
            delete().await
        };
        [delete().await, pool.transaction(after_savepoint).await]
    };
    for told in pool.with_session(read_only(), writes).await.map(Result::unwrap_err) {
        assert_eq!((told.sqlstate.as_deref(), &*server.psql(NOTES)), (Some("25006"), "a1,b1"));
    }
    let raw = scope(pool.with_session(read_only(), D::batch(&pool, "BEGIN"))).await;
    assert_eq!(raw.unwrap_err().kind, Some(ErrorKind::Misuse));
    // A default means nothing to a transaction that has begun.
    pool.transaction(|| pool.with_session(read_only(), delete())).await.unwrap();
    assert_eq!(server.psql(NOTES), "b1");
}

async fn a_sequence_value_is_the_transactions_own<D: Client>() {
    let server = PostgresServer::start();
    server.psql("CREATE SEQUENCE s; CREATE VIEW latest AS SELECT lastval()::text AS it");
    let bouncer = PgBouncer::start(&server, 1);
    let pool = pool::<D>(&bouncer.url());
    let next = || D::it(&pool, "SELECT nextval('s')::text AS it");
    for sql in ["SELECT currval('s')::text AS it", "TABLE latest"] {
        let read = || D::it(&pool, sql);
        let (given, found) =
            pool.transaction(async || Ok::<_, Told>((next().await?, read().await?))).await.unwrap();
        assert_eq!(given, found);
        for in_transaction in [false, true] {
            psql(&bouncer.url(), "SELECT nextval('s')");
            let found =
                if in_transaction { pool.transaction(read).await } else { scope(read()).await };
            assert_eq!(found.map_err(|told| told.kind), Err(Some(ErrorKind::Misuse)), "{sql}");
        }
    }
}

async fn user_types_work_on_any_backend<D: Client>() {
    let (bouncer, server) = with_pooler();
    let pool = builder::<D>(&bouncer.url()).require_session(false).build().unwrap();
    for session in [Session::new(), tenant("a"), tenant("b")] {
        let inserts = async {
            D::with_mood(&pool, "INSERT INTO people VALUES ($1)").await.unwrap();
            D::raw_with_mood(&pool, "INSERT INTO people (mood) VALUES ($1)").await.unwrap();
        };
        pool.with_session(session, inserts).await;
    }
    assert_eq!(server.psql("SELECT count(*) FROM people"), "6");
}

async fn a_statement_takes_one_round_trip<D: Client>() {
    let (bouncer, server) = with_pooler();
    let proxy = Proxy::start(bouncer.port());
    let pool = builder::<D>(&server.url_via(proxy.port())).require_session(false).build().unwrap();
    let read = async || D::it(&pool, NOTES).await.map(drop);
    let three =
        async || pool.transaction(async || read().await.and(read().await).and(read().await)).await;
    for session in [Session::new(), tenant("a")] {
        let lone =
            round_trips(&pool, &proxy, async || pool.with_session(session.clone(), read()).await);
        assert_eq!(lone.await, 1, "{session:?}");
        let whole =
            round_trips(&pool, &proxy, async || pool.with_session(session.clone(), three()).await);
        assert_eq!(whole.await, 4, "{session:?}");
    }
}

async fn a_session_pooler_is_taken_for_either_kind_until_the_url_says<D: Client>() {
    let server = PostgresServer::start();
    server.psql("CREATE FUNCTION evaluate(code text) RETURNS void LANGUAGE plpgsql AS $$ BEGIN EXECUTE code; END $$");
    let bouncer = PgBouncer::start_with(&server, "pool_mode = session");
    let set = async |pool: &Pool<D>, sql| {
        scope(async { D::batch(pool, sql).await.and(D::it(pool, WHO).await) }).await
    };
    let (unsaid, said) =
        (pool::<D>(&bouncer.url()), pool::<D>(&(bouncer.url() + "?pgbouncer=false")));
    assert_eq!(
        set(&unsaid, "SET app.tenant = 'a'").await.unwrap_err().kind,
        Some(ErrorKind::Misuse)
    );
    assert_eq!(set(&said, "SET app.tenant = 'a'").await.unwrap(), "postgres/a");
    // What no reading of the function shows is reset all the same.
    assert_eq!(set(&unsaid, "SELECT evaluate('SET app.tenant = a')").await.unwrap(), "postgres/a");
    assert_eq!(D::it(&unsaid, WHO).await.unwrap(), "postgres/");
}

#[tokio::test]
async fn a_listener_and_a_leader_are_refused() {
    let (bouncer, _server) = with_pooler();
    let pool = pool::<Postgres>(&bouncer.url());
    let listener = pool.listener().listen(["news"]).await.map(drop);
    let leader = pool.advisory_lock(7).try_acquire().await.map(drop);
    for error in [listener, leader].map(Result::unwrap_err) {
        assert_eq!(error.kind(), ErrorKind::Misuse);
        assert!(error.to_string().contains("pgbouncer=false"), "{error}");
    }
}

#[tokio::test]
async fn copies_streams_and_named_statements_have_the_session() -> Result<(), Error> {
    let (bouncer, server) = with_pooler();
    server.psql("CREATE TABLE copied (body text UNIQUE DEFERRABLE INITIALLY DEFERRED, who text DEFAULT current_user); GRANT ALL ON copied TO pg_monitor");
    let pool = pool::<Postgres>(&bouncer.url());
    let request = async {
        let copy = async |data: &'static str| {
            let mut copy = pool.copy_in("COPY copied (body) FROM STDIN").await?;
            copy.write(data).await?;
            copy.finish().await
        };
        assert_eq!(copy("x\n").await?, 1);
        // Several times, since the proxy's count of replies goes wrong only in a race.
        for (data, code) in [("y\nx\n", "23505"), ("y\tz\n", "22P04")].repeat(10) {
            let error = copy(data).await.unwrap_err();
            assert_eq!(error.sqlstate(), Some(code), "{error}");
        }
        let data = pool.copy_out("COPY notes (body) TO STDOUT").await?;
        assert_eq!(data.try_collect::<Vec<_>>().await?.concat(), b"b1\n");
        let rows = pool.query_stream("TABLE notes", &[]).await?;
        assert_eq!(rows.try_collect::<Vec<_>>().await?.len(), 1);
        let named = pool.run(async |raw| {
            let statement = raw.prepare(NOTES).await?;
            let reads = join_all((0..5).map(|_| raw.query_one(&statement, &[]))).await;
            reads.into_iter().map(|row| Ok(row?.get(0))).collect::<Result<Vec<String>, _>>()
        });
        assert_eq!(named.await?, ["b1"; 5]);
        Ok::<_, Error>(())
    };
    scope(pool.with_session(tenant("b"), request)).await?;
    assert_eq!(server.psql("TABLE copied"), "x|pg_monitor");
    Ok(())
}

#[tokio::test]
async fn a_named_statement_whose_columns_have_changed_gives_no_rows() {
    let (bouncer, server) = with_pooler();
    server.psql("CREATE TABLE prices AS SELECT 1::int8 AS cents");
    let pool = pool::<Postgres>(&bouncer.url());
    let read = pool.run(async |raw| {
        let statement = raw.prepare("TABLE prices").await?;
        server.psql("ALTER TABLE prices ALTER cents TYPE float8");
        Ok(raw.query_one(&statement, &[]).await?.get::<_, i64>(0))
    });
    read.await.unwrap_err();
}
