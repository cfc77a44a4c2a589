//! The socket under a connection, and hanging it up from outside.
//!
//! Hanging up is how a blocked command is stopped. Unlike `CLIENT UNBLOCK`, it needs no privilege
//! and cannot reach another client.

use crate::driver::{Activity, BoxFuture, Remote, Traffic};
use crate::drivers::defaults;
use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::{AsyncConnectionConfig, Client, ConnectionAddr, RedisResult};
use socket2::SockRef;
use std::io;
use std::net::Shutdown;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use tokio::net::TcpStream;
use tokio::task::AbortHandle;

/// Dropping it closes the socket.
struct Wire {
    client: MultiplexedConnection,
    /// `None` if the crate dialled. It then closes the socket soon after the last request is dropped.
    socket: Option<Socket>,
}

struct Socket {
    duplicate: std::net::TcpStream,
    io: AbortHandle,
}

impl Drop for Socket {
    fn drop(&mut self) {
        // It fails only if the socket is closed already.
        drop(self.duplicate.shutdown(Shutdown::Both));
        self.io.abort();
    }
}

impl Wire {
    async fn dial(client: &Client) -> RedisResult<Self> {
        // The pool has deadlines of its own, and a blocking command has none.
        let config =
            AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        let info = client.get_connection_info();
        let ConnectionAddr::Tcp(host, port) = info.addr() else {
            let client = client.get_multiplexed_async_connection_with_config(&config).await?;
            return Ok(Self { client, socket: None });
        };
        let stream = TcpStream::connect((host.as_str(), *port)).await?.into_std()?;
        tune(&stream, info.tcp_settings())?;
        let duplicate = stream.try_clone()?;
        let stream = TcpStream::from_std(stream)?;
        let (client, io) =
            MultiplexedConnection::new_with_config(info.redis_settings(), stream, config).await?;
        let io = tokio::spawn(io).abort_handle();
        Ok(Self { client, socket: Some(Socket { duplicate, io }) })
    }
}

/// The crate has no getter for the linger time, and cannot tell `nodelay` turned off from its default.
fn tune(stream: &std::net::TcpStream, settings: &TcpSettings) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let socket = SockRef::from(stream);
    #[cfg(any(target_os = "android", target_os = "fuchsia", target_os = "linux"))]
    socket.set_tcp_user_timeout(settings.user_timeout().or(Some(defaults::USER_TIMEOUT)))?;
    socket.set_tcp_keepalive(settings.keepalive().unwrap_or(&defaults::keepalive(None, None, None)))
}

/// A connection's place for its wire, which is empty once it has been hung up.
#[derive(Default)]
pub(super) struct Line {
    wire: Mutex<Option<Wire>>,
    pub(super) is_awaited: AtomicBool,
    /// The name of the owner's latest command, or of a pipeline's first.
    pub(super) latest: Mutex<Vec<u8>>,
}

impl Line {
    /// Replaces any wire that it had, and never has two.
    pub(super) async fn dial(&self, client: &Client) -> RedisResult<()> {
        self.hang_up();
        let wire = Wire::dial(client).await?;
        *self.wire.lock() = Some(wire);
        Ok(())
    }

    pub(super) fn client(&self) -> RedisResult<MultiplexedConnection> {
        let client = self.wire.lock().as_ref().map(|wire| wire.client.clone());
        client.ok_or_else(|| io::Error::from(io::ErrorKind::NotConnected).into())
    }

    pub(super) fn hang_up(&self) {
        *self.wire.lock() = None;
    }

    pub(super) fn is_closed(&self) -> bool {
        let has_ended = |socket: &Socket| socket.io.is_finished();
        self.wire.lock().as_ref().is_none_or(|wire| wire.socket.as_ref().is_some_and(has_ended))
    }
}

impl Remote for Weak<Line> {
    fn cut(&self) -> BoxFuture<'_, ()> {
        self.upgrade().inspect(|line| line.hang_up());
        Box::pin(async {})
    }

    fn activity(&self) -> Activity {
        let is_awaited = self.upgrade().is_some_and(|line| line.is_awaited.load(Ordering::Relaxed));
        Activity {
            traffic: if is_awaited { Traffic::Awaiting } else { Traffic::Quiet },
            ..Activity::default()
        }
    }

    fn statement(&self) -> Option<String> {
        let name = String::from_utf8_lossy(&self.upgrade()?.latest.lock()).into_owned();
        (!name.is_empty()).then_some(name)
    }
}

/// Hangs up if any clone of it is dropped while it is armed. That happens within the drop, so
/// nothing that the caller pushes afterwards goes to the command that it gave up.
#[derive(Clone, Default)]
pub(super) struct Tripwire(Arc<Mutex<Option<Arc<Line>>>>);

impl Tripwire {
    pub(super) async fn around<T>(self, line: &Arc<Line>, request: impl Future<Output = T>) -> T {
        *self.0.lock() = Some(line.clone());
        let reply = request.await;
        *self.0.lock() = None;
        reply
    }
}

impl Drop for Tripwire {
    fn drop(&mut self) {
        // Under the lock, so that the request cannot end and the line go to another meanwhile.
        let mut armed = self.0.lock();
        if let Some(line) = armed.take() {
            line.hang_up();
        }
    }
}
