//! What a pool says about itself: `tracing` events, totals and the report hook.

use super::meter::{Meter, Total};
use crate::error::Error;
use crate::report::{Line, Report, ReportKind, Site};
use crate::rt::Mutex;
use crate::shield::shielded;
use crate::status::Status;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use tokio::time::Instant;

pub(crate) type ReportHook = Box<dyn Fn(&Report) + Send + Sync>;

const WINDOW: Duration = Duration::from_secs(10);

/// Lets a few events of one kind through in each window, and counts the rest.
struct Throttle {
    allowed: u32,
    state: Mutex<Window>,
}

#[derive(Default)]
struct Window {
    opened: Option<Instant>,
    passed: u32,
    suppressed: u64,
}

impl Throttle {
    fn new(allowed: u32) -> Self {
        Self { allowed, state: Mutex::new(Window::default()) }
    }

    /// Calls `emit` with the number suppressed since the last call, unless the window is full.
    fn pass(&self, emit: impl FnOnce(u64)) {
        let now = Instant::now();
        let mut window = self.state.lock();
        if window.opened.is_none_or(|opened| now < opened || now - opened >= WINDOW) {
            (window.opened, window.passed) = (Some(now), 0);
        }
        if window.passed == self.allowed {
            window.suppressed += 1;
            return;
        }
        window.passed += 1;
        let suppressed = std::mem::take(&mut window.suppressed);
        drop(window);
        shielded(|| emit(suppressed));
    }
}

pub(crate) struct Events {
    pool: String,
    on_report: Option<ReportHook>,
    pub(super) meter: Meter,
    totals: [AtomicU64; 3],
    slow_waits: Throttle,
    long_holds: Throttle,
    leak_reports: Throttle,
    connect_failures: Throttle,
    reset_failures: Throttle,
    retry_reports: Throttle,
}

impl Events {
    pub(super) fn new(pool: &str, on_report: Option<ReportHook>) -> Self {
        Self {
            pool: pool.to_owned(),
            on_report,
            meter: Meter::new(pool),
            totals: Default::default(),
            slow_waits: Throttle::new(1),
            long_holds: Throttle::new(10),
            leak_reports: Throttle::new(10),
            connect_failures: Throttle::new(2),
            reset_failures: Throttle::new(2),
            retry_reports: Throttle::new(5),
        }
    }

    /// Timeouts, leaks and retries.
    pub(super) fn totals(&self) -> [u64; 3] {
        self.totals.each_ref().map(|total| total.load(Ordering::Relaxed))
    }

    pub(crate) fn report(&self, report: &Report) {
        if report.revoked {
            self.count(Total::Leaks, 1);
        }
        let throttle =
            if report.kind == ReportKind::LongHold { &self.long_holds } else { &self.leak_reports };
        throttle.pass(|suppressed| tracing::warn!(target: "scopepool", pool = self.pool, kind = ?report.kind, suppressed, "{report}"));
        if let Some(hook) = &self.on_report {
            shielded(|| hook(report));
        }
    }

    pub(super) fn count(&self, total: Total, more: u64) {
        self.totals[total as usize].fetch_add(more, Ordering::Relaxed);
        self.meter.count(total, more);
    }

    pub(super) fn slow_wait(&self, site: Site, waited: Duration, status: &Status) {
        self.slow_waits.pass(|_| tracing::warn!(target: "scopepool", pool = self.pool, "slow wait: {} has waited {waited:.1?} for a connection ({status})", Line(site)));
    }

    pub(super) fn connect_failed(&self, error: &Error) {
        self.connect_failures.pass(|suppressed| tracing::warn!(target: "scopepool", pool = self.pool, suppressed, "connect failed: {error}"));
    }

    pub(super) fn reset_failed(&self, error: Option<&Error>) {
        let cause = error.map_or("it did not finish".to_owned(), Error::to_string);
        self.reset_failures.pass(|suppressed| tracing::warn!(target: "scopepool", pool = self.pool, suppressed, "reset failed, so the connection is closed: {cause}"));
    }

    pub(crate) fn retrying(&self, site: Site, attempt: u32, cause: &Error) {
        self.count(Total::Retries, 1);
        self.retry_reports.pass(|suppressed| tracing::info!(target: "scopepool", pool = self.pool, attempt, suppressed, "retrying {}: {cause}", Line(site)));
    }
}
