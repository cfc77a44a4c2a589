//! Trying again while a server is away.

use crate::{Config, Error, ErrorKind};
use std::time::Duration;
use tokio::time::{Instant, sleep};

const SHORTEST_PAUSE: Duration = Duration::from_millis(25);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// The pauses of one outage.
#[derive(Default)]
pub(crate) struct Backoff {
    pause: Duration,
    last_logged: String,
}

impl Backoff {
    pub(crate) async fn pause(&mut self) {
        self.pause = (self.pause * 2).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        // Every client of a server loses it at the same moment.
        sleep(self.pause.mul_f64(1.0 - fastrand::f64() / 4.0)).await;
    }

    /// Logs a failure, unless it only repeats the last.
    pub(crate) fn log(&mut self, config: &Config, user: &str, error: &Error) {
        let (pool, words) = (config.name.as_str(), error.to_string());
        if words != self.last_logged {
            tracing::warn!(target: "scopepool", pool, "{user} will connect again: {words}");
            self.last_logged = words;
        }
    }
}

pub(crate) fn is_permanent(error: &Error) -> bool {
    !matches!(error.kind(), ErrorKind::Unreachable | ErrorKind::Disconnected)
}

/// Repeats `attempt` for as long as a checkout would wait. One that has begun may finish.
pub(crate) async fn in_time<T, F: Future<Output = Result<T, Error>>>(
    config: &Config,
    attempt: impl Fn() -> F,
) -> Result<T, Error> {
    let (start, mut backoff) = (Instant::now(), Backoff::default());
    loop {
        match attempt().await {
            Err(error) if !is_permanent(&error) && start.elapsed() < config.checkout_timeout => {}
            result => return result,
        }
        backoff.pause().await;
    }
}
