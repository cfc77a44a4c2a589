//! The connection of a listener or an advisory lock. Whoever waits on it does its I/O.

use crate::drivers::pg::dial::{Connection, Dialled};
use crate::drivers::pg::error::{Cause, PostgresError};
use crate::drivers::pg::task::{NoticeHook, announce};
use futures::FutureExt;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use tokio_postgres::{AsyncMessage, Client, Notification, SimpleQueryMessage};

/// Gets each notification as it comes, also while a statement runs, so that none pile up here.
pub(in crate::drivers) type Hear = Arc<dyn Fn(&Notification) + Send + Sync>;

/// Dropping it closes its socket at once, even on a silent network. It is not used after an error.
pub(super) struct Direct {
    /// Before `socket`, which says goodbye only once the client is gone.
    client: Client,
    socket: Socket,
    /// The login has met a proxy whose kind the user has not said.
    pub(super) is_behind_proxy: bool,
}

struct Socket {
    connection: Connection,
    on_notice: Option<NoticeHook>,
    hear: Hear,
}

impl Socket {
    fn poll_receive(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), PostgresError>> {
        loop {
            match ready!(self.connection.poll_message(cx)).ok_or(Cause::Ended)?? {
                AsyncMessage::Notification(it) => {
                    (self.hear)(&it);
                    return Poll::Ready(Ok(()));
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
    pub(super) fn new(dialled: Dialled, on_notice: Option<NoticeHook>, hear: Hear) -> Self {
        let Dialled { client, connection, notices, wire, .. } = dialled;
        notices.iter().for_each(|notice| announce(notice, on_notice.as_ref()));
        let (socket, is_behind_proxy) =
            (Socket { connection, on_notice, hear }, wire.lock().pooler.is_some());
        Self { client, socket, is_behind_proxy }
    }

    /// Runs SQL to its end, and returns the first column of the last row.
    ///
    /// It is one simple query. Between the messages of any other kind, the server's
    /// `idle_session_timeout` does not run.
    pub(super) async fn ask(&mut self, sql: &str) -> Result<Option<String>, PostgresError> {
        let Self { client, socket, .. } = self;
        let mut request = pin!(client.simple_query(sql));
        let answer = poll_fn(|cx| {
            loop {
                if let Poll::Ready(answer) = request.poll_unpin(cx) {
                    return Poll::Ready(answer.map_err(PostgresError::from));
                }
                match ready!(socket.poll_receive(cx)) {
                    Ok(()) => {}
                    // The server's words, if they have come, say more than "connection closed".
                    Err(ending) => match request.poll_unpin(cx) {
                        Poll::Ready(Err(words)) => return Poll::Ready(Err(words.into())),
                        _ => return Poll::Ready(Err(ending)),
                    },
                }
            }
        });
        Ok(answer.await?.iter().rev().find_map(|message| match message {
            SimpleQueryMessage::Row(row) => row.try_get(0).ok()?.map(str::to_owned),
            _ => None,
        }))
    }

    /// Waits for a notification, or for the error that ends the connection. Cancelling loses nothing.
    pub(super) async fn receive(&mut self) -> Result<(), PostgresError> {
        poll_fn(|cx| self.socket.poll_receive(cx)).await
    }
}
