//! The task that keeps a listener subscribed.

use super::backlog::Backlog;
use super::inbox::Feed;
use super::requests::Request;
use super::{Event, Outage};
use crate::driver::Companion;
use crate::drivers::pg::dedicated::{
    Backoff, Hear, IS_WRITABLE, Line, in_time, is_permanent, refuse_pooler, unless,
};
use crate::drivers::pg::rules::{PROGRESS, read_progress};
use crate::drivers::pg::{Client, Engine};
use crate::{Error, ErrorKind, Position};
use futures::channel::{mpsc, oneshot};
use futures::future::{Either, select};
use futures::{FutureExt, StreamExt};
use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::Instant;

const USER: &str = "a listener";

pub(super) struct Order {
    pub(super) names: Vec<String>,
    pub(super) ping_after: Duration,
    pub(super) feed: Arc<Feed>,
    pub(super) hear: Hear,
    /// It never ends, since `hear` has a sender.
    pub(super) requests: mpsc::UnboundedReceiver<Request>,
    pub(super) started: oneshot::Sender<Result<(), Error>>,
    /// Resolves when nobody wants the listener any more.
    pub(super) dropped: oneshot::Receiver<()>,
}

pub(super) fn start<C: Client>(pool: &Companion<Engine<C>>, order: Order) -> Result<(), Error> {
    refuse_pooler(pool, USER)?;
    if pool.is_sandboxed() {
        let words = "a listener would hear nothing from a sandboxed pool, which never commits. \
                     Test it on an ordinary pool";
        return Err(Error::new(ErrorKind::Misuse, words));
    }
    pool.spawn(run(pool.clone(), order));
    Ok(())
}

async fn run<C: Client>(pool: Companion<Engine<C>>, order: Order) {
    let Order { names, ping_after, feed, hear, requests, started, dropped } = order;
    let backlog = Backlog::new(names);
    let mut task =
        Task { pool: &pool, ping_after, feed, hear, requests, backlog, was_writable: false };
    let work = async {
        let sql = task.backlog.set_up();
        let open = || Line::open(&pool, USER, &sql, task.hear.clone());
        let mut line = match in_time(pool.config(), open).await {
            Ok(line) => line,
            Err(error) => return drop(started.send(Err(error))),
        };
        drop(started.send(Ok(())));
        loop {
            let Err(loss) = task.serve(line).await;
            // A new connection starts with channels that may have been removed since.
            task.feed.set_deaf(true);
            line = task.subscribe_again(loss).await;
            task.feed.set_deaf(false);
            // Not before now, or what commits after the reader has caught up could be lost too.
            task.feed.push(Event::Missed);
        }
    };
    unless(dropped, unless(pool.closed(), work)).await;
}

struct Task<'a, C: Client> {
    pool: &'a Companion<Engine<C>>,
    ping_after: Duration,
    feed: Arc<Feed>,
    hear: Hear,
    requests: mpsc::UnboundedReceiver<Request>,
    backlog: Backlog,
    was_writable: bool,
}

impl<C: Client> Task<'_, C> {
    async fn serve(&mut self, mut line: Line<C>) -> Result<Infallible, Error> {
        self.was_writable |= line.is_writable;
        let (mut heard, mut quiet_since) = (self.feed.heard(), Instant::now());
        loop {
            self.send_changes(&mut line).await?;
            if self.backlog.wants_position() {
                let covered = self.feed.heard();
                match self.ask_position(&mut line).await {
                    Err(loss) if loss.kind() != ErrorKind::Statement => return Err(loss),
                    answer => self.backlog.give_position(&answer, covered),
                }
            }
            let until_ping = self.ping_after.saturating_sub(quiet_since.elapsed());
            let request = match select(self.requests.next(), pin!(line.receive(until_ping))).await {
                Either::Left((request, _)) => request,
                Either::Right((received, _)) => received.map(|()| None)?,
            };
            self.take_requests(request);
            // An answered request does not show that the server still takes writes.
            if heard == self.feed.heard() {
                if quiet_since.elapsed() < self.ping_after {
                    continue;
                }
                self.ping(&mut line).await?;
            }
            (heard, quiet_since) = (self.feed.heard(), Instant::now());
        }
    }

    /// Those that wait share a round trip.
    fn take_requests(&mut self, mut next: Option<Request>) {
        while let Some(request) = next {
            self.backlog.add(request);
            next = self.requests.next().now_or_never().flatten();
        }
    }

    async fn send_changes(&mut self, line: &mut Line<C>) -> Result<(), Error> {
        let config = self.pool.config();
        let unsent = self.backlog.unsent();
        let mut batches = Vec::from_iter(Some(&unsent[..]).filter(|names| !names.is_empty()));
        while let Some(names) = batches.pop() {
            match (line.ask(&self.backlog.sql_for(names), config.connect_timeout).await, names) {
                (Ok(_), _) => self.backlog.note_sent(names),
                (Err(loss), _) if loss.kind() != ErrorKind::Statement => return Err(loss),
                (Err(error), [name]) => {
                    tracing::warn!(target: "scopepool", pool = config.name, "{USER} leaves out the channel {name:?}: {error}");
                    self.backlog.note_refused(name, &error);
                }
                // A batch fails as a whole, so halving finds the name that the server refuses.
                (Err(_), _) => batches.extend(names.chunks(names.len().div_ceil(2))),
            }
        }
        self.backlog.confirm_changes();
        Ok(())
    }

    async fn ask_position(&self, line: &mut Line<C>) -> Result<Position, Error> {
        let text = line.ask_text(PROGRESS, self.pool.config().ping_timeout).await?;
        let progress = text.as_deref().and_then(read_progress);
        let position = progress.map(|progress| progress.position);
        position.ok_or_else(|| Error::new(ErrorKind::Statement, "the server gave no position"))
    }

    async fn ping(&self, line: &mut Line<C>) -> Result<(), Error> {
        let is_writable = line.ask(IS_WRITABLE, self.pool.config().ping_timeout).await?;
        // After a switchover the writers have gone elsewhere, and their notifications with them.
        match is_writable == Some(0) && self.was_writable {
            true => Err(Error::new(ErrorKind::ReadOnly, "the server no longer takes writes")),
            false => Ok(()),
        }
    }

    /// It outlasts even a refusal, since a password may be put right and a standby promoted.
    async fn subscribe_again(&mut self, mut error: Error) -> Line<C> {
        let (lost_at, mut backoff, mut told) = (Instant::now(), Backoff::default(), None);
        loop {
            backoff.log(self.pool.config(), USER, &error);
            match self.try_to_subscribe(&mut backoff).await {
                Ok(line) => return line,
                Err(next) => error = next,
            }
            if is_permanent(&error) || lost_at.elapsed() >= self.pool.config().checkout_timeout {
                let outage = Outage { kind: error.kind(), cause: error.to_string() };
                if told.replace(outage.clone()).as_ref() != Some(&outage) {
                    self.feed.tell_of(outage);
                }
                self.backlog.give_position(&Err(error.clone()), 0);
            }
        }
    }

    /// A change that comes meanwhile need not wait, since it is made before the `Missed` that follows.
    async fn try_to_subscribe(&mut self, backoff: &mut Backoff) -> Result<Line<C>, Error> {
        let (pool, sql, hear) = (self.pool, self.backlog.set_up(), self.hear.clone());
        let mut opening = pin!(async {
            backoff.pause().await;
            Line::open(pool, USER, &sql, hear).await
        });
        let mut line = loop {
            self.backlog.confirm_changes();
            match select(opening.as_mut(), self.requests.next()).await {
                Either::Left((line, _)) => break line?,
                Either::Right((first, _)) => self.take_requests(first),
            }
        };
        self.send_changes(&mut line).await?;
        Ok(line)
    }
}
