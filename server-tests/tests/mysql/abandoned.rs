use crate::{
    LONG_QUERY, PATIENCE, abandon, add, builder, fresh, items, session_id, text, until,
    until_stopped,
};
use futures::FutureExt;
use scopepool::mysql::mysql_async::prelude::Queryable;
use scopepool::mysql::mysql_async::{Conn, Opts};
use scopepool::{ErrorKind, scope};
use server_tests::haproxy::HaProxy;
use server_tests::mysql::MySqlServer;
use server_tests::proxy::Proxy;
use std::time::Duration;

#[tokio::test]
async fn an_abandoned_statement_stops_and_its_kill_never_hits_the_next() {
    let (_, database) = fresh();
    let url = database.add_user("secret");
    let pool = builder(&url).build().unwrap();
    let id = session_id(&pool).await;
    for _ in 0..10 {
        abandon(&url, pool.query(LONG_QUERY, ())).await;
        assert_eq!(text(&pool, "SLEEP(0.02)").await, "0");
    }
    assert_eq!(session_id(&pool).await, id);
}

#[tokio::test]
async fn a_statement_past_its_timeout_is_stopped() {
    let (_, database) = fresh();
    let pool = builder(&database.url()).statement_timeout(Duration::from_millis(200));
    let error = pool.build().unwrap().query(LONG_QUERY, ()).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::StatementTimeout);
    until_stopped(&database.url()).await;
}

#[tokio::test]
async fn a_future_dropped_under_run_is_stopped_and_its_connection_replaced() {
    let (pool, database) = fresh();
    let id = session_id(&pool).await;
    abandon(&database.url(), pool.run(async |raw| Ok(raw.query_drop(LONG_QUERY).await?))).await;
    until_stopped(&database.url()).await;
    assert_ne!(session_id(&pool).await, id);
}

#[tokio::test]
async fn a_future_dropped_under_a_lock_fails_the_calls_after_it() {
    let (pool, database) = fresh();
    let conn = pool.conn().await.unwrap();
    let mut guard = conn.lock().await.unwrap();
    abandon(&database.url(), guard.query_drop(LONG_QUERY)).await;
    let next = tokio::time::timeout(PATIENCE, guard.query_first::<i32, _>("SELECT 2")).await;
    assert!(matches!(next, Ok(Err(_))), "{next:?}");
    drop(guard);
    drop(conn);
    until_stopped(&database.url()).await;
    assert_eq!(text(&pool, "3").await, "3");
}

#[tokio::test]
async fn the_pool_never_takes_a_stale_reply_that_mysql_async_has_forgotten() {
    let (pool, database) = fresh();
    let (url, name) = (database.url(), &database.name);
    let gatekeepers = builder(&url).build().unwrap();
    let gate = gatekeepers.conn().await.unwrap();
    gate.query("SELECT GET_LOCK(?, 0)", (name,)).await.unwrap();
    scope(async {
        let conn = pool.conn().await.unwrap();
        let mut guard = conn.lock().await.unwrap();
        let raw: &mut Conn = &mut guard;
        assert!(
            raw.query_drop(format!("SELECT 1, GET_LOCK('{name}', 600)")).now_or_never().is_none()
        );
        drop(gate);
        // The flaw itself: this is the answer to the query before.
        let stale: Option<(i32, i32)> = raw.query_first("SELECT 2, 2").await.unwrap();
        assert_eq!((stale, raw.is_disconnected()), (Some((1, 1)), false));
        drop(guard);
        let error = conn.batch_execute("DO 0").await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::OutcomeUnknown);
    })
    .await;
    assert_eq!(text(&pool, "3").await, "3");
}

#[tokio::test]
async fn a_forgotten_guard_loses_its_locks() {
    let (pool, database) = fresh();
    let lock =
        format!("BEGIN; INSERT INTO items (id) VALUES (1); DO GET_LOCK('{}', 0)", database.name);
    scope(async {
        let conn = pool.conn().await.unwrap();
        let mut guard = conn.lock().await.unwrap();
        guard.query_drop(lock).await.unwrap();
        std::mem::forget(guard);
    })
    .await;
    until(&database.url(), &format!("IS_FREE_LOCK('{}')", database.name)).await;
    add(&pool, 1).await.unwrap();
    assert_eq!(items(&pool).await, "1");
}

#[tokio::test]
async fn a_kill_finds_its_own_node_and_spares_a_stranger_with_the_same_id() {
    let (mut home, other) = (MySqlServer::start(), MySqlServer::start());
    let proxy = Proxy::start(home.port());

    // Every side connection goes to another node.
    let pool = builder(&home.url_via(proxy.port())).build().unwrap();
    use_up_ids(&home).await;
    let id = session_id(&pool).await;
    let mut stranger = session_with_id(&other, &id).await;
    let mut statement = Box::pin(pool.query(LONG_QUERY, ()));
    abandon(&home.url(), &mut statement).await;
    proxy.set_upstream(other.port());
    drop(statement);
    assert_eq!(text(&pool, "@@port").await, other.port().to_string());
    stranger.ping().await.unwrap();
    assert_eq!(other.sql("SHOW GLOBAL STATUS LIKE 'Com_kill'"), "Com_kill\t0");

    // The side connection goes to the same node, which has restarted and used the id again.
    let pool = builder(&home.url()).build().unwrap();
    let conn = pool.conn().await.unwrap();
    let mut guard = conn.lock().await.unwrap();
    home.restart();
    let mut stranger = session_with_id(&home, &guard.id().to_string()).await;
    guard.ping().await.unwrap_err();
    drop(guard);
    drop(conn);
    pool.close().await;
    stranger.ping().await.unwrap();

    // Side connections go to each node in turn.
    let balancer = HaProxy::start(&[home.port(), other.port()]);
    let pool = builder(&home.url_via(balancer.port())).build().unwrap();
    let session = "CONCAT(@@port, '/', CONNECTION_ID())";
    let before = text(&pool, session).await;
    let node = if before.starts_with(&home.port().to_string()) { &home } else { &other };
    abandon(&node.url(), pool.query(LONG_QUERY, ())).await;
    assert_eq!(text(&pool, session).await, before);
}

async fn connect(server: &MySqlServer) -> Conn {
    Conn::new(Opts::from_url(&format!("{}?prefer_socket=false", server.url())).unwrap())
        .await
        .unwrap()
}

/// So that the next id is one that a server which has just started has yet to reach.
async fn use_up_ids(server: &MySqlServer) {
    while connect(server).await.id() < 60 {}
}

async fn session_with_id(server: &MySqlServer, id: &str) -> Conn {
    let id: u32 = id.parse().unwrap();
    loop {
        let session = connect(server).await;
        if session.id() >= id {
            assert_eq!(session.id(), id);
            return session;
        }
    }
}
