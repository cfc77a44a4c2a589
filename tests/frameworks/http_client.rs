//! A server on loopback, and one HTTP/1.1 connection to it that the test controls byte by byte.

use axum::Router;
use scopepool::tower::ScopeLayer;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

/// Dropping it hangs up.
pub struct Client(BufReader<TcpStream>);

impl Client {
    /// Serves `app` behind the layer until the test's runtime ends.
    pub async fn of(app: Router) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(axum::serve(listener, app.layer(ScopeLayer::new())).into_future());
        Self(BufReader::new(TcpStream::connect(address).await.unwrap()))
    }

    pub async fn send(&mut self, path: &str) {
        let request = format!("GET {path} HTTP/1.1\r\nhost: localhost\r\n\r\n");
        self.0.write_all(request.as_bytes()).await.unwrap();
    }

    /// Reads the head of a 200 response, and returns its content length.
    pub async fn head(&mut self) -> Option<usize> {
        assert_eq!(self.line().await, "HTTP/1.1 200 OK");
        let mut length = None;
        loop {
            match self.line().await.split_once(": ") {
                Some(("content-length", value)) => length = Some(value.parse().unwrap()),
                Some(_) => {}
                None => return length,
            }
        }
    }

    pub async fn get(&mut self, path: &str) -> String {
        self.send(path).await;
        let length = self.head().await.expect("the layer hid the body's length");
        self.text(length).await
    }

    /// The next piece of a streaming body. The last is empty.
    pub async fn chunk(&mut self) -> String {
        let length = usize::from_str_radix(&self.line().await, 16).unwrap();
        let chunk = self.text(length).await;
        assert_eq!(self.line().await, "");
        chunk
    }

    /// Whether the server closes the connection without another byte.
    pub async fn is_closed(&mut self) -> bool {
        self.0.read_u8().await.is_err()
    }

    async fn line(&mut self) -> String {
        let mut line = String::new();
        self.0.read_line(&mut line).await.unwrap();
        line.trim_end().to_owned()
    }

    async fn text(&mut self, length: usize) -> String {
        let mut bytes = vec![0; length];
        self.0.read_exact(&mut bytes).await.unwrap();
        String::from_utf8(bytes).unwrap()
    }
}
