//! Stands in for `meter.rs` without the `metrics` feature. Every call compiles to nothing.

use crate::base::Status;

#[derive(Clone, Copy)]
pub(super) struct Stopwatch;
pub(super) struct Meter;

impl Stopwatch {
    pub(super) fn now() -> Self {
        Self
    }
}

impl Meter {
    pub(super) fn new(_: &str, _: bool) -> Self {
        Self
    }
    pub(super) fn observe(&self, _: Option<(&Status, usize)>) {}
    pub(super) fn count(&self, _: super::Total, _: u64) {}
    pub(super) fn time(&self, _: super::Timing, _: &Stopwatch) {}
}
