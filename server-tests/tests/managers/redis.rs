//! The same uses of deadpool-redis and of bb8-redis.

use deadpool_redis::redis::{AsyncCommands, cmd};
use scopepool::bb8::Bb8;
use scopepool::deadpool::Deadpool;
use scopepool::{ErrorKind, isolated, scope};
use server_tests::redis::RedisServer;

use crate::support::*;

macro_rules! id {
    ($source:expr) => {
        $source.run(async |redis| {
            // The crate's default is too short for a busy machine.
            redis.set_response_timeout(PATIENCE);
            Ok(cmd("CLIENT").arg("ID").query_async::<i64>(&mut **redis).await?)
        })
    };
}

macro_rules! tests {
    () => {
        use super::*;

        #[tokio::test]
        async fn nested_scopes_share_one_connection() {
            let server = RedisServer::start();
            let pool = builder(driver(&server.url()), 2).build().unwrap();
            scope(async {
                let outer = id!(pool).await.unwrap();
                assert_eq!(scope(async { id!(pool).await }).await.unwrap(), outer);
                assert_ne!(isolated(async { id!(pool).await }).await.unwrap(), outer);
            })
            .await;
        }

        #[tokio::test]
        async fn the_manager_s_check_follows_each_owner_under_lock_too() {
            let server = RedisServer::start();
            let pool = one(driver(&server.url()));
            id!(pool).await.unwrap();
            let conn = pool.conn().await.unwrap();
            let () = conn.lock().await.unwrap().set("key", 1).await.unwrap();
            drop(conn);
            until_idle(&pool, 1).await;
            let counts = server.cli(&["info", "commandstats"]);
            assert!(counts.contains("cmdstat_ping:calls=2,"), "{counts}");
        }

        #[tokio::test]
        async fn an_idle_connection_that_was_killed_is_not_lent() {
            let server = RedisServer::start();
            let pool = wary(driver(&server.url()), 1).build().unwrap();
            let before = id!(pool).await.unwrap();
            until_idle(&pool, 1).await;
            assert_eq!(server.cli(&["client", "kill", "id", &before.to_string()]), "1");
            assert_ne!(id!(pool).await.unwrap(), before);
        }

        #[tokio::test]
        async fn a_cancelled_blocking_command_does_not_hold_up_the_next_owner() {
            let server = RedisServer::start();
            let pool = one(driver(&server.url()));
            let before = id!(pool).await.unwrap();
            let pop = pool.run(async |redis| Ok(redis.blpop::<_, ()>("jobs", 0.0).await?));
            let is_blocked = || server.cli(&["info", "clients"]).contains("blocked_clients:1");
            drop_at(until(is_blocked), pop).await;
            assert_ne!(id!(pool).await.unwrap(), before);
        }

        #[tokio::test]
        async fn a_leaked_handle_is_revoked_and_its_connection_reused() {
            let server = RedisServer::start();
            let pool = one(driver(&server.url()));
            let leak = async { (id!(pool).await.unwrap(), pool.conn().await.unwrap()) };
            let (before, leaked) = scope(leak).await;
            assert_eq!(id!(pool).await.unwrap(), before);
            assert_eq!(id!(leaked).await.unwrap_err().kind(), ErrorKind::Revoked);
        }
    };
}

mod deadpool {
    fn driver(url: &str) -> Deadpool<deadpool_redis::Manager> {
        Deadpool::new(deadpool_redis::Manager::new(url).unwrap())
    }

    tests!();
}

mod bb8 {
    fn driver(url: &str) -> Bb8<bb8_redis::RedisConnectionManager> {
        Bb8::new(bb8_redis::RedisConnectionManager::new(url).unwrap())
    }

    tests!();
}
