//! A socket to which sqlx connects in place of the server's.
//!
//! It serves one connect and is gone after it. The client must send a secret that only this process
//! knows, as its user name, and on a Unix socket must also be this process.

use crate::drivers::pg::wire::{Socket, reply};
use futures::StreamExt;
use futures::future::{Either, pending, select};
use futures::stream::FuturesUnordered;
use postgres_protocol::message::backend::{
    AUTHENTICATION_TAG, PARAMETER_STATUS_TAG, READY_FOR_QUERY_TAG,
};
use socket2::SockRef;
use sqlx_postgres::{PgConnectOptions, PgSslMode};
use std::collections::HashMap;
use std::io;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::pin::pin;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
#[cfg(unix)]
use tokio::net::{UnixListener, UnixStream};
use uuid::Uuid;

/// The server's own limit for a StartupMessage.
const LONGEST_STARTUP: usize = 10_000;
/// How many clients may be slow to say who they are before the next one has to wait.
const MOST_UNKNOWN: usize = 64;
/// sqlx puts it into the name of a Unix socket.
#[cfg(unix)]
const PORT: u16 = 1;

#[derive(Clone, Copy, Debug)]
#[allow(dead_code, reason = "each system uses one kind")]
pub(super) enum Kind {
    /// A Unix socket that has no file, which only Linux offers.
    #[cfg(unix)]
    Abstract,
    #[cfg(unix)]
    File,
    Loopback,
}

impl Kind {
    pub(super) const BEST: Self = cfg_select! {
        any(target_os = "linux", target_os = "android") => Self::Abstract,
        unix => Self::File,
        _ => Self::Loopback,
    };
}

pub(super) struct Endpoint {
    listener: Listener,
    secret: String,
    /// What has the socket's file, if there is one.
    directory: Option<PathBuf>,
}

enum Listener {
    #[cfg(unix)]
    Unix(UnixListener),
    Tcp(TcpListener),
}

/// What a StartupMessage asks for.
pub(super) type Parameters = HashMap<String, String>;

/// sqlx's connection, which waits for the answer to its login.
pub(super) struct Caller {
    socket: Box<dyn Socket>,
    pub(super) parameters: Parameters,
}

impl Endpoint {
    /// Also returns `options` as changed to lead here.
    pub(super) async fn open(
        kind: Kind,
        options: PgConnectOptions,
    ) -> io::Result<(Self, PgConnectOptions)> {
        let secret = Uuid::new_v4().simple().to_string();
        let options = options.username(&secret).ssl_mode(PgSslMode::Disable);
        let (listener, directory, options) = match kind {
            #[cfg(unix)]
            Kind::Abstract => {
                let name = format!("\0scopepool-{}", Uuid::new_v4().simple());
                let listener = UnixListener::bind(format!("{name}/.s.PGSQL.{PORT}"))?;
                (Listener::Unix(listener), None, options.socket(name).port(PORT))
            }
            #[cfg(unix)]
            Kind::File => {
                use std::os::unix::fs::DirBuilderExt;
                // A socket's path may have only about a hundred bytes.
                let name = format!("scopepool-{:x}", Uuid::new_v4().as_u64_pair().1);
                let directory = std::env::temp_dir().join(name);
                std::fs::DirBuilder::new().mode(0o700).create(&directory)?;
                let listener = UnixListener::bind(directory.join(format!(".s.PGSQL.{PORT}")))
                    .inspect_err(|_| drop(std::fs::remove_dir(&directory)))?;
                let options = options.socket(&directory).port(PORT);
                (Listener::Unix(listener), Some(directory), options)
            }
            Kind::Loopback => {
                let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
                let port = listener.local_addr()?.port();
                let options = options.host("localhost").hostaddr(Ipv4Addr::LOCALHOST).port(port);
                (Listener::Tcp(listener), None, options)
            }
        };
        Ok((Self { listener, secret, directory }, options))
    }

    /// Waits for the one client that knows the secret. Any other is closed with no answer.
    pub(super) async fn accept(self) -> io::Result<Caller> {
        let mut unknown = FuturesUnordered::new();
        loop {
            let (has_room, has_any) = (unknown.len() < MOST_UNKNOWN, !unknown.is_empty());
            let arrival =
                async { if has_room { self.listener.accept().await } else { pending().await } };
            let login = async { if has_any { unknown.next().await } else { pending().await } };
            let socket = match select(pin!(login), pin!(arrival)).await {
                Either::Left((Some(Ok(caller)), _)) if self.expects(&caller) => return Ok(caller),
                Either::Left(_) => continue,
                Either::Right((socket, _)) => socket?,
            };
            unknown.push(Caller::read(socket));
        }
    }

    fn expects(&self, caller: &Caller) -> bool {
        caller.parameters.get("user") == Some(&self.secret)
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        if let Some(directory) = &self.directory {
            drop(std::fs::remove_dir_all(directory));
        }
    }
}

impl Listener {
    async fn accept(&self) -> io::Result<Box<dyn Socket>> {
        match self {
            #[cfg(unix)]
            Self::Unix(listener) => loop {
                let (socket, _) = listener.accept().await?;
                let peer = socket.peer_cred().map(|peer| peer.pid());
                // Some systems do not name the process, and there the directory keeps others out.
                if peer.is_ok_and(|pid| pid.is_none_or(|it| it as u32 == std::process::id())) {
                    return Ok(Box::new(socket));
                }
            },
            Self::Tcp(listener) => {
                let (socket, _) = listener.accept().await?;
                socket.set_nodelay(true)?;
                Ok(Box::new(socket))
            }
        }
    }
}

impl Caller {
    async fn read(mut socket: Box<dyn Socket>) -> io::Result<Self> {
        // The length counts itself and the protocol's version.
        let (length, _version) = (socket.read_u32().await? as usize, socket.read_u32().await?);
        let length = length.checked_sub(8).filter(|&length| length <= LONGEST_STARTUP);
        let mut pairs = vec![0; length.ok_or(io::ErrorKind::InvalidData)?];
        socket.read_exact(&mut pairs).await?;
        let mut texts = pairs.split(|&byte| byte == 0).map(|it| String::from_utf8_lossy(it).into());
        let parameters = std::iter::from_fn(|| texts.next().zip(texts.next())).collect();
        Ok(Self { socket, parameters })
    }

    /// Tells sqlx that it has logged in to a server that reports these parameters.
    pub(super) async fn admit(
        mut self,
        parameters: &[(&str, String)],
    ) -> io::Result<Box<dyn Socket>> {
        let mut greeting = Vec::new();
        reply(AUTHENTICATION_TAG, &[0; 4], &mut greeting);
        for (name, value) in parameters {
            reply(PARAMETER_STATUS_TAG, format!("{name}\0{value}\0").as_bytes(), &mut greeting);
        }
        reply(READY_FOR_QUERY_TAG, b"I", &mut greeting);
        self.socket.write_all(&greeting).await?;
        Ok(self.socket)
    }
}

#[cfg(unix)]
impl Socket for UnixStream {
    fn raw(&self) -> SockRef<'_> {
        self.into()
    }
}

impl Socket for TcpStream {
    fn raw(&self) -> SockRef<'_> {
        self.into()
    }
}

#[cfg(all(test, target_os = "linux"))]
#[path = "endpoint_tests.rs"]
mod tests;
