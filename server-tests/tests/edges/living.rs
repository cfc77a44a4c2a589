//! Errors that only sound like a lost connection, and a connection that only seems to be of use.

use crate::client::{Client, Told};
use crate::{builder, on_each, pool};
use scopepool::{Error, Reset};
use server_tests::postgres::{PostgresServer, database};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

on_each!(
    another_servers_error_is_caught_in_a_savepoint,
    a_login_role_that_is_made_again_gets_new_connections,
    a_poolers_transaction_timeout_gives_one_run,
);

fn raise(code: &str) -> String {
    format!("DO $$BEGIN RAISE 'far away' USING ERRCODE = '{code}'; END$$")
}

async fn another_servers_error_is_caught_in_a_savepoint<D: Client>() {
    let database = database();
    database.psql("CREATE EXTENSION dblink; CREATE TABLE notes ()");
    let (db, url) = (&pool::<D>(&database.url()), database.url());
    let remote = |sql: &str| format!("SELECT dblink_exec('{url}', $q${sql}$q$)");
    let mut failures = Vec::from(["08006", "08007", "08000", "57P01", "25P03"].map(raise));
    failures.push(format!("SELECT dblink_exec('{}_none', '')", url));
    failures.push(remote("SELECT pg_terminate_backend(pg_backend_pid())"));
    failures.push(remote("BEGIN READ ONLY; INSERT INTO notes DEFAULT VALUES"));
    let backend = async || D::it(db, "SELECT pg_backend_pid()::text AS it").await.unwrap();
    let before = backend().await;
    for (sql, is_raw) in failures.iter().flat_map(|sql| [(sql, false), (sql, true)]) {
        let runs = AtomicUsize::new(0);
        let fail = || async {
            match is_raw {
                true => Ok(db.run(async |raw| D::run_sql(raw, sql).await).await?),
                false => D::batch(db, sql).await,
            }
        };
        let body = || async {
            runs.fetch_add(1, Relaxed);
            D::batch(db, "INSERT INTO notes DEFAULT VALUES").await?;
            Ok::<_, Told>(db.transaction(fail).await.is_err())
        };
        assert_eq!((db.transaction(body).await, runs.into_inner()), (Ok(true), 1), "{sql}");
    }
    assert_eq!(database.psql("SELECT count(*) FROM notes"), (2 * failures.len()).to_string());
    assert_eq!(backend().await, before);
}

async fn a_login_role_that_is_made_again_gets_new_connections<D: Client>() {
    let server = PostgresServer::start();
    server.psql("CREATE TABLE notes AS SELECT 'mine' AS it");
    let create = "CREATE ROLE acme LOGIN PASSWORD 'secret'; GRANT SELECT ON notes TO acme";
    server.psql(create);
    let url = format!("postgres://acme:secret@127.0.0.1:{}/postgres", server.port());
    for reset in [Reset::Always, Reset::UnlessPlain] {
        let db = &builder::<D>(&url).reset(reset).build().unwrap();
        for (sql, right) in [("TABLE notes", "mine"), ("SELECT current_user::text AS it", "acme")] {
            assert_eq!(D::it(db, sql).await.unwrap(), right);
            server.psql(&format!("DROP OWNED BY acme; DROP ROLE acme; {create}"));
            // A connection that was reset before the change fails once.
            drop(D::it(db, sql).await);
            assert_eq!(D::it(db, sql).await.unwrap(), right, "{reset:?}");
        }
    }
}

/// Passes all on, but answers a request that has `pg_sleep` as PgBouncer 1.25 ends a long transaction.
async fn imitate_pooler(listener: tokio::net::TcpListener, server: u16) -> std::io::Result<()> {
    use tokio::io::{AsyncReadExt, AsyncWriteExt, copy};
    let fields = b"SFATAL\0C08P01\0Mtransaction timeout\0\0";
    let error = [&b"E"[..], &(fields.len() as u32 + 4).to_be_bytes(), fields].concat();
    loop {
        let (mut client, error) = (listener.accept().await?.0, error.clone());
        let mut server = tokio::net::TcpStream::connect(("127.0.0.1", server)).await?;
        tokio::spawn(async move {
            let ((mut asked, mut answer), (mut answered, mut ask)) =
                (client.split(), server.split());
            let requests = async {
                let mut bytes = Vec::new();
                while asked.read_buf(&mut bytes).await? > 0
                    && !bytes.windows(8).any(|it| it == b"pg_sleep")
                {
                    ask.write_all(&std::mem::take(&mut bytes)).await?;
                }
                std::io::Result::Ok(())
            };
            tokio::select! { _ = requests => {}, _ = copy(&mut answered, &mut answer) => {} }
            answer.write_all(&error).await
        });
    }
}

async fn a_poolers_transaction_timeout_gives_one_run<D: Client>() {
    let server = PostgresServer::start();
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = server.url_via(listener.local_addr().unwrap().port()) + "?sslmode=disable";
    tokio::spawn(imitate_pooler(listener, server.port()));
    let (db, runs) = (&pool::<D>(&url), AtomicUsize::new(0));
    let body = || async {
        runs.fetch_add(1, Relaxed);
        D::batch(db, "SELECT 1").await.unwrap();
        Ok::<_, Error>(D::batch(db, "SELECT pg_sleep(9)").await)
    };
    let error = db.transaction(body).await.unwrap_err();
    assert!(error.to_string().contains("transaction timeout"), "{error}");
    assert_eq!(runs.into_inner(), 1);
}
