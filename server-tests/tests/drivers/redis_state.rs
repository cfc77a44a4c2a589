//! What a handle says of its connection is true of the one that it has now.

use crate::support::pool;
use scopepool::redis::redis::aio::ConnectionLike;
use scopepool::redis::redis::{AsyncCommands, RedisResult, cmd};
use scopepool::redis::{Redis, pool_error};
use scopepool::{ErrorKind, scope};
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

#[tokio::test]
async fn branches_do_not_share_a_watch_a_multi_or_a_database() {
    let server = RedisServer::start();
    let pool = pool(Redis::from_url(&server.url()).unwrap(), 1);
    let branch = async |program: &[&str]| {
        let mut conn = pool.conn().await.unwrap();
        for command in program {
            let (name, argument) =
                command.split_once(' ').map_or((*command, None), |it| (it.0, Some(it.1)));
            cmd(name).arg(argument).exec_async(&mut conn).await?;
        }
        RedisResult::Ok(())
    };
    let checked: &[&str] = &["WATCH key", "GET key", "MULTI", "INCR key", "EXEC"];
    let pairs: [(&[&str], &[&str]); 3] = [
        (checked, checked),
        (&["MULTI", "INCR key", "EXEC"], &["GET key"]),
        (&["SELECT 1", "GET key"], &["GET key"]),
    ];
    for (one, other) in pairs {
        // Each time on a connection that is idle, so that the first branch is ahead.
        scope(async { branch(&["PING"]).await.and(tokio::try_join!(branch(one), branch(other))) })
            .await
            .map_err(|error| {
                assert_eq!(pool_error(&error).map(|it| it.kind()), Some(ErrorKind::Misuse))
            })
            .expect_err(one[0]);
        scope(async { branch(one).await.and(branch(other).await) }).await.unwrap();
    }
}
