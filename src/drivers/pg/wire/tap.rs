//! The stream under tokio-postgres and above TLS, which takes every byte through the wire.

use super::SharedWire;
use super::relay::Relay;
use bytes::{Buf, BytesMut};
use futures::FutureExt;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Sleep, sleep};

/// How much of the client's is taken before the socket has had it.
const WRITE_AHEAD: usize = 64 << 10;
/// How long the server has to close its end after the client's goodbye.
const LINGER: Duration = Duration::from_millis(500);

pub(crate) struct Tap<S> {
    pub(crate) stream: S,
    pub(super) wire: SharedWire,
    relay: Option<Box<Relay>>,
    /// Taken from the wire, so that its lock is not held during a write.
    sending: BytesMut,
    pub(super) inbox: Vec<u8>,
    /// How much of `inbox` the client has had.
    delivered: usize,
    linger: Option<Pin<Box<Sleep>>>,
}

impl<S: AsyncRead + AsyncWrite + Unpin> Tap<S> {
    pub(crate) fn new(stream: S, wire: SharedWire) -> Self {
        Self {
            stream,
            wire,
            relay: None,
            sending: BytesMut::new(),
            inbox: Vec::new(),
            delivered: 0,
            linger: None,
        }
    }

    /// The server closes its end only as its process exits, and until then counts it toward its limits.
    fn poll_server_gone(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let mut unread = [0; 256];
        while self.linger.get_or_insert_with(|| Box::pin(sleep(LINGER))).poll_unpin(cx).is_pending()
        {
            let mut unread = ReadBuf::new(&mut unread);
            let read = ready!(Pin::new(&mut self.stream).poll_read(cx, &mut unread));
            if read.is_err() || unread.filled().is_empty() {
                break;
            }
        }
        Poll::Ready(())
    }

    pub(super) fn poll_socket(
        &mut self,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let read = Pin::new(&mut self.stream).poll_read(cx, buffer);
        if read.is_pending() {
            self.wire.lock().pulse.is_starved = true;
        }
        read
    }

    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        loop {
            if self.sending.is_empty() {
                std::mem::swap(&mut self.sending, &mut self.wire.lock().out);
            }
            if self.sending.is_empty() {
                return Pin::new(&mut self.stream).poll_flush(cx);
            }
            match ready!(Pin::new(&mut self.stream).poll_write(cx, &self.sending))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => self.sending.advance(written),
            }
        }
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncRead for Tap<S> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let (this, start) = (self.get_mut(), buffer.filled().len());
        while this.delivered == this.inbox.len() && buffer.remaining() > 0 {
            this.inbox.clear();
            this.delivered = 0;
            if let Some(mut relay) = this.relay.take().or_else(|| this.wire.lock().relay.take()) {
                let relayed = relay.poll(this, cx);
                this.relay = Some(relay);
                ready!(relayed)?;
                break;
            }
            let read = ready!(this.poll_socket(cx, buffer));
            let (mut wire, bytes) = (this.wire.lock(), &buffer.filled()[start..]);
            let is_over = bytes.is_empty();
            wire.receive(bytes, &mut this.inbox)?;
            buffer.set_filled(start);
            if is_over && this.inbox.is_empty() {
                return Poll::Ready(read);
            }
        }
        let rest = &this.inbox[this.delivered..];
        let piece = &rest[..rest.len().min(buffer.remaining())];
        buffer.put_slice(piece);
        this.delivered += piece.len();
        Poll::Ready(Ok(()))
    }
}

/// The wire's own messages go out with a flush, which the client does whenever it has read.
impl<S: AsyncRead + AsyncWrite + Unpin> AsyncWrite for Tap<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        if self.wire.lock().out.len() >= WRITE_AHEAD {
            ready!(self.as_mut().poll_flush(cx))?;
        }
        let mut wire = self.wire.lock();
        let taken = wire.send(&bytes[..bytes.len().min(WRITE_AHEAD)])?;
        if taken > 0 || bytes.is_empty() {
            return Poll::Ready(Ok(taken));
        }
        wire.writer = Some(cx.waker().clone());
        drop(wire);
        ready!(self.poll_flush(cx))?;
        Poll::Pending
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let sent = self.poll_send(cx)?;
        let mut wire = self.wire.lock();
        wire.is_blocked = sent.is_pending();
        wire.check()?;
        sent.map(Ok)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.as_mut().poll_flush(cx))?;
        ready!(self.poll_server_gone(cx));
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
