//! Publishing a pool's figures through the `metrics` crate.

use super::{Timing, Total};
use crate::base::{Status, shielded};
use metrics::{Counter, Gauge, Histogram, Unit, counter, describe_histogram, gauge, histogram};
use std::sync::atomic::{AtomicU32, Ordering};
pub(super) use tokio::time::Instant as Stopwatch;

const POOL: &str = "db.client.connection.pool.name";
const STATE: &str = "db.client.connection.state";

pub(super) struct Meter {
    /// Each with this pool's part of it, since other pools of the same name add theirs.
    gauges: Vec<(Gauge, AtomicU32)>,
    totals: [Counter; 4],
    timings: [Histogram; 3],
}

impl Meter {
    pub(super) fn new(pool: &str, is_metered: bool) -> Self {
        if !is_metered {
            return metrics::with_local_recorder(&metrics::NoopRecorder, || Self::new(pool, true));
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
        Self {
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

    pub(super) fn count(&self, total: Total, more: u64) {
        self.totals[total as usize].increment(more);
    }

    pub(super) fn time(&self, timing: Timing, since: &Stopwatch) {
        shielded(|| self.timings[timing as usize].record(since.elapsed()));
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        self.observe(None);
    }
}
