//! The peaks and totals from which to size a pool.
//!
//! No waiter is timed by itself. Whenever the pool's time moves on, each that waits has waited that
//! much longer. A slow queue reads the clock as a waiter comes or goes, so the sum is exact there.

use super::State;
use super::state::FAST_CLAIMS;
use crate::contract::Driver;

#[derive(Default)]
pub(super) struct Tally {
    pub(super) checkouts: u64,
    pub(super) waits: u64,
    pub(super) peak_in_use: usize,
    pub(super) peak_waiting: usize,
    pub(super) peak_wait_nanos: u64,
    /// A long queue would fill 64 bits within months.
    pub(super) wait_nanos: u128,
}

impl<D: Driver> State<D> {
    #[inline]
    pub(super) fn count_checkout(&mut self) {
        self.tally.checkouts += 1;
        self.tally.peak_in_use = self.tally.peak_in_use.max(self.in_use());
    }

    /// A waiter has joined the queue, for the first time if it `is_new`.
    pub(super) fn count_waiter(&mut self, is_new: bool) {
        self.tally.waits += u64::from(is_new);
        self.tally.peak_waiting = self.tally.peak_waiting.max(self.waiting());
    }

    /// Whether a connection that comes back should bring the exact time along.
    #[inline]
    pub(super) fn is_timing_waits(&self) -> bool {
        self.waiters.first().is_some() && self.claims <= FAST_CLAIMS
    }

    pub(super) fn reset_peaks(&mut self) {
        self.tally.peak_in_use = self.in_use();
        self.tally.peak_waiting = self.waiting();
        self.tally.peak_wait_nanos = 0;
    }
}
