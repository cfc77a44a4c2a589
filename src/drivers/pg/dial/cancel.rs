//! Cancels a running statement without hitting the one after it.

use std::io::{self, ErrorKind};
use std::sync::Arc;

use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio_postgres::CancelToken;

use super::handshake::Route;
use super::socket::{AlreadyNegotiated, Stream, Transport};
use super::tls::Encryption;

/// Room for any cancel request, whose key has at most 256 bytes.
const REQUEST_CAPACITY: usize = 512;

/// Cancels whatever one session is running.
#[derive(Clone)]
pub(crate) struct CancelRequest {
    pub(super) route: Arc<Route>,
    encryption: Encryption,
    token: CancelToken,
}

impl CancelRequest {
    pub(super) fn new(route: Arc<Route>, encrypted: bool, token: CancelToken) -> Self {
        let encryption = if encrypted { Encryption::Required } else { Encryption::Off };
        Self { route, encryption, token }
    }

    /// Sends a cancel request, and waits for the server to close its socket,
    /// which the server does after it has signalled the session.
    ///
    /// It has no deadline. If it fails or is dropped, the request may still land
    /// on a later statement, so the session must not be used again.
    pub(crate) async fn send(&self) -> io::Result<()> {
        let request = self.request().await?;
        let opening = self.route.open(self.encryption);
        let (mut stream, _) = opening.await.map_err(io::Error::other)?;
        stream.write_all(&request).await?;
        stream.flush().await?;
        match tokio::io::copy(&mut stream, &mut tokio::io::sink()).await {
            // The close need not be a tidy one by the rules of TLS.
            Err(error) if error.kind() != ErrorKind::UnexpectedEof => Err(error),
            _ => Ok(()),
        }
    }

    /// The token keeps its key private and shuts the stream that it writes to,
    /// which a proxy may take for giving up. So it gets to write to a pipe.
    async fn request(&self) -> io::Result<Vec<u8>> {
        let (writer, mut reader) = tokio::io::duplex(REQUEST_CAPACITY);
        let writing = self.token.cancel_query_raw(Stream::new(writer), AlreadyNegotiated);
        writing.await.map_err(io::Error::other)?;
        let mut request = Vec::new();
        reader.read_to_end(&mut request).await?;
        Ok(request)
    }
}

impl Transport for DuplexStream {}
