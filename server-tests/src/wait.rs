//! Waiting for something that sends no notice.

use std::thread::sleep;
use std::time::{Duration, Instant};

/// Generous, because a whole test suite may be booting servers on two cores.
const PATIENCE: Duration = Duration::from_secs(60);

/// Polls until `condition` holds, and says whether it did so in time.
#[must_use]
pub fn eventually(mut condition: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !condition() {
        if start.elapsed() > PATIENCE {
            return false;
        }
        sleep((start.elapsed() / 10).clamp(Duration::from_millis(2), Duration::from_millis(100)));
    }
    true
}
