//! Opens sockets, and hands them to tokio-postgres as one type.

use std::convert::Infallible;
use std::future::{Ready, ready};
use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures::TryFutureExt;
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio_postgres::Config;
use tokio_postgres::tls::{ChannelBinding, TlsConnect, TlsStream};

use crate::BoxError;
use crate::driver::BoxFuture;
use crate::drivers::defaults;
use crate::drivers::pg::wire::Tap;

/// A byte stream to a server, encrypted or not.
pub(super) trait Transport: AsyncRead + AsyncWrite + Send + Unpin {
    /// What ties a SCRAM login to this stream's certificate.
    fn binding(&self) -> ChannelBinding {
        ChannelBinding::none()
    }
}

impl Transport for TcpStream {}

#[cfg(unix)]
impl Transport for tokio::net::UnixStream {}

/// One that the user has supplied.
impl<S: AsyncRead + AsyncWrite + Send> Transport for Pin<Box<S>> {}

impl Transport for Tap<Stream> {
    fn binding(&self) -> ChannelBinding {
        self.stream.channel_binding()
    }
}

/// Any transport. Were it a mere alias, the compiler could not prove `Send` of
/// the futures that hold it.
pub(crate) struct Stream(Box<dyn Transport>);

impl Stream {
    pub(super) fn new(transport: impl Transport + 'static) -> Self {
        Self(Box::new(transport))
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}

impl TlsStream for Stream {
    fn channel_binding(&self) -> ChannelBinding {
        self.0.binding()
    }
}

/// Stands in for tokio-postgres's TLS handshake on a stream that has had its own.
pub(super) struct AlreadyNegotiated;

impl TlsConnect<Stream> for AlreadyNegotiated {
    type Stream = Stream;
    type Error = Infallible;
    type Future = Ready<Result<Stream, Infallible>>;

    fn connect(self, stream: Stream) -> Self::Future {
        ready(Ok(stream))
    }
}

/// Opens a stream to a host and a port, in place of a socket.
pub(crate) type StreamHook =
    Arc<dyn Fn(String, u16) -> BoxFuture<'static, Result<Stream, BoxError>> + Send + Sync>;

pub(crate) fn stream_hook<F, Fut, S>(open: F) -> StreamHook
where
    F: Fn(String, u16) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = Result<S, BoxError>> + Send + 'static,
    S: AsyncRead + AsyncWrite + Send + 'static,
{
    Arc::new(move |host, port| {
        Box::pin(open(host, port).map_ok(|stream| Stream::new(Box::pin(stream))))
    })
}

pub(super) enum Address {
    Hook(StreamHook, (String, u16)),
    Tcp(SocketAddr),
    #[cfg(unix)]
    Unix(std::path::PathBuf),
}

impl Address {
    pub(super) async fn open(&self, config: &Config) -> io::Result<Stream> {
        match self {
            Self::Hook(open, (host, port)) => {
                open(host.clone(), *port).await.map_err(io::Error::other)
            }
            Self::Tcp(address) => {
                let socket = TcpStream::connect(address).await?;
                tune(&socket, config)?;
                Ok(Stream::new(socket))
            }
            #[cfg(unix)]
            Self::Unix(path) => Ok(Stream::new(tokio::net::UnixStream::connect(path).await?)),
        }
    }
}

fn tune(socket: &TcpStream, config: &Config) -> io::Result<()> {
    socket.set_nodelay(true)?;
    let socket = SockRef::from(socket);
    #[cfg(any(target_os = "linux", target_os = "android"))]
    socket.set_tcp_user_timeout({
        let default = config.get_keepalives().then_some(defaults::USER_TIMEOUT);
        config.get_tcp_user_timeout().copied().or(default)
    })?;
    if config.get_keepalives() {
        // A `Config` cannot tell its own default of two hours from a choice.
        let idle = Some(config.get_keepalives_idle())
            .filter(|it| *it != Config::new().get_keepalives_idle());
        let retries = config.get_keepalives_retries().filter(|it| *it > 0);
        socket.set_tcp_keepalive(&defaults::keepalive(
            idle,
            config.get_keepalives_interval(),
            retries,
        ))?;
    }
    Ok(())
}
