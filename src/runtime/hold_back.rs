//! A writer's wait for `Driver::wait_to_write`, which the pool counts like a wait in its own queue.

use super::shared::Shared;
use crate::driver::{Driver, Fault};
use crate::error::{Error, ErrorKind};
use crate::handoff::queue::{Host, Refusal};
use futures::future::{Either, select};
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

struct Counted<'a, D: Driver>(&'a Arc<Shared<D>>);

impl<D: Driver> Drop for Counted<'_, D> {
    fn drop(&mut self) {
        self.0.apply(|machine, _| machine.held_back -= 1);
    }
}

pub(crate) async fn hold_back<D: Driver>(shared: &Arc<Shared<D>>) -> Result<(), Error> {
    let mut wait = pin!(shared.driver.wait_to_write());
    let result = match poll_fn(|cx| Poll::Ready(wait.as_mut().poll(cx))).await {
        Poll::Ready(result) => result,
        Poll::Pending => {
            let is_counted = shared.apply(|machine, effects| {
                // With one connection no reader could go by, so the pool's own queue does as well.
                if machine.limits.max_size == 1 {
                    return Ok(false);
                } else if machine.is_full(machine.waiting()) {
                    return Err(Refusal::Full);
                }
                machine.held_back += 1;
                machine.settle(effects);
                Ok(true)
            });
            if !is_counted.map_err(|refusal| shared.refusal(refusal))? {
                return Ok(());
            }
            let _counted = Counted(shared);
            match select(wait, pin!(shared.until(|machine| machine.closed.is_some()))).await {
                Either::Left((result, _)) => result,
                // The checkout says that the pool has closed.
                Either::Right(_) => Ok(()),
            }
        }
    };
    result.map_err(|error| {
        let is_conflict = shared.classify(&error) == Fault::Conflict;
        let kind = if is_conflict { ErrorKind::Conflict } else { ErrorKind::Statement };
        shared.driver_error(kind, "", error)
    })
}
