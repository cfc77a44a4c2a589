//! Opening a pool's first connections, for `Pool::ready`.

use super::shared::Shared;
use crate::driver::Driver;
use crate::error::{Error, ErrorKind};
use std::sync::Arc;

/// While it lives, the pool keeps trying to have a connection, though nobody is in the queue.
struct Demand<'a, D: Driver>(&'a Arc<Shared<D>>);

impl<D: Driver> Drop for Demand<'_, D> {
    fn drop(&mut self) {
        self.0.lock().warming_up -= 1;
    }
}

pub(super) async fn warm_up<D: Driver>(pool: &Arc<Shared<D>>) -> Result<(), Error> {
    // What an earlier call was told may have been mended since.
    let old = pool.update_now(|state| {
        state.warming_up += 1;
        state.keep_ticking();
        state.settle();
        state.connect_error.clone()
    });
    let _demand = Demand(pool);
    let is_new_rejection = |error: &&Error| {
        error.kind() == ErrorKind::Rejected
            && old.as_ref().is_none_or(|old| !old.is_clone_of(error))
    };
    let config = &pool.config;
    let limit = Some(config.checkout_timeout).filter(|limit| !limit.is_zero());
    for (wanted, what) in [(1, "a connection"), (config.min_idle, "min_idle connections")] {
        let settled = pool.until(|state| match &state.closed {
            Some(closed) => Some(Err(closed.clone())),
            None if state.open_connections() >= wanted => Some(Ok(())),
            None if wanted > 1 => None,
            None => state.connect_error.as_ref().filter(is_new_rejection).cloned().map(Err),
        });
        let settled = pool.executor.timeout(limit.unwrap_or(config.connect_timeout), settled).await;
        settled.unwrap_or_else(|| Err(timed_out(pool, what)))?;
    }
    Ok(())
}

fn timed_out<D: Driver>(pool: &Arc<Shared<D>>, what: &str) -> Error {
    let (status, cause) = pool.update(|state| (pool.status(state), state.connect_error.clone()));
    let context = format!("pool {:?} could not open {what} in time ({status})", pool.config.name);
    match cause {
        _ if status.paused => Error::new(ErrorKind::Paused, context + ": the pool is paused"),
        Some(cause) => cause.leads_to(cause.kind(), context),
        None => Error::new(ErrorKind::Unreachable, context + ": the server has not answered yet"),
    }
}
