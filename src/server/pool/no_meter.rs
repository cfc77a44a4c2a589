//! Stands in for `meter.rs` without the `metrics` feature. Every call compiles to nothing.

use super::trace::Failure;
use crate::base::Status;
use crate::contract::Server;
use std::time::Duration;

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
    pub(super) fn is_on(&self) -> bool {
        false
    }
    pub(super) fn time_operation(&self, _: &Server, _: (String, Option<Failure>), _: Duration) {}
    pub(super) fn observe(&self, _: Option<(&Status, usize)>) {}
    pub(super) fn count(&self, _: super::Total, _: u64) {}
    pub(super) fn time(&self, _: super::Timing, _: &Stopwatch) {}
}
