//! Passes bytes between a guest's socket and the wire, each way only as fast as they are taken.

use super::guest::Copy;
use super::{Tap, script};
use postgres_protocol::message::backend::{NOTIFICATION_RESPONSE_TAG, READY_FOR_QUERY_TAG};
use socket2::SockRef;
use std::io;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

const REQUEST_BUFFER: usize = 16 << 10;
const REPLY_BUFFER: usize = 64 << 10;
/// The body of a notification, which sqlx reads and ignores.
const PADDING: [u8; 4 << 10] = [0; _];

/// The wire's end of the guest's connection.
pub(crate) trait Socket: AsyncRead + AsyncWrite + Send + Unpin {
    fn raw(&self) -> SockRef<'_>;
}

pub(crate) struct Relay {
    /// `None` once the guest has closed it. Dropping the host's client then has it say goodbye.
    guest: Option<(Box<dyn Socket>, tokio_postgres::Client)>,
    requests: Box<[u8]>,
    /// The part of `requests` that the wire has yet to take.
    untaken: Range<usize>,
    scratch: Box<[u8]>,
    replies: Vec<u8>,
    /// How much of `replies` the guest's socket has taken.
    delivered: usize,
    /// How much padding has followed the COPY that has just ended.
    padded: usize,
    is_server_gone: bool,
}

impl Relay {
    pub(crate) fn new(socket: Box<dyn Socket>, host: tokio_postgres::Client) -> Self {
        Self {
            guest: Some((socket, host)),
            requests: vec![0; REQUEST_BUFFER].into(),
            untaken: 0..0,
            scratch: vec![0; REPLY_BUFFER].into(),
            replies: Vec::new(),
            delivered: 0,
            padded: 0,
            is_server_gone: false,
        }
    }

    /// Relays until the tap has something for the host, or the server has closed its end. The host
    /// flushes the tap afterwards.
    pub(super) fn poll<S: AsyncRead + AsyncWrite + Unpin>(
        &mut self,
        tap: &mut Tap<S>,
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<()>> {
        self.take_new_guest(tap);
        while tap.inbox.is_empty() {
            if self.poll_deliver(cx).is_ready() {
                if self.is_server_gone {
                    break;
                } else if self.end_copy(tap)? || self.poll_server(tap, cx)?.is_ready() {
                    continue;
                }
            }
            ready!(self.poll_guest(tap, cx))?;
        }
        Poll::Ready(Ok(()))
    }

    fn take_new_guest<S>(&mut self, tap: &Tap<S>) -> bool {
        let new = tap.wire.lock().guest.as_mut().and_then(|guest| guest.socket.take());
        new.zip(self.guest.as_mut()).map(|(new, (socket, _))| *socket = new).is_some()
    }

    fn poll_deliver(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        while let Some((socket, _)) = &mut self.guest
            && self.delivered < self.replies.len()
            // If it has closed, the next read says so.
            && let Ok(written @ 1..) =
                ready!(Pin::new(socket).poll_write(cx, &self.replies[self.delivered..]))
        {
            self.delivered += written;
        }
        self.replies.clear();
        self.delivered = 0;
        Poll::Ready(())
    }

    fn poll_server<S: AsyncRead + AsyncWrite + Unpin>(
        &mut self,
        tap: &mut Tap<S>,
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<()>> {
        let mut bytes = ReadBuf::new(&mut self.scratch);
        // An error leaves it empty, as the end of the stream does.
        drop(ready!(tap.poll_socket(cx, &mut bytes)));
        self.is_server_gone = bytes.filled().is_empty();
        let wire = &mut *tap.wire.lock();
        wire.receive(bytes.filled(), &mut self.replies)?;
        if let Some(guest) = &mut wire.guest {
            tap.inbox.append(&mut guest.notices);
            if guest.is_bypassed {
                guest.unheard.append(&mut self.replies);
                guest.is_bypassed = guest.bypass_outcome().is_none();
            }
        }
        Poll::Ready(Ok(()))
    }

    fn poll_guest<S: AsyncRead + AsyncWrite + Unpin>(
        &mut self,
        tap: &mut Tap<S>,
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<()>> {
        let Some((socket, _)) = &mut self.guest else { return Poll::Pending };
        if self.untaken.is_empty() {
            let mut bytes = ReadBuf::new(&mut self.requests);
            drop(ready!(Pin::new(socket).poll_read(cx, &mut bytes)));
            self.untaken = 0..bytes.filled().len();
        }
        if self.untaken.is_empty() {
            if self.take_new_guest(tap) {
                return Poll::Ready(Ok(()));
            }
            self.guest = None;
            // In the middle of a message there is no way to say goodbye.
            let is_tidy = tap.wire.lock().is_between_requests();
            return Poll::Ready(is_tidy.then_some(()).ok_or(io::ErrorKind::UnexpectedEof.into()));
        }
        let bytes = &self.requests[self.untaken.clone()];
        self.untaken.start += ready!(Pin::new(&mut *tap).poll_write(cx, bytes))?;
        if let Some(guest) = &mut tap.wire.lock().guest {
            self.replies.append(&mut guest.echoed);
        }
        Poll::Ready(Ok(()))
    }

    /// Queues what follows a COPY, and says whether there was any.
    ///
    /// Only a guest that still waits for the COPY reads more padding than its socket holds, with no
    /// new request. So only that one gets the ReadyForQuery.
    fn end_copy<S>(&mut self, tap: &Tap<S>) -> io::Result<bool> {
        let wire = &mut *tap.wire.lock();
        let is_answered = wire.unanswered() == 0;
        let guest = wire.guest.as_mut().filter(|guest| guest.copy == Copy::Ended && is_answered);
        let (Some(guest), Some((socket, _))) = (guest, &self.guest) else { return Ok(false) };
        if self.padded < 4 * socket.raw().send_buffer_size()? {
            while self.replies.len() < REPLY_BUFFER {
                script::reply(NOTIFICATION_RESPONSE_TAG, &PADDING, &mut self.replies);
            }
            self.padded += self.replies.len();
            return Ok(true);
        }
        // The runtime may not have heard of a request yet, so the system is asked.
        if !self.untaken.is_empty() || socket.raw().peek(&mut [MaybeUninit::uninit()]).is_ok() {
            return Ok(false);
        }
        script::reply(READY_FOR_QUERY_TAG, &[wire.heard.status() as u8], &mut self.replies);
        guest.copy = Copy::None;
        self.padded = 0;
        Ok(true)
    }
}
