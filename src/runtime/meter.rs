//! The `metrics` feature. Without it, both types here are empty and every call compiles to nothing.

pub(crate) use imp::{Meter, Stopwatch};

#[cfg(feature = "metrics")]
mod imp {
    use crate::status::Status;
    use metrics::{Counter, Gauge, Histogram, Unit, counter, describe_histogram, gauge, histogram};
    use std::sync::atomic::{AtomicU32, Ordering};
    use tokio::time::Instant;

    const POOL: &str = "db.client.connection.pool.name";
    const STATE: &str = "db.client.connection.state";

    pub(crate) struct Stopwatch(Instant);

    impl Stopwatch {
        pub(crate) fn start() -> Self {
            Self(Instant::now())
        }
    }

    /// One pool's part of a gauge, which other pools of the same name add to.
    struct Share {
        gauge: Gauge,
        published: AtomicU32,
    }

    impl Share {
        fn of(gauge: Gauge) -> Self {
            Self { gauge, published: AtomicU32::new(0) }
        }

        fn set(&self, value: usize) {
            // Small enough that the sums are exact.
            let value = u32::try_from(value).unwrap_or(u32::MAX);
            let before = self.published.swap(value, Ordering::Relaxed);
            self.gauge.increment(f64::from(value) - f64::from(before));
        }
    }

    impl Drop for Share {
        fn drop(&mut self) {
            self.set(0);
        }
    }

    pub(crate) struct Meter {
        by_state: [Share; 7],
        max: Share,
        idle_min: Share,
        pending: Share,
        timeouts: Counter,
        leaks: Counter,
        retries: Counter,
        wait_time: Histogram,
        use_time: Histogram,
        create_time: Histogram,
    }

    impl Meter {
        pub(crate) fn new(pool: &str) -> Self {
            let labels = [(POOL, pool.to_owned())];
            let seconds = |name: &'static str, description: &'static str| {
                describe_histogram!(name, Unit::Seconds, description);
                histogram!(name, &labels)
            };
            let states =
                ["idle", "used", "connecting", "checking", "resetting", "closing", "written_off"];
            let count = |state: &'static str| gauge!("db.client.connection.count", POOL => pool.to_owned(), STATE => state);
            Self {
                by_state: states.map(count).map(Share::of),
                max: Share::of(gauge!("db.client.connection.max", &labels)),
                idle_min: Share::of(gauge!("db.client.connection.idle.min", &labels)),
                pending: Share::of(gauge!("db.client.connection.pending_requests", &labels)),
                timeouts: counter!("db.client.connection.timeouts", &labels),
                leaks: counter!("db.client.connection.leaks", &labels),
                retries: counter!("db.client.connection.retries", &labels),
                wait_time: seconds("db.client.connection.wait_time", "How long a checkout took"),
                use_time: seconds(
                    "db.client.connection.use_time",
                    "How long an owner held a connection",
                ),
                create_time: seconds(
                    "db.client.connection.create_time",
                    "How long opening a connection took",
                ),
            }
        }

        pub(crate) fn observe(&self, status: &Status, min_idle: usize) {
            let counts = [
                status.idle,
                status.in_use,
                status.connecting,
                status.checking,
                status.resetting,
                status.closing,
                status.written_off,
            ];
            let others = [
                (&self.max, status.max_size),
                (&self.idle_min, min_idle),
                (&self.pending, status.waiting),
            ];
            for (gauge, value) in self.by_state.iter().zip(counts).chain(others) {
                gauge.set(value);
            }
        }

        /// Takes a pool that has closed, or been dropped, out of the gauges.
        pub(crate) fn clear(&self) {
            for gauge in self.by_state.iter().chain([&self.max, &self.idle_min, &self.pending]) {
                gauge.set(0);
            }
        }

        pub(crate) fn waited(&self, since: &Stopwatch) {
            self.wait_time.record(since.0.elapsed());
        }

        pub(crate) fn used(&self, since: &Stopwatch) {
            self.use_time.record(since.0.elapsed());
        }

        pub(crate) fn connected(&self, since: &Stopwatch) {
            self.create_time.record(since.0.elapsed());
        }

        pub(crate) fn timed_out(&self, count: u64) {
            self.timeouts.increment(count);
        }

        pub(crate) fn leaked(&self) {
            self.leaks.increment(1);
        }

        pub(crate) fn retried(&self) {
            self.retries.increment(1);
        }
    }
}

#[cfg(not(feature = "metrics"))]
mod imp {
    use crate::status::Status;

    pub(crate) struct Stopwatch;

    impl Stopwatch {
        #[inline]
        pub(crate) fn start() -> Self {
            Self
        }
    }

    pub(crate) struct Meter;

    impl Meter {
        pub(crate) fn new(_: &str) -> Self {
            Self
        }
        pub(crate) fn observe(&self, _: &Status, _: usize) {}
        pub(crate) fn clear(&self) {}
        pub(crate) fn waited(&self, _: &Stopwatch) {}
        pub(crate) fn used(&self, _: &Stopwatch) {}
        pub(crate) fn connected(&self, _: &Stopwatch) {}
        pub(crate) fn timed_out(&self, _: u64) {}
        pub(crate) fn leaked(&self) {}
        pub(crate) fn retried(&self) {}
    }
}
