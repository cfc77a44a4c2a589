//! Asking the driver whether an owner may go on with a new connection in place of a lost one.

use super::{Sent, Turn};
use crate::driver::optional;
use crate::{Driver, Error, ErrorKind};

impl<D: Driver> Turn<D> {
    pub(super) async fn check_replacement(&mut self, is_retry: bool) -> Result<(), Error> {
        let pool = self.lease.pool.clone();
        if !optional::checks_replacements::<D>() || pool.sandbox.is_some() {
            return Ok(());
        }
        let lost = self.lease.state.lock().loss.as_ref().map(|loss| loss.session);
        let Some(earlier) = lost.and_then(|lost| lost.unrepeated_usage(is_retry)) else {
            return Ok(());
        };
        // Until the driver has answered, a loss of this connection too must not hide the first.
        let fresh = self.link()?.session;
        self.link()?.session.record_hidden_state();
        self.call.must_finish = true;
        let (connection, supervisor) = self.start()?;
        let end = supervisor.run(pool.driver.check_replacement(connection, earlier), false).await;
        let Err(error) = self.conclude(Sent::Uncommitted, end).await else {
            return self.link().map(|link| link.session = fresh);
        };
        let words =
            "the session was lost, and its owner gets no other until it ends or calls release()";
        let error = error.leads_to(ErrorKind::SessionLost, words);
        self.give_up(error.clone()).into_iter().for_each(|link| pool.recycle(link));
        Err(error)
    }
}
