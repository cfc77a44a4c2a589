use crate::{Database, add, builder, session_id, text};
use scopepool::{Error, ErrorKind, scope};
use server_tests::mysql::{MySqlServer, PASSWORD, USER};
use server_tests::proxy::{Fault, Moment, Proxy};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// Cuts a transaction that inserts a row. Returns its result, its runs and the rows stored.
async fn cut_at(
    needle: &str,
    moment: Moment,
    exactly_once: bool,
) -> (Result<(), ErrorKind>, u32, String) {
    let database = Database::new();
    let proxy = Proxy::start(database.server.port());
    let pool = builder(&database.url_via(proxy.port())).build().unwrap();
    let (trap, runs) = (proxy.trap(needle, moment, Fault::Cut), AtomicU32::new(0));
    let plain = pool.transaction_with();
    let transaction = if exactly_once { plain.exactly_once() } else { plain };
    let work = transaction.run(|| async {
        runs.fetch_add(1, Relaxed);
        pool.batch_execute("INSERT INTO items () VALUES ()").await
    });
    let result = work.await.map_err(|error: Error| error.kind());
    assert!(trap.has_sprung());
    (result, runs.into_inner(), text(&pool, "SELECT count(*) FROM items").await)
}

#[tokio::test]
async fn a_connection_lost_before_commit_is_retried() {
    let outcome = cut_at("INSERT INTO items", Moment::BeforeReply, false).await;
    assert_eq!(outcome, (Ok(()), 2, "1".to_owned()));
}

#[tokio::test]
async fn a_lost_reply_to_commit_is_an_unknown_outcome() {
    let outcome = cut_at("COMMIT", Moment::BeforeReply, false).await;
    assert_eq!(outcome, (Err(ErrorKind::OutcomeUnknown), 1, "1".to_owned()));
}

#[tokio::test]
async fn exactly_once_finds_that_a_commit_with_a_lost_reply_took_effect() {
    assert_eq!(cut_at("COMMIT", Moment::BeforeReply, true).await, (Ok(()), 1, "1".to_owned()));
}

#[tokio::test]
async fn exactly_once_runs_again_when_the_commit_never_arrived() {
    assert_eq!(cut_at("COMMIT", Moment::BeforeRequest, true).await, (Ok(()), 2, "1".to_owned()));
}

#[tokio::test]
async fn a_session_lost_with_state_in_it_is_not_replaced() {
    let database = Database::new();
    let pool = builder(&database.url()).build().unwrap();
    scope(async {
        pool.batch_execute("SET @tenant = 7").await.unwrap();
        database.server.sql(&format!("KILL CONNECTION {}", session_id(&pool).await));
        let error = pool.transaction(|| add(&pool, 1)).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::SessionLost);
    })
    .await;
    assert_eq!(text(&pool, "SELECT count(*) FROM items").await, "0");
}

#[tokio::test]
async fn a_demoted_server_retires_a_writers_connections_and_not_a_readers() {
    let server = MySqlServer::start();
    server.sql(&format!(
        "CREATE TABLE items (id INT); CREATE USER app@'127.0.0.1' IDENTIFIED BY '{PASSWORD}'; \
         GRANT SELECT, INSERT ON items TO app@'127.0.0.1'"
    ));
    // An administrator may write even on a read-only server.
    let url = server.url().replace(USER, "app");
    let (writer, reader) = (builder(&url).build().unwrap(), builder(&url).build().unwrap());
    let id = session_id(&writer).await;
    server.sql("SET GLOBAL read_only = 1");
    assert_eq!(add(&writer, 1).await.unwrap_err().kind(), ErrorKind::ReadOnly);
    assert_ne!(session_id(&writer).await, id);

    let id = session_id(&reader).await;
    assert_eq!(add(&reader, 1).await.unwrap_err().kind(), ErrorKind::Statement);
    assert_eq!(session_id(&reader).await, id);
}
