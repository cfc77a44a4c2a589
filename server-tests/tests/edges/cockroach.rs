//! Habits that CockroachDB's source shows, imitated on PostgreSQL. None of this has run on CockroachDB.

use crate::client::Client;
use crate::sessions::{WHO, tenant};
use crate::{builder, on_each, pool};
use scopepool::{ErrorKind, scope};
use server_tests::postgres::{PostgresServer, database};
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};

on_each!(
    a_commit_before_ddl_is_an_unknown_outcome,
    committing_before_ddl_is_turned_off,
    a_setting_leaves_where_set_config_ignores_null,
    a_catalog_that_lacks_a_part_fails_no_transaction,
);

const SETTING: &str = "autocommit_before_ddl";
/// PostgreSQL takes only a custom setting, which needs a dot.
const STAND_IN: &str = "imitated.autocommit";

/// Passes messages on as `change` leaves them, or drops those for which it returns `false`.
async fn relay(
    mut from: OwnedReadHalf,
    mut to: OwnedWriteHalf,
    change: impl Fn(u8, &mut Vec<u8>) -> bool,
) -> io::Result<()> {
    loop {
        let tag = from.read_u8().await?;
        let mut body = vec![0; from.read_u32().await? as usize - 4];
        from.read_exact(&mut body).await?;
        if change(tag, &mut body) {
            to.write_all(&[&[tag], &(body.len() as u32 + 4).to_be_bytes()[..], &body].concat())
                .await?;
        }
    }
}

/// The URL of a proxy that commits before each CREATE, with no tag to show it.
async fn committing_before_ddl(server: &PostgresServer) -> String {
    let (listener, port) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), server.port());
    let url = server.url_via(listener.local_addr().unwrap().port()) + "?sslmode=disable";
    let serve = async move |mut client: TcpStream| {
        let mut server = TcpStream::connect(("127.0.0.1", port)).await?;
        client.set_nodelay(true).and(server.set_nodelay(true))?;
        let length = client.read_u32().await?;
        server.write_u32(length).await?;
        tokio::io::copy(&mut (&mut client).take(u64::from(length) - 4), &mut server).await?;
        let ((from_client, to_client), (from_server, to_server)) =
            (client.into_split(), server.into_split());
        let has_added = Arc::new(AtomicBool::new(false));
        let requests = relay(from_client, to_server, |tag, body| {
            if matches!(tag, b'Q' | b'P')
                && let Ok(text) = str::from_utf8(body)
            {
                let is_ddl = text.starts_with("CREATE");
                has_added.fetch_or(is_ddl, SeqCst);
                *body = format!(
                    "{}{}",
                    if is_ddl { "COMMIT; " } else { "" },
                    text.replace(SETTING, STAND_IN)
                )
                .into();
            }
            true
        });
        let replies = relay(from_server, to_client, |tag, body| {
            !(tag == b'C' && body == b"COMMIT\0" && has_added.swap(false, SeqCst))
        });
        tokio::try_join!(requests, replies)
    };
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(async move { serve(client).await });
        }
    });
    url
}

async fn a_commit_before_ddl_is_an_unknown_outcome<D: Client>() {
    let server = PostgresServer::start();
    server.psql("CREATE TABLE items (id int)");
    let pool = pool::<D>(&committing_before_ddl(&server).await);
    let ddl = [
        "CREATE TABLE made ()",
        "CREATE TABLE items ()",
        "CREATE TABLE lost (); DO $$ BEGIN RAISE serialization_failure; END $$",
    ];
    for (sql, rows) in ddl.into_iter().zip(1..) {
        let runs = AtomicU32::new(0);
        let result = pool.transaction(|| async {
            runs.fetch_add(1, SeqCst);
            D::batch(&pool, "INSERT INTO items VALUES (1)").await?;
            D::batch(&pool, sql).await?;
            D::batch(&pool, "INSERT INTO items VALUES (2)").await
        });
        assert_eq!(result.await.unwrap_err().kind, Some(ErrorKind::OutcomeUnknown), "{sql}");
        assert_eq!(
            (runs.into_inner(), server.psql("SELECT count(*) FROM items")),
            (1, rows.to_string())
        );
    }
}

async fn committing_before_ddl_is_turned_off<D: Client>() {
    let server = PostgresServer::start();
    server.psql(&format!("ALTER DATABASE postgres SET {STAND_IN} = 'on'"));
    let pool = pool::<D>(&committing_before_ddl(&server).await);
    for _ in 0..3 {
        let shown = D::it(&pool, "SELECT current_setting('autocommit_before_ddl') AS it").await;
        assert_eq!(shown.unwrap(), "off");
    }
}

async fn a_setting_leaves_where_set_config_ignores_null<D: Client>() {
    let database = database();
    database.psql(
        "ALTER FUNCTION pg_catalog.set_config RENAME TO real_set_config;
         CREATE FUNCTION pg_catalog.set_config(text, text, boolean) RETURNS text STRICT LANGUAGE internal AS 'set_config_by_name'",
    );
    let pool = builder::<D>(&database.url()).require_session(false).build().unwrap();
    let who = || D::it(&pool, WHO);
    let both = scope(async { [pool.with_session(tenant("a"), who()).await, who().await] });
    assert_eq!(both.await.map(Result::unwrap), ["pg_monitor/a", "postgres/"]);
}

async fn a_catalog_that_lacks_a_part_fails_no_transaction<D: Client>() {
    let database = database();
    database.psql("ALTER FUNCTION pg_catalog.pg_get_functiondef RENAME TO gone");
    let pool = pool::<D>(&database.url());
    for _ in 0..2 {
        assert_eq!(pool.transaction(|| D::it(&pool, "SELECT 'a' AS it")).await.unwrap(), "a");
        D::batch(&pool, "CREATE TABLE IF NOT EXISTS outdates_it ()").await.unwrap();
    }
}
