//! A stream that follows the server's messages as they go by, above TLS.
//!
//! It changes one byte. tokio-postgres sends a Sync at each end of a `copy_in`, and counts on the server
//! to ignore the first. If the COPY fails early, the server answers both, and every later reply goes
//! to the wrong request. So the first becomes a Flush.

use super::heard::Heard;
use super::socket::{Stream, Transport};
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_postgres::tls::{ChannelBinding, TlsStream};

/// A tag, and a length that counts itself.
const HEADER: usize = 5;
/// How much of a message is kept. An error's severity and code come first, and its words may be long.
const LONGEST_KEPT: usize = 16 << 10;

/// An Execute of the unnamed portal, and the tag of the Sync that follows it.
const EXECUTE_AND_SYNC: &[u8] = b"E\0\0\0\x09\0\0\0\0\0S";

pub(super) struct Tap {
    stream: Stream,
    framer: Framer,
    /// How many bytes are to be written before the Sync that becomes a Flush.
    until_sync: Option<usize>,
}

impl Tap {
    pub(super) fn new(stream: Stream, heard: Arc<Heard>) -> Self {
        Self {
            stream,
            framer: Framer { heard, message: Vec::new(), body_left: 0 },
            until_sync: None,
        }
    }
}

/// Finds the messages in bytes that come in pieces of any size.
struct Framer {
    heard: Arc<Heard>,
    /// The current message's header, and then its body if that is wanted.
    message: Vec<u8>,
    body_left: usize,
}

impl Framer {
    fn feed(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let in_header = self.message.len() < HEADER;
            let wanted = if in_header { HEADER - self.message.len() } else { self.body_left };
            let piece;
            (piece, bytes) = bytes.split_at(wanted.min(bytes.len()));
            if in_header {
                self.message.extend_from_slice(piece);
                let [_, a, b, c, d] = self.message[..] else { continue };
                self.body_left = (u32::from_be_bytes([a, b, c, d]) as usize).saturating_sub(4);
                self.heard.carried(self.body_left);
            } else {
                self.body_left -= piece.len();
                if Heard::wants(self.message[0]) {
                    let room = LONGEST_KEPT - self.message.len();
                    self.message.extend_from_slice(&piece[..room.min(piece.len())]);
                }
            }
            if self.body_left == 0 {
                self.heard.message(self.message[0], &self.message[HEADER..]);
                self.message.clear();
            }
        }
    }
}

impl AsyncRead for Tap {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(cx, buffer))?;
        self.framer.feed(&buffer.filled()[before..]);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Tap {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.framer.heard.carried(bytes.len());
        if self.framer.heard.is_copy_next()
            && let Some(at) =
                bytes.windows(EXECUTE_AND_SYNC.len()).position(|it| it == EXECUTE_AND_SYNC)
        {
            self.framer.heard.set_copy_next(false);
            self.until_sync = Some(at + EXECUTE_AND_SYNC.len() - 1);
        }
        let piece = match self.until_sync {
            None => bytes,
            Some(0) => b"H",
            Some(before) => &bytes[..before.min(bytes.len())],
        };
        let written = ready!(Pin::new(&mut self.stream).poll_write(cx, piece))?;
        self.until_sync = self.until_sync.and_then(|before| before.checked_sub(written));
        Poll::Ready(Ok(written))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

impl Transport for Tap {
    fn binding(&self) -> ChannelBinding {
        self.stream.channel_binding()
    }
}

#[cfg(test)]
mod tests {
    use super::super::heard::Status;
    use super::*;

    fn message(tag: u8, body: &[u8]) -> Vec<u8> {
        [&[tag], &(body.len() as u32 + 4).to_be_bytes()[..], body].concat()
    }

    fn hear(bytes: &[u8], seed: u64) -> Arc<Heard> {
        let mut framer = Framer { heard: Arc::default(), message: Vec::new(), body_left: 0 };
        let (mut random, mut rest) = (fastrand::Rng::with_seed(seed), bytes);
        while !rest.is_empty() {
            let most = [2, 7, 50_000][random.usize(..3)];
            let piece;
            (piece, rest) = rest.split_at(random.usize(..=most).min(rest.len()));
            framer.feed(piece);
        }
        framer.heard
    }

    #[test]
    fn messages_are_found_however_the_bytes_are_split() {
        // A row may hold what looks like other messages.
        let row = [message(b'C', b"COMMIT\0"), message(b'Z', b"I")].concat().repeat(9000);
        let fatal = [b"SFATAL\0C08P01\0M", &[b'x'; 2 * LONGEST_KEPT][..], b"\0\0"].concat();
        let bytes = [
            message(b'2', b""),
            message(b'N', b"SWARNING\0RSyncRepWaitForLSN\0\0"),
            message(b'Z', b"T"),
            message(b'D', &row),
            message(b'E', &fatal),
        ];
        for seed in 0..100 {
            let heard = hear(&bytes.concat(), seed);
            assert_eq!(heard.status(), Status::InTransaction);
            assert_eq!(heard.largest_message(), row.len());
            assert!(heard.take_unconfirmed() && heard.is_ended() && !heard.has_committed());
            assert_eq!(heard.last_error().unwrap().sqlstate, "08P01");
        }
    }

    #[tokio::test]
    async fn only_the_first_sync_of_a_copy_becomes_a_flush_however_little_is_written_at_once() {
        use tokio::io::{AsyncReadExt, AsyncWriteExt};
        let request = |end| [message(b'E', &[0; 5]), message(end, b"")].concat();
        for room in 1..20 {
            let ((near, mut far), heard) = (tokio::io::duplex(room), Arc::<Heard>::default());
            let (mut tap, mut received) = (Tap::new(Stream::new(near), heard.clone()), Vec::new());
            let send = async move {
                for is_copy in [false, true] {
                    heard.set_copy_next(is_copy);
                    tap.write_all(&request(b'S').repeat(2)).await?;
                }
                Ok(())
            };
            tokio::try_join!(send, far.read_to_end(&mut received)).unwrap();
            assert_eq!(received, [b'S', b'S', b'H', b'S'].map(request).concat(), "{room}");
        }
    }

    #[test]
    fn a_length_too_short_to_be_one_counts_as_an_empty_body() {
        let bytes = [&[b'E', 0, 0, 0, 0, b'Z', 0, 0, 0, 3][..], &message(b'Z', b"E")].concat();
        assert_eq!(hear(&bytes, 0).status(), Status::Failed);
    }
}
