//! The task that keeps a listener subscribed.

use super::inbox::Feed;
use super::{Event, Outage};
use crate::driver::Companion;
use crate::drivers::pg::dedicated::{
    Backoff, IS_WRITABLE, Line, in_time, is_permanent, refuse_pooler, unless,
};
use crate::drivers::pg::{Client, Engine};
use crate::{Error, ErrorKind};
use futures::channel::oneshot;
use std::convert::Infallible;
use std::time::Duration;
use tokio::time::Instant;

const USER: &str = "a listener";

pub(super) struct Order {
    /// The `LISTEN` statements.
    pub(super) sql: String,
    pub(super) ping_after: Duration,
    pub(super) feed: Feed,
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
    let Order { sql, ping_after, feed, started, dropped } = order;
    let work = async {
        let mut line = match in_time(pool.config(), || Line::open(&pool, USER, &sql)).await {
            Ok(line) => line,
            Err(error) => return drop(started.send(Err(error))),
        };
        drop(started.send(Ok(())));
        let mut was_writable = false;
        loop {
            let limits = (ping_after, pool.config().ping_timeout);
            let Err(loss) = relay(line, &feed, limits, &mut was_writable).await;
            line = subscribe_again(&pool, &sql, &feed, loss).await;
            // Not before now, or what commits after the reader has caught up could be lost too.
            feed.push(Event::Missed);
        }
    };
    unless(dropped, unless(pool.closed(), work)).await;
}

async fn relay<C: Client>(
    mut line: Line<C>,
    feed: &Feed,
    (ping_after, ping_timeout): (Duration, Duration),
    was_writable: &mut bool,
) -> Result<Infallible, Error> {
    *was_writable |= line.is_writable;
    loop {
        if let Some(notification) = line.receive(ping_after).await? {
            feed.push(Event::Notification(notification));
        } else if line.ask(IS_WRITABLE, ping_timeout).await? == Some(0) && *was_writable {
            // After a switchover the writers have gone elsewhere, and their notifications with them.
            return Err(Error::new(ErrorKind::ReadOnly, "the server no longer takes writes"));
        }
    }
}

/// It outlasts even a refusal, since a password may be put right and a standby promoted.
async fn subscribe_again<C: Client>(
    pool: &Companion<Engine<C>>,
    sql: &str,
    feed: &Feed,
    mut error: Error,
) -> Line<C> {
    let (lost_at, mut backoff, mut told) = (Instant::now(), Backoff::default(), None);
    loop {
        backoff.log(pool.config(), USER, &error);
        backoff.pause().await;
        match Line::open(pool, USER, sql).await {
            Ok(line) => return line,
            Err(next) => error = next,
        }
        let outage = Outage { kind: error.kind(), cause: error.to_string() };
        let is_lasting =
            is_permanent(&error) || lost_at.elapsed() >= pool.config().checkout_timeout;
        if is_lasting && told.replace(outage.clone()).as_ref() != Some(&outage) {
            feed.tell_of(outage);
        }
    }
}
