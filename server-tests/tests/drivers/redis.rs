use scopepool::redis::redis::aio::transaction_async;
use scopepool::redis::redis::{AsyncCommands, RedisResult, Value, cmd, pipe};
use scopepool::redis::{Redis, pool_error};
use scopepool::{Conn, ErrorKind, Pool, scope};
use server_tests::port::{Port, loopback};
use server_tests::redis::RedisServer;
use tokio::net::{TcpStream, UnixListener};

use crate::support::{drop_at, pool, until};

fn one(url: &str) -> Pool<Redis> {
    pool(Redis::from_url(url).unwrap(), 1)
}

async fn send(conn: &mut Conn<Redis>, words: &str) -> RedisResult<Value> {
    let mut words = words.split(' ');
    cmd(words.next().unwrap()).arg(Vec::from_iter(words)).query_async(conn).await
}

/// The named fields of CLIENT INFO, as the next owner sees them.
async fn next_owner_sees(pool: &Pool<Redis>, names: &[&str]) -> String {
    let mut conn = pool.conn().await.unwrap();
    let info: String = cmd("CLIENT").arg("INFO").query_async(&mut conn).await.unwrap();
    let is_wanted = |field: &&str| names.contains(&field.split('=').next().unwrap());
    info.split_whitespace().filter(is_wanted).collect::<Vec<_>>().join(" ")
}

async fn until_blocked_are(count: usize, server: &RedisServer) {
    until(|| server.cli(&["info", "clients"]).contains(&format!("\nblocked_clients:{count}")))
        .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn watch_and_multi_lose_no_update_under_spawn() {
    let server = RedisServer::start();
    let pool = pool(Redis::from_url(&server.url()).unwrap(), 4);
    let tasks = (0..40).map(|_| {
        let pool = pool.clone();
        tokio::spawn(scope(async move {
            transaction_async(pool.conn().await?, &["n"], |mut conn, mut pipe| async move {
                let n: Option<i64> = conn.get("n").await?;
                pipe.set("n", n.unwrap_or(0) + 1)
                    .ignore()
                    .query_async::<Option<()>>(&mut conn)
                    .await
            })
            .await
        }))
    });
    for result in futures::future::join_all(tasks).await {
        result.unwrap().unwrap();
    }
    assert_eq!(server.cli(&["get", "n"]), "40");
}

#[tokio::test]
async fn a_reset_keeps_the_url_s_database_protocol_and_login_without_reset() {
    let server = RedisServer::start_with_user("ann", "secret");
    server.cli(&["acl", "setuser", "ann", "-reset"]);
    server.cli(&["acl", "setuser", "bob", "on", ">other", "+@all"]);
    let pool = one(&format!("{}/3?protocol=resp3", server.url()));
    let fields = ["name", "flags", "db", "sub", "multi", "user", "resp"];
    let clean = "name= flags=N db=3 sub=0 multi=-1 user=ann resp=3";
    let cases: [(&[&str], bool); 7] = [
        (&["SELECT 5", "CLIENT SETNAME mine"], true),
        (&["WATCH k", "SET k 1"], true),
        (&["MULTI", "SET never 1"], true),
        (&["MULTI", "SELECT 5", "EXEC"], true),
        (&["AUTH bob other"], false),
        (&["HELLO 2"], false),
        (&["CLIENT TRACKING on"], false),
    ];
    for (commands, is_kept) in cases {
        let id = next_owner_sees(&pool, &["id"]).await;
        let mut conn = pool.conn().await.unwrap();
        for command in commands {
            send(&mut conn, command).await.unwrap();
        }
        drop(conn);
        assert_eq!(next_owner_sees(&pool, &fields).await, clean, "after {commands:?}");
        assert_eq!(next_owner_sees(&pool, &["id"]).await == id, is_kept, "after {commands:?}");
    }
    assert_eq!(server.cli(&["-n", "3", "exists", "never"]), "0");
}

#[tokio::test]
async fn a_reset_that_the_server_refuses_is_made_by_reconnecting() {
    let server = RedisServer::start_with_user("ann", "secret");
    server.cli(&["acl", "setuser", "ann", "-discard", "-ping"]);
    let pool = one(&server.url());
    send(&mut pool.conn().await.unwrap(), "MULTI").await.unwrap();
    assert_eq!(next_owner_sees(&pool, &["multi"]).await, "multi=-1");
}

#[tokio::test]
async fn a_blocking_command_outlasts_the_crate_s_response_timeout() {
    let server = RedisServer::start();
    let pool = one(&server.url());
    let mut conn = pool.conn().await.unwrap();
    assert_eq!(conn.blpop("jobs", 0.8).await, Ok(None::<(String, String)>));
}

#[tokio::test]
async fn a_dropped_blpop_does_not_swallow_a_later_push() {
    let server = RedisServer::start();
    let pool = one(&server.url());
    let mut conn = pool.conn().await.unwrap();
    let mut in_pipeline = pipe();
    in_pipeline.blpop("jobs", 0.0);
    // The push blocks this thread, so no task of the pool's runs between it and the drop.
    drop_at(until_blocked_are(1, &server), conn.blpop::<_, ()>("jobs", 0.0)).await;
    server.cli(&["rpush", "jobs", "first"]);
    assert_eq!(conn.lpop("jobs", None).await, Ok("first".to_owned()));
    drop_at(until_blocked_are(1, &server), in_pipeline.exec_async(&mut conn)).await;
    server.cli(&["rpush", "jobs", "second"]);
    assert_eq!(conn.lpop("jobs", None).await, Ok("second".to_owned()));
}

#[tokio::test]
async fn a_dropped_blpop_stops_on_a_unix_socket_too() {
    let (server, dir) = (RedisServer::start(), tempfile::tempdir().unwrap());
    let (path, address) = (dir.path().join("redis.sock"), loopback(server.port()));
    let listener = UnixListener::bind(&path).unwrap();
    tokio::spawn(async move {
        while let Ok((mut near, _)) = listener.accept().await {
            let mut far = TcpStream::connect(address).await.unwrap();
            tokio::spawn(async move { tokio::io::copy_bidirectional(&mut near, &mut far).await });
        }
    });
    let pool = one(&format!("unix://{}", path.display()));
    let mut conn = pool.conn().await.unwrap();
    drop_at(until_blocked_are(1, &server), conn.blpop::<_, ()>("jobs", 0.0)).await;
    until_blocked_are(0, &server).await;
    assert_eq!(conn.rpush("jobs", "job").await, Ok(1));
}

#[tokio::test]
async fn a_watch_that_was_lost_is_an_error_and_errors_are_the_crate_s_own() {
    let server = RedisServer::start();
    let pool = one(&server.url());
    let mut conn = pool.conn().await.unwrap();
    send(&mut conn, "SET k text").await.unwrap();
    assert_eq!(send(&mut conn, "LPOP k").await.unwrap_err().code(), Some("WRONGTYPE"));
    send(&mut conn, "WATCH k").await.unwrap();
    server.cli(&["client", "kill", "type", "normal"]);
    assert!(send(&mut conn, "GET k").await.unwrap_err().is_io_error());
    let error = pipe().atomic().set("k", 1).exec_async(&mut conn).await.unwrap_err();
    assert_eq!(pool_error(&error).map(scopepool::Error::kind), Some(ErrorKind::SessionLost));
}

#[tokio::test]
async fn a_demoted_server_s_connections_are_retired() {
    let (server, nobody) = (RedisServer::start(), Port::reserve());
    let pool = one(&server.url());
    let before = next_owner_sees(&pool, &["id"]).await;
    server.cli(&["replicaof", "127.0.0.1", &nobody.number().to_string()]);
    let error = send(&mut pool.conn().await.unwrap(), "SET k 1").await.unwrap_err();
    assert_eq!(error.code(), Some("READONLY"));
    assert_ne!(next_owner_sees(&pool, &["id"]).await, before);
}

#[tokio::test]
async fn a_bad_login_is_rejected_and_the_password_never_shows() {
    for url in ["redis://:hunter2@h:port", "http://:hunter2@h", "redis://:hunter2@h/first"] {
        let error = Redis::from_url(url).unwrap_err();
        assert!(error.kind() == ErrorKind::Config && !format!("{error:?}").contains("hunter2"));
    }
    let server = RedisServer::start_with_password("hunter2");
    let bare = format!("redis://127.0.0.1:{}", server.port());
    for url in [server.url().replace("hunter2", "hunter22"), bare, server.url() + "/99"] {
        let pool = one(&url);
        let error = pool.ready().await;
        assert_eq!(error.as_ref().unwrap_err().kind(), ErrorKind::Rejected);
        assert!(!format!("{error:?} {:?}", pool.driver()).contains("hunter2"));
    }
}
