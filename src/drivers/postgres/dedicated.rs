//! The connection of a listener or an advisory lock. Whoever waits on it does its I/O.

use super::Postgres;
use super::dial::{Connection, Dialled};
use super::error::{Cause, PostgresError};
use super::task::{NoticeHook, announce};
use crate::drivers::dedicated::{Dedicates, dedicated_methods};
use crate::listen::Notification;
use futures::FutureExt;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::pin;
use std::task::{Context, Poll, ready};
use tokio_postgres::{AsyncMessage, Client, SimpleQueryMessage};

pub(in crate::drivers) struct Direct {
    /// Before `socket`, which says goodbye only once the client is gone.
    client: Client,
    socket: Socket,
    /// Those that came while a statement ran.
    received: VecDeque<Notification>,
    is_behind_proxy: bool,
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

impl Dedicates for Postgres {
    type Raw = Direct;

    fn is_behind_pooler(&self) -> bool {
        self.transaction_pooling == Some(true)
    }

    fn is_behind_proxy(raw: &Direct) -> bool {
        raw.is_behind_proxy
    }

    async fn open(&self) -> Result<Direct, PostgresError> {
        let Dialled { client, connection, notices, wire, .. } = self.log_in().await?;
        let on_notice = self.on_notice.clone();
        notices.iter().for_each(|notice| announce(notice, on_notice.as_ref()));
        let (socket, is_behind_proxy) =
            (Socket { connection, on_notice }, wire.lock().pooler.is_some());
        Ok(Direct { client, socket, received: VecDeque::new(), is_behind_proxy })
    }

    async fn ask(raw: &mut Direct, sql: &str) -> Result<Option<i64>, PostgresError> {
        let Direct { client, socket, received, .. } = raw;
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

    async fn receive(raw: &mut Direct) -> Result<Notification, PostgresError> {
        match raw.received.pop_front() {
            Some(notification) => Ok(notification),
            None => poll_fn(|cx| raw.socket.poll_receive(cx)).await,
        }
    }
}

dedicated_methods!(Postgres);
