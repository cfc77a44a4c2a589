//! Opening a pool's first connections, for `Pool::ready`.

use super::census::PoolMachine;
use super::shared::Shared;
use crate::driver::Driver;
use crate::error::{Error, ErrorKind};
use crate::handoff::queue::Host;
use std::sync::Arc;

/// While it lives, the pool keeps trying to have a connection, though nobody is in the queue.
struct Demand<'a, D: Driver>(&'a Arc<Shared<D>>);

impl<'a, D: Driver> Demand<'a, D> {
    fn new(shared: &'a Arc<Shared<D>>) -> Self {
        shared.apply_now(|machine, effects| {
            machine.warming_up += 1;
            machine.stir(effects);
            machine.settle(effects);
        });
        Self(shared)
    }
}

impl<D: Driver> Drop for Demand<'_, D> {
    fn drop(&mut self) {
        self.0.apply(|machine, _| machine.warming_up -= 1);
    }
}

pub(crate) async fn warm_up<D: Driver>(shared: &Arc<Shared<D>>) -> Result<(), Error> {
    let config = &shared.config;
    let last_error = || shared.connect_error.lock().clone();
    // What an earlier call was told may have been mended since.
    let old = last_error();
    let is_news = |error: &Error| old.as_ref().is_none_or(|old| !old.is_clone_of(error));
    let rejection =
        || last_error().filter(|error| error.kind() == ErrorKind::Rejected && is_news(error));
    let limit = Some(config.checkout_timeout).filter(|limit| !limit.is_zero());

    let _demand = Demand::new(shared);
    for (wanted, what) in [(1, "a connection"), (config.min_idle, "min_idle connections")] {
        let is_met = |machine: &PoolMachine<D>| machine.open_connections() >= wanted;
        let settled = async {
            loop {
                let change = shared.changes.notified();
                if let Some(ended) = shared.apply(|machine, effects| {
                    // The keeper's runtime may have ended, and the backoff needs its timer.
                    machine.stir(effects);
                    machine.closed.clone().map(Err).or(is_met(machine).then_some(Ok(())))
                }) {
                    return ended;
                }
                rejection().filter(|_| wanted == 1).map_or(Ok(()), Err)?;
                change.await;
            }
        };
        match shared.executor.timeout(limit.unwrap_or(config.connect_timeout), settled).await {
            Some(ended) => ended?,
            None => return Err(timed_out(shared, what, last_error())),
        }
    }
    Ok(())
}

fn timed_out<D: Driver>(shared: &Arc<Shared<D>>, what: &str, cause: Option<Error>) -> Error {
    let status = shared.apply(|machine, _| shared.status_of(machine));
    let context = format!("pool {:?} could not open {what} in time ({status})", shared.config.name);
    match cause {
        _ if status.paused => Error::new(ErrorKind::Paused, context + ": the pool is paused"),
        Some(cause) => cause.leads_to(cause.kind(), context),
        None => Error::new(ErrorKind::Unreachable, context + ": the server has not answered yet"),
    }
}
