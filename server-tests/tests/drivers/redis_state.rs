//! What a handle says of its connection is true of the one that it has now.

use crate::support::pool;
use scopepool::ErrorKind;
use scopepool::redis::redis::aio::ConnectionLike;
use scopepool::redis::redis::{AsyncCommands, cmd};
use scopepool::redis::{Redis, pool_error};
use server_tests::redis::RedisServer;

#[tokio::test]
async fn wait_does_not_vouch_for_the_writes_of_a_lost_connection() {
    let server = RedisServer::start();
    let pool = pool(Redis::from_url(&server.url()).unwrap(), 1);
    let (mut conn, wait) = (pool.conn().await.unwrap(), cmd("WAIT").arg(0).arg(1).clone());
    conn.set::<_, _, ()>("key", 1).await.unwrap();
    server.cli(&["client", "kill", "type", "normal"]);
    wait.exec_async(&mut conn).await.unwrap_err();
    let again = wait.exec_async(&mut conn).await.unwrap_err();
    assert_eq!(pool_error(&again).map(|error| error.kind()), Some(ErrorKind::SessionLost));
    conn.set::<_, _, ()>("key", 1).await.unwrap();
    wait.exec_async(&mut conn).await.unwrap();
}

#[tokio::test]
async fn a_handle_names_the_database_of_its_url() {
    let server = RedisServer::start();
    let url = format!("redis://127.0.0.1:{}/2", server.port());
    let pool = pool(Redis::from_url(&url).unwrap(), 1);
    assert_eq!(pool.conn().await.unwrap().get_db(), 2);
}
