//! Client libraries whose buffers grow to fit the largest message, and never shrink.

use std::time::Duration;

/// A connection that has carried a larger message is retired, which alone frees the memory.
const LARGE_MESSAGE: usize = 4 << 20;
/// Not at once, or a steady run of large messages would cost a login each.
const LIFE_LEFT: Duration = Duration::from_secs(2);

/// What `Driver::on_return` answers for a connection whose largest message had this many bytes.
pub(super) fn life_left(largest_message: usize) -> Option<Duration> {
    (largest_message > LARGE_MESSAGE).then_some(LIFE_LEFT)
}
