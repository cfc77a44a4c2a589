//! What a running listener can be asked: for other channels, and for a position.

use crate::driver::BoxFuture;
use crate::drivers::pg::dedicated;
use crate::{Error, ErrorKind, Position};
use futures::channel::{mpsc, oneshot};
use std::fmt;

/// The server would cut a longer name short, and so listen to another channel.
const LONGEST_NAME: usize = 63;

pub(super) type Reply<T> = oneshot::Sender<Result<T, Error>>;

pub(super) enum Request {
    /// Whether to listen on these channels.
    Change(bool, Vec<String>, Reply<()>),
    /// For a position from after the notification with this number.
    Position(u64, Reply<Position>),
}

/// Adds and removes the channels of a running [`Listener`](super::Listener), from any task.
///
/// Clones are cheap, and do not keep the listener alive. A change holds through reconnects, and
/// changes take effect in the order of the calls. Each starts at its call, and cancelling only stops the wait.
///
/// Both calls fail with [`ErrorKind::Config`] for a name that cannot be a channel's, and then change
/// nothing, and with [`ErrorKind::Closed`] once the listener has ended. A name that the server refuses, as one
/// that its encoding lacks, is left out alone. That is the call's error, or during an outage a warning in the log.
#[derive(Clone)]
pub struct Channels(pub(super) mpsc::UnboundedSender<Request>);

impl Channels {
    /// Adds channels. Whatever commits after this returns is received, or else reported as
    /// [`Event::Missed`](super::Event::Missed), as it is during an outage.
    pub fn listen<I>(&self, channels: I) -> impl Future<Output = Result<(), Error>> + Send + use<I>
    where
        I: IntoIterator<Item: AsRef<str>>,
    {
        self.ask(|reply| Ok(Request::Change(true, checked(channels)?, reply)))
    }

    /// Removes channels, however often they were added. Nothing that commits on them after this returns
    /// is received. What has come before stays to be read.
    pub fn unlisten<I>(
        &self,
        channels: I,
    ) -> impl Future<Output = Result<(), Error>> + Send + use<I>
    where
        I: IntoIterator<Item: AsRef<str>>,
    {
        self.ask(|reply| Ok(Request::Change(false, checked(channels)?, reply)))
    }

    pub(super) fn position_after(
        &self,
        number: u64,
    ) -> BoxFuture<'static, Result<Position, Error>> {
        self.ask(|reply| Ok(Request::Position(number, reply)))
    }

    fn ask<T: Send + 'static>(
        &self,
        request: impl FnOnce(Reply<T>) -> Result<Request, Error>,
    ) -> BoxFuture<'static, Result<T, Error>> {
        let (reply, answer) = oneshot::channel();
        // A request that cannot be sent drops its reply.
        let sent = request(reply).map(|request| drop(self.0.unbounded_send(request)));
        Box::pin(async move {
            sent?;
            answer.await.unwrap_or_else(|_| {
                let words = format!("the listener was dropped, or {}", dedicated::ended());
                Err(Error::new(ErrorKind::Closed, words))
            })
        })
    }
}

impl fmt::Debug for Channels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Channels").finish_non_exhaustive()
    }
}

pub(super) fn checked(names: impl IntoIterator<Item: AsRef<str>>) -> Result<Vec<String>, Error> {
    names.into_iter().map(|name| check(name.as_ref())).collect()
}

fn check(name: &str) -> Result<String, Error> {
    let complaint = if name.is_empty() {
        "is empty".to_owned()
    } else if name.contains('\0') {
        "contains a zero byte".to_owned()
    } else if name.len() > LONGEST_NAME {
        format!("has {} bytes, and PostgreSQL allows {LONGEST_NAME}", name.len())
    } else {
        return Ok(name.to_owned());
    };
    Err(Error::new(ErrorKind::Config, format!("the channel name {name:?} {complaint}")))
}
