//! The task that asks each server how far it has come.
//!
//! Each probe has a pool of one for its connection. So a full pool does not blind it, and a group's
//! cap still counts it.

use super::Replicas;
use crate::driver::{Effect, Operation, Progress, Writes};
use crate::operation::Source;
use crate::pool::Shared;
use crate::report::Site;
use crate::{Driver, Error, ErrorKind, ReplicaState};
use futures::future::{join, join_all, select};
use scopeguard::{ScopeGuard, guard};
use std::future::pending;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

/// In a group, the watch ends once its pool has been unused for this long, or for up to twice that.
const LINGER: Duration = Duration::from_secs(2);

/// Asks the server of a pool, on the current scope's connection if there is one.
pub(super) async fn ask<D: Driver>(pool: &Arc<Shared<D>>, site: Site) -> Result<Progress, Error> {
    let mut operation = Operation::new(Source::Pool(pool.clone()), Effect::Plain, site).internal();
    operation.mark_writes(Writes::No);
    let driver = pool.driver.clone();
    let step = operation.send(|raw| Box::pin(async move { driver.progress(raw).await }));
    step.await?.ok_or_else(|| Error::new(ErrorKind::Statement, "the server gave no position"))
}

/// Whether a server that is there has turned a probe down.
fn is_refusal(error: &Error) -> bool {
    const TOO_MANY_CONNECTIONS: &str = "53300";
    matches!(error.kind(), ErrorKind::Statement | ErrorKind::Rejected)
        || error.sqlstate() == Some(TOO_MANY_CONNECTIONS)
}

impl<D: Driver> Replicas<D> {
    /// Every use of the pool calls this.
    pub(crate) fn keep_watching(&self, primary: &Arc<Shared<D>>) {
        primary.executor.meet_caller();
        if !self.is_used.load(Relaxed) {
            self.is_used.store(true, Relaxed);
        }
        if self.is_watched.load(Relaxed) || self.is_watched.swap(true, SeqCst) {
            return;
        }
        // Also if its runtime ends. The next use starts another.
        let watched = guard(primary.clone(), |primary| {
            primary.replicas().inspect(|replicas| {
                replicas.tracker.lock().forget();
                replicas.is_watched.store(false, SeqCst);
            });
        });
        primary.executor.spawn_upkeep(async move {
            // Owners keep their connections after a close, and with them what was last known.
            if watch(&watched).await {
                ScopeGuard::into_inner(watched);
            }
        });
    }

    async fn follow_primary(&self, primary: &Shared<D>) {
        loop {
            let number = self.samples_begun.fetch_add(1, SeqCst) + 1;
            let answer = ask(&self.primary_probe, Site::caller()).await;
            let now = primary.clock.now();
            match &answer {
                Err(error) if is_refusal(error) => self.tracker.lock().refused(now),
                _ => self.tracker.lock().sampled(number, now, answer.as_ref().ok().copied()),
            }
            answer.err().inspect(|error| primary.events.probe_failed(error));
            self.on_sample.notify_waiters();
            primary.executor.sleep(primary.config.replica_check_every).await;
        }
    }

    async fn follow_replica(&self, primary: &Shared<D>, index: usize) {
        let (replica, mut reported) = (&self.all[index], ReplicaState::Unknown);
        let patience = primary.config.replica_check_every.saturating_mul(2);
        let (mut sampled, mut instance) = (self.on_sample.notified(), None);
        loop {
            let answer = ask(&replica.probe, Site::caller()).await;
            // Behind a pooler, connections outlive the server that they were found to lead to.
            if let Ok(Progress { instance: now, .. }) = answer
                && instance.replace(now).is_some_and(|before| before != now)
            {
                replica.pool.retire_all();
            }
            let refusal = answer.as_ref().err().filter(|it| it.kind() == ErrorKind::Statement);
            let refusal = refusal.map(|error| {
                let name = &replica.pool.config.name;
                error.leads_to(ErrorKind::Rejected, format!("{name:?} cannot tell its progress"))
            });
            let earlier = std::mem::replace(&mut *replica.refusal.lock(), refusal);
            drop(earlier);
            let (now, mut cause) =
                (primary.clock.now(), answer.as_ref().err().map(Error::to_string));
            let (state, lag) = {
                let mut tracker = self.tracker.lock();
                match answer {
                    Ok(progress) => tracker.probed(index, progress),
                    Err(_) => tracker.lost(Some(index)),
                }
                if tracker.is_stranger(index) {
                    cause = Some("it is not a replica of the primary".to_owned());
                }
                tracker.state(index, now)
            };
            replica.pool.events.replica_seen(state, lag);
            if std::mem::replace(&mut reported, state) != state {
                replica.pool.events.replica_changed(state, lag, cause);
                self.on_change.notify_waiters();
            }
            // Just after a sample, a replica that keeps up has replayed that very one.
            primary.executor.timeout(patience, sampled).await;
            sampled = self.on_sample.notified();
        }
    }

    async fn until_unused(&self, primary: &Shared<D>) {
        if primary.group.is_none() {
            return pending().await;
        }
        // The group may then forget the pool, and with it the writes that no scope remembers.
        let is_needed = || {
            let (need, now) = (self.callers.unscoped(), primary.clock.now());
            self.tracker.lock().any_lacks(need, now)
        };
        while self.is_used.swap(false, Relaxed) || is_needed() {
            primary.executor.sleep(LINGER).await;
        }
    }
}

/// Returns whether it has ended because the pool is closed.
async fn watch<D: Driver>(primary: &Shared<D>) -> bool {
    let Some(replicas) = primary.replicas() else { return true };
    let followers = (0..replicas.all.len()).map(|index| replicas.follow_replica(primary, index));
    let probes = pin!(join(join_all(followers), replicas.follow_primary(primary)));
    select(select(pin!(primary.closed()), pin!(replicas.until_unused(primary))), probes).await;
    primary.is_shut()
}
