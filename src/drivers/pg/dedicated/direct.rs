//! The connection of a listener or an advisory lock. Whoever waits on it does its I/O.

use crate::drivers::pg::dial::{Connection, Dialled};
use crate::drivers::pg::error::{Cause, PostgresError};
use crate::drivers::pg::task::{NoticeHook, announce};
use crate::listen::Notification;
use futures::FutureExt;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::pin;
use std::task::{Context, Poll, ready};
use tokio_postgres::{AsyncMessage, Client, SimpleQueryMessage};

/// Dropping it closes its socket at once, even on a silent network. It is not used after an error.
pub(super) struct Direct {
    /// Before `socket`, which says goodbye only once the client is gone.
    client: Client,
    socket: Socket,
    /// Those that came while a statement ran.
    received: VecDeque<Notification>,
    /// The login has met a proxy whose kind the user has not said.
    pub(super) is_behind_proxy: bool,
}

struct Socket {
    connection: Connection,
    on_notice: Option<NoticeHook>,
}

impl Socket {
    fn poll_receive(&mut self, cx: &mut Context<'_>) -> Poll<Result<Notification, PostgresError>> {
        loop {
            match ready!(self.connection.poll_message(cx)).ok_or(Cause::Ended)?? {
                AsyncMessage::Notification(it) => {
                    let (channel, payload) = (it.channel().to_owned(), it.payload().to_owned());
                    return Poll::Ready(Ok(Notification { channel, payload }));
                }
                AsyncMessage::Notice(notice) => announce(&notice, self.on_notice.as_ref()),
                _ => {}
            }
        }
    }
}

/// One poll sends the goodbye, if that can be done without waiting.
impl Drop for Socket {
    fn drop(&mut self) {
        drop(poll_fn(|cx| self.connection.poll_message(cx)).now_or_never());
    }
}

impl Direct {
    pub(super) fn new(dialled: Dialled, on_notice: Option<NoticeHook>) -> Self {
        let Dialled { client, connection, notices, wire, .. } = dialled;
        notices.iter().for_each(|notice| announce(notice, on_notice.as_ref()));
        let (socket, is_behind_proxy) =
            (Socket { connection, on_notice }, wire.lock().pooler.is_some());
        Self { client, socket, received: VecDeque::new(), is_behind_proxy }
    }

    /// Runs SQL to its end, and returns the `BIGINT` in the last row.
    ///
    /// It is one simple query. Between the messages of any other kind, the server's
    /// `idle_session_timeout` does not run.
    pub(super) async fn ask(&mut self, sql: &str) -> Result<Option<i64>, PostgresError> {
        let Self { client, socket, received, .. } = self;
        let mut request = pin!(client.simple_query(sql));
        let answer = poll_fn(|cx| {
            loop {
                if let Poll::Ready(answer) = request.poll_unpin(cx) {
                    return Poll::Ready(answer.map_err(PostgresError::from));
                }
                match ready!(socket.poll_receive(cx)) {
                    Ok(notification) => received.push_back(notification),
                    // The server's words, if they have come, say more than "connection closed".
                    Err(ending) => match request.poll_unpin(cx) {
                        Poll::Ready(Err(words)) => return Poll::Ready(Err(words.into())),
                        _ => return Poll::Ready(Err(ending)),
                    },
                }
            }
        });
        Ok(answer.await?.iter().rev().find_map(|message| match message {
            SimpleQueryMessage::Row(row) => Some(row.try_get(0).ok()??.parse().ok()?),
            _ => None,
        }))
    }

    /// The next notification, or the error that ends the connection. Cancelling loses nothing.
    pub(super) async fn receive(&mut self) -> Result<Notification, PostgresError> {
        match self.received.pop_front() {
            Some(notification) => Ok(notification),
            None => poll_fn(|cx| self.socket.poll_receive(cx)).await,
        }
    }
}
