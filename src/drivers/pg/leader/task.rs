//! The task that wins an advisory lock, keeps it and gives it up.
//!
//! The server ends the session one timeout after the last statement that it got. The holder's
//! deadline is half a timeout after it *sent* the last that was answered, so it always comes first.
//!
//! A new holder cannot tell how the last term ended, so it waits one timeout.

use super::tenure::{Moment, Renewer, Tenure};
use crate::driver::Companion;
use crate::drivers::pg::dedicated::{
    Backoff, Line, ended, in_time, is_permanent, refuse_pooler, unless,
};
use crate::drivers::pg::{Client, Engine};
use crate::{Error, ErrorKind};
use futures::channel::oneshot;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::{Instant, timeout};

const USER: &str = "an advisory lock";
const BACKEND: &str = "pg_catalog.pg_backend_pid()::bigint";
const LONGEST_BETWEEN_TRIES: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug)]
pub(super) struct Terms {
    pub(super) key: i64,
    pub(super) timeout: Duration,
    pub(super) waits_out: bool,
}

impl Terms {
    fn trusted_for(self) -> Duration {
        self.timeout / 2
    }

    fn between_heartbeats(self) -> Duration {
        self.timeout / 10
    }
}

pub(super) struct Order {
    pub(super) terms: Terms,
    pub(super) waits: bool,
    pub(super) answer: oneshot::Sender<Result<Option<Tenure>, Error>>,
    /// Resolves when nobody wants the lock any more.
    pub(super) dropped: oneshot::Receiver<()>,
}

pub(super) fn start<C: Client>(pool: &Companion<Engine<C>>, order: Order) -> Result<(), Error> {
    refuse_pooler(pool, USER)?;
    pool.spawn(run(pool.clone(), order));
    Ok(())
}

async fn run<C: Client>(pool: Companion<Engine<C>>, order: Order) {
    let Order { terms, waits, answer, mut dropped } = order;
    let winning = async {
        if waits { wait(&pool, terms).await.map(Some) } else { try_once(&pool, terms).await }
    };
    let Some(Some(won)) = unless(&mut dropped, unless(pool.closed(), winning)).await else {
        return;
    };
    let mut held = match won {
        Ok(Some(held)) => held,
        other => return drop(answer.send(other.map(|_| None))),
    };
    drop(answer.send(Ok(Some(held.renewer.tenure()))));

    if let Some(kept) = unless(&mut dropped, unless(pool.closed(), held.keep())).await {
        let Err(reason) = kept.unwrap_or_else(|| Err(ended()));
        held.renewer.update(Err(reason));
        // The server may still count the lock as ours, and the holder needs time to stop.
        drop(timeout(terms.timeout - terms.trusted_for(), dropped).await);
    }
    // Closing releases it too, but nothing says when.
    let unlock = "SELECT pg_catalog.count(pg_catalog.pg_advisory_unlock_all())";
    drop(held.line.ask(unlock, pool.config().ping_timeout).await);
}

async fn try_once<C: Client>(
    pool: &Companion<Engine<C>>,
    terms: Terms,
) -> Result<Option<Held<C>>, Error> {
    let attempt = || async {
        let mut line = open(pool, terms).await?;
        Ok(try_lock(&mut line, terms).await?.map(|grant| Held::new(line, terms, grant)))
    };
    let Some(held) = in_time(pool.config(), attempt).await? else { return Ok(None) };
    held.wait_out().await.map(Some)
}

/// It asks again and again. A statement that blocked would hold a snapshot, which stalls VACUUM
/// and concurrent index builds, and neither side would notice that the other had gone.
async fn wait<C: Client>(pool: &Companion<Engine<C>>, terms: Terms) -> Result<Held<C>, Error> {
    let mut backoff = Backoff::default();
    loop {
        let attempt = async {
            let mut line = open(pool, terms).await?;
            backoff = Backoff::default();
            loop {
                if let Some(grant) = try_lock(&mut line, terms).await? {
                    return Held::new(line, terms, grant).wait_out().await;
                }
                line.receive(terms.between_heartbeats().min(LONGEST_BETWEEN_TRIES)).await?;
            }
        };
        match attempt.await {
            Err(error) if !is_permanent(&error) => backoff.log(pool.config(), USER, &error),
            result => return result,
        }
        backoff.pause().await;
    }
}

async fn open<C: Client>(pool: &Companion<Engine<C>>, terms: Terms) -> Result<Line<C>, Error> {
    // The server's TCP must not give up on a silent holder any sooner. Linux takes no longer idle time.
    let (millis, seconds) = (terms.timeout.as_millis(), (terms.timeout.as_secs() + 1).min(32_767));
    let setup = format!(
        "SET idle_session_timeout = {millis}; SET tcp_user_timeout = {millis}; SET tcp_keepalives_idle = {seconds}"
    );
    Line::open(pool, USER, &setup, Arc::new(|_| ())).await
}

struct Grant {
    backend: i64,
    asked_at: Moment,
}

async fn try_lock<C: Client>(line: &mut Line<C>, terms: Terms) -> Result<Option<Grant>, Error> {
    // In quotes, since the lowest key is no `bigint` without its sign.
    let key = terms.key;
    let sql = format!("SELECT {BACKEND} WHERE pg_catalog.pg_try_advisory_lock('{key}'::bigint)");
    let asked_at = Moment::now();
    let Some(backend) = line.ask(&sql, terms.trusted_for()).await? else { return Ok(None) };
    if line.ask(&count_own(key), terms.trusted_for()).await? != Some(1) {
        let words = "the server answered pg_try_advisory_lock with true and holds no such lock, so every \
                     candidate would lead. Choose the leader on PostgreSQL itself, with no transaction pooler";
        return Err(Error::new(ErrorKind::Misuse, words));
    }
    Ok(Some(Grant { backend, asked_at }))
}

/// Counts the session's exclusive locks on a key, which the server lists in two halves.
fn count_own(key: i64) -> String {
    let (high, low) = ((key >> 32) as u32, key as u32);
    format!(
        "SELECT pg_catalog.count(*) FROM pg_catalog.pg_locks WHERE locktype = 'advisory' AND pid = {BACKEND} \
         AND classid = '{high}' AND objid = '{low}' AND objsubid = 1 AND mode = 'ExclusiveLock' AND granted"
    )
}

struct Held<C: Client> {
    /// Before `line`, so that the holder is told before the connection closes.
    renewer: Renewer,
    line: Line<C>,
    terms: Terms,
    backend: i64,
}

impl<C: Client> Held<C> {
    fn new(line: Line<C>, terms: Terms, Grant { backend, asked_at }: Grant) -> Self {
        Self { renewer: Renewer::until(asked_at + terms.trusted_for()), line, terms, backend }
    }

    async fn wait_out(mut self) -> Result<Self, Error> {
        if self.terms.waits_out {
            // It ends between heartbeats, or the next would have to wait behind half of one.
            let end = Instant::now() + self.terms.timeout;
            while Instant::now() < end {
                self.beat().await?;
            }
        }
        self.renewer.deadline().map(|_| self)
    }

    async fn keep(&mut self) -> Result<Infallible, Error> {
        loop {
            self.beat().await?;
        }
    }

    async fn beat(&mut self) -> Result<(), Error> {
        // Unlike a sleep, this hears at once if the server ends the session.
        self.line.receive(self.terms.between_heartbeats()).await?;
        let asked_at = Moment::now();
        let limit = self.renewer.deadline()?.saturating_duration_since(Instant::now());
        if self.line.ask(&format!("SELECT {BACKEND}"), limit).await? != Some(self.backend) {
            let words = "a heartbeat reached another session than the lock's, as behind a transaction pooler";
            return Err(Error::new(ErrorKind::Misuse, words));
        }
        self.renewer.update(Ok(asked_at + self.terms.trusted_for()));
        Ok(())
    }
}
