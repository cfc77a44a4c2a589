//! Redis's errors, addresses and sockets.

use scopepool::driver::Usage;
use scopepool::redis::redis::io::tcp::TcpSettings;
use scopepool::redis::redis::{AsyncCommands, Client, IntoConnectionInfo, RedisError, cmd, pipe};
use scopepool::redis::{Redis, RedisConnection};
use scopepool::{Driver, ErrorKind, Pool};
use server_tests::port::Port;
use server_tests::redis::RedisServer;
use std::time::Duration;

use crate::support::{builder, drop_at, pool, until};

fn one(url: &str) -> Pool<Redis> {
    pool(Redis::from_url(url).unwrap(), 1)
}

async fn id<D: Driver<Connection = RedisConnection, Error = RedisError>>(pool: &Pool<D>) -> i64 {
    pool.run(async |raw| cmd("CLIENT").arg("ID").query_async(raw).await).await.unwrap()
}

fn demote(server: &RedisServer) -> Port {
    let nobody = Port::reserve();
    server.cli(&["replicaof", "127.0.0.1", &nobody.number().to_string()]);
    nobody
}

#[tokio::test]
async fn a_reply_of_the_wrong_type_keeps_its_connection() {
    let server = RedisServer::start();
    let pool = one(&server.url());
    let before = id(&pool).await;
    let error = pool.run(async |raw| raw.get::<_, String>("missing").await).await.unwrap_err();
    assert_eq!((error.kind(), id(&pool).await), (ErrorKind::Statement, before), "{error}");
}

#[tokio::test]
async fn a_missing_or_needless_password_is_rejected_and_never_shown() {
    let (locked, open) = (RedisServer::start_with_password("hunter2"), RedisServer::start());
    let (locked, open) =
        (format!("127.0.0.1:{}", locked.port()), format!("127.0.0.1:{}", open.port()));
    for address in [
        format!("{locked}/2"),
        format!("{locked}?protocol=resp3"),
        format!("hunter2@{locked}"),
        format!(":hunter2@{open}"),
    ] {
        let driver = Redis::from_url(&format!("redis://{address}")).unwrap();
        let pool = builder(driver, 1).checkout_timeout(Duration::from_secs(5)).build().unwrap();
        let error = pool.ready().await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Rejected, "{address}: {error}");
        assert!(!format!("{error:?} {:?}", pool.driver()).contains("hunter2"), "{address}");
    }
    for url in ["redis://hunter2:1#a@host", "redis://hunter2?a@host", "redis://hunter2/a@host"] {
        assert!(!format!("{:?}", Redis::from_url(url)).contains("hunter2"), "{url}");
    }
}

#[tokio::test]
async fn a_pipeline_retires_a_demoted_server_and_a_pool_for_a_replica_is_left_alone() {
    for is_atomic in [true, false] {
        let server = RedisServer::start();
        let writer = one(&server.url());
        let (before, _nobody) = (id(&writer).await, demote(&server));
        let mut write = pipe();
        if is_atomic {
            write.atomic();
        }
        write.set("k", 1).exec_async(&mut writer.conn().await.unwrap()).await.unwrap_err();
        assert_ne!(id(&writer).await, before);

        let reader = one(&server.url());
        let before = id(&reader).await;
        write.exec_async(&mut reader.conn().await.unwrap()).await.unwrap_err();
        reader.conn().await.unwrap().set::<_, _, ()>("k", 1).await.unwrap_err();
        assert_eq!(id(&reader).await, before);
    }
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn the_clients_tcp_settings_reach_its_socket() {
    let server = RedisServer::start();
    let keepalive = socket2::TcpKeepalive::new().with_time(Duration::from_secs(600));
    let info = server.url().into_connection_info().unwrap();
    let client =
        Client::open(info.set_tcp_settings(TcpSettings::default().set_keepalive(keepalive)));
    let pool = pool(Redis::from_client(client.unwrap()), 1);
    pool.ready().await.unwrap();
    // The kernel lists each socket's peer and, as timer 02, its keepalive.
    let peer = format!(":{:04X}", server.port());
    until(|| {
        let sockets = std::fs::read_to_string("/proc/net/tcp").unwrap();
        let mut sockets = sockets.lines().map(|line| Vec::from_iter(line.split_whitespace()));
        sockets.any(|fields| {
            fields[2].ends_with(&peer) && fields[3] == "01" && fields[5].starts_with("02")
        })
    })
    .await;
}

/// It forwards `ping` to a driver that has none.
struct Wrapper(crate::redis_probes::Forgetful);

impl Driver for Wrapper {
    type Connection = RedisConnection;
    type Error = RedisError;

    async fn connect(&self) -> Result<RedisConnection, RedisError> {
        self.0.connect().await
    }

    fn ping(
        &self,
        connection: &mut RedisConnection,
    ) -> Option<impl Future<Output = Result<(), RedisError>>> {
        self.0.ping(connection)
    }

    fn reset(
        &self,
        connection: &mut RedisConnection,
        usage: Usage,
    ) -> Option<impl Future<Output = Result<(), RedisError>>> {
        self.0.reset(connection, usage)
    }
}

#[tokio::test]
async fn a_ping_that_is_only_forwarded_does_not_vouch_for_a_dropped_call() {
    let server = RedisServer::start();
    let inner = crate::redis_probes::Forgetful(Redis::from_url(&server.url()).unwrap());
    let pool = pool(Wrapper(inner), 1);
    let (before, (sent, is_sent)) = (id(&pool).await, tokio::sync::oneshot::channel());
    let halfway = pool.run(async |raw| {
        sent.send(cmd("PING").exec_async(raw).await).unwrap();
        std::future::pending::<Result<(), RedisError>>().await
    });
    drop_at(async { is_sent.await.unwrap().unwrap() }, halfway).await;
    assert_ne!(id(&pool).await, before);
}

#[test]
fn a_parameter_that_asks_for_tls_is_not_dropped() {
    for parameter in ["ssl=true", "tls", "ssl_cert_reqs=required"] {
        let error = Redis::from_url(&format!("redis://localhost/0?{parameter}")).unwrap_err();
        assert!(error.to_string().contains("rediss://"), "{error}");
    }
    Redis::from_url("redis://localhost/0?ssl=false").unwrap();
    let pinned = Redis::from_url("rediss://localhost?ssl_ca_certs=/ca.pem").unwrap_err();
    assert!(pinned.to_string().contains("from_client"), "{pinned}");
}
