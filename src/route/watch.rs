//! The task that asks each server how far it has come.
//!
//! Each probe has a pool of one for its connection. So a full pool does not blind it, and a group's
//! cap still counts it.

use super::Replicas;
use crate::base::{Error, ErrorKind, ReplicaState, shielded};
use crate::contract::{Driver, Progress};
use crate::server::ServerPool;
use futures::future::{select, select_all};
use scopeguard::{ScopeGuard, guard};
use std::future::pending;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

/// In a group, the watch ends once its pool has been unused for this long, or for up to twice that.
const LINGER: Duration = Duration::from_secs(2);

/// Whether a server that is there has turned a probe down.
fn is_refusal(error: &Error) -> bool {
    const TOO_MANY_CONNECTIONS: &str = "53300";
    matches!(error.kind(), ErrorKind::Statement | ErrorKind::Rejected)
        || error.sqlstate() == Some(TOO_MANY_CONNECTIONS)
}

impl<D: Driver> Replicas<D> {
    /// Every use of the pool calls this.
    pub(super) fn keep_watching(self: &Arc<Self>, primary: &Arc<ServerPool<D>>) {
        primary.executor.meet_caller();
        let sample = self.samples_begun.load(Relaxed);
        if !self.is_used.load(Relaxed) || self.used_at.load(Relaxed) != sample {
            self.is_used.store(true, Relaxed);
            self.used_at.store(sample, Relaxed);
        }
        if self.is_watched.load(Relaxed) || self.is_watched.swap(true, SeqCst) {
            return;
        }
        // Also if its runtime ends. The next use starts another.
        let watched = guard(self.clone(), |replicas| {
            replicas.tracker.lock().forget();
            replicas.announce();
            replicas.is_watched.store(false, SeqCst);
            replicas.news.on_change.notify_waiters();
        });
        let pool = primary.clone();
        primary.executor.spawn_upkeep(async move {
            watched.watch(&pool).await;
            // Owners keep their connections after a close, and with them what was last known.
            if pool.is_shut() {
                ScopeGuard::into_inner(watched).news.on_change.notify_waiters();
            }
        });
    }

    async fn watch(&self, primary: &ServerPool<D>) {
        let followers = (0..self.all.len()).map(|index| self.follow_replica(primary, index));
        let probes =
            select(select_all(followers.map(Box::pin)), Box::pin(self.follow_primary(primary)));
        select(select(pin!(primary.closed()), pin!(self.until_unused(primary))), probes).await;
    }

    async fn follow_primary(&self, primary: &ServerPool<D>) {
        loop {
            let number = self.samples_begun.fetch_add(1, SeqCst) + 1;
            let answer = (self.calls.probe)(self.primary_probe.clone()).await;
            let now = self.now();
            match &answer {
                Err(error) if is_refusal(error) => self.tracker.lock().refused(now),
                _ => self.tracker.lock().sampled(number, now, answer.as_ref().ok().copied()),
            }
            if let Err(error) = answer {
                log_failed_probe(primary, &error);
            }
            self.on_sample.notify_waiters();
            self.announce();
            primary.executor.sleep(primary.config.replica_check_every).await;
            if self.is_crowded_out(&self.primary_probe) {
                return;
            }
        }
    }

    async fn follow_replica(&self, primary: &ServerPool<D>, index: usize) {
        let replica = &self.all[index];
        let mut reported = ReplicaState::Unknown;
        let patience = primary.config.replica_check_every.saturating_mul(2);
        let mut sampled = self.on_sample.notified();
        let mut instance = None;
        loop {
            let answer = (self.calls.probe)(replica.probe.clone()).await;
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
            let now = self.now();
            let mut cause = answer.as_ref().err().map(Error::to_string);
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
            shielded(|| replica.gauges.set(state == ReplicaState::Serving, lag));
            if std::mem::replace(&mut reported, state) != state {
                log_change(&replica.pool, state, lag, cause);
            }
            self.announce();
            self.announce_vacancies(index);
            // Just after a sample, a replica that keeps up has replayed that very one.
            primary.executor.timeout(patience, sampled).await;
            sampled = self.on_sample.notified();
            if self.is_crowded_out(&replica.probe) {
                return;
            }
        }
    }

    /// Whether a probe has lost its connection in a full group, and its pool has no use for another. The
    /// probes of idle pools would otherwise go on taking each other's places.
    fn is_crowded_out(&self, probe: &ServerPool<D>) -> bool {
        let is_idle = self.used_at.load(Relaxed) < self.samples_begun.load(SeqCst);
        let is_unknown = |index| self.status(index).replica == Some(ReplicaState::Unknown);
        is_idle && probe.is_shut_out() && !(0..self.all.len()).any(is_unknown) && !self.is_needed()
    }

    /// When the watch ends, a group may forget the pool, and with it the writes that no scope remembers.
    fn is_needed(&self) -> bool {
        let (need, now) = (self.callers.unscoped(), self.now());
        self.news.is_awaited() || self.tracker.lock().any_lacks(need, now)
    }

    async fn until_unused(&self, primary: &ServerPool<D>) {
        if primary.group.is_none() {
            return pending().await;
        }
        while self.is_used.swap(false, Relaxed) || self.is_needed() {
            primary.executor.sleep(LINGER).await;
        }
    }
}

fn log_failed_probe<D: Driver>(primary: &ServerPool<D>, error: &Error) {
    let pool = &primary.config.name;
    primary.events.throttle("probe", 1, |suppressed| tracing::warn!(target: "scopepool", pool, suppressed, "the primary's position is not known, so reads after a write stay on it: {error}"));
}

fn log_change<D: Driver>(
    replica: &ServerPool<D>,
    state: ReplicaState,
    lag: Option<Duration>,
    cause: Option<String>,
) {
    let pool = &replica.config.name;
    let lag = lag.map(|lag| lag.as_secs_f64());
    replica.events.throttle("replica", 10, |suppressed| match state {
        ReplicaState::Unknown => {}
        ReplicaState::Serving => tracing::info!(target: "scopepool", pool, lag, suppressed, "the replica is serving"),
        _ => tracing::warn!(target: "scopepool", pool, lag, cause, suppressed, "the replica is {state}, and gets no reads"),
    });
}

/// Publishes what the watch finds of one replica.
pub(super) struct Gauges {
    #[cfg(feature = "metrics")]
    serving_and_lag: [metrics::Gauge; 2],
}

#[cfg_attr(not(feature = "metrics"), expect(unused_variables))]
impl Gauges {
    pub(super) fn new(pool: &str) -> Self {
        Self {
            #[cfg(feature = "metrics")]
            serving_and_lag: ["serving", "lag"].map(|last| {
                let name = format!("db.client.connection.replica.{last}");
                metrics::gauge!(name, "db.client.connection.pool.name" => pool.to_owned())
            }),
        }
    }

    fn set(&self, is_serving: bool, lag: Option<Duration>) {
        #[cfg(feature = "metrics")]
        {
            let [serving, seconds] = &self.serving_and_lag;
            serving.set(u8::from(is_serving));
            seconds.set(lag.map_or(f64::NAN, |lag| lag.as_secs_f64()));
        }
    }
}

impl Drop for Gauges {
    fn drop(&mut self) {
        self.set(false, None);
    }
}
