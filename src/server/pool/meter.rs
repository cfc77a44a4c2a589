//! Publishing a pool's figures through the `metrics` crate.

use super::trace::Failure;
use super::{Timing, Total};
use crate::base::{Status, shielded};
use crate::contract::Server;
use metrics::{
    Counter, Gauge, Histogram, Label, Unit, counter, describe_histogram, gauge, histogram,
};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;
pub(super) use tokio::time::Instant as Stopwatch;

const POOL: &str = "db.client.connection.pool.name";
const STATE: &str = "db.client.connection.state";
const DURATION: &str = "db.client.operation.duration";
/// An operation's name comes from the user's text, so a pool's series are limited.
const MOST_SERIES: usize = 1000;

/// An operation's name, and how it has failed.
type Series = (String, Option<Failure>);

pub(super) struct Meter {
    /// Each with this pool's part of it, since other pools of the same name add theirs.
    gauges: Vec<(Gauge, AtomicU32)>,
    totals: [Counter; 4],
    timings: [Histogram; 3],
    /// The pool's name, if it is metered.
    pool: Option<String>,
    operations: scc::HashMap<Series, Histogram>,
}

impl Meter {
    pub(super) fn new(pool: &str, is_metered: bool) -> Self {
        if !is_metered {
            let mut meter =
                metrics::with_local_recorder(&metrics::NoopRecorder, || Self::new(pool, true));
            meter.pool = None;
            return meter;
        }
        let labels = [(POOL, pool.to_owned())];
        let name = |last: &str| format!("db.client.connection.{last}");
        let states =
            ["idle", "used", "connecting", "checking", "resetting", "closing", "written_off"];
        let states =
            states.map(|state| gauge!(name("count"), POOL => pool.to_owned(), STATE => state));
        let others = ["max", "idle.min", "pending_requests"].map(|it| gauge!(name(it), &labels));
        let timings = [
            ("wait_time", "How long a checkout took"),
            ("use_time", "How long an owner held a connection"),
            ("create_time", "How long opening a connection took"),
        ];
        describe_histogram!(DURATION, Unit::Seconds, "How long a statement took, with its wait");
        Self {
            pool: Some(pool.to_owned()),
            operations: scc::HashMap::new(),
            gauges: states.into_iter().chain(others).map(|gauge| (gauge, 0.into())).collect(),
            totals: ["timeouts", "leaks", "retries", "refusals"]
                .map(|it| counter!(name(it), &labels)),
            timings: timings.map(|(last, description)| {
                describe_histogram!(name(last), Unit::Seconds, description);
                histogram!(name(last), &labels)
            }),
        }
    }

    /// Takes the status and `min_idle`. `None` takes the pool out of the gauges.
    pub(super) fn observe(&self, pool: Option<(&Status, usize)>) {
        let values = pool.map_or([0; 10], |(status, min)| {
            let Status { idle, in_use, connecting, checking, resetting, closing, .. } = *status;
            let Status { written_off: lost, max_size: max, waiting, .. } = *status;
            [idle, in_use, connecting, checking, resetting, closing, lost, max, min, waiting]
        });
        for ((gauge, published), value) in self.gauges.iter().zip(values) {
            // Small enough that the sums are exact.
            let value = u32::try_from(value).unwrap_or(u32::MAX);
            let before = published.swap(value, Ordering::Relaxed);
            gauge.increment(f64::from(value) - f64::from(before));
        }
    }

    pub(super) fn is_on(&self) -> bool {
        self.pool.is_some()
    }

    pub(super) fn time_operation(&self, server: &Server, mut series: Series, took: Duration) {
        let Some(pool) = &self.pool else { return };
        let find = |series: &Series| self.operations.read_sync(series, |_, it| it.clone());
        if let Some(histogram) = find(&series) {
            return histogram.record(took);
        }
        if self.operations.len() >= MOST_SERIES {
            series.0 = "_OTHER".to_owned();
        }
        let histogram = histogram!(DURATION, operation_labels(pool, server, &series));
        histogram.record(took);
        drop(self.operations.insert_sync(series, histogram));
    }

    pub(super) fn count(&self, total: Total, more: u64) {
        self.totals[total as usize].increment(more);
    }

    pub(super) fn time(&self, timing: Timing, since: &Stopwatch) {
        shielded(|| self.timings[timing as usize].record(since.elapsed()));
    }
}

fn operation_labels(pool: &str, server: &Server, (operation, failure): &Series) -> Vec<Label> {
    let kind = |failure: &Failure| failure.kind.clone();
    let labels = [
        (POOL, Some(pool.to_owned())),
        ("db.system.name", Some(server.system.to_owned())),
        ("db.namespace", server.namespace.clone()),
        ("db.operation.name", Some(operation.clone()).filter(|name| !name.is_empty())),
        ("server.address", server.address.clone()),
        ("server.port", server.port.map(|port| port.to_string())),
        ("db.response.status_code", failure.as_ref().filter(|it| it.is_status_code).map(kind)),
        ("error.type", failure.as_ref().map(kind)),
    ];
    labels.into_iter().filter_map(|(key, value)| Some(Label::new(key, value?))).collect()
}

impl Drop for Meter {
    fn drop(&mut self) {
        self.observe(None);
    }
}
