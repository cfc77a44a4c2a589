//! What a pool says about itself: `tracing` events, totals and the report hook.

use super::meter::Meter;
use crate::base::{Error, ErrorKind, Report, ReportKind, Site, Status, shielded};
use crate::rt::Mutex;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use tokio::time::Instant;

pub(crate) type ReportHook = Arc<dyn Fn(&Report) + Send + Sync>;

const WINDOW: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
pub(super) enum Total {
    Timeouts,
    Leaks,
    Retries,
    Refusals,
}

pub(super) enum Timing {
    Wait,
    Use,
    Create,
}

/// The events of one topic since it was opened.
#[derive(Default)]
struct Window {
    opened: Option<Instant>,
    passed: u32,
    suppressed: u64,
}

pub(crate) struct Events {
    pool: String,
    on_report: Option<ReportHook>,
    pub(super) meter: Meter,
    totals: [AtomicU64; 4],
    windows: Mutex<BTreeMap<&'static str, Window>>,
}

impl Events {
    pub(super) fn new(pool: &str, on_report: Option<ReportHook>, is_metered: bool) -> Self {
        let meter = Meter::new(pool, is_metered);
        let windows = Mutex::new(BTreeMap::new());
        Self { pool: pool.to_owned(), on_report, meter, totals: Default::default(), windows }
    }

    /// Lets a few events of a topic through in each window. `emit` learns how many were suppressed.
    pub(crate) fn throttle(&self, topic: &'static str, allowed: u32, emit: impl FnOnce(u64)) {
        let now = Instant::now();
        let mut windows = self.windows.lock();
        let window = windows.entry(topic).or_default();
        if window.opened.is_none_or(|opened| now < opened || now - opened >= WINDOW) {
            window.opened = Some(now);
            window.passed = 0;
        }
        if window.passed == allowed {
            return window.suppressed += 1;
        }
        window.passed += 1;
        let suppressed = std::mem::take(&mut window.suppressed);
        drop(windows);
        shielded(|| emit(suppressed));
    }

    /// Timeouts, leaks, retries and refusals.
    pub(super) fn totals(&self) -> [u64; 4] {
        self.totals.each_ref().map(|total| total.load(Ordering::Relaxed))
    }

    pub(crate) fn report(&self, report: &Report) {
        if report.revoked {
            self.count(Total::Leaks, 1);
        }
        let topic = if report.kind == ReportKind::LongHold { "long hold" } else { "leak" };
        self.throttle(topic, 10, |suppressed| tracing::warn!(target: "scopepool", pool = self.pool, kind = ?report.kind, suppressed, "{report}"));
        if let Some(hook) = &self.on_report {
            shielded(|| hook(report));
        }
    }

    pub(super) fn count(&self, total: Total, more: u64) {
        self.totals[total as usize].fetch_add(more, Ordering::Relaxed);
        self.meter.count(total, more);
    }

    pub(super) fn slow_wait(&self, site: impl Display, waited: Duration, status: &Status) {
        self.throttle("slow wait", 1, |_| tracing::warn!(target: "scopepool", pool = self.pool, "slow wait: {site} has waited {waited:.1?} for a connection ({status})"));
    }

    /// Counts a checkout that has failed, if it was turned away at once.
    #[cold]
    pub(super) fn note_refusal(&self, error: &Error) {
        if matches!(error.kind(), ErrorKind::Overloaded | ErrorKind::QueueFull) {
            self.count(Total::Refusals, 1);
            self.throttle("refusal", 1, |suppressed| tracing::warn!(target: "scopepool", pool = self.pool, suppressed, "a checkout was refused: {error}"));
        }
    }

    pub(super) fn connect_failed(&self, error: &Error) {
        self.throttle("connect", 2, |suppressed| tracing::warn!(target: "scopepool", pool = self.pool, suppressed, "connect failed: {error}"));
    }

    pub(crate) fn reset_failed(&self, cause: impl Display) {
        self.throttle("reset", 2, |suppressed| tracing::warn!(target: "scopepool", pool = self.pool, suppressed, "reset failed, so the connection is closed: {cause}"));
    }

    pub(super) fn inquiry_failed(&self, cause: impl Display) {
        self.throttle("inquiry", 1, |suppressed| tracing::info!(target: "scopepool", pool = self.pool, suppressed, "the watchdog could not ask the server about a silent statement: {cause}"));
    }

    pub(super) fn watchdog_acted(&self, cause: &Error) {
        self.throttle("watchdog", 10, |suppressed| tracing::warn!(target: "scopepool", pool = self.pool, suppressed, "the watchdog ends a statement: {cause}"));
    }

    pub(crate) fn hooks_dropped(&self, site: Site, cause: &Error) {
        self.throttle("hooks", 10, |suppressed| tracing::warn!(target: "scopepool", pool = self.pool, suppressed, "the transaction at {site} runs no hook, and its caller has gone: {cause}"));
    }

    pub(crate) fn timed_out(&self) {
        self.count(Total::Timeouts, 1);
    }

    pub(crate) fn retrying(&self, site: Site, attempt: u32, cause: &Error) {
        self.count(Total::Retries, 1);
        self.throttle("retry", 5, |suppressed| tracing::info!(target: "scopepool", pool = self.pool, attempt, suppressed, "retrying {site}: {cause}"));
    }
}
