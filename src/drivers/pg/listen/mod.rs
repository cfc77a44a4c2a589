//! PostgreSQL's `LISTEN`, through restarts and silent networks.
//!
//! `listener()` on a pool of the `postgres`, `diesel` or `sqlx` driver gives a [`ListenerBuilder`].

mod inbox;
mod task;

use super::{Client, Engine, dedicated};
use crate::driver::Companion;
use crate::{Error, ErrorKind};
use futures::channel::oneshot;
use futures::{Stream, StreamExt};
use inbox::Inbox;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;
use task::Order;

/// The server would cut a longer name short, and so listen to another channel.
const LONGEST_NAME: usize = 63;

/// What a [`Listener`] receives.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// A transaction that ran `NOTIFY` has committed.
    Notification(Notification),
    /// Notifications may have been lost, because the connection was or the buffer was full.
    ///
    /// After a lost connection it comes once the listener has subscribed again. So a reader that
    /// now reads its tables sees all that the lost ones announced.
    Missed,
    /// The listener has lost its connection and cannot subscribe again, so it hears nothing for now.
    ///
    /// It comes at once for a refusal, such as a changed password, and otherwise after the pool's
    /// `checkout_timeout`, once for each cause. The listener keeps trying, and [`Missed`](Self::Missed)
    /// follows when it is back.
    Outage(Outage),
}

/// Why a listener cannot subscribe.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Outage {
    /// The kind of the latest try's error.
    pub kind: ErrorKind,
    /// That error's words.
    pub cause: String,
}

/// One `NOTIFY`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Notification {
    /// The channel's name.
    pub channel: String,
    /// What was sent with it, which may be empty.
    pub payload: String,
}

/// Sets a [`Listener`] up.
#[must_use = "call listen() to get the listener"]
pub struct ListenerBuilder {
    capacity: usize,
    ping_after: Duration,
    start: Box<dyn FnOnce(Order) -> Result<(), Error> + Send + Sync>,
}

impl ListenerBuilder {
    pub(super) fn new<C: Client>(pool: Companion<Engine<C>>) -> Self {
        let start = Box::new(move |order| task::start(&pool, order));
        Self { capacity: 1024, ping_after: Duration::from_secs(5), start }
    }

    /// How many events may lie unread. Later ones give way to one [`Event::Missed`]. The default
    /// is 1,024.
    pub fn capacity(self, capacity: usize) -> Self {
        Self { capacity, ..self }
    }

    /// Pings the server once nothing has come for this long, and connects again if no answer comes
    /// within the pool's `ping_timeout`. The default is 5 s.
    pub fn ping_after(self, ping_after: Duration) -> Self {
        Self { ping_after, ..self }
    }

    /// Connects and subscribes. Whatever commits after this returns is received, or else reported
    /// as [`Event::Missed`]. Cancelling closes the connection.
    ///
    /// Names are taken as they are, as by `pg_notify`, so their case counts.
    ///
    /// # Errors
    ///
    /// - [`ErrorKind::Config`] for no channel, a name that cannot be one, or a setting of zero.
    /// - [`ErrorKind::Misuse`] behind a transaction pooler, in a sandboxed pool and on a standby.
    /// - [`ErrorKind::Rejected`] or [`ErrorKind::Closed`], as for a checkout.
    /// - [`ErrorKind::Unreachable`] or [`ErrorKind::Disconnected`] if the server stays away for
    ///   `checkout_timeout`.
    pub fn listen<I>(
        self,
        channels: I,
    ) -> impl Future<Output = Result<Listener, Error>> + Send + use<I>
    where
        I: IntoIterator<Item: AsRef<str>>,
    {
        let sql = channels.into_iter().map(|name| listen_sql(name.as_ref())).collect();
        self.subscribe(sql)
    }

    async fn subscribe(self, sql: Result<String, Error>) -> Result<Listener, Error> {
        let (sql, Self { capacity, ping_after, start }) = (sql?, self);
        if sql.is_empty() {
            return Err(Error::new(ErrorKind::Config, "a listener needs at least one channel"));
        } else if capacity == 0 || ping_after.is_zero() {
            let words = "a listener's capacity and ping_after must be above zero";
            return Err(Error::new(ErrorKind::Config, words));
        }
        let (inbox, feed) = inbox::new(capacity);
        let ((started, has_started), (_alive, dropped)) = (oneshot::channel(), oneshot::channel());
        start(Order { sql, ping_after, feed, started, dropped })?;
        has_started.await.map_err(|_| dedicated::ended())??;
        Ok(Listener { inbox, _alive })
    }
}

fn listen_sql(name: &str) -> Result<String, Error> {
    let complaint = if name.is_empty() {
        "is empty".to_owned()
    } else if name.contains('\0') {
        "contains a zero byte".to_owned()
    } else if name.len() > LONGEST_NAME {
        format!("has {} bytes, and PostgreSQL allows {LONGEST_NAME}", name.len())
    } else {
        return Ok(format!("LISTEN \"{}\";", name.replace('"', "\"\"")));
    };
    Err(Error::new(ErrorKind::Config, format!("the channel name {name:?} {complaint}")))
}

impl fmt::Debug for ListenerBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ListenerBuilder")
            .field("capacity", &self.capacity)
            .field("ping_after", &self.ping_after)
            .finish_non_exhaustive()
    }
}

/// A stream of notifications that connects and subscribes again by itself.
///
/// It has a connection of its own, which does not count toward `max_size` and closes when this is
/// dropped. The stream ends when the pool is closed or dropped.
#[must_use = "dropping a listener ends its subscriptions"]
pub struct Listener {
    inbox: Arc<Inbox>,
    /// Dropping it stops the task.
    _alive: oneshot::Sender<()>,
}

impl Listener {
    /// The next event, or `None` once the pool is closed and all have been read.
    ///
    /// Cancelling loses nothing, so it may be a branch of `select!`.
    pub async fn recv(&mut self) -> Option<Event> {
        self.next().await
    }
}

impl Stream for Listener {
    type Item = Event;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Event>> {
        self.inbox.poll_next(cx)
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listener").finish_non_exhaustive()
    }
}
