//! When and how soon to run again.

use crate::base::{Error, ErrorKind, Site};
use crate::contract::Driver;
use crate::server::ServerPool;
use std::time::Duration;

/// How a transaction runs again after a conflict or a lost connection.
///
/// The pause before each new attempt is drawn at random, from half of a bound to all of it. The
/// bound doubles from attempt to attempt. The default is 25 attempts, with a bound that goes from
/// 2 ms to 500 ms.
///
/// Outside a scope, the connection goes back to the pool between attempts.
///
/// A transaction that loses its connection runs again, unless it broke a limit that it would
/// break again. It then fails once, with the server's words and SQLSTATE where the server sent any.
///
/// | Server | Limits |
/// |---|---|
/// | PostgreSQL | `idle_in_transaction_session_timeout`, `transaction_timeout` |
/// | PgBouncer | `query_timeout`, `transaction_timeout`, `idle_transaction_timeout` |
/// | MySQL, MariaDB | `max_allowed_packet`, `wait_timeout`, `idle_transaction_timeout`, `idle_write_transaction_timeout` |
///
/// MariaDB closes an idle connection without a word. So on `mysql`, a loss counts as such if the call before it began
/// longer ago than the limit, also if that call was only slow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Retry {
    attempts: u32,
    first_pause: Duration,
    longest_pause: Duration,
}

impl Default for Retry {
    fn default() -> Self {
        Self::attempts(25)
    }
}

impl Retry {
    /// Runs at most this many times in all. There is always a first run.
    pub const fn attempts(attempts: u32) -> Self {
        Self {
            attempts,
            first_pause: Duration::from_millis(2),
            longest_pause: Duration::from_millis(500),
        }
    }

    /// Runs once.
    pub const fn never() -> Self {
        Self::attempts(1)
    }

    /// Sets the first and the largest bound on the pause.
    #[must_use]
    pub const fn backoff(self, first: Duration, longest: Duration) -> Self {
        Self { first_pause: first, longest_pause: longest, ..self }
    }

    pub(super) fn allows(&self, attempt: u32, cause: &Error) -> bool {
        attempt < self.attempts
            && !cause.will_recur()
            && matches!(
                cause.kind(),
                ErrorKind::Conflict | ErrorKind::Disconnected | ErrorKind::ReadOnly
            )
    }

    pub(super) async fn back_off<D: Driver>(
        &self,
        pool: &ServerPool<D>,
        site: Site,
        attempt: u32,
        cause: &Error,
    ) {
        pool.events.retrying(site, attempt, cause);
        pool.executor.sleep(self.pause(attempt)).await;
    }

    pub(super) fn pause(&self, attempt: u32) -> Duration {
        let bound = self
            .first_pause
            .saturating_mul(2u32.saturating_pow(attempt - 1))
            .min(self.longest_pause);
        bound - (bound / 2).mul_f64(fastrand::f64())
    }
}
