//! A writer's wait for `Driver::wait_to_write`, which the pool counts like a wait in its own queue.

use super::shared::Shared;
use crate::driver::{Driver, Fault};
use crate::error::{Error, ErrorKind};
use futures::future::{Either, poll_immediate, select};
use std::pin::pin;
use std::sync::Arc;

struct Counted<'a, D: Driver>(&'a Shared<D>);

impl<D: Driver> Drop for Counted<'_, D> {
    fn drop(&mut self) {
        self.0.lock().held_back -= 1;
    }
}

impl<D: Driver> Shared<D> {
    pub(crate) async fn hold_back(self: &Arc<Self>) -> Result<(), Error> {
        let mut wait = pin!(self.driver.wait_to_write());
        let result = match poll_immediate(&mut wait).await {
            Some(result) => result,
            None => {
                let Some(_counted) = self.count_writer()? else { return Ok(()) };
                match select(wait, pin!(self.closed())).await {
                    Either::Left((result, _)) => result,
                    // The checkout says that the pool has closed.
                    Either::Right(_) => Ok(()),
                }
            }
        };
        result.map_err(|error| {
            let is_conflict = self.classify(&error) == Fault::Conflict;
            let kind = if is_conflict { ErrorKind::Conflict } else { ErrorKind::Statement };
            self.driver_error(kind, "", error)
        })
    }

    fn count_writer(self: &Arc<Self>) -> Result<Option<Counted<'_, D>>, Error> {
        self.update(|state| {
            // With one connection no reader could go by, so the pool's own queue does as well.
            if state.config.max_size == 1 {
                return Ok(None);
            }
            state.check_room(state.waiting())?;
            state.held_back += 1;
            state.keep_ticking();
            state.settle();
            Ok(Some(Counted(self)))
        })
    }
}
