//! PostgreSQL's `LISTEN`, through restarts and silent networks.
//!
//! `listener()` on a pool of the `postgres`, `diesel` or `sqlx` driver gives a [`ListenerBuilder`].
//!
//! - **After a lost connection**, `Missed` comes once the listener has subscribed again, so what you read then leaves no
//!   gap. Until then it tries about once a second, whatever the error. `Outage` comes once for each cause: at once for a
//!   refusal, such as a changed password, and otherwise after `checkout_timeout`.
//! - **The buffer** holds 1,024 events, or what `capacity` says. While it is full, new ones give way to one `Missed`. A
//!   slow reader never holds the server up.
//! - **A silent network** is found by a ping after 5 s without a notification, or what `ping_after` says. The server has
//!   the pool's `ping_timeout` to answer.
//! - **A server that has turned read-only**, as after a switchover, is left at the next ping. If the address still leads
//!   there, each ping ends in a new connection and a `Missed`.
//! - **Names are taken as they are**, as by `pg_notify`, and have 1 to 63 bytes. `NOTIFY Jobs` without quotes goes to
//!   `jobs`.
//!
//! # Its connection
//!
//! This holds for an advisory lock's too. It does not show in `status()`.
//!
//! - It logs in as the pool's connections do, and asks the driver's `credentials` hook each time. `on_connect` does not
//!   run on it.
//! - It is outside any scope, transaction and declared session, so it can be made inside one, even in a pool of one.
//! - `max_lifetime`, the reaper, `pause()`, `retire_all()` and any `statement_timeout` leave it alone. `close()` ends it,
//!   and does not wait for it.
//! - Its task runs where the pool's do: see `own_thread()` on the builder.

mod backlog;
mod inbox;
mod requests;
mod task;

pub use requests::Channels;

use super::{Client, Engine, dedicated};
use crate::driver::Companion;
use crate::{Error, ErrorKind, Position};
use futures::channel::{mpsc, oneshot};
use futures::{Stream, StreamExt};
use inbox::Inbox;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;
use task::Order;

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

/// One `NOTIFY`. Two are equal if their channels and their payloads are.
#[derive(Clone)]
#[non_exhaustive]
pub struct Notification {
    /// The channel's name.
    pub channel: String,
    /// What was sent with it, which may be empty.
    pub payload: String,
    /// How many its listener had heard before it.
    number: u64,
    listener: Channels,
}

impl Notification {
    /// What to pass to [`with_position`](crate::Pool::with_position), so that a read on a replica sees the
    /// transaction that sent this.
    ///
    /// It takes a round trip on the listener's connection, which then serves every notification that has
    /// come so far. Cancelling it changes nothing.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Closed`] once the listener has ended, the cause of an [`Outage`], or the server's refusal.
    pub fn position(&self) -> impl Future<Output = Result<Position, Error>> + Send + use<> {
        self.listener.position_after(self.number)
    }
}

impl PartialEq for Notification {
    fn eq(&self, other: &Self) -> bool {
        self.channel == other.channel && self.payload == other.payload
    }
}

impl Eq for Notification {}

impl fmt::Debug for Notification {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Notification")
            .field("channel", &self.channel)
            .field("payload", &self.payload)
            .finish_non_exhaustive()
    }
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
    /// Names are taken as they are, as by `pg_notify`, so their case counts. There may be none yet:
    /// see [`Listener::channels`].
    ///
    /// # Errors
    ///
    /// - [`ErrorKind::Config`] for a name that cannot be a channel's, or a setting of zero.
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
        self.subscribe(requests::checked(channels))
    }

    async fn subscribe(self, names: Result<Vec<String>, Error>) -> Result<Listener, Error> {
        let (names, Self { capacity, ping_after, start }) = (names?, self);
        if capacity == 0 || ping_after.is_zero() {
            let words = "a listener's capacity and ping_after must be above zero";
            return Err(Error::new(ErrorKind::Config, words));
        }
        let (inbox, feed) = inbox::new(capacity);
        let ((started, has_started), (_alive, dropped)) = (oneshot::channel(), oneshot::channel());
        let (sender, requests) = mpsc::unbounded();
        let channels = Channels(sender);
        let hear = feed.hearing(channels.clone());
        start(Order { names, ping_after, feed, hear, requests, started, dropped })?;
        has_started.await.map_err(|_| dedicated::ended())??;
        Ok(Listener { inbox, channels, _alive })
    }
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
    channels: Channels,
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

    /// Adds and removes channels. Clone it to do so while another task reads.
    pub fn channels(&self) -> &Channels {
        &self.channels
    }

    /// The primary's position now, which covers an [`Event::Missed`]. Otherwise it is like
    /// [`Notification::position`].
    pub fn position(&self) -> impl Future<Output = Result<Position, Error>> + Send + use<> {
        self.channels.position_after(u64::MAX)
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
