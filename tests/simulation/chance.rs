//! Random choices. All come from fastrand's thread-local generator, as the pool's jitter does.

use crate::verdict::trace;
use std::cell::Cell;
use std::time::Duration;

/// Longer than any of the pool's timeouts in the simulation.
pub const STALL: Duration = Duration::from_secs(3);

thread_local! {
    static FAULTS_PER_THOUSAND: Cell<u32> = const { Cell::new(0) };
}

pub fn set_faults_per_thousand(rate: u32) {
    FAULTS_PER_THOUSAND.set(rate);
}

pub fn is_faulty() -> bool {
    fastrand::u32(..1000) < FAULTS_PER_THOUSAND.get()
}

pub fn one_in(times: u32) -> bool {
    fastrand::u32(..times) == 0
}

pub fn pick<T: Copy>(choices: &[T]) -> T {
    choices[fastrand::usize(..choices.len())]
}

pub fn millis(choices: &[u64]) -> Duration {
    Duration::from_millis(pick(choices))
}

pub fn latency() -> Duration {
    millis(&[0, 0, 0, 0, 1, 1, 2, 5, 10, 60])
}

pub async fn wait(duration: Duration) {
    if duration.is_zero() {
        tokio::task::yield_now().await;
    } else {
        tokio::time::sleep(duration).await;
    }
}

/// Unwinds without calling the panic hook, so nothing is printed.
pub fn plant_panic(place: &str) -> ! {
    trace!("panic in {place}");
    std::panic::resume_unwind(Box::new("a planted panic"))
}

pub fn maybe_panic(place: &str) {
    if is_faulty() && one_in(8) {
        plant_panic(place);
    }
}

/// Only for calls that the pool promises to bound.
pub async fn maybe_hang(place: &str) {
    if is_faulty() && one_in(3) {
        trace!("{place} hangs");
        std::future::pending::<()>().await;
    }
}
